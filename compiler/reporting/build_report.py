"""What the vendor's tool reported for a build, beside the predictions of the compilation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from compiler.reporting.formatting import format_duration

if TYPE_CHECKING:
    from compiler.reporting.report import Report


@dataclass(frozen=True)
class VendorHostNode:
    """A node that the vendor's tool placed on the host."""

    name: str  # as the tool prints it
    op: str
    origin: str | None  # the source node
    is_predicted: bool


@dataclass(frozen=True, kw_only=True)
class BuildReport:
    """The values read back from one build. One that the tool does not report is None."""

    tool: str
    is_cached: bool
    subgraphs: int | None
    host_node_count: int | None
    host_nodes: list[VendorHostNode]
    int16_nodes: list[str] | None  # as the tool prints them
    microseconds: float | None  # the vendor's estimate, without CPU time
    cycles: int | None
    cosine: float | None  # between the float and the quantized model: the mean over samples, for the worst output
    samples: int  # that `cosine` was measured on. Calibration used none of them
    notes: list[str]


def format_build_table(report: Report, build: BuildReport) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows that compare the predictions in `report` with `build`."""
    estimate, accuracy = report.after.estimate, report.precision.accuracy
    predicted_us = estimate and sum(layer.microseconds for layer in estimate.layers if layer.on_accelerator)
    latency = format_duration(build.microseconds) if build.microseconds else build.cycles and f"{build.cycles:,} cycles"
    rows = [
        ("subgraphs", report.after.subgraphs, build.subgraphs),
        ("host nodes", len(report.after.host_nodes), build.host_node_count),
        (
            "int16 nodes",
            len(report.precision.wide_nodes),
            None if build.int16_nodes is None else len(build.int16_nodes),
        ),
        ("accelerator latency", format_duration(predicted_us) if predicted_us else None, latency),
        (
            "output cosine",
            accuracy and f"{accuracy.cosine:.4f}",
            None if build.cosine is None else f"{build.cosine:.4f} ({build.samples} samples not used in calibration)",
        ),
    ]
    header = ["", "predicted", build.tool + " (cached)" * build.is_cached]
    return header, [["-" if cell is None else str(cell) for cell in row] for row in rows]
