"""Measures the CPU time and peak memory of a subprocess, including start-up and exit."""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
NPUFIT = [sys.executable, "-m", "compiler"]


class Usage(NamedTuple):
    seconds: float  # of CPU time, user and system
    megabytes: float  # peak resident set size
    output: str


def write_bytecode() -> None:
    """Compile the packages to bytecode, as installation does. A checkout may lack it."""
    for package in "compiler", "passes", "patterns", "targets":
        compileall.compile_dir(ROOT / package, quiet=1)


def measure_process(*command: object) -> Usage:
    """Run `command` on one thread and return its resource usage. Exits if it fails."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status:
            sys.exit(f"{process.args} failed:\n{log.read()}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, log.read())


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
