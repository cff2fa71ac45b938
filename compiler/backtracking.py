"""Leaves nodes on the host as they are, if lowering them makes a partly offloaded model worse.

Lowerings are selected node by node, without the transfers and subgraph limits of the final plan. If that plan is worse
than the source's, the passes run again with some of the source's host nodes frozen.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from compiler.files.reading import ModelLike
from compiler.options import Options
from compiler.pass_manager import PassManager
from compiler.preparing.prepare import prepare_initial_model
from compiler.reporting.survey import Survey
from passes import ImportOperators, Spell
from passes.lowering.matrix.recurrent import merge_recurrent_directions, unroll_recurrence
from patterns import Editor, Op
from targets import ExecutionPlan, HostReason, Target

_IMPORT_RULES = frozenset(rule.name for rule in ImportOperators.rules)
_UNROLLING_RULES = (merge_recurrent_directions.name, unroll_recurrence.name)


def _compute_plan_cost(plan: ExecutionPlan, graph: ir.Graph, target: Target) -> tuple[bool, float]:
    """Return a sort key for `plan`: whether it exceeds a vendor limit, then its latency in microseconds."""
    return bool(plan.limit_violations), target.cost.estimate_plan(plan, graph).microseconds


def _propose_frozen_nodes(
    editor: Editor, plan: ExecutionPlan, before: Survey, target: Target, options: Options
) -> Iterator[frozenset[str]]:
    """Yield sets of source nodes whose lowerings may have made `plan` worse. `before` describes the source."""
    host_nodes = {name for name, fallback in plan.host_fallbacks.items() if fallback.reason.computes_on_host}
    if not host_nodes and plan.subgraph_count <= 1 and not plan.limit_violations:
        return
    # Without its import, the shapes after a node are unknown. Those nodes cost nothing, so that plan would always win.
    kept_rules = _IMPORT_RULES | {rule.name for rule in options.rules}  # the user's own rules are never undone either
    rewritten = {name for each in editor.rewrite_log if each.rule in kept_rules for name in each.sources}
    unsupported = frozenset(node.name for node in before.host_nodes if node.cause is HostReason.UNSUPPORTED) - rewritten
    unrolled = unsupported & {
        name for each in editor.rewrite_log if each.rule in _UNROLLING_RULES for name in each.sources
    }
    yield unrolled
    exceeds_limit, latency_us = _compute_plan_cost(plan, editor.model.graph, target)
    if exceeds_limit or (before.estimate and latency_us > before.estimate.microseconds):
        host_node_counts = Counter(op.origin for op in map(Op, editor.model.graph) if op.name in host_nodes)
        yield unrolled | {name for name in unsupported if host_node_counts[name] > 1}
        yield unsupported


def find_better_options(
    source: ModelLike, manager: PassManager, before: Survey, target: Target, options: Options
) -> Options | None:
    """Return `options` with the `unlowered_nodes` that give a better plan than that of `manager`, or None.

    A plan of one subgraph without host work is always kept, as is any plan under `options.require_offload`.
    """
    plan, editor = manager.context.plan, manager.editor
    if plan is None or not target.is_accelerator or options.require_offload or options.unlowered_nodes:
        return None

    def compute_trial_cost(names: frozenset[str]) -> tuple[bool, float]:
        trial_options = replace(options, unlowered_nodes=names, dump_passes=None)
        model = prepare_initial_model(source, target, trial_options).model
        trial = PassManager(model, trial_options.build_pipeline(target), trial_options)
        trial.run_passes_before(Spell.name)
        assert trial.context.plan is not None
        return _compute_plan_cost(trial.context.plan, model.graph, target)

    candidates = [
        names for names in dict.fromkeys(_propose_frozen_nodes(editor, plan, before, target, options)) if names
    ]
    if not candidates:
        return None
    costs = {names: compute_trial_cost(names) for names in candidates}
    best = min(costs, key=costs.__getitem__)
    is_better = costs[best] < _compute_plan_cost(plan, editor.model.graph, target)
    return replace(options, unlowered_nodes=best) if is_better else None
