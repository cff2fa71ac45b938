import numpy as np
import onnx
import pytest

from compiler import InputError, compile_model, run_model
from compiler.testing import parse


def build_model(body, output="float[1, 2, 16] y"):
    model = parse(f"""g (float[1, 1, 8, 8] x) => ({output})
        <float[2, 1, 1, 1] w = {{2, 3}}, int64[3] tokens = {{0, 2, -1}}, int64[4] square = {{1, 2, 4, 4}},
         int64[3] one_batch = {{1, 2, -1}}, int64[2] rows = {{-1, 32}}>
        {{ logits = Conv<strides=[2, 2]>(x, w) {body} }}""")
    for name, shape in ("anchors", (16,)), ("dense", (32, 3)):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.arange(np.prod(shape), dtype="f").reshape(shape), name)
        )
    return model


DETECTOR = build_model("t = Reshape(logits, tokens) y = Add(t, anchors)")
CLASSIFIER = build_model("f = Flatten(logits) y = MatMul(f, dense)", "float[1, 3] y")


@pytest.mark.parametrize("target", ["onnx", "tidl"])
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (DETECTOR, (1, 1, 4, 16)),
        (CLASSIFIER, (1, 1, 4, 16)),
        (build_model("t = Reshape(logits, tokens) y = Reshape(t, square)", "float[1, 2, 4, 4] y"), (1, 1, 4, 16)),
        (build_model("y = Reshape(logits, one_batch)"), (2, 1, 8, 8)),
        (build_model("f = Reshape(logits, rows) y = MatMul(f, dense)", "float[1, 3] y"), (1, 1, 16, 16)),
    ],
)
def test_shape_that_fits_stored_constants_by_coincidence_is_rejected(model, shape, target):
    with pytest.raises(InputError, match=r"x was exported as 1x1x8x8, .* wrong results"):
        compile_model(model, target, input_shapes=shape)


@pytest.mark.parametrize(
    ("model", "shape", "output_shape"),
    [
        (build_model("y = Reshape(logits, tokens)"), (1, 1, 4, 16), [1, 2, 16]),
        (DETECTOR, (3, 1, 8, 8), [3, 2, 16]),
        (CLASSIFIER, (1, 1, 7, 7), [1, 3]),  # the stride gives the same feature map
    ],
)
def test_shape_that_the_model_supports_is_accepted(model, shape, output_shape):
    result = compile_model(model, "tidl", input_shapes=shape)
    assert (result.report.verification.status, list(result.model.graph.outputs[0].shape)) == ("verified", output_shape)


@pytest.mark.parametrize("size", [(4, 16), (6, 10)])
@pytest.mark.parametrize("cut", [{"cut_head": True}, {"outputs": ["logits"]}])
def test_cut_that_removes_the_constants_allows_another_shape(tmp_path, size, cut):
    result = compile_model(DETECTOR, "tidl", input_shapes=(1, 1, *size), **cut)
    assert result.report.verification.status == "verified"
    result.split(tmp_path)
    image = np.random.default_rng(0).standard_normal((1, 1, *size), np.float32)
    outputs = run_model(tmp_path, {"x": image}).outputs
    assert list(outputs) == ["logits"]
    np.testing.assert_allclose(outputs["logits"], image[:, :, ::2, ::2] * np.reshape([2, 3], (2, 1, 1)), rtol=1e-6)


def test_decoding_that_fits_the_new_shape_is_kept():
    model = build_model("t = Reshape(logits, tokens) y = Sigmoid(t)")
    assert compile_model(model, "tidl", input_shapes=(1, 1, 6, 10), cut_head=True).head is not None


def test_yolo_takes_another_shape_only_without_its_anchors(zoo):
    path, options = zoo("yolov8n.ts11"), {"input_shapes": (1, 3, 320, 1280), "verify": False}
    with pytest.raises(InputError, match=r"wrong results.*--cut-head"):
        compile_model(path, "tidl", **options)
    result = compile_model(path, "tidl", cut_head=True, **options)
    assert result.head is None
    assert {tuple(value.shape)[2:] for value in result.model.graph.outputs} == {(40, 160), (20, 80), (10, 40)}
