"""Helpers for rule tests: apply rules to a small model, check the result, and compare the values."""

from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from compiler.files.reading import ModelLike, read_model
from compiler.files.writing import serialize_model
from compiler.verification.comparison import compare_models
from compiler.verification.tolerances import find_approximated_nodes
from passes import Spell, fold_constants, normalise
from passes.base import copy_model
from passes.context import PassContext
from patterns import Editor, Rule, RuleSet, apply_rules
from patterns.analysis.assumptions import FINITE_INPUTS


def parse(text: str, opset: int = 18) -> onnx.ModelProto:
    """Return the model that `text` describes in ONNX's text format. Without a header, it imports `opset`."""
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", max(opset, 9))])
    header = "" if text.lstrip().startswith("<") else f'<ir_version: {version}, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(header + text)


@dataclass
class Rewritten:
    """A model after `rewrite`."""

    model: ir.Model
    fired: list[str]

    @property
    def changed(self) -> bool:
        return bool(self.fired)

    @property
    def ops(self) -> list[str]:
        return [node.op_type for node in self.model.graph]

    def why_not(self, rule: Rule) -> str:
        """Return the nearest match of `rule` in the model, and the reason that it failed."""
        return rule.why_not(Editor(self.model))


def rewrite(model: str | ModelLike, *rules: Rule, opset: int = 18, finite_inputs: bool = True) -> Rewritten:
    """Apply rules to ONNX text or a model. Raises `AssertionError` unless the result is valid and equal in value.

    Plain rules run until none matches. Lowerings and alternatives, which a target would choose, are applied once to
    each node of the model. With `finite_inputs`, the model's inputs stand for activations and meet `FINITE`. Without
    it they may be infinite, as in a compilation.
    """
    source = read_model(parse(model, opset) if isinstance(model, str) else model)
    editor = Editor(copy_model(source), approximate=True)
    FINITE_INPUTS.set(editor.model.graph, finite_inputs)
    normalise.run(PassContext(editor))
    fold_constants.run(PassContext(editor))
    editor.rewrite_log.clear()
    target_selected = RuleSet(rule for rule in rules if rule.purpose != "rule")
    for node in editor.list_nodes():
        if editor.is_live(node) and (candidate := next(target_selected.propose_candidates(editor, node), None)):
            editor.commit(candidate)
    apply_rules(editor, RuleSet(rule for rule in rules if rule.purpose == "rule"))
    result = Spell("onnx")(editor.model).model
    _assert_verified(source, result, approximated_nodes=find_approximated_nodes(editor.rewrite_log))
    return Rewritten(editor.model, [entry.rule for entry in editor.rewrite_log])


def assert_same_function(source: ModelLike, result: ModelLike, *, approximate: bool = False) -> None:
    """Raise `AssertionError` unless `result` passes ONNX's checker and computes what `source` does."""
    _assert_verified(read_model(source), read_model(result), approximate=approximate)


def _assert_verified(source: ir.Model, compiled: ir.Model, **options: Any) -> None:
    onnx.checker.check_model(serialize_model(compiled), full_check=True)
    verification = compare_models(source, compiled, **options)
    if verification.status != "verified":
        raise AssertionError(f"{verification.status}: {verification.detail}")
