"""Writes docs/reference from the code: the options, the rules, and each target's operators. Run by `make docs`."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from compiler.cli.dispatch import build_parser
from compiler.reporting.formatting import format_constraint_rows
from passes import pipeline
from targets import Family, find_target, get_families

OUTPUT_DIRECTORY = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate.py. Change the code, then run `make docs`. -->"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of `header` and `rows`."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def generate_options_page() -> Iterator[str]:
    """Yield the Markdown blocks that list each command's arguments."""
    yield "# Options"
    yield "[The command line](../command-line.md) shows them in use."
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"## npufit {name}"
        yield parser.description
        actions = (action for action in parser._actions if action.dest != "help")
        yield format_table(
            ["Argument", "Meaning"], ((f"`{_format_argument(action)}`", action.help or "") for action in actions)
        )


def _format_argument(action: argparse.Action) -> str:
    metavar = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    return f"{', '.join(action.option_strings)} {metavar}".strip()


def generate_rules_page() -> Iterator[str]:
    """Yield the Markdown blocks that list each pass and its rules."""
    yield "# Passes and rules"
    yield "In execution order. `--skip` takes any name here. A rule is listed under the first pass that uses it."
    listed_rules = set()
    for compiler_pass in pipeline(find_target("tidl")):
        yield f"## {compiler_pass.name}"
        yield compiler_pass.summary
        if new_rules := [rule for rule in compiler_pass.rules if rule not in listed_rules]:
            listed_rules.update(new_rules)
            rows = (
                (f"`{rule.name}`", ", ".join(rule.roots), rule.summary + " Needs `--approximate`." * rule.approximate)
                for rule in new_rules
            )
            yield format_table(["Rule", "Root operator", "Description"], rows)


def generate_operators_page(family: Family) -> Iterator[str]:
    """Yield the Markdown blocks that list the operator support table of `family`."""
    target = find_target(family.name)
    yield f"# Operators of {family.name}"
    yield f"{family.description}. Models are written at opset {target.opset}. Source of the table: {target.evidence}."
    if target.variant:
        yield f"This is {target.variant}. `npufit targets {family.name} --device D --sdk S` prints another variant."
    yield "An operator that is not listed, or that violates a constraint, is lowered if possible, or runs on the host."
    yield format_table(["Operator", "Constraints"], format_constraint_rows(target))
    if target.fused:
        yield f"Vendor fusion patterns, whose nodes are exempt from the table: {', '.join(target.fused)}."


def generate_index_page() -> Iterator[str]:
    yield "# Reference"
    yield "[Options](options.md), [passes and rules](rules.md), and the operators of each target:"
    rows = (
        (
            f"[{family.name}]({family.name}.md)" if find_target(family.name).is_accelerator else family.name,
            family.description,
            ", ".join(family.aliases),
            ", ".join(family.devices),
            ", ".join(family.sdks),
        )
        for family in get_families()
    )
    yield format_table(["Target", "Description", "Aliases", "Devices", "SDKs"], rows)


def generate_pages() -> dict[Path, str]:
    """Return the text of every reference page, by path."""
    contents = {"README": generate_index_page(), "options": generate_options_page(), "rules": generate_rules_page()}
    contents |= {
        family.name: generate_operators_page(family)
        for family in get_families()
        if find_target(family.name).is_accelerator
    }
    return {OUTPUT_DIRECTORY / f"{name}.md": "\n\n".join([NOTICE, *blocks]) + "\n" for name, blocks in contents.items()}


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for path, text in generate_pages().items():
        path.write_text(text, encoding="utf-8")
