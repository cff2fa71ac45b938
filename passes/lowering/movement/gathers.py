"""Lowerings of Gather to Slices, a Transpose or a product with one-hot weights, and of ReverseSequence to Gather."""

import numpy as np

from passes.shared.selection import Selection, concat_slices, create_one_hot, find_index_ranges, multiply_along
from passes.shared.shapes import collapse_around_axis
from patterns import FINITE, Array, Builder, Op, Tensor, const, lowering, require, var, x
from patterns.ops import Gather, ReverseSequence

_gather = Gather(x, var.indices).named("gather")


@lowering(_gather)
def gather_by_vector(op: Builder, x: Tensor, indices: Tensor, gather: Op) -> Tensor:
    """Flatten the scalar or multidimensional indices of a Gather to a vector, and reshape the result."""
    require(indices.rank != 1, "the indices are a vector")
    return op.reshape(op.like(gather, x, op.reshape(indices, [indices.size])), gather.output.shape)


@lowering(_gather)
def gather_as_slices(op: Builder, x: Tensor, gather: Op) -> Tensor:
    """Replace a Gather by one Slice per range of consecutive indices, as in a crop, a roll or reflect padding."""
    axis, indices = Selection.from_node(gather)
    return concat_slices(op, x, axis, find_index_ranges(indices))


@lowering(_gather)
def gather_as_stepped_slices(op: Builder, x: Tensor, gather: Op) -> Tensor:
    """Replace a Gather by one strided Slice per range of evenly spaced indices."""
    axis, indices = Selection.from_node(gather)
    index_ranges = find_index_ranges(indices, stepped=True)
    require(
        len(index_ranges) <= 8 and any(len(index_range) > 2 and index_range.step > 1 for index_range in index_ranges),
        "needs at most 8 index ranges, one of them strided",
    )
    return concat_slices(op, x, axis, index_ranges)


@lowering(_gather)
def gather_as_shuffle(op: Builder, x: Tensor, gather: Op) -> Tensor:
    """Replace a Gather that interleaves groups by Reshape, Transpose, Reshape: the vendors' channel shuffle pattern."""
    axis, group_count = _match_shuffle(gather)
    grouped = op.reshape(x, (*x.shape[:axis], group_count, x.dim(axis) // group_count, *x.shape[axis + 1 :]))
    return op.reshape(op.move_axis(grouped, axis, axis + 1), x.shape)


@lowering(_gather)
def gather_as_flat_shuffle(op: Builder, x: Tensor, gather: Op) -> Tensor:
    """Replace a Gather that interleaves groups by Reshape, Transpose and Reshape at rank 4."""
    axis, group_count = _match_shuffle(gather)
    outer_size, size, inner_size = collapse_around_axis(x.shape, axis)
    return op.reshape(
        op.transpose(op.reshape(x, (outer_size, group_count, size // group_count, inner_size)), (0, 2, 1, 3)), x.shape
    )


def _match_shuffle(gather: Op) -> tuple[int, int]:
    """Return the axis and group count of `gather`. Fail to match unless its indices interleave equal groups."""
    axis, indices = Selection.from_node(gather)
    size, group_size = gather.input.dim(axis), int(indices[min(1, len(indices) - 1)])
    is_shuffle = group_size > 1 and size % group_size == 0
    require(
        is_shuffle and np.array_equal(indices, np.arange(size).reshape(-1, group_size).T.ravel()),
        "the indices do not interleave equal groups",
    )
    return axis, size // group_size


@lowering(_gather, requires={"x": FINITE}, spreads_nan=True)
def gather_as_conv(op: Builder, x: Tensor, gather: Op) -> Tensor:
    """Replace a Gather of channels by a 1x1 Conv with one-hot filters."""
    axis, indices = Selection.from_node(gather)
    require(
        x.is_float and (x.rank, axis) == (4, 1) and 0 not in x.dims,
        "needs the channel axis of a non-empty NCHW float tensor",
    )
    return op.Conv(x, create_one_hot(indices, x.dim(1))[:, :, None, None])


@lowering(_gather, requires={"x": FINITE}, spreads_nan=True)
def gather_as_matmul(op: Builder, x: Tensor, gather: Op) -> Tensor:
    """Replace a Gather by a MatMul with a one-hot matrix."""
    axis, indices = Selection.from_node(gather)
    require(x.is_float and (np.diff(indices) != 1).any(), "the data is not float, or the indices are consecutive")
    return multiply_along(op, x, axis, create_one_hot(indices, x.dim(axis)))


@lowering(_gather)
def gather_whole_rows(op: Builder, x: Tensor, indices: Tensor, gather: Op) -> Tensor:
    """Transpose the data to a matrix whose first axis is the gathered one, and gather its rows."""
    require(
        indices.rank == 1 and (x.rank, gather.axis) != (2, 0),
        "the Gather already selects matrix rows, or its indices are not a vector",
    )
    outer_size, size, inner_size = collapse_around_axis(x.shape, gather.axis)
    rows = op.Gather(
        op.reshape(_swap_middle_axes(op, x, outer_size, size, inner_size), (size, outer_size * inner_size)),
        indices,
        axis=0,
    )
    return op.reshape(_swap_middle_axes(op, rows, indices.size, outer_size, inner_size), gather.output.shape)


def _swap_middle_axes(op: Builder, x: Tensor, first_size: int, second_size: int, trailing_size: int) -> Tensor:
    """Return `x`, viewed as (first_size, second_size, trailing_size), with the first two of these axes swapped.

    If either has size 1, no element moves and `x` is returned without a Reshape.
    """
    return (
        op.transpose(op.reshape(x, (1, first_size, second_size, trailing_size)), (0, 2, 1, 3))
        if min(first_size, second_size) > 1
        else x
    )


@lowering(ReverseSequence(x, const.lengths).named("node"))
def lower_reverse_sequence(op: Builder, x: Tensor, lengths: Array, node: Op) -> Tensor:
    """Replace a ReverseSequence with constant lengths by a Gather of the time steps."""
    steps = np.arange(x.dim(node.time_axis))
    require(x.size and lengths.min() > 0 and lengths.max() <= len(steps), "a length is 0, or exceeds the sequence")
    sources = np.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    if (sources == sources[0]).all():
        return op.Gather(x, sources[0], axis=node.time_axis)
    row_count = sources.size
    rows = np.take_along_axis(
        np.arange(row_count).reshape(x.shape[:2]), sources if node.time_axis else sources.T, node.time_axis
    )
    return op.reshape(op.Gather(op.reshape(x, (row_count, x.size // row_count)), rows.ravel(), axis=0), x.shape)
