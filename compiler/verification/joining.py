"""Joins the parts of a split directory into one model, so that it can be verified like any other."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from compiler.files.manifest import read_manifest, verify_digests
from compiler.files.reading import read_model
from passes import normalise
from patterns import InputError


def join_split(directory: Path) -> ir.Model:
    """Return one model with the nodes of every part in `directory`, connected by tensor name.

    If the parts have different opsets, they are canonicalized to a common one.
    """
    manifest = read_manifest(directory)
    verify_digests(manifest, directory)
    parts = [read_model(directory / part.file) for part in manifest.parts]
    if not parts:
        raise InputError(f"the manifest in {directory} lists no part. Compile again with --split")
    if len({part.opset_imports.get("") for part in parts}) > 1:
        parts = [normalise(part).model for part in parts]
    opsets = {domain: version for part in parts for domain, version in part.opset_imports.items()}
    graph = ir.Graph([port.to_value() for port in manifest.inputs], [], nodes=[], opset_imports=opsets, name="joined")
    boundary_values = {value.name: value for value in graph.inputs}

    def get_boundary_value(name: str | None) -> ir.Value:
        if name not in boundary_values:
            raise InputError(f"no part in {directory} produces {name} before its use. Compile again with --split")
        return boundary_values[name]

    for index, part in enumerate(parts):
        inputs = {value: get_boundary_value(value.name) for value in part.graph.inputs if not value.is_initializer()}
        outputs = {value.name: inputs.get(value, value) for value in part.graph.outputs}
        part.graph.inputs.clear()
        part.graph.outputs.clear()
        for value, replacement in inputs.items():
            value.replace_all_uses_with(replacement)
        _move_contents(part.graph, graph, suffix=f" (part {index})")
        boundary_values |= outputs
    graph.outputs.extend(get_boundary_value(port.name) for port in manifest.outputs)
    model = ir.Model(
        graph,
        ir_version=max(part.ir_version for part in parts),
        producer_name=parts[0].producer_name,
        metadata_props=dict(parts[0].metadata_props),
    )
    return NameFixPass()(model).model  # several parts may have a copy of one constant node


def _move_contents(source: ir.Graph, destination: ir.Graph, suffix: str) -> None:
    """Move the nodes and initializers of `source` to `destination`. A duplicate initializer name gets `suffix`."""
    nodes, initializers = list(source), list(source.initializers.values())
    source.remove(nodes)
    source.initializers.clear()
    for value in initializers:
        if value.name in destination.initializers:
            value.name = f"{value.name}{suffix}"
        destination.register_initializer(value)
    destination.extend(nodes)
