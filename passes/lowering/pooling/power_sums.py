"""Lowerings of operators that sum powers over a window: LpPool, and LRN across channels."""

import math
from functools import reduce

import numpy as np

from passes.shared.floats import promote_to_float32
from passes.shared.shapes import replace_size
from passes.shared.window import build_pointwise_conv, get_window, pad_with_zeros
from patterns import Builder, Op, Tensor, limit_magnitude, lowering, x
from patterns.ops import LRN, GlobalLpPool, LpPool


def _build_abs_power(op: Builder, x: Tensor, p: int) -> Tensor:
    """Return `abs(x) ** p`, computed in at least 32 bits."""
    x = promote_to_float32(op, x)
    return op.Abs(x) if p == 1 else x * x if p == 2 else op.Pow(op.Abs(x), float(p))


def _build_root(op: Builder, total: Tensor, pool: Op) -> Tensor:
    """Return the p-th root of `total`, cast to the input type of the Lp `pool`."""
    root = total if pool.p == 1 else op.Sqrt(total) if pool.p == 2 else op.Pow(total, 1 / pool.p)
    return op.cast(root, pool.input.dtype)


@lowering(LpPool(x).named("pool"))
def lp_pool_as_average_pool(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace LpPool by the p-th root of `AveragePool(abs(x) ** p)` times the kernel size."""
    window = get_window(pool, x.rank - 2)
    powers = pad_with_zeros(
        op,
        _build_abs_power(op, x, pool.p),
        [axis.pad_begin for axis in window],
        [max(axis.pad_end, 0) for axis in window],
    )
    mean = op.AveragePool(powers, kernel_shape=pool.kernel_shape, strides=pool.strides, dilations=pool.dilations)
    return _build_root(op, mean * math.prod(pool.kernel_shape), pool)


@lowering(GlobalLpPool(x).named("pool"))
def global_lp_pool_as_average(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace GlobalLpPool by the p-th root of `GlobalAveragePool(abs(x) ** p)` times the spatial size."""
    return _build_root(op, op.GlobalAveragePool(_build_abs_power(op, x, pool.p)) * math.prod(x.shape[2:]), pool)


@lowering(LRN(x).named("norm"), requires={"x": limit_magnitude(2.0**63)}, spreads_nan=True)
def lrn_as_conv(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Decompose LRN, with a banded 1x1 Conv that sums the squares of adjacent channels."""
    size, channel_indices = norm.attrs["size"], np.arange(x.dim(1))
    offsets = channel_indices - channel_indices[:, None]
    band = (-((size - 1) // 2) <= offsets) & (offsets <= size // 2)
    square_sums = build_pointwise_conv(op, _build_abs_power(op, x, 2), band * (norm.alpha / size), norm.bias)
    return x * op.cast(op.Pow(square_sums, -norm.beta), x.dtype)


@lowering(LRN(x).named("norm"), last_resort=True)
def lower_lrn_to_shifted_sum(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Decompose LRN, with a sum of channel-shifted copies of the squares.

    Unlike a Conv, this does not propagate an infinite square to other channels.
    """
    size, channel_count, zeros = norm.attrs["size"], x.dim(1), [0] * x.rank
    squares = op.Pad(
        _build_abs_power(op, x, 2), replace_size(zeros, 1, (size - 1) // 2) + replace_size(zeros, 1, size // 2)
    )
    total = reduce(op.Add, [op.slice(squares, 1, start, start + channel_count) for start in range(size)])
    return x * op.cast(op.Pow(total * (norm.alpha / size) + norm.bias, -norm.beta), x.dtype)
