"""The passes that apply the import rules.

A rule needs the shapes of its inputs, and those are unknown after an operator that is not imported yet. The rules
therefore run inside one sweep of canonicalization, which infers shapes and evaluates constants as it goes.
"""

import math
import shlex
from collections.abc import Callable, Iterable

import onnx_ir as ir

from passes.base import Pass
from passes.canonicalization.canonicalize import canonicalize_model
from passes.context import PassContext
from passes.importing import control_flow, dequantization, qlinear, quantized_weights
from passes.importing.detection import is_quantized_op
from passes.legalization.legalize import TargetPass
from patterns import Editor, Op, RuleSet, Tensor
from patterns.graph.annotations import SUGGESTED_FIX
from patterns.graph.editor import RewriteCandidate
from patterns.graph.views import get_qualified_op_type, get_subgraphs, get_used_values, is_constant
from patterns.matcher import Matcher
from targets import Target

_MAX_CONDITION_TENSOR_COUNT = 32
_DEQUANTIZATION_RULES = RuleSet.from_modules(dequantization)
_QLINEAR_RULES = RuleSet.from_modules(qlinear)
_FLOAT_RULES = RuleSet.from_modules(control_flow, quantized_weights) + control_flow.OPERATOR_RULES


def accepts_quantize_pairs(target: Target) -> bool:
    """Return whether the accelerator of `target` runs models in the Q/DQ format."""
    return {"QuantizeLinear", "DequantizeLinear"} <= set(target.ops or ())


class ImportOperators(TargetPass):
    """Unroll control flow, and expand sequence, runtime-specific and quantized operators that the target rejects."""

    name = "import"
    rules = _FLOAT_RULES + _QLINEAR_RULES + _DEQUANTIZATION_RULES  # `Dequantize` applies the last, before any pass

    def run(self, context: PassContext) -> None:
        if not self.target.is_accelerator:
            return
        rules = _FLOAT_RULES + _QLINEAR_RULES if accepts_quantize_pairs(self.target) else _FLOAT_RULES
        planner = self.get_planner(context)

        def needs_import(node: ir.Node) -> bool:
            return bool(rules.find_applicable_rules(node)) and (
                node.op_type in qlinear.INTEGER_MOVEMENT_OPS or bool(planner.find_rejection_reason(Op(node)))
            )

        def is_beneficial(candidate: RewriteCandidate) -> bool:
            """A converted If runs both branches. Accept that if all of it is offloaded, or the host has no If."""
            host_ops = self.target.placement.host_ops
            if get_qualified_op_type(candidate.root) != "If" or (host_ops is not None and "If" not in host_ops):
                return True
            nodes = [node for node in candidate.builder.nodes if Op(node).output.is_float]
            return planner.estimate_cost(nodes) < math.inf

        if any(map(needs_import, context.editor.model.graph)):
            _apply_in_sweep(context.editor, rules, needs_import, is_beneficial)
            for node in context.editor.model.graph:
                if needs_import(node) and node.op_type not in qlinear.INTEGER_MOVEMENT_OPS and not Op(node).is_frozen:
                    _explain_failure(context.editor, rules, node)


def _explain_failure(editor: Editor, rules: RuleSet, node: ir.Node) -> None:
    """Set `SUGGESTED_FIX` on `node` to the reason why its import rule did not apply."""
    rule, matcher = rules.find_applicable_rules(node)[0], Matcher(node)
    if candidate := rule.propose(editor, matcher):
        candidate.discard()
    reason = "the result would not be offloaded" if candidate else matcher.reason
    fix = f"{rule.name} does not apply: {reason}." if rule.is_enabled(editor) else f"Omit --skip {rule.name}."
    control_values = node.inputs[: {"If": 1, "Loop": 2}.get(node.op_type, 0)]
    if (inputs := _find_source_inputs(control_values)) and all(map(_is_single_value, inputs)):
        options = " ".join(f"--input-value {shlex.quote(f'{value.name}=VALUE')}" for value in inputs)
        fix += f" Make it static with {options}."
    SUGGESTED_FIX.set(node, fix)


def _is_single_value(value: ir.Value) -> bool:
    return Tensor(value).is_static and Tensor(value).size == 1


def _find_source_inputs(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Return the graph inputs that `values` depend on, or none if they depend on more than a few tensors."""
    visited = [value for value in values if value and not is_constant(value)]
    for value in visited:  # the list grows during the loop
        if len(visited) > _MAX_CONDITION_TENSOR_COUNT:
            return []
        operands = get_used_values(producer) if (producer := value.producer()) else []
        visited += [
            operand for operand in dict.fromkeys(operands) if not is_constant(operand) and operand not in visited
        ]
    return [value for value in visited if value.is_graph_input()]


class Dequantize(Pass):
    """Convert a quantized model to a float model with the same weights, without the rounding of activations."""

    name = "dequantize"
    rules = _DEQUANTIZATION_RULES + _FLOAT_RULES + _QLINEAR_RULES

    def run(self, context: PassContext) -> None:
        _apply_in_sweep(context.editor, self.rules, _is_quantization_candidate)


def _is_quantization_candidate(node: ir.Node) -> bool:
    """Return whether `Dequantize` may rewrite `node`. It expands float operators to infer the types after them."""
    bodies = get_subgraphs(node)
    return not bodies or any(is_quantized_op(inner) for body in bodies for inner in body.all_nodes())


def _apply_in_sweep(
    editor: Editor,
    rules: RuleSet,
    is_selected: Callable[[ir.Node], bool],
    is_accepted: Callable[[RewriteCandidate], bool] = lambda candidate: True,
) -> None:
    """Apply the first accepted rule at each selected node of the main graph, and then at the nodes that it built."""

    def rewrite_node(node: ir.Node) -> list[ir.Node]:
        if node.graph is editor.model.graph and is_selected(node):
            for candidate in rules.propose_candidates(editor, node):
                if is_accepted(candidate):
                    editor.commit(candidate)
                    return candidate.builder.nodes
                candidate.discard()
        return []

    canonicalize_model(editor, rewrite_node)
