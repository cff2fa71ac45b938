"""Builds the model that the passes start from, and that verification compares with."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from compiler.files.reading import ModelLike, read_model
from compiler.options import Options
from compiler.preparing.cutting import extract_subgraph, prune_to_outputs, resolve_tensor_names
from compiler.preparing.image_inputs.fit import record_image_fits
from compiler.preparing.image_inputs.preprocessing import add_preprocessing
from compiler.preparing.input_types import set_input_types
from compiler.preparing.input_values import set_input_values
from compiler.preparing.interface import fix_inputs, require_static
from compiler.preparing.onnxsim import simplify_with_onnxsim
from compiler.preparing.outputs.head import find_network_outputs
from compiler.preparing.outputs.layout import set_output_layout
from compiler.preparing.outputs.roles import record_output_roles
from compiler.preparing.quantized_source import dequantize_model
from compiler.preparing.renaming import rename_interface
from compiler.preparing.resizing import FixedSizeError
from compiler.suggestions import format_list
from passes import Spell, fold_constants, normalise
from patterns.graph.tensor_mapping import clear_tensor_mappings
from targets import Target

_HEAD_OMITTED = "The decoding only fits the exported input size, so --split leaves it out."


class Prepared(NamedTuple):
    model: ir.Model
    notes: list[str]  # on what was assumed or changed
    head: ir.Model | None  # the decoding that `cut_head` removed


def prepare_model(source: ModelLike, target: Target, options: Options) -> Prepared:
    """Return a copy of `source` with the interface that `options` request."""
    model, notes, head = _apply_shapes_and_cuts(lambda: read_model(source), options, static=target.is_accelerator)
    if options.dequantize:
        notes = notes + dequantize_model(model, options)
    clear_tensor_mappings(model)
    notes = notes + set_input_types(model, options.input_type)
    if options.output_format:
        set_output_layout(model, head, options.output_format)
    input_notes = add_preprocessing(model, options, target.toolchain)
    record_image_fits(model, options.image_fit)
    rename_interface(model, head, options.rename)
    if options.cut_head or options.rename:
        notes.append(f"The outputs are now {format_list([value.name or '' for value in model.graph.outputs], 10)}.")
    return Prepared(model, notes + input_notes, head)


def prepare_initial_model(source: ModelLike, target: Target, options: Options) -> Prepared:
    """Return the input of the first pass: `prepare_model`, then onnxsim if `options.simplify`."""
    prepared = prepare_model(source, target, options)
    return prepared._replace(model=simplify_with_onnxsim(prepared.model)) if options.simplify else prepared


def _apply_shapes_and_cuts(load_model: Callable[[], ir.Model], options: Options, *, static: bool) -> Prepared:
    """Apply `input_shapes`, `inputs`, `outputs` and `cut_head`. Nodes that a cut removes need not fit the shapes."""

    def load_pruned_model() -> ir.Model:
        model = load_model()
        if options.outputs:
            typed = _infer_types(model).graph
            prune_to_outputs(model, typed, resolve_tensor_names(typed, options.outputs, as_inputs=False))
        return model

    model = load_pruned_model() if options.input_shapes else load_model()
    try:
        notes = _set_interface(model, options, static=static)
    except FixedSizeError:
        if not options.cut_head:
            raise
        model = load_pruned_model()
        typed = fold_constants(_infer_types(model)).model
        outputs = find_network_outputs(typed.graph)
        prune_to_outputs(model, typed.graph, outputs)
        _extract_head(model, typed, outputs)
        notes = _set_interface(model, replace(options, outputs=outputs), static=static)
        return Prepared(model, [*notes, "Cut off the decoding.", _HEAD_OMITTED], None)
    if not options.cut_head:
        return Prepared(model, notes, None)
    head = _cut_head(model)
    return Prepared(model, [*notes, f"Cut off {len(head.graph)} nodes of decoding."], head)


def _set_interface(model: ir.Model, options: Options, *, static: bool) -> list[str]:
    notes = set_input_values(model, options.input_values, options.input_shapes)
    shapes = {name: shape for name, shape in options.input_shapes.items() if name not in options.input_values}
    if options.inputs or options.outputs:
        notes += _cut_subgraph(model, replace(options, input_shapes=shapes), static=static)
    else:
        notes += fix_inputs(model, shapes, options.dims, static=static)
    if static:
        require_static(model)
    return notes


def _cut_subgraph(model: ir.Model, options: Options, *, static: bool) -> list[str]:
    """Cut at `options.inputs` and `options.outputs`. `input_shapes` may name source inputs and new inputs."""
    source_inputs = {value.name for value in model.graph.inputs} | (set() if options.inputs else {""})
    shapes = options.input_shapes
    notes = fix_inputs(
        model, {name: shapes[name] for name in shapes if name in source_inputs}, options.dims, static=static
    )
    typed = _infer_types(model).graph
    inputs = resolve_tensor_names(typed, options.inputs, as_inputs=True)
    extract_subgraph(model, typed, inputs, resolve_tensor_names(typed, options.outputs, as_inputs=False))
    if inputs and (kept := [value.name or "" for value in model.graph.inputs if value.name not in inputs]):
        notes.append(f"The outputs also depend on {format_list(kept)}, which stays an input.")
    new_input_shapes = {name: shapes[name] for name in shapes if name not in source_inputs}
    return notes + fix_inputs(model, new_input_shapes, static=static)


def _cut_head(model: ir.Model) -> ir.Model:
    """Remove the decoding from `model`, and return it as a model of its own."""
    head = fold_constants(_infer_types(model)).model
    network_outputs = find_network_outputs(head.graph)
    extract_subgraph(model, head.graph, (), network_outputs)
    _extract_head(model, head, network_outputs)
    return Spell("onnx")(head).model


def _extract_head(model: ir.Model, typed: ir.Model, network_outputs: list[str]) -> None:
    """Reduce the canonicalized model `typed` to its decoding, and record in `model` what that does with each output."""
    extract_subgraph(typed, typed.graph, network_outputs, ())
    record_output_roles(model, typed)


def _infer_types(model: ir.Model) -> ir.Model:
    """Inline the functions of `model`, since a cut may lie inside one, and return a canonicalized copy."""
    if model.functions:
        from onnx_ir.passes.common import InlinePass

        InlinePass()(model)
    return normalise(model).model
