"""The search: each step is proposed from gradients, and kept only if it lowers the error on the evaluation samples."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from compiler.quantization.accuracy import LayerSensitivity, SearchStep
from compiler.quantization.annotation import Quantizer
from compiler.quantization.heuristics import find_box_decoding
from compiler.quantization.metrics import Measurement
from compiler.quantization.search.candidate import Candidate
from compiler.quantization.search.promotions import find_widened_ranges, order_promotions
from compiler.quantization.search.scales import select_equalization
from compiler.quantization.search.thresholds import Threshold, select_thresholds
from compiler.quantization.search.tradeoff import MIN_ESTIMATED_GAIN, Goal
from compiler.quantization.search.weights import round_weights
from passes import ClipActivations, EqualizeChannels, Pass, RoundWeights
from patterns import Tensor
from targets import ExecutionPlan

_MIN_USABLE_COSINE = 0.9  # below it, the default latency limit does not apply
_UNLIMITED_ERROR_FRACTION = 0.5  # the part of the error that may remain, to justify exceeding that limit
_MAX_PREFIX_COUNT = 15  # so that a bisection takes four measurements
_MIN_IMPROVEMENT = 0.02  # of the error


class Tuner:
    """`run_search` leaves its choice in `best` and `promoted_nodes`, and what it measured in `steps`."""

    def __init__(self, initial: Candidate) -> None:
        self.best = self._analyzed = initial
        self._context, self._options = initial.context, initial.context.options
        self.goal = Goal.from_options(self._options, self._estimate_latency(initial))
        # Coordinates are so much larger than the scores beside them that no output error detects lost scores.
        self._required = find_box_decoding(initial.model) if self._context.spec.supports_int16 else set()
        self.promoted_nodes = set(self._required)
        self.steps: list[SearchStep] = []

    def run_search(self) -> None:
        """Apply the steps in order of their effect, until the goal is met."""
        self._record_step("int8", 0, self.best, (), accepted=True)
        if self._is_enabled(EqualizeChannels) and not self._is_goal_met():
            passes = select_equalization(self.best, self.goal)
            count = sum(len(each.scales) for each in passes if isinstance(each, EqualizeChannels))
            self._try_passes(passes, count, changes_values=False)
        self._analyzed = self.best
        if self._is_goal_met():
            return
        thresholds = select_thresholds(self.best) if self._is_enabled(ClipActivations) else {}
        order = self._order_promotions(thresholds, self.goal)
        # Values change only where the layers are planned to stay in int8. An explicit goal may need few of `order`.
        planned = self._order_promotions(thresholds, replace(self.goal, is_required=False))
        self.promoted_nodes.update(*planned if self._context.spec.supports_int16 else ())
        if self.promoted_nodes != self._required:
            self._record_step("int16", len(self.promoted_nodes), self.best, self.promoted_nodes, accepted=False)
        self._clip_activations(thresholds)
        if self._is_enabled(RoundWeights) and not self._is_goal_met(self._required):
            parameters = round_weights(self.best, self.promoted_nodes)
            self._try_passes([RoundWeights(parameters)] * bool(parameters), len(parameters), keeps_ranges=True)
        self._select_promotions(order, self.goal, max_error=math.inf)
        limited = self.best.measure_accuracy(self.promoted_nodes)
        if limited.cosine < _MIN_USABLE_COSINE and not self.goal.is_required:
            goal = replace(self.goal, max_error=math.inf, max_us=math.inf, is_required=True)
            self._select_promotions(
                self._order_promotions(thresholds, goal), goal, limited.error * _UNLIMITED_ERROR_FRACTION
            )

    def rank_layers(self) -> list[LayerSensitivity]:
        """Return the layers that have a quantizer, the most sensitive first."""
        errors, layers = self._estimate_errors({}), self._analyzed.annotation.layers
        tensor_errors: defaultdict[Tensor, float] = defaultdict(float)
        for quantizer in (quantizer for layer in layers for quantizer in layer.activations):
            tensor_errors[quantizer.tensor] += errors.get(quantizer, 0)
        use_counts = Counter(quantizer.tensor for layer in layers for quantizer in layer.activations)
        int8 = self.steps[0]
        cosine_loss_per_error = (
            (1 - int8.cosine) / int8.error if 0 < int8.error < float("inf") and int8.cosine < 1 else 0.5
        )
        ranked = [
            LayerSensitivity(
                layer.name,
                layer.kind,
                [quantizer.tensor.name for quantizer in layer.activations],
                cosine_loss_per_error
                * sum(
                    [
                        *(tensor_errors[q.tensor] for q in layer.activations),
                        *(errors.get(w, 0.0) for w in layer.weights),
                    ]
                ),
                all(use_counts[quantizer.tensor] == 1 for quantizer in layer.activations),
                layer.name in self.promoted_nodes,
            )
            for layer in layers
            if layer.activations or layer.weights
        ]
        return sorted(ranked, key=lambda layer: -layer.error)

    def _is_enabled(self, pass_type: type[Pass]) -> bool:
        """Return whether a pass may run. Given ranges describe the model as it is."""
        return pass_type.name not in self._options.skip and not self._options.ranges

    def _is_goal_met(self, promoted_nodes: Collection[str] | None = None) -> bool:
        nodes = self.promoted_nodes if promoted_nodes is None else promoted_nodes
        return self.goal.is_met(self.best.measure_accuracy(nodes))

    def _estimate_latency(self, candidate: Candidate, promoted_nodes: Collection[str] = ()) -> float:
        promoted = candidate.annotation.expand_promotion(candidate.annotation.find_layers(promoted_nodes))
        return candidate.int8_us + math.fsum(candidate.promotion_costs[layer] for layer in promoted)

    def _record_step(
        self,
        name: str,
        count: int,
        candidate: Candidate,
        nodes: Collection[str],
        accepted: bool,
        changes_values: bool = False,
    ) -> None:
        found, latency = candidate.measure_accuracy(nodes), self._estimate_latency(candidate, nodes)
        self.steps.append(
            SearchStep(name, count, changes_values, accepted, latency, found.cosine, found.error, found.score)
        )

    def _try_passes(
        self, passes: Sequence[Pass], count: int, *, changes_values: bool = True, keeps_ranges: bool = False
    ) -> None:
        """Make the result of `passes` the best candidate if it is more accurate, and is offloaded as fully."""
        if not passes:
            return
        nodes, previous = self.promoted_nodes, self.best
        max_error = previous.measure_accuracy(nodes).error * (1 - _MIN_IMPROVEMENT)
        previous.release_sessions()
        candidate = previous.apply_passes(passes, previous.ranges if keeps_ranges else None)
        if _count_host_work(candidate.plan) <= _count_host_work(previous.plan):
            accepted = candidate.measure_accuracy(nodes).error < max_error
            self._record_step(passes[-1].name, count, candidate, nodes, accepted, changes_values)
            self.best = candidate if accepted else previous

    def _clip_activations(self, thresholds: Mapping[str, Threshold]) -> None:
        """Try `thresholds` on the tensors that no promoted layer reads, and no promoted Conv writes."""
        promoted = self.best.annotation.find_layers(self.promoted_nodes)
        excluded = {quantizer.range_name for layer in promoted for quantizer in layer.activations}
        excluded |= {layer.ops[-1].output.name for layer in promoted if layer.ops[0].type == "Conv"}
        selected = {name: threshold for name, threshold in thresholds.items() if name not in excluded}
        bit_widths = self.best.annotation.assign_bit_widths(promoted)
        before, after = (
            sum(error for quantizer, error in self._estimate_errors(each).items() if bit_widths[quantizer] == 8)
            for each in ({}, selected)
        )
        if after < before * (1 - MIN_ESTIMATED_GAIN):
            self._try_passes([ClipActivations({name: each.value for name, each in selected.items()})], len(selected))

    def _estimate_errors(self, thresholds: Mapping[str, Threshold]) -> dict[Quantizer, float]:
        """Return the error of each int8 quantizer, if `thresholds` are applied."""
        sensitivity = self._analyzed.sensitivity
        errors: dict[Quantizer, float] = dict(sensitivity.weight_errors.items())
        for quantizer, error in sensitivity.rounding_errors.items():
            errors[quantizer] = error * thresholds.get(quantizer.range_name, Threshold(0, 1)).error_fraction
        return errors

    def _order_promotions(self, thresholds: Mapping[str, Threshold], goal: Goal) -> list[list[str]]:
        candidate = self._analyzed
        if self._options.require_offload and not self._context.spec.supports_int16:
            return []
        return order_promotions(
            candidate.annotation,
            self._estimate_errors(thresholds),
            candidate.promotion_costs,
            candidate.annotation.find_layers(self._required),
            find_widened_ranges(candidate),
            goal,
            goal.get_promotion_budget(self._estimate_latency(candidate, self._required)),
        )

    def _select_promotions(self, order: Sequence[Sequence[str]], goal: Goal, max_error: float) -> None:
        """Promote the prefix of `order` that `select_prefix` returns, unless its error exceeds `max_error`."""
        measured: dict[int, set[str]] = {}

        def measure_prefix(length: int) -> Measurement:
            return self.best.measure_accuracy(measured.setdefault(length, self._required.union(*order[:length])))

        def estimate_prefix(length: int) -> float:
            return self._estimate_latency(self.best, measured[length])

        selected = select_prefix(len(order), measure_prefix, estimate_prefix, goal)
        if measure_prefix(selected).error > max_error:
            return
        self.promoted_nodes, self.goal = measured[selected], goal
        name = "int16" if self._context.spec.supports_int16 else "host"
        for length, nodes in sorted(measured.items()):
            self._record_step(name if nodes else "int8", len(nodes), self.best, nodes, accepted=length == selected)


def select_prefix(
    count: int, measure_prefix: Callable[[int], Measurement], estimate_prefix: Callable[[int], float], goal: Goal
) -> int:
    """Return how many of `count` promotions to keep: the fewest that meet `goal`, or else all that are worthwhile.

    `measure_prefix` and `estimate_prefix` return the accuracy and the latency with a number of promotions.
    """
    if goal.is_met(measure_prefix(0)):
        return 0
    if goal.is_met(measure_prefix(count)):
        lengths = [*range(0, count, math.ceil(count / _MAX_PREFIX_COUNT)), count]
        return lengths[bisect.bisect_left(lengths, True, key=lambda length: goal.is_met(measure_prefix(length)))]
    selected = 0
    for length in count // 4, count // 2, count * 3 // 4, count:
        before, after = measure_prefix(selected).error, measure_prefix(length).error
        added_us = estimate_prefix(length) - estimate_prefix(selected)
        if after < before * (1 - _MIN_IMPROVEMENT) and goal.is_worthwhile(before - after, before, added_us):
            selected = length
    return selected


def _count_host_work(plan: ExecutionPlan) -> int:
    return len(plan.host_fallbacks) + plan.subgraph_count
