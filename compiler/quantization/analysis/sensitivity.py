"""The output error that each quantizer causes, from one backward pass for each sample.

A random projection of the outputs is differentiated with respect to every tensor. For a perturbation `e` of a tensor
with the gradient `g`, the square of `sum(g * e)` estimates the squared change of the outputs. Errors are in the unit
of `Measurement.error`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.quantization.analysis.gradients import backpropagate, create_random_signs
from compiler.quantization.annotation import ActivationQuantizer, QuantizerAnnotation, WeightQuantizer
from compiler.quantization.calibration.samples import Feeds
from compiler.quantization.calibration.segments import SegmentedModel
from compiler.quantization.parameters import QuantizationParams
from patterns import Array, Op, Tensor

CLIP_FRACTIONS = 2 ** -(np.arange(21) / 4)  # the candidate thresholds, relative to the calibrated one
_MAX_CLIP_RATIO = 6  # of the greatest positive value to the least threshold


class Sensitivity:
    """Mean errors over the samples of `measure_samples`. Consumers that share a quantizer have one error together."""

    def __init__(
        self,
        model: ir.Model,
        annotation: QuantizerAnnotation,
        params: Mapping[ActivationQuantizer, QuantizationParams],
        clippable_maxima: Mapping[str, float],
    ) -> None:
        self._rounding_sums: defaultdict[ActivationQuantizer, Any] = defaultdict(float)
        self.rounding_errors: dict[ActivationQuantizer, float] = {}
        self.weight_errors: defaultdict[WeightQuantizer, float] = defaultdict(float)
        self._clipping_sums: defaultdict[str, Any] = defaultdict(float)
        self.clipping_errors: dict[str, Array] = {}  # for each of `CLIP_FRACTIONS`
        self.channel_gains: defaultdict[str, Any] = defaultdict(float)  # the error per unit of noise variance
        self.active_gains: defaultdict[str, Any] = defaultdict(float)  # the same, without the zeros, which are exact
        self.thresholds = {q.range_name: float(p.bounds[1]) for q, p in params.items()}
        self._model, self._params, self._clippable_maxima = model, params, clippable_maxima
        self._quantizers: dict[tuple[Op, Tensor], ActivationQuantizer] = {}
        self._weights: defaultdict[Op, list[WeightQuantizer]] = defaultdict(list)
        self._weight_noise: dict[WeightQuantizer, Array] = {}
        self._output_quantizers = {q.tensor: q for q in params if q.is_output}
        representatives: dict[tuple[Tensor, bool], ActivationQuantizer] = {}
        for layer in annotation.layers:
            for quantizer in layer.activations:
                representative = representatives.setdefault((quantizer.tensor, quantizer.supports_int16), quantizer)
                self._quantizers |= {(op, quantizer.tensor): representative for op in quantizer.consumers}
            for weight in layer.weights:
                self._weights[weight.consumer].append(weight)

    def measure_samples(
        self,
        segments: SegmentedModel,
        samples: Sequence[Feeds],
        output_norms: Mapping[str, float],
        progress: Callable[[str], None],
    ) -> None:
        """Add the errors on `samples`. `output_norms` has the norm by which the error of each output is divided."""
        self._sample_weight = 1 / len(samples)
        seeds = dict(_find_seeds(self._model, output_norms))
        for index, feeds in enumerate(samples):
            progress(f"measuring sensitivity: sample {index + 1} of {len(samples)}")
            pending: defaultdict[Tensor, dict[ActivationQuantizer | None, Array]] = defaultdict(dict)
            with np.errstate(all="ignore"):
                for position, (op, tensors) in enumerate(segments.iterate_backward(feeds)):
                    for tensor in (tensor for tensor in op.outputs if tensor in seeds):
                        value = tensors[tensor.name]
                        norm = (seeds[tensor] or np.linalg.norm(value) or 1) * np.sqrt(len(seeds))
                        signs = create_random_signs(value.shape, index << 20 | position) / np.float32(norm)
                        _accumulate(pending[tensor], self._output_quantizers.get(tensor), signs)
                    self._visit_node(op, tensors, pending)
                for tensor in map(Tensor, self._model.graph.inputs):
                    self._visit_tensor(tensor, feeds.get(tensor.name), pending.pop(tensor, {}))
        self.rounding_errors = {quantizer: float(sums.max()) for quantizer, sums in self._rounding_sums.items()}
        self.clipping_errors = {name: sums.max(0) for name, sums in self._clipping_sums.items()}

    def _visit_node(self, op: Op, tensors: Mapping[str, Any], pending: defaultdict[Tensor, Any]) -> None:
        outputs = [tensors.get(tensor.name) for tensor in op.outputs]
        gradients = [self._visit_tensor(t, value, pending.pop(t, {})) for t, value in zip(op.outputs, outputs)]
        if all(gradient is None for gradient in gradients) or not op.inputs:
            return
        inputs: list[Any] = [
            t and (t.array if t.value.const_value is not None else tensors.get(t.name)) for t in op.slots
        ]
        for weight in self._weights.get(op, ()):
            self.weight_errors[weight] += self._sample_weight * self._estimate_weight_error(
                weight, inputs, gradients[0]
            )
        for tensor, value, gradient in zip(op.slots, inputs, backpropagate(op, inputs, outputs, gradients)):
            if tensor and gradient is not None and not tensor.is_constant and value.dtype == np.float32:
                _accumulate(pending[tensor], self._quantizers.get((op, tensor)), gradient)

    def _visit_tensor(self, tensor: Tensor, x: Any, parts: Mapping[ActivationQuantizer | None, Array]) -> Array | None:
        """Record the errors of the quantizers of `tensor`, and return the sum of its gradients in `parts`."""
        total = None
        for quantizer, gradient in parts.items():
            if not np.isfinite(gradient.sum()):
                gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
            if quantizer and x.size:
                rows, g, params = _split_channels(x), _split_channels(gradient), self._params[quantizer]
                noise = np.rint(np.clip(rows, *params.bounds) / params.scale) * params.scale - rows
                terms = np.nan_to_num(_sum_products(g, noise), posinf=0, neginf=0)
                self._rounding_sums[quantizer] += self._sample_weight * _square_terms(terms)
                if tensor.is_static:
                    self.channel_gains[tensor.name] += self._sample_weight * _sum_products(g, g)
                    self.active_gains[tensor.name] += self._sample_weight * _sum_products(g * (rows != 0), g)
            total = gradient if total is None else total + gradient
        if total is not None and tensor.name in self._clippable_maxima and x.size:
            errors = _compute_clipping_errors(
                x, total, self.thresholds[tensor.name], self._clippable_maxima[tensor.name]
            )
            self._clipping_sums[tensor.name] += self._sample_weight * errors
        return total

    def _estimate_weight_error(self, quantizer: WeightQuantizer, inputs: Sequence[Any], gradient: Any) -> float:
        """Return the error of rounding a weight, as if the rounding errors were independent."""
        op, weight = quantizer.consumer, quantizer.tensor.array
        if quantizer not in self._weight_noise:
            noise = np.square(QuantizationParams.for_weight(weight, quantizer.axis, 8).fake_quantize(weight) - weight)
            is_conv = op.type == "Conv"
            self._weight_noise[quantizer] = noise.reshape(len(weight), -1).sum(1) if is_conv else np.nanmean(noise)
        noise, g = self._weight_noise[quantizer], _split_channels(gradient)
        x = _split_channels(inputs[1] if inputs[0] is weight else inputs[0])
        gains, powers = _sum_products(g, g), _sum_products(x, x) / (x.size // x.shape[1])
        if op.type == "Conv":
            error = (gains * noise).reshape(op.group, -1).sum(1) @ powers.reshape(op.group, -1).mean(1)
        else:
            term_count = 1 if quantizer.axis is None else weight.size // weight.shape[quantizer.axis]
            error = gains.sum() * noise * term_count * (1 if op.type in ("Add", "Sub") else powers.mean())
        return float(error) if np.isfinite(error) else 0.0


def _find_seeds(model: ir.Model, output_norms: Mapping[str, float]) -> Iterator[tuple[Tensor, float | None]]:
    """Yield the float32 outputs with their norms. Without any, yield the last float32 tensors before the outputs."""
    outputs = list(map(Tensor, model.graph.outputs))
    if floats := [tensor for tensor in outputs if tensor.value.dtype == ir.DataType.FLOAT]:
        yield from ((tensor, output_norms.get(tensor.name)) for tensor in floats)
        return
    visited = set(outputs)
    while outputs:
        if (tensor := outputs.pop()).value.dtype == ir.DataType.FLOAT:
            yield tensor, None
        elif producer := tensor.producer:
            outputs += [each for each in producer.inputs if each not in visited]
            visited.update(producer.inputs)


def _accumulate(parts: dict[Any, Array], key: object, gradient: Array) -> None:
    parts[key] = parts[key] + gradient if key in parts else gradient


def _split_channels(array: Array) -> Array:
    """Return `array` in the shape [batch, channels, positions]."""
    return np.reshape(array, (*(*np.shape(array), 1, 1)[:2], -1))


def _sum_products(first: Array, second: Array) -> Array:
    """Return the inner product of each channel of two results of `_split_channels`."""
    return np.asarray(np.einsum("ncp,ncp->c", first, second))


def _square_terms(terms: Array) -> Array:
    """Return two estimates of an error from its `terms`, which have one entry for each channel on their last axis.

    The first has less variance, but assumes independent channels. Callers take the greater of the two means.
    """
    terms = terms.astype(np.float64)
    return np.stack([np.square(terms).sum(-1), np.square(terms.sum(-1))])


def _compute_clipping_errors(x: Array, gradient: Array, threshold: float, high: float) -> Array:
    """Return the error of clipping `x` at each of `CLIP_FRACTIONS` of `threshold`. `high` is its calibrated maximum."""
    rows = _split_channels(x)
    min_threshold = max(threshold * CLIP_FRACTIONS[-1], min(high, threshold) / _MAX_CLIP_RATIO)
    indices = np.flatnonzero(np.abs(rows) > np.float32(min_threshold))
    values = rows.ravel()[indices]
    magnitudes, slopes = np.abs(values), gradient.ravel()[indices] * np.sign(values)
    channel_count, level_count = rows.shape[1], len(CLIP_FRACTIONS)
    # Sum each channel's terms by the first threshold that clips them.
    levels = np.ceil(np.log2(threshold / magnitudes) / -np.log2(CLIP_FRACTIONS[1])).clip(0, level_count - 1)
    bins = levels.astype(np.intp) * channel_count + indices // rows.shape[2] % channel_count
    moments, weights = (
        np.bincount(bins, terms, level_count * channel_count).reshape(level_count, -1).cumsum(0)
        for terms in (slopes * magnitudes, slopes)
    )
    errors = _square_terms(moments - threshold * CLIP_FRACTIONS[:, None] * weights)
    return np.where(np.isfinite(errors) & (threshold * CLIP_FRACTIONS >= min_threshold), errors, np.inf)
