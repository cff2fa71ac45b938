"""Constraints that reject known miscompilations: nodes that TI's importer accepts and translates incorrectly.

They were found by reading the importer's source, or by running its host reference kernels (tools 11_02_04_00).
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from patterns import Op, Pattern, Tensor, any_of, const, var, x
from patterns.ops import BatchNormalization, Erf, ReduceMean, Reshape, Sigmoid, Sqrt
from targets.limits import Constraint, is_weight, never
from targets.tidl.shapes import CHANNEL, is_per_channel
from targets.tidl.windows import is_patch_embedding

_MIN_SATURATING_CLIP_BOUND = 1e38
_arithmetic = any_of("Add", "Sub", "Mul", "Div")


def _reject_miscompilation(description: str, consequence: str, is_affected: Callable[[Op], object]) -> Constraint[Op]:
    """Return a constraint that rejects nodes for which `is_affected` is true."""
    return Constraint(f"not {description}", lambda op: f"is {description}, {consequence}" if is_affected(op) else None)


def _create_constant_arithmetic_pattern(operand: Pattern, name: str) -> Pattern:
    """Return a pattern for arithmetic between `operand` and a constant captured as `name`, or a BatchNormalization.

    The importer converts such arithmetic to a BatchNorm layer before it matches patterns.
    """
    constant = getattr(const, name)
    arithmetic = _arithmetic(operand, constant).shared() | any_of("Sub", "Div")(constant, operand).shared()
    return arithmetic | BatchNormalization(operand, ...).shared()


def _allow_reshape(operand: Pattern) -> Pattern:
    """Return a pattern for `operand` with an optional Reshape after it.

    A Reshape that only adds leading ones is an identity in TIDL's 6-D shapes, so it may not prevent a match.
    """
    return operand | Reshape(operand, ...).shared()


def _get_quantized_dtype(tensor: Tensor) -> ir.DataType | None:
    """Return the integer type that `tensor` is dequantized from, or None if it is not dequantized."""
    producer = tensor.producer
    return producer.input.dtype if producer and producer.type == "DequantizeLinear" else None


def get_unsigned_flags(op: Op) -> list[bool]:
    """Return for each input of `op` whether it is dequantized from an unsigned type."""
    return [_get_quantized_dtype(operand) in (ir.DataType.UINT8, ir.DataType.UINT16) for operand in op.inputs]


def _is_signed_to_unsigned(op: Op) -> bool:
    """Return whether all inputs of `op` are dequantized from signed types, and its output is quantized to unsigned."""
    if any(get_unsigned_flags(op)) or not all(map(_get_quantized_dtype, op.inputs)):
        return False
    return any(
        consumer.type == "QuantizeLinear" and not consumer.output.dtype.is_signed() for consumer in op.output.consumers
    )


def _has_miscompiled_pads(conv: Op) -> bool:
    axes = zip(conv.pads[:2], conv.pads[2:], conv.input.shape[2:], conv.output.shape[2:])
    return any(end - begin >= 2 or (begin != end and output_size > size) for begin, end, size, output_size in axes)


constant_dividend = _reject_miscompilation(
    "a constant divided by a tensor", "whose operands TIDL swaps", lambda op: is_weight(op.input)
)
constant_minuend = _reject_miscompilation(
    "a constant minus a tensor, the constant varying along more than the channels",
    "whose operands TIDL swaps",
    lambda op: is_weight(op.input) and not is_per_channel(op.input),
)
larger_leading_pad = _reject_miscompilation(
    "padded more at the start than at the end",
    "where TIDL raises the pad at the end",
    lambda op: op.pads[0] > op.pads[2] or op.pads[1] > op.pads[3],
)
uneven_pads = _reject_miscompilation(
    "padded at the end by 2 more than at the start, or unevenly to a larger output",
    "which TIDL's kernel computes wrongly",
    _has_miscompiled_pads,
)
batched_channel_concat = _reject_miscompilation(
    "along the channels with an outer axis above 1",
    "which TIDL's kernel computes wrongly",
    lambda op: op.axis - op.input.rank == CHANNEL and math.prod(op.output.shape[:CHANNEL]) > 1,
)
padded_average = _reject_miscompilation(
    "padded or rounded up", "where TIDL ignores count_include_pad", lambda op: any(op.pads) or op.ceil_mode
)
zero_epsilon = _reject_miscompilation("given an epsilon of 0", "which TIDL replaces by 1e-4", lambda op: not op.epsilon)
quantized_patch_embedding = _reject_miscompilation(
    "a pre-quantized patch embedding",
    "which TIDL accepts but does not lower",
    lambda op: is_patch_embedding(op) and _get_quantized_dtype(op.inputs[1]),
)
unsigned_product = _reject_miscompilation(
    "quantized from signed to unsigned", "which aborts TI's compiler", _is_signed_to_unsigned
)

# The importer's second step matches on operator types alone. Exact matches are vendor fusion patterns, and exempt.
_centered = (x - ReduceMean(x, ...).shared()).shared()
_variance = ReduceMean((_centered**var.exponent).shared(), ...).shared()
false_layer_norm = never(
    _allow_reshape(_centered) / _allow_reshape(Sqrt((_variance + var.epsilon).shared()).shared()),
    "a chain that TIDL mistakes for LayerNorm over width",
)

_gate = _create_constant_arithmetic_pattern(Erf(_create_constant_arithmetic_pattern(x, "first")).shared(), "second")
false_gelu = never(
    _create_constant_arithmetic_pattern(
        _allow_reshape(_arithmetic(x, _gate).shared() | _arithmetic(_gate, x).shared()), "third"
    ),
    "a chain that TIDL mistakes for GELU",
)

shared_sigmoid = never(
    x * Sigmoid(x | (x * const.beta).shared()).shared().where(lambda gate: not gate.output.has_one_consumer),
    "a SiLU whose Sigmoid has another consumer, which TIDL ignores when it deletes the Sigmoid",
)


def _has_float32_range_bounds(clip: Op) -> bool:
    bounds = [clip.operand(name) for name in ("min", "max")]
    return all(
        bound and bound.is_constant and abs(bound.array.item()) >= _MIN_SATURATING_CLIP_BOUND for bound in bounds
    )


saturating_clip = _reject_miscompilation(
    "a Clip to the full float32 range",
    "whose bounds would become the tensor's quantization range",
    _has_float32_range_bounds,
)
