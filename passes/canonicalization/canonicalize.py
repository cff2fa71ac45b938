"""Canonicalizes a model in one forward traversal: upgrades each node, infers its types and evaluates constants."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from passes.canonicalization.symbolic_shapes import SymbolicShapeEvaluator
from passes.canonicalization.upgrade import upgrade_node
from patterns import Editor, InputError, MatchFailure, Op
from patterns.graph.annotations import FREEZE_REASON, SOURCE_OPSET, FreezeReason
from patterns.graph.constants import annotate_constant, get_tensor_type, parse_constant_attribute
from patterns.graph.editor import iterate_graphs
from patterns.graph.views import get_array, get_known_bytes, get_subgraphs, is_constant
from patterns.semantics.canonical import canonicalize_node
from patterns.semantics.evaluation import MAX_FREE_GROWTH_BYTES, evaluate_node
from patterns.semantics.inference import infer_node
from patterns.semantics.schemas import WORKING_OPSET, find_signature

MAX_FOLD_BYTES = 256 << 20  # by which the outputs of one evaluated node may exceed its inputs
_MAX_TOTAL_FOLD_BYTES = 4 * MAX_FOLD_BYTES
MAX_REWRITTEN_BYTES = 4 << 30  # bytes of a variable tensor

# May replace a node whose inputs are typed, and returns the nodes that it inserted.
NodeRewriter: TypeAlias = Callable[[ir.Node], list[ir.Node]]


def canonicalize_model(editor: Editor, rewrite_node: NodeRewriter | None = None) -> None:
    """Convert the model of `editor` to the working opset, with canonical parameters and inferred shapes.

    Constant results are stored on their values. Their nodes stay in the graph until constant folding. `rewrite_node`
    is called on each node after it is canonicalized.
    """
    model = editor.model
    if model.functions:
        from onnx_ir.passes.common import InlinePass

        InlinePass()(model)
        editor.reserve_names()
    opset = model.opset_imports.pop("ai.onnx", None) or model.opset_imports.get("", WORKING_OPSET)
    SOURCE_OPSET.set_default(model, opset)
    _make_names_unique(editor)
    _Canonicalizer(editor, opset, rewrite_node).visit_graph(model.graph)
    model.opset_imports[""] = max(opset, WORKING_OPSET)
    model.ir_version = max(model.ir_version, 11)
    editor.flush()
    _freeze_oversized_nodes(editor)


def _freeze_oversized_nodes(editor: Editor) -> None:
    """Freeze the producer and consumers of every variable tensor larger than `MAX_REWRITTEN_BYTES`.

    A rule may build a constant as large as the tensor that it rewrites.
    """
    nodes = editor.list_nodes()
    for value in (*editor.model.graph.inputs, *(value for node in nodes for value in node.outputs)):
        if not is_constant(value) and get_known_bytes(value) > MAX_REWRITTEN_BYTES:
            for node in filter(None, (value.producer(), *value.consumers())):
                FREEZE_REASON.set_default(node, FreezeReason.TOO_LARGE)


def _make_names_unique(editor: Editor) -> None:
    """Rename nodes and values until their names are unique across all subgraphs, so that values can move between
    graphs.
    """
    node_names: set[str | None] = {None, ""}
    value_names: set[str | None] = set()
    for graph in iterate_graphs(editor.model.graph):
        for node in graph:
            if node.name in node_names:
                node.name = editor.create_unique_name(
                    node.name or f"{node.op_type}_{node.outputs[0].name if node.outputs else ''}"
                )
            node_names.add(node.name)
        for value in {*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)}:
            if value.name and value.name in value_names:
                value.name = editor.create_unique_name(value.name)
            value_names.add(value.name)


class _Canonicalizer:
    """Visits nodes in topological order. `opset` is the opset of the source model."""

    def __init__(self, editor: Editor, opset: int, rewrite_node: NodeRewriter | None) -> None:
        self._editor, self._opset, self._rewrite_node = editor, opset, rewrite_node
        self._symbolic_shapes = SymbolicShapeEvaluator(editor.constants)
        self._remaining_fold_bytes = _MAX_TOTAL_FOLD_BYTES

    def visit_graph(self, graph: ir.Graph) -> None:
        """Canonicalize every node of `graph`, and inline each If whose condition is constant."""
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and not value.is_graph_input():
                value.type, value.shape = get_tensor_type(tensor.dtype), ir.Shape(tensor.shape.numpy())
        pending = list(reversed(graph))
        while pending:
            node = pending.pop()
            if node.op_type == "If" and not node.domain and node.inputs[0] is not None and is_constant(node.inputs[0]):
                pending += reversed(self._inline_branch(node, bool(get_array(node.inputs[0]).item())))
            elif self._editor.is_live(node):
                self._visit_node(node)
                if self._rewrite_node and self._editor.is_live(node):
                    pending += reversed(self._rewrite_node(node))

    def _visit_node(self, node: ir.Node) -> None:
        """Canonicalize `node` and its subgraphs. Raise `InputError` if a node of the main graph is ill-typed."""
        if node.op_type == "Constant" and not node.domain:
            _annotate_constant_node(node)
            return
        for body in get_subgraphs(node):
            self.visit_graph(body)
        if node.domain or find_signature(node.op_type) is None:
            return
        try:
            if upgrade_node(self._editor, node, self._opset):
                self._infer_and_evaluate(node)
        except MatchFailure as failure:
            if node.graph is self._editor.model.graph:  # an ill-typed node in a body may never run
                raise InputError(
                    f"node {node.name} does not fit its inputs: {failure}. Check the input shapes"
                ) from None

    def _infer_and_evaluate(self, node: ir.Node) -> None:
        """Canonicalize the parameters of `node`, infer its output shapes, and evaluate it if its inputs are
        constant.
        """
        declared_shapes = [value.shape for value in node.outputs]
        for value in node.outputs:
            value.shape = value.const_value = None
        canonicalize_node(node, self._editor.constants)
        infer_node(node)
        if node.op_type == "Reshape":
            self._symbolic_shapes.refine_reshape(node)
        arrays = self._symbolic_shapes.evaluate(node) or evaluate_node(
            node, max(min(MAX_FOLD_BYTES, self._remaining_fold_bytes), 0)
        )
        for value, array in zip(node.outputs, arrays or ()):
            annotate_constant(value, array)
            self._remaining_fold_bytes -= (
                array.nbytes if array.nbytes > MAX_FREE_GROWTH_BYTES and array.flags.owndata else 0
            )
        for value, shape in zip(node.outputs, declared_shapes):
            if value.shape is None and value.is_graph_output():
                value.shape = shape

    def _inline_branch(self, node: ir.Node, condition: bool) -> list[ir.Node]:
        """Replace the If `node` by the branch that `condition` selects, and return the inserted nodes."""
        branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
        nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(nodes)
        node.prepend(nodes)
        for weight in weights:
            self._editor.model.graph.initializers.add(weight)
        copies = [ir.Node("", "Identity", [result]) for result in results]
        self._editor.insert(copies, node)
        for old, copy in zip(node.outputs, copies):
            self._editor.replace(old, copy.outputs[0])
        self._editor.erase_if_dead(node)
        return nodes + copies


def _annotate_constant_node(node: ir.Node) -> None:
    """Set the type, shape and constant data of the output of the Constant `node`."""
    (name, data), value = next(iter(Op(node).attrs.items())), node.outputs[0]
    if name == "value" and data.dtype != ir.DataType.STRING:
        value.const_value = ir.Tensor(data.numpy(), data.dtype)
        value.type, value.shape = get_tensor_type(data.dtype), data.shape
    elif name.startswith(("value_int", "value_float")):
        annotate_constant(value, parse_constant_attribute(name, data))
    else:
        infer_node(node)
