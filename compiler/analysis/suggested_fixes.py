"""Suggests how to offload each host node."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from compiler.options import Options
from passes import Legalize
from passes.context import PassContext
from passes.importing.detection import is_quantized_op
from passes.partitioning.dynamic_shapes import find_dynamic_origins
from patterns import Editor, Op
from patterns.graph.annotations import SUGGESTED_FIX
from targets import ExecutionPlan, HostReason, Target

_FIXES_BY_REASON = {
    HostReason.REQUESTED: "Remove it from --keep-on-host.",
    HostReason.ACCURACY: "Lower --accuracy, or add --require-offload to keep it in int8.",
    HostReason.OUTPUT_RESHAPE: "It only sets the shape of an output, and takes no time.",
    HostReason.NO_KERNEL: "",  # an ordinary layer, on the same CPU as the kernels
}


def suggest_fixes(model: ir.Model, plan: ExecutionPlan, target: Target, options: Options) -> dict[str, str]:
    """Return a sentence for each host node of `plan`, by name. `model` is compiled, before opset conversion."""
    if not plan.host_fallbacks:
        return {}
    offloaded_names = {name for group in plan.accelerator_groups for name in group.nodes}
    offloaded = {node for node in model.graph if node.name in offloaded_names}
    downstream = _find_reachable(model.graph, offloaded, ir.Node.predecessors)
    upstream = _find_reachable(reversed(model.graph), offloaded, ir.Node.successors)
    origins, editors = find_dynamic_origins(model.graph), {}
    if options.skip:
        editors["A skipped lowering supports it: omit --skip."] = Editor(model, approximate=options.approximate)
    editors["--approximate allows a lowering that changes the function slightly."] = Editor(model, approximate=True)
    planners = {
        fix: Legalize(target, options.rules).get_planner(PassContext(editor)) for fix, editor in editors.items()
    }

    def suggest_fix(op: Op, reason: HostReason) -> str:
        if reason in _FIXES_BY_REASON:
            return _FIXES_BY_REASON[reason]
        if reason is HostReason.UNSUPPORTED and is_quantized_op(op.node) and not options.dequantize:
            return "If it is inside the model, --dequantize converts it to float."
        if recorded_fix := SUGGESTED_FIX.get(op.node):
            return recorded_fix
        if origin := next((origins[value] for value in op.node.inputs if value in origins), None):
            return f"It follows {Op(origin)}, whose result has no static shape: change that, or cut the model there."
        if op.origin in options.unlowered_nodes:
            return "Lowering it makes the model slower, or exceeds a vendor limit. --require-offload tries it anyway."
        for fix, planner in planners.items() if reason is HostReason.UNSUPPORTED else ():
            if planner.find_rejection_reason(op) and (candidate := planner.lower(op.node)):
                candidate.discard()
                return fix
        if op.node in downstream and op.node not in upstream:
            return "No offloaded node follows it: end the model before it, with --outputs or --cut-head."
        if op.node in upstream and op.node not in downstream:
            return "No offloaded node precedes it: start the model after it, with --inputs."
        if reason is not HostReason.UNSUPPORTED or not target.find_rejection_reason(op):
            return "The accelerator supports this node, but not among these neighbors: they have to change."
        change = "Change it to meet that constraint" if op.type in (target.ops or ()) else f"Avoid {op.type}"
        return f"{change} and export again, or give a lowering for it with --rules."

    ops = (op for op in map(Op, model.graph) if op.name in plan.host_fallbacks)
    return {op.name: suggest_fix(op, plan.host_fallbacks[op.name].reason) for op in list(ops)}


def _find_reachable(
    nodes: Iterable[ir.Node], seeds: set[ir.Node], get_sources: Callable[[ir.Node], Iterable[ir.Node]]
) -> set[ir.Node]:
    """Return `seeds` and the `nodes` that depend on them through `get_sources`. Sources come first in `nodes`."""
    reachable = set(seeds)
    for node in nodes:
        if not reachable.isdisjoint(get_sources(node)):
            reachable.add(node)
    return reachable
