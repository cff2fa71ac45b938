import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from compiler import InputError, compile_model
from compiler.quantization.metrics import FloatReference, Measurement
from compiler.quantization.search.tradeoff import Goal
from compiler.quantization.search.tuner import select_prefix
from compiler.quantization.simulation import simulate
from compiler.task_metrics import compute_detection_f1, compute_top1_agreement
from compiler.verification.sessions import create_session
from passes import EqualizeChannels, SplitGates, normalise
from passes.quantization.channel_scales import find_scale_regions
from targets import find_target
from tests.compiler.quantization.models import build_model

RANDOM = np.random.default_rng(0)
SAMPLES, UNSEEN = RANDOM.standard_normal((2, 20, 8, 6, 6), np.float32)
CHANNEL_SCALES = np.float32([100, 1, 30, 1, 1, 2, 1, 1])
W = {f"w{index}": RANDOM.standard_normal((8, 8, 1, 1)) / 3 for index in range(4)}
W |= {"bias": RANDOM.standard_normal(8), "offset": RANDOM.standard_normal((8, 1, 1)), "six": 6, "zero": 0}
W |= {"depthwise": RANDOM.standard_normal((8, 1, 3, 3)), "joined": RANDOM.standard_normal((8, 16, 1, 1))}
W |= {"grouped": RANDOM.standard_normal((8, 4, 1, 1)), "matrix": RANDOM.standard_normal((8, 5))}
UNEVEN = {"up": W["w0"] * CHANNEL_SCALES.reshape(8, 1, 1, 1), "down": W["w1"] / CHANNEL_SCALES.reshape(8, 1, 1)}
ACTIVATIONS = ["b = Relu(a)", "b = HardSwish(a)", "s = Sigmoid(a) b = Mul(a, s)"]
OUTLIER_CHANNEL = Path(__file__).parents[4] / "shared/field/outlier-channel.onnx"


def build_uneven_model(activation=ACTIVATIONS[0]):
    return build_model(f"a = Conv(x, up) {activation} y = Conv(b, down)", **UNEVEN)


def measure_on_unseen(source, model):
    reference = FloatReference(ir.from_proto(source), [{"x": sample[None]} for sample in UNSEEN])
    return reference.measure_accuracy(create_session(model))


def get_accepted_passes(result):
    return [step.name for step in result.precision.accuracy.steps if step.accepted and step.is_pass]


def find_regions(model):
    return find_scale_regions(model.graph, {node.name for node in model.graph})


@pytest.mark.parametrize(
    "middle",
    [
        *ACTIVATIONS,
        "s = HardSigmoid<alpha=0.3, beta=0.4>(a) b = Mul(s, a)",
        "d = Conv<group=8>(a, depthwise, bias) s = Sigmoid(d) b = Mul(d, s)",
        "c = Conv(x, w2) d = Add(a, c) e = Sub(offset, d) b = HardSwish(e)",
        "m = GlobalAveragePool(a) c = Conv(m, w2) s = Sigmoid(c) b = Mul(s, a)",
        "c = Conv<group=2>(a, grouped) d = Concat<axis=1>(a, c) b = Conv(d, joined)",
        "c, d = Split<axis=1, num_outputs=2>(a) e = Add(c, d) b = Concat<axis=1>(e, c)",
        "c = LeakyRelu(a) b = MaxPool<kernel_shape=[2, 2]>(c)",
        "m = GlobalMaxPool(a) f = Flatten(m) g = Gemm(f, matrix) r = Relu(g) h = Gemm<transB=1>(r, matrix, bias)"
        " i = Constant<value_ints=[2, 3]>() b = Unsqueeze(h, i)",
    ],
)
def test_random_channel_scales_preserve_the_function(middle):
    source = build_model(f"a = Conv(x, w0, bias) {middle} y = Conv(b, w1)", **W)
    model = normalise(source).model
    scales, gates = {}, []
    for region in find_regions(model):
        factors = RANDOM.uniform(0.1, 10, region.scale_count)
        scales |= {tensor.name: factors[indices] for tensor, indices in region.channels.items()}
        gates += [op.name for op in region.gated_activations]
    assert {"a", "b"} <= scales.keys()
    equalized = EqualizeChannels(scales)(SplitGates(gates)(model))
    assert equalized.modified
    assert measure_on_unseen(source, equalized.model).error < 1e-9


@pytest.mark.parametrize(
    "middle",
    [
        "b = Tanh(a)",
        "b = Clip(a, zero, six)",
        "b = Mul(a, a)",
        "b = Add(a, x)",
        "s = Sigmoid(a) m = Mul(a, s) b = Add(m, s)",
        "i = Constant<value_ints=[0, 0, 1, 1, 0, 0, 1, 1]>() b = Pad(a, i, six)",
    ],
)
def test_scales_do_not_pass_other_operators(middle):
    model = normalise(build_model(f"a = Conv(x, w0) {middle} y = Conv(b, w1)", **W)).model
    assert find_regions(model) == []


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2", "tidl", "ax650"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_equalization_makes_uneven_channels_accurate_in_int8(target, activation):
    source = build_uneven_model(activation)
    result = compile_model(source, target, calibrate=SAMPLES)
    accuracy = result.precision.accuracy
    assert "equalize-channels" in get_accepted_passes(result)
    assert result.report.verification.status == "verified"
    assert not result.plan.host_fallbacks
    assert accuracy.held_out
    assert 1 - accuracy.cosine < min((1 - accuracy.cosine_at_8_bits) / 10, 0.02)
    assert measure_on_unseen(source, simulate(result)).cosine == pytest.approx(accuracy.cosine, abs=0.003)


def test_accurate_model_is_not_rewritten():
    result = compile_model(
        build_model("a = Conv(x, w0) b = Relu(a) y = Conv(b, w1)", **W), "bayes-e", calibrate=SAMPLES, accuracy=0.99
    )
    assert [step.name for step in result.precision.accuracy.steps] == ["int8"]


def test_skipped_passes_do_not_run():
    skip = ["equalize-channels", "clip-activations", "round-weights"]
    source = build_uneven_model()
    result = compile_model(source, "bayes-e", calibrate=SAMPLES, skip=skip)
    assert get_accepted_passes(result) == []
    assert measure_on_unseen(source, result.model).error < 1e-9


def test_saved_ranges_serve_a_compilation_without_samples(tmp_path):
    source = build_uneven_model()
    compile_model(source, "bayes-e", calibrate=SAMPLES).save_ranges(tmp_path / "ranges.npz")
    simulated = simulate(compile_model(source, "bayes-e", ranges=tmp_path / "ranges.npz"))
    assert 0.5 < measure_on_unseen(source, simulated).cosine < 0.99


def compile_in_int8(source, skip, samples=SAMPLES):
    target = find_target("bayes-e")
    target = replace(target, quantization=replace(target.quantization, supports_int16=False))
    return compile_model(source, target, calibrate=samples, accuracy=1, require_offload=True, skip=skip)


def test_values_that_the_activation_discards_are_clipped():
    bias = np.float32([-60, 0, 0, 0, 0, 0, 0, 0])
    source = build_model("a = Conv(x, w0, bias) b = HardSwish(a) y = Conv(b, w1)", **W | {"bias": bias})
    result = compile_in_int8(source, ["equalize-channels", "round-weights"])
    assert get_accepted_passes(result) == ["clip-activations"]
    before, after = (step.error for step in result.precision.accuracy.steps[:2])
    assert after < before / 5
    assert result.report.verification.status == "verified"
    assert any("changed for int8 by clip-activations" in note for note in result.report.notes)
    assert measure_on_unseen(source, result.precision.exact_model).error < 1e-9


def test_weight_rounding_survives_requantization_and_lowers_the_error():
    weight = RANDOM.standard_normal((8, 8, 3, 3))
    weight[:, 0, 0, 0] = 60
    samples = SAMPLES[:, :1, :1, :1] + 0.1 * SAMPLES + 1
    source = build_model("y = Conv<pads=[1, 1, 1, 1]>(x, weight)", weight=weight)
    result = compile_in_int8(source, [], samples)
    assert get_accepted_passes(result) == ["round-weights"]
    before, after = (step.error for step in result.precision.accuracy.steps[:2])
    assert after < before / 2
    rounded = result.model.graph[0].inputs[1].const_value.numpy()
    np.testing.assert_allclose(rounded * 127 / 60, np.rint(rounded * 127 / 60), atol=1e-4)


def test_int16_conv_that_would_widen_its_output_range_is_not_promoted():
    up, down = W["w0"].copy(), W["w1"].copy()
    up[0], down[:, 0] = 0, 1e5
    source = build_model(
        "a = Conv(x, up) b = Tanh(a) [wide] c = Conv(b, down) d = Tanh(c) y = Conv(d, w2)", **W, up=up, down=down
    )
    result = compile_model(source, "bayes-e", calibrate=SAMPLES, accuracy=1, skip=["round-weights"])
    assert "wide" not in result.precision.wide_nodes


def test_max_latency_bounds_the_estimate():
    source = build_model("a = Conv(x, up) b = Gelu(a) y = Conv(b, down)", **UNEVEN)
    free = compile_model(source, "bayes-e", calibrate=SAMPLES, accuracy=0.999)
    limit_us = free.precision.accuracy.steps[0].microseconds + 1e-4
    limited = compile_model(source, "bayes-e", calibrate=SAMPLES, accuracy=0.999, max_latency=limit_us)
    assert limited.report.after.estimate.microseconds <= limit_us < free.report.after.estimate.microseconds
    assert limited.precision.accuracy.cosine < free.precision.accuracy.cosine
    assert "Raise --max-latency" in limited.report.accuracy_failure


@pytest.mark.parametrize(
    ("errors", "expected"),
    [([0.5, 0.2, 0.05, 0.01, 0.01], 2), ([0.5, 0.6, 0.7, 0.8, 0.9], 0), ([0.5, 0.4, 0.3, 0.9, 0.9], 2), ([0.01], 0)],
)
def test_prefix_is_the_shortest_that_meets_the_goal_or_the_most_accurate(errors, expected):
    goal = Goal(min_score=0, max_error=0.1, int8_us=1, max_us=2, is_required=True)
    assert select_prefix(len(errors) - 1, lambda length: Measurement(1, errors[length], 1), float, goal) == expected


def test_metric_and_evaluation_samples_reach_the_reports(tmp_path):
    result = compile_model(build_uneven_model(), "bayes-e", calibrate=SAMPLES, evaluate=UNSEEN, metric="top1")
    result.save_report(tmp_path / "report.json")
    result.save_report(tmp_path / "report.html")
    accuracy = json.loads((tmp_path / "report.json").read_text())["precision"]["accuracy"]
    assert (accuracy["samples"], accuracy["metric"], accuracy["held_out"]) == (len(UNSEEN), "top1", True)
    assert accuracy["steps"][0]["score"] < 0.9 < accuracy["score"] < accuracy["cosine"]
    assert "top1 by estimated latency" in (tmp_path / "report.html").read_text()


def test_custom_metric_decides_when_the_search_stops():
    def accept_all(expected, actual):
        return float(expected["y"].shape == actual["y"].shape)

    result = compile_model(build_uneven_model(), "bayes-e", calibrate=SAMPLES, metric=accept_all, accuracy=1)
    assert len(result.precision.accuracy.steps) == 1
    assert result.report.to_dict()["precision"]["accuracy"]["metric"] == "accept_all"
    assert "0x" not in json.dumps(result.report.to_dict()["options"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "top5", "calibrate": SAMPLES}, "--metric must be one of"),
        ({"max_latency": -1, "calibrate": SAMPLES}, "--max-latency must be a positive"),
        ({"evaluate": UNSEEN}, "Add --calibrate"),
        ({"evaluate": UNSEEN[:, :3], "calibrate": SAMPLES}, "in --evaluate, the samples"),
        ({"metric": "detection", "calibrate": SAMPLES}, "--metric detection needs"),
    ],
)
def test_invalid_search_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        compile_model(build_uneven_model(), "bayes-e", **options)


def test_error_ignores_an_offset_that_all_samples_share():
    source = ir.from_proto(build_model("y = Add(x, six)", **W))
    reference = FloatReference(source, [{"x": sample[None]} for sample in SAMPLES])
    found = reference.compare_outputs({"y": 6 + sample[None] / 2} for sample in SAMPLES)
    assert found.cosine > 0.99
    assert found.error == pytest.approx(0.25, rel=0.05)


def test_top1_counts_equal_classes():
    assert compute_top1_agreement({"y": np.eye(4)}, {"y": np.eye(4)[[0, 1, 3, 2]]}) == 0.5


def test_detection_matches_boxes_by_class_and_overlap():
    expected = np.zeros((1, 6, 10))
    expected[0, :, :2] = np.transpose([[10, 10, 4, 4, 0.9, 0], [30, 30, 4, 4, 0, 0.8]])
    moved, relabeled = expected.copy(), expected[:, [0, 1, 2, 3, 5, 4]]
    moved[0, 0, :2] += 0.5, 3
    scores = [compute_detection_f1({"y": expected}, {"y": each}) for each in (expected[..., ::-1], moved, relabeled)]
    assert scores == [1, 0.5, 0]
    logits, boxes = np.float32([[[5, -5, -5], [-5, -5, 5], [-5, -5, 5]]]), np.ones((1, 3, 4))
    assert compute_detection_f1({"l": logits, "b": boxes}, {"l": logits[:, ::-1], "b": boxes}) == 1
    assert compute_detection_f1({"l": logits, "b": boxes}, {"l": logits[..., [1, 0, 2]], "b": boxes}) == 0


def test_target_file_sets_the_quantization_spec(tmp_path):
    (path := tmp_path / "chip.toml").write_text('base = "bayes-e"\n[quantization]\nsupports_int16 = false\n')
    assert find_target(path).quantization == replace(find_target("bayes-e").quantization, supports_int16=False)
    path.write_text('base = "bayes-e"\n[quantization]\nsymetric = false\n')
    with pytest.raises(InputError, match="symmetric"):
        find_target(path)


@pytest.mark.skipif(not OUTLIER_CHANNEL.exists(), reason="needs ../shared")
def test_outlier_channel_stays_in_int8_on_bernoulli2():
    shape = ir.load(OUTLIER_CHANNEL).graph.inputs[0].shape.numpy()
    samples = np.random.default_rng(0).standard_normal((16, *shape), np.float32)
    result = compile_model(OUTLIER_CHANNEL, "bernoulli2", calibrate=samples)
    assert not result.plan.host_fallbacks
    assert result.precision.accuracy.cosine >= 0.99


@pytest.mark.parametrize(("activation", "is_promoted"), [("Relu", False), ("Tanh", True)])
def test_residual_stream_with_a_fused_relu_stays_in_int8(activation, is_promoted):
    body = f"a = Conv(x, up) t = Tanh(a) b = Conv(t, w2) [sum] c = Add(b, a) d = {activation}(c) y = Conv(d, down)"
    skip = ["equalize-channels", "clip-activations", "round-weights"]
    result = compile_model(build_model(body, **W, **UNEVEN), "bayes-e", calibrate=SAMPLES, accuracy=1, skip=skip)
    assert ("sum" in result.precision.wide_nodes) == is_promoted


def test_consumer_of_a_fused_clip_is_not_promoted():
    source = build_model("a = Conv(x, up) b = Clip(a, zero, six) [last] y = Conv(b, w1)", **W, **UNEVEN)
    bayes = find_target("bayes-e")
    for is_allowed in False, True:
        target = replace(bayes, quantization=replace(bayes.quantization, int16_after_clip=is_allowed))
        result = compile_model(source, target, calibrate=SAMPLES, accuracy=1, skip=["round-weights"])
        assert ("last" in result.precision.wide_nodes) == is_allowed
