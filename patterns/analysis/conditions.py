"""Preconditions on value ranges, which rules state with `requires=`."""

from collections.abc import Callable
from typing import NamedTuple

from patterns.analysis.interval import ValueRange


class RangeCondition(NamedTuple):
    """A predicate on a tensor's range. `description` completes the sentence "the tensor must be ..."."""

    description: str
    holds: Callable[[ValueRange], bool]


FINITE = RangeCondition("finite", lambda values: values.is_finite)
NOT_NAN = RangeCondition("free of NaN", lambda values: not values.may_be_nan)


def limit_magnitude(limit: float) -> RangeCondition:
    """Return the condition that a tensor is finite, and at most `limit` in magnitude."""
    return RangeCondition(
        f"finite and at most {limit:.3g} in magnitude", lambda values: values.is_finite and values.magnitude <= limit
    )
