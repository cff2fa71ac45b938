"""Converts operators on quantized tensors (the QOperator format) to float operators between Q/DQ pairs."""

from collections.abc import Sequence

import numpy as np

from passes.importing.runtime_domain import RUNTIME_DOMAIN, find_operand, get_operand, match_runtime_op
from patterns import Builder, Op, Tensor, any_of, const, require, rule, x
from patterns.ops import QLinearConv, QLinearMatMul, QuantizeLinear
from patterns.semantics.schemas import RESHAPES

_SINGLE_AXIS_SOFTMAX_OPSET = 13
# These commute with per-tensor quantization, so quantizers apply them directly to the integers.
INTEGER_MOVEMENT_OPS = RESHAPES | {
    *("Concat", "DepthToSpace", "Expand", "Gather", "MaxPool", "Pad", "Resize", "Slice", "SpaceToDepth", "Split"),
    *("Tile", "Transpose"),
}


def build_dequantization(op: Builder, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 1) -> Tensor:
    """Return a DequantizeLinear of `x`, per tensor if `scale` and `zero_point` have one element, else along `axis`."""
    if scale.size == 1 and (zero_point is None or zero_point.size == 1):
        return op.DequantizeLinear(x, op.reshape(scale, ()), zero_point and op.reshape(zero_point, ()))
    size = x.dim(axis)
    require(scale.rank <= 1 and scale.size in (1, size), f"the scale is not per tensor or along axis {axis}")
    zero_point = zero_point and op.Expand(zero_point, [size])
    return op.DequantizeLinear(x, op.Expand(scale, [size]), zero_point, axis=axis % x.rank)


def _dequantize_input(op: Builder, node: Op, index: int, axis: int = 1) -> Tensor:
    """Return input `index` of `node` as floats. Its scale and zero point are the next two inputs."""
    quantized, scale = get_operand(node, index), get_operand(node, index + 1)
    require(scale.size == 1 or quantized.is_constant, "an activation has more than one scale")
    return build_dequantization(op, quantized, scale, find_operand(node, index + 2), axis)


def _quantize_result(op: Builder, result: Tensor, node: Op, index: int, example: Tensor | None = None) -> Tensor:
    """Quantize `result` with inputs `index` and `index + 1` of `node`. The default type is that of `example`."""
    zero_point = find_operand(node, index + 1) or op.constant(0, (example or node.input).dtype)
    return op.QuantizeLinear(result, op.reshape(get_operand(node, index), ()), op.reshape(zero_point, ()))


def _dequantize_bias(op: Builder, bias: Tensor | None, scale: Tensor) -> Tensor | None:
    return bias and build_dequantization(op, bias, scale, op.constant(np.zeros(scale.shape, np.int32)), axis=-1)


@rule(QLinearConv(...).named("node"))
def expand_qlinear_conv(op: Builder, node: Op) -> Tensor:
    """A Conv between Q/DQ pairs. The scale of its bias is the product of the input and weight scales."""
    bias = _dequantize_bias(op, find_operand(node, 8), get_operand(node, 1) * get_operand(node, 4))
    conv = op.Conv(_dequantize_input(op, node, 0), _dequantize_input(op, node, 3, axis=0), bias, **node.attrs)
    return _quantize_result(op, conv, node, 6)


@rule(QLinearMatMul(...).named("node"))
def expand_qlinear_matmul(op: Builder, node: Op) -> Tensor:
    """A MatMul between Q/DQ pairs."""
    return _quantize_result(op, _dequantize_input(op, node, 0) @ _dequantize_input(op, node, 3, axis=-1), node, 6)


@rule(match_runtime_op("QGemm"))
def expand_qgemm(op: Builder, node: Op) -> Tensor:
    """A Gemm between Q/DQ pairs. Without an output scale, its result stays float."""
    bias_scale = get_operand(node, 1) * get_operand(node, 4) * node.attrs.get("alpha", 1.0)
    weights = _dequantize_input(op, node, 3, axis=0 if node.attrs.get("transB") else 1)
    bias = _dequantize_bias(op, find_operand(node, 6), bias_scale)
    gemm = op.Gemm(_dequantize_input(op, node, 0), weights, bias, **node.attrs)
    return _quantize_result(op, gemm, node, 7) if find_operand(node, 7) else gemm


def _get_float_op_type(node: Op) -> str:
    return node.node.op_type.removeprefix("QLinear")


@rule(match_runtime_op("QLinearAdd", "QLinearMul"))
def expand_qlinear_arithmetic(op: Builder, node: Op) -> Tensor:
    """An Add or Mul between Q/DQ pairs."""
    operands = [_dequantize_input(op, node, index) for index in (0, 3)]
    return _quantize_result(op, op.emit(_get_float_op_type(node), operands, {})[0], node, 6)


@rule(match_runtime_op(*(f"QLinear{name}" for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"))))
def expand_qlinear_unary(op: Builder, node: Op) -> Tensor:
    """A pool or an activation between Q/DQ pairs."""
    attributes, data = node.attrs, _dequantize_input(op, node, 0)
    channel_axis = -1 if attributes.pop("channels_last", 0) else None
    data = op.move_axis(data, channel_axis, 1) if channel_axis else data
    result = op.emit(_get_float_op_type(node), [data], attributes)[0]
    return _quantize_result(op, op.move_axis(result, 1, channel_axis) if channel_axis else result, node, 3)


@rule(match_runtime_op("QLinearSoftmax"))
def expand_qlinear_softmax(op: Builder, node: Op) -> Tensor:
    """A Softmax between Q/DQ pairs. Its `opset` attribute decides whether it flattens the axes after `axis`."""
    data, axis = _dequantize_input(op, node, 0), node.attrs.get("axis", -1)
    is_flattened = node.attrs["opset"] < _SINGLE_AXIS_SOFTMAX_OPSET and axis % data.rank != data.rank - 1
    result = op.Softmax(op.Flatten(data, axis=axis), axis=1) if is_flattened else op.Softmax(data, axis=axis)
    return _quantize_result(op, op.reshape(result, data.shape), node, 3)


@rule(match_runtime_op("QLinearConcat"))
def expand_qlinear_concat(op: Builder, node: Op) -> Tensor:
    """A Concat between Q/DQ pairs."""
    parts = [_dequantize_input(op, node, index) for index in range(2, len(node.slots), 3)]
    return _quantize_result(op, op.concat(parts, node.attrs["axis"]), node, 0, get_operand(node, 2))


@rule(match_runtime_op("QLinearWhere"))
def expand_qlinear_where(op: Builder, node: Op) -> Tensor:
    """A Where between Q/DQ pairs."""
    selected = op.Where(node.input, _dequantize_input(op, node, 1), _dequantize_input(op, node, 4))
    return _quantize_result(op, selected, node, 7, get_operand(node, 1))


@rule(match_runtime_op("QuantizeLinear", "DequantizeLinear"))
def convert_runtime_quantizer(op: Builder, node: Op) -> Tensor:
    """The standard operator, for ONNX Runtime's copy that has 4-bit and 16-bit types at older opsets."""
    return op.emit(node.type.removeprefix(f"{RUNTIME_DOMAIN}."), node.slots, node.attrs)[0]


def _have_equal_parameters(quantizers: Sequence[Op | None]) -> bool:
    return len({each and tuple(one.array.tobytes() for one in each.inputs[1:]) for each in quantizers}) == 1


_quantized = QuantizeLinear(x, const.scale, ...).named("quantize").shared()


@rule(any_of(*INTEGER_MOVEMENT_OPS)(_quantized, ...).named("node"))
def wrap_integer_movement(op: Builder, quantize: Op, node: Op) -> list[Tensor]:
    """Move floats between a Q/DQ pair, in place of quantized integers."""
    scale, zero_point, dtype = quantize.inputs[1], find_operand(quantize, 2), node.input.dtype
    require(scale.size == 1 and scale.array.item() > 0 and dtype.is_integer(), "the scale is not per tensor")
    require(node.type != "Resize" or (node.mode == "nearest" and not node.operand("roi")), "it interpolates integers")
    require(node.type != "MaxPool" or len(node.outputs) == 1, "it returns indices")
    require(not any(output.is_output for output in node.outputs), "the integers are a model output")
    data = node.inputs if node.type == "Concat" else [node.input]
    require(_have_equal_parameters([each.match_producer("QuantizeLinear") for each in data]), "the scales differ")
    operands = [*(build_dequantization(op, each, scale, zero_point) for each in data), *node.slots[len(data) :]]
    parameters = node.attrs
    if node.type == "Pad":
        fill = (node.constant_value or 0, zero_point.array.item() if zero_point else 0)
        parameters["constant_value"] = (np.ravel(fill[0])[0] - fill[1]) * scale.array.item()
    return [op.like(quantize, result) for result in op.emit(node.type, operands, parameters, len(node.outputs))]
