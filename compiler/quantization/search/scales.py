"""Selects the regions to equalize, and the scale of each of their channels."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from compiler.quantization.search.candidate import Candidate
from compiler.quantization.search.tradeoff import MIN_ESTIMATED_GAIN, Goal
from passes import Pass
from passes.quantization.channel_scales import ScaleRegion, find_gate, find_scale_regions
from passes.quantization.equalization import EqualizeChannels, SplitGates, build_split_activation
from patterns import Array, Op, Tensor

_NORM_ORDER = 8  # of the norm that stands for the maximum over channels
_ITERATION_COUNT = 12
_POWERS = (0, 0.2, 0.4, 0.6, 0.8, 1)
_PEAK_SIZE = 6  # the positions of a channel that saturate together
_MIN_RANGE_FRACTION = 1 / 256
_GATE_SATURATION = 6.0  # the output of a gated activation is about zero below the negative of this
_MIN_GAIN_FRACTION = 0.2  # of the error of a region


@dataclass(frozen=True)
class _RegionChoice:
    region: ScaleRegion
    factors: Array
    gain: float
    added_us: float


def select_equalization(candidate: Candidate, goal: Goal) -> list[Pass]:
    """Return the passes that equalize the regions whose estimated gain justifies their latency."""
    sensitivity, context = candidate.sensitivity, candidate.context
    errors: defaultdict[Tensor, float] = defaultdict(float)
    for quantizer, error in sensitivity.rounding_errors.items():
        errors[quantizer.tensor] += error
    remaining = total_error = sum(errors.values())
    editable = {op.name for layer in candidate.annotation.layers for op in layer.ops}
    choices = []
    for region in find_scale_regions(candidate.model.graph, editable):
        region_error = sum(errors[tensor] for tensor in region.channels)
        if region_error > 0 and not (region.gated_activations and SplitGates.name in context.options.skip):
            factors, gain = _optimize_factors(candidate, region, errors)
            if gain > max(_MIN_GAIN_FRACTION * region_error, 0):
                added_us = sum(_estimate_split(candidate, op) for op in region.gated_activations)
                choices.append(_RegionChoice(region, factors, gain, added_us))
    scales, gates, available_us = dict[str, Array](), list[str](), goal.max_us - goal.int8_us
    for choice in sorted(choices, key=lambda each: each.added_us / each.gain):
        if choice.added_us <= max(available_us, 0) and goal.is_worthwhile(choice.gain, remaining, choice.added_us):
            scales |= {tensor.name: choice.factors[indices] for tensor, indices in choice.region.channels.items()}
            gates += [op.name for op in choice.region.gated_activations]
            remaining, available_us = remaining - choice.gain, available_us - choice.added_us
    if remaining > total_error * (1 - MIN_ESTIMATED_GAIN):
        return []
    return [*[SplitGates(gates, context.target.cost)] * bool(gates), *[EqualizeChannels(scales)] * bool(scales)]


def _estimate_split(candidate: Candidate, activation: Op) -> float:
    """Return the latency that splitting the gate of `activation` adds."""
    builder, cost = candidate.editor.create_builder(), candidate.context.target.cost
    build_split_activation(builder, activation, cost)
    split_us = cost.estimate_group(list(map(Op, builder.nodes)))
    builder.keep_only(())
    layer = candidate.annotation.producers[activation.output]
    return max(split_us - sum(candidate.node_latencies.get(op.name, 0) for op in layer.ops), 0)


def _optimize_factors(candidate: Candidate, region: ScaleRegion, errors: Mapping[Tensor, float]) -> tuple[Array, float]:
    """Return the factor of each scale index of `region`, and the estimated error that they remove.

    An amplified channel saturates on inputs that exceed its calibrated range. So the factors are raised to the power
    that is best when each half of the samples is tested against the factors and thresholds of the other half.
    """
    tensors = [tensor for tensor in region.channels if errors[tensor] > 0]
    gate_inputs = {gate[0] for gate in map(find_gate, region.gated_activations) if gate}
    gains, peak_gains = np.zeros((2, len(tensors), region.scale_count))
    halves = np.zeros((2, *gains.shape))
    for row, tensor in enumerate(tensors):
        np.add.at(gains[row], region.channels[tensor], candidate.sensitivity.active_gains[tensor.name])
        np.add.at(peak_gains[row], region.channels[tensor], candidate.sensitivity.channel_gains[tensor.name])
        for half, measured in zip(halves, candidate.half_ranges):
            low, high = measured.get(tensor.name, candidate.ranges[tensor.name])
            if tensor in gate_inputs and tensor.name in candidate.clippable_tensors:
                low = np.maximum(low, -_GATE_SATURATION)
            np.maximum.at(half[row], region.channels[tensor], np.maximum(-low, high))
    if not (np.isfinite(gains).all() and gains.any(1).all() and halves.any(2).all()):
        return np.ones(region.scale_count), 0.0
    halves = np.maximum(halves, halves.max(2, keepdims=True) * _MIN_RANGE_FRACTION)
    gains += gains.mean(1, keepdims=True) * _MIN_RANGE_FRACTION**2
    ranges = halves.max(0)
    divisors, *half_divisors = (_fit_divisors(each, gains) for each in (ranges, *halves))
    thresholds = np.array([np.abs(candidate.ranges[tensor.name]).max() for tensor in tensors], np.float64)
    weights = np.array([errors[tensor] for tensor in tensors]) / (thresholds**2 * gains.sum(1))
    position_counts = np.array([tensor.size // tensor.shape[1] for tensor in tensors])
    peak_gains *= (np.minimum(position_counts, _PEAK_SIZE) / position_counts)[:, None]

    def estimate_error(power: float) -> float:
        error = weights @ ((ranges / divisors**power).max(1) ** 2 * (gains @ divisors ** (2 * power)))
        for fitted, tested, each in zip(halves, halves[::-1], half_divisors):
            excess = tested - (fitted / each**power).max(1, keepdims=True) * each**power
            error += (peak_gains * excess.clip(0) ** 2).sum() / len(candidate.context.samples)
        return float(error)

    power = min(_POWERS, key=estimate_error)
    rounding_error = weights @ (ranges.max(1) ** 2 * gains.sum(1))
    gain = sum(errors[tensor] for tensor in tensors) - rounding_error + estimate_error(0) - estimate_error(power)
    return divisors**-power, float(gain)


def _fit_divisors(ranges: Array, gains: Array) -> Array:
    """Return the divisors `d` that minimize the sum over rows of `max(ranges / d) ** 2 * sum(gains * d ** 2)`.

    That is the rounding error of the tensors. The maximum is replaced by a norm, which gives a fixed-point iteration.
    """
    divisors = np.ones(ranges.shape[1])
    for _ in range(_ITERATION_COUNT):
        norms, noise = np.linalg.norm(ranges / divisors, _NORM_ORDER, axis=1), gains @ divisors**2
        demand = (noise * norms**2) @ (ranges / norms[:, None]) ** _NORM_ORDER
        divisors = (demand / (norms**2 @ gains)) ** (1 / (_NORM_ORDER + 2))
        divisors = np.maximum(divisors / divisors.max(), _MIN_RANGE_FRACTION)
    return divisors
