"""Selects the clipping threshold of each tensor."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from compiler.quantization.analysis.sensitivity import CLIP_FRACTIONS
from compiler.quantization.search.candidate import Candidate
from patterns import Tensor
from patterns.semantics.schemas import POINTWISE

_CLIPPING_ERROR_FACTOR = 3  # unseen inputs exceed a threshold further than the calibration samples do
_MIN_GAIN_FRACTION = 0.15
_MIN_NONLINEAR_THRESHOLD = 5.0  # gradients miss the cost of moving a saturated input of an activation to its slope


class Threshold(NamedTuple):
    value: float
    error_fraction: float  # the estimated error with the threshold, relative to that without


def select_thresholds(candidate: Candidate) -> dict[str, Threshold]:
    """Return, by tensor name, the thresholds that minimize the estimated sum of rounding and clipping errors."""
    sensitivity, thresholds = candidate.sensitivity, {}
    rounding_errors: defaultdict[str, float] = defaultdict(float)
    for quantizer, error in sensitivity.rounding_errors.items():
        rounding_errors[quantizer.range_name] += error
    for name, clipping_errors in sensitivity.clipping_errors.items():
        if rounding_errors[name] > 0:
            values = sensitivity.thresholds[name] * CLIP_FRACTIONS
            fractions = CLIP_FRACTIONS**2 + _CLIPPING_ERROR_FACTOR * clipping_errors / rounding_errors[name]
            fractions[values < _get_min_threshold(candidate.clippable_tensors[name])] = np.inf
            if fractions[best := fractions.argmin()] < 1 - _MIN_GAIN_FRACTION:
                thresholds[name] = Threshold(float(np.float32(values[best])), float(fractions[best]))
    return thresholds


def _get_min_threshold(tensor: Tensor) -> float:
    """Return the least threshold at which the consumers of `tensor` still saturate."""
    types = {op.type for op in tensor.consumers}
    if "Exp" in types:  # the clipped terms of a softmax add up
        return _MIN_NONLINEAR_THRESHOLD + math.log(max(tensor.shape))
    return _MIN_NONLINEAR_THRESHOLD if types & (POINTWISE - {"Reciprocal", "Sqrt"} | {"Div"}) else 0.0
