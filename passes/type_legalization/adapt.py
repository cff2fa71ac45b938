"""Type legalization: replaces the tensor types and ranks that a target does not support."""

import math
from collections.abc import Callable

import onnx_ir as ir

from passes.canonicalization.duplicates import MergeDuplicates
from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from patterns import Editor, Op, RuleSet, apply_rules
from patterns.graph.annotations import SUGGESTED_FIX
from patterns.graph.editor import RewriteCandidate
from patterns.matcher import Matcher

_CONVERSION_OPS = ("Cast", "Reshape")  # removed once both the producer and the consumer are rewritten


class AdaptTensors(TargetPass):
    """Replace 16-bit and 64-bit floats, integer tensors and scalars, where that offloads a node."""

    name = "adapt-tensors"

    @property
    def rules(self) -> RuleSet:  # type: ignore[override]
        return RuleSet.from_package("passes.type_legalization")

    def run(self, context: PassContext) -> None:
        editor = context.editor
        planner = self.get_planner(context)

        def is_rejected(op: Op) -> bool:
            """No accelerator has float64, even if its table restricts only the Cast to it."""
            return bool(self.target.find_rejection_reason(op)) or op.output.value.dtype == ir.DataType.DOUBLE

        def is_beneficial(candidate: RewriteCandidate) -> bool:
            compute_nodes = [node for node in candidate.builder.nodes if node.op_type not in _CONVERSION_OPS]
            return (
                candidate.root.graph is editor.model.graph
                and any(is_rejected(Op(node)) for node in candidate.find_replaced_nodes())
                and planner.estimate_cost(compute_nodes) < math.inf
            )

        if self.target.is_accelerator:
            rules, start = self.rules, len(editor.rewrite_log)
            apply_rules(editor, rules, is_beneficial)
            if len(editor.rewrite_log) > start and MergeDuplicates.name not in editor.skip:
                MergeDuplicates().run(context)  # each consumer of an input has inserted its own conversion
            if not editor.approximate:
                _suggest_approximate_rules(editor, RuleSet(rule for rule in rules if rule.approximate), is_beneficial)


def _suggest_approximate_rules(
    editor: Editor, rules: RuleSet, is_beneficial: Callable[[RewriteCandidate], bool]
) -> None:
    """Set `SUGGESTED_FIX` on the nodes that one of the approximate `rules` would replace with a benefit."""
    for node in editor.model.graph:
        for rule in rules.find_applicable_rules(node):
            if candidate := rule.propose(editor, Matcher(node)):
                for replaced in candidate.find_replaced_nodes() if is_beneficial(candidate) else ():
                    SUGGESTED_FIX.set(replaced, f"--approximate allows {rule.name}: {rule.summary}")
                candidate.discard()
