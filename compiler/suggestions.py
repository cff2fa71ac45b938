"""Formats lists of names for messages, and suggests the nearest known name for an unknown one."""

import difflib
from collections.abc import Collection, Sequence

from patterns import InputError


def create_unknown_name_error(category: str, name: str, known: Collection[str]) -> InputError:
    """Return the error for a `name` that is not in `known`. `category` is a noun such as "input"."""
    nearest = difflib.get_close_matches(name, known, n=3)
    nearest = nearest or [other for other in known if name and name.lower() in other.lower()][:3]
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else f" Choose from: {format_list(list(known), 12)}"
    return InputError(f"unknown {category} {name!r}." + hint * bool(known))


def format_list(names: Sequence[str], max_count: int = 5) -> str:
    """Return the first `max_count` of `names`, separated by commas, and the number of omitted ones."""
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count} more" * (len(names) > max_count)
