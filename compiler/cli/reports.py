"""The `--report` option, and the report of a command that fails."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from compiler.cli.arguments import get_rule_files
from compiler.cli.destinations import parse_output_path
from compiler.files.transaction import open_transaction
from compiler.options import Options
from compiler.reporting import terminal
from compiler.reporting.builder import get_failure_report
from compiler.reporting.document import ReportDocument, is_json_path
from compiler.reporting.partial import PartialReport
from compiler.reporting.provenance import Provenance, strip_directories
from patterns import CompileError, InputError
from targets import Target


def add_report(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--report",
        type=parse_report_path,
        action="append",
        default=[],
        metavar="FILE",
        help="write a .html or .json report, also on failure",
    )


def parse_report_path(text: str) -> Path:
    """Return `text` as the path of a report, whose extension must name a format."""
    path = parse_output_path(text)
    is_json_path(path)
    return path


def write_reports(report: ReportDocument, parsed: argparse.Namespace) -> None:
    """Write `report` to each `--report` file in one transaction, and print it if `--json` is set."""
    with open_transaction():
        for path in parsed.report:
            report.save(path, parsed.model.name)
    terminal.print_json(report.to_dict)


@contextmanager
def report_failure(parsed: argparse.Namespace, target: Target, options: Options) -> Iterator[None]:
    """Write a report with the status "failed" if the block raises `CompileError`, which is then raised again.

    An `InputError` leaves every file unchanged, so its report is only printed, for `--json`.
    """
    try:
        yield
    except CompileError as error:
        paths = [value for value in vars(parsed).values() if isinstance(value, Path)]
        message = strip_directories(str(error), [*paths, *map(Path, get_rule_files(parsed))])
        report: ReportDocument = PartialReport(
            parsed.command, target, Provenance.capture(parsed.model, options), message
        )
        if full_report := get_failure_report(error):
            report = replace(full_report, error=message)
            terminal.show_host_nodes(full_report.after.host_nodes, verbose=parsed.verbose)
        if isinstance(error, InputError):
            terminal.print_json(report.to_dict)
        else:
            write_reports(report, parsed)
        raise
