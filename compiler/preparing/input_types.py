"""Changes the element type of model inputs, for `--input-type`."""

from collections.abc import Mapping

import onnx_ir as ir

from compiler.suggestions import create_unknown_name_error, format_list
from patterns import InputError
from patterns.semantics.schemas import RESHAPES

_TYPES = {"int32": ir.DataType.INT32, "int64": ir.DataType.INT64, "float32": ir.DataType.FLOAT}
# Operators whose outputs have the element type of their first input, and only move its elements.
_MOVEMENT_OPS = RESHAPES | {"Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
# Operands, as (operator type, index), whose element type has no effect on the operator's output.
_TYPE_INDEPENDENT_OPERANDS = {("Cast", 0), ("Shape", 0), ("Size", 0)}
_INDEX_OPERANDS = {("Gather", 1), ("GatherElements", 1), ("ScatterElements", 1)}  # these accept int32 and int64


def set_input_types(model: ir.Model, requested: str | Mapping[str, str] | None) -> list[str]:
    """Give the inputs of `model` the `requested` element types, and return notes for the report.

    A type without an input name applies to every integer input, or to every floating-point input.
    """
    by_name = {"": requested} if isinstance(requested, str) else dict(requested or {})
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    dtypes: dict[str, ir.DataType] = {}
    for name, text in sorted(by_name.items()):  # "" is first, so named inputs override it
        if (dtype := _TYPES.get(text.strip().lower())) is None:
            raise create_unknown_name_error("input type", text, _TYPES)
        if name and name not in inputs:
            raise create_unknown_name_error("input", name, inputs)
        names = [name] if name else [each for each in inputs if _is_same_category(inputs[each], dtype)]
        if not names or not _is_same_category(inputs[names[0]], dtype):
            raise InputError(
                f"--input-type {text} does not apply to {format_list(names or list(inputs))}: it converts integers "
                "to int32 or int64, and floats to float32. For images, use --input-format"
            )
        dtypes |= dict.fromkeys(names, dtype)
    changed = {name: dtype for name, dtype in dtypes.items() if inputs[name].dtype != dtype}
    for name, dtype in changed.items():
        if inputs[name].is_graph_output():
            raise InputError(f"input {name} is also an output, so --input-type cannot change it. Add --outputs")
        _convert_input(model.graph, inputs[name], dtype)
    descriptions = [f"{name} is now {dtype.numpy()}" for name, dtype in changed.items()]
    return [f"Input types changed: {format_list(descriptions)}."] * bool(changed)


def _is_same_category(value: ir.Value, dtype: ir.DataType) -> bool:
    """Return whether `value` is a tensor of floats if `dtype` is a float, or else one of integers or booleans."""
    if not isinstance(value.type, ir.TensorType):
        return False
    source = value.type.dtype
    return source.is_floating_point() if dtype.is_floating_point() else source.is_integer() or source.name == "BOOL"


def _convert_input(graph: ir.Graph, graph_input: ir.Value, dtype: ir.DataType) -> None:
    """Set the type of `graph_input`, and cast it back only for the consumers that depend on the source type.

    An accelerator may run a Gather with int32 indices, but not a Cast to int64 or a Gather that consumes one.
    """
    source_dtype, worklist = graph_input.dtype, [graph_input]
    assert source_dtype is not None
    used_names = {value.name for node in graph.all_nodes() for value in (*node.inputs, *node.outputs) if value}
    used_names |= {value.name for value in graph.inputs} | set(graph.initializers)
    top_level_nodes = set(graph)
    for value in worklist:
        value.type = ir.TensorType(dtype)
        dependent_uses = []
        for node, index in value.uses():
            operand = (node.op_type if not node.domain else "", index)
            has_graph_output = any(output.is_graph_output() for output in node.outputs)
            if operand[0] in _MOVEMENT_OPS and index == 0 and node in top_level_nodes and not has_graph_output:
                worklist += node.outputs
            elif operand not in _TYPE_INDEPENDENT_OPERANDS | _INDEX_OPERANDS:
                dependent_uses.append((node, index))
        if dependent_uses:
            name = f"{value.name}_{source_dtype.numpy()}"
            while name in used_names:
                name += "_"
            used_names.add(name)
            output = ir.val(name, source_dtype, value.shape)
            cast = ir.node("Cast", [value], {"to": int(source_dtype)}, outputs=[output], name=name)
            if producer := value.producer():
                graph.insert_after(producer, cast)
            else:
                graph.insert_before(graph[0], cast)
            for node, index in dependent_uses:
                node.replace_input_with(index, output)
