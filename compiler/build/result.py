"""A compiled model with the vendor's build of it."""

import io
import os
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from compiler.build.errors import create_build_error
from compiler.build.session import ToolSession
from compiler.files.writing import write_file
from compiler.quantization.calibration.samples import Feeds, read_samples
from compiler.reporting.report import Report
from compiler.result import Result
from patterns import Array, InputError
from targets import BuildResult
from targets.process import ToolError
from targets.toolchain import ConfigRequest


@dataclass(frozen=True)
class MeasuredAccuracy:
    """The cosine similarity of the float and the quantized model: the mean over samples, for the worst output."""

    cosine: float
    sample_count: int
    score: float  # of `Options.metric`


@dataclass(frozen=True, kw_only=True)
class Build(BuildResult):
    """The return value of `build_model`. It holds its files in memory, and writes nothing until asked to."""

    compiled: Result = field(repr=False)  # its report has the predictions, and in `build` the values read back
    accuracy: MeasuredAccuracy | None = None  # on samples that calibration did not use
    is_cached: bool = False
    session: ToolSession = field(repr=False)
    request: ConfigRequest = field(repr=False)

    @property
    def report(self) -> Report:
        """The report of the compilation, with the results of the build."""
        return self.compiled.report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file for the board. If the board needs several files, it is a tar archive of them."""
        tool = self.session.tool
        names = [name for name in self.files if any(map(PurePosixPath(name).match, tool.board_file_patterns))]
        if tool.board_file_suffix != ".tar":
            write_file(path, self.files[names[0]])
            return
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for name in names:
                member = tarfile.TarInfo(name)
                member.size = len(self.files[name])
                archive.addfile(member, io.BytesIO(self.files[name]))
        write_file(path, buffer.getvalue())

    def save_quantized_model(self, path: str | os.PathLike[str]) -> None:
        """Write the vendor's quantized ONNX model, which only the vendor's own runtime loads."""
        if (name := self.session.tool.quantized_model_path) not in self.files:
            raise InputError(f"{self.session.tool.name} wrote no quantized model besides the file for the board")
        write_file(path, self.files[name or ""])

    def run(self, data: Any) -> list[dict[str, Array]]:
        """Run the vendor's quantized model on this PC, and return the outputs by name for each sample in `data`.

        `data` holds inputs of the compiled model, in any form that `calibrate` takes. Each call starts the vendor's
        runtime, which takes seconds, so pass all samples at once. Raises `BuildError`.
        """
        if data is None:
            raise InputError("there are no samples to run. Give an array, arrays by input name, or a path")
        options = replace(self.compiled.options, calibrate=data, hold_out=False)
        return self.run_samples(read_samples(self.compiled.model, options) or [])

    def run_samples(self, samples: Sequence[Mapping[str, Array]]) -> list[Feeds]:
        """Like `run`, for `samples` that already have the shapes and types of the compiled model's inputs."""
        try:
            outputs = self.session.run_inference(self, replace(self.request, samples=samples))
        except ToolError as error:
            raise create_build_error(f"the runtime of {self.session.tool.name}", error, {}) from None
        names = [value.name or "" for value in self.compiled.model.graph.outputs]
        return [dict(zip(names, arrays)) for arrays in outputs]
