"""Displays the current step of a command on stderr: a spinner on a terminal, and lines in a pipe or log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from compiler.reporting.formatting import escape_unprintable

LINE_INTERVAL_S = 2.0  # a command that finishes sooner prints no progress lines
_HEARTBEAT_INTERVAL_S = 30.0  # CI services stop a job that prints nothing for minutes
_FIRST_STEP = "reading"


@contextmanager
def show_spinner() -> Iterator[Callable[[str], None]]:
    """Yield a function that sets the text beside a spinner."""
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(_FIRST_STEP) as status:
        yield lambda step: status.update(Text(escape_unprintable(step)))


@contextmanager
def print_progress_lines() -> Iterator[Callable[[str], None]]:
    """Yield a function that sets the current step, which a timer thread prints with the elapsed time."""
    current_step, start_time, finished = _FIRST_STEP, monotonic(), threading.Event()

    def set_step(step: str) -> None:
        nonlocal current_step
        current_step = step

    def print_until_finished() -> None:
        printed_step, print_time = None, start_time
        while not finished.wait(LINE_INTERVAL_S):
            if current_step != printed_step or monotonic() - print_time >= _HEARTBEAT_INTERVAL_S:
                printed_step, print_time = current_step, monotonic()
                print(f"[{print_time - start_time:4.0f} s] {escape_unprintable(printed_step)}", file=sys.stderr)

    timer = threading.Thread(target=print_until_finished, daemon=True)
    timer.start()
    try:
        yield set_step
    finally:
        finished.set()
        timer.join()
