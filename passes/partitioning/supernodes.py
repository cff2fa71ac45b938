"""The graph that the partitioner works on. Its vertices are supernodes: sets of nodes that no cut may separate."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from passes.partitioning.placement import NodePlacement
from patterns import Op, Tensor
from patterns.graph.views import get_qualified_op_type, get_used_values
from targets.limits import is_weight


@dataclass(eq=False)
class Supernode:
    """One fusion group, with the QuantizeLinear of its output. It runs on the host if any of its nodes must."""

    nodes: list[ir.Node] = field(default_factory=list)
    on_accelerator: bool = True
    inputs: dict[ir.Value, "Supernode | None"] = field(default_factory=dict)  # activations, each with its producer

    @cached_property
    def producers(self) -> list["Supernode"]:
        return [producer for producer in self.inputs.values() if producer]


class SupernodeGraph:
    """Supernodes in topological order.

    A DequantizeLinear, or the QuantizeLinear of a weight, is in no supernode. It is one of `floating_nodes`, which go
    to the partition of their first consumer.
    """

    def __init__(self, placement: NodePlacement) -> None:
        roots = _find_group_roots(placement)
        self.floating_nodes = _find_floating_nodes(placement.nodes, roots)
        nodes = [node for node in placement.nodes if node not in self.floating_nodes]
        for node in nodes:
            if get_qualified_op_type(node) == "QuantizeLinear" and node not in roots:
                self._attach_to_producer(node, roots)
        by_root = {node: Supernode() for node in nodes if roots.get(node, node) is node}
        self.supernodes = list(by_root.values())
        self.supernode_of = {node: by_root[roots.get(node, node)] for node in nodes}
        self.consumers: dict[ir.Value, list[Supernode]] = {}
        for node, supernode in self.supernode_of.items():
            supernode.nodes.append(node)
            self._connect_inputs(supernode, node, placement.host_fallbacks)

    def _attach_to_producer(self, quantize: ir.Node, roots: dict[ir.Node, ir.Node]) -> None:
        data, *parameters = Op(quantize).inputs
        producer = data.value.producer()
        if (
            producer
            and producer not in self.floating_nodes
            and not data.is_constant
            and all(map(is_weight, parameters))
        ):
            roots[quantize] = roots.get(producer, producer)

    def _connect_inputs(self, supernode: Supernode, node: ir.Node, host_nodes: Collection[ir.Node]) -> None:
        """Add the inputs of `node`, looking through floating nodes, to `supernode`."""
        worklist = [node]
        for member in worklist:
            if member in host_nodes:
                supernode.on_accelerator = False
            for value in get_used_values(member):
                producer = value.producer()
                source = self.supernode_of.get(producer) if producer else None
                if producer in self.floating_nodes:
                    worklist.append(producer)
                elif source is supernode or value in supernode.inputs:
                    continue
                elif source or not is_weight(Tensor(value)):
                    supernode.inputs[value] = source
                    self.consumers.setdefault(value, []).append(supernode)


def _find_group_roots(placement: NodePlacement) -> dict[ir.Node, ir.Node]:
    """Map each node of a fusion match to the match's root.

    A match with an external consumer of an inner value is left out, because contracting it could create a cycle.
    """
    roots: dict[ir.Node, ir.Node] = {}
    for _, members in (*placement.vendor_patterns, *placement.fused_kernels):
        inner = (value for node in members[1:] for value in node.outputs if not is_weight(Tensor(value)))
        if all(consumer in members for value in inner for consumer in value.consumers()):
            roots |= {node: members[0] for node in members if node is members[0] or not _is_weight_quantizer(node)}
    return roots


def _is_weight_quantizer(node: ir.Node) -> bool:
    return get_qualified_op_type(node) in ("QuantizeLinear", "DequantizeLinear") and is_weight(Op(node).output)


def _find_floating_nodes(nodes: list[ir.Node], roots: dict[ir.Node, ir.Node]) -> dict[ir.Node, None]:
    floating: dict[ir.Node, None] = {}
    placed = set(nodes)
    for node in nodes:
        if node not in roots and (get_qualified_op_type(node) == "DequantizeLinear" or _is_weight_quantizer(node)):
            output = node.outputs[0]
            consumers = output.consumers()
            if consumers and not output.is_graph_output() and placed.issuperset(consumers):
                floating[node] = None
    return floating
