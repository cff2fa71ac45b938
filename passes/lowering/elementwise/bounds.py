"""Lowerings of Max, Min and Clip to each other, to Relu and to MaxPool."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from passes.lowering.elementwise.arithmetic import negate_tensor
from passes.lowering.elementwise.broadcasting import broadcast_to_shape
from patterns import Array, Builder, Op, RangeCondition, Tensor, any_of, const, lowering, require, var, x, y
from patterns.ops import Clip, Max, Min

_MAX_OFFSET = 64  # adding and then subtracting a value up to this magnitude causes an error below 4e-6
_SAFE_OFFSET = RangeCondition(
    f"finite and at least -{_MAX_OFFSET}", lambda values: values.is_finite and values.lower >= -_MAX_OFFSET
)

_extremum = any_of("Max", "Min")


@lowering(_extremum(x, y, var.third, ...).named("node"))
def extreme_in_pairs(op: Builder, node: Op) -> Tensor:
    """Replace a Max or Min of three or more inputs by a chain of binary nodes."""
    return reduce(getattr(op, node.type), node.inputs)


@lowering(_extremum(x, const.bound).named("node"))
def extreme_as_clip(op: Builder, x: Tensor, bound: Array, node: Op) -> Tensor:
    """Replace a Max or Min with a scalar constant by a Clip with one bound."""
    require(bound.size == 1 and bound.ndim <= x.rank, "the constant is not a scalar")
    require(bound < np.inf if node.type == "Max" else bound > -np.inf, "Clip's other bound would make it finite")
    return op.Clip(x, **{"min" if node.type == "Max" else "max": bound.reshape(())})


@lowering(Min(x, y))
def min_as_max(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Replace Min by `-max(-x, -y)`."""
    require(x.is_float, "negating the lowest integer overflows")
    return negate_tensor(op.Max(negate_tensor(x), negate_tensor(y)))


@lowering(Max(x, y), requires={"y": _SAFE_OFFSET})
def max_as_relu(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Replace Max by `relu(x - y) + y`. A large negative `y` would absorb `x` in the subtraction."""
    require(x.is_float, "needs floats")
    if not y.is_constant:
        return op.Relu(x - y) + y
    if not y.array.any() and y.size == 1 and y.rank <= x.rank:
        return op.Relu(x)
    return op.Relu(x + negate_tensor(y)) + y


@lowering(Max(x, y).named("node"))
def lower_max_to_row_pool(op: Builder, node: Op) -> Tensor:
    """Stack the operands as two rows and apply MaxPool, which is exact for masked and infinite values."""
    shape = node.output.shape
    require(node.output.is_float and node.output.size, "needs a non-empty float tensor")
    row_shape = (1, math.prod(shape[:-2]), 1, math.prod(shape[-2:]))
    rows = [op.reshape(broadcast_to_shape(op, operand, shape), row_shape) for operand in node.inputs]
    return op.reshape(op.MaxPool(op.concat(rows, 2), kernel_shape=(2, 1), strides=(2, 1)), shape)


@lowering(Max(x, y).named("node"))
def lower_max_to_block_pool(op: Builder, node: Op) -> Tensor:
    """Interleave the operands in 2x2 blocks by DepthToSpace and apply MaxPool, for targets without Reshape."""
    shape = node.output.shape
    require(node.output.is_float and node.output.size and len(shape) == 4, "needs a non-empty NCHW float tensor")
    operands = [broadcast_to_shape(op, operand, shape) for operand in node.inputs]
    blocks = op.DepthToSpace(op.concat(operands * 2, 1), blocksize=2, mode="DCR")
    return op.MaxPool(blocks, kernel_shape=(2, 2), strides=(2, 2))


@lowering(_extremum(x, y).named("node"))
def integer_extreme_as_where(op: Builder, x: Tensor, y: Tensor, node: Op) -> Tensor:
    """Replace an integer Max or Min by a comparison and a Where. They support integers only from opset 12."""
    require(x.dtype in (ir.DataType.INT32, ir.DataType.INT64), "needs int32 or int64")
    return op.Where(op.Greater(x, y) if node.type == "Max" else op.Less(x, y), x, y)


def _is_type_limit(bound: Tensor, sign: int) -> bool:
    """Return whether the constant float `bound` reaches the maximum (`sign` 1) or minimum (`sign` -1) of its type."""
    dtype = bound.dtype.numpy()
    return bound.is_constant and dtype.kind == "f" and bool(sign * bound.array >= np.finfo(dtype).max)


@lowering(Clip(x, var.low.default(None), var.high.default(None)))
def clip_as_max_and_min(op: Builder, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """Replace Clip by `min(max(x, low), high)`, omitting a bound that is the limit of the type."""
    result = x
    if low is not None and not _is_type_limit(low, -1):
        result = op.Max(result, low)
    if high is not None and not _is_type_limit(high, 1):
        result = op.Min(result, high)
    require(result is not x or not x.value_range.may_be_infinite, "the Clip replaces infinities by finite values")
    return result


@lowering(Clip(x, const.low, const.high))
def clip_from_zero(op: Builder, x: Tensor, low: Array, high: Array) -> Tensor:
    """Replace Clip by `clip(x - low, 0, high - low) + low`, for targets whose Clip range must contain zero."""
    require(x.is_float and low != 0 and -_MAX_OFFSET <= low < high, f"min must be nonzero, in [-{_MAX_OFFSET}, max)")
    return op.Clip(x + -low, 0.0, high.astype(np.float64) - low) + low
