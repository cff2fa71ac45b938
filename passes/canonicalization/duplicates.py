"""Common subexpression elimination."""

from collections.abc import Hashable

import onnx_ir as ir

from passes.base import Pass
from passes.context import PassContext
from patterns import Op
from patterns.graph.editor import RewriteCandidate
from patterns.graph.views import get_array, is_constant
from patterns.semantics.inference import get_attribute_key
from patterns.semantics.schemas import COMMUTATIVE, CONTROL_FLOW, QUANTIZERS, RANDOM

# Each operator of a quantized model keeps a Q/DQ pair of its own, which is how importers recognise it.
_UNMERGED_OPS = RANDOM | CONTROL_FLOW | QUANTIZERS
_MAX_COMPARED_ELEMENTS = 16


class MergeDuplicates(Pass):
    """Merge nodes that apply the same operator to the same inputs."""

    name = "merge-duplicates"

    def run(self, context: PassContext) -> None:
        editor = context.editor
        nodes_by_key: dict[Hashable, ir.Node] = {}
        for node in editor.list_nodes():
            if node.domain or node.op_type in _UNMERGED_OPS or Op(node).is_frozen:
                continue
            original = nodes_by_key.setdefault(_compute_node_key(node), node)
            if original is not node and not any(value.is_graph_output() for value in node.outputs):
                editor.commit(
                    RewriteCandidate(
                        self.name, node, editor.create_builder(), dict(zip(node.outputs, original.outputs))
                    )
                )
        editor.flush_commits()


def _compute_node_key(node: ir.Node) -> Hashable:
    """Return a key that is equal for nodes of one graph that compute the same outputs as `node`."""
    inputs = tuple(map(_compute_value_key, node.inputs))
    is_commutative = node.op_type in COMMUTATIVE and len(inputs) == 2
    omitted_outputs = tuple(value.name == "" for value in node.outputs)
    return (
        id(node.graph),
        node.op_type,
        frozenset(inputs) if is_commutative else inputs,
        get_attribute_key(node),
        omitted_outputs,
    )


def _compute_value_key(value: ir.Value | None) -> Hashable:
    """Return the contents of `value` if it is a small constant, else `value` itself, which compares by identity."""
    if (
        value is not None
        and is_constant(value)
        and value.const_value
        and value.const_value.size <= _MAX_COMPARED_ELEMENTS
    ):
        array = get_array(value)
        return value if array.dtype == object else (array.dtype, array.shape, array.tobytes())
    return value
