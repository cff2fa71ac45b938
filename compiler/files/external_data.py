"""Resolves the external tensors of a model to files that it is allowed to read."""

import os
from collections.abc import Iterator, MutableMapping
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from compiler.files.transaction import resolve_path
from patterns import InputError

_MIN_MAPPED_BYTES = 16 << 20  # smaller tensors are read, because each live mapping holds a file descriptor


def resolve_external_tensors(
    model: ir.Model, label: str, directory: Path | None, path: Path | None = None
) -> set[Path]:
    """Replace each external tensor of `model` by one that reads its validated file on use. Return those files.

    Locations are relative to `directory`, or, if that is None, to the base directory that the caller gave the
    tensors. `path` is the model's file, if it has one. `label` names the model in error messages.
    """
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    values = [
        value
        for graph in dict.fromkeys([*graphs, *(body for graph in graphs for body in graph.subgraphs())])
        for value in graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor)
    ]
    attribute_maps = [*(node.attributes for node in nodes), *(each.attributes for each in model.functions.values())]
    attributes = [(owner, attribute) for owner in attribute_maps for attribute in _iterate_external(owner)]
    tensors = [value.const_value for value in values] + [t for _, attr in attributes for t in _get_tensors(attr)]
    # `onnx_ir.load` sets no base directory inside functions.
    default = directory or next((t.base_dir for t in tensors if isinstance(t, ir.ExternalTensor) and t.base_dir), None)
    locate_file, files = cache(_locate_file), set[Path]()

    def resolve_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if type(tensor) is not ir.ExternalTensor or not default or tensor.raw is not None or not tensor.valid():
            return tensor
        file = locate_file(Path(tensor.location), Path(tensor.base_dir or default), path, label)
        files.add(file)
        return _create_lazy_tensor(tensor, file, label)

    for value in values:
        value.const_value = value.const_value and resolve_tensor(value.const_value)
    for owner, attribute in attributes:
        resolved = [resolve_tensor(tensor) for tensor in _get_tensors(attribute)]
        data = resolved[0] if attribute.type == ir.AttributeType.TENSOR else resolved
        owner[attribute.name] = ir.Attr(attribute.name, attribute.type, data, doc_string=attribute.doc_string)
    return files


def _iterate_external(attributes: MutableMapping[str, ir.Attr]) -> Iterator[ir.Attr]:
    for attribute in attributes.values():
        if any(isinstance(tensor, ir.ExternalTensor) for tensor in _get_tensors(attribute)):
            yield attribute


def _get_tensors(attribute: ir.Attr) -> list[ir.TensorProtocol]:
    if attribute.type == ir.AttributeType.TENSOR:
        return [attribute.value]
    return list(attribute.value or ()) if attribute.type == ir.AttributeType.TENSORS else []


def _locate_file(location: Path, directory: Path, model_path: Path | None, label: str) -> Path:
    """Return the real path of `location`, which must be inside the model's directory.

    A model that is a symbolic link has two directories: that of the link, and that of its target.
    """
    directories = [resolve_path(directory), *([resolve_path(model_path).parent] if model_path else [])]
    candidates = [resolve_path(base / location) for base in directories]
    file = next((candidate for candidate in candidates if os.path.exists(candidate)), candidates[0])
    if ".." in location.parts or location.is_absolute():  # only a link may lead out of the first directory
        del directories[1:]
    else:
        directories += _find_blob_directories(directories[0])
    if not any(file.is_relative_to(base) for base in directories):
        raise InputError(f"{label} stores weights in {location}, outside its own directory. Copy them beside the model")
    if not file.is_file():
        raise InputError(f"{label} stores its weights in {location}, which is missing. Copy that file beside the model")
    return file


def _find_blob_directories(directory: Path) -> list[Path]:
    """Return the directories that the links in `directory` point into, if it is in a Hugging Face cache snapshot.

    Files in `CACHE/models--NAME/snapshots` link to `CACHE/models--NAME/blobs`, and those may link to `CACHE/blobs`.
    """
    repositories = [path.parent for path in directory.parents if path.name == "snapshots" and "--" in path.parent.name]
    return [base / "blobs" for repository in repositories for base in (repository, repository.parent)]


def _create_lazy_tensor(tensor: ir.ExternalTensor, file: Path, label: str) -> ir.TensorProtocol:
    """Return `tensor` as read from `file` on each use.

    Only the tensor's own byte range is mapped. onnx-ir maps the whole file for each, which exhausts address space.
    """
    offset, dtype, shape, byte_count = tensor.offset or 0, tensor.dtype, tensor.shape, tensor.nbytes
    if offset < 0 or byte_count < 0 or 0 < (tensor.length or 0) < byte_count:
        raise InputError(f"the constant {tensor.name} of {label} does not hold the data of its shape. Export it again")
    if file.stat().st_size < offset + byte_count:
        raise InputError(f"the weights file {tensor.location} is truncated. Copy or download it again")

    def read_tensor() -> ir.TensorProtocol:
        if byte_count < _MIN_MAPPED_BYTES or dtype.bitwidth < 8:
            located = ir.ExternalTensor(file, offset, byte_count, dtype, shape=shape, name=tensor.name)
            return ir.external_data.convert_tensors_from_external([located])[0]
        mapped = np.memmap(file, dtype.numpy().newbyteorder("<"), "r", offset, shape.numpy())
        return ir.Tensor(np.asarray(mapped), dtype, name=tensor.name)

    return ir.LazyTensor(read_tensor, dtype, shape, name=tensor.name)
