"""Writes `.npz` files, and reads them and `.npy` files incrementally, without unpickling."""

import os
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from compiler.files.transaction import stage_file
from patterns import Array, InputError

_ZIP_MAGIC = b"PK"
# What numpy and zipfile raise on a damaged file. A wrong flag or method in an archive is a RuntimeError.
_CORRUPTION_ERRORS = (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class StoredArray:
    """An array that stays on disk: a `.npy` file, or one member of an `.npz`."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        with _translate_read_errors(path), self._open_stream() as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            self.shape, self._is_fortran, self.dtype = read_header(stream)
            self._data_offset = stream.tell()
        if self.dtype.hasobject:
            raise InputError(
                f"{path} holds pickled Python objects, which are not safe to load. "
                "Save numeric arrays instead: `numpy.save(path, numpy.stack(samples))`"
            )

    def read_elements(self, start: int, count: int) -> Array:
        """Return `count` elements from index `start` on, in C order."""
        if self._is_fortran:  # consecutive elements are then scattered over the file
            return self._flattened[start : start + count]
        with _translate_read_errors(self._path):
            self._stream.seek(self._data_offset + start * self.dtype.itemsize)
            return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)

    def read_all(self) -> Array:
        """Read the complete array."""
        with _translate_read_errors(self._path), self._open_stream() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    @cached_property
    def _flattened(self) -> Array:
        return self.read_all().ravel()

    @cached_property
    def _stream(self) -> IO[bytes]:
        """A stream that stays open, because a new one would decompress an archive member from its start."""
        stream = self._open_stream()
        weakref.finalize(self, stream.close)
        return stream

    def _open_stream(self) -> IO[bytes]:
        if self._member is None:
            return self._path.open("rb")
        with zipfile.ZipFile(self._path) as archive:  # the file stays open until the member is closed
            return archive.open(self._member)


def open_arrays(path: Path) -> StoredArray | dict[str, StoredArray]:
    """Open the array of a `.npy`, or those of an `.npz` by name. The content decides which, not the extension."""
    with _translate_read_errors(path), path.open("rb") as stream:
        magic = stream.read(len(np.lib.format.MAGIC_PREFIX))
        if magic == np.lib.format.MAGIC_PREFIX:
            return StoredArray(path)
        members = zipfile.ZipFile(stream).namelist() if magic.startswith(_ZIP_MAGIC) else []
    if arrays := {name.removesuffix(".npy"): StoredArray(path, name) for name in members if name.endswith(".npy")}:
        return arrays
    problem = "is a Python pickle, which is not safe to load" if magic.startswith(b"\x80") else "holds no NumPy array"
    raise InputError(f"{path} {problem}. Save it with `numpy.save` or `numpy.savez`")


def write_arrays(arrays: Mapping[str, Array], path: str | os.PathLike[str]) -> None:
    """Write `arrays` to an `.npz` at `path`. Unlike `numpy.savez`, this accepts the name `file`."""
    with stage_file(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # without a timestamp, so that the output is reproducible
            if "\0" in name:
                raise InputError(f"an .npz cannot hold the name {name!r}. Rename that tensor")
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(str) if array.dtype == object else array)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except _CORRUPTION_ERRORS:
        raise InputError(f"{path} is damaged or truncated. Save it again") from None
