"""Writes files and models. Each write joins the active transaction, or commits on its own if there is none."""

import filecmp
import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.external_data import unload_from_model

from compiler.files.temporary import create_temporary_directory
from compiler.files.transaction import open_transaction, resolve_path, stage_file, translate_write_errors
from passes.base import copy_model
from patterns.graph.editor import iterate_graphs
from targets.toolchain import FileContent

_MAX_EMBEDDED_WEIGHT_BYTES = 1900 << 20  # a protobuf message is limited to 2 GiB
_MIN_EXTERNAL_TENSOR_BYTES = 8 << 10  # shape inference cannot read a parameter that is outside the model


class StagedModel(NamedTuple):
    """Where the bytes of a written model can be read until the transaction commits."""

    path: Path
    weight_files: dict[str, Path]  # by the location that the model stores


def write_file(path: str | os.PathLike[str], content: FileContent) -> Path:
    """Write `content` to `path`. Return the staged path, which is valid until the transaction commits."""
    with stage_file(path) as staged, staged.open("wb") as stream:
        data = content() if callable(content) else content.encode() if isinstance(content, str) else content
        stream.writelines([data] if isinstance(data, bytes) else data)
    return staged


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def needs_external_data(model: ir.Model) -> bool:
    """Return whether the initializers of `model` are too large for one protobuf message."""
    return sum(tensor.nbytes for tensor in _iterate_weights(model)) > _MAX_EMBEDDED_WEIGHT_BYTES


def serialize_model(model: ir.Model) -> bytes:
    """Serialize `model` into one message, with any external weights embedded."""
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in _iterate_weights(model)):
        model = copy_model(model)
    return bytes(ir.serde.serialize_model(model).SerializeToString())


def write_model(model: ir.Model, path: str | os.PathLike[str]) -> StagedModel:
    """Write `model` to `path`. Weights that exceed the protobuf limit go to a second file in the same directory."""
    if not needs_external_data(model):
        return StagedModel(write_file(path, serialize_model(model)), {})
    with open_transaction() as transaction, stage_file(path) as staged:
        staged_weights = staged.with_suffix(".data")
        stored = _write_weights(model, staged_weights)
        weights_path = _select_weights_path(staged_weights, resolve_path(path))
        _set_weights_location(stored, weights_path.name)
        ir.save(stored, staged, format="protobuf")
        if not weights_path.exists():
            transaction.add_file(weights_path, staged_weights, is_dependency=True)
    return StagedModel(staged, {weights_path.name: staged_weights})


@contextmanager
def write_temporary_model(model: ir.Model) -> Iterator[Path]:
    """Yield the path of a copy of `model` with external weights in `TMPDIR`. It is part of no transaction."""
    with create_temporary_directory() as directory:
        path = directory / "model.onnx"
        with translate_write_errors(f"a temporary copy of the model in {directory.parent} (TMPDIR)"):
            ir.save(_write_weights(model, path.with_suffix(".data")), path)
        yield path


def _iterate_weights(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    return (tensor for graph in iterate_graphs(model.graph) for tensor in graph.initializers.tensors())


def _write_weights(model: ir.Model, path: Path) -> ir.Model:
    """Write the large initializers of `model` to `path`, and return a copy of `model` that refers to that file."""
    stored = copy_model(model)
    unload_from_model(stored, path.parent, path.name, size_threshold_bytes=_MIN_EXTERNAL_TENSOR_BYTES)
    return stored


def _select_weights_path(staged_weights: Path, model_path: Path) -> Path:
    """Return the first path beside `model_path` that is unused or already has the bytes of `staged_weights`.

    An existing weights file is never overwritten: the old model needs it until the commit, and others may share it.
    """
    paths = (Path(f"{model_path}{f'.{number}' * bool(number)}.data") for number in itertools.count())
    return next(
        path
        for path in paths
        if not os.path.lexists(path) or (path.is_file() and filecmp.cmp(path, staged_weights, shallow=False))
    )


def _set_weights_location(model: ir.Model, location: str) -> None:
    for value in (value for graph in iterate_graphs(model.graph) for value in graph.initializers.values()):
        if isinstance(old := value.const_value, ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                location, old.offset, old.length, old.dtype, shape=old.shape, name=old.name
            )
