"""List the targets, or one target's operators and constraints."""

import argparse

from compiler.cli.arguments import add_variant
from compiler.reporting import terminal
from compiler.reporting.formatting import format_constraint_rows
from targets import find_target, get_families


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", help="show this target's operator support table")
    add_variant(parser)


def run(parsed: argparse.Namespace) -> None:
    if parsed.target is None:
        for family in get_families():
            terminal.print_line(f"{family.name}: {family.description}", "bold")
            devices = [name + f" ({', '.join(others)})" * bool(others) for name, others in family.devices.items()]
            for label, names in {"also called": family.aliases, "devices": devices, "SDKs": family.sdks}.items():
                if names:
                    terminal.print_line(f"  {label}: {', '.join(names)}")
        return
    target = find_target(parsed.target, device=parsed.device, sdk=parsed.sdk)
    terminal.print_line(f"{target.name}, from {target.evidence}", "bold")
    terminal.print_table(["operator", "constraints"], format_constraint_rows(target))
