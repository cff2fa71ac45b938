"""Lowerings of ReduceMax, ReduceMin and ReduceProd."""

from passes.lowering.reduction.axes import get_reduced_axes
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import ReduceMax, ReduceMin, ReduceProd


@lowering(ReduceMin(x, ...).named("reduction"))
def minimum_as_negated_maximum(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceMin by `-ReduceMax(-x)`."""
    require(x.is_float, "needs floats")
    return op.ReduceMax(x * -1, get_reduced_axes(reduction), keepdims=reduction.keepdims) * -1


@lowering(ReduceMax(x, ...).named("reduction"))
def maximum_by_halves(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceMax by a tree of Max nodes over the two halves of each axis. Halves of an odd size overlap."""
    require(x.is_float, "needs floats")
    for axis in get_reduced_axes(reduction):
        while (size := x.dim(axis)) > 1:
            x = op.Max(op.slice(x, axis, 0, size - size // 2), op.slice(x, axis, size // 2, size))
    return op.reshape(x, reduction.output.shape)


@lowering(ReduceProd(x, ...).named("reduction"))
def product_by_halves(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceProd by a tree of Mul nodes over the two halves of each axis.

    The last element of an odd size is multiplied in at the end.
    """
    for axis in get_reduced_axes(reduction):
        remainders = []
        while (size := x.dim(axis)) > 1:
            half = size // 2
            remainders += [op.slice(x, axis, size - 1, size)] if size % 2 else []
            x = op.slice(x, axis, 0, half) * op.slice(x, axis, half, 2 * half)
        for factor in remainders:
            x = x * factor
    return op.reshape(x, reduction.output.shape)
