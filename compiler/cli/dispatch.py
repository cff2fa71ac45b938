"""Parses a command line, runs its command, and converts errors into exit statuses."""

import argparse
import importlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from compiler.cli import commands
from compiler.cli.arguments import get_rule_files
from compiler.cli.config import Config, find_config_path, is_configurable, read_config
from compiler.cli.parsing import Parser, normalize_arguments
from compiler.files.diagnosis import diagnose_failures
from compiler.files.rules import locate_rule_errors
from compiler.reporting.provenance import get_tool_version
from compiler.reporting.schema import serialize_status
from compiler.reporting.terminal import print_json, print_line, suppress_summary
from patterns import CompileError, InputError

_INTERRUPTED_STATUS = 130
_MODEL_ARGUMENTS = ("model", "source", "result")  # the arguments that name ONNX files


def build_parser(only: str | None = None) -> argparse.ArgumentParser:
    """Return the parser of all commands. If `only` names one, the others are omitted and not imported."""
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    parser = Parser(prog="npufit", description="Rewrites ONNX models for edge accelerators.")
    parser.set_defaults(run=lambda parsed: parser.error(f"choose a command: {', '.join(names)}"))
    parser.add_argument("--version", action="store_const", dest="run", const=_show_version, help="show the version")
    choices = parser.add_subparsers(metavar="COMMAND")
    for name in [only] if only in names else names:
        command = importlib.import_module(f"{commands.__name__}.{name}")
        subparser = choices.add_parser(str(name), help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run, command=name)
        command.add_arguments(subparser)
    return parser


def _show_version(parsed: argparse.Namespace) -> None:
    print_line(f"npufit {get_tool_version()}")


def run_command(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`. Return 0 on success, 1 if compiling or verifying failed, 2 on invalid input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of, validation reports
    arguments = normalize_arguments(arguments)
    with ExitStack() as output_mode:
        parsed = None
        try:
            parsed, config = _parse_arguments(arguments)
            _set_output_mode(output_mode, vars(parsed).get("quiet", False), vars(parsed).get("json", False))
            models = [path for path in map(vars(parsed).get, _MODEL_ARGUMENTS) if path and os.path.isfile(path)]
            with config.locate_errors(), diagnose_failures(*models), locate_rule_errors(get_rule_files(parsed)):
                return int(parsed.run(parsed) or 0)
        except CompileError as error:
            if parsed is None:
                _set_output_mode(output_mode, is_quiet=False, is_json="--json" in arguments)
            print_json(partial(serialize_status, str(error)))
            print_line(f"error: {error}", "red", stderr=True)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            print_line("interrupted", stderr=True)
            return _INTERRUPTED_STATUS


def _parse_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, Config]:
    """Return the parsed `arguments`, completed from their `--config` file, and the settings of that file."""
    command, config_path = next(iter(arguments), ""), find_config_path(arguments)
    parser, config = build_parser(None if config_path else command), Config()
    configurable = {name: each for name, each in _get_command_parsers(parser).items() if is_configurable(each)}
    if config_path and command in configurable:
        config = read_config(config_path, command, configurable)
        config.relax_parser(configurable[command])
    parsed = parser.parse_args(arguments)
    config.fill_arguments(parsed)
    return parsed, config


def _get_command_parsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next(action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))


def _set_output_mode(stack: ExitStack, is_quiet: bool, is_json: bool) -> None:
    if is_quiet or is_json:
        stack.enter_context(suppress_summary(is_quiet=is_quiet, is_json=is_json))
