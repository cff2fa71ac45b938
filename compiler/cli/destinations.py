"""Prevents a command from overwriting a file that it reads, and from writing one file twice."""

import argparse
import os
import re
from pathlib import Path

from compiler.files.transaction import require_writable, resolve_path
from patterns import InputError


def parse_output_path(text: str) -> Path:
    """Return `text` as the path of a file to write. `Path` alone would turn `build/` into a file called `build`."""
    if text.endswith(("/", os.sep)):
        raise argparse.ArgumentTypeError(f"{text} is a directory: add a file name")
    return Path(text)


class PathRegistry:
    """The files of one command, each with its role, such as "model" or "report". A conflict raises `InputError`."""

    def __init__(self) -> None:
        self._inputs: dict[Path, str] = {}
        self._outputs: dict[Path, str] = {}
        self._output_directories: list[tuple[Path, str, str]] = []

    @property
    def paths(self) -> list[Path]:
        """The real paths of all registered input and output files."""
        return [*self._inputs, *self._outputs]

    def add_inputs(self, role: str, *paths: str | Path | None) -> None:
        """Register `paths` as files that the command reads."""
        for path in filter(None, paths):
            real_path = resolve_path(path)
            _reject_conflict(path, role, self._outputs.get(real_path) or self._find_directory_role(real_path))
            self._inputs[real_path] = role

    def add_outputs(self, role: str, *paths: Path | None, replaces: str = "") -> None:
        """Register `paths` as files that the command writes. They may overwrite an input with the role `replaces`."""
        for path in filter(None, paths):
            require_writable(path)
            real_path = resolve_path(path)
            input_role = None if self._inputs.get(real_path) == replaces else self._inputs.get(real_path)
            _reject_conflict(
                path, input_role or self._outputs.get(real_path) or self._find_directory_role(real_path), role
            )
            self._outputs[real_path] = role

    def add_output_directory(self, role: str, directory: Path | None, name_pattern: str) -> None:
        """Register `directory` as receiving files whose names match the regular expression `name_pattern`."""
        if directory:
            require_writable(directory, is_directory=True)
            self._output_directories.append((resolve_path(directory), name_pattern, role))
            for path, other_role in (self._inputs | self._outputs).items():
                _reject_conflict(path, other_role, self._find_directory_role(path))

    def _find_directory_role(self, path: Path) -> str | None:
        for directory, name_pattern, role in self._output_directories:
            if path == directory or (path.parent == directory and re.fullmatch(name_pattern, path.name)):
                return role
        return None


def _reject_conflict(path: str | Path, first_role: str | None, second_role: str | None) -> None:
    if first_role and second_role:
        raise InputError(f"{path} is both the {first_role} and the {second_role}. Give each its own name")
