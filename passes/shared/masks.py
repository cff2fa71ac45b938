"""Boolean and integer masks as float32 tensors, and selection as arithmetic on them."""

from functools import partial

import numpy as np
import onnx_ir as ir

from patterns import Builder, Op, Tensor, require
from patterns.graph.annotations import Annotation
from patterns.semantics.schemas import RESHAPES

DATA_MOVEMENT_OPS = RESHAPES | {"Expand", "Gather", "GatherND", "Slice", "Tile", "Transpose"}
MASK_ARITHMETIC = Annotation[bool]("mask_arithmetic")  # on a node that computes on an attention mask alone
COMPARISON_OPS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
LOGICAL_OPS = ("And", "Not", "Or", "Xor")
_MAX_DEPTH = 12  # of the producers that are converted
_MAX_EXACT_INTEGER = 1 << 24  # in float32


def complement_indicator(mask: Tensor) -> Tensor:
    """Return `1 - mask`, without the constant minuend that some importers miscompile."""
    return mask * -1 + 1


def expand_to_shape(op: Builder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `x` broadcast to `shape`."""
    x = op.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if x.shape == shape else op.Expand(x, shape)


def apply_data_movement(op: Builder, movement: Op, x: Tensor) -> Tensor:
    """Return `movement` applied to `x`, which broadcasts to its input. The result broadcasts to its output."""
    if movement.type in ("Expand", "Tile") and all(
        size in (1, expanded) for size, expanded in zip(x.dims[::-1], movement.output.dims[::-1])
    ):
        return x
    if x.dims != movement.input.dims:
        x = expand_to_shape(op, x, movement.input.shape)
    if movement.type == "GatherND" and movement.inputs[1].is_constant and not movement.batch_dims:
        indices = movement.inputs[1].array
        if indices.shape[-1] == x.rank:  # few targets have GatherND, and exporters use it to reshape a mask
            offsets = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), x.shape, mode="wrap")
            if not np.array_equal(offsets.ravel(), np.arange(x.size)):
                x = op.Gather(op.reshape(x, (1, x.size)), offsets.ravel(), axis=1)
            return op.reshape(x, offsets.shape)
    return op.like(movement, x)


def convert_integers_to_float(op: Builder, x: Tensor, depth: int = _MAX_DEPTH) -> Tensor | None:
    """Return a float32 tensor that broadcasts to `x`, or None if `x` may hold a value that is not an integer.

    The Cast comes before any data movement, because some importers accept a Cast only at a graph input.
    """
    if x.is_constant:
        is_integer = (np.abs(values := x.array.astype(float)) < _MAX_EXACT_INTEGER).all() and not (values % 1).any()
        return op.cast(x, ir.DataType.FLOAT) if is_integer else None
    if x.dtype == ir.DataType.BOOL:
        return build_broadcastable_indicator(op, x, depth)
    producer = x.match_producer("Add", "Cast", "Mul", "Sub", *DATA_MOVEMENT_OPS) if depth > 0 else None
    if producer is None:
        pass
    elif producer.type in DATA_MOVEMENT_OPS:
        source = convert_integers_to_float(op, producer.input, depth - 1)
        return source and apply_data_movement(op, producer, source)
    elif producer.type == "Cast":
        if x.dtype == ir.DataType.FLOAT or np.can_cast(producer.input.dtype.numpy(), x.dtype.numpy()):
            return convert_integers_to_float(op, producer.input, depth - 1)
    elif x.dtype in (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64):
        left = convert_integers_to_float(op, producer.inputs[0], depth - 2)
        right = left and convert_integers_to_float(op, producer.inputs[1], depth - 2)
        # The float32 sum of two large integer variables can differ from the integer sum.
        if left and right and (x.is_float or producer.type == "Mul" or left.is_constant or right.is_constant):
            return op.like(producer, left, right)
    return None if x.is_float else op.cast(x, ir.DataType.FLOAT)


def build_broadcastable_indicator(
    op: Builder, condition: Tensor, depth: int = _MAX_DEPTH, *, copy_comparisons: bool = False
) -> Tensor:
    """Return float32 zeros and ones that broadcast to `condition`, with its logic converted to arithmetic.

    With `copy_comparisons`, each comparison of floats is repeated, so that its only consumer is a Cast.
    """
    producer = condition.match_producer("Cast", "Trilu", *LOGICAL_OPS, *COMPARISON_OPS, *DATA_MOVEMENT_OPS)
    if producer is None or depth <= 0:
        return op.cast(condition, ir.DataType.FLOAT)
    if producer.type in (*COMPARISON_OPS, "Cast"):
        if indicator := _convert_comparison(op, producer, depth - 1):
            return indicator
        if copy_comparisons and producer.type != "Cast" and producer.input.dtype == ir.DataType.FLOAT:
            return build_comparison_indicator(op, producer.type, *producer.inputs)
        return op.cast(condition, ir.DataType.FLOAT)
    build_operand = partial(build_broadcastable_indicator, op, copy_comparisons=copy_comparisons)
    first = build_operand(producer.input, depth - 1)
    match producer.type:
        case "Not":
            return complement_indicator(first)
        case "And":
            return first * build_operand(producer.inputs[1], depth - 2)
        case "Or":
            return op.Clip(first + build_operand(producer.inputs[1], depth - 2), 0.0, 1.0)
        case "Xor":
            return op.Abs(first - build_operand(producer.inputs[1], depth - 2))
        case "Trilu":
            return first * op.like(producer, np.ones(condition.shape[-2:], np.float32))
    return apply_data_movement(op, producer, first)


def build_comparison_indicator(op: Builder, op_type: str, left: Tensor, right: Tensor) -> Tensor:
    """Return the comparison `op_type` of `left` and `right` as float32, using only Equal, Greater and Less."""
    if not op_type.endswith("OrEqual"):
        return op.Cast(op.emit(op_type, [left, right], {})[0], to=ir.DataType.FLOAT)
    strict = op_type.removesuffix("OrEqual")
    if left.value_range.may_be_nan or right.value_range.may_be_nan:
        return build_comparison_indicator(op, strict, left, right) + build_comparison_indicator(
            op, "Equal", left, right
        )
    return complement_indicator(build_comparison_indicator(op, strict, right, left))


def _convert_comparison(op: Builder, comparison: Op, depth: int) -> Tensor | None:
    """Return the indicator of a comparison of integers with a constant, or of their Cast to bool. Otherwise None."""
    left, right = comparison.input, op.constant(0) if comparison.type == "Cast" else comparison.inputs[1]
    if left.dtype == ir.DataType.STRING or not (left.is_constant or right.is_constant):
        return None
    minuend, subtrahend = (convert_integers_to_float(op, operand, depth) for operand in (left, right))
    if minuend is None or subtrahend is None:
        return None
    if comparison.type in ("Less", "GreaterOrEqual"):
        minuend, subtrahend = subtrahend, minuend
    difference = minuend if subtrahend.is_constant and not subtrahend.array.any() else subtrahend * -1 + minuend
    # Two different integers differ by at least 1.
    strict = op.Clip(op.Abs(difference) if comparison.type in ("Cast", "Equal") else difference, 0.0, 1.0)
    return complement_indicator(strict) if comparison.type.endswith("Equal") else strict


def build_mask_for_data(op: Builder, condition: Tensor, data: Tensor, *, copy_comparisons: bool = False) -> Tensor:
    """Return the indicator of `condition`, expanded only if broadcasting with `data` does not give its shape."""
    require(data.dtype == ir.DataType.FLOAT, "needs float32")
    mask = build_broadcastable_indicator(op, condition, copy_comparisons=copy_comparisons)
    is_implied = np.broadcast_shapes(mask.shape, data.shape) == np.broadcast_shapes(condition.shape, data.shape)
    return mask if is_implied else expand_to_shape(op, mask, condition.shape)


def blend_by_mask(op: Builder, mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Return `if_true` where `mask` is 1 and `if_false` where it is 0, computed by Mul and Add."""
    require(if_true.is_float, "needs floats")
    terms = []
    for branch, weight in ((if_true, mask), (if_false, mask * -1 + 1)):
        if branch.is_constant and mask.is_constant:
            terms.append(op.Where(op.Equal(weight, 1), branch, 0))
        else:
            require(
                branch.value_range.is_finite, f"{branch.name} may not be finite, and multiplying it by 0 would give NaN"
            )
            terms.append(weight * branch if branch.is_constant else branch * weight)
    is_zero = [branch.is_constant and not branch.rank and not branch.array for branch in (if_true, if_false)]
    first, second = sorted(terms, key=lambda term: term.is_constant)
    return terms[is_zero[0]] if any(is_zero) else first + second
