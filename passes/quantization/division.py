"""Div as Reciprocal and Mul, as an accelerator without a divider computes it."""

from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from passes.lowering.elementwise.arithmetic import div_as_reciprocal
from patterns import Op, RuleSet, apply_rules
from patterns.graph.editor import RewriteCandidate


class ExposeReciprocals(TargetPass):
    """Decompose each Div whose reciprocal the vendor would compute in int8, so that it can be promoted to int16."""

    name = "expose-reciprocals"
    rules = RuleSet([div_as_reciprocal])

    def run(self, context: PassContext) -> None:
        planner, spec = self.get_planner(context), self.target.quantization

        def is_offloaded(candidate: RewriteCandidate) -> bool:
            nodes = (candidate.root, *candidate.builder.nodes)
            return candidate.root.graph is context.editor.model.graph and not any(
                planner.find_rejection_reason(Op(node)) for node in nodes
            )

        if spec and spec.int8_division:
            apply_rules(context.editor, self.rules, is_offloaded)
