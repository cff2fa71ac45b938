"""The application code of examples/yolo_nv12.py agrees with the detector's own head, and with ONNX's NMS."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from compiler import compile_model, run_model
from tests.small_detector import create_detector
from tests.small_models import build_model_from_text

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples/yolo_nv12.py"))
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 60, 3), np.uint8))


def run_network_and_head(source, size):
    """Return the network's outputs for `PHOTO`, their ports, and the detections of the model's own head."""
    result = compile_model(source, "rdk-x5", verify=False, **example.BUILD_OPTIONS)
    outputs = run_model(result.model, example.create_frame(PHOTO, size, size)[0]).outputs
    (decoded,) = run_model(result.head, outputs).outputs.values()
    centers, sizes, scores = np.split(decoded[0].T, [2, 4], axis=1)
    expected = np.hstack([centers - sizes / 2, centers + sizes / 2]), scores.max(axis=1), scores.argmax(axis=1)
    return outputs, result.report.to_dict()["outputs"], expected


def assert_detections_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-3)


@pytest.mark.parametrize("quantile", [0, 0.5, 1])
def test_decoding_equals_the_float_head(quantile):
    outputs, ports, expected = run_network_and_head(create_detector(), 32)
    min_score = np.quantile(expected[1], quantile) + 1e-5
    selected = [array[expected[1] >= min_score] for array in expected]
    assert_detections_equal(example.decode_outputs(outputs, ports, min_score), selected)


def test_decoding_equals_the_float_head_of_yolo11n(zoo):
    outputs, ports, expected = run_network_and_head(zoo("yolo11n.ts17"), 640)
    assert_detections_equal(example.decode_outputs(outputs, ports, 0)[:2], expected[:2])


def test_integer_outputs_decode_with_their_per_channel_scales():
    outputs, ports, expected = run_network_and_head(create_detector(), 32)
    for port in ports:
        scales = np.geomspace(1e-6, 1e-5, port["shape"][-1])
        port["quantization"] = {"scale": scales.tolist(), "zero_point": [0] * len(scales)}
        outputs[port["name"]] = np.rint(outputs[port["name"]] / scales).astype(np.int32)
    assert_detections_equal(example.decode_outputs(outputs, ports, 0), expected)


@pytest.mark.parametrize("count", [0, 200])
def test_suppression_equals_onnx(count):
    random = np.random.default_rng(1)
    corners = random.uniform(0, 20, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(10, 20, (count, 2))]).astype(np.float32)
    scores, classes = random.uniform(0.1, 1, count).astype(np.float32), random.integers(0, 3, count)
    kept = example.suppress_overlaps(example.Detections(boxes, scores, classes), max_iou=0.5)
    body, inputs = "y = NonMaxSuppression(boxes, scores, limit, iou, floor)", "float[1,N,4] boxes, float[1,3,N] scores"
    feeds = {"boxes": boxes[None], "scores": (np.eye(3)[classes].T * scores)[None]}
    selected = run_model(build_model_from_text(body, inputs, limit=[300], iou=[0.5], floor=[0.05]), feeds).outputs["y"][
        :, 2
    ]
    assert kept.scores.tolist() == sorted(scores[selected], reverse=True)
    assert len(selected) < count or not count


def test_frame_equals_that_of_calibration_and_boxes_map_back(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    identity = build_model_from_text("y = Conv(x, w)", "float[1,3,32,32] x", w=np.eye(3)[:, :, None, None])
    model = compile_model(identity, "onnx", input_format="nv12-full", image_fit="letterbox").model
    frame, letterbox = example.create_frame(PHOTO, 32, 32)
    expected = run_model(model, tmp_path / "photo.png").outputs["y"]
    np.testing.assert_allclose(run_model(model, frame).outputs["y"], expected, atol=3)
    np.testing.assert_allclose(
        example.map_to_photo(np.array([[0, 8, 16, 32]]), letterbox, PHOTO.size), [[0, 0, 30, 30]]
    )
