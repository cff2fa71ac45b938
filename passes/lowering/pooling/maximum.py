"""Lowerings of MaxPool to smaller pools. The maximum is idempotent, so their windows may overlap."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from passes.shared.selection import select_indices
from passes.shared.window import (
    Axis,
    create_identity_axis,
    equalize_strides,
    get_window,
    has_data_in_every_window,
    materialize_pool_window,
    remove_padding_taps,
)
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import MaxPool

_POOL = MaxPool(x).named("pool")
_MAX_DILATED_TAPS = 32


def build_max_pool(op: Builder, x: Tensor, window: list[Axis]) -> Tensor:
    """Return the MaxPool of `x` over `window`, or `x` if the window is the identity."""
    if all(axis.is_identity for axis in window):
        return x
    require(all(map(has_data_in_every_window, window)), "a window contains only padding")
    x, attributes = materialize_pool_window(op, x, window)
    return op.MaxPool(x, **attributes)


def _get_undilated_window(pool: Op) -> list[Axis]:
    """Return the window of `pool`. Fail to match if it is dilated."""
    window = get_window(pool)
    require(all(axis.effective_kernel == axis.kernel for axis in window), "the pool is dilated")
    return window


def factor_window(axis: Axis) -> tuple[Axis, Axis]:
    """Return two windows whose composition is `axis`.

    The first has kernel size 2 or 3, and takes a factor of the stride if it can.
    """
    if axis.stride % 2 == 0:
        kernel, stride = 2 + axis.kernel % 2, 2
    else:
        kernel, stride = 3, 3 if axis.stride % 3 == axis.kernel % 3 == 0 else 1
    second_kernel = (axis.kernel - kernel) // stride + 1
    intermediate_size = (axis.output_size - 1) * axis.stride // stride + second_kernel

    def count_padding_windows(pad: int) -> int:
        """Return how many windows of the first pool, at an end padded by `pad`, become padding of the second.

        The remaining windows still cover the edge of the input.
        """
        excess_windows = math.ceil((pad - kernel // 2) / stride)
        return max(min(excess_windows, pad // stride, second_kernel - 1), 0)

    second_pad_begin = count_padding_windows(axis.pad_begin)
    first_output_size = intermediate_size - second_pad_begin - count_padding_windows(axis.pad_end)
    require(first_output_size > 0, "the input is smaller than one stride")
    first = Axis(axis.size, kernel, stride, 1, axis.pad_begin - second_pad_begin * stride, first_output_size)
    return first, Axis(first_output_size, second_kernel, axis.stride // stride, 1, second_pad_begin, axis.output_size)


@lowering(MaxPool(x, ceil_mode=1).named("pool"))
def max_pool_rounding_down(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace the `ceil_mode` of a MaxPool by explicit padding."""
    return build_max_pool(op, x, get_window(pool))


@lowering(_POOL)
def max_pool_without_idle_taps(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Remove the outer taps of a MaxPool that read only padding, and the dilation of a size-1 kernel axis."""
    return build_max_pool(op, x, remove_padding_taps(get_window(pool)))


@lowering(_POOL)
def max_pool_with_square_kernel(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Make the kernel of a MaxPool square if the input has one row or column, so that the added taps read padding."""
    original_window, kernel_size = _get_undilated_window(pool), max(pool.kernel_shape)
    require(min(pool.kernel_shape) < kernel_size <= 3, "the kernel is square, or larger than 3")
    require(
        any(axis.size == 1 == axis.kernel for axis in original_window),
        "no spatial axis has both input size 1 and kernel size 1",
    )
    unit_axis = Axis(
        1, kernel_size, max(axis.stride for axis in original_window if axis.kernel > 1), 1, (kernel_size - 1) // 2, 1
    )
    return build_max_pool(op, x, [axis if axis.kernel > 1 else unit_axis for axis in original_window])


@lowering(_POOL)
def max_pool_with_equal_strides(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Set the stride of a MaxPool axis that has one output to the stride of the other axis."""
    window = equalize_strides(get_window(pool))
    require(
        window[0].stride > 1 and max(pool.kernel_shape) <= 3,
        "the stride would be 1, or the kernel is larger than 3 and must be lowered first",
    )
    return build_max_pool(op, x, window)


@lowering(_POOL)
def max_pool_as_cascade(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace a large MaxPool by a sequence with kernel sizes 2 and 3, applying the stride as early as possible."""
    window = _get_undilated_window(pool)
    require(max(pool.kernel_shape) > 3, "the kernel size is at most 3")
    window = [replace(axis, stride=1 << axis.kernel.bit_length()) if axis.output_size == 1 else axis for axis in window]
    while any(axis.kernel > 3 for axis in window):
        first_window, remaining_window = zip(
            *(factor_window(axis) if axis.kernel > 3 else (create_identity_axis(axis.size), axis) for axis in window)
        )
        x, window = build_max_pool(op, x, list(first_window)), list(remaining_window)
    return build_max_pool(
        op, x, [replace(axis, stride=min(axis.kernel, 2)) if axis.output_size == 1 else axis for axis in window]
    )


@lowering(_POOL)
def max_pool_axis_by_axis(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Split a MaxPool into one along the height and one along the width."""
    height_axis, width_axis = get_window(pool)
    require(not height_axis.is_identity and not width_axis.is_identity, "the pool is the identity along one axis")
    return build_max_pool(
        op,
        build_max_pool(op, x, [height_axis, create_identity_axis(width_axis.size)]),
        [create_identity_axis(height_axis.output_size), width_axis],
    )


@lowering(_POOL)
def max_pool_then_subsample(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace a small strided MaxPool by a stride-1 MaxPool and a strided Slice."""
    original_window = _get_undilated_window(pool)
    require(max(pool.strides) > 1 and max(pool.kernel_shape) <= 3, "the strides are 1, or the kernel is larger than 3")
    y = build_max_pool(op, x, [axis.remove_stride() for axis in original_window])
    return op.Slice(y, [0, 0], y.shape[2:], [2, 3], pool.strides)


@lowering(_POOL)
def max_pool_tap_by_tap(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace a MaxPool by the Max of one Slice or Gather per tap along each pooled axis.

    A tap in the padding reads the nearest tap of its window that is inside the input.
    """
    pooled_axes = [(index, axis) for index, axis in enumerate(get_window(pool), start=2) if not axis.is_identity]
    require(len(pooled_axes) == 1 or max(pool.dilations) > 1, "needs a dilation, or exactly one pooled axis")
    for index, axis in pooled_axes:
        require(
            1 < axis.kernel <= (_MAX_DILATED_TAPS if axis.dilation > 1 else 3) or len(pooled_axes) > 1,
            "the kernel has one tap, or too many",
        )
        valid_taps = np.ma.masked_array(axis.taps, ~axis.in_bounds)
        require(valid_taps.count(axis=1).all(), "a window contains only padding")
        taps = np.clip(axis.taps.T, valid_taps.min(axis=1).data, valid_taps.max(axis=1).data)
        x = reduce(op.Max, [select_indices(op, x, index, indices, stepped=True) for indices in taps])
    return x
