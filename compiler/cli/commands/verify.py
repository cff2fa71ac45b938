"""Check that a model or a split directory computes the same outputs as its source."""

import argparse
import math
from pathlib import Path

from compiler import InputError, Options
from compiler.cli.arguments import add_output_modes, add_preparation, collect_options
from compiler.cli.config import add_config
from compiler.driver import PRODUCER
from compiler.inspection.verify import verify_files
from compiler.reporting import terminal
from compiler.reporting.formatting import format_verification
from compiler.reporting.schema import serialize_verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE RESULT [options]"
    parser.add_argument("source", type=Path, help="the reference model")
    parser.add_argument("result", type=Path, help="the model or --split directory to check")
    add_config(parser)
    parser.add_argument("--data", type=Path, help="inputs of the result, in a format of --calibrate; default: random")
    parser.add_argument(
        "--tolerance", type=float, metavar="FRACTION", help="compare only the outputs, and allow this relative error"
    )
    parser.add_argument("--approximate", action="store_true", help="use the tolerance of approximate rules")
    add_output_modes(parser)
    add_preparation(parser)


def run(parsed: argparse.Namespace) -> int:
    if parsed.tolerance is not None and not 0 <= parsed.tolerance < math.inf:
        raise InputError(f"--tolerance must be finite and at least 0, got {parsed.tolerance:g}")
    with terminal.show_progress() as progress:
        options = Options(**collect_options(parsed), calibrate=parsed.data, progress=progress)
        verification = verify_files(parsed.source, parsed.result, options, parsed.tolerance, PRODUCER)
    terminal.print_json(lambda: serialize_verification(verification))
    if verification.status != "verified":
        terminal.show_failures([format_verification(verification)])
        return 1
    if parsed.tolerance is None:
        terminal.show_verification(verification)
    else:
        terminal.print_line(f"Verified: output error {verification.output_error:.1e} ({verification.detail})", "green")
    return 0
