"""Orders the layers to promote from int8 by the estimated error that they remove for each microsecond."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from compiler.quantization.annotation import QuantizedLayer, Quantizer, QuantizerAnnotation
from compiler.quantization.parameters import compute_activation_params
from compiler.quantization.search.candidate import Candidate
from compiler.quantization.search.tradeoff import Goal
from patterns import Tensor

_MIN_PROMOTION_US = 1e-3
_MAX_WIDENING = 16.0
_PROHIBITIVE_ERROR = 1e6


def find_widened_ranges(candidate: Candidate) -> dict[QuantizedLayer, float]:
    """Return the factor by which the vendor's tool would widen the output range of each layer that reads int16."""
    annotation, thresholds = candidate.annotation, candidate.sensitivity.thresholds
    if not annotation.spec.int16_conv_widens_range:
        return {}
    params = compute_activation_params(annotation, candidate.ranges, annotation.assign_bit_widths(annotation.layers))
    factors = {q.range_name: float(p.bounds[1]) / thresholds[q.range_name] for q, p in params.items()}
    convs = (layer for layer in annotation.layers if layer.ops[0].type == "Conv")
    return {layer: factors.get(layer.ops[-1].output.name, 1.0) for layer in convs}


def order_promotions(
    annotation: QuantizerAnnotation,
    errors: Mapping[Quantizer, float],
    costs: Mapping[QuantizedLayer, float],
    required: Collection[QuantizedLayer],
    widening: Mapping[QuantizedLayer, float],
    goal: Goal,
    available_us: float,
) -> list[list[str]]:
    """Return groups of node names to promote after `required`, the best first, that fit in `available_us` together."""
    consumers: defaultdict[Tensor, list[QuantizedLayer]] = defaultdict(list)
    tensor_errors: defaultdict[Tensor, float] = defaultdict(float)
    has_int16 = annotation.spec.supports_int16
    for layer in filter(annotation.can_promote, annotation.layers):
        for quantizer in layer.activations:
            if not has_int16 or annotation.can_use_int16(quantizer):
                consumers[quantizer.tensor].append(layer)
                tensor_errors[quantizer.tensor] += errors.get(quantizer, 0)
    promoted = annotation.expand_promotion(required)
    range_errors: defaultdict[str, float] = defaultdict(float)
    for quantizer in (quantizer for layer in annotation.layers for quantizer in layer.activations):
        range_errors[quantizer.range_name] += errors.get(quantizer, 0)
    for layer, factor in widening.items():
        output_error = range_errors[layer.ops[-1].output.name] * max(factor**2 - 1, 0)
        for quantizer in layer.activations:
            tensor_errors[quantizer.tensor] -= output_error if factor < _MAX_WIDENING else _PROHIBITIVE_ERROR
    groups = [annotation.expand_promotion(layers) for layers in consumers.values()]
    pending_errors = {
        tensor: error for tensor, error in tensor_errors.items() if not promoted.intersection(consumers[tensor])
    }

    def evaluate_group(index: int) -> tuple[float, float]:
        """Return the gain and the added latency of the part of a group that is not promoted yet."""
        layers = groups[index] - promoted
        tensors = {q.tensor for layer in (layers if has_int16 else ()) for q in layer.activations} | {keys[index]}
        weights = [w for layer in layers for w in layer.weights if w.supports_int16 or not has_int16]
        gain = math.fsum([*(pending_errors.get(t, 0) for t in tensors), *(errors.get(w, 0) for w in weights)])
        return gain * bool(layers), max(math.fsum(costs[layer] for layer in layers), _MIN_PROMOTION_US)

    keys, order, remaining = list(consumers), [], sum(errors.values())
    remaining -= sum(max(error, 0) for tensor, error in tensor_errors.items() if tensor not in pending_errors)
    heap = sorted((-gain / cost, index) for index, (gain, cost) in enumerate(map(evaluate_group, range(len(groups)))))
    while heap:
        priority, index = heapq.heappop(heap)
        gain, cost = evaluate_group(index)
        if -gain / cost > priority:  # an earlier group has taken part of its gain
            heapq.heappush(heap, (-gain / cost, index))
        elif cost <= available_us and goal.is_worthwhile(gain, remaining, cost):
            order.append(sorted(op.name for layer in groups[index] - promoted for op in layer.ops))
            for tensor in (keys[index], *(q.tensor for layer in groups[index] for q in layer.activations if has_int16)):
                pending_errors.pop(tensor, None)
            promoted |= groups[index]
            remaining, available_us = remaining - gain, available_us - cost
    return order
