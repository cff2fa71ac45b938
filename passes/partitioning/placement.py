"""Decides for each node of a graph whether the target supports it, and finds the fusion patterns."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from passes.opset.compatibility import find_opset_incompatibility
from passes.partitioning.dynamic_shapes import find_dynamic_origins
from patterns import Op
from patterns.graph.annotations import FREEZE_REASON, REJECTION_REASON, FreezeReason
from patterns.graph.views import is_constant
from patterns.semantics.schemas import NEWEST_OPSET, get_signature
from targets import HostReason, Target
from targets.placement import FusionMatch
from targets.plan import HostFallback

_FROZEN_ON_HOST: dict[FreezeReason | None, HostFallback] = {
    FreezeReason.KEPT_ON_HOST: HostFallback(HostReason.REQUESTED, "kept on the host by --keep-on-host"),
    FreezeReason.MIXED_SCALES: HostFallback(
        HostReason.MIXED_SCALES, "its data mixes scores with larger values, which cannot share one int8 scale"
    ),
}
_NO_KERNEL = HostFallback(HostReason.NO_KERNEL, "no kernel computes it with its neighbors")
_NO_HOST_KERNEL = ". The vendor has no host kernel for it either: remove it with --outputs, or use the parts of --split"


@dataclass
class NodePlacement:
    """The input of the partitioner. A node without an entry in `host_fallbacks` can be offloaded."""

    nodes: list[ir.Node]  # in topological order, without those that the vendor folds
    host_fallbacks: dict[ir.Node, HostFallback]
    vendor_patterns: list[FusionMatch]
    fused_kernels: list[FusionMatch]  # the matches of `Target.layers`, or the calls of a kernel library


def place_nodes(graph: ir.Graph, target: Target, forced: Mapping[ir.Node, HostFallback] | None = None) -> NodePlacement:
    """Return which nodes of `graph` the vendor's tool would offload, if its config puts `forced` on the host."""
    model = target.placement

    def is_folded(node: ir.Node) -> bool:
        return node.op_type == "Constant" or (model.folds_constants and all(map(is_constant, node.outputs)))

    nodes = [node for node in graph if not is_folded(node)]
    requested = {node: fallback for node in nodes if (fallback := _FROZEN_ON_HOST.get(FREEZE_REASON.get(node)))}
    requested |= forced or {}
    patterns = target.match_vendor_patterns([node for node in nodes if node not in requested])
    exempt = {node for match in patterns for node in match.nodes}
    fallbacks = {}
    for node in nodes if target.is_accelerator else ():
        if node in requested:
            fallbacks[node] = requested[node]
        elif node not in exempt and (detail := _find_rejection_reason(Op(node), target)):
            fallbacks[node] = HostFallback(HostReason.UNSUPPORTED, detail)
    if fallbacks:
        fallbacks |= _attribute_dynamic_shapes(graph, target, fallbacks)
    if model.find_host_fallbacks:
        moved = model.find_host_fallbacks(nodes, fallbacks)
        fallbacks |= {node: HostFallback(HostReason.VENDOR_FALLBACK, detail) for node, detail in moved.items()}
    supported = [node for node in nodes if node not in fallbacks]
    if model.kernel_library is None:
        kernels = target.match_fused_kernels([node for node in supported if node not in exempt])
        return NodePlacement(nodes, fallbacks, patterns, kernels)
    calls = model.kernel_library.find_calls(supported)
    called = {node for call in calls for node in call.nodes}
    return NodePlacement(nodes, {n: fallbacks.get(n, _NO_KERNEL) for n in nodes if n not in called}, [], calls)


def _attribute_dynamic_shapes(
    graph: ir.Graph, target: Target, fallbacks: Mapping[ir.Node, HostFallback]
) -> dict[ir.Node, HostFallback]:
    """Return fallbacks that name the origin of the unknown shape, for the supported operators that read one."""
    origins, attributed = find_dynamic_origins(graph), {}
    for node, fallback in fallbacks.items() if origins else ():
        origin = next((origins[value] for value in node.inputs if value in origins), None)
        if origin and fallback.reason is HostReason.UNSUPPORTED and Op(node).type in (target.ops or ()):
            attributed[node] = HostFallback(fallback.reason, f"its input has no static shape, because of {Op(origin)}")
    return attributed


def _find_rejection_reason(op: Op, target: Target) -> str | None:
    reason = (
        target.find_rejection_reason(op)
        or REJECTION_REASON.get(op.node)
        or find_opset_incompatibility(op, target.opset or NEWEST_OPSET)
    )
    host_ops = target.placement.host_ops
    return reason + _NO_HOST_KERNEL if reason and host_ops is not None and op.type not in host_ops else reason


def mark_missing_parameters(graph: ir.Graph, target: Target) -> None:
    """Mark the nodes that omit a parameter which the importer requires. Call it before canonicalization adds them."""
    for op in map(Op, graph):
        for name in target.placement.required_parameters.get(op.type, ()):
            position = get_signature(op.type).positions.get(name)
            if name not in op.node.attributes and (position is None or op.operand(name) is None):
                REJECTION_REASON.set(op.node, f"needs {name} written out")


def clear_missing_parameters(graph: ir.Graph) -> None:
    """Remove the marks of `mark_missing_parameters`."""
    for node in graph:
        REJECTION_REASON.remove(node)
