"""Records what a report was produced from: the tool version, the options and the hashes of the source files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from compiler.files.writing import compute_sha256
from compiler.options import Options
from patterns import Rule

_OMITTED_OPTIONS = ("progress", "dump_passes", "unlowered_nodes")  # the others determine the result
_PATH_OPTIONS = ["calibrate", "evaluate", *(each.name for each in fields(Options) if "PathLike" in str(each.type))]


class SourceFile:
    """A file that the model was read from. It is hashed on demand: most compilations write no report."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._signature = self._read_signature()
        self._sha256: str | None = None

    def get_sha256(self) -> str | None:
        """Return the digest of the file as it was read, or None if it changed before the first call."""
        if self._sha256 is None and self._signature and self._signature == self._read_signature():
            self._sha256 = compute_sha256(self.path)
        return self._sha256

    def _read_signature(self) -> tuple[int, int, int] | None:
        if not (os.path.isfile(self.path) and os.access(self.path, os.R_OK)):
            return None
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Provenance:
    """The inputs of one command. Files are identified by base name, since a report is often shared."""

    options: dict[str, Any]  # the fields of `Options`, as JSON data
    source_files: list[SourceFile] = field(repr=False)  # the model, then its external weights
    paths: list[Path] = field(repr=False)  # every file and directory that was named as an input

    @classmethod
    def capture(cls, source: object, options: Options, weight_files: Iterable[Path] = ()) -> Self:
        """Return the provenance of compiling `source`, a path or an in-memory model, with `options`."""
        values = {each.name: getattr(options, each.name) for each in fields(options)}
        values |= {name: _convert_to_paths(values[name]) for name in _PATH_OPTIONS}
        values = {name: value for name, value in values.items() if name not in _OMITTED_OPTIONS}
        files = [Path(source), *weight_files] if isinstance(source, str | os.PathLike) else []
        paths = list(files)
        return cls(_serialize_option(values, paths), list(map(SourceFile, files)), paths)

    @property
    def tool_version(self) -> str:
        return get_tool_version()


def get_tool_version() -> str:
    """Return the version of the installed npufit package."""
    from importlib.metadata import version  # slow to import

    return version("npufit")


def strip_directories(text: str, paths: Iterable[Path]) -> str:
    """Return `text` with each of the absolute `paths` in it replaced by its base name."""
    for path in sorted((path.absolute() for path in paths), key=lambda path: -len(path.parts)):
        if len(path.parts) > 2:  # a shorter path discloses nothing, and may be the prefix of a node name
            text = text.replace(str(path), path.name)
    return text


def _convert_to_paths(data: Any) -> Any:
    """Return the option value `data` with its file names as `Path`s, and a description in place of its samples."""
    if isinstance(data, Mapping):
        return {name: _convert_to_paths(value) for name, value in data.items()}
    return Path(data) if isinstance(data, str | os.PathLike) else None if data is None else "<in memory>"


def _serialize_option(value: Any, paths: list[Path]) -> Any:
    """Return `value` as JSON data, and append the paths in it to `paths`."""
    match value:
        case os.PathLike():
            paths.append(Path(value))
            return Path(os.path.abspath(value)).name
        case Rule():
            return value.name
        case {"": default} if len(value) == 1:  # one value for every input
            return _serialize_option(default, paths)
        case Mapping():
            return {str(name): _serialize_option(item, paths) for name, item in value.items()}
        case np.ndarray() | np.generic():
            return _serialize_option(value.tolist(), paths)
        case set() | frozenset():
            return _serialize_option(sorted(value), paths)
        case list() | tuple():
            return [_serialize_option(item, paths) for item in value]
        case float():
            return value if np.isfinite(value) else None
        case None | int() | str():
            return value
    return f"<{type(value).__name__}>"
