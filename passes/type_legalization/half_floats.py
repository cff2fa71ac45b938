"""Computes 16-bit float operators in float32. An explicit Cast to 16 bits and back keeps its rounding."""

import numpy as np
import onnx_ir as ir

from patterns import Builder, Op, Tensor, any_of, require, rule, x
from patterns.graph.annotations import Annotation
from patterns.graph.tensor_mapping import TensorMapping
from patterns.ops import Cast
from patterns.semantics.schemas import CONTROL_FLOW, OPERATORS, QUANTIZERS, RANDOM, RESHAPES

# Each result element is an operand element, its negation or zero, so these operators commute with rounding.
VALUE_PRESERVING_OPS = RESHAPES | {
    *("Abs", "Clip", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "GlobalMaxPool"),
    *("Identity", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Slice", "SpaceToDepth"),
    *("Split", "Tile", "Transpose", "Trilu", "Where"),
}
_HALF_TYPES = frozenset([ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
_EXACT_IN_HALF_TYPES = frozenset([ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8])
_TYPE_PARAMETER_OPS = frozenset(["BitCast", "CastLike", "EyeLike"])
_STEP_FUNCTIONS = frozenset(["Ceil", "Floor", "Mod", "Round", "Sign"])
# Marks a Cast that only restores the type of a result computed in float32.
_IS_RESULT_CAST = Annotation[bool]("is_result_cast")


def _has_half_input(node: Op) -> bool:
    return any(tensor.value.dtype in _HALF_TYPES for tensor in node.inputs)


def _is_explicitly_rounded(x: Tensor) -> bool:
    """Return whether `x` is the result of a lossy Cast to 16 bits that the source model asks for."""
    cast = x.match_producer("Cast")
    if cast is None or x.is_constant or x.dtype not in _HALF_TYPES:
        return False
    return _IS_RESULT_CAST.get(cast.node) is None and cast.input.dtype not in _EXACT_IN_HALF_TYPES


def _get_float32_operand(op: Builder, x: Tensor, *, keep_rounding: bool) -> Tensor:
    """Return `x` in float32 if it is a 16-bit float, and otherwise unchanged.

    A Cast that produces `x` is bypassed, unless `keep_rounding` is set and the source model asks for that rounding.
    """
    if x.dtype not in _HALF_TYPES:
        return x
    if x.is_constant:  # the builder does not fold a Cast that enlarges a large constant
        return op.constant(x.array.astype(np.float32))
    cast = x.match_producer("Cast")
    can_bypass = cast is not None and not (keep_rounding and _is_explicitly_rounded(x))
    return op.cast(cast.input if cast and can_bypass else x, ir.DataType.FLOAT)


@rule(
    any_of(*OPERATORS - CONTROL_FLOW - QUANTIZERS - RANDOM - _TYPE_PARAMETER_OPS)(x, ...)
    .where(_has_half_input)
    .named("node")
)
def widen_half_floats(op: Builder, x: Tensor, node: Op) -> list[Tensor]:
    """Compute a 16-bit float operator in float32 and cast the result.

    A consumer that is promoted too skips the Cast.
    """
    if node.type == "Cast":
        require(
            x.is_constant or x.match_producer("Cast"), "the Cast input is neither a constant nor the output of a Cast"
        )
        require(not _is_explicitly_rounded(x), "the source rounds to 16 bits and back")
        return [op.cast(_get_float32_operand(op, x, keep_rounding=True), node.output.dtype)]
    is_discontinuous = node.type in _STEP_FUNCTIONS or not node.output.is_float
    operands = [operand and _get_float32_operand(op, operand, keep_rounding=is_discontinuous) for operand in node.slots]
    defers_rounding = node.type in VALUE_PRESERVING_OPS and any(map(_is_explicitly_rounded, node.inputs))
    results = op.emit(node.type, operands, node.attrs, len(node.outputs))
    for index, (result, original) in enumerate(zip(results, node.outputs)):
        if original.value.dtype in _HALF_TYPES:
            results[index] = op.cast(result, original.dtype)
            if not defers_rounding and (cast := results[index].producer):
                _IS_RESULT_CAST.set(cast.node, True)
                op.record_mapping(result, TensorMapping(original.name))
    return results


@rule(Cast(Cast(x).named("narrowing").shared()).named("widening"), approximate=True)
def remove_half_float_rounding(op: Builder, x: Tensor, narrowing: Op, widening: Op) -> Tensor:
    """Remove a Cast to 16-bit floats and back. Values change by up to 2^-11 (float16) or 2^-8 (bfloat16)."""
    require(narrowing.output.dtype in _HALF_TYPES, "the intermediate type is not a 16-bit float")
    require(x.is_float and widening.output.dtype == x.dtype, "the casts do not restore a float type")
    return x
