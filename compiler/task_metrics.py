"""The metrics of `--metric`. Each scores the quantized outputs of one sample against the float ones, from 0 to 1."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from patterns import Array, InputError

Outputs: TypeAlias = Mapping[str, Any]
Metric: TypeAlias = Callable[[Outputs, Outputs], float]

_MIN_CONFIDENCE, _MIN_IOU = 0.25, 0.5


def compute_top1_agreement(expected: Outputs, actual: Outputs) -> float:
    """Return the fraction of equal classes in the first output: along axis 1 of an image, or else the last axis."""
    name, scores = next(iter(expected.items()))
    axis = 1 if np.ndim(scores) > 3 else -1
    if not np.ndim(scores) or scores.shape[axis] < 2:
        raise InputError(f"--metric top1 needs a score for each class in {name}, whose shape is {np.shape(scores)}")
    return float(np.mean(scores.argmax(axis) == actual[name].argmax(axis)))


def compute_detection_f1(expected: Outputs, actual: Outputs) -> float:
    """Return the F1 score of the confident boxes. A box matches any other of its class that it overlaps enough."""
    (boxes, classes), (other_boxes, other_classes) = (_decode_detections(each) for each in (expected, actual))
    if not len(boxes) or not len(other_boxes):
        return float(len(boxes) == len(other_boxes))
    a, b = boxes[:, None], other_boxes[None]
    high = np.minimum(a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2)
    low = np.maximum(a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2)
    intersection = (high - low).clip(0).prod(-1)
    union = a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - intersection
    matches = (intersection >= _MIN_IOU * union) & (classes[:, None] == other_classes)
    recall, precision = matches.any(1).mean(), matches.any(0).mean()
    return float(2 * recall * precision / (recall + precision or 1))


def _decode_detections(outputs: Outputs) -> tuple[Array, Array]:
    """Return the confident boxes of the first image as (x, y, width, height), and their classes."""
    tables = [np.asarray(each[0], np.float64) for each in outputs.values() if np.ndim(each) == 3]
    if len(tables) == 1 and 4 < len(tables[0]) < tables[0].shape[1]:
        boxes, scores = tables[0][:4].T, tables[0][4:].T
    elif len(tables) > 1 and len(tables[0]) == len(tables[1]) and 4 in (tables[0].shape[1], tables[1].shape[1]):
        scores, boxes = tables[:2] if tables[1].shape[1] == 4 else tables[1::-1]
    else:
        raise InputError(
            "--metric detection needs one output of [1, 4 + classes, boxes], or two of [1, boxes, classes] and "
            "[1, boxes, 4]. For other outputs, pass a function as compile_model(metric=)"
        )
    if scores.min() < 0 and np.mean(scores.argmax(1) == scores.shape[1] - 1) > 0.5 and scores.shape[1] > 1:
        powers = np.exp(scores - scores.max(1, keepdims=True))  # softmax logits, of which the last means no object
        scores = (powers / powers.sum(1, keepdims=True))[:, :-1]
    elif scores.min() < 0:
        scores = (1 + np.tanh(scores / 2)) / 2
    is_confident = scores.max(1) >= _MIN_CONFIDENCE
    return boxes[is_confident], scores.argmax(1)[is_confident]


METRICS: dict[str, Metric | None] = {"cosine": None, "top1": compute_top1_agreement, "detection": compute_detection_f1}
