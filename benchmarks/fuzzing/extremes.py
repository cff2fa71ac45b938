"""Extreme values: subgraphs that produce and absorb them, and inputs that contain them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.fuzzing.arithmetic import add_condition
from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, require
from benchmarks.fuzzing.oracle import Feeds, is_interpolation, run_model
from patterns.analysis.assumptions import MAX_ACTIVATION

_LOWEST = float(np.finfo(np.float32).min)
_MASK_VALUES = -np.inf, -np.inf, _LOWEST, -3e38, -1e9, -1e4
_INPUT_VALUES = *_MASK_VALUES, np.inf, 3e38, 1e9, 0.0, 0.0
_RUNTIME_LAYERS = ("FusedMatMul", "MatMulNBits", "MultiHeadAttention", "SkipLayerNormalization")
_LAYERS = frozenset(
    "Attention Conv ConvTranspose DeformConv Einsum Gemm GroupNormalization GRU InstanceNormalization "  # noqa: SIM905
    "LayerNormalization LSTM MatMul RNN".split()
)
# ONNX does not specify what these return for NaN, and kernels differ.
_UNSPECIFIED_FOR_NAN = frozenset(
    "ArgMax ArgMin Cast Clip GlobalMaxPool Hardmax HardSigmoid Max MaxPool Min QuantizeLinear "  # noqa: SIM905
    "ReduceLogSumExp ReduceMax ReduceMin Relu Shrink Sign ThresholdedRelu TopK".split()
)


def add_extreme_values(builder: GraphBuilder, x: Value) -> Value:
    """Return a tensor derived from `x` in which some elements are masked, or that divides by zero under a guard."""
    fill = builder.add_constant(builder.choose(*_MASK_VALUES), np.float32)
    match builder.choose("where", "where", "add", "pad", "guard", "singularity"):
        case "where":
            return builder.Where(add_condition(builder, x), *builder.shuffle([x, fill]))
        case "add":
            return x + builder.Where(add_condition(builder, x), fill, builder.add_constant(0.0))
        case "pad":
            require(x.rank and builder.opset >= 11)
            return builder.Pad(x, pads=np.array([0] * (2 * x.rank - 1) + [2]), constant_value=fill)
        case "guard":
            singular = builder.emit(
                builder.choose("Reciprocal", "Log", "Sqrt"), [builder.choose(x, builder.Relu(x))], {}
            )[0]
            return builder.Where(
                builder.choose(builder.Greater(x, builder.add_constant(0.0)), add_condition(builder, x)),
                singular,
                builder.add_constant(0.0),
            )
    return builder.emit(builder.choose("Reciprocal", "Log"), [builder.Relu(x)], {})[0]


def absorb_extreme_values(builder: GraphBuilder, x: Value) -> Value:
    """Return a tensor derived from `x` that can be finite where `x` is infinite."""
    match builder.choose("extremum", "extremum", "reduce", "where", "softmax", "clip", "sigmoid"):
        case "extremum":
            return builder.emit(
                builder.choose("Max", "Max", "Min"),
                builder.shuffle([x, builder.choose(builder.choose_similar_value(x), builder.add_weight(*x.shape))]),
                {},
            )[0]
        case "reduce":
            return builder.emit(
                builder.choose("ReduceMax", "ReduceMax", "ReduceMin"), [x], {"axes": builder.choose_axes(x)}
            )[0]
        case "where":
            return builder.Where(
                add_condition(builder, x),
                *builder.shuffle([x, builder.choose(builder.choose_similar_value(x), builder.add_constant(0.0))]),
            )
        case "softmax":
            return builder.Softmax(x, axis=builder.choose_axis(x))
        case "clip":
            return builder.Clip(x, min=builder.choose(-200.0, -1.0, 0.5), max=builder.choose(None, -0.5, 6.0))
    return builder.Sigmoid(x)


def insert_extreme_values(builder: GraphBuilder, feeds: Feeds) -> Feeds:
    """Return a copy of `feeds` in which a fraction of the float elements is zero, huge or infinite."""

    def replace_elements(array: Any) -> Any:
        if array.dtype != np.float32 or builder.draw_bool(0.2):
            return array
        is_replaced = builder.numpy_rng.random(array.shape) < builder.choose(0.02, 0.1, 0.3, 0.6)
        return np.where(is_replaced, np.float32(builder.choose(*_INPUT_VALUES)), array)

    return {name: replace_elements(array) for name, array in feeds.items()}


def select_specified_feeds(model: onnx.ModelProto, candidates: list[Feeds]) -> Iterator[Feeds]:
    """Yield the `candidates` that meet the compiler's documented premises and on which ONNX specifies the results."""
    instrumented = onnx.shape_inference.infer_shapes(model)
    graph = instrumented.graph
    declared = {"", *(output.name for output in graph.output)}
    intermediates = [name for node in graph.node for name in node.output if name not in declared]
    graph.output.extend(map(helper.make_empty_tensor_value_info, intermediates))
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for feeds, results in zip(candidates, run_model(instrumented, candidates)):
        if results is not None:
            values = constants | feeds | {output.name: result for output, result in zip(graph.output, results)}
            has_infinite_input = any(np.isinf(array).any() for array in feeds.values())
            if all(_is_specified(node, values, has_infinite_input) for node in graph.node):
                yield feeds


def _is_specified(node: onnx.NodeProto, values: Feeds, has_infinite_input: bool) -> bool:
    """Return whether ONNX and the compiler's assumptions specify the result of `node` for the tensors in `values`."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    operands = [values[name].astype(float) for name in node.input if isinstance(values.get(name), np.ndarray)]
    if node.op_type in _LAYERS or node.op_type in _RUNTIME_LAYERS or (is_interpolation(node) and has_infinite_input):
        results = [values[name].astype(float) for name in node.output if name in values]
        checked = operands[:3] if node.op_type == "Attention" else operands  # its mask may be infinite
        return all((np.abs(array) <= MAX_ACTIVATION).all() for array in checked + results)
    is_max_pool = node.op_type in ("GlobalMaxPool", "MaxPool") and node.output[0] in values
    if is_max_pool and operands and -np.inf in operands[0] and _LOWEST in values[node.output[0]]:
        return False  # for a window of -inf, some ONNX Runtime kernels return the lowest finite value
    if node.op_type == "Cast" and attributes["to"] in (TensorProto.INT32, TensorProto.INT64):
        return all((np.abs(array) < 2**31).all() for array in operands)
    return node.op_type not in _UNSPECIFIED_FOR_NAN or not any(np.isnan(array).any() for array in operands)
