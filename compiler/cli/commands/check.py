"""Show how the vendor's tool would place the nodes of an unmodified model, and why."""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler import BuildError, CompileError, InputError, Options, compare_targets
from compiler.build.builder import build_unmodified_model
from compiler.build.session import ToolSession
from compiler.cli.arguments import (
    add_output_modes,
    add_preparation,
    add_rewriting,
    add_variant,
    add_vendor_tool,
    collect_options,
    get_rule_files,
    get_tool_settings,
)
from compiler.cli.config import add_config
from compiler.cli.destinations import PathRegistry
from compiler.cli.parsing import parse_names
from compiler.cli.reports import add_report, report_failure, write_reports
from compiler.inspection.check import create_check_report
from compiler.inspection.explain import explain_nodes
from compiler.reporting import terminal
from compiler.reporting.formatting import format_metrics
from compiler.reporting.partial import ComparisonReport, PartialReport
from targets import Target, find_target, get_families
from targets.registry import is_target_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [-t TARGET,...] [options]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="the ONNX file")
    parser.add_argument(
        "-t", "--target", type=parse_names, action="extend", help="one target, or several to compare; by default all"
    )
    add_config(parser)
    add_variant(parser)
    parser.add_argument("--why", action="append", metavar="A,B", help="explain the placement of these nodes")
    parser.add_argument("--vendor", action="store_true", help="also run the vendor's own compiler, if it is installed")
    parser.add_argument(
        "--require-offload", action="store_true", help="fail if any node of the unmodified model runs on the host"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="list every host node")
    add_report(parser)
    add_output_modes(parser)
    add_preparation(parser)
    add_rewriting(parser)
    add_vendor_tool(parser)


def run(parsed: argparse.Namespace) -> None:
    options = collect_options(parsed)
    if not parsed.target and (parsed.why or parsed.vendor or parsed.require_offload):
        raise InputError("--why, --vendor and --require-offload need a target: add -t")
    targets = _resolve_targets(parsed.target or _list_accelerators(), Options(**options))
    for target in targets:
        if parsed.vendor and not (target.toolchain and target.toolchain.can_check_model):
            raise InputError(
                f"npufit cannot run a vendor's tool on an uncompiled model for {target.name}. Omit --vendor"
            )
    _register_paths(parsed)
    with report_failure(parsed, targets[0], Options(**options)), terminal.show_progress() as progress:
        reports = [_check_target(parsed, target, options, progress) for target in targets]
        comparison = _compare_compiled(parsed.model, reports, options, progress) if len(targets) > 1 else None
    write_reports(comparison or reports[0], parsed)
    if comparison:
        _show_comparison(comparison, show_notes=bool(parsed.why or parsed.vendor))
    else:
        _show_placement(reports[0], verbose=parsed.verbose, show_host_nodes=not parsed.why)
    if failures := [f"{report.error} (on {report.label})" for report in reports if report.error]:
        raise CompileError(failures[0])


def _list_accelerators() -> list[str]:
    return [family.name for family in get_families() if find_target(family.name).is_accelerator]


def _resolve_targets(target_names: list[str], options: Options) -> list[Target]:
    """Return the targets, applying --device and --sdk to those that accept them. At least one must."""
    targets, errors = [], []
    for name in target_names:
        try:
            targets.append(options.resolve_target(name))
        except InputError as error:
            targets.append(find_target(name))
            errors.append(error)
    if len(errors) == len(target_names):
        raise errors[0]
    return targets


def _register_paths(parsed: argparse.Namespace) -> None:
    files = PathRegistry()
    files.add_inputs("model", parsed.model)
    files.add_inputs("config", parsed.config)
    files.add_inputs("target", *filter(is_target_file, parsed.target or ()))
    files.add_inputs("rules", *get_rule_files(parsed))
    files.add_outputs("report", *parsed.report)


def _check_target(
    parsed: argparse.Namespace, target: Target, options: dict[str, Any], progress: Callable[[str], None]
) -> PartialReport:
    """Return the report for `target`, with the output of --why and --vendor among its notes."""
    progress(f"checking for {target.name}")
    report = create_check_report(parsed.model, target, Options(**options))
    if parsed.why:
        report.notes.extend(explain_nodes(parsed.model, parsed.why, target, progress=progress, **options))
    if parsed.vendor:
        session = ToolSession.create(target, progress=progress, **get_tool_settings(parsed))
        report.notes.extend(_describe_vendor_result(parsed.model, target, session))
    return report


def _compare_compiled(
    model: Path, reports: list[PartialReport], options: dict[str, Any], progress: Callable[[str], None]
) -> ComparisonReport:
    """Return `reports`, each completed with the placement after compilation for its target."""
    targets = [report.target for report in reports]
    comparison = compare_targets(model, targets, progress=progress, **options | {"require_offload": False})
    return ComparisonReport(
        [replace(report, after=comparison.after[report.label]) for report in reports], comparison.rows()
    )


def _show_placement(report: PartialReport, *, verbose: bool, show_host_nodes: bool) -> None:
    assert report.before is not None
    metrics = format_metrics(report.before)
    terminal.print_line(f"{report.target.name}, before compilation", "bold")
    terminal.print_table(metrics, [metrics.values()])
    if show_host_nodes:
        terminal.show_host_nodes(report.before.host_nodes, verbose=verbose)
    for note in report.notes:
        terminal.print_line(note)
    terminal.print_line(f"Source of operator support data: {report.target.evidence}.", "dim")


def _show_comparison(comparison: ComparisonReport, *, show_notes: bool) -> None:
    header, *rows = comparison.table
    terminal.print_table(header, rows)
    legend = "Each value is before -> after compilation. Latencies come from each target's own cost model."
    terminal.print_line(legend, "dim")
    for report in comparison.reports if show_notes else ():
        for note in report.notes:
            terminal.print_line(note)


def _describe_vendor_result(model: Path, target: Target, session: ToolSession) -> list[str]:
    """Run the vendor's compiler on `model`, and return its placement and latency as lines of text."""
    heading = f"The vendor's compiler for {target.name}, on the unmodified file:"
    try:
        build = build_unmodified_model(model, target, session)
    except BuildError as error:
        return [heading, f"  result: {error}"]
    host_ops = Counter(node.op_type for node in build.host_nodes)
    estimate = build.latency_us
    latency = f"{estimate:.0f} us (the vendor's estimate, without CPU time)" if estimate else "not reported"
    return [
        heading,
        "  result: compiled",
        f"  subgraphs: {build.subgraph_count}",
        f"  host nodes: {host_ops.total()}",
        f"  host operators: {', '.join(f'{count} {op}' for op, count in host_ops.most_common()) or 'none'}",
        f"  latency: {latency}",
    ]
