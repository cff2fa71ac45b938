from pathlib import Path

import numpy as np
import pytest

import passes
from compiler import compile_model
from compiler.files.writing import serialize_model
from compiler.quantization.simulation import simulate
from compiler.testing import parse, rewrite
from patterns.semantics.runtime import Session
from tests.near_misses import get_match_failure, parametrize_near_misses
from tests.passes.quantization.mask_patterns import CASES, LENGTH, build_model, generate_feeds, pad_left, pad_right

TARGETS = ["tidl", "bayes-e", "ax650"]
EMPTY_ROWS = Path(__file__).parents[3].parent / "shared/hard-inputs/attention-with-empty-rows"
# Calibration samples must be finite, so a mask input cannot hold minus infinity.
UNCALIBRATABLE = [("additive_input", "minus_infinity"), ("operator_additive", "minus_infinity")]


def compute_cosine(expected, actual):
    return np.vdot(expected, actual) / (np.linalg.norm(expected) * np.linalg.norm(actual))


def list_host_ops(result):
    return [node.op for node in result.report.after.host_nodes]


def distribute_targets(cases):
    return [(*case, TARGETS[index % len(TARGETS)]) for index, case in enumerate(cases)]


@pytest.mark.parametrize(("pattern", "fill", "target"), distribute_targets(CASES))
def test_float_result_is_unchanged_on_empty_rows_large_scores_and_other_integers(pattern, fill, target):
    source = build_model(pattern, fill)
    result = compile_model(source, target)
    assert result.report.verification.status == "verified"
    assert pattern == "logarithm" or set(list_host_ops(result)) <= {"Cast"}
    sessions = Session(source.SerializeToString()), Session(serialize_model(result.model))
    for tokens in pad_right(9), pad_left(6), pad_right(0), np.arange(LENGTH) % 3, np.arange(LENGTH) % 3 - 1:
        for magnitude in 1, 1.001, 64, 2**14:
            expected, actual = (one.run(generate_feeds(pattern, fill, tokens, magnitude))["y"] for one in sessions)
            is_finite = np.isfinite(expected)
            np.testing.assert_allclose(actual[is_finite], expected[is_finite], atol=3e-5)


@pytest.mark.parametrize(
    ("pattern", "fill", "target"), distribute_targets(case for case in CASES if case not in UNCALIBRATABLE)
)
def test_masked_attention_is_accurate_in_int8(pattern, fill, target):
    source = build_model(pattern, fill)
    paddings = [pad_right(LENGTH), pad_right(5), pad_right(11)]
    if fill != "minus_infinity" and (pattern, fill) != ("operator_additive", "lowest"):
        paddings.append(pad_left(12))  # with a causal mask, the first rows have every key masked
    samples = [generate_feeds(pattern, fill, tokens, seed=seed) for seed, tokens in enumerate(paddings)]
    result = compile_model(source, target, calibrate=samples, accuracy=0.01, verify=False)
    sessions = Session(source.SerializeToString()), Session(serialize_model(simulate(result)))
    for feeds in samples:
        assert compute_cosine(*(session.run(feeds)["y"] for session in sessions)) > 0.99


def test_int8_accuracy_is_lost_without_the_pass():
    samples = [generate_feeds("additive", "lowest", pad_right(count)) for count in (5, 11)]
    result = compile_model(build_model("additive", "lowest"), "tidl", calibrate=samples, skip=["shrink-masks"])
    assert result.precision.accuracy.cosine < 0.8


@pytest.mark.skipif(not EMPTY_ROWS.parent.exists(), reason="needs ../shared/hard-inputs")
@pytest.mark.parametrize("target", ["onnx", "synet", "bernoulli2", "ax620", *TARGETS])
def test_empty_rows_of_an_additive_mask_input_are_zero(target):
    path, feeds = EMPTY_ROWS.with_suffix(".onnx"), dict(np.load(EMPTY_ROWS.with_suffix(".npz")))
    result = compile_model(path, target)
    actual = Session(serialize_model(result.model)).run(feeds)["y"]
    np.testing.assert_allclose(actual, Session(str(path)).run(feeds)["y"], atol=1e-5, equal_nan=False)
    assert target not in TARGETS or not list_host_ops(result)


@pytest.mark.parametrize("fill", ["minus_infinity", "lowest", "billion"])
def test_attention_operator_keeps_its_empty_rows_at_an_older_opset(fill):
    source, feeds = build_model("operator_additive", fill), generate_feeds("operator_additive", fill, pad_left(6))
    actual = Session(serialize_model(compile_model(source, "onnx", opset=17).model)).run(feeds)["y"]
    np.testing.assert_allclose(actual, Session(source.SerializeToString()).run(feeds)["y"], atol=1e-5, equal_nan=False)


def build_softmax(body, fill="-inf"):
    return f"""g (float[2, 4, 4] x, int64[1, 4] tokens) => (float[2, 4, 4] y)
    <float fill = {{{fill}}}, float zero = {{0}}, int64 pad = {{0}}, float[4] mask = {{0, 0, 0, {fill}}}>
    {{ visible = Greater(tokens, pad) {body} }}"""


SELECTED = "m = Where(visible, x, fill) y = Softmax(m)"
GUARDED = "t = Where(visible, zero, fill) m = Add(x, t) p = Softmax(m) bad = IsNaN(p) y = Where(bad, zero, p)"
CONSTANT = "m = Add(x, mask) y = Softmax(m)"
BOUNDED = "s = Tanh(x) m = Add(s, mask) y = Softmax(m)"


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("moderate_mask", build_softmax(CONSTANT)),
        ("moderate_constant_mask", build_softmax(BOUNDED)),
        ("fill_just_below_scores", build_softmax(CONSTANT, "-3.4e38")),
        ("fill_just_below_scores", build_softmax(SELECTED, "-10000")),
        ("mask_by_spread_of_scores", build_softmax(CONSTANT, "-10000")),
        ("zero_hidden_weights", build_softmax(GUARDED)),
        ("attend_with_indicator", build_model("operator_boolean", "minus_infinity")),
    ],
)
def test_rule_fires_and_keeps_the_values(name, model):
    assert rewrite(model, getattr(passes, name)).fired == [name]


@pytest.mark.parametrize("body", [SELECTED, GUARDED])
def test_infinite_scores_keep_their_result(body):
    source = parse(build_softmax(body))
    x = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)
    x[0, 0, 0] = x[0, 1] = x[0, 2, 3] = -np.inf
    feeds = {"x": x, "tokens": np.array([[1, 1, 1, 0]])}
    expected = Session(source.SerializeToString()).run(feeds)["y"]
    actual = Session(serialize_model(compile_model(source, "tidl").model)).run(feeds)["y"]
    np.testing.assert_allclose(actual[np.isfinite(expected)], expected[np.isfinite(expected)], atol=1e-6)


@parametrize_near_misses(
    [
        ("moderate_mask", build_softmax(CONSTANT, "-100"), "large negative value"),
        ("moderate_mask", build_softmax("m = Add(x, fill) y = Softmax(m)", "-10000"), "whole row"),
        ("moderate_constant_mask", build_softmax(CONSTANT), "too wide"),
        ("fill_just_below_scores", build_softmax(SELECTED, "-2"), "large negative value"),
        ("fill_just_below_scores", build_softmax(CONSTANT, "-10000"), "may survive"),
        ("fill_just_below_scores", build_softmax(GUARDED), "tests for empty rows"),
        ("fill_just_below_scores", build_softmax("s = Sqrt(x) m = Where(visible, s, fill) y = Softmax(m)"), "NaN"),
        ("mask_by_spread_of_scores", build_softmax(CONSTANT), "absorbs"),
        (
            "mask_by_spread_of_scores",
            build_softmax("s = MatMul(x, x) t = Relu(x) m = Add(s, t) y = Softmax(m)"),
            "no mask",
        ),
        ("zero_hidden_weights", build_softmax(GUARDED, "-2"), "large negative value"),
        (
            "attend_with_indicator",
            "g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { y = Attention(x, x, x) }",
            "no mask",
        ),
    ]
)
def test_near_miss_does_not_match(name, model, reason):
    assert reason in get_match_failure(name, model, opset=23)
