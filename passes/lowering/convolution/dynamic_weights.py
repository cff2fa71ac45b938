"""Lowers a Conv whose weights are computed at run time."""

import math

from passes.shared.window import get_window, pad_with_zeros
from patterns import Builder, Op, Tensor, lowering, require, var, x
from patterns.ops import Conv
from targets.limits import is_weight

_MAX_KERNEL_TAPS = 256


@lowering(Conv(x, var.w, var.b.default(None)).named("conv"))
def conv_by_computed_weights_as_matmul(op: Builder, x: Tensor, w: Tensor, b: Tensor | None, conv: Op) -> Tensor:
    """Replace a Conv with non-constant weights by a MatMul with stacked, shifted copies of its input (im2col)."""
    require(not is_weight(w), "the weights are constant")
    require(x.rank > 3 and math.prod(w.shape[2:]) <= _MAX_KERNEL_TAPS, "the Conv is 1-D, or its kernel is too large")
    window = get_window(conv, x.rank - 2)
    batch, channels, group_count = x.dim(0), x.dim(1), conv.group
    stacked = pad_with_zeros(op, x, conv.pads[: len(window)], conv.pads[len(window) :])
    stacked = op.reshape(stacked, (batch * channels, 1, *stacked.shape[2:]))
    for index, axis in reversed(list(enumerate(window, start=2))):
        spans = (axis.taps[[0, -1]].T + axis.pad_begin).tolist()
        stacked = op.concat([op.slice(stacked, index, first, last + 1, axis.stride) for first, last in spans], 1)
    pixel_count, filter_size = math.prod(conv.output.shape[2:]), math.prod(w.shape[1:])
    filters = op.reshape(w, (1, group_count, w.dim(0) // group_count, filter_size))
    y = op.reshape(filters @ op.reshape(stacked, (batch, group_count, filter_size, pixel_count)), conv.output.shape)
    return y if b is None else y + op.reshape(b, (1, w.dim(0), *[1] * len(window)))
