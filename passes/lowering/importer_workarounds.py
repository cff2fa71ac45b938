"""Lowerings that avoid known miscompilations by vendor importers which match patterns or read attributes loosely."""

import numpy as np

from patterns import Array, Builder, Op, Pattern, Tensor, any_of, const, lowering, require, x, y
from patterns.ops import Erf, Gather, Resize, Sigmoid, Slice

_arithmetic = any_of("Add", "Sub", "Mul", "Div")


def _match_either_order(operand: Pattern, other: Pattern) -> Pattern:
    """Return a pattern for an Add, Sub, Mul or Div of `operand` and `other` in either order."""
    return _arithmetic(operand, other).shared() | _arithmetic(other, operand).shared()


_gelu_like = _match_either_order(_match_either_order(Erf(x).shared(), const.offset), y)


@lowering(x * Sigmoid(y).shared().named("gate"))
def gate_with_own_sigmoid(op: Builder, x: Tensor, y: Tensor, gate: Op) -> Tensor:
    """Duplicate a shared Sigmoid, so that an importer's fusion with the Mul does not affect other consumers."""
    require(not gate.output.has_one_consumer, "the Sigmoid has no other consumer")
    return x * op.Sigmoid(y)


@lowering(_arithmetic(_gelu_like, const.k).named("node") | _arithmetic(const.k, _gelu_like).named("node"))
def break_false_gelu(op: Builder, node: Op) -> Tensor:
    """Insert `(t + t) * 0.5` into arithmetic on an Erf, so that an importer does not match it as GELU."""
    return op.like(node, *(operand if operand.is_constant else (operand + operand) * 0.5 for operand in node.inputs))


@lowering(Slice(x, const.starts, ...).named("node"))
def slice_with_int64_bounds(op: Builder, x: Tensor, starts: Array, node: Op) -> Tensor:
    """Convert the constant bounds of a Slice to int64."""
    require(starts.dtype != np.int64, "the bounds are int64")
    return op.Slice(x, node.starts, node.ends, node.axes, node.steps)


@lowering(Gather(x, const.indices).named("gather"))
def gather_from_front(op: Builder, x: Tensor, indices: Array, gather: Op) -> Tensor:
    """Replace the negative constant indices of a Gather by their non-negative equivalents."""
    require(np.any(indices < 0), "no index is negative")
    return op.like(gather, x, np.where(indices < 0, indices + x.dim(gather.axis), indices))


@lowering(Resize(x, ..., mode="linear").named("resize"))
def linear_resize_rounding_up(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Set nearest_mode to `round_prefer_ceil` on a linear Resize.

    ONNX ignores the attribute there, but an importer may read it.
    """
    require(resize.nearest_mode != "round_prefer_ceil", "nearest_mode is already round_prefer_ceil")
    return op.like(resize, x, nearest_mode="round_prefer_ceil")
