"""A YOLOv8 or YOLO11 detector on an RDK X5, from NV12 frames to boxes. It runs on the PC.

    python examples/yolo_nv12.py yolo11n.onnx calibration_photos/ photo.jpg [--toolchain DIR]

It builds the model as this command does, and runs the vendor's quantized model in place of the board:

    npufit build yolo11n.onnx -t rdk-x5 -o yolo.bin --report yolo.json --calibrate calibration_photos/ \\
        --input-format nv12-full --std 255 --image-fit letterbox \\
        --cut-head --output-format nhwc --rename auto --quantized-outputs

Everything above `main` is what the application does on the board. It needs only NumPy, Pillow and the JSON report.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from npufit import CompileError, build_model

BUILD_OPTIONS: dict[str, Any] = {
    "input_format": "nv12-full",
    "std": 255,
    "image_fit": "letterbox",
    "cut_head": True,
    "output_format": "nhwc",
    "rename": "auto",
    "quantized_outputs": True,
}
PADDING_COLOR = (114, 114, 114)


class Letterbox(NamedTuple):
    """Where a photo lies in the frame: `frame_xy = photo_xy * scale + offset`."""

    scale: float
    offset: tuple[int, int]


class Detections(NamedTuple):
    boxes: np.ndarray  # [count, 4]: left, top, right and bottom
    scores: np.ndarray
    classes: np.ndarray


def create_frame(photo: Image.Image, height: int, width: int) -> tuple[np.ndarray, Letterbox]:
    """Return `photo` as a letterboxed full-range NV12 frame. On the board, the camera pipeline supplies it."""
    scale = min(height / photo.height, width / photo.width)
    size = max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)
    offset = (width - size[0]) // 2, (height - size[1]) // 2
    padded = Image.new("RGB", (width, height), PADDING_COLOR)
    padded.paste(photo.convert("RGB").resize(size, Image.Resampling.BILINEAR), offset)
    yuv = padded.convert("YCbCr")  # BT.601 in full range
    luma, chroma = np.asarray(yuv)[..., 0], np.asarray(yuv.reduce(2))[..., 1:]
    return np.concatenate([luma.ravel(), chroma.ravel()]).reshape(1, -1, width, 1), Letterbox(scale, offset)


def dequantize(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    """Return the real values of `array`, whose last axis is the channel axis of the output `port` of the report."""
    quantization = port["quantization"]
    return array if quantization is None else (array - quantization["zero_point"]) * quantization["scale"]


def decode_outputs(outputs: dict[str, np.ndarray], ports: list[dict[str, Any]], min_score: float) -> Detections:
    """Return the cells whose best class has at least `min_score`, with boxes in pixels of the frame."""
    port_by_key = {(port["role"], port["stride"]): port for port in ports}
    levels = []
    for stride in sorted(stride for role, stride in port_by_key if role == "scores"):
        score_port, box_port = port_by_key["scores", stride], port_by_key["box_distribution", stride]
        logits = dequantize(outputs[score_port["name"]][0], score_port)
        scores = (1 + np.tanh(logits.max(axis=-1) / 2)) / 2  # the sigmoid, without overflow
        rows, columns = np.nonzero(scores >= min_score)
        # Each side of a box is a distribution over distances from the cell's center, in cells.
        bins = dequantize(outputs[box_port["name"]][0, rows, columns], box_port)
        bins = bins.reshape(len(rows), 4, box_port["shape"][-1] // 4)
        weights = np.exp(bins - bins.max(axis=-1, keepdims=True))
        distances = weights @ np.arange(bins.shape[-1]) / weights.sum(axis=-1)
        centers = np.stack([columns, rows], axis=1) + 0.5
        boxes = np.concatenate([centers - distances[:, :2], centers + distances[:, 2:]], axis=1) * stride
        levels.append((boxes, scores[rows, columns], logits[rows, columns].argmax(axis=-1)))
    return Detections(*map(np.concatenate, zip(*levels)))


def suppress_overlaps(detections: Detections, max_iou: float = 0.7, max_count: int = 300) -> Detections:
    """Return the best `detections`, without those that overlap a better one of their class by more than `max_iou`."""
    boxes, scores, classes = detections
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    remaining, kept = np.argsort(-scores, kind="stable"), []
    while len(remaining) and len(kept) < max_count:
        best, remaining = remaining[0], remaining[1:]
        kept.append(best)
        sides = np.minimum(boxes[best, 2:], boxes[remaining, 2:]) - np.maximum(boxes[best, :2], boxes[remaining, :2])
        intersections = sides.clip(min=0).prod(axis=1)
        overlaps = intersections > max_iou * (areas[best] + areas[remaining] - intersections)
        remaining = remaining[~(overlaps & (classes[remaining] == classes[best]))]
    return Detections(boxes[kept], scores[kept], classes[kept])


def map_to_photo(boxes: np.ndarray, letterbox: Letterbox, photo_size: tuple[int, int]) -> np.ndarray:
    """Return `boxes` in pixels of a photo whose width and height are `photo_size`."""
    return ((boxes - np.tile(letterbox.offset, 2)) / letterbox.scale).clip(0, np.tile(photo_size, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "calibration_photos", "photo"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--toolchain", type=Path, help="where hb_mapper is installed, if not on PATH")
    parser.add_argument("--min-score", type=float, default=0.25)
    arguments = parser.parse_args()
    try:
        photo = ImageOps.exif_transpose(Image.open(arguments.photo))
        options = BUILD_OPTIONS | {"calibrate": arguments.calibration_photos, "toolchain": arguments.toolchain}
        build = build_model(arguments.model, "rdk-x5", optimize_level="O0", **options)  # the values equal O3's
    except (CompileError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    report = build.report.to_dict()
    _, row_count, width, _ = report["inputs"][0]["shape"]
    frame, letterbox = create_frame(photo, row_count * 2 // 3, width)

    (outputs,) = build.run(frame)
    for port in report["outputs"]:  # `run` returns floats, and the board the integers that they were computed from
        if quantization := port["quantization"]:
            outputs[port["name"]] = np.rint(outputs[port["name"]] / quantization["scale"]).astype(quantization["dtype"])

    boxes, scores, classes = suppress_overlaps(decode_outputs(outputs, report["outputs"], arguments.min_score))
    print(f"{len(boxes)} detections")
    for box, score, class_index in zip(map_to_photo(boxes, letterbox, photo.size), scores, classes):
        print(f"class {class_index:3}  score {score:.3f}  box {' '.join(f'{value:.0f}' for value in box)}")


if __name__ == "__main__":
    main()
