"""Latency estimates in microseconds, for fusion groups, transfers and execution plans."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from patterns import MatchFailure, Op, Tensor
from patterns.graph.views import get_used_values, is_constant
from patterns.semantics.schemas import RESHAPES
from targets.limits import is_weight
from targets.plan import ExecutionPlan, FusionGroup, HostReason


def count_multiply_adds(op: Op) -> int:
    """Return the multiply-adds of a convolution, matrix product or recurrence, and 0 for any other operator."""
    match op.type:
        case "Conv" | "DeformConv":
            return op.output.size * math.prod(op.inputs[1].shape[1:])
        case "ConvTranspose":
            return op.input.size * math.prod(op.inputs[1].shape[1:])
        case "MatMul":
            return op.output.size * op.input.shape[-1]
        case "Gemm":
            return op.output.size * op.input.shape[0 if op.transA else 1]
        case "GRU" | "LSTM" | "RNN":
            return math.prod(op.input.shape[:2]) * (op.inputs[1].size + op.inputs[2].size)
    return 0


def count_static_multiply_adds(op: Op) -> int:
    """Return `count_multiply_adds(op)`, or 0 if a shape is not static."""
    try:
        return count_multiply_adds(op)
    except MatchFailure:
        return 0


def count_moved_elements(op: Op) -> int:
    """Return the elements that `op` reads and writes, weights included. Slice and Gather read only what they write."""
    written = sum(tensor.size for tensor in op.outputs)
    return written + (written if op.type in ("Slice", "Gather") else sum(tensor.size for tensor in op.inputs))


@dataclass
class NodeEstimate:
    """The latency of one node. That of a vendor fusion pattern is assigned to its last node."""

    name: str
    op: str
    on_accelerator: bool
    microseconds: float
    multiply_adds: int
    efficiency: float  # the fraction of the accelerator's peak multiply-add rate


@dataclass
class PlanEstimate:
    """The predicted latency of an execution plan. `basis` names the source of the cost model's coefficients."""

    microseconds: float
    multiply_adds: int
    efficiency: float
    crossing_microseconds: float  # the part spent on host-device transfers
    basis: str
    layers: list[NodeEstimate]


@dataclass(frozen=True)
class CostModel:
    """A roofline over int8 data.

    Callers use the `estimate_` methods, which account for bit widths, transfers and unknown shapes. A target with
    measurements overrides the `compute_` methods, which need static shapes.
    """

    macs_per_us: float = 1e6
    bytes_per_us: float = 1e4
    layer_us: float = 2.0
    host_slowdown: float = 50.0
    int16_slowdown: float = 2.0
    crossing_us: float = 200.0
    crossing_bytes_per_us: float = 150.0  # the host also converts between float and int8
    min_relative_improvement: float = 0.02  # a smaller predicted saving does not justify an alternative
    attention_cost_multiplier: float = 1.0  # for the data movement of attention in the source layout
    basis: str = "a rough roofline, not fitted to measurements"

    def estimate_group(
        self, ops: Sequence[Op], pattern: str | None = None, *, bits: int = 8, on_host: bool = False, unknown: float = 0
    ) -> float:
        """Return the latency of `ops` without transfers, or `unknown` if a shape is not static.

        `pattern` names the vendor fusion pattern that `ops` match, the root node first.
        """
        try:
            if on_host:
                return sum(map(self.compute_host_latency, ops))
            latency = self.compute_pattern_latency(pattern, ops) if pattern else sum(map(self.compute_latency, ops))
        except MatchFailure:
            return unknown
        return self.compute_int16_latency(ops[0], latency) if bits == 16 and ops else latency

    def estimate_transfer(self, tensors: Iterable[Tensor]) -> float:
        """Return the latency of one host-device transfer of `tensors`: one synchronization, and each conversion."""
        sizes = [tensor.size if tensor.is_static else 0 for tensor in tensors if not is_weight(tensor)]
        return self.crossing_us + sum(sizes) / self.crossing_bytes_per_us if sizes else 0.0

    def estimate_plan(self, plan: ExecutionPlan, graph: ir.Graph) -> PlanEstimate:
        """Return the latency of `graph` under `plan`, with its groups running in sequence."""
        ops = {op.name: op for op in map(Op, graph) if not all(map(is_constant, op.node.outputs))}
        stage_results = {stage.tensor for stage in plan.input_stages.values()}
        node_estimates = []
        for group in plan.groups:
            members = [ops[name] for name in group.nodes if name in ops]
            is_offloaded, latencies = group.host_fallback is None, self._estimate_members(group, members)
            if stage_results and members and members[0].output.name in stage_results:
                is_offloaded, latencies = True, [self.compute_input_stage_latency(members[0])]
            for op, latency in zip(members, latencies):
                multiply_adds = count_static_multiply_adds(op)
                efficiency = self._compute_efficiency(multiply_adds * is_offloaded, latency)
                node_estimates.append(NodeEstimate(op.name, op.type, is_offloaded, latency, multiply_adds, efficiency))
        transfer_us = sum(map(self.estimate_transfer, _find_transfers(plan, ops.values())))
        total = sum(estimate.microseconds for estimate in node_estimates) + transfer_us
        multiply_adds = sum(estimate.multiply_adds for estimate in node_estimates)
        efficiency = self._compute_efficiency(multiply_adds, total)
        return PlanEstimate(total, multiply_adds, efficiency, transfer_us, self.basis, node_estimates)

    def compute_latency(self, op: Op) -> float:
        """Return the latency of one supported node in int8."""
        if op.type in RESHAPES:
            return self.layer_us
        return self.layer_us + count_multiply_adds(op) / self.macs_per_us + count_moved_elements(op) / self.bytes_per_us

    def compute_pattern_latency(self, pattern: str, ops: Sequence[Op]) -> float:
        """Return the latency of a vendor fusion pattern in int8. `ops` has the root node first."""
        return self.layer_us + 2 * ops[0].output.size / self.bytes_per_us

    def compute_input_stage_latency(self, conv: Op) -> float:
        """Return the latency of an input stage, whose color conversion and normalization are the 1x1 `conv`."""
        return self.compute_latency(conv)

    def compute_int16_latency(self, op: Op, int8_us: float) -> float:
        """Return the latency of the layer of `op` with int16 inputs, given that with int8."""
        return int8_us * self.int16_slowdown

    def compute_host_latency(self, op: Op) -> float:
        """Return the latency of one node on the host CPU."""
        return self.layer_us + (CostModel.compute_latency(self, op) - self.layer_us) * self.host_slowdown

    def _estimate_members(self, group: FusionGroup, members: list[Op]) -> list[float]:
        """Return the latency of each of `members`, the nodes of `group` that depend on a model input."""
        if group.host_fallback:
            computes_on_host = group.host_fallback.reason.computes_on_host
            return [self.estimate_group([op], on_host=True) * computes_on_host for op in members]
        if group.is_vendor_pattern and members:
            latency = self.estimate_group(members[::-1], group.kind, bits=16 if group.int16_nodes else 8)
            return [*[0.0] * (len(members) - 1), latency]
        return [self.estimate_group([op], bits=16 if op.name in group.int16_nodes else 8) for op in members]

    def _compute_efficiency(self, multiply_adds: int, latency_us: float) -> float:
        return min(multiply_adds / (self.macs_per_us * latency_us), 1.0) if latency_us else 0.0


def _find_transfers(plan: ExecutionPlan, ops: Collection[Op]) -> list[list[Tensor]]:
    """Return the tensors that each partition is the first to receive from the other device."""
    if len(plan.partitions) < 2:
        return []
    zero_cost_nodes = {
        *plan.get_nodes_with_reason(HostReason.OUTPUT_RESHAPE),
        *plan.get_nodes_with_reason(HostReason.INPUT_CONVERSION),
    }
    partitions = {name: partition for partition in plan.partitions for name in partition.nodes}
    partition_of = {
        op.node: partitions[op.name] for op in ops if op.name in partitions and op.name not in zero_cost_nodes
    }
    receivers: dict[ir.Value, str] = {}
    for node, partition in partition_of.items():
        for value in get_used_values(node):
            source = partition_of.get(producer) if (producer := value.producer()) else None
            if source and source.on_accelerator != partition.on_accelerator:
                receivers.setdefault(value, partition.name)
    transfers: defaultdict[str, list[Tensor]] = defaultdict(list)
    for value, receiver in receivers.items():
        transfers[receiver].append(Tensor(value))
    return list(transfers.values())
