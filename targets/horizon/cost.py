"""The BPU's linear cost model. `benchmarks/fit_bpu.py` fits its coefficients to the vendor compiler's estimates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from patterns import Op
from patterns.semantics.schemas import RESHAPES
from targets.cost import CostModel
from targets.horizon.cost_features import CostFeatures, extract_node_features, extract_pattern_features

# Nanoseconds per unit of each cost feature.
_BAYES_E_COEFFICIENTS_NS = {
    "layers": 1120,
    "macs": 0.000367,
    "depthwise macs": 0.00155,
    "weight bytes": 0.12,
    "operand bytes": 0.754,
    "read elements": 0.0125,
    "written elements": 0.0162,
    "table elements": 0.028,
    "arithmetic elements": 0.0797,
    "reduced elements": 0.0548,
    "pooled elements": 0.0712,
    "copied elements": 0.141,
    "gathered elements": 0.223,
    "shuffled elements": 0.329,
    "moved pixels": 9.68,
    "repacked pixels": 14.8,
    "repacked elements": 0.48,
    "many-channel repacked elements": 1.09,
    "swapped elements": 0.119,
    "transposed elements": 0.627,
    "high-rank elements": 83.3,
    # Not fitted: it penalizes nodes that the vendor's compiler does not finish compiling.
    "slow-to-compile elements": 1.0,
}
# The difference between the vendor's estimates for a 640x640 input with and without a mean and scale in the yaml.
_INPUT_STAGE_NS_PER_PIXEL = 0.07
# Multiples of `int16_slowdown`, from the vendor compiler's estimates for blocks with one type of layer in int16.
_INT16_FACTORS = {"grouped Conv": 3.0, **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "MatMul"], 2.0)}
_INT16_ELEMENTWISE_FACTOR = 0.7
_REQUANTIZE_NS_PER_ELEMENT = 0.45


@dataclass(frozen=True, kw_only=True)
class BpuCost(CostModel):
    """A latency that is linear in the cost features of each node."""

    coefficients_ns: Mapping[str, float] = field(hash=False)  # by cost feature
    slowdown: float = 1.0  # relative to the device that the coefficients were fitted for
    min_relative_improvement: float = 0.1  # the vendor's scheduler changes latencies by about this fraction

    def compute_latency(self, op: Op) -> float:
        return self._compute_feature_latency(extract_node_features(op))

    def compute_pattern_latency(self, pattern: str, ops: Sequence[Op]) -> float:
        return self._compute_feature_latency(extract_pattern_features(ops))

    def compute_int16_latency(self, op: Op, int8_us: float) -> float:
        kind = "grouped Conv" if op.type == "Conv" and op.group > 1 else op.type
        latency = int8_us * self.int16_slowdown * _INT16_FACTORS.get(kind, _INT16_ELEMENTWISE_FACTOR)
        transposed = (each.output for each in op.input.consumers if each.type == "Transpose")
        if kind == "Conv" and op.input.is_static and any(c.type == "MatMul" for t in transposed for c in t.consumers):
            latency += _REQUANTIZE_NS_PER_ELEMENT * op.input.size / 1e3  # the MatMul needs an int8 copy
        return latency

    def compute_input_stage_latency(self, conv: Op) -> float:
        return self.slowdown * _INPUT_STAGE_NS_PER_PIXEL * conv.output.size / conv.output.shape[1] / 1e3

    def _compute_feature_latency(self, features: CostFeatures) -> float:
        """Return the latency of `features` in microseconds."""
        return self.slowdown * sum(self.coefficients_ns[name] * count for name, count in features.items()) / 1e3


class Bernoulli2Cost(BpuCost):
    def compute_latency(self, op: Op) -> float:
        """Return the latency of `op`. A Reshape costs two transfers, unless it is between [N, C] and [N, C, 1, 1].

        Bernoulli2 stores only rank-4 tensors, so any other Reshape runs on the CPU.
        """
        if op.type in RESHAPES and math.prod(op.input.shape[2:]) * math.prod(op.output.shape[2:]) > 1:
            return self.estimate_transfer([op.input]) + self.estimate_transfer([op.output])
        return super().compute_latency(op)


BAYES_COST = BpuCost(
    coefficients_ns=_BAYES_E_COEFFICIENTS_NS,
    macs_per_us=2e6,
    bytes_per_us=2e4,
    # The compiler converts layouts around a split into heads in ways that the cost features do not model.
    attention_cost_multiplier=3.0,
    basis="a model fitted to the vendor compiler's estimates for bayes-e",
)
BERNOULLI2_COST = Bernoulli2Cost(
    coefficients_ns=_BAYES_E_COEFFICIENTS_NS,
    macs_per_us=3e5,
    bytes_per_us=4e3,
    slowdown=5.6,
    basis="the bayes-e model, scaled by the two devices' latency ratio on one Conv",
)
