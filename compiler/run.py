"""Runs a model, or the parts in a split directory, in ONNX Runtime on this machine."""

import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from compiler.files.diagnosis import diagnose_failures
from compiler.files.manifest import MANIFEST_NAME, read_manifest, verify_digests
from compiler.files.reading import ModelLike, read_model
from compiler.preparing.image_inputs.fit import ImageFit, parse_image_fit, read_image_fit
from compiler.quantization.calibration.images import ImageInput, read_image_input
from compiler.suggestions import create_unknown_name_error
from compiler.verification.inputs import generate_feeds
from compiler.verification.sessions import create_session
from patterns import Array, InputError, Tensor
from targets.input_format import read_input_formats

Inputs: TypeAlias = Mapping[str, Any] | Array | str | os.PathLike[str]


class PartTime(NamedTuple):
    name: str
    device: str  # where the part is meant to run
    seconds: float  # on this machine's CPU: the median of the runs


@dataclass(frozen=True)
class Run:
    """The outputs and timings of `run_model`."""

    outputs: dict[str, Any]
    times: list[PartTime]


class _Step(NamedTuple):
    name: str
    device: str
    model: ir.Model


def run_model(source: ModelLike, inputs: Inputs | None = None, *, repeat: int = 1, image_fit: str | None = None) -> Run:
    """Run a model or a `--split` directory `repeat` times. Without `inputs`, on seeded random ones.

    An input is an array or the path of an image file, and a model's only input may be given without its name.
    `image_fit` overrides the fit that the model was compiled with.
    """
    if repeat < 1:
        raise InputError(f"cannot run a model {repeat} times: give 1 or more")
    with diagnose_failures():
        return _run_steps(source, inputs, repeat, parse_image_fit(image_fit) if image_fit else None)


def _run_steps(source: ModelLike, inputs: Inputs | None, repeat: int, image_fit: ImageFit | None) -> Run:
    steps, declared, output_names = _load_steps(source)
    named = {"": inputs} if isinstance(inputs, np.ndarray | str | os.PathLike) else inputs
    tensors = _generate_inputs(declared) if named is None else _resolve_input_names(named, declared)
    for name, data in tensors.items():
        if isinstance(data, str | os.PathLike) and declared[name].dtype != ir.DataType.STRING:
            data = _read_image(Path(data), Tensor(declared[name]), steps, image_fit)
        tensors[name] = _convert_input(data, declared[name])
    times = []
    for name, device, model in steps:
        session, seconds = create_session(model), []
        feeds = {value.name: tensors[value.name] for value in model.graph.inputs if value.name in tensors}
        for _ in range(repeat):
            started = perf_counter()
            results = session.run(feeds)
            seconds.append(perf_counter() - started)
        tensors |= results
        times.append(PartTime(name, device, statistics.median(seconds)))
    return Run({name: tensors[name] for name in output_names}, times)


def _load_steps(source: ModelLike) -> tuple[list[_Step], dict[str, ir.Value], list[str]]:
    """Return the models to run in order, the inputs by name, and the output names of `source`."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is None or not (os.path.isdir(path) or path.name == MANIFEST_NAME):
        model = read_model(source)
        outputs = [value.name or "" for value in model.graph.outputs]
        return [_Step("model", "whole", model)], {value.name or "": value for value in model.graph.inputs}, outputs
    directory = path if os.path.isdir(path) else path.parent
    manifest = read_manifest(directory)
    verify_digests(manifest, directory)
    steps = [_Step(part.file, part.device, read_model(directory / part.file)) for part in manifest.parts]
    declared = {port.name: port.to_value() for port in manifest.inputs}
    defined = set(declared)
    for step in steps:
        graph = step.model.graph
        declared |= {value.name or "": value for value in graph.inputs if value.is_initializer()}
        _require_defined([value.name or "" for value in graph.inputs if not value.is_initializer()], defined, directory)
        defined.update(value.name or "" for value in graph.outputs)
    outputs = [port.name for port in manifest.outputs]
    _require_defined(outputs, defined, directory)
    return steps, declared, outputs


def _require_defined(names: list[str], defined: set[str], directory: Path) -> None:
    if missing := [name for name in names if name not in defined]:
        raise InputError(f"no part in {directory} produces {missing[0]} before its use. Compile again with --split")


def _generate_inputs(declared: Mapping[str, ir.Value]) -> dict[str, Any]:
    required = [value for value in declared.values() if not value.is_initializer()]
    graph = ir.Graph(
        [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in required], [], nodes=[]
    )
    return next(generate_feeds(ir.Model(graph, ir_version=1)))


def _resolve_input_names(inputs: Mapping[str, Any], declared: Mapping[str, ir.Value]) -> dict[str, Any]:
    """Return `inputs` by their full names. Raise `InputError` if one is unknown or missing."""
    required = [name for name, value in declared.items() if not value.is_initializer()]
    if "" in inputs and len(required) != 1:
        raise InputError(f"the model has {len(required)} inputs: name each one, as in --input NAME=FILE.npy")
    provided = {name or required[0]: data for name, data in inputs.items()}
    if unknown := [name for name in provided if name not in declared]:
        raise create_unknown_name_error("input", unknown[0], declared)
    if missing := [name for name in required if name not in provided]:
        raise InputError(f"input {missing[0]} is missing. Add --input {missing[0]}=FILE.npy")
    return provided


def _read_image(path: Path, tensor: Tensor, steps: list[_Step], image_fit: ImageFit | None) -> Array:
    """Return the image file at `path` in the format that the models of `steps` record for the input `tensor`."""
    models = (step.model for step in steps if any(value.name == tensor.name for value in step.model.graph.inputs))
    model = next(models, steps[0].model)
    input_format = read_input_formats(model).get(tensor.name)
    if tensor.value.shape is None or not isinstance(tensor.value.type, ir.TensorType):
        raise InputError(f"input {tensor.name} is not a tensor of a known rank, so it cannot take {path}. Give an .npy")
    image_input = ImageInput(tensor, input_format, image_fit or read_image_fit(model, tensor.name))
    if tensor.is_float and input_format is None:
        raise InputError(
            f"input {tensor.name} is {tensor.dtype.numpy()}, and the value range that it expects of {path} is unknown. "
            "Compile the model with the --mean and --std of training, or give an .npy"
        )
    return read_image_input(path, image_input)


def _convert_input(data: Any, value: ir.Value) -> Any:
    """Return `data` in the type of `value`. Floats are rounded; integers are converted only if no value changes."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        return data
    array, dtype = np.asarray(data), value.type.dtype.numpy()
    dims = array.shape if value.shape is None else value.shape.dims
    is_shape_valid = len(dims) == array.ndim and all(
        dim == size for dim, size in zip(dims, array.shape) if isinstance(dim, int)
    )
    is_convertible = np.can_cast(array.dtype, dtype) or array.dtype.kind == dtype.kind == "f"
    if not is_shape_valid or not (
        is_convertible or (array.dtype.kind in "iu" and np.array_equal(array, array.astype(dtype)))
    ):
        raise InputError(f"input {value.name} must be {dtype}{value.shape}, not {array.dtype}{list(array.shape)}")
    return array.astype(dtype, order="C", copy=False)
