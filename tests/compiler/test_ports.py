"""The description of inputs and outputs in the report and the manifest, and `--rename`."""

import json

import numpy as np
import onnx
import pytest

from compiler import InputError, compile_model, run_model
from tests.small_detector import create_detector
from tests.small_models import build_model_from_text

IMAGE = np.random.default_rng(0).random((1, 3, 32, 32), np.float32)
TWO_OUTPUTS = build_model_from_text(
    "t = Conv(x, w); a = Relu(t); b = Neg(t)", "float[1,3,32,32] x", "a b", w=(4, 3, 1, 1)
)


def get_output_fields(result, keys):
    return [tuple(port[key] for key in keys.split()) for port in result.report.to_dict()["outputs"]]


def test_report_and_manifest_describe_a_cut_detector(tmp_path):
    options = {"cut_head": True, "output_format": "nhwc", "rename": {"": "auto", "images": "frame"}}
    result = compile_model(create_detector(), "bayes-e", input_format="nv12", std=255, image_fit="letterbox", **options)
    assert get_output_fields(result, "name role layout stride shape") == [
        ("box_distribution_stride8", "box_distribution", "nhwc", 8, [1, 4, 4, 16]),
        ("scores_stride8", "scores", "nhwc", 8, [1, 4, 4, 3]),
        ("box_distribution_stride16", "box_distribution", "nhwc", 16, [1, 2, 2, 16]),
        ("scores_stride16", "scores", "nhwc", 16, [1, 2, 2, 3]),
    ]
    report = result.report.to_dict()
    assert report["inputs"] == [
        {
            "name": "frame",
            "dtype": "uint8",
            "shape": [1, 48, 32, 1],
            "role": "image",
            "layout": "nv12",
            "pixels": {"format": "nv12", "mean": [0] * 3, "std": [255] * 3, "image_fit": "letterbox:114"},
            "stride": None,
            "quantization": None,
        }
    ]
    assert list(result.plan.input_stages) == ["frame"] and "scores_stride16" in result.report.to_html()
    result.split(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["inputs"], manifest["parts"][-1]["inputs"]) == (report["inputs"], report["outputs"])


def test_renamed_parts_compute_what_the_source_does(tmp_path):
    compile_model(create_detector(), "bayes-e", cut_head=True, rename={"": "auto", "y": "detections"}).split(tmp_path)
    expected = run_model(create_detector(), IMAGE).outputs["y"]
    np.testing.assert_allclose(run_model(tmp_path, IMAGE).outputs["detections"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"input_shapes": (1, 3, 64, 48)}, {"resize_from": "50x70"}, {"input_shapes": (1, 3, 64, 64)}]
)
def test_roles_and_strides_do_not_depend_on_the_input_size(options):
    result = compile_model(create_detector(), "onnx", cut_head=True, **options)
    expected = [(role, stride) for stride in (8, 16) for role in ("box_distribution", "scores")]
    assert get_output_fields(result, "role stride") == expected


@pytest.mark.parametrize(
    ("decoding", "role"),
    [
        ("y = Softmax<axis=1>(f)", "scores"),
        ("y = Mul(f, k)", "coordinates"),
        ("s = Sigmoid(f); y = Mul(s, k)", "predictions"),
        ("s = Sigmoid(f); y = Add(s, f)", "predictions"),
        ("y = Transpose(f)", "coefficients"),
    ],
)
def test_role_follows_from_the_decoding(decoding, role):
    model = build_model_from_text(
        f"c = Conv(x, w); f = Reshape(c, flat); {decoding}", w=(4, 4, 1, 1), flat=[1, 4, -1], k=2.0
    )
    assert get_output_fields(compile_model(model, "onnx", cut_head=True), "role") == [(role,)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv<strides=[2,2]>(x, w); y = Sigmoid(c)", ("nchw", 2)),
        ("c = Conv<strides=[8,8]>(x, w); y = Transpose<perm=[0,2,3,1]>(c)", ("nhwc", 8)),
        ("y = Conv<strides=[3,3]>(x, w)", ("nchw", 3)),
        ("c = Conv<strides=[2,3]>(x, w); y = Relu(c)", ("nchw", None)),
        ("c = Conv(x, w); y = GlobalAveragePool(c)", ("nchw", None)),
        ("c = Conv(x, w); y = Transpose<perm=[0,2,1,3]>(c)", (None, None)),
        ("c = Conv(x, w); y = Flatten(c)", (None, None)),
    ],
)
def test_layout_and_stride_are_given_only_for_feature_maps(body, expected):
    assert get_output_fields(compile_model(build_model_from_text(body, w=(4, 4, 1, 1)), "onnx"), "layout stride") == [
        expected
    ]


def test_scales_of_integer_ports_come_from_the_model():
    body = "f = DequantizeLinear(x, s, z); r = Relu(f); y = QuantizeLinear<axis=1>(r, scales)"
    model = build_model_from_text(body, "int8[1,2] x", s=0.5, z=np.int8(3), scales=[0.25, 2.0])
    report = compile_model(model, "onnx").report.to_dict()
    assert [port["quantization"] for port in (*report["inputs"], *report["outputs"])] == [
        {"dtype": "int8", "scale": [0.5], "zero_point": [3], "axis": None, "source": "model"},
        {"dtype": "uint8", "scale": [0.25, 2.0], "zero_point": [0, 0], "axis": 1, "source": "model"},
    ]


def test_calibration_does_not_predict_a_scale():
    assert get_output_fields(compile_model(TWO_OUTPUTS, "bayes-e", calibrate=IMAGE), "quantization") == [(None,)] * 2


@pytest.mark.parametrize("new_names", [{"a": "b", "b": "a"}, {"a": "t", "b": "w"}, {"a": "x", "x": "a"}])
def test_new_names_may_be_in_use(new_names):
    result = compile_model(TWO_OUTPUTS, "onnx", rename=new_names)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    actual = run_model(result.model, IMAGE).outputs
    for name, expected in run_model(TWO_OUTPUTS, IMAGE).outputs.items():
        np.testing.assert_allclose(actual[new_names.get(name, name)], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"t": "z"}, "unknown input or output 't'"),
        ({"a": "b"}, "two inputs or outputs the name b"),
        ({"a": ""}, "needs a new name for a"),
        ("z", "OLD=NEW or auto"),
        ("auto", "--cut-head"),
    ],
)
def test_invalid_renaming_is_rejected(rename, message):
    with pytest.raises(InputError, match=message):
        compile_model(TWO_OUTPUTS, "onnx", rename=rename)
