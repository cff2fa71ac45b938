"""Extracts the subgraph between given tensors."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from compiler.suggestions import create_unknown_name_error
from patterns import Editor, InputError, Op, Tensor
from patterns.graph.ir_compat import count_uses
from patterns.graph.views import is_constant


def index_tensors(graph: ir.Graph) -> dict[str, ir.Value]:
    """Return the inputs and node outputs of `graph` by name."""
    return {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs)) if value.name}


def find_nodes(graph: ir.Graph, names: Collection[str]) -> Iterator[ir.Node]:
    """Yield, for each of `names`, the node with that name or the producer of the tensor with that name."""
    if names:
        nodes = {value.name or "": node for node in graph for value in node.outputs}
        nodes |= {node.name or "": node for node in graph}
        yield from (nodes[name] for name in _parse_names("node", names, nodes))


def _parse_names(category: str, arguments: Iterable[str], known: Collection[str]) -> Iterator[str]:
    """Yield the names in `arguments`, split at commas unless the whole argument is `known`. Reject unknown names."""
    for argument in arguments:
        for name in [argument] if argument in known else map(str.strip, argument.split(",")):
            if name not in known:
                raise create_unknown_name_error(category, name, known)
            yield name


def resolve_tensor_names(graph: ir.Graph, names: Iterable[str], *, as_inputs: bool) -> list[str]:
    """Return the tensors that `names` denote. A node denotes its outputs, or with `as_inputs` its variable inputs."""
    known = {
        node.name or "": [v for v in (node.inputs if as_inputs else node.outputs) if v and not is_constant(v)]
        for node in graph
    }
    known |= {name: [value] for name, value in index_tensors(graph).items()}
    resolved = []
    for name in _parse_names("tensor or node", names, known):
        if not (tensors := [value.name for value in known[name] if value.name]):
            raise InputError(f"{name} only computes a constant: cut at a node that the input reaches")
        resolved += tensors
    return list(dict.fromkeys(resolved))


def prune_to_outputs(model: ir.Model, typed: ir.Graph, outputs: Sequence[str]) -> None:
    """Make `outputs` the outputs of `model` and remove the dead nodes. Inputs and Shape nodes stay as they are."""
    model.graph.outputs[:] = _get_typed_values(model.graph, typed, outputs)
    editor = Editor(model)
    _erase_dead_nodes(editor)
    editor.flush()


def extract_subgraph(model: ir.Model, typed: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Cut `model` in place at `inputs` and `outputs`. Its own inputs stay if they are still used.

    `typed` is the same graph, canonicalized.
    """
    editor, graph, typed_values = Editor(model), model.graph, index_tensors(typed)
    cut_inputs = _get_typed_values(graph, typed, inputs)
    if outputs:
        graph.outputs[:] = _get_typed_values(graph, typed, outputs)
    for op in map(Op, graph):  # exporters take sizes from earlier tensors, which must not keep those alive
        if op.type in ("Shape", "Size"):
            size = Tensor(typed_values.get(op.output.name, op.output.value))
            if size.is_constant:
                editor.replace(op.output.value, editor.constants.intern(size.array))
    new_inputs = [_convert_to_input(editor, value) for value in cut_inputs]
    _erase_dead_nodes(editor)
    if unused := [value.name for value in new_inputs if not _is_used(value)]:
        raise InputError(f"no output depends on {unused[0]}. Omit it from --inputs, or choose later --outputs")
    graph.inputs[:] = dict.fromkeys([*new_inputs, *filter(_is_used, graph.inputs)])
    editor.flush()


def _get_typed_values(graph: ir.Graph, typed: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    """Return the values of `graph` called `names`, after copying their types and shapes from `typed`."""
    values, typed_values = index_tensors(graph), index_tensors(typed)
    for name in names:
        if name not in values or typed_values[name].type is None:
            raise InputError(f"cannot cut at {name}, whose type is not known. Choose a tensor before or after it")
        values[name].type, values[name].shape = typed_values[name].type, typed_values[name].shape
    return [values[name] for name in names]


def _erase_dead_nodes(editor: Editor) -> None:
    for node in reversed(editor.model.graph):
        editor.erase_if_dead(node)


def _convert_to_input(editor: Editor, value: ir.Value) -> ir.Value:
    if value.is_graph_input():
        return value
    new_input = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.name = editor.create_unique_name(f"{value.name}/unused")
    value.replace_all_uses_with(new_input, replace_graph_outputs=True)
    return new_input


def _is_used(value: ir.Value) -> bool:
    return bool(count_uses(value)) or value.is_graph_output()
