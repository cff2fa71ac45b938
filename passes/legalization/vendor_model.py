"""Extracts the part of a compiled model that a toolchain with `requires_plain_interface` loads.

The compiled model keeps the user's interface. The vendor model has the same nodes, except the input conversions.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from passes.base import copy_model
from patterns import Editor
from targets import ExecutionPlan, HostReason, Toolchain
from targets.input_format import InputStage, erase_input_format


class VendorInput(NamedTuple):
    """How an input of the vendor model corresponds to the compiled model."""

    source_input: str  # the model input that it is computed from
    source_tensor: str  # the tensor that has its values: that input, or the output of its conversion
    stage: InputStage | None = None  # the preprocessing that the config applies, if the conversion is more than a Cast


class VendorModel(NamedTuple):
    """A model for the vendor's tool. Without `changes`, it is the compiled model itself."""

    model: ir.Model
    inputs: dict[str, VendorInput]  # by name
    changes: list[str]


def extract_vendor_model(model: ir.Model, plan: ExecutionPlan, toolchain: Toolchain) -> VendorModel:
    """Return the model that `toolchain` loads for the compiled `model`, which is not modified."""
    names = [value.name or "" for value in model.graph.inputs]
    unchanged = VendorModel(model, {name: VendorInput(name, name) for name in names}, [])
    if not toolchain.requires_plain_interface:
        return unchanged
    editor = Editor(copy_model(model))
    graph, conversions = editor.model.graph, set(plan.get_nodes_with_reason(HostReason.INPUT_CONVERSION))
    inputs, changes = {}, []
    if not re.fullmatch(r"[\w.-]{1,64}", graph.name or "", re.ASCII):  # the tool uses it as a file name
        graph.name = "model"
        changes.append("the graph is renamed")
    for name, value in zip(names, list(graph.inputs)):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
            changes.append("unused inputs are removed")
            continue
        if (sanitized := toolchain.sanitize_name(name)) != name:
            value.name = editor.create_unique_name(sanitized)
            changes.append("inputs are renamed")
        stage = plan.input_stages.get(name)
        converted = _find_converted_values(value, conversions)
        inputs[value.name or ""] = VendorInput(name, converted[0].name or "" if converted else name, stage)
        for result in converted:
            value.type, value.shape = result.type, result.shape
            result.replace_all_uses_with(value)
            editor.erase_if_dead(result.producer())
            changes.append("the config replaces the input conversions")
        if stage:
            erase_input_format(editor.model, name)
        if value.dtype and (dtype := toolchain.get_input_dtype(value.dtype)) != value.dtype:
            _insert_input_cast(editor, value, dtype)
            changes.append(f"inputs become {dtype.numpy()}")
    editor.flush()
    return VendorModel(editor.model, inputs, list(dict.fromkeys(changes))) if changes else unchanged


def _find_converted_values(model_input: ir.Value, conversions: Collection[str]) -> list[ir.Value]:
    """Return the results of the nodes called `conversions` that follow `model_input`, where other nodes use them."""
    values = [model_input]
    for value in values:  # grows
        results = (node.outputs[0] for node in value.consumers() if node.name in conversions)
        values += [result for result in results if result not in values]
    return [value for value in values[1:] if any(node.name not in conversions for node in value.consumers())]


def _insert_input_cast(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    """Change the graph input `value` to `dtype`, and insert a Cast that gives its consumers the previous type."""
    graph, name = editor.model.graph, editor.create_unique_name(f"{value.name}_cast")
    output = ir.val(name, value.dtype, value.shape)
    value.replace_all_uses_with(output, replace_graph_outputs=True)
    graph.insert_before(graph[0], ir.node("Cast", [value], {"to": int(output.dtype or 0)}, outputs=[output], name=name))
    value.type = ir.TensorType(dtype)
