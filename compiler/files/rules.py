"""Loads a user's rules from a Python file."""

import os
import runpy
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from patterns import CompileError, InputError, Rule


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """Run a Python file, and return the rules that it defines, top to bottom."""
    file = os.fspath(path)
    if not os.path.isfile(file):
        raise InputError(f"cannot read {file}: there is no such file")
    try:
        with locate_rule_errors([file]):
            names = runpy.run_path(file)
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno or 1}: {error.msg}") from None
    rules = [item for item in names.values() if isinstance(item, Rule)]
    if not rules:
        raise InputError(f"{file} defines no rule: decorate a function with @rule, @lowering or @alternative")
    return rules


@contextmanager
def locate_rule_errors(files: Collection[str]) -> Iterator[None]:
    """Convert an exception whose traceback includes one of `files` into an `InputError` with that file's line."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        if not frames:
            raise
        raise InputError(f"{frames[-1].filename}, line {frames[-1].lineno}: {type(error).__name__}: {error}") from error
