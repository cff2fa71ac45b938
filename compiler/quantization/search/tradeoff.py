"""The order in which the search spends latency, and when it stops."""

from dataclasses import dataclass

from compiler.options import Options
from compiler.quantization.metrics import Measurement

MIN_ESTIMATED_GAIN = 0.08  # the fraction of the error that a pass must promise, to be worth measuring
_DEFAULT_MAX_ERROR = 0.002
_DEFAULT_MAX_SLOWDOWN = 1.38
_MIN_LATENCY_ALLOWANCE_US = 20.0
_ACCURACY_MARGIN = 0.25  # the fraction of the allowed loss of cosine that is kept for the sampling error
_DEFAULT_MAX_PROMOTION_FRACTION = 0.28  # of the int8 latency. The cost of int16 is the least certain estimate


@dataclass(frozen=True)
class Goal:
    """The accuracy to reach within `max_us`. With `is_required`, no gain is too small to pay for."""

    min_score: float
    max_error: float
    int8_us: float
    max_us: float
    is_required: bool

    @classmethod
    def from_options(cls, options: Options, int8_us: float) -> "Goal":
        """Return the goal of `options` for a model whose latency in int8 is `int8_us`."""
        score = options.min_accuracy
        score += _ACCURACY_MARGIN * (1 - score) * (options.metric == "cosine")
        if options.accuracy is not None or options.require_accuracy:
            return cls(score, float("inf"), int8_us, options.max_latency or float("inf"), is_required=True)
        default_us = max(int8_us * _DEFAULT_MAX_SLOWDOWN, int8_us + _MIN_LATENCY_ALLOWANCE_US)
        return cls(score, _DEFAULT_MAX_ERROR, int8_us, options.max_latency or default_us, bool(options.max_latency))

    def is_met(self, measurement: Measurement) -> bool:
        return measurement.score >= self.min_score and measurement.error <= self.max_error

    def is_worthwhile(self, gain: float, remaining_error: float, added_us: float) -> bool:
        """Return whether removing `gain` of `remaining_error` for `added_us` lowers the product of the two."""
        return gain > 0 and (self.is_required or gain * self.int8_us >= added_us * (remaining_error - gain))

    def get_promotion_budget(self, current_us: float) -> float:
        """Return the latency that promotions may add to a model that takes `current_us`."""
        default_us = max(self.int8_us * _DEFAULT_MAX_PROMOTION_FRACTION, _MIN_LATENCY_ALLOWANCE_US)
        return min(self.max_us - current_us, float("inf") if self.is_required else default_us)
