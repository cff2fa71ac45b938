"""Quantized files become Q/DQ models or float models."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from compiler import InputError, compare_targets, compile_model
from compiler.testing import parse
from compiler.verification.sessions import create_session
from passes.importing.detection import is_quantized_op
from tests.passes.importing.runtime_models import Input, build_model, compile_verified, draw_weights

NETWORK = """g (float[1, 3, 8, 8] x) => (float[1, 4] y) <float low = {0}, float high = {6}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, first_bias) b = Relu(a) c = Conv(b, second) d = Clip(c, low, high)
    e = Add(b, d) f = Sigmoid(e) h = Mul(e, f) i = LeakyRelu(h) j = Concat<axis = 1>(i, b)
    k = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(j) l = AveragePool<kernel_shape = [2, 2]>(k)
    m = GlobalAveragePool(l) n = Flatten(m) o = MatMul(n, third) p = Gemm<transB = 1>(o, fourth, fourth_bias)
    y = Softmax(p) }"""
WEIGHT_SHAPES = {"first": (4, 3, 3, 3), "first_bias": (4,), "second": (4, 4, 1, 1), "third": (8, 6), "fourth": (4, 6)}
FEEDS = {"x": np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype(np.float32)}
FORMATS = {
    "qdq": {"quant_format": quantization.QuantFormat.QDQ, "per_channel": True},
    "qdq-runtime": {"quant_format": quantization.QuantFormat.QDQ, "extra_options": {"UseQDQContribOps": True}},
    "qoperator-int8": {"quant_format": quantization.QuantFormat.QOperator},
    "qoperator-uint8": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
        "per_channel": True,
    },
}


class SingleSample(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = iter([FEEDS])

    def get_next(self):
        return next(self._samples, None)


def build_network():
    model = parse(NETWORK, 17)
    shapes = WEIGHT_SHAPES | {"fourth_bias": (4,)}
    model.graph.initializer.extend(numpy_helper.from_array(draw_weights(*shapes[name]) / 2, name) for name in shapes)
    return model


@pytest.fixture(scope="module")
def quantized_files(tmp_path_factory):
    """The network as ONNX Runtime's quantizer writes it, by format."""
    directory = tmp_path_factory.mktemp("quantized")
    onnx.save(build_network(), source := directory / "float.onnx")
    for name, options in FORMATS.items():
        quantization.quantize_static(source, directory / f"{name}.onnx", SingleSample(), **options)
    quantization.quantize_dynamic(source, directory / "dynamic.onnx", weight_type=quantization.QuantType.QUInt8)
    return {name: directory / f"{name}.onnx" for name in [*FORMATS, "dynamic"]}


def run_model(model, feeds):
    return create_session(model).run(feeds)["y"]


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("name", [*FORMATS, "dynamic"])
def test_dequantized_model_is_offloaded_and_close_to_the_float_model(quantized_files, name, approximate):
    result = compile_model(quantized_files[name], "ax650", dequantize=True, approximate=approximate)
    assert not any(map(is_quantized_op, result.model.graph))
    assert not result.report.after.host_nodes
    assert "to the quantized source" in result.report.verification.detail
    expected = run_model(compile_model(build_network(), "onnx", verify=False).model, FEEDS)
    np.testing.assert_allclose(run_model(result.model, FEEDS), expected, atol=0.01)


@pytest.mark.parametrize(("name", "target"), [*((name, "bayes-e") for name in FORMATS), ("dynamic", "tidl")])
def test_toolchain_that_quantizes_itself_needs_dequantize(quantized_files, name, target):
    with pytest.raises(InputError, match="Add --dequantize"):
        compile_model(quantized_files[name], target)


@pytest.mark.parametrize("name", ["qoperator-int8", "qoperator-uint8"])
def test_qlinear_operators_become_pairs(quantized_files, name):
    op_types = compile_verified(quantized_files[name], "tidl")
    assert {"Conv", "QuantizeLinear", "DequantizeLinear"} <= op_types
    assert not any("QLinear" in op_type or "." in op_type for op_type in op_types)


def test_comparison_dequantizes_for_the_targets_that_need_it(quantized_files):
    _, *rows = compare_targets(quantized_files["qdq"], ["tidl", "bayes-e"]).rows()
    assert ["--dequantize" in row[0] for row in rows] == [False, True]


def test_onnx_target_keeps_the_quantization(quantized_files):
    assert "QLinearConv" in compile_verified(quantized_files["qoperator-uint8"], "onnx")


@pytest.mark.parametrize(
    ("scale", "zero_point", "approximate", "expected"),
    [
        (0.013, 0, False, [0, 0.3, 255 * 0.013]),
        (0.013, 0, True, [0, 0.3, 9]),
        (0.013, 100, False, [-1.3, 0.3, 155 * 0.013]),
        (0.013, 100, True, [-9, 0.3, 9]),
        (6 / 255, 0, True, [0, 0.3, 6]),
    ],
)
def test_saturation_survives_dequantization(scale, zero_point, approximate, expected):
    text = f"""g (float[3] x) => (float[3] y) <float scale = {{{scale}}}, uint8 zero = {{{zero_point}}}> {{
        q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) }}"""
    model = compile_model(parse(text), "onnx", dequantize=True, approximate=approximate).model
    np.testing.assert_allclose(run_model(model, {"x": np.float32([-9, 0.3, 9])}), expected, rtol=1e-5)


def test_requantization_with_another_scale_is_reported():
    text = """g (float[3] x) => (float[3] y) <float first = {0.1}, float second = {0.2}> {
        q = QuantizeLinear(x, first) y = DequantizeLinear(q, second) }"""
    notes = compile_model(parse(text), "onnx", dequantize=True).report.notes
    assert any("still use quantized tensors" in note for note in notes)


@pytest.mark.parametrize(
    "nodes",
    [
        "q = QuantizeLinear<axis = 0>(w, scales, zeros) d = DequantizeLinear<axis = 0>(q, scales, zeros) y = Mul(x, d)",
        "d = DequantizeLinear<axis = 1, block_size = 2>(table, blocks) y = Mul(x, d)",
        "rows = Gather(table, ids) d = DequantizeLinear(rows, scale) y = Mul(x, d)",
    ],
)
def test_quantized_weights_are_evaluated_without_an_option(nodes):
    text = f"""g (float[2, 3] x, int32[2] ids) => (float[2, 3] y) <float[2, 3] w = {{0.25, -90, 3, 0.75, 1.25, 200}},
        float[2] scales = {{0.1, 0.5}}, int8[2] zeros = {{3, -1}}, int8[2, 3] table = {{1, -2, 3, 4, 5, -128}},
        float[2, 2] blocks = {{1, 2, 3, 4}}, float scale = {{0.5}}> {{ {nodes} }}"""
    assert not compile_verified(parse(text, 21)) & {"QuantizeLinear", "DequantizeLinear"}


def test_integer_padding_keeps_its_value():
    text = """g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 4] y)
        <float scale = {0.1}, uint8 zero = {20}, int64[8] pads = {0, 0, 0, 1, 0, 0, 0, 1}> {
        q = QuantizeLinear(x, scale, zero) p = Pad(q, pads) y = DequantizeLinear(p, scale, zero) }"""
    assert "wrap_integer_movement" in compile_model(parse(text), "tidl").report.count_rewrites()


def test_qlinear_where_becomes_a_selection():
    parameters = [np.float32(0.1), np.uint8(7)]
    operands = [Input(4, dtype=TensorProto.BOOL), *[Input(4, dtype=TensorProto.UINT8), *parameters] * 2]
    model = build_model("QLinearWhere", [*operands, np.float32(0.13), np.uint8(1)])
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.UINT8
    assert "Where" in compile_verified(model, "tidl")


def test_layer_on_an_integer_input_needs_no_option():
    text = "g (uint8[1, 2] x) => (int32[1, 1] y) <uint8[2, 1] w = {3, 4}> { y = MatMulInteger(x, w) }"
    assert compile_verified(parse(text), "bayes-e") == {"MatMulInteger"}


def draw_integers(*shape):
    return np.random.default_rng(shape).integers(-100, 100, shape, np.int8)


def quantize_first_input(model, scale_index, zero_point_index):
    """Feed the only node of `model` from a DynamicQuantizeLinear of its first input."""
    node, names = model.graph.node[0], ["quantized", "scale", "zero_point"]
    quantize = helper.make_node("DynamicQuantizeLinear", [node.input[0]], names)
    node.input[0], node.input[scale_index], node.input[zero_point_index] = names
    model.graph.node.insert(0, quantize)
    return model


SCALE, ZERO = np.float32(0.003), np.int8(2)
DYNAMIC_MODELS = [
    build_model("DynamicQuantizeMatMul", [Input(3, 16), draw_integers(16, 4), SCALE, ZERO, draw_weights(4)]),
    quantize_first_input(
        build_model("MatMulIntegerToFloat", [Input(3, 16), draw_integers(16, 4), None, SCALE, None, ZERO]), 2, 4
    ),
    quantize_first_input(
        build_model(
            "QAttention",
            [Input(1, 3, 8), draw_integers(8, 24) // 2, draw_weights(24), None, SCALE, None, None, ZERO],
            num_heads=2,
        ),
        3,
        6,
    ),
    build_model(
        "DynamicQuantizeLSTM",
        [Input(3, 1, 6), draw_integers(1, 6, 16) // 2, draw_integers(1, 4, 16) // 2, *[None] * 5]
        + [SCALE[None], ZERO[None]] * 2,
        hidden_size=4,
    ),
    build_model(
        "MatMulNBits",
        [Input(2, 32), draw_integers(5, 2, 8).view(np.uint8), draw_weights(10)],
        K=32,
        N=5,
        block_size=16,
        accuracy_level=4,
    ),
]


@pytest.mark.parametrize("model", DYNAMIC_MODELS, ids=lambda model: model.graph.node[-1].op_type)
def test_dynamically_quantized_runtime_operator_needs_dequantize(model):
    with pytest.raises(InputError, match="Add --dequantize"):
        compile_model(model, "tidl")
    result = compile_model(model, "tidl", dequantize=True)
    assert not any(map(is_quantized_op, result.model.graph))
    assert float(result.report.verification.detail.split("cosine ")[1].split()[0]) > 0.999
