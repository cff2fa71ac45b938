"""Loads and validates a model from a path, a `ModelProto` or an onnx-ir model."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from compiler.files.external_data import resolve_external_tensors
from compiler.files.size import check_graph_size, check_node_count, create_depth_error
from compiler.files.validation import validate_model
from passes.base import detach_weights
from passes.canonicalization.upgrade import OLDEST_READABLE_OPSET
from patterns import InputError
from patterns.graph.annotations import Annotation
from patterns.semantics.schemas import NEWEST_OPSET

# Also what `torch.onnx.export` returns, which is known here only by its `model`.
ModelLike: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model | Any

_WEIGHT_FILES = Annotation[list[Path]]("weight_files")
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Export it with `torch.onnx.export`",
    **{
        bytes([0x80, protocol]): "is a Python pickle, such as a PyTorch checkpoint. Export it with `torch.onnx.export`"
        for protocol in range(2, 6)
    },
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "is compressed with xz. Unpack it first",
    b"\x89HDF": "is an HDF5 file, such as a Keras model. Convert it with tf2onnx",
    b"<": "is a web page or XML, not a model. Download the raw file",
}


def read_model(source: ModelLike) -> ir.Model:
    """Return a validated copy of `source` that may be modified. External weights are read on use."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    label = str(path or "the model")
    if path or isinstance(source, onnx.ModelProto):
        model = _deserialize_model(_parse_file(path) if path else source, label)  # type: ignore[arg-type]
        files = resolve_external_tensors(model, label, path.absolute().parent if path else Path.cwd(), path)
    else:
        model = _clone_model(getattr(source, "model", source), label)
        files = resolve_external_tensors(model, label, None)
    validate_model(model, label)
    if files or not path:
        detach_weights(model)
    if files:
        _WEIGHT_FILES.set(model, sorted(files))
    return model


def get_weight_files(model: ir.Model) -> list[Path]:
    """Return the files from which `read_model` took the external weights of `model`."""
    return list(_WEIGHT_FILES.get(model) or ())


def _clone_model(model: object, label: str) -> ir.Model:
    if not isinstance(model, ir.Model):
        raise InputError(f"cannot compile a {type(model).__name__}: give a path, a ModelProto or an onnx_ir.Model")
    _check_opset(model.opset_imports, label)
    check_graph_size(model, label)
    try:
        return model.clone()
    except RuntimeError:
        raise InputError("the model's nodes are out of order or read missing values. Call `graph.sort()`") from None


def _parse_file(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise InputError(f"{path} is empty. Export or download it again")
    for magic, problem in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} {problem}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise create_depth_error(str(path)) from None
        problem = "is truncated or damaged" if data.startswith(b"\x08") else "is not an ONNX model"
        raise InputError(f"{path} {problem}. Export or download it again") from None


def _deserialize_model(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.HasField("graph"):
        raise InputError(f"{label} holds no graph: it is truncated, or not an ONNX model. Export or download it again")
    check_node_count(len(proto.graph.node), label)
    if proto.graph.sparse_initializer:
        raise InputError(f"{label} has sparse initializers, which no accelerator reads. Export it with dense weights")
    opset = _check_opset({entry.domain: entry.version for entry in proto.opset_import}, label)
    if opset < OLDEST_READABLE_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, OLDEST_READABLE_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError):
            raise InputError(f"{label} is at opset {opset}. Export it again at opset 11 or newer") from None
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise InputError(f"{label} is not a valid model: {describe_root_cause(error)}. Export it again") from None
    for declared, value in zip(proto.graph.input, model.graph.inputs):
        if value.is_graph_output():  # onnx-ir has kept the output's declaration, which may say less
            ir.serde.deserialize_value_info_proto(declared, value)
    check_graph_size(model, label)
    return model


def describe_root_cause(error: BaseException) -> str:
    """Return the first line of the message of the innermost cause of `error`."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(". ")


def _check_opset(imports: dict[str, int], label: str) -> int:
    if not imports:
        raise InputError(f"{label} names no opset: it is truncated or damaged. Export or download it again")
    opset = imports.get("", imports.get("ai.onnx", NEWEST_OPSET))
    if opset > NEWEST_OPSET:
        raise InputError(f"{label} is at opset {opset}, past {NEWEST_OPSET}. Upgrade onnx, or export at a lower opset")
    return opset
