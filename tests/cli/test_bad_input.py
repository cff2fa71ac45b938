import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from compiler import compile_model
from compiler.cli.commands import compile as compile_command
from compiler.testing import parse

COMPILE = "compile model.onnx -t tidl -o out.onnx"


@pytest.fixture(autouse=True)
def previous_result(npufit):
    Path("out.onnx").write_bytes(b"an earlier result")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
        (pickle.dumps({"state_dict": {}}, protocol=2), "PyTorch checkpoint"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"hello, world\n", "not an ONNX model"),
    ],
)
@pytest.mark.parametrize("command", [COMPILE, "check model.onnx -t tidl", "verify model.onnx model.onnx"])
def test_non_model_file_is_rejected(assert_rejected, command, content, cause):
    Path("model.onnx").write_bytes(content)
    assert_rejected(command, cause)


@pytest.mark.parametrize("command", ["compile {} -t tidl -o out.onnx", "run {}", "verify model.onnx {}"])
def test_model_path_whose_stat_fails_is_rejected(assert_rejected, command):
    """An overlong name makes `stat` fail for every user. A directory without search permission does not for root."""
    assert_rejected(command.format("m" * 300), "cannot read")


def test_npy_with_an_unterminated_header_is_rejected(assert_rejected):
    np.save("x.npy", np.zeros((1, 3, 8, 8), np.float32))
    Path("x.npy").write_bytes(Path("x.npy").read_bytes().replace(b"}", b" "))
    assert_rejected(f"{COMPILE} --calibrate x.npy", "x.npy is damaged")


def test_input_shape_for_a_scalar_is_rejected(assert_rejected):
    onnx.save(parse("g (float[1, 3] x, float s) => (float[1, 3] y) { y = Mul(x, s) }"), "model.onnx")
    assert_rejected(f"{COMPILE} --input-shape s=4x3", "input s is a scalar")


def test_zipped_checkpoint_is_rejected(assert_rejected):
    with zipfile.ZipFile("model.onnx", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    assert_rejected(COMPILE, "PyTorch checkpoint")


def test_truncated_model_is_rejected(assert_rejected):
    complete = Path("model.onnx").read_bytes()
    for length in [*range(1, len(complete), 23), len(complete) - 1]:
        Path("model.onnx").write_bytes(complete[:length])
        assert_rejected(COMPILE, "truncated")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "has a cycle"),
        ("y = Add(x, ghost)", "ghost, which nothing produces"),
        ("a = Relu(x)", "y, which nothing produces"),
    ],
)
def test_invalid_graph_is_rejected(assert_rejected, body, cause):
    onnx.save(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"), "model.onnx")
    assert_rejected(COMPILE, cause)


def save_with_external_weights(path, location="weights.bin"):
    model = parse("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32)[::-1], "w"))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    Path(path).write_bytes(model.SerializeToString())


def test_missing_weights_are_rejected(assert_rejected):
    save_with_external_weights("model.onnx")
    Path("weights.bin").unlink()
    assert_rejected(COMPILE, "weights.bin, which is missing")


def test_truncated_weights_are_rejected(assert_rejected):
    save_with_external_weights("model.onnx")
    Path("weights.bin").write_bytes(b"\0" * 100)
    assert_rejected(COMPILE, "weights.bin is truncated")


def test_weights_outside_the_directory_are_rejected(assert_rejected):
    save_with_external_weights("model.onnx", "../weights.bin")
    Path("inner").mkdir()
    Path("model.onnx").rename("inner/model.onnx")
    assert_rejected("compile inner/model.onnx -t tidl -o out.onnx", "outside its own directory")


def test_the_output_may_be_an_input_with_external_weights(npufit):
    save_with_external_weights("model.onnx")
    Path("source.onnx").write_bytes(Path("model.onnx").read_bytes())
    assert npufit("compile model.onnx -t tidl -o model.onnx").status == 0
    assert onnx.load("model.onnx").producer_name == "npufit"
    assert npufit("verify source.onnx model.onnx").status == 0


def test_a_result_does_not_refer_to_the_weights_file_of_its_source():
    save_with_external_weights("model.onnx")
    (weights,) = ir.to_proto(compile_model("model.onnx", "onnx").model).graph.initializer
    assert (len(weights.raw_data), len(weights.external_data)) == (64 * 64 * 4, 0)


def test_a_dynamic_size_prints_the_option_to_add(assert_rejected):
    onnx.save(parse("g (float[1, 3, h, w] x) => (float[1, 3, h, w] y) { y = Relu(x) }"), "model.onnx")
    assert_rejected(COMPILE, "--input-shape x=1x3xHxW")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "choose a command"),
        ("compile nothing.onnx -t tidl -o out.onnx", "cannot read nothing.onnx"),
        ("compile . -t tidl -o out.onnx", "cannot read ."),
        ("compile model.onnx -o out.onnx", "-t/--target"),
        ("compile model.onnx -t tidll -o out.onnx", "Did you mean tidl?"),
        ("compile model.onnx -t absent.toml -o out.onnx", "cannot read absent.toml"),
        (f"{COMPILE} --reprot r.html", "did you mean --report?"),
        (f"{COMPILE} --opset 7", "--opset 7"),
        (f"{COMPILE} --skip fuse_geul", "Did you mean fuse_gelu"),
        (f"{COMPILE} --input-shape imag=1x3x8x8", "Did you mean image?"),
        (f"{COMPILE} --input-shape 1x3x8", "give 4 sizes"),
        (f"{COMPILE} --input-shape 1x3xHxW", "is not a shape"),
        (f"{COMPILE} --outputs frist", "Did you mean first"),
        (f"{COMPILE} --keep-on-host od", "Did you mean odd"),
        (f"{COMPILE} --mean 1,2", "has 2 numbers"),
        (f"{COMPILE} --mean red", "not a list of numbers"),
        (f"{COMPILE} --std 0", "not zero"),
        (f"{COMPILE} --input-format uint8:nwhc", "Did you mean nhwc"),
        (f"{COMPILE} --input-format rgb:bgr", "both rgb and bgr"),
        (f"{COMPILE} --resize-from 1080", "not a frame size"),
        (f"{COMPILE} --rules absent.py", "cannot read absent.py"),
        ("check model.onnx -t custom.toml --why ood", "Did you mean odd"),
        ("check model.onnx -t custom.toml --vendor", "Omit --vendor"),
    ],
)
def test_invalid_usage_is_rejected(assert_rejected, line, cause):
    assert_rejected(line, cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o .", "is a directory"),
        ("-o model.onnx/out.onnx", "is a file, not a directory"),
        ("--report report.pdf", ".json or .html"),
        ("--report out.onnx/report.html", "is a file, not a directory"),
        ("--split out.onnx", "is a file, not a directory"),
        ("--vendor-config model.onnx", "both the model and the vendor config"),
        ("--vendor-config ./out.onnx", "both the output and the vendor config"),
        ("-t onnx --vendor-config config.yaml", "no vendor tool"),
    ],
)
def test_destinations_are_checked_before_compiling(assert_rejected, monkeypatch, options, cause):
    monkeypatch.setattr(compile_command, "compile_model", lambda *_, **__: pytest.fail("compiling began"))
    assert_rejected(f"{COMPILE} {options}", cause)


def test_a_pipe_is_not_replaced(assert_rejected):
    os.mkfifo("pipe")
    assert_rejected(f"{COMPILE} -o pipe", "not a regular file")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile model.onnx -t custom.toml -o custom.toml", "both the target and the output"),
        (f"{COMPILE} -t rdk-x5 --input-format uint8 --vendor-config model", "model.onnx is both the model and"),
        (f"{COMPILE} -t rdk-x5 --input-format uint8 --vendor-config out", "out.onnx is both the output and"),
        (f"{COMPILE} --split parts -o parts/0_npu.onnx", "both the output and the split model"),
        (f"{COMPILE} --split parts --report parts/manifest.json", "both the report and the split model"),
        ("compile 03-fuse.onnx -t tidl -o out.onnx --dump-passes .", "both the model and the dump"),
        (f"{COMPILE} -o build/", "is a directory"),
        ("run model.onnx -o model.onnx", "both the model and the output"),
        ("run model.onnx -i image=in.npz -o in.npz", "both the input and the output"),
    ],
)
def test_conflicting_paths_are_rejected(assert_rejected, line, cause):
    assert_rejected(line, cause)


def test_external_weights_are_not_overwritten(assert_rejected):
    save_with_external_weights("model.onnx")
    (weights,) = {path.name for path in Path().iterdir()} - {"model.onnx", "custom.toml", "out.onnx"}
    assert_rejected(f"{COMPILE} --vendor-config {weights}", "both the model's weights and the vendor config")


def test_failed_output_keeps_the_source(assert_rejected):
    np.savez("few.npz", **{"image:min": -1, "image:max": 1})
    assert_rejected(
        "compile model.onnx -t tidl -o model.onnx --ranges few.npz --simulate int8.onnx", "no range for the tensor"
    )


@pytest.mark.parametrize(("typed", "sdk"), [("09_02_09_00", "9.2"), ("11.00.06", "11.0"), ("v10.1", "10.1")])
def test_sdk_accepts_tool_version_notation(npufit, typed, sdk):
    assert f"SDK {sdk})" in npufit(f"{COMPILE} --sdk {typed}").out


def test_a_fixed_size_may_change_only_if_the_model_still_runs(npufit, assert_rejected):
    assert_rejected(
        f"{COMPILE} --no-verify --input-shape 1x4x8x8", "image was exported as Nx3x8x8, and fails at another size"
    )
    assert "image was exported as Nx3x8x8" in npufit(f"{COMPILE} --input-shape 1x3x16x16").out
    assert ir.load("out.onnx").graph.outputs[0].shape == [1, 3, 16, 16]


def test_verify_names_the_input_that_differs(npufit):
    npufit(f"{COMPILE} --input-format uint8")
    status, _, err = npufit("verify model.onnx out.onnx")
    assert status == 1 and "different inputs: image is" in err


def test_sdk_applies_only_to_targets_that_have_it(npufit, assert_rejected):
    out = npufit("check model.onnx -t tidl,ax620 --sdk 9.2").out
    assert "SDK 9.2" in out and "ax620" in out
    assert_rejected("check model.onnx -t tidl,ax620 --sdk 9.3", "unknown SDK for tidl")
