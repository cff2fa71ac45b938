"""Lowers operators, parameters and element types that were added after opset 11."""

import numpy as np
import onnx_ir as ir

from passes.shared.shapes import build_axis_size
from patterns import Builder, Op, Tensor, any_of, lowering, require, var, x, y
from patterns.ops import Mod, Pow, Reshape, Shape, Trilu

_SMALL_INTEGER_DTYPES = frozenset(
    [ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16]
)


@lowering(any_of("GreaterOrEqual", "LessOrEqual")(x, y).named("node"))
def or_equal_as_two_comparisons(op: Builder, x: Tensor, y: Tensor, node: Op) -> Tensor:
    """Replace GreaterOrEqual or LessOrEqual by the Or of the strict comparison and Equal.

    Negating the opposite comparison would give true for a NaN.
    """
    return op.Or(getattr(op, node.type.removesuffix("OrEqual"))(x, y), op.Equal(x, y))


@lowering(Shape(x).named("node"))
def partial_shape_as_slice(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Shape with `start` or `end` by a full Shape and a Slice."""
    require(node.start or node.end is not None, "the node returns the whole shape")
    return op.Slice(op.Shape(x), [node.start], [np.iinfo(np.int64).max if node.end is None else node.end], [0])


@lowering(Reshape(x, var.shape, allowzero=1))
def reshape_without_allowzero(op: Builder, x: Tensor, shape: Tensor) -> Tensor:
    """Remove `allowzero` from a Reshape.

    Without it, a 0 in `shape` copies the input size, so a possibly empty `x` is first tiled to size 0 on the same axes.
    """
    if not (x.is_static and x.size) and shape.dim(0):
        column = op.Reshape(x, [-1] + [1] * (shape.dim(0) - 1))
        x = op.Tile(column, op.cast(op.cast(shape, ir.DataType.BOOL), ir.DataType.INT64))
    return op.Reshape(x, shape)


@lowering(Trilu(x, var.k.default(0)).named("node"))
def trilu_as_where(op: Builder, x: Tensor, k: Tensor | int, node: Op) -> Tensor:
    """Replace Trilu by a mask that compares `column - row` with `k`."""
    rows, columns = (op.Range(0, build_axis_size(op, x, x.rank + axis), 1) for axis in (-2, -1))
    offsets = columns - op.Unsqueeze(rows, [1])
    is_outside = op.Less(offsets, k) if node.upper else op.Greater(offsets, k)
    if x.dtype == ir.DataType.BOOL:
        return op.And(x, op.Not(is_outside))
    return op.Where(is_outside, 0, x)


_promotable_op = any_of(
    *("Add", "Clip", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Pad", "ReduceMax", "ReduceMin"),
    *("Relu", "Sub"),
)


@lowering(_promotable_op(x, ...).named("node"))
def narrow_integers_in_int32(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Compute an operator on integers of up to 16 bits in int32.

    The Cast back wraps around as the original type does.
    """
    require(x.dtype in _SMALL_INTEGER_DTYPES, "needs integers of at most 16 bits")
    require(
        node.type not in ("ReduceMax", "ReduceMin") or x.size,
        "the minimum or maximum of an empty tensor depends on the element type",
    )
    operands = [
        op.cast(operand, ir.DataType.INT32) if operand and operand.dtype == x.dtype else operand
        for operand in node.slots
    ]
    return op.cast(op.like(node, *operands), node.output.dtype)


@lowering(Mod(x, y, fmod=0))
def floored_mod_from_truncated(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Compute a floored float Mod from the truncated one, adding the divisor where their signs differ."""
    require(x.is_float, "every opset supports integer Mod")
    remainder = op.Mod(x, y, fmod=1)
    return op.Where(op.Less(op.Sign(remainder) * op.Sign(y), 0), remainder + y, remainder)


@lowering(Pow(x, y))
def integer_power_in_doubles(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Compute an integer Pow in float64, as ONNX Runtime does. Before opset 12, Pow supports only floats."""
    require(not x.is_float, "needs an integer base")
    return op.cast(op.Pow(op.cast(x, ir.DataType.DOUBLE), op.cast(y, ir.DataType.DOUBLE)), x.dtype)
