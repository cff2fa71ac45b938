"""Prints the commands' summaries. Markup and escape codes in a model's names are printed literally."""

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO

from compiler.reporting.build_report import format_build_table
from compiler.reporting.formatting import (
    escape_unprintable,
    format_duration,
    format_metrics,
    format_verification,
    group_host_nodes,
)
from compiler.reporting.progress import print_progress_lines, show_spinner
from compiler.reporting.report import Report
from compiler.reporting.survey import HostNode
from compiler.suggestions import format_list
from compiler.verification.comparison import Verification

_MAX_RULES, _MAX_HOST_GROUPS, _MAX_SUGGESTIONS = 8, 12, 3
_PIPED_TABLE_COLUMNS = 120


@dataclass
class _OutputMode:
    is_quiet: bool
    json_stream: TextIO | None  # the real stdout, until the JSON document is printed


_output_mode: ContextVar[_OutputMode | None] = ContextVar("output_mode", default=None)


@contextmanager
def suppress_summary(*, is_quiet: bool, is_json: bool) -> Iterator[None]:
    """Discard stdout in the block, except for `print_json` if `is_json`. `is_quiet` also disables progress."""
    token = _output_mode.set(_OutputMode(is_quiet, sys.stdout if is_json else None))
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        _output_mode.reset(token)


def print_line(text: object, style: str = "", *, stderr: bool = False) -> None:
    """Print `text` as one line, in the Rich `style` if the stream is a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if style and stream.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(stderr=stderr).print(Text(escape_unprintable(text), style), soft_wrap=True)
    else:
        print(escape_unprintable(text), file=stream)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for header in headers:
        table.add_column(Text(escape_unprintable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPED_TABLE_COLUMNS).print(table)


def print_json(get_data: Callable[[], object]) -> None:
    """Print the result of `get_data` if `--json` is set and no JSON document has been printed yet."""
    mode = _output_mode.get()
    if mode and mode.json_stream:
        print(json.dumps(get_data(), indent=1), file=mode.json_stream)
        mode.json_stream = None


def show_progress() -> AbstractContextManager[Callable[[str], None]]:
    """Return a context whose value is a function that displays the name of the current step on stderr."""
    if (mode := _output_mode.get()) and mode.is_quiet:
        return nullcontext(lambda step: None)
    return show_spinner() if sys.stderr.isatty() else print_progress_lines()


def show_failures(failures: Iterable[str]) -> None:
    """Print `failures` in the summary, or on stderr if the summary is suppressed."""
    for failure in failures:
        print_line(f"Failed: {failure}", "bold red", stderr=_output_mode.get() is not None)


def show_host_nodes(nodes: Sequence[HostNode], *, verbose: bool = False) -> None:
    groups = group_host_nodes(nodes)
    listed = groups if verbose else groups[:_MAX_HOST_GROUPS]
    if nodes:
        print_line("Host nodes:", "yellow")
    for group, next_group in zip(listed, [*listed[1:], None]):
        first, names = group[0], [node.name for node in group]
        count = f" x{len(group)}" * (len(group) > 1)
        print_line(f"  {first.op}{count} {format_list(names, len(names) if verbose else 3)}: {first.reason}")
        if first.remedy and (next_group is None or next_group[0].remedy != first.remedy):
            print_line(f"    {first.remedy}", "dim")
    if omitted_count := sum(map(len, groups[len(listed) :])):
        print_line(f"  and {omitted_count} more, which --verbose lists")


def show_verification(verification: Verification) -> None:
    print_line(format_verification(verification), "green" if verification.status == "verified" else "yellow")


def show_report(report: Report, *, verbose: bool = False) -> None:
    before, after = format_metrics(report.before), format_metrics(report.after)
    print_line(f"{report.label}, opset {report.opset}", "bold")
    for label, old, new in [("", "before", "after"), *((label, before[label], after[label]) for label in after)]:
        print_line(f"{label:<18} {old!s:<10} {new}")
    _show_rewrites(report, verbose)
    show_host_nodes(report.after.host_nodes, verbose=verbose)
    show_failures(report.failures)
    show_verification(report.verification)
    for note in report.notes:
        print_line(note)
    max_count = None if verbose else _MAX_SUGGESTIONS
    if (accuracy := report.precision.accuracy) and accuracy.layers:
        sensitive = [f"{layer.name} ({layer.error:.1e})" for layer in accuracy.layers[:max_count]]
        print_line(f"Most quantization-sensitive layers (1 - cosine in int8): {', '.join(sensitive)}")
    for suggestion in report.advice[:max_count]:
        print_line(
            f"Retraining suggestion (saves about {format_duration(suggestion.microseconds_saved)}): {suggestion.text}"
        )
    if estimate := report.after.estimate:
        print_line(f"Source of operator support data: {report.evidence}.", "dim")
        print_line(f"Source of latency estimates: {estimate.basis}.", "dim")
    if report.build:
        print_table(*format_build_table(report, report.build))
        for note in report.build.notes:
            print_line(note)


def _show_rewrites(report: Report, verbose: bool) -> None:
    fused = report.count_rewrites("fuse", "fold-weights")
    for label, counts in {
        "User rules": report.count_rewrites("user-rules"),
        "Fused": {name: count for name, count in fused.items() if name.startswith(("fuse", "fold"))},
        "Alternatives and layout": report.count_rewrites("choose-forms", "assign-layout"),
        "Lowered": report.count_rewrites("legalize"),
        "Fusion groups": report.after.layers,
    }.items():
        if entries := [f"{name} x{counts[name]}" for name in sorted(counts, key=lambda name: -counts[name])]:
            print_line(f"{label}: {format_list(entries, len(entries) if verbose else _MAX_RULES)}")


def show_timings(report: Report) -> None:
    rows: list[tuple[str, object, str]] = []
    for record in report.passes:
        rows.append((record.name, sum(rule.count for rule in record.rules), f"{record.seconds * 1e3:.1f}"))
        rows += [(f"  {rule.name}", rule.count, f"{rule.seconds * 1e3:.1f}") for rule in record.rules]
    print_table(["pass or rule", "rewrites", "ms"], rows)
