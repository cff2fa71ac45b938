"""Replaces an infinite operand by a finite one, so that lowerings which multiply by zero apply to it.

`saturate` halves a tensor and clips it to the finite range. Only an infinity then has the largest finite magnitude, and
doubling the result restores it by overflow. Every other value, except a subnormal one, comes back unchanged.
"""

import numpy as np

from passes.lowering.resize.sampling import FILTERABLE
from patterns import FINITE, NOT_NAN, Builder, Op, Tensor, any_of, lowering, require, var, x
from patterns.ops import Resize, Where

_LINEAR_OP = any_of("AveragePool", "Col2Im", "CumSum", "DepthToSpace", "Gather", "Resize", "SpaceToDepth")


def saturate(op: Builder, x: Tensor) -> Tensor:
    """Return `x / 2`, with each infinity replaced by the largest finite value of its sign."""
    require(x.dtype.numpy() == np.float32, "needs float32")
    half, limit = x * 0.5, float(np.finfo(np.float32).max)
    return op.Clip(half, -limit, limit) if x.value_range.may_be_infinite else half


@lowering(_LINEAR_OP(x, ...).named("node"), requires={"x": NOT_NAN}, last_resort=True)
def saturate_linear_operand(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a linear operator `f(x)` by `2 * f(clip(x / 2))`, whose operand is finite."""
    require(x.value_range.may_be_infinite, f"{x.name} is finite")
    require(not node.attrs.get("extrapolation_value"), "extrapolation_value must be 0")
    return op.like(node, saturate(op, x)) * 2


@lowering(Resize(x, ..., extrapolation_value=0).named("resize"), requires={"x": FINITE}, last_resort=True)
def scale_resize_operand(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace `Resize(x)` by `4 * Resize(x / 4)`, so that the overshoot of its filter cannot overflow."""
    require(x.is_float and not FILTERABLE.holds(x.value_range), f"{x.name} is far from overflow")
    return op.like(resize, x * 0.25) * 4


@lowering(
    Where(var.condition, var.if_true, var.if_false),
    requires={"if_true": NOT_NAN, "if_false": NOT_NAN},
    last_resort=True,
)
def saturate_where_branches(op: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Replace `Where(c, a, b)` by `2 * Where(c, clip(a / 2), clip(b / 2))`, whose branches are finite."""
    require(if_true.value_range.may_be_infinite or if_false.value_range.may_be_infinite, "both branches are finite")
    return op.Where(condition, saturate(op, if_true), saturate(op, if_false)) * 2
