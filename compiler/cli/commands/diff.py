"""Compare two JSON reports: placement, latency, accuracy, options and rules."""

import argparse
from pathlib import Path

from compiler.cli.arguments import add_output_modes
from compiler.inspection.diff import Change, ReportDiff, compare_reports, read_report_summary
from compiler.reporting import terminal
from compiler.reporting.formatting import format_duration

_MAX_CHANGES = 10  # per section
_DIGEST_LENGTH = 12
_LABELS = {
    "microseconds": "estimated latency",
    "cosine": "predicted cosine",
    "source_sha256": "source SHA-256",
    "microseconds_by_op": "estimated latency by operator",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, help="the baseline .json report")
    parser.add_argument("new", type=Path, help="the .json report to compare with it")
    parser.add_argument(
        "--fail-on-regression",
        action="store_true",
        help="fail if placement, latency or accuracy is worse in the new one",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="list every change")
    add_output_modes(parser)


def run(parsed: argparse.Namespace) -> int:
    diff = compare_reports(read_report_summary(parsed.old), read_report_summary(parsed.new))
    terminal.print_json(diff.to_dict)
    _show_diff(diff, None if parsed.verbose else _MAX_CHANGES)
    if parsed.fail_on_regression and diff.regressions:
        terminal.show_failures([f"regression in {', '.join(map(_get_label, diff.regressions))}"])
        return 1
    return 0


def _show_diff(diff: ReportDiff, max_changes: int | None) -> None:
    rows = [
        [_get_label(key), *(_format_value(key, value) for value in change), _describe_change(diff, key, change)]
        for key, change in diff.metrics.items()
        if change != (None, None)
    ]
    terminal.print_table(["", "old", "new", "change"], rows)
    for section, changes in diff.sections.items():
        if changes:
            terminal.print_line(f"Changes in {_get_label(section)}:", "bold")
        items = list(changes.items())
        if section == "microseconds_by_op":
            items.sort(key=lambda item: -abs((item[1].new or 0) - (item[1].old or 0)))
        for name, change in items[:max_changes]:
            terminal.print_line(f"  {name}: {' -> '.join(_format_value(section, value) for value in change)}")
        if omitted_count := len(items) - len(items[:max_changes]):
            terminal.print_line(f"  and {omitted_count} more, which --verbose lists")


def _get_label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " "))


def _format_value(key: str, value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, int | float) and key.startswith("microseconds"):
        return format_duration(value)
    if key == "source_sha256":
        return "+".join(digest[:_DIGEST_LENGTH] for digest in str(value).split("+"))
    return f"{value:.5f}" if key == "cosine" else str(value)


def _describe_change(diff: ReportDiff, key: str, change: Change) -> str:
    old, new = change
    if old == new or None in change:
        description = ""
    elif key == "microseconds" and old:
        description = f"{new / old - 1:+.1%}"
    else:
        description = f"{new - old:+.3g}" if all(isinstance(value, int | float) for value in change) else "changed"
    return description + " (regression)" * (key in diff.regressions)
