"""Every value that ONNX Runtime computes lies in the range that the analysis gives."""

import math
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.testing import parse
from passes import normalise
from patterns import Editor, Tensor, ValueRange
from patterns.analysis.assumptions import ACTIVATION_RANGE
from patterns.analysis.interval import measure_array
from patterns.analysis.transfer import TRANSFER_FUNCTIONS
from patterns.semantics.runtime import Session

UNARY = (
    "Abs Acosh Asin Asinh Atan Atanh Ceil Celu Cos Elu Erf Exp Flatten Floor Gelu GlobalAveragePool GlobalMaxPool "
    "HardSigmoid HardSwish Hardmax Identity LeakyRelu Log LogSoftmax Mish Neg Reciprocal ReduceL1 ReduceL2 ReduceMax "
    "ReduceMean ReduceMin ReduceSum ReduceSumSquare Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign "
    "Sqrt Tanh ThresholdedRelu Transpose Trilu Clip"
)
NODES = [
    *(f"{op_type}(a)" for op_type in UNARY.split()),
    *(f"{op_type}(a, b)" for op_type in ("Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum")),
    "Mul(a, a)",
    "Mod<fmod = 1>(a, b)",
    "Pow(a, two)",
    "Pow(a, minus_one)",
    "Clip(a, minus_one, two)",
    "Concat<axis = 1>(a, b)",
    "Where(mask, a, b)",
    "Pad(a, pads, two)",
    "CumSum(a, axis)",
    "MaxPool<kernel_shape = [2, 2]>(a)",
    "AveragePool<kernel_shape = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1>(a)",
    'Resize<mode = "linear">(a, "", scales)',
    'Resize<mode = "cubic">(a, "", scales)',
    "Conv(a, selection)",
    "MatMul(a, ones)",
    "BatchNormalization(a, vector, vector, vector, vector)",
]
CONSTANTS = """float two = {2}, float minus_one = {-1}, bool[2] mask = {1, 0}, int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 1},
    int64 axis = {3}, float[4] scales = {1, 1, 2, 2}, float[1, 1, 1, 2] selection = {0, 1}, float[2, 1] ones = {1, 1},
    float[1] vector = {3}"""
SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e9, -1e9, 3e38, -3e38, math.inf, -math.inf, math.nan]
ELEMENTS = st.sampled_from(SPECIAL) | st.floats(width=32) | st.floats(-100, 100, width=32)
ARRAYS = st.lists(ELEMENTS, min_size=1, max_size=4).map(lambda row: np.resize(np.float32(row), (1, 1, 2, 2)))


@cache
def load_node(text):
    proto = parse(
        f"g (float[1, 1, 2, 2] a, float[1, 1, 2, 2] b) => (float[N, C, H, W] y) <{CONSTANTS}> {{ y = {text} }}", 21
    )
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return normalise(proto).model.graph[-1], Session(proto.SerializeToString(), threads=1)


@pytest.mark.parametrize("text", NODES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(a=ARRAYS, b=ARRAYS)
def test_transfer_function_contains_computed_values(text, a, b):
    node, session = load_node(text)
    feeds = {"a": a, "b": b}
    operands = [
        operand and measure_array(feeds[operand.name] if operand.name in feeds else Tensor(operand).array)
        for operand in node.inputs
    ]
    expected = TRANSFER_FUNCTIONS[node.op_type](node, *operands).round_to(ir.DataType.FLOAT)
    assert [value for value in session.run(feeds)["y"].ravel().tolist() if value not in expected] == []


def analyze_graph(body, inputs="float[2, 2] x"):
    constants = "float[2, 2] w = {1, 2, 3, 4}, float[2, 2] ones = {1, 1, 1, 1}, float one = {1}"
    graph = normalise(parse(f"g ({inputs}) => (float[2, 2] y) <{constants}> {{ {body} }}")).model.graph
    return {value.name: Tensor(value).value_range for value in (*graph.inputs, *graph.outputs)}


def test_input_may_be_infinite_but_not_nan():
    assert analyze_graph("y = Relu(x)") == {"x": ValueRange(-math.inf, math.inf), "y": ValueRange(0, math.inf)}


def test_operand_and_result_of_learned_layer_are_finite():
    assert analyze_graph("t = Transpose(x) y = MatMul(t, w)") == {"x": ACTIVATION_RANGE, "y": ACTIVATION_RANGE}


def test_input_is_not_assumed_finite_behind_a_saturating_operator():
    assert analyze_graph("t = Softmax(x) y = MatMul(t, w)")["x"].may_be_infinite


def test_learned_layer_propagates_nan_only_to_a_where():
    body = "r = Log(x) a = MatMul(r, w) y = MatMul(a, w)"
    assert analyze_graph(body)["y"].is_finite
    assert analyze_graph(body.replace("y =", "b =") + " m = Greater(x, one) y = Where(m, b, one)")["y"].may_be_nan


def test_sum_written_as_matmul_propagates_infinities():
    assert analyze_graph("y = MatMul(x, ones)")["y"].may_be_nan


def test_division_is_finite_only_if_the_divisor_excludes_zero():
    body = "a = MatMul(x, w) square = Mul(a, a) shifted = Add(square, one) y = Div(a, %s)"
    assert analyze_graph(body % "shifted")["y"].is_finite
    assert analyze_graph(body % "square")["y"].may_be_nan


def test_integer_overflow_gives_the_range_of_the_type():
    assert analyze_graph("n = Neg(x) y = Cast<to = 1>(n)", "int8[2, 2] x")["y"] == ValueRange(-128, 127)


def test_long_chain_of_uncommitted_nodes_needs_no_recursion():
    editor = Editor(normalise(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")).model)
    op = editor.create_builder()
    tensor = op.Clip(Tensor(editor.model.graph.inputs[0], op), 0.0, 1.0)
    for _ in range(1500):
        tensor = tensor + 1
    assert tensor.value_range == ValueRange(1500, 1501)


def test_flush_invalidates_cached_ranges():
    editor = Editor(normalise(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")).model)
    output = Tensor(editor.model.graph.outputs[0])
    assert output.value_range.may_be_infinite
    editor.model.graph[0].op_type = "HardSigmoid"
    editor.flush()
    assert output.value_range == ValueRange(0, 1)
