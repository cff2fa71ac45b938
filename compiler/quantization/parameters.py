"""The scale and zero point of a quantized tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from compiler.quantization.annotation import ActivationQuantizer, Quantizer, QuantizerAnnotation
from compiler.quantization.calibration.ranges import require_ranges
from patterns import Array, Op
from targets.quantization import QuantizationSpec, Range

_MIN_SCALE = 1e-30  # for a tensor that is always zero
_MAX_MAGNITUDE = 1e38  # so that the largest quantized value is still a finite float32


@dataclass(frozen=True)
class QuantizationParams:
    """A real value is `scale * (q - zero_point)`, where q has the type of `zero_point`. Per index of `axis`, if any."""

    scale: Array
    zero_point: Array
    axis: int | None = None

    @classmethod
    def for_activation(cls, low: float, high: float, spec: QuantizationSpec, bits: int) -> "QuantizationParams":
        """Return the per-tensor parameters that cover `low`, `high` and zero."""
        low, high = min(low, 0), max(high, 0)
        if spec.symmetric or bits > 8:
            return cls._create_symmetric(np.array(max(-low, high)), bits, None)
        scale = max((high - low) / 255, _MIN_SCALE)
        return cls(np.array(scale, np.float32), np.array(round(-low / scale), np.uint8))

    @classmethod
    def for_weight(cls, weight: Array, axis: int | None, bits: int) -> "QuantizationParams":
        """Return the symmetric parameters that cover the finite values of `weight`."""
        other_axes = tuple(other for other in range(weight.ndim) if other != axis)
        return cls._create_symmetric(np.abs(weight).max(other_axes, where=np.isfinite(weight), initial=0), bits, axis)

    @classmethod
    def _create_symmetric(cls, magnitude: Array, bits: int, axis: int | None) -> "QuantizationParams":
        scale = np.maximum(np.minimum(magnitude, _MAX_MAGNITUDE) / (2 ** (bits - 1) - 1), _MIN_SCALE)
        return cls(np.asarray(scale, np.float32), np.zeros(scale.shape, f"int{bits}"), axis)

    @property
    def bounds(self) -> list[Array]:
        """The least and the greatest representable value."""
        limits = np.iinfo(self.zero_point.dtype)
        return [np.asarray(self.scale * (q - self.zero_point.astype(np.float32))) for q in (limits.min, limits.max)]

    def quantize(self, array: Array) -> Array:
        """Return the nearest quantized values of `array`, with saturation."""
        limits = np.iinfo(self.zero_point.dtype)
        with np.errstate(over="ignore"):
            nearest = np.rint(array / self._broadcast(self.scale, array)) + self._broadcast(self.zero_point, array)
        return np.asarray(np.clip(nearest, limits.min, limits.max), self.zero_point.dtype)

    def fake_quantize(self, array: Array) -> Array:
        """Return `array` after quantization and dequantization."""
        centered = self.quantize(array).astype(np.float32) - self._broadcast(self.zero_point, array)
        return np.asarray(centered * self._broadcast(self.scale, array))

    def _broadcast(self, parameter: Array, array: Array) -> Array:
        return parameter.reshape([-1 if axis == self.axis else 1 for axis in range(array.ndim)])


def compute_activation_params(
    annotation: QuantizerAnnotation, ranges: Mapping[str, Range], bit_widths: Mapping[Quantizer, int]
) -> dict[ActivationQuantizer, QuantizationParams]:
    """Return the parameters that the vendor's tool derives from `ranges` for each activation quantizer."""
    require_ranges(ranges, annotation.range_names)
    spec, params = annotation.spec, {}
    min_thresholds: dict[str, float] = {}
    max_thresholds: dict[str, float] = {}
    for layer in annotation.layers:
        op = layer.ops[0]
        for quantizer in layer.activations:
            name, bits = quantizer.range_name, bit_widths[quantizer]
            limit = max_thresholds.get(name, math.inf)
            is_input = not quantizer.is_output and op in quantizer.consumers
            if spec.saturates_gates and is_input and quantizer.tensor.has_one_consumer and len(layer.ops) == 1:
                limit = min(limit, _compute_saturation_threshold(op, bits))
                if op.type == "Sigmoid":
                    max_thresholds[op.output.name] = 1 / (1 + math.exp(-limit))
            low, high = max(float(ranges[name][0].min()), -limit), min(float(ranges[name][1].max()), limit)
            high = max(high, min_thresholds.get(name, 0))
            params[quantizer] = QuantizationParams.for_activation(low, high, spec, bits)
            if spec.int16_conv_widens_range and is_input and bits == 16 and op.type == "Conv" and layer.weights:
                max_weight = float(np.abs(layer.weights[0].tensor.array).max())
                min_thresholds[layer.ops[-1].output.name] = max(-low, high) * max_weight
    return params


def _compute_saturation_threshold(op: Op, bits: int) -> float:
    """Return the input magnitude beyond which the quantized output of `op` is constant, or infinity."""
    if op.type == "Sigmoid":  # the least quantized input is the first whose output rounds to zero
        return math.log(2**bits - 1) * (1 - 2.0 ** (1 - bits))
    if op.type == "HardSigmoid" and op.alpha:
        return float(max(abs(op.beta), abs(1 - op.beta)) / abs(op.alpha))
    return math.inf
