"""The passes that select rewrites by a target's operator support and cost model."""

from collections.abc import Iterable, Sequence
from functools import cache

import onnx_ir as ir

from passes.base import Pass
from passes.context import PassContext
from passes.legalization.planner import Planner
from patterns import Op, Rule, RuleSet, apply_rules
from patterns.graph.annotations import FREEZE_REASON, REJECTION_REASON, SOURCE_OPSET, FreezeReason
from patterns.graph.editor import RewriteCandidate
from patterns.graph.ir_compat import MANY_INPUTS
from targets import Target, find_target
from targets.target import OLDEST_OPSET

_MAX_LOWERING_DEPTH = 40
# The cost of one node counts one pass over its data, and its decomposition makes several.
_MAX_DECOMPOSITION_COST_RATIO = 2


@cache
def get_lowerings() -> RuleSet:
    """Return the built-in lowering rules."""
    return RuleSet.from_package("passes.lowering")


def get_output_opset(target: Target, model: ir.Model) -> int:
    """Return the opset of `target`, or else the source opset of `model`, but at least `OLDEST_OPSET`."""
    return target.opset or max(OLDEST_OPSET, SOURCE_OPSET.get(model) or model.opset_imports.get("", 0))


class TargetPass(Pass):
    """A pass that queries `target` for legality and cost. `extra_rules` are user-defined rules."""

    def __init__(self, target: Target | str, extra_rules: Iterable[Rule] = ()) -> None:
        self.target, self._extra_rules = find_target(target), list(extra_rules)

    def get_user_rules(self, purpose: str) -> RuleSet:
        """Return the user-defined rules of `purpose`: "rule", "lowering" or "alternative"."""
        return RuleSet(rule for rule in self._extra_rules if rule.purpose == purpose)

    def get_planner(self, context: PassContext, target: Target | None = None) -> Planner:
        """Return the planner of `context` for `target`, or for this pass's target. The first call creates it."""
        target = target or self.target
        if target not in context.planners:
            opset = get_output_opset(self.target, context.editor.model)
            rules = self.get_user_rules("lowering") + get_lowerings()
            context.planners[target] = Planner(context.editor, target, opset, rules)
        return context.planners[target]


class ChooseForms(TargetPass):
    """At each node, select the equivalent subgraph with the lowest cost on the target."""

    name = "choose-forms"

    @property
    def rules(self) -> RuleSet:  # type: ignore[override]
        return self.get_user_rules("alternative") + RuleSet.from_package("passes.alternatives")

    def run(self, context: PassContext) -> None:
        planner, rules = self.get_planner(context), self.rules
        offload_only_rules = {rule.name for rule in rules if rule.offload_only}

        def estimate_benefit(candidate: RewriteCandidate) -> float:
            """Return the latency that `candidate` saves beyond the minimum relative improvement, in microseconds."""
            if candidate.root.graph is not context.editor.model.graph:
                return 0.0
            replaced = candidate.find_replaced_nodes()
            before = planner.estimate_cost(replaced[::-1], host_allowed=True)
            after = planner.estimate_cost(
                candidate.builder.nodes, host_allowed=candidate.rule not in offload_only_rules
            )
            benefit = before * (1 - self.target.cost.min_relative_improvement) - after
            return float(
                benefit - _estimate_consumer_cost_change(planner, candidate, set(replaced)) if benefit > 0 else benefit
            )

        if self.target.is_accelerator:
            apply_rules(context.editor, rules, estimate_benefit)


def _estimate_consumer_cost_change(planner: Planner, candidate: RewriteCandidate, replaced: set[ir.Node]) -> float:
    """Return by how much `candidate` raises the cost of the consumers outside `replaced`.

    A node's cost can depend on its producer: a residual Add is free only after a Conv.
    """
    uses = [
        (node, index, old, new)
        for old, new in candidate.replacements.items()
        for node, index in old.uses()
        if node not in replaced and node not in candidate.builder.nodes and len(node.inputs) < MANY_INPUTS
    ]
    consumers = [Op(node) for node in dict.fromkeys(node for node, *_ in uses)]
    before = sum(map(planner.estimate_node_cost, consumers))
    for node, index, _, new in uses:
        node.replace_input_with(index, new)
    after = sum(map(planner.estimate_node_cost, consumers))
    for node, index, old, _ in uses:
        node.replace_input_with(index, old)
    return after - before


class Legalize(TargetPass):
    """Replace each unsupported node by the lowest-cost chain of lowerings that ends legal, or leave it to the host."""

    name = "legalize"

    @property
    def rules(self) -> RuleSet:  # type: ignore[override]
        return self.get_user_rules("lowering") + get_lowerings()

    def run(self, context: PassContext) -> None:
        editor = context.editor
        main_graph = editor.model.graph
        subgraph_nodes = [node for node in editor.list_nodes() if node.graph is not main_graph]
        accelerator, host = self.get_planner(context), self.get_planner(context, find_target("onnx"))
        for node in _lower_nodes(accelerator, list(main_graph)):
            if self.target.is_accelerator and host.find_rejection_reason(Op(node)):  # the host still needs the opset
                _lower_for_host(accelerator, host, node)
        _lower_nodes(host, subgraph_nodes)
        editor.flush_commits()


class Tidy(TargetPass):
    """Simplify the lowered graph, wherever the result is legal and costs no more."""

    name = "tidy"

    def __init__(self, target: Target | str, extra_rules: Iterable[Rule] = (), rules: Iterable[Rule] = ()) -> None:
        super().__init__(target, extra_rules)
        self.rules = RuleSet(rules)

    def run(self, context: PassContext) -> None:
        editor = context.editor
        planner, initial_rewrite_count = self.get_planner(context), len(editor.rewrite_log)

        def is_acceptable(candidate: RewriteCandidate) -> bool:
            nodes = candidate.builder.nodes
            if any(planner.find_rejection_reason(Op(node)) for node in nodes):
                return False
            return not nodes or planner.estimate_cost(nodes) <= planner.estimate_cost(
                candidate.find_replaced_nodes()[::-1], host_allowed=True
            )

        apply_rules(editor, self.rules, is_acceptable)
        # A constraint may depend on a neighbor.
        if len(editor.rewrite_log) > initial_rewrite_count and Legalize.name not in editor.skip:
            Legalize(self.target, self._extra_rules).run(context)


def _lower_nodes(planner: Planner, nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Lower the unsupported `nodes` recursively with `planner`, and return the resulting nodes."""
    editor, final_nodes = planner.editor, []
    _freeze_vendor_patterns(planner.target, nodes)
    pending = [(node, 0) for node in reversed(nodes)]
    while pending:
        node, depth = pending.pop()
        if not editor.is_live(node):
            continue
        is_fused = FREEZE_REASON.get(node) is FreezeReason.VENDOR_PATTERN and planner.target.is_accelerator
        is_legal = is_fused or not planner.find_rejection_reason(Op(node))
        # A constraint that depends on a neighbor can invalidate a plan, so the depth is bounded here too.
        if is_legal or depth > _MAX_LOWERING_DEPTH or (candidate := _propose_lowering(planner, node)) is None:
            final_nodes.append(node)
            continue
        editor.commit(candidate)
        _freeze_vendor_patterns(planner.target, candidate.builder.nodes)
        pending += [(new, depth + 1) for new in reversed(candidate.builder.nodes)]
    return final_nodes


def _lower_for_host(accelerator: Planner, host: Planner, node: ir.Node) -> None:
    """Lower `node` so that it fits the output opset on the host.

    The resulting nodes are frozen on the host, unless offloading some of them is worth the host-device transfers.
    """
    reason, original_cost = (
        accelerator.find_rejection_reason(Op(node)) or "",
        accelerator.estimate_cost([node], host_allowed=True),
    )
    decomposition = _lower_nodes(host, [node])
    if accelerator.estimate_cost(decomposition, host_allowed=True) < original_cost * _MAX_DECOMPOSITION_COST_RATIO:
        _lower_nodes(accelerator, decomposition)
    elif decomposition != [node]:
        for member in decomposition:
            FREEZE_REASON.set_default(member, FreezeReason.HOST_DECOMPOSITION)
            REJECTION_REASON.set(member, reason)


def _propose_lowering(planner: Planner, node: ir.Node) -> RewriteCandidate | None:
    """Return the first lowering step for `node`, or None if it has no plan.

    A node that is frozen on the host must still fit the opset. Its replacement inherits the freeze reason.
    """
    if planner.target.is_accelerator or (freeze_reason := FREEZE_REASON.remove(node)) is None:
        return planner.lower(node)
    candidate = planner.lower(node)
    for kept in candidate.builder.nodes if candidate else [node]:
        FREEZE_REASON.set(kept, freeze_reason)
    return candidate


def _freeze_vendor_patterns(target: Target, nodes: Sequence[ir.Node]) -> None:
    """Freeze those of `nodes` that are part of a vendor fusion pattern of `target`."""
    for match in target.match_vendor_patterns(nodes):
        for node in match.nodes:
            FREEZE_REASON.set_default(node, FreezeReason.VENDOR_PATTERN)
