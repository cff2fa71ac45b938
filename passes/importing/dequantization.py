"""Removes the quantization of activations, for `--dequantize`. The rounding goes, and the saturation stays."""

import numpy as np
import onnx_ir as ir

from passes.importing.qlinear import build_dequantization
from passes.importing.quantized_weights import build_block_quantized_matmul, dequantize_array, get_integer_limits
from passes.importing.runtime_attention import ATTENTION_ATTRIBUTES, build_self_attention
from passes.importing.runtime_domain import (
    add_optional,
    find_operand,
    get_operand,
    match_runtime_op,
    require_known_parameters,
)
from patterns import Array, Builder, Op, Tensor, any_of, const, require, rule, var, x
from patterns.ops import Cast, DequantizeLinear, DynamicQuantizeLinear, QuantizeLinear

_ROUND_SPAN_TOLERANCE = 1e-5

_static_pair = DequantizeLinear(
    QuantizeLinear(x, const.scale, ..., block_size=0).named("quantize").shared(), ..., block_size=0
).named("dequantize")


def _compute_bounds(x: Tensor, quantize: Op, dequantize: Op) -> tuple[Array, Array]:
    """Return the values at which the pair `quantize` and `dequantize` saturates, broadcastable to `x`."""

    def compute_limits(node: Op) -> Array:
        scale, zero_point = node.inputs[1].array, find_operand(node, 2)
        require((scale > 0).all(), "a scale is not positive")
        limits = np.tile(np.array(get_integer_limits(quantize.output.dtype))[:, None], scale.size)
        bounds = dequantize_array(limits, scale, zero_point.array if zero_point else None, axis=1)
        trailing_rank = x.rank - 1 - node.axis % x.rank if scale.size > 1 else 0
        return bounds.reshape(2, -1, *[1] * trailing_rank) if scale.size > 1 else bounds.ravel()

    bounds = compute_limits(quantize)
    require(np.array_equal(bounds, compute_limits(dequantize)), "the two nodes have different parameters")
    return bounds[0], bounds[1]


def _build_saturation(op: Builder, x: Tensor, lower: Array, upper: Array) -> Tensor:
    if lower.ndim:
        return op.Min(op.Max(x, lower), upper)
    values = x.value_range
    return x if lower <= values.lower and values.upper <= upper else op.Clip(x, lower, upper)


@rule(_static_pair, approximate=True)
def remove_calibrated_saturation(op: Builder, x: Tensor, quantize: Op, dequantize: Op) -> Tensor:
    """With `--dequantize`: remove a Q/DQ pair and its saturation, unless that may be a fused Relu or Clip.

    A lower bound of 0 stays, and so do bounds that are a multiple of 0.5 apart.
    """
    lower, upper = _compute_bounds(x, quantize, dequantize)
    doubled_span = 2 * (upper - lower)
    is_clip = np.allclose(doubled_span, np.rint(doubled_span), rtol=_ROUND_SPAN_TOLERANCE, atol=0)
    require(not is_clip, "the bounds may be those of a Clip")
    return op.cast(x if lower.any() or x.value_range.lower >= 0 else op.Relu(x), dequantize.output.dtype)


@rule(_static_pair)
def remove_static_quantization(op: Builder, x: Tensor, quantize: Op, dequantize: Op) -> Tensor:
    """With `--dequantize`: replace a Q/DQ pair by a Clip to its range, which may stand for a fused Relu or Clip."""
    return op.cast(_build_saturation(op, x, *_compute_bounds(x, quantize, dequantize)), dequantize.output.dtype)


@rule(DequantizeLinear(DynamicQuantizeLinear(x).named("quantize").shared(), ...).named("dequantize"))
def remove_dynamic_quantization(op: Builder, x: Tensor, quantize: Op, dequantize: Op) -> Tensor:
    """With `--dequantize`: remove a DynamicQuantizeLinear and its DequantizeLinear. Nothing saturates in between."""
    require(dequantize.inputs == quantize.outputs, "the two nodes have different parameters")
    return x


_integer_layer = any_of("ConvInteger", "MatMulInteger")(...).named("layer")


@rule(Cast(_integer_layer) * (var.first_scale * var.second_scale).shared())
def dequantize_integer_layer(op: Builder, layer: Op, first_scale: Tensor, second_scale: Tensor) -> Tensor:
    """With `--dequantize`: replace a ConvInteger or MatMulInteger and its two scales by the float layer."""
    quantize = layer.input.match_producer("DynamicQuantizeLinear", "QuantizeLinear")
    require(quantize and first_scale in (*quantize.inputs[1:2], *quantize.outputs[1:2]), "the input scale is unknown")
    data = build_dequantization(op, layer.input, first_scale, find_operand(layer, 2))
    is_conv = layer.type == "ConvInteger"
    require(second_scale.size == 1 or (second_scale.rank == 1 and not is_conv), "the weight scale is not per column")
    weights = build_dequantization(op, layer.inputs[1], second_scale, find_operand(layer, 3), 0 if is_conv else -1)
    return op.Conv(data, weights, **layer.attrs) if is_conv else data @ weights


@rule(match_runtime_op("DynamicQuantizeMatMul"))
def dequantize_dynamic_matmul(op: Builder, node: Op) -> Tensor:
    """With `--dequantize`: a float MatMul and its bias."""
    weights = build_dequantization(op, get_operand(node, 1), get_operand(node, 2), find_operand(node, 3), axis=-1)
    return add_optional(node.input @ weights, find_operand(node, 4))


@rule(match_runtime_op("MatMulIntegerToFloat"))
def dequantize_integer_matmul(op: Builder, node: Op) -> Tensor:
    """With `--dequantize`: a float MatMul of the dequantized operands, and its bias."""
    require(get_operand(node, 2).size == 1, "the input has more than one scale")
    left, right = (
        build_dequantization(op, get_operand(node, i), get_operand(node, 2 + i), find_operand(node, 4 + i), axis=-1)
        for i in (0, 1)
    )
    return add_optional(left @ right, find_operand(node, 6))


@rule(match_runtime_op("MatMulNBits"))
def dequantize_matmul_nbits(op: Builder, node: Op) -> Tensor:
    """With `--dequantize`: a float MatMul, whatever `accuracy_level` allows."""
    return build_block_quantized_matmul(op, node)


@rule(match_runtime_op("QAttention"))
def dequantize_attention(op: Builder, node: Op) -> list[Tensor]:
    """With `--dequantize`: float self-attention on the dequantized input and weights."""
    require_known_parameters(node, 9, *ATTENTION_ATTRIBUTES)
    data = build_dequantization(op, node.input, get_operand(node, 3), find_operand(node, 6))
    weights = build_dequantization(op, get_operand(node, 1), get_operand(node, 4), find_operand(node, 7))
    return build_self_attention(op, node, data, weights, find_operand(node, 5), find_operand(node, 8), None)


@rule(match_runtime_op("DynamicQuantizeLSTM"))
def dequantize_lstm(op: Builder, node: Op) -> list[Tensor]:
    """With `--dequantize`: a float LSTM. The quantized operator stores its weights transposed."""

    def dequantize_weights(index: int, scale_index: int) -> Tensor:
        values = get_operand(node, index).array.astype(np.float32)
        scale, zero_point = (get_operand(node, scale_index + i).array.reshape(len(values), 1, -1) for i in (0, 1))
        return op.constant(((values - zero_point) * scale).transpose(0, 2, 1).copy(), ir.DataType.FLOAT)

    operands = [node.input, dequantize_weights(1, 8), dequantize_weights(2, 10), *node.slots[3:8]]
    return op.emit("LSTM", operands, node.attrs, len(node.outputs))
