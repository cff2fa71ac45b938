"""Compares the reference kernel and the simulator with recorded outputs of the real Simd kernel."""

import numpy as np
import pytest

from compiler import compile_model
from compiler.quantization.simulation import simulate
from compiler.verification.sessions import create_session
from targets.synet import Activation, Convolution, Quantizer, merged_convolution

MODES = {8: "narrowed", 0: "precise", 4: "overflow"}


def load_golden_case(shared, number):
    (path,) = (shared / "golden" / "synet").glob(f"{number:02}_*.npz")
    with np.load(path) as stored:
        case = dict(stored)
    convolutions = [
        Convolution(
            weight=case[f"weight{i}"],
            bias=case[f"bias{i}"] if case[f"bias{i}"].size else None,
            stride=fields[14],
            pads=tuple(fields[16:20]),
            depthwise=fields[20] > 1,
            activation=Activation(fields[21]),
            params=case[f"params{i}"],
        )
        for i, fields in enumerate(case["convs"].tolist())
    ]
    return case, convolutions, [case[f"stats{i}"] for i in range(6)]


@pytest.mark.parametrize("number", range(18))
def test_reference_reproduces_the_kernel(shared, number):
    case, convolutions, statistics = load_golden_case(shared, number)
    expected, mode = case["dst"], MODES[int(case["compatibility"])]
    actual = merged_convolution(
        case["src"], convolutions, statistics, uint8_output=expected.dtype == np.uint8, mode=mode
    )
    ends_in_exp = convolutions[-1].activation in (Activation.ELU, Activation.MISH, Activation.SWISH)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2.4e-7 * ends_in_exp, strict=True)


@pytest.mark.parametrize("number", range(14))
def test_simulated_model_reproduces_the_narrowed_kernel(shared, build_chain_model, tmp_path, number):
    case, convolutions, statistics = load_golden_case(shared, number)
    count, src, expected = len(convolutions), case["src"], case["dst"]
    keys = [f"t{tensor}:{end}" for tensor in (0, count - 1, count) for end in ("min", "max")]
    np.savez(tmp_path / "ranges.npz", **dict(zip(keys, statistics)))
    x = (Quantizer(statistics[:2]).dequantize(src) if src.dtype == np.uint8 else src).transpose(0, 3, 1, 2)

    result = compile_model(build_chain_model(convolutions, x.shape), "synet", ranges=tmp_path / "ranges.npz")
    actual = create_session(simulate(result)).run({"t0": x.copy()})[f"t{count}"].transpose(0, 2, 3, 1)

    assert [len(chain.convolutions) for chain in result.precision.merging.chains] == [count]
    if expected.dtype == np.uint8:
        actual = Quantizer(statistics[4:]).quantize(actual)
    error = np.abs(actual.astype(np.float32) - expected)
    # ONNX Runtime sums a depthwise window in another order, so rounding can differ.
    assert np.mean(error > 4e-6) <= 0.002
    assert error.max() <= (1 if expected.dtype == np.uint8 else 0.01)
