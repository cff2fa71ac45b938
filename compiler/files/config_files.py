"""Writes a vendor config with its auxiliary files, and deletes those that an earlier compilation left."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import onnx_ir as ir

from compiler.files.transaction import open_transaction, resolve_path, translate_write_errors
from compiler.files.writing import compute_sha256, write_file, write_model
from patterns import InputError
from targets.toolchain import FileContent

ConfigFile: TypeAlias = FileContent | ir.Model
_CHECKSUM_LINE = re.compile(r"([0-9a-f]{64})  (.+)")  # the format of `sha256sum`


def get_checksum_path(config_path: Path) -> Path:
    """Return the path of the file that lists the auxiliary files written with `config_path`."""
    return Path(f"{config_path}.files.sha256")


def write_config_files(config_path: Path, files: Mapping[Path, ConfigFile], keep: Collection[Path] = ()) -> None:
    """Write `files` in one transaction: `config_path`, and auxiliary files whose paths start with it.

    Stale auxiliary files are deleted, except those in `keep`: the vendor's tool would calibrate on them.
    """
    auxiliary = {path: content for path, content in files.items() if path != config_path}
    checksum_path, protected = get_checksum_path(config_path), set(map(resolve_path, (*files, *keep)))
    with open_transaction() as transaction, translate_write_errors(config_path):
        previous = _read_checksums(config_path)
        if previous is None and auxiliary:
            raise InputError(f"{checksum_path} is not npufit's list of files. Move it, or rename the vendor config")
        for path in _find_surplus_samples(config_path, auxiliary):
            if resolve_path(path) not in protected:
                transaction.remove_file(path)
        for path, digest in (previous or {}).items():  # a file that the user changed is not ours to delete
            if resolve_path(path) not in protected and path.is_file() and compute_sha256(path) == digest:
                transaction.remove_file(path)
        lines = [
            f"{compute_sha256(_write_content(path, content))}  {path.relative_to(config_path.parent).as_posix()}\n"
            for path, content in auxiliary.items()
        ]
        if lines:
            write_file(checksum_path, os.fsencode("".join(lines)))
        elif previous:
            transaction.remove_file(checksum_path)
        _write_content(config_path, files[config_path])


def _write_content(path: Path, content: ConfigFile) -> Path:
    """Write `content` to `path`, and return the staged path."""
    return write_model(content, path).path if isinstance(content, ir.Model) else write_file(path, content)


def _read_checksums(config_path: Path) -> dict[Path, str] | None:
    """Return the digests of the auxiliary files written last time, or None if the list has other content."""
    path, checksums = get_checksum_path(config_path), {}
    for line in os.fsdecode(path.read_bytes()).splitlines() if path.is_file() else ():
        match = _CHECKSUM_LINE.fullmatch(line)
        if not match or not match[2].startswith(f"{config_path.name}.") or ".." in Path(match[2]).parts:
            return None
        checksums[config_path.parent / match[2]] = match[1]
    return checksums


def _find_surplus_samples(config_path: Path, paths: Collection[Path]) -> Iterator[Path]:
    """Yield the existing numbered files, such as `7.bin`, of each subdirectory that `paths` fills with such files."""
    series = {(path.parent, path.suffix) for path in paths if path.stem.isdecimal()}
    for directory, suffix in series:
        if directory != config_path.parent:
            yield from (path for path in directory.glob(f"*{suffix}") if path.stem.isdecimal())
