"""Temporary directories that a later process deletes if their owner was killed."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_PREFIX = "npufit-"
# Marks a directory as temporary. Its owner holds a lock on it, which the kernel releases when the owner exits.
_LOCK_NAME = ".npufit-lock"


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new directory and delete it afterwards. It is hidden in `parent`, or else visible in `TMPDIR`.

    Temporary directories that killed processes left in the same location are deleted first.
    """
    parent, prefix = (Path(tempfile.gettempdir()), _PREFIX) if parent is None else (parent, f".{_PREFIX}")
    for sibling in parent.glob(f"{prefix}*"):
        _remove_if_abandoned(sibling)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, open(Path(name, ".new-lock"), "wb") as lock:
        if _try_lock(lock):  # before it has its name, so that no other process ever finds it unlocked
            os.rename(lock.name, Path(name, _LOCK_NAME))
        yield Path(name)


def _remove_if_abandoned(directory: Path) -> None:
    with suppress(OSError), open(directory / _LOCK_NAME, "r+b") as lock:
        if _try_lock(lock):
            shutil.rmtree(directory)


def _try_lock(file: IO[bytes]) -> bool:
    """Lock `file` until it is closed. Return False if it is locked already, or the system has no such locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False
