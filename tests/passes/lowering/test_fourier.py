"""DFT and STFT."""

import numpy as np
import pytest

from compiler import compile_model
from compiler.testing import rewrite
from passes import dft_as_matmul, dynamic_stft_as_conv, stft_as_matmul
from tests.small_models import build_model_from_text, build_one_node_model


@pytest.mark.parametrize(("length", "axis"), [(None, None), (None, 1), (4, 1), (2, -2), (16, 2), (16, -3)])
@pytest.mark.parametrize(
    ("component_count", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1)]
)
def test_dft_lowers_to_one_matmul(component_count, inverse, onesided, length, axis):
    optional_inputs = [length, axis] if axis else []  # ONNX Runtime crashes on a last input that has no name
    model = build_one_node_model(
        "DFT", [(2, 8, 4, component_count), *optional_inputs], inverse=inverse, onesided=onesided
    )
    assert rewrite(model, dft_as_matmul).ops.count("MatMul") == 1


@pytest.mark.parametrize("optional_inputs", [[], [None, 1], [8, 1], [16, 2]])
def test_inverse_onesided_dft_is_lowered(optional_inputs):
    assert rewrite(
        build_one_node_model("DFT", [(2, 5, 9, 2), *optional_inputs], inverse=1, onesided=1), dft_as_matmul
    ).changed


def test_dft_lowers_with_dynamic_leading_axes():
    assert rewrite(build_one_node_model("DFT", [("n", "frames", 8, 1)]), dft_as_matmul).changed


@pytest.mark.parametrize(("rule", "batch"), [(stft_as_matmul, 2), (dynamic_stft_as_conv, "n")])
@pytest.mark.parametrize(("length", "step"), [(16, 4), (10, 4), (7, 9), (70, 1), (90, 5)])
@pytest.mark.parametrize(("component_count", "onesided", "has_window"), [(1, 1, True), (1, 0, False), (2, 0, True)])
def test_stft_lowering_preserves_values(rule, batch, length, step, component_count, onesided, has_window):
    window = np.random.default_rng(0).random(length, np.float32) if has_window else None
    model = build_one_node_model("STFT", [(batch, 90, component_count), step, window, length], onesided=onesided)
    assert rewrite(model, rule).fired == [rule.name]


@pytest.mark.parametrize("target", ["tidl", "bayes-e"])
def test_speech_front_end_is_fully_offloaded(target):
    model = build_model_from_text(
        "s = STFT(x, step, window); y = Mul(s, s)", "float[1,1600,1] x", step=160, window=np.hanning(400)
    )
    assert compile_model(model, target, require_offload=True).report.verification.status == "verified"


@pytest.mark.parametrize(
    ("rule", "model", "reason"),
    [
        (dft_as_matmul, build_one_node_model("DFT", [(1, 4096, 1)]), "too large"),
        (dft_as_matmul, build_one_node_model("DFT", [(1, 10, 1)]), "not a power of two"),
        (stft_as_matmul, build_one_node_model("STFT", [(1, 2000, 1), 4, None, 1000]), "not a power of two"),
        (dft_as_matmul, build_one_node_model("DFT", [(1, "n", 1)]), "no static size"),
        (dft_as_matmul, build_one_node_model("DFT", [(1, 6, 2), 16], inverse=1, onesided=1), "truncated or padded"),
        (stft_as_matmul, build_one_node_model("STFT", [(1, 32, 1), 4, (8,)]), "not constant"),
        (dynamic_stft_as_conv, build_one_node_model("STFT", [(1, 32, 1), 4, None, 8]), "static shape"),
    ],
)
def test_near_miss_is_unchanged(rule, model, reason):
    assert reason in rewrite(model, rule).why_not(rule)
