"""Reduces the overhead of Python's garbage collector during compilation."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000  # Python's default is 700


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Raise the collection threshold in the block: graphs are many long-lived objects, with little garbage."""
    previous = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*previous)
