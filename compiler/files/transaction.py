"""Replaces a set of files together: all are staged first, then renamed, with rollback on any failure."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from compiler.files.temporary import create_temporary_directory
from patterns import InputError

_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _Change(NamedTuple):
    destination: Path
    staged: Path | None  # None deletes the destination
    backup: Path
    is_dependency: bool


class Transaction:
    """The pending changes of one `open_transaction` block.

    The commit moves the old files away, replaces the primary file in one rename, and then moves the new files in. So
    even after SIGKILL the primary file exists, and no old file is beside a new one.
    """

    def __init__(self, cleanup: ExitStack, primary: Path | None) -> None:
        self._cleanup, self._primary = cleanup, primary and resolve_path(primary)
        self._changes: dict[Path, _Change] = {}
        self._staging_directories: dict[Path, Path] = {}
        self._staging_path_count = 0

    def create_staging_path(self, directory: Path) -> Path:
        """Return an unused temporary path that can be renamed into `directory`, which is created if necessary."""
        if directory not in self._staging_directories:
            for missing in reversed([path for path in (directory, *directory.parents) if not path.exists()]):
                missing.mkdir(exist_ok=True)
                self._cleanup.callback(_remove_if_empty, missing)
            self._staging_directories[directory] = self._cleanup.enter_context(create_temporary_directory(directory))
        self._staging_path_count += 1
        return self._staging_directories[directory] / str(self._staging_path_count)

    def add_file(self, destination: Path, staged: Path, *, is_dependency: bool = False) -> None:
        """Rename `staged` to `destination` on commit. A dependency is a new file that precedes the primary file."""
        if destination.exists():
            shutil.copymode(destination, staged)
        backup = self.create_staging_path(destination.parent)
        self._changes[destination] = _Change(destination, staged, backup, is_dependency)

    def remove_file(self, path: Path) -> None:
        """Delete `path` on commit, unless this transaction writes it. A symbolic link is not followed."""
        destination = resolve_path(path.parent) / path.name
        if destination.is_file() and destination not in self._changes:
            with translate_write_errors(path):
                backup = self.create_staging_path(destination.parent)
            self._changes[destination] = _Change(destination, None, backup, False)

    def commit(self) -> None:
        """Apply every change, or none if an error or a termination signal interrupts."""
        dependencies = [change for change in self._changes.values() if change.is_dependency]
        others = [change for change in self._changes.values() if not change.is_dependency]
        primary = [change for change in others if change.staged and self._primary == change.destination]
        if len(others) == 1 and others[0].staged:
            primary = others
        others = [change for change in others if change not in primary]
        undo = ExitStack()
        try:
            with _defer_signals():
                for change in reversed(others):  # a config or manifest goes first and returns last
                    _back_up(change, undo)
                for change in (*dependencies, *primary, *others):
                    _install(change, undo)
        except BaseException:
            with _defer_signals():
                undo.close()
            raise


_active_transaction: ContextVar[Transaction | None] = ContextVar("active_transaction", default=None)


@contextmanager
def open_transaction(primary: Path | None = None) -> Iterator[Transaction]:
    """Commit all files written in the block when it succeeds. A nested block joins the outer transaction.

    `primary` is a file that must exist at every instant, such as an output that replaces its own source.
    """
    if (outer := _active_transaction.get()) is not None:
        yield outer
        return
    with ExitStack() as cleanup:
        transaction = Transaction(cleanup, primary)
        cleanup.callback(_active_transaction.reset, _active_transaction.set(transaction))
        yield transaction
        transaction.commit()


@contextmanager
def stage_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` when the transaction commits."""
    require_writable(Path(path))
    destination = resolve_path(path)
    with open_transaction() as transaction, translate_write_errors(path):
        staged = transaction.create_staging_path(destination.parent)
        yield staged
        transaction.add_file(destination, staged)


def require_writable(path: Path, *, is_directory: bool = False) -> None:
    """Raise `InputError` if `path` cannot be written. Nothing is created, so this can precede compilation."""
    existing = next(ancestor for ancestor in (path, *path.absolute().parents) if os.path.exists(ancestor))
    if existing is path and not is_directory:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory. Give a file name")
        if not path.is_file():  # replacing a device or a pipe would destroy it
            raise InputError(f"cannot write {path}: it is not a regular file. Give a file name")
        existing = path.parent
    if not existing.is_dir():
        raise InputError(f"cannot write {path}: {existing} is a file, not a directory")
    if not os.access(existing, os.W_OK):
        raise InputError(f"cannot write {path}: no permission to write in {existing}")


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with symbolic links resolved. Unlike `Path.resolve`, this does not raise on a link cycle."""
    return Path(os.path.realpath(path))


@contextmanager
def translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert an `OSError` into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _back_up(change: _Change, undo: ExitStack) -> None:
    if change.destination.is_file():
        with translate_write_errors(change.destination):
            change.destination.replace(change.backup)
        undo.callback(change.backup.replace, change.destination)


def _install(change: _Change, undo: ExitStack) -> None:
    """Rename the staged file over its destination, and register the inverse operation in `undo`."""
    if change.staged is None:
        return
    with translate_write_errors(change.destination):
        if is_replacement := change.destination.is_file():
            try:
                os.link(change.destination, change.backup)
            except OSError:  # FAT and some network file systems have no hard links
                shutil.copy2(change.destination, change.backup)
        change.staged.replace(change.destination)
    if is_replacement:
        undo.callback(change.backup.replace, change.destination)
    else:
        undo.callback(change.destination.unlink)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Deliver termination signals after the block. A signal mask would not do: other threads still receive them."""
    with ExitStack() as pending, ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # the only thread that runs signal handlers
            for number in _TERMINATION_SIGNALS:
                if (previous := signal.getsignal(number)) is not None:  # None was installed outside Python
                    handlers.callback(signal.signal, number, previous)
                    signal.signal(number, lambda received, _: pending.callback(signal.raise_signal, received))
        yield
