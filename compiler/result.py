"""A compiled model, and the files that can be written from it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from compiler.build.vendor_config import write_vendor_config
from compiler.files.split import write_split
from compiler.files.writing import serialize_model, write_model
from compiler.options import Options
from compiler.quantization.calibration.ranges import write_ranges
from compiler.quantization.precision import Precision
from compiler.quantization.simulation import simulate
from compiler.reporting.report import Report
from patterns import InputError
from targets import ExecutionPlan, Partition, Target

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True, repr=False)
class Result:
    """The return value of `compile_model`. A notebook displays it as its report."""

    model: ir.Model
    report: Report
    target: Target
    options: Options
    precision: Precision
    head: ir.Model | None = None  # the decoding that `cut_head` removed, which consumes this model's outputs

    @property
    def plan(self) -> ExecutionPlan:
        """The device and bit width of every node."""
        return self.precision.plan

    @property
    def partitions(self) -> list[Partition]:
        """The partitions of the model, in execution order."""
        return list(self.plan.partitions)

    def to_proto(self) -> onnx.ModelProto:
        """Return the model as a `ModelProto`."""
        return onnx.ModelProto.FromString(serialize_model(self.model))

    def to_networkx(self) -> networkx.DiGraph[str]:
        """Return the nodes by name, each with its `op`, `origin`, `shape`, `partition` and `on_accelerator`."""
        return self.report.after.to_networkx()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. An existing file is replaced only by a complete one."""
        write_model(self.model, path)

    def split(self, folder: str | os.PathLike[str]) -> None:
        """Write one model for each partition and a manifest to the directory `folder`, which `run_model` can run."""
        write_split(self.model, self.plan, self.target, folder, self.head, [*self.report.inputs, *self.report.outputs])

    def save_report(self, path: str | os.PathLike[str], title: str = "Model") -> None:
        """Write the report, as `.json` or `.html`."""
        self.report.save(path, title)

    def save_vendor_config(self, path: str | os.PathLike[str], model_path: str | os.PathLike[str]) -> None:
        """Write the vendor tool's settings for the model that `save` wrote to `model_path`."""
        write_vendor_config(self, path, model_path)

    def save_ranges(self, path: str | os.PathLike[str]) -> None:
        """Write the calibrated ranges as an `.npz`, for the `ranges` option."""
        if not self.precision.ranges:
            raise InputError("there are no ranges to save. Compile with --calibrate")
        write_ranges(self.precision.ranges, path)

    def save_simulation(self, path: str | os.PathLike[str]) -> None:
        """Write a model with the same interface and the target's integer arithmetic. It needs ranges."""
        write_model(simulate(self), path)

    def __repr__(self) -> str:
        return f"<Result for {self.target.name}: {self.report.after}, {self.report.verification.status}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
