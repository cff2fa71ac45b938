"""Lowerings of ArgMax and ArgMin to other axes, or to each other."""

import numpy as np

from passes.shared.shapes import collapse_around_axis
from passes.shared.window import build_pointwise_conv
from patterns import Builder, Op, Tensor, any_of, lowering, require, x
from patterns.ops import ArgMin

_ARG_REDUCTION = any_of("ArgMax", "ArgMin")


@lowering(_ARG_REDUCTION(x).named("node"))
def arg_search_along_channels(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Apply ArgMax or ArgMin along the channels of an (outer, reduced, 1, inner) view of its input."""
    require(
        (x.rank, node.axis, node.keepdims) != (4, 1, 1) and x.size,
        "the node already reduces NCHW channels with keepdims=1, or the input is empty",
    )
    outer_size, reduced_size, inner_size = collapse_around_axis(x.shape, node.axis)
    if (x.rank, node.axis) != (4, 1):
        x = op.reshape(x, (outer_size, reduced_size, 1, inner_size))
    return op.reshape(op.like(node, x, axis=1, keepdims=1), node.output.shape)


@lowering(_ARG_REDUCTION(x).named("node"))
def arg_search_in_one_image(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Apply ArgMax or ArgMin to the channels of a (1, reduced, outer, inner) tensor, for targets without batches."""
    require(x.size, "the tensor is empty")
    outer_size, reduced_size, inner_size = collapse_around_axis(x.shape, node.axis)
    require(outer_size > 1, "the axes before the reduced one have size 1")
    nchw = op.transpose(op.reshape(x, (1, outer_size, reduced_size, inner_size)), (0, 2, 1, 3))
    return op.reshape(op.like(node, nchw, axis=1, keepdims=1), node.output.shape)


@lowering(ArgMin(x).named("node"))
def argmin_as_argmax(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace ArgMin by `ArgMax(-x)`."""
    require(x.is_float, "needs floats")
    return op.ArgMax(x * -1, **node.attrs)


@lowering(_ARG_REDUCTION(x, select_last_index=1).named("node"))
def last_index_from_reversed_data(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace `select_last_index=1` by `size - 1 - index`, where `index` is the first extremum of the reversed axis."""
    size = x.dim(node.axis)
    return size - 1 - op.like(node, op.slice(x, node.axis, size - 1, -size - 1, -1), select_last_index=0)


@lowering(_ARG_REDUCTION(x).named("node"))
def arg_search_after_conv(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Insert an identity Conv before ArgMax or ArgMin, for targets that support them only after a Conv."""
    require(
        x.is_float and x.rank == 4 and not x.match_producer("Conv"),
        "the input is not an NCHW float tensor, or its producer is already a Conv",
    )
    return op.like(node, build_pointwise_conv(op, x, np.ones((x.dim(1), 1))))


@lowering(_ARG_REDUCTION(x, keepdims=0).named("node"))
def lower_arg_search_to_channel_axis(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Transpose the reduced axis of a rank-4 ArgMax or ArgMin to axis 1, so that the indices need no Reshape."""
    require(x.rank == 4 and node.axis != 1, "needs a rank-4 input, and another axis than 1")
    return op.like(node, op.move_axis(x, node.axis, 1), axis=1)
