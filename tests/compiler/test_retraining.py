import pytest

from compiler import compile_model
from targets import find_target
from tests.image_graphs import build_image_model, format_window


def compile_report(body, target="ax620", channels=32):
    return compile_model(build_image_model((1, channels, 32, 32), body), target, verify=False).report


DENSE = f"a = Conv{format_window(3)}(x, W(32,32,3,3));"
EXCITATION = "p = GlobalAveragePool(a); q = Conv(p, W(32,32,1,1)); g = Sigmoid(q); y = Mul(a, g)"


@pytest.mark.parametrize(
    ("topic", "channels", "body"),
    [
        ("squeeze-and-excitation", 32, DENSE + EXCITATION),
        ("PReLU", 32, DENSE + "y = PRelu(a, W(32,1,1))"),
        ("smooth activations", 32, "a = Conv(x, W(32,32,1,1)); g = Sigmoid(a); y = Mul(a, g)"),
        ("large kernels", 32, f"y = Conv{format_window(5)}(x, W(32,32,5,5))"),
        ("dilation", 32, f"y = Conv{format_window(3, 1, 2, dilations=[2, 2])}(x, W(32,32,3,3))"),
        (
            "channel counts",
            32,
            f"a = Conv{format_window(3)}(x, W(18,32,3,3)); r = Relu(a); y = Conv{format_window(3)}(r, W(32,18,3,3))",
        ),
        (
            "depthwise",
            16,
            f"a = Conv(x, W(96,16,1,1)); r = Relu(a); y = Conv{format_window(3, 2, group=96)}(r, W(96,1,3,3))",
        ),
    ],
)
def test_each_architecture_change_is_suggested(topic, channels, body):
    report = compile_report(body, channels=channels)
    (suggestion,) = report.advice
    assert suggestion.topic == topic
    assert 0 < suggestion.microseconds_saved < report.after.estimate.microseconds
    assert set(suggestion.nodes) <= {layer.name for layer in report.after.estimate.layers}


def test_efficient_model_gets_no_suggestion():
    assert compile_report(DENSE + "y = Relu(a)").advice == []


@pytest.mark.parametrize("target", ["ax620", "ax650", "tidl"])
def test_suggestions_are_sorted_by_saving(target):
    suggestions = compile_report(f"a = Conv{format_window(5)}(x, W(32,32,5,5));" + EXCITATION, target).advice
    assert {entry.topic for entry in suggestions} == {"large kernels", "squeeze-and-excitation"}
    assert suggestions[0].microseconds_saved >= suggestions[1].microseconds_saved


def test_estimate_sums_layers_and_transfers():
    estimate = compile_report(DENSE + "y = Erf(a)").after.estimate
    conv, erf = estimate.layers
    assert (conv.on_accelerator, erf.on_accelerator) == (True, False)
    assert conv.multiply_adds == estimate.multiply_adds == 32**4 * 9
    assert 0 < estimate.efficiency < conv.efficiency < 1
    assert estimate.microseconds == pytest.approx(conv.microseconds + erf.microseconds + estimate.crossing_microseconds)
    assert estimate.crossing_microseconds > 0


def test_transfer_overhead_is_counted_once_per_partition():
    one_tensor_us = compile_report(DENSE + "y = Erf(a)").after.estimate.crossing_microseconds
    two_tensors_us = compile_report(
        DENSE + "b = Sigmoid(a); e = Erf(a); f = Erf(b); y = Mul(e, f)"
    ).after.estimate.crossing_microseconds
    assert two_tensors_us == pytest.approx(2 * one_tensor_us - find_target("ax620").cost.crossing_us)


def test_output_reshape_has_no_transfer_cost():
    report = compile_report(DENSE + "y = Reshape(a, I(1,32,16,64))", "bayes-e").after
    assert report.host_nodes
    assert report.estimate.crossing_microseconds == 0


def test_vendor_folded_batch_norm_saves_no_latency():
    report = compile_report(DENSE + "y = BatchNormalization(a, P(32), W(32), W(32), P(32))")
    assert report.before.estimate.microseconds == report.after.estimate.microseconds
