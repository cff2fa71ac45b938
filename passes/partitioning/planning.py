"""The only code that creates or changes an `ExecutionPlan`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from passes.partitioning.input_conversions import find_input_conversions
from passes.partitioning.placement import NodePlacement, place_nodes
from passes.partitioning.schedule import Schedule
from patterns import Op
from patterns.graph.views import get_qualified_op_type
from patterns.semantics.schemas import RESHAPES
from targets import ExecutionPlan, FusionGroup, HostReason, Partition, Target
from targets.input_format import read_input_formats
from targets.limits import is_weight
from targets.plan import HostFallback

_ACCURACY = HostFallback(HostReason.ACCURACY, "int8 does not reach --accuracy, and the accelerator has no int16")
_INPUT_CONVERSION = HostFallback(HostReason.INPUT_CONVERSION, "the vendor config replaces it")


def create_plan(
    model: ir.Model, target: Target, *, optimize: bool = False, float_nodes: Collection[str] = ()
) -> ExecutionPlan:
    """Return the plan that the vendor's tool would follow for `model`, with every offloaded node in int8.

    With `optimize`, return the plan that the tool should be configured to follow: see `Schedule.optimize`.
    `float_nodes` names nodes that must run on the host for accuracy.
    """
    formats, conversions = read_input_formats(model), find_input_conversions(model, target)
    forced = {node: _ACCURACY for node in model.graph if node.name in float_nodes}
    placement = place_nodes(model.graph, target, forced | dict.fromkeys(conversions.stage_nodes, _INPUT_CONVERSION))
    if not target.is_accelerator:
        return ExecutionPlan((), _name_partitions([(False, placement.nodes)]), 0, formats)
    schedule = Schedule(placement, target)
    if optimize and placement.host_fallbacks.keys() - conversions.casts and target.placement.kernel_library is None:
        schedule.optimize()
    subgraph_count = schedule.count_subgraphs()
    violations: Sequence[str] = ()
    if group_subgraphs := target.placement.group_subgraphs:
        file_order = [node for _, nodes in schedule.partitions for node in nodes] if optimize else placement.nodes
        nodes = [n for n in file_order if n not in schedule.graph.floating_nodes or not is_weight(Op(n).output)]
        supported = set(nodes).difference(schedule.get_host_fallbacks())
        subgraph_count, moved, violations = group_subgraphs(nodes, supported, placement.vendor_patterns)
        schedule.move_to_host({node: HostFallback(HostReason.VENDOR_FALLBACK, why) for node, why in moved.items()})
    fallbacks = schedule.get_host_fallbacks()
    fallbacks |= _find_output_reshapes(fallbacks)
    fallbacks |= {node: _INPUT_CONVERSION for node in conversions.casts if node in fallbacks}
    ordered = [node for _, nodes in schedule.partitions for node in nodes]
    groups = tuple(_create_groups(ordered, placement, fallbacks))
    partitions = _name_partitions(schedule.partitions)
    return ExecutionPlan(groups, partitions, subgraph_count, formats, tuple(violations), conversions.stages)


def assign_bit_widths(plan: ExecutionPlan, int16_nodes: Mapping[str, Sequence[str]]) -> ExecutionPlan:
    """Return `plan` with only `int16_nodes` in int16. Each maps to the activations that it quantizes."""

    def assign_group(group: FusionGroup) -> FusionGroup:
        nodes = tuple(name for name in group.nodes if name in int16_nodes and not group.host_fallback)
        if nodes == group.int16_nodes:
            return group
        return replace(group, int16_nodes=nodes, int16_tensors=tuple(t for name in nodes for t in int16_nodes[name]))

    return replace(plan, groups=tuple(map(assign_group, plan.groups)))


def _find_output_reshapes(fallbacks: Mapping[ir.Node, HostFallback]) -> dict[ir.Node, HostFallback]:
    """Return the host nodes that only set the shape of a model output, with the reason `OUTPUT_RESHAPE`."""
    reshapes: dict[ir.Node, HostFallback] = {}
    for node, fallback in reversed(list(fallbacks.items())):
        is_view = (
            get_qualified_op_type(node) in RESHAPES and Op(node).output.is_static and not fallback.reason.is_forced
        )
        if is_view and all(consumer in reshapes for consumer in node.successors()):
            reshapes[node] = replace(fallback, reason=HostReason.OUTPUT_RESHAPE)
    return reshapes


def _create_groups(
    nodes: list[ir.Node], placement: NodePlacement, fallbacks: Mapping[ir.Node, HostFallback]
) -> Iterator[FusionGroup]:
    """Yield each fusion group at the position of its last node in `nodes`."""
    positions = {node: index for index, node in enumerate(nodes) if node not in fallbacks}
    matches = {node: match for match in (*placement.vendor_patterns, *placement.fused_kernels) for node in match.nodes}
    pattern_roots = {match.nodes[0] for match in placement.vendor_patterns}
    for node in nodes:
        if node in fallbacks or node not in matches:
            yield FusionGroup(get_qualified_op_type(node), (node.name or "",), host_fallback=fallbacks.get(node))
            continue
        match = matches[node]
        members = sorted((member for member in match.nodes if member in positions), key=positions.__getitem__)
        if node is members[-1]:
            yield FusionGroup(match.name, tuple(member.name or "" for member in members), node in pattern_roots)


def _name_partitions(partitions: list[tuple[bool, list[ir.Node]]]) -> tuple[Partition, ...]:
    return tuple(
        Partition(f"{index}_{'npu' if on_accelerator else 'host'}", on_accelerator, tuple(n.name or "" for n in nodes))
        for index, (on_accelerator, nodes) in enumerate(partitions)
        if nodes
    )
