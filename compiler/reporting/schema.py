"""The JSON report. Its keys are listed here, so that renaming a field cannot change the stored format."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compiler.files.manifest import Port
    from compiler.quantization.accuracy import Accuracy
    from compiler.reporting.build_report import BuildReport
    from compiler.reporting.partial import ComparisonReport, PartialReport
    from compiler.reporting.provenance import Provenance
    from compiler.reporting.report import PassRecord, Report
    from compiler.reporting.survey import Survey
    from compiler.verification.comparison import Verification
    from targets.cost import PlanEstimate
    from targets.placement import MergeSummary

JSON_FORMAT, JSON_VERSION = "npufit-report", 1
COMPARISON_FORMAT = "npufit-comparison"


def serialize_report(report: Report) -> dict[str, Any]:
    """Return `report` as JSON data. A number that is not finite becomes None."""
    precision = report.precision
    return {
        **_serialize_header("build" if report.build else "compile", report.error, report.failures, report.provenance),
        **_copy_fields(report, "target variant evidence opset"),
        "inputs": [_serialize_port(port) for port in report.inputs],
        "outputs": [_serialize_port(port) for port in report.outputs],
        "before": serialize_survey(report.before),
        "after": serialize_survey(report.after),
        "passes": [_serialize_pass(record) for record in report.passes],
        "verification": serialize_verification(report.verification),
        "notes": list(report.notes),
        "advice": [_copy_fields(each, "topic text microseconds_saved nodes") for each in report.advice],
        "precision": {
            **_copy_fields(precision, "wide_nodes host_nodes"),
            "accuracy": precision.accuracy and _serialize_accuracy(precision.accuracy),
            "merging": precision.merging and _serialize_merging(precision.merging),
        },
        "build": report.build and _serialize_build(report.build),
    }


def serialize_partial_report(report: PartialReport) -> dict[str, Any]:
    """Return `report` as JSON data with the keys of `serialize_report`. What is unknown is None or empty."""
    return {
        **_serialize_header(report.command, report.error, [report.error] * bool(report.error), report.provenance),
        "target": report.target.name,
        **_copy_fields(report.target, "variant evidence"),
        "opset": None,
        "inputs": [],
        "outputs": [],
        "before": report.before and serialize_survey(report.before),
        "after": report.after and serialize_survey(report.after),
        "passes": [],
        "verification": None,
        "notes": list(report.notes),
        "advice": [],
        "precision": None,
        "build": None,
    }


def serialize_comparison_report(comparison: ComparisonReport) -> dict[str, Any]:
    """Return `comparison` as JSON data, with one report per target."""
    return {
        "format": COMPARISON_FORMAT,
        "version": JSON_VERSION,
        **serialize_status(next((report.error for report in comparison.reports if report.error), "")),
        "reports": [report.to_dict() for report in comparison.reports],
    }


def serialize_status(error: str) -> dict[str, Any]:
    """Return the keys that state whether a command succeeded. `error` is "" if it did."""
    return {"status": "failed" if error else "succeeded", "error": error or None}


def serialize_verification(verification: Verification) -> dict[str, Any]:
    """Return `verification` as JSON data."""
    return _copy_fields(verification, "status detail output_error inner_error tensors")


def _serialize_header(command: str, error: str, failures: list[str], provenance: Provenance) -> dict[str, Any]:
    return {
        "format": JSON_FORMAT,
        "version": JSON_VERSION,
        "command": command,
        **serialize_status(error),
        "failures": failures,
        "tool_version": provenance.tool_version,
        "source_files": [{"name": file.path.name, "sha256": file.get_sha256()} for file in provenance.source_files],
        "options": dict(provenance.options),
    }


def serialize_survey(survey: Survey) -> dict[str, Any]:
    """Return `survey` as JSON data."""
    return {
        **_copy_fields(survey, "nodes subgraphs"),
        "host_nodes": [
            _copy_fields(node, "name op reason remedy") | {"cause": node.cause.value} for node in survey.host_nodes
        ],
        "layers": dict(survey.layers),
        "partitions": [_copy_fields(partition, "name on_accelerator nodes") for partition in survey.partitions],
        "graph": [_copy_fields(node, "name op origin reads shape partition on_accelerator") for node in survey.graph],
        "estimate": survey.estimate and _serialize_estimate(survey.estimate),
    }


def _serialize_port(port: Port) -> dict[str, Any]:
    return {
        **_copy_fields(port, "name dtype shape role layout stride"),
        "pixels": port.pixels and _copy_fields(port.pixels, "format mean std image_fit"),
        "quantization": port.quantization and _copy_fields(port.quantization, "dtype scale zero_point axis source"),
    }


def _serialize_estimate(estimate: PlanEstimate) -> dict[str, Any]:
    layer_keys = "name op on_accelerator microseconds multiply_adds efficiency"
    return {
        **_copy_fields(estimate, "microseconds multiply_adds efficiency crossing_microseconds basis"),
        "layers": [_copy_fields(layer, layer_keys) for layer in estimate.layers],
    }


def _serialize_pass(record: PassRecord) -> dict[str, Any]:
    return {
        **_copy_fields(record, "name seconds nodes"),
        "rules": [_copy_fields(rule, "name count seconds sources approximate summary") for rule in record.rules],
    }


def _serialize_accuracy(accuracy: Accuracy) -> dict[str, Any]:
    return {
        **_copy_fields(accuracy, "samples wanted cosine_at_8_bits cosine metric score held_out max_microseconds"),
        "steps": [
            _copy_fields(step, "name count changes_values accepted microseconds cosine error score")
            for step in accuracy.steps
        ],
        "layers": [_copy_fields(layer, "name op tensors error measured_alone widened") for layer in accuracy.layers],
    }


def _serialize_build(build: BuildReport) -> dict[str, Any]:
    return {
        **_copy_fields(build, "tool is_cached subgraphs host_node_count int16_nodes microseconds cycles"),
        **_copy_fields(build, "cosine samples notes"),
        "host_nodes": [_copy_fields(node, "name op origin is_predicted") for node in build.host_nodes],
    }


def _serialize_merging(merging: MergeSummary) -> dict[str, Any]:
    return {
        "chains": [_copy_fields(chain, "kind convolutions bytes_saved") for chain in merging.chains],
        **_copy_fields(merging, "bytes_unmerged bytes_saved bytes_saved_by_vendor differences"),
    }


def _copy_fields(record: object, keys: str) -> dict[str, Any]:
    """Return the attributes of `record` that the space-separated `keys` name. Each is a scalar or a list of names."""
    return {key: _to_json_value(getattr(record, key)) for key in keys.split()}


def _to_json_value(value: object) -> object:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return list(value) if isinstance(value, list | tuple) else value
