"""Reads `--config FILE.toml`. The keys are derived from the argument parsers, so every option has one."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patterns import InputError
from targets.from_file.document import Entry
from targets.registry import is_target_file

CONFIG_VERSION = 1
_COMMAND_LINE_ONLY = ("config", "help")


@dataclass
class Config:
    """The settings that a config file gives one command, by the `dest` of their options."""

    values: argparse.Namespace = field(default_factory=argparse.Namespace)
    entries: dict[str, Entry] = field(default_factory=dict)

    def relax_parser(self, parser: argparse.ArgumentParser) -> None:
        """Make the configured arguments of `parser` optional, and None unless the command line sets them."""
        for action in parser._actions:
            if action.dest in self.entries:
                action.required, action.default = False, None

    def fill_arguments(self, parsed: argparse.Namespace) -> None:
        """Set each argument in `parsed` that the command line did not set."""
        self.entries = {dest: entry for dest, entry in self.entries.items() if getattr(parsed, dest) is None}
        vars(parsed).update({dest: getattr(self.values, dest) for dest in self.entries})

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the line of each setting that an `InputError` in the block mentions. Such errors need the model."""
        try:
            yield
        except InputError as error:
            if locations := [entry.location for entry in self.entries.values() if _is_mentioned(entry, str(error))]:
                raise InputError(f"{error} (see {'; '.join(locations)})") from error
            raise


def add_config(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE.toml", help="read options from this file; the command line overrides it"
    )


def find_config_path(arguments: Sequence[str]) -> Path | None:
    """Return the value of `--config` in `arguments`, which cannot be parsed fully until that file is read."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config", type=Path, nargs="?")
    path: Path | None = parser.parse_known_args(arguments)[0].config
    return path


def is_configurable(parser: argparse.ArgumentParser) -> bool:
    return "--config" in parser._option_string_actions


def read_config(path: Path, command: str, parsers: Mapping[str, argparse.ArgumentParser]) -> Config:
    """Return the settings in the file `path` for `command`. `parsers` has every configurable command.

    A top-level key applies to each command that has the option. A table such as `[check]` applies to one command, and
    takes precedence. The parsers get the negation of each flag, so that the command line can override it.
    """
    for parser in parsers.values():
        _add_negated_flags(parser)
    actions = {name: _index_actions(parser) for name, parser in parsers.items()}
    entries = {_normalize_key(entry.name): entry for entry in _list_entries(Entry.read(path))}
    if (version := entries.pop("version", None)) and str(version.value) != str(CONFIG_VERSION):
        version.fail(f"this npufit reads version {CONFIG_VERSION}, not {version.value!r}. Upgrade npufit")
    tables = {name: entries.pop(name) for name in parsers if name in entries and isinstance(entries[name].value, dict)}
    all_keys = dict.fromkeys(key for keys in actions.values() for key in keys)
    shared = {entry.validate_choice(key, all_keys, "an option"): entry for key, entry in entries.items()}
    specific = {
        name: {
            entry.validate_choice(_normalize_key(entry.name), actions[name], f"an option of {name}"): entry
            for entry in _list_entries(table)
        }
        for name, table in tables.items()
    }
    config = Config()
    for scope in (shared, specific.get(command, {})):
        scope_entries: dict[str, Entry] = {}
        for key, entry in scope.items():
            if action := actions[command].get(key):
                if (first := scope_entries.setdefault(action.dest, entry)) is not entry:
                    entry.fail(f"sets the same option as {first.name}. Remove one of them")
                _apply_entry(entry, action, parsers[command], config.values)
        config.entries |= scope_entries
    return config


def _list_entries(table: Entry) -> list[Entry]:
    """Return the entries of `table`, and reject two keys that name the same option."""
    entries: dict[str, Entry] = {}
    for entry in table:
        if (first := entries.setdefault(_normalize_key(entry.name), entry)) is not entry:
            entry.fail(f"sets the same option as {first.name}. Remove one of them")
    return list(entries.values())


def _normalize_key(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--")


def _is_flag(action: argparse.Action) -> bool:
    return isinstance(action.const, bool) and action.nargs == 0


def _add_negated_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--no-X` to `parser` for each flag `--X`, and `--X` for each flag `--no-X`."""
    for action in list(filter(_is_flag, parser._actions)):
        name = action.option_strings[-1].removeprefix("--")
        negation = f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"
        if negation not in parser._option_string_actions:
            settings = {"const": not action.const, "default": action.default, "help": argparse.SUPPRESS}
            parser.add_argument(negation, dest=action.dest, action="store_const", **settings)


def _index_actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Return the actions of `parser` by config key: the long option name, or the name of a positional argument."""
    return {
        _normalize_key(name): action
        for action in parser._actions
        if action.dest not in _COMMAND_LINE_ONLY
        for name in [name for name in action.option_strings if name.startswith("--")] or [action.dest]
    }


def _apply_entry(
    entry: Entry, action: argparse.Action, parser: argparse.ArgumentParser, values: argparse.Namespace
) -> None:
    """Set `action.dest` in `values`, by running `action` as the command line would for the value of `entry`."""
    if _is_flag(action):
        setattr(values, action.dest, entry.get_value(bool) == action.const)
        return
    arguments = _format_arguments(entry)
    if isinstance(action, argparse._AppendAction):
        setattr(values, action.dest, [])
    elif len(arguments) != 1:
        entry.fail(f"takes one value, not {len(arguments)}")
    for text in arguments:
        try:
            value = parser._get_value(action, text)
            parser._check_value(action, value)
        except (argparse.ArgumentError, InputError) as error:
            entry.fail(getattr(error, "message", str(error)))
        action(parser, values, _resolve_paths(value, action, entry.file.parent))


def _format_arguments(entry: Entry) -> list[str]:
    """Return the command-line argument for each occurrence of the option in `entry`.

    A list of numbers is one argument, a list of strings repeats the option, and a table gives `NAME=VALUE` arguments.
    """

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(format_value, value))
        if type(value) not in (str, int, float) or value == "" or "\0" in str(value):
            entry.fail(f"must be a number, a non-empty string or a list of them, not {value!r}")
        return str(value)

    if isinstance(entry.value, dict):
        return [f"{name}={format_value(value)}" for name, value in _flatten_table(entry.value)]
    is_repeated = isinstance(entry.value, list) and not any(isinstance(item, int | float) for item in entry.value)
    return list(map(format_value, entry.value if is_repeated else [entry.value]))


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of `table` by dotted name: TOML parses a tensor name such as `input.1` as nested tables."""
    for name, value in table.items():
        yield from _flatten_table(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _resolve_paths(value: Any, action: argparse.Action, directory: Path) -> Any:
    """Return the parsed `value` with each path in it made relative to `directory`."""
    if type(value) in (list, tuple):
        return type(value)(_resolve_paths(item, action, directory) for item in value)
    if isinstance(value, Path):
        return directory / os.path.expanduser(value)
    is_target_path = action.dest == "target" and is_target_file(value)
    return str(directory / os.path.expanduser(value)) if is_target_path else value


def _is_mentioned(entry: Entry, message: str) -> bool:
    """Return whether the first sentence of `message` has the option name of `entry` or a word of its value."""
    words = [f"--{_normalize_key(entry.name)}", *re.findall(r"[\w.-]*[^\W\d](?:[\w.-]*\w)?", str(entry.value))]
    cause = message.partition(". ")[0]
    return any(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-]|\.\w)", cause, re.I) for word in words)
