import json

import numpy as np
import onnx
import pytest

from compiler import InputError, compile_model, run_model
from compiler.cli import main
from compiler.testing import parse
from tests.small_models import build_model_from_text

CONV_SIGN_CONV = build_model_from_text("a = Conv(x, w); h = Sign(a); y = Conv(h, w)", w=(4, 4, 3, 3))
SINGLE_CONV = build_model_from_text("y = Conv(x, w)", w=(4, 4, 3, 3))
IMAGE = np.random.default_rng(0).standard_normal((1, 4, 12, 12), np.float32)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_versions(directory):
    """Return the opset and IR version of each part."""
    return [
        (part.opset_import[0].version, part.ir_version) for part in map(onnx.load, sorted(directory.glob("*.onnx")))
    ]


def downgrade_manifest(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    for part in manifest["parts"]:
        del part["sha256"]
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def directory(tmp_path):
    compile_model(CONV_SIGN_CONV, "tidl", keep_on_host=["h"]).split(tmp_path / "parts")
    return tmp_path / "parts"


def test_split_and_run_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(CONV_SIGN_CONV, "m.onnx")
    np.save("x.npy", IMAGE.astype(np.float64))
    assert main(["compile", "m.onnx", "-t", "tidl", "-o", "o.onnx", "--keep-on-host", "h", "--split", "parts"]) == 0
    assert main(["run", "parts", "--input", "x.npy", "-o", "y.npz"]) == 0
    assert "1_host.onnx" in capsys.readouterr().out
    with np.load("y.npz") as saved:
        np.testing.assert_allclose(saved["y"], run_model(CONV_SIGN_CONV, {"x": IMAGE}).outputs["y"], atol=1e-5)


def test_manifest_lists_the_parts_in_execution_order(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    assert [(part["file"], part["device"]) for part in manifest["parts"]] == [
        ("0_npu.onnx", "accelerator"),
        ("1_host.onnx", "host"),
        ("2_npu.onnx", "accelerator"),
    ]
    (port,) = manifest["parts"][1]["inputs"]
    assert (port["name"], port["dtype"], port["shape"], port["role"]) == ("a", "float", [1, 4, 10, 10], None)
    assert [part.name for part in run_model(directory).times] == ["0_npu.onnx", "1_host.onnx", "2_npu.onnx"]


def test_accelerator_parts_keep_the_targets_opset(tmp_path):
    body = "a = Conv(x, w); m = ReduceMean(a, axes); i = Cast<to=6>(m); y = BitwiseNot(i)"
    result = compile_model(build_model_from_text(body, opset=18, w=(4, 4, 3, 3), axes=[3]), "tidl")
    result.split(tmp_path)
    accelerator, host = (onnx.load(tmp_path / name) for name in ("0_npu.onnx", "1_host.onnx"))
    assert [(part.opset_import[0].version, part.ir_version) for part in (accelerator, host)] == [(17, 8), (18, 8)]
    onnx.checker.check_model(accelerator, full_check=True)
    np.testing.assert_equal(run_model(tmp_path).outputs, run_model(result.model).outputs)


def test_each_host_part_gets_its_own_lowest_opset(tmp_path):
    body = "s = Sign(x); a = Conv(s, w); i = Cast<to=6>(a); y = BitwiseNot(i)"
    result = compile_model(build_model_from_text(body, opset=18, w=(4, 4, 3, 3)), "bayes-e", keep_on_host=["s"])
    result.split(tmp_path)
    assert read_versions(tmp_path) == [(11, 6), (11, 6), (18, 8)]
    np.testing.assert_equal(run_model(tmp_path).outputs, run_model(result.model).outputs)


@pytest.mark.parametrize(("target", "expected"), [("tidl", (17, 8)), ("bayes-e", (11, 6))])
def test_detection_head_is_written_at_the_targets_opset(tmp_path, target, expected):
    body = """a = Conv(x, w); p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x); b = Conv(p, v);
        c = Reshape(a, rows); d = Reshape(b, rows); j = Concat<axis=2>(c, d); s = Sigmoid(j); y = Gelu(s)"""
    source = build_model_from_text(body, opset=20, w=(6, 4, 1, 1), v=(6, 4, 1, 1), rows=[1, 6, -1])
    compile_model(source, target, cut_head=True).split(tmp_path)
    assert read_versions(tmp_path) == [expected] * 2
    np.testing.assert_allclose(
        run_model(tmp_path, IMAGE).outputs["y"], run_model(source, IMAGE).outputs["y"], atol=1e-5
    )


@pytest.mark.parametrize("case", ["if-captures-outer-values", "passthrough-and-twin-outputs", "constant-folding-bloat"])
@pytest.mark.parametrize("target", ["tidl", "bayes-e", "onnx"])
def test_unusual_interfaces_are_preserved(shared, tmp_path, case, target):
    result = compile_model(shared / "cases" / f"trap-{case}.onnx", target, verify=False)
    result.split(tmp_path)
    np.testing.assert_equal(run_model(tmp_path).outputs, run_model(result.model).outputs)


def test_rewriting_removes_only_its_own_stale_parts(directory):
    (directory / "mine.onnx").write_text("kept")
    compile_model(SINGLE_CONV, "tidl").split(directory)
    assert sorted(read_files(directory)) == ["0_npu.onnx", "manifest.json", "mine.onnx"]


def test_write_failure_keeps_the_directory(directory):
    (directory / "1_host.onnx").unlink()
    expected = read_files(directory)
    (directory / "1_host.onnx").mkdir()
    with pytest.raises(InputError, match=r"1_host\.onnx: it is a directory"):
        compile_model(CONV_SIGN_CONV, "tidl", keep_on_host=["y"]).split(directory)
    (directory / "1_host.onnx").rmdir()
    assert read_files(directory) == expected


def test_part_of_another_compilation_is_rejected(directory):
    model = onnx.load(directory / "2_npu.onnx")
    (weights,) = model.graph.initializer
    weights.raw_data = bytes(len(weights.raw_data))
    onnx.save(model, directory / "2_npu.onnx")
    with pytest.raises(InputError, match=r"2_npu\.onnx does not match its SHA-256"):
        run_model(directory)


def test_manifest_without_digests_runs_and_is_replaced(directory):
    expected = run_model(directory).outputs
    downgrade_manifest(directory)
    np.testing.assert_equal(run_model(directory).outputs, expected)
    compile_model(SINGLE_CONV, "tidl").split(directory)
    assert sorted(read_files(directory)) == ["0_npu.onnx", "manifest.json"]


def test_released_split_directory_runs(shared):
    released = shared / "released" / "b5f7c63"
    actual, expected = (run_model(released / name).outputs["logits"] for name in ("parts", "model.onnx"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_parts_out_of_order_are_rejected(directory):
    downgrade_manifest(directory)
    path = directory / "manifest.json"
    path.write_text(path.read_text().replace("1_host.onnx", "0_npu.onnx"))
    with pytest.raises(InputError, match="produces h before its use"):
        run_model(directory)


def test_another_tools_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(InputError, match="not npufit's"):
        compile_model(SINGLE_CONV, "tidl").split(tmp_path)
    assert list(read_files(tmp_path)) == ["manifest.json"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade"),
        ("1_host.onnx", "../1_host.onnx", "same directory"),
        ("1_host.onnx", "gone.onnx", "cannot read"),
        ('"float"', '"real"', "damaged"),
        ("}", "", "damaged"),
    ],
)
def test_invalid_manifest_is_rejected(directory, old, new, message):
    path = directory / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        run_model(directory)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({}, "x is missing"), ({"z": IMAGE}, "input"), ({"x": IMAGE[0]}, "must be"), ({"x": IMAGE * 1j}, "complex")],
)
def test_invalid_inputs_are_rejected(inputs, message):
    with pytest.raises(InputError, match=message):
        run_model(SINGLE_CONV, inputs)


def test_tensor_of_unknown_type_between_parts_is_rejected(tmp_path):
    source = parse("""<ir_version: 8, opset_import: ["" : 17, "my" : 1]>
    g (float[1, 8, 256, 256] x) => (float[1, 8, 256, 256] y) <float[1, 8, 256, 256] known> {
        known, unknown = my.Pair(x)  product = MatMul(known, known)  y = my.Join(product, unknown)
    }""")
    with pytest.raises(InputError, match="cannot split the model at unknown"):
        compile_model(source, "tidl", verify=False).split(tmp_path / "parts")
    assert not (tmp_path / "parts").exists()
