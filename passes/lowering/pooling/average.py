"""Lowerings of AveragePool to other pools, a Conv, MatMuls or sums of Slices."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from passes.shared.selection import select_indices
from passes.shared.shapes import find_smallest_factor
from passes.shared.window import (
    Axis,
    build_conv,
    get_window,
    has_data_in_every_window,
    materialize_pool_window,
    materialize_window,
    pad_with_zeros,
)
from patterns import FINITE, Array, Builder, Op, Tensor, lowering, require, x
from patterns.ops import AveragePool

_MAX_MATRIX_ELEMENTS = 1 << 22
_MAX_SLICED_TAPS = 64
_POOL = AveragePool(x).named("pool")


def _compute_divisors(pool: Op) -> list[Array]:
    """Return, for each spatial axis of `pool`, the number of taps that each output averages.

    The padding that `ceil_mode` adds is never counted.
    """
    window = get_window(pool)
    if pool.count_include_pad:
        return [(axis.taps < axis.size + pad_end).sum(axis=1) for axis, pad_end in zip(window, pool.pads[2:])]
    require(all(map(has_data_in_every_window, window)), "a window contains only padding")
    return [axis.in_bounds.sum(axis=1) for axis in window]


def _correct_border(y: Tensor, pool: Op) -> Tensor:
    """Rescale `y`, which is divided by the full kernel size everywhere, to the divisors of `pool`."""
    scale = math.prod(pool.kernel_shape) / np.outer(*_compute_divisors(pool))
    return y if (scale == 1).all() else y * scale[None, None]


@lowering(_POOL)
def average_pool_counting_pads(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Rewrite an AveragePool with count_include_pad=1 and ceil_mode=0, and correct the border by a constant Mul."""
    require(pool.ceil_mode or not pool.count_include_pad, "count_include_pad is already 1 and ceil_mode is 0")
    x, attributes = materialize_pool_window(op, x, get_window(pool))
    return _correct_border(op.AveragePool(x, count_include_pad=1, **attributes), pool)


@lowering(_POOL)
def average_pool_after_pad(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Move the padding of an AveragePool to a Pad node, and correct the border by a constant Mul."""
    window = get_window(pool)
    require(any(pool.pads) or pool.ceil_mode or pool.count_include_pad, "the pool has no padding")
    x = pad_with_zeros(op, x, [axis.pad_begin for axis in window], [max(axis.pad_end, 0) for axis in window])
    return _correct_border(op.like(pool, x, pads=[0] * 4, ceil_mode=0, count_include_pad=0), pool)


@lowering(_POOL)
def average_pool_in_two_steps(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Split an AveragePool in two, of which the first averages blocks whose size divides the kernel and the stride."""
    original_window = get_window(pool)
    require(
        all(axis.pad_begin == 0 >= axis.pad_end and axis.dilation == 1 for axis in original_window),
        "the pool is padded or dilated",
    )
    block_sizes = [
        find_smallest_factor(math.gcd(axis.kernel, axis.stride if axis.output_size > 1 else 0))
        for axis in original_window
    ]
    require(
        max(block_sizes) > 1 and tuple(block_sizes) != pool.kernel_shape, "kernel and stride share no smaller factor"
    )
    y = op.AveragePool(x, kernel_shape=block_sizes, strides=block_sizes)
    window = []
    for size, axis, block_size in zip(y.shape[2:], original_window, block_sizes):
        stride = axis.stride if axis.output_size > 1 else axis.kernel
        window.append(Axis(size, axis.kernel // block_size, stride // block_size, 1, 0, axis.output_size))
    y, attributes = materialize_window(op, y, window)
    return op.AveragePool(y, **attributes)


@lowering(_POOL)
def average_pool_as_conv(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace an AveragePool by a depthwise Conv with uniform weights, and correct the border by a constant Mul."""
    weights = np.full((x.dim(1), 1, *pool.kernel_shape), 1 / math.prod(pool.kernel_shape))
    window = [replace(axis, stride=1) if axis.output_size == 1 else axis for axis in get_window(pool)]
    return _correct_border(build_conv(op, x, weights, 0.0, window, x.dim(1)), pool)


@lowering(_POOL, requires={"x": FINITE}, spreads_nan=True)
def average_pool_as_matmuls(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace an AveragePool by one constant MatMul per spatial axis."""
    height_axis, width_axis = window = get_window(pool)
    sizes = [axis.output_size * axis.size for axis in window if not axis.is_identity]
    require(max(sizes, default=0) <= _MAX_MATRIX_ELEMENTS, "a matrix is too large")
    row_divisors, column_divisors = _compute_divisors(pool)
    y = x if width_axis.is_identity else x @ _compute_averaging_matrix(width_axis, column_divisors).T
    return y if height_axis.is_identity else _compute_averaging_matrix(height_axis, row_divisors) @ y


def _compute_averaging_matrix(axis: Axis, divisors: Array) -> Array:
    """Return the (output size, input size) matrix that sums each window of `axis` and divides by `divisors`."""
    matrix, (output_indices, tap_indices) = np.zeros((axis.output_size, axis.size)), np.nonzero(axis.in_bounds)
    matrix[output_indices, axis.taps[output_indices, tap_indices]] = 1 / divisors[output_indices]
    return matrix


@lowering(_POOL, last_resort=True)
def lower_average_pool_to_shifted_sums(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace an AveragePool by a sum of one Slice per tap along each axis.

    Unlike a MatMul, this does not propagate an infinity to other windows.
    """
    window = get_window(pool)
    require(sum(pool.kernel_shape) <= _MAX_SLICED_TAPS, f"kernel_shape has more than {_MAX_SLICED_TAPS} taps")
    total = pad_with_zeros(op, x, [axis.pad_begin for axis in window], [max(axis.pad_end, 0) for axis in window])
    for index, axis in enumerate(window, start=2):
        taps = [select_indices(op, total, index, indices + axis.pad_begin, stepped=True) for indices in axis.taps.T]
        total = reduce(op.Add, taps)
    return total * (1 / np.outer(*_compute_divisors(pool)))[None, None]
