"""Constant folding and dead code elimination."""

import onnx_ir as ir

from passes.base import Pass
from passes.canonicalization.canonicalize import canonicalize_model
from passes.context import PassContext
from patterns import Editor, Op, Tensor
from patterns.graph.editor import RewriteRecord, is_used
from patterns.graph.ir_compat import count_uses
from patterns.graph.views import get_array, is_constant
from patterns.semantics.evaluation import MAX_FREE_GROWTH_BYTES

_INDEXED_OPS = frozenset(["ScatterND", "ScatterElements", "GatherND", "GatherElements"])


class Canonicalize(Pass):
    """Convert every operator to its canonical form, infer shapes and evaluate constants."""

    name = "normalise"

    def run(self, context: PassContext) -> None:
        canonicalize_model(context.editor)
        context.editor.record(RewriteRecord(self.name, ()))


class FoldConstants(Pass):
    """Replace constant nodes by initializers, unless that more than doubles the model, and remove dead nodes."""

    name = "fold-constants"

    def __init__(self, *, fold_all_indices: bool = False) -> None:
        """With `fold_all_indices`, the indices of scatters and gathers are folded whatever their size.

        Accelerators need this: slice assignment exports index tables that only a lowering can remove.
        """
        self._fold_all_indices = fold_all_indices

    def run(self, context: PassContext) -> None:
        editor = context.editor
        nodes = editor.list_nodes()
        weight_bytes = sum(tensor.nbytes for tensor in editor.model.graph.initializers.tensors())
        remaining_bytes = max(MAX_FREE_GROWTH_BYTES, weight_bytes)
        source_bytes = _compute_source_bytes(nodes)
        for node in reversed(nodes):
            if editor.is_live(node) and is_used(node) and is_constant(node.outputs[0]):
                growth = sum(Tensor(value).nbytes - source_bytes[value] for value in node.outputs)
                if self._fold_all_indices and _is_index_producer(node):
                    _replace_by_initializers(editor, node)
                elif growth <= remaining_bytes:
                    remaining_bytes -= growth
                    _replace_by_initializers(editor, node)
                else:
                    for value in node.outputs:
                        value.const_value = None
            editor.erase_if_dead(node)
        removed = tuple(node.name or "" for node in nodes if not editor.is_live(node))
        editor.flush()
        if removed:
            editor.record(RewriteRecord(self.name, removed))


def _is_index_producer(node: ir.Node) -> bool:
    """Return whether `node` is used, and only as the indices of `_INDEXED_OPS`."""
    uses = [use for value in node.outputs for use in value.uses()]
    return bool(uses) and all(consumer.op_type in _INDEXED_OPS and index == 1 for consumer, index in uses)


def _compute_source_bytes(nodes: list[ir.Node]) -> dict[ir.Value, int]:
    """Return for each constant that `nodes` compute the smaller of its own size and that of its sources, in bytes."""
    source_bytes: dict[ir.Value, int] = {}
    for node in nodes:
        if node.outputs and is_constant(node.outputs[0]):
            op = Op(node)
            is_leaf = op.type in ("Constant", "Shape", "Size")
            input_bytes = (
                0 if is_leaf else sum(source_bytes.get(t.value) or t.nbytes for t in op.inputs if t.is_constant)
            )
            source_bytes |= {t.value: t.nbytes if is_leaf else min(t.nbytes, input_bytes) for t in op.outputs}
    return source_bytes


def _replace_by_initializers(editor: Editor, node: ir.Node) -> None:
    """Replace each used output of the constant `node` by an initializer."""
    for value in node.outputs:
        if count_uses(value) or value.is_graph_output():
            original = node.inputs[0] if node.op_type == "Identity" else None  # how exporters share a weight
            initializer = original or editor.constants.intern(get_array(value))
            initializer.name = initializer.name or (None if value.is_graph_output() else value.name)
            editor.replace(value, initializer)
