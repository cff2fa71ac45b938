"""Lowerings that reduce the channel count or group count of a Conv."""

import math
from functools import reduce

import numpy as np

from passes.lowering.convolution.kernels import MAX_COMMON_KERNEL_SIZE
from passes.shared.window import CONV, get_window
from patterns import Array, Builder, Op, Tensor, lowering, require

_MAX_UNSPLIT_CHANNELS = 64
_MAX_COMMON_FILTER_WEIGHTS = 16384
_MAX_UNROLLED_GROUPS = 32
_MAX_DENSE_INPUT_CHANNELS = 64


def _require_common_window(conv: Op) -> None:
    """Fail to match unless `conv` has a widely supported window: small odd kernel, stride 1 or 2, symmetric pads.

    Lowering windows before channels keeps the planner from searching every interleaving of the two.
    """
    height_axis, width_axis = get_window(conv)
    has_small_odd_kernel = all(
        axis.kernel % 2 and axis.effective_kernel <= MAX_COMMON_KERNEL_SIZE for axis in (height_axis, width_axis)
    )
    has_common_strides = (
        height_axis.stride == width_axis.stride <= 2 and height_axis.dilation == width_axis.dilation == 1
    )
    require(
        has_small_odd_kernel and has_common_strides and conv.pads[:2] == conv.pads[2:],
        "the window must be lowered first",
    )


def _split_in_half(count: int) -> list[slice]:
    """Return two slices that cover `range(count)`.

    Above 32, the first has a multiple of 16 elements, because accelerators process channels in power-of-two blocks.
    """
    middle = math.ceil(count / 32) * 16 if count > 32 else count // 2
    return [slice(0, middle), slice(middle, count)]


def _slice_channels(op: Builder, x: Tensor, part: slice, group_size: int = 1) -> Tensor:
    """Return the channels of `x` in the range `part`, which counts groups of `group_size` channels."""
    return op.slice(x, 1, part.start * group_size, part.stop * group_size)


@lowering(CONV)
def conv_over_halves_of_inputs(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a Conv by the sum of two Convs, each over half of the input channels."""
    require(conv.group == 1 and w.shape[1] > 1, "the Conv has groups, or one input channel")
    if w[0].size <= _MAX_COMMON_FILTER_WEIGHTS:
        require(w.shape[1] > _MAX_UNSPLIT_CHANNELS, "the Conv has too few input channels to split")
        _require_common_window(conv)
    parts = zip(_split_in_half(w.shape[1]), (b, 0.0))
    return reduce(
        op.Add, [op.like(conv, _slice_channels(op, x, part), w[:, part], np.full(len(w), bias)) for part, bias in parts]
    )


@lowering(CONV)
def conv_for_halves_of_outputs(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a Conv by the concatenation of two Convs, each with half of the output channels."""
    require(
        conv.group == 1 and len(w) > _MAX_UNSPLIT_CHANNELS, "the Conv has groups, or too few output channels to split"
    )
    _require_common_window(conv)
    return op.concat([op.like(conv, x, w[part], np.full(len(w), b)[part]) for part in _split_in_half(len(w))], 1)


@lowering(CONV)
def conv_group_by_group(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a grouped Conv by concatenated Convs: one per group, or one per half if there are over 32 groups."""
    require(conv.group > 1, "the Conv has no groups")
    if w[0].size <= _MAX_COMMON_FILTER_WEIGHTS:
        _require_common_window(conv)
    group_count, results = conv.group, []
    filters, biases = w.reshape(group_count, -1, *w.shape[1:]), np.full(len(w), b).reshape(group_count, -1)
    for part in (
        _split_in_half(group_count)
        if group_count > _MAX_UNROLLED_GROUPS
        else [slice(index, index + 1) for index in range(group_count)]
    ):
        operands = (
            _slice_channels(op, x, part, w.shape[1]),
            filters[part].reshape(-1, *w.shape[1:]),
            biases[part].ravel(),
        )
        results.append(op.like(conv, *operands, group=part.stop - part.start))
    return op.concat(results, 1)


@lowering(CONV, last_resort=True, spreads_nan=True)
def conv_without_groups(op: Builder, x: Tensor, w: Array, conv: Op) -> Tensor:
    """Replace a grouped Conv with few channels by a dense Conv with block-diagonal weights."""
    require(conv.group > 1 and x.dim(1) <= _MAX_DENSE_INPUT_CHANNELS, "the Conv has no groups, or too many channels")
    _require_common_window(conv)
    blocks = w.reshape(conv.group, -1, *w.shape[1:])
    dense = np.einsum("gf,gmchw->gmfchw", np.eye(conv.group, dtype=w.dtype), blocks)
    return op.like(conv, x, dense.reshape(len(w), -1, *w.shape[2:]), group=1)


@lowering(CONV)
def pointwise_depthwise_conv_as_arithmetic(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a 1x1 depthwise Conv by a per-channel Mul and Add."""
    require(
        w.size == conv.group and all(axis.is_identity for axis in get_window(conv)), "the Conv is not 1x1 and depthwise"
    )
    y = x * w.reshape(1, -1, 1, 1)
    return y + b.reshape(1, -1, 1, 1) if np.any(b) else y
