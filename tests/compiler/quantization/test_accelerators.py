from dataclasses import replace

import numpy as np
import onnx
import pytest

from compiler import InputError, compile_model
from compiler.quantization.metrics import FloatReference
from compiler.quantization.simulation import simulate
from compiler.testing import parse
from compiler.verification.sessions import create_session
from patterns import x, y
from patterns.ops import Conv, Relu, Sigmoid
from targets import Target
from targets.quantization import QuantizationSpec
from tests.compiler.quantization.models import build_model

OPERATORS = "Add Concat Conv Div Exp MatMul Mul ReduceMax ReduceMean ReduceSum Relu Sigmoid Slice Sqrt Sub Transpose"
ACCELERATOR = Target(
    name="accelerator",
    opset=11,
    ops={name: [] for name in OPERATORS.split()},
    fused={"SiLU": x * Sigmoid(x)},
    layers={"Conv+ReLU": Relu(Conv(x, ...))},
    quantization=QuantizationSpec(),
)
RANDOM = np.random.default_rng(0)
SAMPLES = RANDOM.standard_normal((4, 8, 6, 6), np.float32)


def weights(*shape):
    return RANDOM.standard_normal(shape) / np.sqrt(shape[1])


BODY = """
    [first] a = Conv(x, w1)  b = Relu(a)
    [loud] c = Conv(b, w2)  d = Relu(c)  [move] e = Transpose<perm=[0, 1, 3, 2]>(d)
    [victim] f = Conv(e, w3)  s = Sigmoid(f)  g = Mul(f, s)
    [last] y = Conv(g, w4)"""
W = {f"w{i}": weights(8, 8, 1, 1) for i in range(1, 5)}
HEALTHY = build_model(BODY, **W)
# One channel of `c` is huge, and the next layer ignores it.
OUTLIER = build_model(
    BODY,
    **W
    | {
        "w2": W["w2"] + 100 * (np.arange(8) == 0).reshape(8, 1, 1, 1),
        "w3": W["w3"] * (np.arange(8) > 0).reshape(8, 1, 1),
    },
)


SKIPPED = ["choose-forms", "equalize-channels", "clip-activations", "round-weights"]  # so that only promotion helps


def compiled(source, scheme=ACCELERATOR.quantization, **options):
    return compile_model(source, replace(ACCELERATOR, quantization=scheme), skip=SKIPPED, **options)


def rounded(simulation):
    nodes = [node for node in simulation.graph if node.op_type == "QuantizeLinear"]
    return {node.inputs[0].name.removesuffix("/unquantized"): node.outputs[0].dtype.name for node in nodes}


def test_rounding_happens_at_the_edges_of_layers_only():
    result = compiled(HEALTHY, calibrate=SAMPLES)
    assert rounded(simulate(result)) == dict.fromkeys("xbefgy", "INT8")
    assert not result.precision.wide_nodes


@pytest.mark.parametrize(
    "scheme",
    [
        QuantizationSpec(),
        QuantizationSpec(symmetric=False),
        QuantizationSpec(supports_int16=False),
        QuantizationSpec(per_channel_weights=False, int16_weights=True),
    ],
)
def test_the_guilty_layer_is_found_and_widened(scheme):
    result = compiled(OUTLIER, scheme, calibrate=SAMPLES, accuracy=0.99)
    precision, accuracy, simulation = result.precision, result.precision.accuracy, simulate(result)
    assert accuracy.layers[0].name in (["victim"] if scheme.per_channel_weights else ["victim", "loud"])
    assert accuracy.cosine_at_8_bits < 0.95 < 0.99 <= accuracy.cosine
    widened = set(precision.wide_nodes if scheme.supports_int16 else precision.host_nodes)
    assert {"move", "victim"} <= widened
    assert not {"last"} & widened
    assert rounded(simulation).get("e") == ("INT16" if scheme.supports_int16 else None)

    onnx.checker.check_model(replace(result, model=simulation).to_proto(), full_check=True)
    measured = (
        FloatReference(result.model, [{"x": sample[None]} for sample in SAMPLES])
        .measure_accuracy(create_session(simulation))
        .cosine
    )
    assert measured == pytest.approx(accuracy.cosine, abs=1e-3)


def test_the_goal_decides_how_much_is_widened():
    assert not compiled(HEALTHY, calibrate=SAMPLES, accuracy=0.9).precision.wide_nodes
    assert compiled(HEALTHY, calibrate=SAMPLES, accuracy=0.9999).precision.wide_nodes
    assert "is not reached" in compiled(OUTLIER, calibrate=SAMPLES, accuracy=1).report.failures[0]
    with pytest.raises(InputError, match="--accuracy must be in"):
        compiled(OUTLIER, accuracy=99)


def test_host_nodes_read_rounded_data_and_compute_in_float():
    result = compiled(HEALTHY, calibrate=SAMPLES, keep_on_host=["last"])
    last = next(node for node in simulate(result).graph if node.name == "last")
    assert last.inputs[0].producer().op_type == "DequantizeLinear"
    assert last.inputs[1].is_initializer()
    assert last.outputs[0].is_graph_output()


@pytest.mark.parametrize("middle", ["Softmax<axis=1>(a)", "LayerNormalization<axis=3>(a, gain)"])
def test_without_samples_the_insides_of_norms_are_wide(middle):
    source = build_model(f"[first] a = Conv(x, w1) b = {middle} [last] y = Conv(b, w2)", **W, gain=np.ones(6))
    result = compiled(source)
    wide = {node.op_type for node in result.model.graph if node.name in result.precision.wide_nodes}
    assert wide >= ({"Exp", "ReduceSum", "Div"} if "Softmax" in middle else {"ReduceMean", "Sqrt", "Div"})
    assert not {"first", "last"} & {*result.precision.wide_nodes}


def test_a_softmax_that_divides_late_is_wide():
    body = "[exp] e = Exp(x) [apply] a = MatMul(e, x) [total] t = ReduceMean(e) [divide] y = Div(a, t)"
    result = compiled(build_model(body))
    assert {"exp", "total", "divide"} <= {*result.precision.wide_nodes}


def test_a_gate_is_no_norm():
    source = build_model("a = Conv(x, w1) m = ReduceMean(a) s = Sigmoid(m) b = Mul(a, s) y = Conv(b, w2)", **W)
    assert not compiled(source).precision.wide_nodes


@pytest.mark.parametrize("calibrate", [None, SAMPLES])
def test_box_decoding_is_wide(calibrate):
    source = build_model(
        "[head] a = Conv(x, w1) [boxes] b = Add(a, grid) [scores] s = Sigmoid(a) [join] y = Concat<axis=1>(b, s)",
        **W,
        grid=np.arange(36).reshape(6, 6) * 16 + 0.5,
    )
    assert {*compiled(source, calibrate=calibrate).precision.wide_nodes} == {"boxes", "scores", "join"}


def test_the_ranking_reaches_the_json_report():
    facts = compiled(OUTLIER, calibrate=SAMPLES).report.to_dict()
    assert facts["precision"]["accuracy"]["layers"][0]["name"] == "victim"


def test_matmul_of_activations_stays_int8_if_the_target_has_no_int16_matmul():
    source = build_model("a = Conv(x, w1) [product] b = MatMul(a, a) y = Conv(b, w2)", **W)
    for int16_matmul, width in (True, "INT16"), (False, "INT8"):
        result = compiled(source, QuantizationSpec(int16_matmul=int16_matmul), calibrate=SAMPLES, accuracy=1)
        assert ("product" in result.precision.wide_nodes) == int16_matmul
        assert rounded(simulate(result))["a"] == width


def test_a_fused_sum_is_widened_without_its_convolution():
    source = build_model(
        "a = Add(x, loud) [conv] b = Conv(x, w1) [sum] c = Add(b, a) y = Conv(c, w3)",
        w1=W["w1"],
        w3=W["w3"] * (np.arange(8) > 0).reshape(8, 1, 1),
        loud=300 * (np.arange(8) == 0).reshape(8, 1, 1),
    )
    accelerator = replace(
        ACCELERATOR, layers={"Conv+Add": Conv(x, ...) + y}, quantization=QuantizationSpec(int16_residual_add=True)
    )
    result = compile_model(source, accelerator, skip=["choose-forms", "fold-weights", "tidy"], calibrate=SAMPLES)
    assert {"conv", "sum"} & {*result.precision.wide_nodes} == {"sum"}
    assert "b" not in rounded(simulate(result))


def test_a_table_of_constants_is_rounded_and_a_bias_is_not():
    source = build_model(
        "[bias] a = Add(x, b) c = Relu(a) [table] y = Add(c, t)", b=weights(8, 1, 1), t=weights(8, 6, 6)
    )
    nodes = {node.name: node for node in simulate(compiled(source, calibrate=SAMPLES)).graph}
    assert nodes["table"].inputs[1].producer().op_type == "DequantizeLinear"
    assert nodes["bias"].inputs[1].is_initializer()


def test_without_samples_a_normalised_residual_stream_is_wide():
    body = """
        [write] a = Conv(x, w1)  [sum] b = Add(a, x)  c = LayerNormalization<axis=3>(b, gain)
        [read] d = Conv(c, w2)  e = Relu(d)  f = Conv(e, w3)  [plain_sum] y = Add(f, b)"""
    wide = {*compiled(build_model(body, **W, gain=np.ones(6))).precision.wide_nodes}
    assert wide & {"write", "sum", "read", "plain_sum"} == {"write", "sum"}


def test_offloaded_embedding_is_quantized_with_the_range_of_its_rows():
    source = parse("g (int64[6] ids) => (float[6, 8] y) { rows = Gather(table, ids) y = Sigmoid(rows) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights(20, 8)), "table"))
    result = compile_model(source, "ax650", calibrate=np.arange(18).reshape(3, 6), require_offload=True)
    assert 0.999 < result.precision.accuracy.cosine_at_8_bits < 1


@pytest.mark.parametrize("target", ["tidl", "synet"])
def test_model_with_a_random_operator_calibrates(target):
    text = "g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) { r = RandomUniformLike(x) a = Relu(x) y = Add(a, r) }"
    result = compile_model(parse(text, 17), target, calibrate=SAMPLES)
    assert 0.9 < result.precision.ranges["r"][1].max() <= 1
