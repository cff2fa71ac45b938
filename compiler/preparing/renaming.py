"""`--rename`: gives inputs and outputs new names."""

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from compiler.analysis.ports import describe_outputs
from compiler.options import PerInput
from compiler.preparing.image_inputs.fit import IMAGE_FIT_KEY_PREFIX
from compiler.preparing.image_inputs.preprocessing import NETWORK_SIZE_KEY_PREFIX
from compiler.preparing.outputs.roles import ROLE_KEY_PREFIX
from compiler.suggestions import create_unknown_name_error
from passes import normalise
from patterns import Editor, InputError
from targets.input_format import FORMAT_KEY_PREFIX, PREPROCESSING_KEY_PREFIX

# The metadata keys that end in the name of an input or output.
_KEY_PREFIXES = (
    FORMAT_KEY_PREFIX,
    PREPROCESSING_KEY_PREFIX,
    IMAGE_FIT_KEY_PREFIX,
    NETWORK_SIZE_KEY_PREFIX,
    ROLE_KEY_PREFIX,
)


def rename_interface(model: ir.Model, head: ir.Model | None, requested: PerInput[str]) -> None:
    """Rename the inputs and outputs of `model` and `head`. `requested` maps old names to new ones, or is "auto"."""
    new_names = dict(requested) if isinstance(requested, Mapping) else {} if requested is None else {"": requested}
    if not new_names:
        return
    if "" in new_names:
        if (text := new_names.pop("")) != "auto":
            raise InputError(f"--rename takes OLD=NEW or auto, got {text!r}")
        new_names = _create_role_names(model) | new_names
    models = [model] if head is None else [model, head]
    known = dict.fromkeys(value.name or "" for each in models for value in (*each.graph.inputs, *each.graph.outputs))
    for old_name, new_name in new_names.items():
        if old_name not in known:
            raise create_unknown_name_error("input or output", old_name, known)
        if not isinstance(new_name, str) or not new_name:
            raise InputError(f"--rename needs a new name for {old_name}, got {new_name!r}")
    name_counts = Counter(new_names.get(name, name) for name in known)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise InputError(f"--rename gives two inputs or outputs the name {duplicates[0]}. Give each its own")
    for each in models:
        _apply_names(each, new_names)


def _create_role_names(model: ir.Model) -> dict[str, str]:
    """Return names such as `scores_stride8` for the outputs of `model` that have a role."""
    ports = [port for port in describe_outputs(normalise(model).model) if port.role]
    if not ports:
        raise InputError("--rename auto needs the output roles that --cut-head finds. Use --rename OLD=NEW")
    names, counts = {}, Counter[str]()
    for port in ports:
        prefix = f"{port.role}_stride{port.stride}" if port.stride else f"{port.role}"
        counts[prefix] += 1
        names[port.name] = prefix if counts[prefix] == 1 else f"{prefix}_{counts[prefix]}"
    return names


def _apply_names(model: ir.Model, new_names: Mapping[str, str]) -> None:
    """Rename the interface of `model`, and any inner tensor that already has one of the new names."""
    editor, graph, taken = Editor(model), model.graph, set(new_names.values())
    interface = dict.fromkeys([*graph.inputs, *graph.outputs])
    renamed = {value: new_names[value.name] for value in interface if value.name and value.name in new_names}
    scopes = [graph, *graph.subgraphs()]
    values = [value for scope in scopes for value in (*scope.inputs, *scope.initializers.values())]
    values += [value for node in graph.all_nodes() for value in node.outputs]
    for value in dict.fromkeys(values):
        if value in renamed or (value.name in taken and value not in interface):  # two values may swap names
            value.name = editor.create_unique_name(f"{value.name}/inner")
    for value, name in renamed.items():
        value.name = name
    metadata = model.metadata_props
    keys = [(prefix + old, prefix + new) for prefix in _KEY_PREFIXES for old, new in new_names.items()]
    metadata.update({new_key: metadata.pop(old_key) for old_key, new_key in keys if old_key in metadata})
