"""Blocks for the import stage: control flow, sequences, runtime-specific and quantized operators, and other types."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.fuzzing.arithmetic import add_activation, add_affine
from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, register_block, require


def _build_body(builder: GraphBuilder, inputs: list[Value], build: Callable[[], list[Value]]) -> onnx.GraphProto:
    """Return a subgraph with `inputs`, whose nodes and outputs come from `build`."""
    nodes, visible_values = builder.nodes, builder.visible_values
    builder.nodes, builder.visible_values = [], [*visible_values, *inputs]
    try:
        outputs = [builder.Identity(value) for value in build()]
        infos = ([value.value_info for value in values] for values in (inputs, outputs))
        return helper.make_graph(builder.nodes, "body", *infos)
    finally:
        builder.nodes, builder.visible_values = nodes, visible_values


def _add_untyped_node(builder: GraphBuilder, op_type: str, operands: Sequence[Value | str], **attributes: Any) -> str:
    """Append a node whose result is not a tensor, and return the name of that result."""
    names = [operand if isinstance(operand, str) else operand.name for operand in operands]
    builder.nodes.append(helper.make_node(op_type, names, [builder.create_name("t")], **attributes))
    return str(builder.nodes[-1].output[0])


def _add_float_node(
    builder: GraphBuilder, op_type: str, operands: Sequence[Value | str], shape: Sequence[int], **attributes: Any
) -> Value:
    """Append a node that ONNX cannot infer on its own, with one float result of `shape`."""
    _add_untyped_node(builder, op_type, operands, **attributes)
    return builder.add_node(builder.nodes.pop(), [(TensorProto.FLOAT, tuple(shape))])[0]


def _apply_elementwise_block(builder: GraphBuilder, x: Value) -> Value:
    y = builder.apply_block(x, add_activation, add_affine)
    require(y.shape == x.shape)
    return y


@register_block(1, range(2, 5))
def add_scan(builder: GraphBuilder, x: Value) -> Value:
    """Scan a random axis of `x` in a random direction, and return the states of all steps."""
    axis = builder.random.randrange(x.rank)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    require(x.shape[axis] <= 8)
    state, element = (Value(builder, builder.create_name("s"), x.dtype, shape) for _ in range(2))
    body = _build_body(
        builder, [state, element], lambda: [builder.Tanh(_apply_elementwise_block(builder, state) + element)] * 2
    )
    attributes: dict[str, Any] = {f"scan_{side}_axes": [axis] for side in ("input", "output")}
    attributes |= {f"scan_{side}_directions": [builder.choose(0, 1)] for side in ("input", "output")}
    names = [builder.add_weight(*shape).name, x.name], [builder.create_name("t") for _ in range(2)]
    node = helper.make_node("Scan", *names, body=body, num_scan_inputs=1, **attributes)
    return builder.add_node(node, [(x.dtype, shape), (x.dtype, x.shape)])[1]


@register_block(1, range(1, 5))
def add_if(builder: GraphBuilder, x: Value) -> Value:
    """Choose between two functions of `x`, by a constant or by the sign of a new input."""
    is_constant = builder.draw_bool(0.2)
    condition = builder.add_constant(builder.draw_bool(0.5)) if is_constant else builder.Less(builder.add_input([1]), 0)
    branches: dict[str, Any] = {
        name: _build_body(builder, [], lambda: [_apply_elementwise_block(builder, x)])
        for name in ("then_branch", "else_branch")
    }
    return _add_float_node(builder, "If", [condition], x.shape, **branches)


@register_block(1, range(1, 5))
def add_sequence(builder: GraphBuilder, x: Value) -> Value:
    """Split `x` into a sequence, replace one element by a function of another, and concatenate the sequence."""
    axis, keepdims = builder.choose_axis(x), builder.choose(0, 1)
    length = x.shape[axis]
    require(builder.opset >= 11 and 1 < length <= 8 and x.rank > 1)
    source, erased, inserted = (builder.add_constant(builder.random.randrange(1 - length, length)) for _ in range(3))
    sequence = _add_untyped_node(builder, "SplitToSequence", [x], axis=axis, keepdims=keepdims)
    shape = list(x.shape)
    shape[axis % x.rank : axis % x.rank + 1] = [1] * keepdims
    element = builder.Tanh(_add_float_node(builder, "SequenceAt", [sequence, source], shape))
    sequence = _add_untyped_node(builder, "SequenceErase", [sequence, erased])
    sequence = _add_untyped_node(builder, "SequenceInsert", [sequence, element, inserted])
    return _add_float_node(builder, "ConcatFromSequence", [sequence], x.shape, axis=axis, new_axis=1 - keepdims)


@register_block(2, range(2, 5))
def add_runtime_operator(builder: GraphBuilder, x: Value) -> Value:
    """Apply one of ONNX Runtime's fused operators to `x`."""
    width, operands = x.shape[-1], [x]
    attributes: dict[str, Any] = {}
    sequence_ops = ("SkipLayerNormalization", "Attention", "MultiHeadAttention") if x.rank == 3 else ()
    match op_type := builder.choose("BiasGelu", "FastGelu", "FusedMatMul", "MatMulNBits", *sequence_ops * 2):
        case "BiasGelu" | "FastGelu":
            operands.append(builder.add_weight(width))
        case "FusedMatMul":
            operands.append(builder.add_weight(width, width, fan_in=width))
            attributes = {"transB": builder.choose(0, 1), "alpha": builder.choose(1.0, 0.25)}
        case "MatMulNBits":
            block_count = -(-width // 16)
            operands.append(builder.add_constant(builder.numpy_rng.integers(0, 256, (width, block_count, 8)), np.uint8))
            operands.append(builder.add_constant(builder.numpy_rng.uniform(0.02, 0.1, width * block_count)))
            attributes = {"K": width, "N": width, "block_size": 16}
        case "SkipLayerNormalization":
            operands += [builder.choose_similar_value(x), builder.add_weight(width), builder.add_weight(width)]
            attributes = {"epsilon": 0.01}
        case _:
            projection = [builder.add_weight(width, 3 * width, fan_in=width)] if op_type == "Attention" else []
            operands = [builder.Tanh(x)] * (1 if projection else 3) + [*projection, builder.add_weight(3 * width)]
            attributes = {"num_heads": builder.choose_divisor(width), "unidirectional": builder.choose(0, 1)}
    return _add_float_node(builder, op_type, operands, x.shape, domain="com.microsoft", **attributes)


@register_block(1, range(2, 5))
def add_qlinear_layer(builder: GraphBuilder, x: Value) -> Value:
    """Apply a QLinearConv or QLinearMatMul to `x`. The scales are powers of two, so float arithmetic is exact."""

    def add_parameters(scale: float) -> list[Value]:
        return [builder.add_constant(scale, np.float32), builder.add_constant(builder.choose(120, 128), np.uint8)]

    op_type, shape = ("QLinearConv", (4, x.shape[1], 1, 1)) if x.rank == 4 else ("QLinearMatMul", (x.shape[-1], 4))
    weights = builder.add_constant(builder.numpy_rng.integers(0, 256, shape), np.uint8)
    source, weight, result = map(add_parameters, (2**-5, 2**-8, 2**-4))
    y = builder.emit(op_type, [builder.QuantizeLinear(x, *source), *source, weights, *weight, *result], {})[0]
    return builder.DequantizeLinear(builder.Transpose(y) if builder.draw_bool(0.3) else y, *result)


@register_block(1)
def add_double_region(builder: GraphBuilder, x: Value) -> Value:
    """Apply up to three arithmetic operators with constants to `x` in float64. Some constants are extreme."""
    y = builder.Cast(x, to=TensorProto.DOUBLE)
    for _ in range(builder.choose(1, 2, 3)):
        constant = builder.add_constant(builder.perturb(builder.choose(0.1, 1.7), 1e6 + 0.01, 1e-7, 1e30), np.float64)
        y = builder.emit(builder.choose("Add", "Sub", "Mul", "Div"), [y, builder.perturb(constant, y)], {})[0]
    return builder.Cast(y, to=TensorProto.FLOAT)


@register_block(1, range(1, 5))
def add_integer_term(builder: GraphBuilder, x: Value) -> Value:
    """Add to `x` a term from a new integer input: a mask, a product with zero, an embedding or a one-hot product."""
    dtype, width = builder.choose(TensorProto.INT32, TensorProto.INT64), x.shape[-1]
    numpy_dtype = helper.tensor_dtype_to_np_dtype(dtype)
    match builder.choose("mask", "zero", "embedding", "one-hot"):
        case "mask":
            term = builder.Unsqueeze(builder.add_input([width], dtype), axes=[0])
        case "zero":
            term = builder.add_input([], dtype) * builder.add_constant(builder.perturb(0, 1), numpy_dtype)
        case "embedding":
            indices = builder.Cast(builder.add_input([1], dtype), to=TensorProto.INT64) + builder.add_constant(1)
            return x + builder.Gather(builder.add_weight(3, width), indices)
        case _:
            indices = builder.add_input([1, 1], dtype) * builder.add_constant(builder.choose(1, -1, 7), numpy_dtype)
            is_class = builder.Equal(indices, builder.add_constant(builder.perturb([0, 1, 2], [2, 1, 0]), numpy_dtype))
            return x + builder.Cast(is_class, to=TensorProto.FLOAT) @ builder.add_weight(3, width)
    return x + builder.Cast(term, to=TensorProto.FLOAT)
