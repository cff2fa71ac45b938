"""Evaluates quantized weights, which gives exactly the floats that the source computes with."""

import numpy as np
import onnx_ir as ir

from passes.importing.runtime_domain import (
    add_optional,
    find_operand,
    get_operand,
    match_runtime_op,
    require_known_parameters,
)
from patterns import Array, Builder, Op, Tensor, const, require, rule, var
from patterns.ops import DequantizeLinear, Gather, QuantizeLinear

_INT8_ACCURACY_LEVEL = 4
_PARAMETERS = const.scale, const.zero_point.default(None)


def _broadcast_parameter(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """Return a per-tensor, per-axis or per-block `parameter` as float32, broadcastable to `shape`."""
    parameter = parameter.astype(np.float32)
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(shape[axis]) // block_size, axis)
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def dequantize_array(values: Array, scale: Array, zero_point: Array | None, axis: int, block_size: int = 0) -> Array:
    """Return `(values - zero_point) * scale` in float32."""
    result = values.astype(np.float32)
    if zero_point is not None:
        result -= _broadcast_parameter(zero_point, values.shape, axis, block_size)
    result *= _broadcast_parameter(scale, values.shape, axis, block_size)
    return result


def get_integer_limits(dtype: ir.DataType) -> tuple[int, int]:
    """Return the lowest and highest value of the integer type `dtype`. Fail to match for a float type."""
    require(dtype.is_integer(), f"it quantizes to {dtype.name.lower()}")
    return int(dtype.min), int(dtype.max)


@rule(QuantizeLinear(const.weights, *_PARAMETERS).named("node"))
def fold_weight_quantization(op: Builder, weights: Array, scale: Array, zero_point: Array | None, node: Op) -> Array:
    """Evaluate a QuantizeLinear of constants."""
    require(weights.dtype == scale.dtype == np.float32, "it does not divide in float32")
    layout = weights.shape, node.axis, node.block_size
    rounded = np.rint(weights / _broadcast_parameter(scale, *layout))
    shifted = rounded if zero_point is None else rounded + _broadcast_parameter(zero_point, *layout)
    return np.asarray(np.clip(shifted, *get_integer_limits(node.output.dtype)), np.int32)


@rule(DequantizeLinear(const.weights, *_PARAMETERS).named("node"))
def fold_weight_dequantization(op: Builder, weights: Array, scale: Array, zero_point: Array | None, node: Op) -> Array:
    """Evaluate a DequantizeLinear of constants."""
    return dequantize_array(weights, scale, zero_point, node.axis, node.block_size)


@rule(DequantizeLinear(Gather(const.table, var.indices).named("gather").shared(), *_PARAMETERS).named("node"))
def fold_embedding_dequantization(
    op: Builder, table: Array, indices: Tensor, scale: Array, zero_point: Array | None, gather: Op, node: Op
) -> Tensor:
    """Dequantize an embedding table instead of the rows that are gathered from it."""
    require(scale.size == 1, "the scale is not per tensor")
    return op.like(gather, op.constant(dequantize_array(table, scale, zero_point, 0), node.output.dtype), indices)


def _unpack_bits(packed: Array, bit_count: int) -> Array:
    """Return the unsigned values in the bytes of `packed` along its last axis, the lowest bits of each byte first."""
    require(packed.dtype == np.uint8 and bit_count in (2, 4, 8), f"it packs {bit_count} bits in {packed.dtype}")
    values: Array = (packed[..., None] >> np.arange(0, 8, bit_count, dtype=np.uint8)) & ((1 << bit_count) - 1)
    return values.reshape(*packed.shape[:-1], -1)


def has_int8_activations(node: Op) -> bool:
    """Return whether ONNX Runtime may quantize the activations of the MatMulNBits `node` at run time."""
    return bool(node.attrs.get("accuracy_level") == _INT8_ACCURACY_LEVEL)


def build_block_quantized_matmul(op: Builder, node: Op) -> Tensor:
    """Return the result of the MatMulNBits `node`, from float weights."""
    require_known_parameters(node, 6, "K", "N", "accuracy_level", "bits", "block_size")
    input_size, output_size, bit_count = node.attrs["K"], node.attrs["N"], node.attrs.get("bits", 4)
    values = _unpack_bits(get_operand(node, 1).array.reshape(output_size, -1), bit_count)[:, :input_size]
    scale = get_operand(node, 2).array.reshape(output_size, -1)
    zero_point = np.full(scale.shape, 1 << (bit_count - 1))
    if given := find_operand(node, 3):
        zero_point = given.array.reshape(output_size, -1)
        zero_point = zero_point if given.is_float else _unpack_bits(zero_point, bit_count)
    group_indices = find_operand(node, 4)
    blocks = group_indices.array[:input_size] if group_indices else np.arange(input_size) // node.attrs["block_size"]
    weights = dequantize_array(values, scale[:, blocks], zero_point[:, blocks], axis=1, block_size=1)
    return add_optional(node.input @ op.constant(weights.T.copy(), node.input.dtype), find_operand(node, 5))


@rule(match_runtime_op("MatMulNBits"))
def expand_matmul_nbits(op: Builder, node: Op) -> Tensor:
    """A MatMul with block-quantized weights, which are evaluated."""
    require(not has_int8_activations(node), "accuracy_level 4 quantizes the activations, so it needs --dequantize")
    return build_block_quantized_matmul(op, node)


@rule(match_runtime_op("GatherBlockQuantized"))
def expand_gather_block_quantized(op: Builder, node: Op) -> Tensor:
    """A Gather from a block-quantized table, which is evaluated."""
    require_known_parameters(node, 4, "bits", "block_size", "gather_axis", "quantize_axis")
    table, scale, given = node.input.array, get_operand(node, 2), find_operand(node, 3)
    zero_point, bit_count = given.array if given else None, node.attrs.get("bits", 4)
    if table.dtype == np.uint8:
        table = _unpack_bits(table, bit_count)
        zero_point = np.array(1 << (bit_count - 1)) if zero_point is None else _unpack_bits(zero_point, bit_count)
    axis, block_size = node.attrs.get("quantize_axis", 1), node.attrs.get("block_size", 128)
    weights = op.constant(dequantize_array(table, scale.array, zero_point, axis, block_size), scale.dtype)
    return op.Gather(weights, get_operand(node, 1), axis=node.attrs.get("gather_axis", 0))
