"""Preprocessing that a vendor config applies in place of the nodes at an input."""

import io
import json
import tarfile

import numpy as np
import onnx
import pytest
import yaml

from compiler import CompileError, InputError, compile_model, run_model
from compiler.cli.dispatch import run_command
from targets import HostReason
from targets.horizon.hb_mapper.inference_script import match_image_layout
from targets.input_format import PREPROCESSING_KEY_PREFIX, read_input_formats
from tests.small_models import build_model_from_text

MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 57.4])
# Constant in each block of 2x2 pixels, so that chroma subsampling loses nothing.
RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3)).repeat(2, axis=0).repeat(2, axis=1)
# BT.601 as (rows for Y, U and V; offsets).
RGB_TO_YUV = {
    "nv12": ([[0.2568, 0.5041, 0.0979], [-0.1482, -0.291, 0.4392], [0.4392, -0.3678, -0.0714]], [16, 128, 128]),
    "nv12-full": ([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], [0, 128, 128]),
}
FORMATS = ["nv12", "nv12-full:to-bgr", "uint8:nhwc:bgr", "uint8", "uint8:nhwc:yuv", "uint8:yuv-full", "uint8:gray"]


def create_network(channel_count=3, batch_size=1, opset=17):
    body = "c = Conv<pads=[1,1,1,1]>(x, w); y = Relu(c)"
    return build_model_from_text(
        body, f"float[{batch_size},{channel_count},8,12] x", opset=opset, w=(8, channel_count, 3, 3)
    )


def encode_nv12(rgb, input_format):
    matrix, offset = RGB_TO_YUV[input_format]
    yuv = np.rint(rgb @ np.transpose(matrix) + offset).clip(0, 255).astype(np.uint8)
    return np.concatenate([yuv[..., 0].ravel(), yuv[::2, ::2, 1:].ravel()]).reshape(1, -1, rgb.shape[1], 1)


def compute_output(model, frames):
    return run_model(model, frames).outputs["y"]


def write_yaml(directory, result):
    result.save(directory / "m.onnx")
    result.save_vendor_config(directory / "c.yaml", directory / "m.onnx")
    return yaml.safe_load((directory / "c.yaml").read_text())


def read_numbers(text):
    return np.array(text.split(), float)[:, None, None]


@pytest.mark.parametrize("target", ["onnx", "bayes-e", "bernoulli2", "ax620", "ax650", "tidl"])
@pytest.mark.parametrize("input_format", RGB_TO_YUV)
def test_nv12_frame_decodes_to_its_rgb_image(target, input_format):
    source = build_model_from_text("y = Conv(x, w)", "float[1,3,8,12] x", opset=11, w=np.eye(3)[:, :, None, None])
    result = compile_model(source, target, input_format=input_format)
    frame = encode_nv12(RGB, input_format)
    assert result.report.verification.status == "verified"
    np.testing.assert_allclose(compute_output(result.model, frame)[0], RGB.transpose(2, 0, 1), atol=2)
    np.testing.assert_allclose(result.plan.input_formats["x"].encode(RGB).astype(int), frame[0], atol=1)


def test_nv12_keeps_a_symbolic_batch_size():
    model = compile_model(create_network(batch_size="N"), "onnx", input_format="nv12", std=255).model
    frames = [encode_nv12(image, "nv12") for image in (RGB, 255 - RGB)]
    expected = np.concatenate([compute_output(model, frame) for frame in frames])
    np.testing.assert_allclose(compute_output(model, np.concatenate(frames)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "input_format", "message"),
    [
        ("1,3,7,8", "nv12", "even height and width"),
        ("1,3,H,W", "nv12", "fixed height and width"),
        ("1,3,8,8", "nv12:float32", "both nv12 and float32"),
        ("1,4,8,8", "nv12", "1 or 3 channels"),
    ],
)
def test_invalid_nv12_request_is_rejected(shape, input_format, message):
    with pytest.raises(InputError, match=message):
        compile_model(build_model_from_text("y = Relu(x)", f"float[{shape}] x"), "onnx", input_format=input_format)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("input_format", FORMATS)
def test_yaml_and_vendor_model_together_equal_the_preprocessed_source(tmp_path, input_format, channel_count):
    options = {"input_format": input_format, "mean": MEAN[:channel_count], "std": STD[:channel_count]}
    reference = compile_model(create_network(channel_count), "onnx", **options).model
    frame = read_input_formats(reference)["x"].encode(RGB)[None]
    result = compile_model(create_network(channel_count), "bayes-e", calibrate=frame, require_offload=True, **options)
    config = write_yaml(tmp_path, result)
    vendor_model = onnx.load(tmp_path / config["model_parameters"]["onnx_model"])
    parameters = config["input_parameters"]
    pixels = np.fromfile(tmp_path / "c.yaml.calibration/0_f32/0.bin", np.float32).reshape(1, -1, 8, 12)
    normalized = (pixels - read_numbers(parameters["mean_value"])) * read_numbers(parameters["scale_value"])
    np.testing.assert_allclose(compute_output(vendor_model, normalized), compute_output(reference, frame), atol=1e-4)
    assert {node.op_type for node in vendor_model.graph.node} == {"Conv", "Relu"}
    assert not any("input_format" in entry.key for entry in vendor_model.metadata_props)


@pytest.mark.parametrize(
    ("input_format", "expected"),
    [
        ("nv12", ("nv12", "rgb", "bt601_video")),
        ("nv12-full:to-bgr", ("nv12", "bgr", "regular")),
        ("uint8:nhwc:bgr", ("bgr", "rgb", None)),
        ("uint8:yuv-full", ("yuv444", "rgb", None)),
        ("uint8:yuv", ("yuv444", "yuv444", None)),
    ],
)
def test_yaml_names_the_runtime_and_training_formats(tmp_path, input_format, expected):
    config = write_yaml(tmp_path, compile_model(create_network(), "bayes-e", input_format=input_format, std=255))
    keys = "input_type_rt", "input_type_train", "input_space_and_range"
    assert tuple(map(config["input_parameters"].get, keys)) == expected


def test_vendor_model_has_the_weights_of_the_plain_build(tmp_path):
    write_yaml(tmp_path, compile_model(create_network(), "bayes-e", input_format="nv12", mean=MEAN, std=STD))
    plain = compile_model(create_network(), "bayes-e").to_proto().graph
    vendor = onnx.load(tmp_path / "c.yaml.onnx").graph
    assert (vendor.input, vendor.initializer) == (plain.input, plain.initializer)


def test_resizing_follows_the_input_stage(tmp_path):
    options = {"input_format": "nv12", "mean": MEAN, "std": STD, "resize_from": "16x24"}
    result = compile_model(create_network(), "bayes-e", **options)
    write_yaml(tmp_path, result)
    frame = encode_nv12(RGB.repeat(2, axis=0).repeat(2, axis=1), "nv12")
    expected = compute_output(compile_model(create_network(), "onnx", **options).model, frame)
    np.testing.assert_allclose(compute_output(result.model, frame), expected, atol=1e-3)
    assert result.plan.input_stages["x"].format.mean == tuple(MEAN)


def test_input_stage_costs_accelerator_time_and_no_host_time():
    plain = compile_model(create_network(), "bayes-e").report.after
    report = compile_model(create_network(), "bayes-e", input_format="nv12", std=255).report
    assert (report.after.host_nodes, report.after.estimate.crossing_microseconds) == ([], 0)
    assert plain.estimate.microseconds < report.after.estimate.microseconds < 1.1 * plain.estimate.microseconds
    assert any("drops the preprocessing of x" in note for note in report.notes)


def test_simulation_quantizes_the_normalized_tensor_as_in_the_plain_build(tmp_path):
    frame = encode_nv12(RGB, "nv12")
    result = compile_model(create_network(), "bayes-e", input_format="nv12", mean=MEAN, std=STD, calibrate=frame)
    tensor = result.plan.input_formats["x"].preprocess(frame)
    result.save_simulation(tmp_path / "nv12.onnx")
    compile_model(create_network(), "bayes-e", calibrate=tensor).save_simulation(tmp_path / "plain.onnx")
    actual, expected = compute_output(tmp_path / "nv12.onnx", frame), compute_output(tmp_path / "plain.onnx", tensor)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_compiling_the_result_again_keeps_the_input_stage():
    first = compile_model(create_network(), "bayes-e", input_format="nv12", mean=MEAN, std=STD)
    second = compile_model(first.to_proto(), "bayes-e", require_offload=True)
    assert second.plan.input_stages == first.plan.input_stages != {}


def test_cast_of_a_model_with_folded_preprocessing_is_still_replaced(tmp_path):
    folded = compile_model(create_network(), "onnx", input_format="uint8:bgr", std=255).model
    del folded.metadata_props[PREPROCESSING_KEY_PREFIX + "x"]
    result = compile_model(folded, "bayes-e", require_offload=True)
    parameters = write_yaml(tmp_path, result)["input_parameters"]
    assert len(result.plan.get_nodes_with_reason(HostReason.INPUT_CONVERSION)) == 1
    assert (parameters["input_type_train"], parameters["norm_type"]) == ("bgr", "no_preprocess")


def test_nodes_that_contradict_the_recorded_stage_fail_verification(tmp_path):
    model = compile_model(create_network(), "bayes-e", input_format="nv12", std=255).model
    key = PREPROCESSING_KEY_PREFIX + "x"
    model.metadata_props[key] = model.metadata_props[key].replace("255.0", "128.0")
    with pytest.raises(CompileError, match="do not compute the preprocessing"):
        write_yaml(tmp_path, compile_model(model, "bayes-e"))


def test_damaged_record_is_rejected():
    model = compile_model(create_network(), "onnx", std=255).model
    model.metadata_props[PREPROCESSING_KEY_PREFIX + "x"] = "{"
    with pytest.raises(InputError, match="is damaged"):
        compile_model(model, "onnx")


@pytest.mark.parametrize(("input_format", "csc_mode"), [("nv12", "LimitedRange"), ("nv12-full", "FullRange")])
def test_pulsar2_converts_nv12_and_calibrates_on_the_normalized_tensor(tmp_path, input_format, csc_mode):
    frame = encode_nv12(RGB, input_format)
    result = compile_model(create_network(), "ax650", input_format=input_format, mean=MEAN, std=STD, calibrate=frame)
    result.split(tmp_path)
    result.save_vendor_config(tmp_path / "c.json", tmp_path / "m.onnx")
    (processor,) = json.loads((tmp_path / "c.json").read_text())["input_processors"]
    assert processor == {
        "tensor_name": onnx.load(tmp_path / "1_npu.onnx").graph.input[0].name,
        "tensor_format": "RGB",
        "tensor_layout": "NCHW",
        "mean": MEAN.tolist(),
        "std": STD.tolist(),
        "src_format": "YUV420SP",
        "src_layout": "NHWC",
        "src_dtype": "U8",
        "csc_mode": csc_mode,
    }
    with tarfile.open(next(tmp_path.glob("*.tar"))) as archive:
        sample = np.load(io.BytesIO(archive.extractfile("0.npy").read()))
    np.testing.assert_allclose(sample[0], ((RGB - MEAN) / STD).transpose(2, 0, 1), atol=0.04)


@pytest.mark.parametrize(
    "options", ["--input-format nv12 --resize-from 16x24", "--input-format uint8:yuv --rename x=z"]
)
def test_verify_command_accepts_a_model_with_an_input_stage(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    onnx.save(create_network(), "m.onnx")
    for command in ("compile m.onnx -t bayes-e -o out.onnx", "verify m.onnx out.onnx"):
        assert run_command(f"{command} --mean 100 --std 60 {options}".split()) == 0


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_quantized_model_gets_an_image_in_its_own_layout(layout):
    nhwc = (RGB - 128).astype(np.int8)[None]
    images = {"nhwc": nhwc, "nchw": nhwc.transpose(0, 3, 1, 2)}
    for image in images.values():
        np.testing.assert_array_equal(match_image_layout(image, list(images[layout].shape)), images[layout])
