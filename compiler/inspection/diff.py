"""Compares two JSON reports. The status and provenance keys are optional: older reports lack them."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from compiler.reporting.formatting import format_target_label
from compiler.reporting.schema import JSON_FORMAT, JSON_VERSION
from patterns import InputError

DIFF_FORMAT = "npufit-diff"
_MAX_LATENCY_INCREASE = 0.01  # as a fraction of the old latency
_MAX_COSINE_DECREASE = 1e-4

Scalar = str | int | float | None


@dataclass(frozen=True)
class ReportSummary:
    """The comparable contents of a report. A metric that it does not record is None."""

    metrics: dict[str, Scalar]
    options: dict[str, Any] | None
    host_nodes: dict[str, str]  # the operator and the reason, by node name
    int16_nodes: list[str]
    rewrite_counts: Counter[str]
    latencies_us: dict[str, float]  # by operator type: node names change between compilations


class Change(NamedTuple):
    old: Any
    new: Any


@dataclass(frozen=True)
class ReportDiff:
    """The differences between two reports. `metrics` also has the unchanged values."""

    metrics: dict[str, Change]
    sections: dict[str, dict[str, Change]]
    regressions: list[str]  # keys of `metrics`

    def to_dict(self) -> dict[str, Any]:
        """Return the diff as JSON data."""
        tables = {"metrics": self.metrics, **self.sections}
        changes = {title: {key: change._asdict() for key, change in table.items()} for title, table in tables.items()}
        return {"format": DIFF_FORMAT, "version": JSON_VERSION, "regressions": self.regressions, **changes}


def read_report_summary(path: Path) -> ReportSummary:
    """Return the summary of the JSON report at `path`."""
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != JSON_FORMAT:
            raise ValueError(f"its format is {data['format']!r}, not {JSON_FORMAT!r}")
        if data["version"] != JSON_VERSION:
            raise InputError(
                f"{path} has version {data['version']!r}, and this npufit reads {JSON_VERSION}. Upgrade it"
            )
        return _summarize_report(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a JSON report: {cause}. Write one with --report FILE.json") from None


def compare_reports(old: ReportSummary, new: ReportSummary) -> ReportDiff:
    """Return what changed from `old` to `new`."""
    metrics = {key: Change(value, new.metrics[key]) for key, value in old.metrics.items()}
    has_options = old.options is not None and new.options is not None
    sections = {"options": _find_changes(old.options or {}, new.options or {}) if has_options else {}}
    if metrics["nodes"].old is not None and metrics["nodes"].new is not None:
        sections |= {
            "host_nodes": _find_changes(old.host_nodes, new.host_nodes),
            "int16_nodes": _find_changes(*(dict.fromkeys(each.int16_nodes, "int16") for each in (old, new))),
            "rewrites": _find_changes(old.rewrite_counts, new.rewrite_counts),
            "microseconds_by_op": _find_changes(old.latencies_us, new.latencies_us),
        }
    return ReportDiff(metrics, sections, [key for key, change in metrics.items() if _is_regression(key, change)])


def _summarize_report(data: Any) -> ReportSummary:
    """Return the summary of the report `data`. The conversions raise on a value of the wrong type."""
    survey = data["before"] if data.get("command") == "check" else data["after"]
    estimate, precision = survey and survey["estimate"], data["precision"]
    accuracy = precision and precision["accuracy"]
    latencies_us: dict[str, float] = {}
    for layer in estimate["layers"] if estimate else ():
        latencies_us[str(layer["op"])] = latencies_us.get(str(layer["op"]), 0) + (layer["microseconds"] or 0)
    rewrite_counts: Counter[str] = Counter()
    for rule in (rule for record in data["passes"] for rule in record["rules"] if rule["count"]):
        rewrite_counts[str(rule["name"])] += int(rule["count"])
    return ReportSummary(
        metrics={
            "status": str(data.get("status", "succeeded")),
            "target": format_target_label(data["target"], data["variant"]),
            "tool_version": data.get("tool_version"),
            "source_sha256": "+".join(file["sha256"] or "?" for file in data.get("source_files", ())) or None,
            "opset": data["opset"],
            "nodes": int(survey["nodes"]) if survey else None,
            "host_nodes": len(survey["host_nodes"]) if survey else None,
            "subgraphs": int(survey["subgraphs"]) if survey else None,
            "int16_nodes": len(precision["wide_nodes"]) if precision else None,
            "microseconds": _get_number(estimate, "microseconds"),
            "cosine": _get_number(accuracy, "cosine"),
            "verification": str(data["verification"]["status"]) if data["verification"] else None,
        },
        options=dict(data["options"]) if "options" in data else None,
        host_nodes={str(node["name"]): f"{node['op']}: {node['reason']}" for node in survey["host_nodes"]}
        if survey
        else {},
        int16_nodes=list(map(str, precision["wide_nodes"])) if precision else [],
        rewrite_counts=rewrite_counts,
        latencies_us={op_type: round(latency_us, 1) for op_type, latency_us in latencies_us.items()},
    )


def _get_number(table: Mapping[str, Any] | None, key: str) -> float | None:
    return float(table[key]) if table and table[key] is not None else None


def _find_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Change]:
    """Return the entries that differ between `old` and `new`. An absent one is None."""
    return {key: Change(old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}


def _is_regression(metric: str, change: Change) -> bool:
    old, new = change
    if metric == "status":
        return bool(new != "succeeded")
    if old is None or new is None:
        return False
    match metric:
        case "host_nodes" | "subgraphs":
            # Offloading a model that ran entirely on the host raises its subgraph count from 0.
            return bool(new > max(old, metric == "subgraphs"))
        case "microseconds":
            return bool(new > old * (1 + _MAX_LATENCY_INCREASE))
        case "cosine":
            return bool(new < old - _MAX_COSINE_DECREASE)
        case "verification":
            return bool(old == "verified" != new)
    return False
