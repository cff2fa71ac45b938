"""Lowerings of reductions that are a ReduceSum with an elementwise function before or after it."""

from passes.lowering.reduction.axes import get_reduced_axes
from passes.shared.floats import promote_to_float32
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import ReduceL1, ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceSumSquare


def _build_sum(op: Builder, terms: Tensor, reduction: Op) -> Tensor:
    """Return the ReduceSum of `terms` with the axes and `keepdims` of `reduction`."""
    require(terms.is_float, "needs floats")
    return op.ReduceSum(terms, get_reduced_axes(reduction), keepdims=reduction.keepdims)


@lowering(ReduceL1(x, ...).named("reduction"))
def l1_norm_as_sum(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceL1 by `sum(abs(x))`."""
    return _build_sum(op, op.Abs(x), reduction)


@lowering(ReduceSumSquare(x, ...).named("reduction"))
def sum_of_squares_as_sum(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceSumSquare by `sum(x * x)`."""
    return _build_sum(op, x * x, reduction)


@lowering(ReduceL2(x, ...).named("reduction"))
def l2_norm_as_sum(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceL2 by `sqrt(sum(x * x))`."""
    promoted = promote_to_float32(op, x)
    return op.cast(op.Sqrt(_build_sum(op, promoted * promoted, reduction)), x.dtype)


@lowering(ReduceLogSum(x, ...).named("reduction"))
def log_sum_as_sum(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceLogSum by `log(sum(x))`."""
    return op.cast(op.Log(_build_sum(op, promote_to_float32(op, x), reduction)), x.dtype)


@lowering(ReduceLogSumExp(x, ...).named("reduction"))
def log_sum_exp_as_sum(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceLogSumExp by `max(x) + log(sum(exp(x - max(x))))`."""
    require(x.is_float, "needs floats")
    maximum = op.ReduceMax(x, get_reduced_axes(reduction))
    return op.reshape(op.Log(op.ReduceSum(op.Exp(x - maximum), reduction.axes)) + maximum, reduction.output.shape)
