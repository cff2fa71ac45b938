"""Lowers 1-D and 3-D sliding-window operators, mostly to 2-D."""

from dataclasses import replace
from functools import reduce

import numpy as np

from passes.shared.window import CONV, build_conv, get_window, pad_with_zeros
from patterns import Array, Builder, Op, Tensor, any_of, lowering, require, x

_UNIT_AXIS_ATTRIBUTES = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}
_MAX_MULTIPLY_ADD_RATIO = 2  # of the banded weights to the original kernel


@lowering(any_of("Conv", "ConvTranspose", "MaxPool", "AveragePool")(x, ..., auto_pad="NOTSET").named("node"))
def window_over_one_row(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a 1-D convolution or pool by a 2-D one of height 1."""
    require(x.rank == 3 and node.pads and not node.attrs.get("output_shape"), "the node is not 1-D with explicit pads")
    changes = {name: [value, *node.attrs[name]] for name, value in _UNIT_AXIS_ATTRIBUTES.items() if name in node.attrs}
    operands = [op.reshape(operand, (*operand.shape[:2], 1, operand.dim(2))) for operand in node.inputs[:2]]
    before, after = node.pads
    return op.reshape(op.like(node, *operands, pads=[0, before, 0, after], **changes), node.output.shape)


@lowering(CONV, spreads_nan=True)
def conv3d_with_depth_in_channels(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a shallow 3-D Conv by a 2-D Conv with the depth merged into the channels and banded weights."""
    depth, *spatial_window = get_window(conv, 3)
    require(depth.size <= _MAX_MULTIPLY_ADD_RATIO * depth.kernel, "the volume is too deep")
    band = (depth.taps[..., None] == np.arange(depth.size)).astype(w.dtype)
    weights = np.einsum("otd,mcthw->mocdhw", band, w).reshape(len(w) * depth.output_size, -1, *w.shape[3:])
    nchw = op.reshape(x, (x.dim(0), x.dim(1) * depth.size, *x.shape[3:]))
    bias = np.repeat(np.full(len(w), b), depth.output_size)
    return op.reshape(build_conv(op, nchw, weights, bias, spatial_window, conv.group), conv.output.shape)


@lowering(CONV)
def conv3d_with_depth_in_batch(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a 3-D Conv by a sum of 2-D Convs, one per depth tap, with the depth merged into the batch."""
    depth, *spatial_window = get_window(conv, 3)
    batch, channels, _, height, width = x.shape
    depth_slices = op.reshape(x, (batch, channels, depth.size, height * width))
    depth_slices = op.transpose(
        pad_with_zeros(op, depth_slices, [depth.pad_begin, 0], [max(depth.pad_end, 0), 0]), (0, 2, 1, 3)
    )
    terms = []
    for tap, indices in enumerate(replace(depth, pad_begin=0).taps.T.tolist()):
        selected = op.slice(depth_slices, 1, indices[0], indices[-1] + 1, depth.stride)
        nchw = op.reshape(selected, (batch * depth.output_size, channels, height, width))
        terms.append(build_conv(op, nchw, w[:, :, tap], 0.0 if tap else b, spatial_window, conv.group))
    result = op.reshape(
        reduce(op.Add, terms),
        (batch, depth.output_size, len(w), spatial_window[0].output_size * spatial_window[1].output_size),
    )
    return op.reshape(op.transpose(result, (0, 2, 1, 3)), conv.output.shape)


@lowering(CONV)
def lower_uneven_depth_pads(op: Builder, x: Tensor, conv: Op) -> Tensor:
    """Pad both ends of a 3-D Conv's depth equally, and slice off the additional outputs."""
    depth, pads = get_window(conv, 3)[0], list(conv.pads)
    require(pads[0] != pads[3] and depth.stride == 1, "needs unequal depth pads, and a depth stride of 1")
    pads[0] = pads[3] = max(pads[0], pads[3])
    start = pads[0] - depth.pad_begin
    return op.slice(op.like(conv, x, pads=pads), 2, start, start + depth.output_size)
