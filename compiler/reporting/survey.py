"""The placement report of one graph: its execution plan and estimated latency, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from compiler.reporting.html import graph as graph_html
from compiler.reporting.html import markup
from patterns import Op
from patterns.graph.views import get_used_values, is_constant
from targets import ExecutionPlan, HostReason, Partition, Target
from targets.cost import PlanEstimate

if TYPE_CHECKING:
    import networkx


@dataclass
class HostNode:
    """A node that the accelerator does not run."""

    name: str
    op: str
    cause: HostReason
    reason: str
    remedy: str = ""  # the suggested fix


@dataclass
class GraphNode:
    """A node that depends on a model input."""

    name: str
    op: str
    origin: str  # the source node that it was created from
    reads: list[str]  # the producers of its inputs
    shape: str  # of its first output
    partition: str
    on_accelerator: bool


@dataclass(repr=False)
class Survey:
    """The placement, partitions and latency of a model on a target. A notebook displays it as a graph diagram."""

    nodes: int
    subgraphs: int
    host_nodes: list[HostNode]
    layers: dict[str, int]  # the number of fusion groups of each pattern
    partitions: list[Partition]
    graph: list[GraphNode]
    estimate: PlanEstimate | None  # None without an accelerator

    @classmethod
    def from_plan(
        cls,
        plan: ExecutionPlan,
        graph: ir.Graph,
        target: Target,
        node_count: int,
        fixes: Mapping[str, str] | None = None,
    ) -> Survey:
        """Describe the canonical `graph`. `node_count` is that of its file, and `fixes` is by node name."""
        op_types = {group.nodes[0]: group.kind for group in plan.groups}
        host_nodes = [
            HostNode(name, op_types[name], fallback.reason, fallback.detail, (fixes or {}).get(name, ""))
            for name, fallback in plan.host_fallbacks.items()
        ]
        host_nodes.sort(key=lambda node: node.cause is not HostReason.UNSUPPORTED)  # these are the cause of the others
        return cls(
            nodes=node_count,
            subgraphs=plan.subgraph_count,
            host_nodes=host_nodes,
            layers=dict(Counter(group.kind for group in plan.groups if len(group.nodes) > 1)),
            partitions=list(plan.partitions),
            graph=_describe_nodes(plan, graph),
            estimate=target.cost.estimate_plan(plan, graph) if target.is_accelerator else None,
        )

    def to_networkx(self) -> networkx.DiGraph[str]:
        """Return the graph by node name, with the other fields of `GraphNode` as attributes."""
        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph()
        for node in self.graph:
            graph.add_node(node.name, **{key: data for key, data in vars(node).items() if key not in ("name", "reads")})
            graph.add_edges_from((source, node.name) for source in node.reads)
        return graph

    def __repr__(self) -> str:
        return f"<Survey: {self.nodes} nodes, {len(self.host_nodes)} on the host, {self.subgraphs} subgraphs>"

    def _repr_html_(self) -> str:
        return markup.render_fragment(graph_html.render_graph(self))


def format_shape(value: ir.Value) -> str:
    return "?" if value.shape is None else "x".join(str(dim).replace("None", "?") for dim in value.shape) or "scalar"


def _describe_nodes(plan: ExecutionPlan, graph: ir.Graph) -> list[GraphNode]:
    partitions = {name: partition for partition in plan.partitions for name in partition.nodes}
    described: dict[ir.Node | None, GraphNode] = {}
    for node in graph:
        if (partition := partitions.get(node.name or "")) and not all(map(is_constant, node.outputs)):
            op, producers = Op(node), dict.fromkeys(value.producer() for value in get_used_values(node))
            reads = [described[producer].name for producer in producers if producer in described]
            shape = format_shape(node.outputs[0])
            described[node] = GraphNode(
                op.name, op.type, op.origin, reads, shape, partition.name, partition.on_accelerator
            )
    return list(described.values())
