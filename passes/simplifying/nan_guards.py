"""Removes guards against a NaN that cannot occur."""

import numpy as np

from patterns import Builder, Op, Tensor, ValueRange, require, rule, var, x
from patterns.analysis.interval import measure_array
from patterns.ops import IsNaN, Softmax, Where


def _compute_row_maximum_range(scores: Tensor, axis: int) -> ValueRange:
    """Return a range that contains the maximum of each row of `scores` along `axis`."""
    add = scores.match_producer("Add")
    if add is None or not any(term.is_constant for term in add.inputs):
        return scores.value_range
    data, mask = sorted(add.inputs, key=lambda term: term.is_constant)
    mask_maxima = np.asarray(np.array(mask.array, ndmin=scores.rank).max(axis, initial=-np.inf))
    return (data.value_range + measure_array(mask_maxima)).round_to(scores.dtype)


_weights = Softmax(x).named("softmax").shared()


@rule(Where(IsNaN(_weights), var.fallback, _weights))
def drop_empty_row_guard(op: Builder, x: Tensor, softmax: Op, fallback: Tensor) -> Tensor:
    """Remove `Where(IsNaN(softmax), fallback, softmax)` if every row has a finite maximum.

    PyTorch's attention emits this guard to zero fully masked rows.
    """
    require(fallback.size == 1 and fallback.rank <= x.rank, "the fallback broadcasts")
    require(_compute_row_maximum_range(x, softmax.axis).is_finite, "a row may be fully masked")
    return softmax.output
