"""Changes to names and attributes that a vendor's importer requires. They do not affect what a model computes."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from patterns import Editor
from patterns.graph.views import get_qualified_op_type
from patterns.semantics.schemas import get_signature


class AdaptToImporter(TargetPass):
    """Replace the names that the vendor's tool cannot handle, and remove the default attributes that it rejects."""

    name = "adapt-to-importer"

    def run(self, context: PassContext) -> None:
        if toolchain := self.target.toolchain:
            _sanitize_names(context.editor, toolchain.sanitize_name)
            for node in context.editor.model.graph:
                _remove_default_attributes(node, toolchain.omitted_attributes.get(get_qualified_op_type(node), ()))


def _remove_default_attributes(node: ir.Node, names: Iterable[str]) -> None:
    for name in names:
        if name in node.attributes and node.attributes[name].value == get_signature(node.op_type).defaults[name].value:
            del node.attributes[name]


def _sanitize_names(editor: Editor, sanitize: Callable[[str], str]) -> None:
    """Apply `sanitize` to every node and value name, except graph inputs and outputs."""
    graph = editor.model.graph
    values = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    inner = (value for value in values if not (value.is_graph_input() or value.is_graph_output()))
    named: list[ir.Node | ir.Value] = [*graph, *inner]
    for item in named:
        if item.name and (name := sanitize(item.name)) != item.name:
            item.name = editor.create_unique_name(name)
