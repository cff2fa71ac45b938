"""Converts a canonicalized model to the output opset."""

import numpy as np
import onnx
import onnx_ir as ir

from passes.context import PassContext
from passes.legalization.legalize import TargetPass, get_output_opset
from passes.opset.compatibility import find_lowest_opset
from passes.opset.schema_changes import ATTRIBUTES_TO_INPUTS, GRID_SAMPLE_MODES_BEFORE_20
from patterns import Editor, Op
from patterns.graph.editor import RewriteRecord
from patterns.semantics.schemas import find_signature
from targets import Target, find_target


class Spell(TargetPass):
    """Convert every node to the target's opset, or to the next higher one that can express them all."""

    name = "spell"

    def __init__(self, target: Target | str | int) -> None:
        """`target` is a target or its name, or an opset number."""
        super().__init__(find_target("onnx", opset=target) if isinstance(target, int) else target)

    def run(self, context: PassContext) -> None:
        editor = context.editor
        model, ops = editor.model, [Op(node) for node in editor.list_nodes()]
        opset = find_lowest_opset(ops, get_output_opset(self.target, model))
        for op in ops:
            _convert_node(editor, op, opset)
        domains = {op.node.domain for op in ops}
        for domain in set(model.opset_imports) - domains:
            del model.opset_imports[domain]
        model.opset_imports[""] = opset
        imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
        model.ir_version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
        editor.flush()
        editor.record(RewriteRecord(self.name, ()))


def _convert_node(editor: Editor, op: Op, opset: int) -> None:
    """Rewrite the attributes and inputs of `op` in place to match its schema at `opset`."""
    old, node = find_signature(op.type, opset), op.node
    if old is None:
        return
    attributes = node.attributes.data
    for change in ATTRIBUTES_TO_INPUTS.get(op.type, ()):
        if opset < change.since:
            data = getattr(op, change.input) if op.operand(change.input) else {"DFT": -2}.get(op.type)
            editor.constants.set_parameter(node, change.input, None)
            if data not in (None, ()):
                attributes[change.attribute] = ir.Attr(change.attribute, old.attribute_types[change.attribute], data)
    for name in [name for name in attributes if name not in old.attribute_types]:
        del attributes[name]
    if op.type == "GridSample" and opset < 20:
        attributes["mode"] = ir.AttrString("mode", GRID_SAMPLE_MODES_BEFORE_20[op.mode])
    elif op.type == "Resize" and opset < 13:
        for name in ("roi", "scales"):
            if op.operand(name) is None:
                editor.constants.set_parameter(node, name, np.zeros(0, np.float32))
    elif op.type == "LayerNormalization" and op.input.value.shape is not None and op.axis >= 0:
        attributes["axis"] = ir.AttrInt64("axis", op.axis - op.input.rank)  # importers look for -1
