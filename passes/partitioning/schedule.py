"""Orders the nodes of a graph into alternating host and accelerator partitions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import onnx_ir as ir

from passes.partitioning.components import count_components, find_minor_tail, find_unprofitable_supernodes
from passes.partitioning.placement import NodePlacement
from passes.partitioning.stages import Stages, schedule_earliest, schedule_min_transfer
from passes.partitioning.supernodes import Supernode, SupernodeGraph
from targets import HostReason, Target
from targets.plan import HostFallback

_TRANSFER_COST = HostFallback(HostReason.TRANSFER_COST, "its transfers cost more than the accelerator saves on it")
_HOST_TAIL = HostFallback(HostReason.HOST_TAIL, "it follows host nodes, and the vendor's tool allows one host tail")
_GROUPED = HostFallback(
    HostReason.GROUPED, "it stays with its fusion group and its Q/DQ nodes, and one of those is on the host"
)


class Schedule:
    """`partitions` lists the nodes of each partition in execution order, with whether it runs on the accelerator."""

    def __init__(self, placement: NodePlacement, target: Target) -> None:
        self.graph, self._placement, self._target = SupernodeGraph(placement), placement, target
        self._fallbacks = dict(placement.host_fallbacks)
        self._assign_stages: Callable[[SupernodeGraph], Stages] = schedule_earliest
        self._update_partitions()

    def optimize(self) -> None:
        """Cut at small tensors, and move unprofitable subgraphs to the host."""
        if self._target.placement.host_tail_only:
            self._move_supernodes_to_host(find_minor_tail(self.graph, self._stages), _HOST_TAIL)
        self._assign_stages = partial(schedule_min_transfer, cost=self._target.cost)
        self._update_partitions()
        unprofitable = find_unprofitable_supernodes(self.graph, self._stages, self._target.cost)
        self._move_supernodes_to_host(unprofitable, _TRANSFER_COST)

    def count_subgraphs(self) -> int:
        if self._target.placement.splits_components:
            return count_components(self.graph, self._stages)
        return sum(on_accelerator for on_accelerator, _ in self.partitions)

    def move_to_host(self, fallbacks: Mapping[ir.Node, HostFallback]) -> None:
        """Move the nodes in `fallbacks`, and the rest of their supernodes, to the host."""
        self._fallbacks |= fallbacks
        for node in fallbacks.keys() & self.graph.supernode_of.keys():
            self.graph.supernode_of[node].on_accelerator = False
        if fallbacks:
            self._update_partitions()

    def get_host_fallbacks(self) -> dict[ir.Node, HostFallback]:
        """Return the reason for each node in a host partition."""
        nodes = (node for on_accelerator, nodes in self.partitions if not on_accelerator for node in nodes)
        return {node: self._fallbacks.get(node, _GROUPED) for node in nodes}

    def _move_supernodes_to_host(self, supernodes: Iterable[Supernode], fallback: HostFallback) -> None:
        self.move_to_host({node: fallback for supernode in supernodes for node in supernode.nodes})

    def _update_partitions(self) -> None:
        self._stages = self._assign_stages(self.graph)
        separates_calls = self._target.placement.kernel_library is not None
        keys = {
            node: (self._stages[supernode], index if separates_calls and supernode.on_accelerator else 0)
            for index, supernode in enumerate(self.graph.supernodes)
            for node in supernode.nodes
        }
        for node in reversed(self.graph.floating_nodes):
            keys[node] = min(keys[consumer] for consumer in node.outputs[0].consumers())
        members: defaultdict[tuple[int, int], list[ir.Node]] = defaultdict(list)
        for node in self._placement.nodes:
            members[keys[node]].append(node)
        self.partitions = [(stage % 2 == 1, members[stage, call]) for stage, call in sorted(members)]
