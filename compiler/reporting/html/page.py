"""Renders the sections of the HTML report."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from compiler.quantization.accuracy import Accuracy
from compiler.quantization.precision import Precision
from compiler.reporting.build_report import format_build_table
from compiler.reporting.formatting import format_duration, format_metrics, format_verification, group_host_nodes
from compiler.reporting.html import charts, graph
from compiler.reporting.html.markup import Html, create_element, join_markup, render_names, render_table
from targets.cost import PlanEstimate

if TYPE_CHECKING:
    from compiler.files.manifest import Port
    from compiler.reporting.partial import PartialReport
    from compiler.reporting.provenance import Provenance
    from compiler.reporting.report import Report
    from compiler.reporting.survey import HostNode, Survey

_MAX_TABLE_ROWS = 10


def render_report(report: Report, title: str) -> Html:
    """Return the summary and the non-empty sections of `report`."""
    sections = {
        "Vendor build": _render_build(report),
        "Quantized accuracy": _render_accuracy(report.precision),
        "Host nodes": _render_host_nodes(report.after.host_nodes),
        "Inputs and outputs": _render_ports(report),
        "Latency per layer": _render_latency(report.before.estimate, report.after.estimate),
        "Graph": _render_graphs(report),
        "Retraining suggestions": _render_suggestions(report),
        "Merged convolutions": _render_merging(report.precision),
        "Applied rules": _render_rules(report),
        "Host nodes of the source model": _render_host_nodes(report.before.host_nodes),
        "Provenance": _render_provenance(report.provenance),
    }
    return join_markup([_render_summary(report, title), _render_sections(sections)])


def render_partial_report(report: PartialReport, title: str) -> Html:
    """Return the status of `report`, and the placement of the source model if it is known."""
    state = ", before compilation" if report.before else ""
    heading = create_element("h1", title, create_element("span.muted", f" for {report.label}{state}"))
    failures = _render_failures([report.error] * bool(report.error), has_stale_outputs=report.command != "check")
    sections = {
        "Graph": graph.render_graph(report.before) if report.before else None,
        "Host nodes after compilation": _render_host_nodes(report.after.host_nodes) if report.after else None,
        "Provenance": _render_provenance(report.provenance),
    }
    placement = report.before and render_check(report.before, report.notes)
    return join_markup([heading, failures, placement, _render_sections(sections)])


def render_check(survey: Survey, notes: Sequence[str]) -> Html:
    """Return the metrics and host nodes of `survey`, with `notes`."""
    cards = (_render_card(label, create_element("b", value)) for label, value in format_metrics(survey).items())
    return join_markup(
        [create_element("div.cards", cards), _render_notes(notes), _render_host_nodes(survey.host_nodes)]
    )


def render_diff(heading: str, removed: Sequence[str], added: Sequence[str]) -> Html:
    """Return the `removed` and `added` lines under a collapsible `heading`."""
    lines = [
        *(create_element("del", f"- {line}") for line in removed),
        *(create_element("ins", f"+ {line}") for line in added),
    ]
    return create_element(
        "details.diff",
        create_element("summary", heading),
        create_element("pre", lines),
        open="" if len(lines) < 40 else None,
    )


def _render_sections(sections: Mapping[str, Html | None]) -> Html:
    """Return each non-empty section under its heading."""
    return join_markup(
        create_element("section", create_element("h2", heading), content)
        for heading, content in sections.items()
        if content
    )


def _render_failures(failures: Sequence[str], *, has_stale_outputs: bool) -> Html | None:
    lines = [create_element("p", create_element("b", "Failed: "), failure) for failure in failures]
    warning = create_element("p", "No model was written. This report does not describe any existing output file.")
    return create_element("div.failure", lines, warning if has_stale_outputs else None) if failures else None


def _render_provenance(provenance: Provenance) -> Html:
    options = {name: value for name, value in provenance.options.items() if value}
    rows = [
        ("npufit", provenance.tool_version),
        *((file.path.name, f"SHA-256 {file.get_sha256() or 'unknown'}") for file in provenance.source_files),
        *((name, json.dumps(value, ensure_ascii=False)) for name, value in options.items()),
    ]
    return render_table(["input", "value"], rows)


def _render_summary(report: Report, title: str) -> Html:
    before, after = format_metrics(report.before), format_metrics(report.after)
    cards = (
        _render_card(label, create_element("span.muted", before[label], " \u2192 "), create_element("b", after[label]))
        for label in after
    )
    status = create_element(
        "p.status" + ".passed" * (report.verification.status == "verified"), format_verification(report.verification)
    )
    evidence = [f"Source of operator support data: {report.evidence}."] if report.after.estimate else []
    heading = create_element("h1", title, create_element("span.muted", f" for {report.label}, opset {report.opset}"))
    failures = _render_failures(report.failures, has_stale_outputs=bool(report.error))
    notes = _render_notes([*report.notes, *evidence])
    return create_element("header", heading, failures, create_element("div.cards", cards), status, notes)


def _render_ports(report: Report) -> Html:
    rows = [
        (direction, port.name, port.dtype, port.shape, port.role, port.layout, port.stride, _format_encoding(port))
        for direction, ports in (("input", report.inputs), ("output", report.outputs))
        for port in ports
    ]
    header = ["", "name", "type", "shape", "role", "layout", "stride", "encoding"]
    return render_table(header, (["" if cell is None else str(cell) for cell in row] for row in rows))


def _format_encoding(port: Port) -> str:
    if quantization := port.quantization:
        scale = f"scale {quantization.scale[0]:g}" if quantization.axis is None else "per-channel scales"
        return f"{quantization.dtype} with {scale}, from {quantization.source}"
    return f"{port.pixels.format}, {port.pixels.image_fit}" if port.pixels else ""


def _render_card(label: str, *value: Html) -> Html:
    return create_element("div.card", create_element("small", label), create_element("div", value))


def _render_notes(notes: Sequence[str]) -> Html:
    return create_element("ul.notes", (create_element("li", note) for note in notes))


def _render_before_after(before: object, after: object) -> Html:
    return create_element(
        "div.before-after",
        create_element("div", create_element("h3", "Before"), before),
        create_element("div", create_element("h3", "After"), after),
    )


def _render_host_nodes(nodes: Sequence[HostNode]) -> Html | None:
    header = ["operator", "nodes", "reason", *["suggested fix"] * any(node.remedy for node in nodes)]
    rows = (
        [
            create_element("b", first.op),
            render_names([node.name for node in (first, *others)]),
            first.reason,
            first.remedy,
        ][: len(header)]
        for first, *others in group_host_nodes(nodes)
    )
    return render_table(header, rows) if nodes else None


def _render_graphs(report: Report) -> Html:
    swatches = [create_element(f"i.swatch.npu{index}") for index in range(graph.SUBGRAPH_COLOR_COUNT)]
    legend_entries = [swatches, "accelerator subgraphs ", create_element("i.swatch.host"), "host."]
    hint = " Click a block to expand it. Nodes that only compute constants are omitted."
    legend = create_element("p.muted", legend_entries if report.after.estimate else None, hint)
    return join_markup(
        [legend, _render_before_after(graph.render_graph(report.before), graph.render_graph(report.after))]
    )


def _render_latency(before: PlanEstimate | None, after: PlanEstimate | None) -> Html | None:
    if before is None or after is None or not after.layers:
        return None
    slowest = sorted(after.layers, key=lambda layer: -layer.microseconds)[:_MAX_TABLE_ROWS]
    rows = (
        [
            create_element("b", layer.op),
            render_names([layer.name]),
            format_duration(layer.microseconds),
            f"{layer.efficiency:.0%}" if layer.multiply_adds and layer.on_accelerator else "",
            charts.render_fraction(
                layer.microseconds, slowest[0].microseconds, "npu0" if layer.on_accelerator else "host"
            ),
        ]
        for layer in slowest
    )
    legend = [create_element("i.swatch.npu0"), "accelerator ", create_element("i.swatch.host"), "host. "]
    basis = f"Estimates in execution order, on one scale. Source: {after.basis}."
    header = ["operator", "node", "latency", "utilization", ""]
    details = create_element("details", create_element("summary", "Slowest layers"), render_table(header, rows))
    return join_markup(
        [
            create_element("p.muted", legend, basis),
            _render_before_after(*charts.render_latency_charts([before, after])),
            details,
        ]
    )


def _render_suggestions(report: Report) -> Html | None:
    rows = (
        [entry.text, format_duration(entry.microseconds_saved), render_names(entry.nodes)] for entry in report.advice
    )
    return render_table(["architecture change", "estimated saving", "nodes"], rows) if report.advice else None


def _render_build(report: Report) -> Html | None:
    if report.build is None:
        return None
    return join_markup([render_table(*format_build_table(report, report.build)), _render_notes(report.build.notes)])


def _render_accuracy(precision: Precision) -> Html | None:
    if (accuracy := precision.accuracy) is None:
        return None
    max_error = max((layer.error for layer in accuracy.layers), default=0)
    rows = [
        [
            create_element("b", layer.op),
            render_names([layer.name]),
            f"{layer.error:.1e}" + " (shared)" * (not layer.measured_alone),
            charts.render_fraction(layer.error, max_error),
            "promoted" * layer.widened,
        ]
        for layer in accuracy.layers
    ]
    header = ["operator", "node", "estimated 1 - cosine in int8", "", ""]
    source = "held-out" if accuracy.held_out else "calibration"
    headline = (
        f"Output cosine similarity, simulated on {accuracy.samples} {source} "
        f"samples: {accuracy.cosine_at_8_bits:.4f} in int8, and {accuracy.cosine:.4f} as compiled."
    )
    other_layers = (
        create_element(
            "details", create_element("summary", "Other layers"), render_table(header, rows[_MAX_TABLE_ROWS:])
        )
        if rows[_MAX_TABLE_ROWS:]
        else None
    )
    return join_markup(
        [
            create_element("p", headline),
            _render_search(accuracy),
            render_table(header, rows[:_MAX_TABLE_ROWS]),
            other_layers,
        ]
    )


def _render_search(accuracy: Accuracy) -> Html | None:
    if len(accuracy.steps) < 2:
        return None
    rows = (
        [
            create_element("b", step.name),
            str(step.count or ""),
            format_duration(step.microseconds),
            f"{step.score:.4f}",
            f"{step.error:.1e}",
            "accepted" + ", changes float values" * step.changes_values if step.accepted else "",
        ]
        for step in accuracy.steps
    )
    header = ["step", "tensors or nodes", "latency", accuracy.metric, "relative error", ""]
    return join_markup([charts.render_accuracy_chart(accuracy), render_table(header, rows)])


def _render_merging(precision: Precision) -> Html | None:
    if (merging := precision.merging) is None or not merging.chains:
        return None
    rows = ([chain.kind, render_names(chain.convolutions), f"{chain.bytes_saved:,}"] for chain in merging.chains)
    return join_markup(
        [render_table(["chain", "convolutions", "bytes saved"], rows), _render_notes(merging.differences)]
    )


def _render_rules(report: Report) -> Html | None:
    rows = [
        [
            create_element("span.muted", record.name),
            [
                create_element("b", rule.name),
                " (approximate)" * rule.approximate,
                create_element("div.muted", rule.summary),
            ],
            rule.count,
            render_names(list(dict.fromkeys(rule.sources))),
        ]
        for record in report.passes
        for rule in record.rules
        if rule.count and rule.sources
    ]
    return render_table(["pass", "rule", "rewrites", "source nodes"], rows) if rows else None
