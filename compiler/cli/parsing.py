"""Parses option values, in each of their accepted notations."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from patterns import InputError

_NUMBER_LISTS = ("--mean", "--std", "--input-shape", "--resize-from")
_SHAPE = re.compile(r"(?:(.*?)\s*(?:[=:]\s*|(?=[\[(])))?[\[(]?\s*(\d+(?:[x\u00d7*, ]+\d+)*)[, ]*[\])]?\s*", re.I | re.S)


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` on invalid usage."""

    def error(self, message: str) -> NoReturn:
        if message.startswith("the following arguments are required") and "--config" in self._option_string_actions:
            message += ", on the command line or in a --config file"
        raise InputError(f"{message}. See `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse `args`, and reject unknown ones here: only the subcommand's parser can suggest the nearest option."""
        parsed, extra = super().parse_known_args(args, namespace)
        if extra:
            nearest = difflib.get_close_matches(extra[0].partition("=")[0], self._option_string_actions, n=1)
            self.error(f"unknown argument {extra[0]}" + "".join(f" (did you mean {name}?)" for name in nearest))
        return parsed, extra


def normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with `--Input_Shape` as `--input-shape`, and `--mean 1 2 3` as `--mean=1,2,3`."""
    result: list[str] = []
    for word in arguments:
        option, equals, value = (result[-1] if result else "").partition("=")
        if option in _NUMBER_LISTS and (re.fullmatch(r"-?[\d.][-\d.,\])]*", word) or not (equals or word[:1] == "-")):
            result[-1] = f"{option}={value}{',' * bool(value)}{word}"
        elif word.startswith("--"):
            option, equals, value = word.partition("=")
            result.append(option.lower().replace("_", "-") + equals + value)
        else:
            result.append(word)
    return result


def parse_named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if (parts := _SHAPE.fullmatch(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape: write NAME=1x3x224x224")
    return parts[1] or "", tuple(map(int, re.findall(r"\d+", parts[2])))


def parse_named_size(text: str) -> tuple[str, int]:
    if (parts := re.fullmatch(r"\s*(.+?)\s*[=:]\s*([0-9]+)\s*", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a dimension with a size: write sequence_length=128")
    return parts[1], int(parts[2])


def create_named_parser(parse_value: Callable[[str], Any] = str) -> Callable[[str], tuple[str, Any]]:
    """Return the argparse type of an option that is `VALUE` for every input, or `NAME=VALUE` for one."""

    def parse_pair(text: str) -> tuple[str, Any]:
        name, _, value = text.rpartition("=")
        return name, parse_value(value)

    return parse_pair


def parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.findall(r"[^\s,;\[\]()]+", text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers: write 123.7,116.3,103.5") from None


def parse_names(text: str) -> list[str]:
    """Split `text` into names at its commas."""
    return [name.strip() for name in text.split(",") if name.strip()]
