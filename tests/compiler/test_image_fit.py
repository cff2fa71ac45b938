"""`--image-fit`, for calibration images and for `npufit run`."""

import numpy as np
import pytest
from PIL import Image

from compiler import InputError, compile_model, run_model
from compiler.cli.dispatch import run_command
from compiler.quantization.calibration.samples import read_samples
from tests.small_models import build_model_from_text

IDENTITY = build_model_from_text("y = Conv(x, w)", "float[1,3,8,8] x", w=np.eye(3)[:, :, None, None])
WIDE_IMAGE = np.random.default_rng(0).integers(0, 256, (8, 16, 3)).astype(np.uint8)


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(WIDE_IMAGE).save(path := tmp_path / "photos/wide.png")
    return path


def resize_with_pillow(height, width):
    return np.asarray(Image.fromarray(WIDE_IMAGE).resize((width, height), Image.Resampling.BILINEAR))


def create_letterbox(padding_value):
    return np.pad(resize_with_pillow(4, 8), [(2, 2), (0, 0), (0, 0)], constant_values=padding_value)


def get_pixels(run):
    return run.outputs["y"][0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("image_fit", "expected"),
    [
        (None, resize_with_pillow(8, 8)),
        ("letterbox", create_letterbox(114)),
        ("letterbox:0", create_letterbox(0)),
        ("center-crop", WIDE_IMAGE[:, 4:12]),
        ("Centre_Crop:0.5", resize_with_pillow(16, 32)[4:12, 12:20]),
    ],
)
def test_calibration_and_run_fit_an_image_in_the_same_way(photo, image_fit, expected):
    result = compile_model(IDENTITY, "onnx", input_format="uint8:nhwc:bgr", image_fit=image_fit, calibrate=photo.parent)
    np.testing.assert_array_equal(read_samples(result.model, result.options)[0]["x"][0, ..., ::-1], expected)
    np.testing.assert_array_equal(get_pixels(run_model(result.model, photo)), expected)


def test_letterbox_padding_is_gray_in_an_nv12_frame(photo):
    model = compile_model(IDENTITY, "onnx", input_format="nv12", image_fit="letterbox").model
    np.testing.assert_allclose(get_pixels(run_model(model, photo))[:2], 114, atol=1)


def test_letterbox_padding_is_not_scaled_with_a_16_bit_image(tmp_path):
    Image.fromarray(np.full((16, 8), 1023, np.uint16)).save(tmp_path / "tall.png")
    model = compile_model(IDENTITY, "onnx", std=1, image_fit="letterbox").model
    assert get_pixels(run_model(model, tmp_path / "tall.png"))[0, :, 0].tolist() == [114] * 2 + [255] * 4 + [114] * 2


def test_run_command_reads_an_image_for_a_split_and_overrides_its_fit(tmp_path, photo):
    compile_model(IDENTITY, "bayes-e", input_format="uint8", image_fit="letterbox").split(tmp_path / "parts")
    arguments = ["run", str(tmp_path / "parts"), "--input", str(photo), "-o", str(tmp_path / "y.npz")]
    for options, expected in [([], create_letterbox(114)), (["--image-fit", "center-crop"], WIDE_IMAGE[:, 4:12])]:
        run_command([*arguments, *options])
        np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"][0].transpose(1, 2, 0), expected)


def test_image_for_a_float_input_of_unknown_range_is_rejected(photo):
    with pytest.raises(InputError, match="--mean and --std"):
        run_model(IDENTITY, photo)


def test_damaged_image_is_rejected(photo):
    photo.write_bytes(photo.read_bytes()[:50])
    with pytest.raises(InputError, match="not a readable image"):
        run_model(compile_model(IDENTITY, "onnx", std=255).model, photo)


@pytest.mark.parametrize(
    ("image_fit", "message"),
    [
        ("letterbx", "Did you mean letterbox"),
        ("letterbox:256", "is invalid"),
        ("center-crop:0", "is invalid"),
        ("stretch:1", "is invalid"),
        ({"z": "letterbox"}, "unknown image input 'z'"),
    ],
)
def test_invalid_fit_is_rejected(image_fit, message):
    with pytest.raises(InputError, match=message):
        compile_model(IDENTITY, "onnx", image_fit=image_fit)
