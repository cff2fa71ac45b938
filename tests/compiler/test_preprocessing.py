import itertools

import numpy as np
import onnx
import pytest
from PIL import Image

from compiler import InputError, compile_model, run_model
from compiler.testing import parse, rewrite
from passes import fold_colours_into_conv
from targets.input_format import InputFormat, read_input_formats

MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 57.4])
RGB = np.random.default_rng(0).integers(0, 256, (8, 8, 3)).astype(np.uint8)
# The encoders of D-Robotics' rgb2yuv operator, which the model's decoding must invert.
TO_YUV = {
    "yuv": ([[66, 129, 25], [-38, -74, 112], [112, -94, -18]], [16, 128, 128]),
    "yuv-full": ([[77, 150, 29], [-43, -84, 127], [127, -106, -21]], [0, 128, 128]),
}


def create_model(text, opset=13, **shapes):
    model, random = parse(text, opset), np.random.default_rng(1)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=shape).astype("f"), name))
    return model


def create_network(pad=1, channels=3, opset=13):
    side = 6 + 2 * pad
    text = (
        f"g (float[1, {channels}, 8, 8] x) => (float[1, 4, {side}, {side}] y) {{ y = Conv<pads = {[pad] * 4}>(x, w) }}"
    )
    return create_model(text, opset, w=(4, channels, 3, 3))


def compute_output(model, x):
    return run_model(model, {"x": x[None]}).outputs["y"]


def compute_expected(model, pixels, mean=MEAN, std=STD):
    return compute_output(model, ((pixels - mean) / std).transpose(2, 0, 1))


def get_op_types(result):
    return [node.op_type for node in result.model.graph]


@pytest.mark.parametrize(
    ("dtype", "layout", "color", "pad"),
    list(itertools.product(["uint8", "int8", "float32"], ["nchw", "nhwc"], ["rgb", "bgr"], [0, 1])),
)
def test_formats_equal_preprocessing_in_numpy(dtype, layout, color, pad):
    input_format = f"{dtype}:{layout}:{color}"
    result = compile_model(create_network(pad), "onnx", input_format=input_format, mean=MEAN, std=STD)
    frame = ((RGB[..., ::-1] if color == "bgr" else RGB).astype(int) - 128 * (dtype == "int8")).astype(dtype)
    frame = frame.transpose(2, 0, 1) if layout == "nchw" else frame
    np.testing.assert_allclose(
        compute_output(result.model, frame), compute_expected(create_network(pad), RGB), atol=1e-4
    )
    np.testing.assert_array_equal(read_input_formats(result.model)["x"].encode(RGB), frame)
    assert [op for op in get_op_types(result) if op not in ("Cast", "Transpose")] == ["Sub"] * pad + ["Conv"]


@pytest.mark.parametrize("color", TO_YUV)
def test_yuv_inverts_the_vendors_encoding_and_folds(color):
    matrix, offset = TO_YUV[color]
    yuv = RGB @ np.transpose(matrix) / 256 + offset
    identity = parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Identity(x) }")
    decoded = compute_output(compile_model(identity, "onnx", input_format=f"nhwc:{color}").model, yuv)
    np.testing.assert_allclose(decoded[0].transpose(1, 2, 0), RGB, atol=2)
    np.testing.assert_allclose(InputFormat("float32", "nhwc", color).encode(RGB), yuv, atol=1.5)
    assert get_op_types(compile_model(create_network(), "onnx", input_format=color, mean=MEAN, std=STD)) == [
        "Sub",
        "Conv",
    ]


def test_gray_frames_feed_a_color_model():
    result = compile_model(create_network(), "onnx", input_format="uint8:nhwc:grey", mean=MEAN, std=STD)
    np.testing.assert_allclose(
        compute_output(result.model, RGB[..., :1]), compute_expected(create_network(), RGB[..., [0, 0, 0]]), atol=1e-4
    )


def test_color_frames_feed_a_gray_model():
    source, gray = create_network(channels=1), RGB @ [[77], [150], [29]] / 256
    result = compile_model(source, "onnx", input_format="uint8:nhwc:bgr", std=255)
    np.testing.assert_allclose(
        compute_output(result.model, RGB[..., ::-1]), compute_expected(source, gray, 0, 255), atol=1e-4
    )


def test_a_model_trained_on_bgr_keeps_mean_and_std_in_that_order():
    result = compile_model(create_network(), "onnx", input_format="uint8:nhwc:rgb:to-bgr", mean=MEAN, std=STD)
    np.testing.assert_allclose(
        compute_output(result.model, RGB), compute_expected(create_network(), RGB[..., ::-1]), atol=1e-4
    )


def test_a_channels_last_model_keeps_its_layout():
    text = "g (float[1, 8, 8, 3] x) => (float[1, 4, 6, 6] y) { t = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv(t, w) }"
    source = create_model(text, w=(4, 3, 3, 3))
    result = compile_model(source, "onnx", input_format="uint8", mean=MEAN, std=STD)
    np.testing.assert_allclose(compute_output(result.model, RGB), compute_output(source, (RGB - MEAN) / STD), atol=1e-4)
    assert get_op_types(result) == ["Cast", "Transpose", "Conv"]


@pytest.mark.parametrize(("name", "opset"), [("bilinear", 13), ("bicubic", 18)])
def test_resizing_equals_pillow(name, opset):
    frame = np.random.default_rng(2).uniform(0, 255, (3, 20, 30)).astype(np.float32)
    small = np.dstack([Image.fromarray(plane).resize((8, 8), Image.Resampling[name.upper()]) for plane in frame])
    result = compile_model(create_network(opset=opset), "onnx", resize_from=f"20x30:{name}", mean=MEAN, std=STD)
    np.testing.assert_allclose(
        compute_output(result.model, frame), compute_expected(create_network(), small), atol=1e-3
    )


PAIR = """g (float[1, 3, 2, 2] left, float[1, 3, 2, 2] right, float[1] factor) => (float[1, 3, 2, 2] y) {
    d = Sub(left, right) y = Mul(d, factor) }"""


def test_each_input_takes_its_own_settings():
    result = compile_model(parse(PAIR), "onnx", input_format={"left": "uint8"}, std={"": 2, "right": 4})
    feeds = {"left": np.full((1, 3, 2, 2), 10, np.uint8), "right": np.full((1, 3, 2, 2), 8.0), "factor": np.ones(1)}
    assert (run_model(result.model, feeds).outputs["y"] == 10 / 2 - 8 / 4).all()


def test_an_input_that_is_not_an_image_is_rejected():
    with pytest.raises(InputError, match="which factor is not"):
        compile_model(parse(PAIR), "onnx", mean={"factor": 1})


def test_preprocessing_is_not_added_twice():
    with pytest.raises(InputError, match="already"):
        compile_model(compile_model(create_network(), "onnx", std=255).model, "onnx", std=255)


def test_fractions_for_pixel_units_get_a_note():
    notes = compile_model(create_network(), "onnx", mean=MEAN / 255, std=STD / 255).report.notes
    assert any("multiply them by 255" in note for note in notes)


def test_output_format_transposes_to_nhwc():
    x = RGB.transpose(2, 0, 1).astype(np.float32)
    transposed = compute_output(compile_model(create_network(), "tidl", output_format="NHWC").model, x)
    np.testing.assert_allclose(transposed, compute_output(create_network(), x).transpose(0, 2, 3, 1), rtol=1e-5)


TWO_CONVS = (
    "g (float[1, %d, 8, 8] x) => (float[1, 4, 8, 8] y) { c = Conv(x, m, b) y = Conv<pads = [1, 1, 1, 1]>(c, w) }"
)


def test_a_bias_before_padding_stays_as_a_subtraction():
    model = create_model(TWO_CONVS % 3, m=(3, 3, 1, 1), b=(3,), w=(4, 3, 3, 3))
    assert rewrite(model, fold_colours_into_conv).ops == ["Sub", "Conv"]


@pytest.mark.parametrize(("inputs", "reason"), [(1, "no pixel maps"), (5, "more work")])
def test_color_transform_that_does_not_fold_is_unchanged(inputs, reason):
    model = create_model(TWO_CONVS % inputs, m=(3, inputs, 1, 1), b=(3,), w=(4, 3, 3, 3))
    assert reason in rewrite(model, fold_colours_into_conv).why_not(fold_colours_into_conv)
