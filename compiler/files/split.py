"""Splits a compiled model into one model for each partition, and writes them with their manifest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from compiler.files.manifest import MANIFEST_NAME, Manifest, Part, Port, read_manifest
from compiler.files.transaction import open_transaction, require_writable
from compiler.files.writing import compute_sha256, write_file, write_model
from passes import Legalize, Spell
from passes.base import copy_model
from passes.partitioning.record import RECORD_KEY
from patterns import InputError
from patterns.graph.views import get_used_values
from targets import ExecutionPlan, Partition, Target, find_target

SPLIT_FILE_PATTERN = rf"\d+_(npu|host)\.onnx|{MANIFEST_NAME}"  # the names that `write_split` may overwrite


def write_split(
    model: ir.Model,
    plan: ExecutionPlan,
    target: Target,
    directory: str | os.PathLike[str],
    head: ir.Model | None = None,
    described_ports: Sequence[Port] = (),
) -> Manifest:
    """Write one model for each partition of `plan` and the manifest to `directory`, in one transaction.

    `head` becomes a last host part. Parts that only the previous manifest lists are deleted. A tensor with the name of
    one of `described_ports` gets its description.
    """
    directory, descriptions = Path(directory), {port.name: port for port in described_ports}
    partitions = plan.partitions or [Partition("0_host", False, ())]
    part_models = list(zip(partitions, _extract_parts(model, partitions)))
    if head is not None:
        part_models.append((Partition(f"{len(part_models)}_host", False, ()), head))
    opset = target.opset or model.opset_imports[""]
    require_writable(directory, is_directory=True)
    previous_parts = read_manifest(directory).parts if (directory / MANIFEST_NAME).exists() else []
    with open_transaction() as transaction:
        parts = [
            _write_part(
                partition, _convert_opset(part, opset, is_host=not partition.on_accelerator), directory, descriptions
            )
            for partition, part in part_models
        ]
        for stale in {part.file for part in previous_parts} - {part.file for part in parts}:
            transaction.remove_file(directory / stale)
        inputs, outputs = _get_interface(model, descriptions)
        if head is not None:
            known = {port.name for port in (*inputs, *outputs)}
            inputs, outputs = inputs + [port for port in parts[-1].inputs if port.name not in known], parts[-1].outputs
        manifest = Manifest(target.name, inputs, outputs, parts, list(plan.host_fallbacks), plan.int16_nodes)
        write_file(directory / MANIFEST_NAME, manifest.to_json())
    return manifest


def _write_part(partition: Partition, model: ir.Model, directory: Path, descriptions: Mapping[str, Port]) -> Part:
    name = f"{partition.name}.onnx"
    staged = write_model(model, directory / name)
    digests = {file: compute_sha256(path) for file, path in {name: staged.path, **staged.weight_files}.items()}
    return Part(name, partition.device, model.opset_imports[""], *_get_interface(model, descriptions), digests)


def _extract_parts(model: ir.Model, partitions: Sequence[Partition]) -> Iterator[ir.Model]:
    """Yield the subgraph of `model` for each of `partitions`, as a model of its own."""
    graph = model.graph
    metadata = {key: value for key, value in model.metadata_props.items() if key != RECORD_KEY}
    partition_index = {name: index for index, part in enumerate(partitions) for name in part.nodes}
    node_index = {node: index for index, node in enumerate(graph)}
    members: list[list[ir.Node]] = [[] for _ in partitions]
    boundary_values = set(graph.outputs)
    for node in (node for node in graph if node.name in partition_index):
        members[partition_index[node.name or ""]].append(node)
        producers = ((value, value.producer()) for value in get_used_values(node))
        boundary_values.update(
            value
            for value, producer in producers
            if producer and partition_index.get(producer.name or "") != partition_index[node.name or ""]
        )

    def is_assigned(node: ir.Node | None) -> bool:
        return node is not None and node.name in partition_index

    for index, (part, nodes) in enumerate(zip(partitions, members)):
        outputs = [value for node in nodes for value in node.outputs if value in boundary_values]
        if index == len(partitions) - 1:  # constant outputs go to the last part
            unassigned = (value for value in graph.outputs if not is_assigned(value.producer()))
            outputs += [value for value in unassigned if not value.is_graph_input() or not outputs]
        part_nodes, used_values = set(nodes), [*(value for node in nodes for value in get_used_values(node)), *outputs]
        for value in used_values:  # grows: each part copies the constant nodes that are in no partition
            if (producer := value.producer()) and not is_assigned(producer) and producer not in part_nodes:
                part_nodes.add(producer)
                used_values += get_used_values(producer)
        external_values = [value for value in dict.fromkeys(used_values) if value.producer() not in part_nodes]
        if untyped := [value.name for value in external_values if value.type is None and not value.is_initializer()]:
            raise InputError(
                f"cannot split the model at {untyped[0]}, whose type is not known. "
                "State it in the source's value_info, or omit --split"
            )
        view = ir.GraphView(
            [value for value in external_values if value.is_graph_input() or not value.is_initializer()],
            outputs,
            nodes=sorted(part_nodes, key=node_index.__getitem__),
            initializers=[value for value in external_values if value.is_initializer()],
            opset_imports=dict(model.opset_imports),
            name=part.name,
        )
        yield copy_model(
            ir.Model(
                view.clone(),
                ir_version=model.ir_version,
                producer_name=model.producer_name,
                metadata_props=dict(metadata),
            )
        )


def _convert_opset(part: ir.Model, opset: int, *, is_host: bool) -> ir.Model:
    """Return `part` at `opset`, or at the lowest later one that has its operators, with the matching IR version.

    One host operator can force the flat model to an opset that a board's ONNX Runtime cannot load.
    """
    if part.opset_imports == {"": opset}:
        return part
    plain_onnx = find_target("onnx", opset=opset)
    converted = Spell(plain_onnx)(part).model
    if is_host and converted.opset_imports[""] > opset:
        lowered = Spell(plain_onnx)(Legalize(plain_onnx)(part)).model
        return min(converted, lowered, key=lambda model: model.opset_imports[""])
    return converted


def _get_interface(model: ir.Model, descriptions: Mapping[str, Port]) -> tuple[list[Port], list[Port]]:
    """Return the inputs of `model` that have no default value, and its outputs."""
    inputs, outputs = (
        [Port.from_value(value).copy_description(descriptions.get(value.name or "")) for value in values]
        for values in ([value for value in model.graph.inputs if not value.is_initializer()], model.graph.outputs)
    )
    return inputs, outputs
