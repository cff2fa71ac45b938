"""Runs a vendor's tool on a set of files: in a temporary directory, with progress, a timeout and the cache."""

import io
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from compiler.build.cache import BuildCache, compute_cache_key, get_default_cache_directory
from compiler.files.config_files import ConfigFile
from compiler.files.temporary import create_temporary_directory
from compiler.files.transaction import open_transaction
from compiler.files.writing import write_file, write_model
from patterns import Array, InputError
from targets import BuildResult, Target
from targets.process import ToolError, ToolRunner
from targets.toolchain import ConfigRequest, VendorTool

DEFAULT_TIMEOUT_SECONDS = 7200
_LOG_ENTRY = "npufit.log"
PathLike: TypeAlias = str | os.PathLike[str]


class CachedBuild(NamedTuple):
    result: BuildResult
    is_cached: bool


@dataclass(frozen=True)
class ToolSession:
    """An installed vendor tool, and the settings of its runs. A failed run raises `ToolError`, and is not cached."""

    tool: VendorTool
    executable: Path
    timeout_seconds: float
    cache: BuildCache | None
    progress: Callable[[str], None]

    @classmethod
    def create(
        cls,
        target: Target,
        toolchain: PathLike | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        cache: PathLike | bool = True,
        progress: Callable[[str], None] = lambda step: None,
    ) -> "ToolSession":
        """Find the tool of `target`. The arguments are those of `build_model`. Raises `InputError`."""
        tool = cls.require_tool(target)
        if not timeout > 0:
            raise InputError(f"--timeout must be a positive number of seconds, got {timeout:g}")
        executable = tool.find_executable(None if toolchain is None else Path(os.path.expanduser(toolchain)))
        directory = get_default_cache_directory() if isinstance(cache, bool) else Path(os.path.expanduser(cache))
        return cls(tool, executable, timeout, BuildCache(directory) if cache else None, progress)

    @staticmethod
    def require_tool(target: Target) -> VendorTool:
        """Return the vendor tool of `target`. Raise `InputError` if npufit cannot run one."""
        if (tool := target.toolchain.create_tool() if target.toolchain else None) is None:
            command = "compile --vendor-config" if target.toolchain else "compile"
            raise InputError(f"npufit cannot run a vendor's tool for {target.name}. Use `{command}`")
        return tool

    def run_build(self, files: Mapping[Path, ConfigFile], model_path: Path) -> CachedBuild:
        """Build the model at `model_path` among `files`, whose paths are relative to the build directory."""

        def build(runner: ToolRunner) -> dict[str, bytes]:
            output = self.tool.run_build(runner, model_path)
            board_patterns = self.tool.board_file_patterns
            if output.exit_status or not all(any(runner.directory.glob(pattern)) for pattern in board_patterns):
                raise output.create_error(self.tool.parse_error(output.log))
            patterns = (*board_patterns, *self.tool.kept_file_patterns)
            paths = sorted({path for pattern in patterns for path in runner.directory.glob(pattern) if path.is_file()})
            kept = {path.relative_to(runner.directory).as_posix(): path.read_bytes() for path in paths}
            return kept | {_LOG_ENTRY: output.log.encode()}

        entry, is_cached = self._run_cached("starting", files, build, reports_stages=True)
        log = entry.pop(_LOG_ENTRY).decode()
        return CachedBuild(self.tool.parse_result(log, entry), is_cached)

    def run_inference(self, build: BuildResult, request: ConfigRequest) -> list[list[Array]]:
        """Return the outputs of the quantized model of `build` for each of `request.samples`."""

        def infer(runner: ToolRunner) -> dict[str, bytes]:
            arrays = itertools.chain.from_iterable(self.tool.run_inference(runner, request))
            np.savez(buffer := io.BytesIO(), *arrays)
            return {"outputs.npz": buffer.getvalue()}

        contents = {**build.files, **self.tool.generate_inference_files(request)}
        files = {Path(name): content for name, content in contents.items()}
        entry, _ = self._run_cached("running the quantized model", files, infer, reports_stages=False)
        arrays, count = list(np.load(io.BytesIO(entry["outputs.npz"])).values()), len(request.model.graph.outputs)
        return [arrays[start : start + count] for start in range(0, len(arrays), count)]

    def _run_cached(
        self,
        first_stage: str,
        files: Mapping[Path, ConfigFile],
        run: Callable[[ToolRunner], dict[str, bytes]],
        *,
        reports_stages: bool,
    ) -> tuple[dict[str, bytes], bool]:
        """Return the files that `run` returns in a directory with `files`, and whether they come from the cache."""
        stages = [first_stage]

        def report_stage(line: str) -> None:
            if reports_stages and (stage := self.tool.parse_progress(line)) and stage != stages[-1]:
                stages.append(stage)
                self.progress(f"{self.tool.name}: {stage}")

        with create_temporary_directory() as temporary:
            directory = temporary / "build"
            with open_transaction():
                for path, content in files.items():
                    if isinstance(content, ir.Model):
                        write_model(content, directory / path)
                    else:
                        write_file(directory / path, content)
            installed = [
                (str(path), path.stat().st_size, path.stat().st_mtime_ns)
                for path in self.tool.list_installed_files(self.executable)
            ]
            key = compute_cache_key(directory, repr((self.tool, first_stage, installed)))
            if self.cache and (entry := self.cache.load(key)):
                return entry, True
            self.progress(f"{self.tool.name}: {first_stage}")
            try:
                entry = run(ToolRunner(self.executable, directory, self.timeout_seconds, report_stage))
            except ToolError as error:  # its message goes into reports, which have no local paths
                message = str(error).replace(f"{directory.resolve()}{os.sep}", "")
                raise type(error)(message, error.log) from None
        if self.cache:
            self.cache.store(key, entry)
        return entry, False
