import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from compiler.testing import parse

PREPROCESSING = "--input-format uint8:nhwc:bgr --mean 1,2,3 --std 50"
SHAPE = "--input-shape 1x3x256x256"
SPLIT = f"compile model.onnx -t custom.toml -o out.onnx {SHAPE} --keep-on-host odd --split parts"


def save_model(name, body):
    onnx.save(parse(f"g (float[1, 4] x) => (float[1, 4] y) {{ {body} }}"), f"{name}.onnx")


def test_tolerance_bounds_the_output_error(npufit):
    save_model("a", "y = Relu(x)")
    save_model("b", "k = Constant<value_float = 1.01>() r = Relu(x) y = Mul(r, k)")
    statuses = [
        npufit(f"verify a.onnx b.onnx {option}").status for option in ("", "--tolerance .02", "--tolerance .005")
    ]
    assert statuses == [1, 0, 1]
    result = json.loads(npufit("verify a.onnx b.onnx --tolerance .02 --json").out)
    assert result["output_error"] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("option", ["", "--tolerance 0"])
def test_every_sample_of_the_data_is_compared(npufit, option):
    save_model("a", "y = Identity(x)")
    save_model("b", "k = Constant<value_float = 123.5>() e = Equal(x, k) n = Neg(x) y = Where(e, n, x)")
    samples = np.ones((9, 4), np.float32)
    np.save("samples.npy", samples)
    assert npufit(f"verify a.onnx b.onnx --data samples.npy {option}").status == 0
    samples[7, 0] = 123.5
    np.save("samples.npy", samples)
    status, _, err = npufit(f"verify a.onnx b.onnx --data samples.npy --quiet {option}")
    assert (status, "y differs by 2" in err) == (1, True)


def test_preprocessed_model_is_verified_with_its_options(npufit):
    npufit(f"compile model.onnx -t tidl -o out.onnx {PREPROCESSING}")
    assert npufit(f"verify model.onnx out.onnx {PREPROCESSING}").status == 0
    assert "Mismatch" in npufit(f"verify model.onnx out.onnx {PREPROCESSING} --std 51").out
    assert "preprocessing options" in npufit("verify model.onnx out.onnx").err


def test_config_of_the_compilation_is_accepted(npufit):
    Path("ci.toml").write_text('target = "tidl"\ninput-format = "uint8:nhwc"\nstd = 255\noutputs = "wave"')
    npufit("compile model.onnx -o out.onnx --config ci.toml")
    assert npufit("verify model.onnx out.onnx --config ci.toml").status == 0


def test_split_directory_is_verified(npufit):
    npufit(f"{SPLIT} {PREPROCESSING}")
    assert len(list(Path("parts").glob("*.onnx"))) > 1
    for result in ("parts", "parts/manifest.json"):
        assert npufit(f"verify model.onnx {result} {PREPROCESSING} {SHAPE}").status == 0
    assert "Mismatch" in npufit(f"verify model.onnx parts {PREPROCESSING} {SHAPE} --mean 9").out


def test_parts_with_different_opsets_and_a_shared_constant_are_verified(npufit):
    text = """g (float[1, 3, 256, 256] x) => (float[1, 3, 256, 256] y) <float[3, 1, 1, 1] w = {1, 2, 3}> {
        a = Conv<group = 3>(x, w) [odd] b = Mish(a) y = Conv<group = 3>(b, w) }"""
    onnx.save(parse(text, 18), "model.onnx")
    npufit(SPLIT)
    manifest = json.loads(Path("parts/manifest.json").read_text())
    host_part = next(part for part in manifest["parts"] if part["device"] == "host")
    npufit(f"compile parts/{host_part['file']} -t onnx --opset 20 -o parts/{host_part['file']}")
    assert "does not match its SHA-256" in npufit("verify model.onnx parts").err
    host_part["sha256"] = {}
    Path("parts/manifest.json").write_text(json.dumps(manifest))
    assert (len(manifest["parts"]), npufit("verify model.onnx parts").status) == (3, 0)


@pytest.mark.parametrize(
    ("option", "cause"), [("--tolerance -1", "at least 0"), ("--tolerance nan", "finite"), ("--data a.npy", "a.npy")]
)
def test_invalid_option_is_rejected(assert_rejected, option, cause):
    assert_rejected(f"verify model.onnx model.onnx {option}", cause)
