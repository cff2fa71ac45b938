"""Lowerings that apply the same reduction along other axes or at another rank."""

import math
from collections.abc import Sequence

from passes.shared.shapes import pad_to_rank
from patterns import Builder, Op, Tensor, any_of, lowering, require, x

_ASSOCIATIVE_OPS = "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"


def get_reduced_axes(reduction: Op) -> tuple[int, ...]:
    """Return the axes of `reduction`. Fail to match if there are none, or if its input is empty."""
    axes: tuple[int, ...] = reduction.axes
    require(axes and reduction.input.size, "there are no reduced axes, or the input is empty")
    return axes


def make_axes_adjacent(op: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, int, int, int]:
    """Return `x` transposed so that `axes` are adjacent, and the element counts before, within and after them.

    The Transpose is omitted if it would move only axes of size 1.
    """
    first, last = axes[0], axes[-1]
    interleaved_axes = [axis for axis in range(first, last) if axis not in axes]
    reduced_size, inner_size = math.prod(x.dim(axis) for axis in axes), math.prod(x.shape[last + 1 :])
    perm = [*range(first), *interleaved_axes, *axes, *range(last + 1, x.rank)]
    non_unit_axes = [axis for axis in perm if x.dim(axis) > 1]
    return (
        x if non_unit_axes == sorted(non_unit_axes) else op.transpose(x, perm),
        x.size // (reduced_size * inner_size),
        reduced_size,
        inner_size,
    )


@lowering(any_of(*_ASSOCIATIVE_OPS, "ReduceL2")(x, ...).named("reduction"))
def reduction_along_height(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Apply a reduction along the height of a (1, outer, reduced, inner) view of its input."""
    axes = get_reduced_axes(reduction)
    require(
        (x.rank, axes, reduction.keepdims) != (4, (2,), 1),
        "the node already reduces the height of an NCHW tensor with keepdims=1",
    )
    x, outer_size, reduced_size, inner_size = make_axes_adjacent(op, x, axes)
    y = op.like(reduction, op.reshape(x, (1, outer_size, reduced_size, inner_size)), [2], keepdims=1)
    return op.reshape(y, reduction.output.shape)


@lowering(any_of(*_ASSOCIATIVE_OPS, "ReduceL2")(x, ...).named("reduction"))
def reduction_in_rank_4(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Apply a reduction at rank 4 with keepdims=1, by prepending axes of size 1."""
    axes, added_rank = get_reduced_axes(reduction), 4 - x.rank
    require(
        added_rank > 0 or (added_rank == 0 and not reduction.keepdims), "the rank is above 4, or is 4 with keepdims=1"
    )
    y = op.like(reduction, op.reshape(x, pad_to_rank(x.shape, 4)), [axis + added_rank for axis in axes], keepdims=1)
    return op.reshape(y, reduction.output.shape)


@lowering(any_of(*_ASSOCIATIVE_OPS)(x, ...).named("reduction"))
def reduction_axis_by_axis(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Split a reduction into one per axis, in order of decreasing axis size."""
    axes = get_reduced_axes(reduction)
    require(len(axes) > 1 and x.is_float, "needs several axes and a float input")
    for axis in sorted((axis for axis in axes if x.dim(axis) > 1), key=x.dim, reverse=True):
        x = op.like(reduction, x, [axis], keepdims=1)
    return op.reshape(x, reduction.output.shape)
