"""Finds a vendor's tool, and runs it in a process group that cannot outlive npufit."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from patterns import CompileError, InputError

_POLL_SECONDS = 0.25
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Kills its process group at the end of its standard input, which the kernel closes even if npufit gets SIGKILL.
_WATCHDOG_COMMAND = ("/bin/sh", "-c", "read line; kill -s KILL 0")


class ToolError(CompileError):
    """A vendor's tool failed. `log` is its whole output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class ToolTimeoutError(ToolError):
    """A vendor's tool was killed at its timeout."""


class ToolOutput(NamedTuple):
    """The result of a process. `log` has its standard output and standard error, without escape sequences."""

    exit_status: int  # negative for a signal
    log: str

    def create_error(self, message: str = "") -> ToolError:
        """Return the error for a failed run: `message`, or else how the process ended and its last line."""
        ending = f"on signal {-self.exit_status}" if self.exit_status < 0 else f"with status {self.exit_status}"
        last_line = next(reversed(self.log.strip().splitlines()), "no output")
        return ToolError(message or f"it exited {ending}, after: {last_line.strip()}", self.log)


def find_executable(name: str, directory: Path | None) -> Path | None:
    """Return the absolute path of `name` in `directory` or its `bin`, or on `PATH` if `directory` is None."""
    candidates = [name] if directory is None else [directory.absolute() / "bin" / name, directory.absolute() / name]
    return next((Path(found).absolute() for found in map(shutil.which, candidates) if found), None)


@dataclass(frozen=True)
class ToolRunner:
    """Runs commands in the working `directory`, with the directory of `executable` first on `PATH`."""

    executable: Path
    directory: Path
    timeout_seconds: float  # for each command
    on_line: Callable[[str], None] = lambda line: None  # receives the output while a command runs
    environment: Mapping[str, str] = field(default_factory=dict)  # variables to add

    def run(self, *command: str | Path) -> ToolOutput:
        """Run `command`, and kill all its descendants when it exits or is interrupted. Raises `ToolTimeoutError`."""
        deadline, lines, partial_line = time.monotonic() + self.timeout_seconds, list[str](), b""
        with (
            tempfile.NamedTemporaryFile(dir=self.directory) as writer,
            open(writer.name, "rb") as reader,
            self._start_process(command, writer.fileno()) as process,
        ):
            while process.returncode is None and time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(_POLL_SECONDS, deadline - time.monotonic()))
                *complete_lines, partial_line = (partial_line + reader.read()).split(b"\n")
                for line in map(_decode_line, complete_lines):
                    lines.append(line)
                    self.on_line(line)
            exit_status = process.returncode
        log = "\n".join([*lines, _decode_line(partial_line)])
        if exit_status is None:
            raise ToolTimeoutError(f"it did not finish in {self.timeout_seconds:g} s", log)
        return ToolOutput(exit_status, log)

    @contextmanager
    def _start_process(self, command: Sequence[str | Path], output: int) -> Iterator["subprocess.Popen[bytes]"]:
        search_path = os.pathsep.join([str(self.executable.parent), *os.get_exec_path()])
        environment = {**os.environ, **self.environment, "PATH": search_path, "TMPDIR": str(self.directory)}
        with subprocess.Popen(_WATCHDOG_COMMAND, stdin=subprocess.PIPE, process_group=0) as watchdog:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.directory,
                    env=environment | {"PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=watchdog.pid,
                )
            except OSError as error:
                raise InputError(f"cannot start {command[0]}: {error.strerror}. Check its installation") from None
            try:
                yield process
            finally:
                watchdog.communicate()
                process.kill()  # in case it left the group
                process.wait()


def _decode_line(line: bytes) -> str:
    """Return `line` without escape sequences. Of a progress bar that redraws itself, only the last state remains."""
    return _ESCAPE_SEQUENCE.sub("", line.decode(errors="replace")).rstrip("\r").rpartition("\r")[2]
