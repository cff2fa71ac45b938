"""Folds a permutation of channels or features into the weights of its consumer."""

import numpy as np

from patterns import Array, Builder, Op, Tensor, const, require, rule, x
from patterns.ops import Conv, Gather


def _is_permutation(order: Array, size: int) -> bool:
    return order.shape == (size,) and np.array_equal(np.sort(order), np.arange(size))


@rule(Conv(Gather(x, const.order, axis=1), const.w, ..., group=1).named("conv"))
def fold_shuffle_before_conv(op: Builder, x: Tensor, order: Array, w: Array, conv: Op) -> Tensor:
    """Fold a channel permutation into the weights of the following Conv."""
    require(_is_permutation(order, x.dim(1)), "channels are dropped or repeated")
    return op.like(conv, x, w[:, np.argsort(order)])


@rule(Gather(x, const.order).named("shuffle") @ const.w)
def fold_shuffle_before_matmul(op: Builder, x: Tensor, order: Array, w: Array, shuffle: Op) -> Tensor:
    """Fold a feature permutation into the weights of the following MatMul."""
    is_last_axis = shuffle.axis == x.rank - 1 and w.ndim == 2
    require(
        is_last_axis and _is_permutation(order, x.dim(-1)),
        "the Gather is not a permutation of the last axis, or the weights are not a matrix",
    )
    return x @ w[np.argsort(order)]
