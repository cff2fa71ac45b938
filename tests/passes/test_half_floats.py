import numpy as np
import onnx
import pytest

import passes
from compiler import compile_model, run_model
from compiler.testing import parse, rewrite
from tests.near_misses import get_match_failure

TARGETS = ["onnx", "tidl", "bayes-e", "bernoulli2", "ax620", "ax650", "synet"]
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 2, 8, 8), np.float32)}
ROUND_TRIP = """g (float[1, 2, 8, 8] x) => (float[1, 2, 8, 8] y) <float offset = {1000}> {
    shifted = Add(x, offset) rounded = Cast<to=%d>(shifted) %s
    promoted = Cast<to=1>(moved) y = Sub(promoted, offset) }"""


def assert_outputs_match(source, result, feeds, tolerance):
    expected, actual = run_model(source, feeds).outputs["y"], run_model(result.model, feeds).outputs["y"]
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["FLOAT16", "BFLOAT16", "INT32"])
def test_narrowing_cast_and_back_keeps_its_rounding(target, dtype):
    source = parse(ROUND_TRIP % (getattr(onnx.TensorProto, dtype), "moved = Identity(rounded)"))
    assert_outputs_match(source, compile_model(source, target, verify=False), FEEDS, 1e-4)


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("moved = Transpose<perm=[0, 1, 3, 2]>(rounded)", lambda array: array.swapaxes(2, 3)),
        ("moved = Relu(rounded)", lambda array: np.maximum(array, 0)),
        ("n = Neg(rounded) moved = Abs(n)", np.abs),
        ("moved = Floor(rounded)", np.floor),
    ],
)
def test_rounding_is_kept_across_operators_that_do_no_arithmetic(body, reference):
    result = compile_model(parse(ROUND_TRIP % (10, body)), "tidl")
    assert result.report.verification.status == "verified"
    expected = reference((FEEDS["x"] + 1000).astype(np.float16)).astype(np.float32) - 1000
    np.testing.assert_allclose(run_model(result.model, FEEDS).outputs["y"], expected, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_hard_input_keeps_its_rounding(shared, target):
    path = shared / "hard-inputs" / "rounding-through-float16.onnx"
    result = compile_model(path, target)
    assert result.report.verification.status == "verified"
    assert_outputs_match(path, result, dict(np.load(path.with_suffix(".npz"))), 1e-4)


def test_approximate_option_removes_the_round_trip():
    text = "g (float[2, 8] x) => (float[2, 8] y) { s = Sin(x) h = Cast<to=%d>(s) f = Cast<to=1>(h) y = Relu(f) }"
    assert rewrite(text % 10, passes.remove_half_float_rounding).ops == ["Sin", "Relu"]
    assert "not a 16-bit float" in get_match_failure("remove_half_float_rounding", text % 6)
    assert compile_model(parse(text % 10), "tidl").report.after.host_nodes
    report = compile_model(parse(text % 10), "tidl", approximate=True, require_offload=True).report
    assert any("remove_half_float_rounding" in note for note in report.notes)


@pytest.mark.parametrize("target", ["tidl", "bayes-e", "ax650"])
def test_deep_float16_network_behind_a_float32_interface_is_offloaded(target):
    layers = " ".join(f"c{i} = Conv(t{i}, w) t{i + 1} = Tanh(c{i})" for i in range(40))
    source = parse(
        f"g (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {{ t0 = Cast<to=10>(x) {layers} y = Cast<to=1>(t40) }}"
    )
    weights = np.random.default_rng(0).standard_normal((8, 8, 1, 1)).astype(np.float16)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    verification = compile_model(source, target, require_offload=True).report.verification
    assert (verification.status, verification.tensors) == ("verified", 80)


@pytest.mark.parametrize("target", ["tidl", "bayes-e", "ax650"])
def test_field_models_with_float16_are_verified(shared, target):
    path = shared / "field" / "float16-inside.onnx"
    result = compile_model(path, target)
    assert result.report.verification.status == "verified"
    assert {node.op for node in result.report.after.host_nodes} <= {"Reshape", "Transpose"}
    assert_outputs_match(path, result, {"x": np.random.default_rng(0).standard_normal((1, 20, 24), np.float32)}, 5e-3)
    report = compile_model(shared / "field" / "float16-interface.onnx", target).report
    assert report.verification.status == "verified"
    assert {node.op for node in report.after.host_nodes} <= {"Cast"}


@pytest.mark.parametrize(
    "body",
    ["h = Cast<to=10>(x) p = MatMul(h, w) y = Cast<to=1>(p)", "promoted = Cast<to=1>(w) y = MatMul(x, promoted)"],
)
def test_large_float16_weights_are_stored_in_float32(body):
    source = parse(f"g (float[1, 1024] x) => (float[1, 1280] y) {{ {body} }}")
    weights = np.random.default_rng(0).standard_normal((1024, 1280), np.float32).astype(np.float16)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    result = compile_model(source, "tidl", require_offload=True)
    assert "Cast" not in [node.op_type for node in result.model.graph]
