"""List the passes in order, each with its rules."""

import argparse

from compiler.cli.arguments import add_rules, collect_options
from compiler.reporting import terminal
from passes import pipeline
from targets import find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--target", default="tidl", help="the target whose pipeline is listed")
    add_rules(parser)


def run(parsed: argparse.Namespace) -> None:
    listed_rules = set()
    for compiler_pass in pipeline(find_target(parsed.target), collect_options(parsed)["rules"]):
        terminal.print_line(f"{compiler_pass.name}: {compiler_pass.summary}", "bold")
        for rule in compiler_pass.rules:
            if rule not in listed_rules:
                terminal.print_line(f"  {rule.name}: {rule.summary}" + " (needs --approximate)" * rule.approximate)
                listed_rules.add(rule)
