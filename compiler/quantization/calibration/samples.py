"""The data of `--calibrate` as a lazy sequence of model inputs."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np
import onnx_ir as ir

from compiler.files.arrays import StoredArray, open_arrays
from compiler.options import Options
from compiler.preparing.image_inputs.fit import read_image_fit
from compiler.quantization.calibration.images import ImageDirectory, ImageInput, pair_images
from compiler.suggestions import create_unknown_name_error
from patterns import Array, InputError, Tensor
from targets.input_format import read_input_formats

Feeds: TypeAlias = dict[str, Array]
_MAX_HELD_OUT_COUNT = 8


class _SampleStack:
    """The samples of one input, stacked along a new first axis or along its batch axis."""

    notes: Sequence[str] = ()

    def __init__(self, data: Array | StoredArray, tensor: Tensor) -> None:
        self._name, self._dtype = tensor.name, tensor.dtype.numpy()
        if data.dtype.kind not in ("biuf" if tensor.is_float else "biu"):
            raise InputError(
                f"the samples for input {tensor.name} are {data.dtype}, but it takes {self._dtype}. Convert them"
            )
        if not math.prod(data.shape):
            raise InputError(f"there are no samples for input {tensor.name}: the array is {list(data.shape)}")
        self._shape = _infer_sample_shape(data.shape, tensor)
        self._data = data if isinstance(data, StoredArray) else data.reshape(-1, *self._shape)

    def __len__(self) -> int:
        return math.prod(self._data.shape) // math.prod(self._shape)

    def read_sample(self, index: int) -> Array:
        """Return sample number `index` in the input's type."""
        size, data = math.prod(self._shape), self._data
        stored = data.read_elements(index * size, size) if isinstance(data, StoredArray) else data[index : index + 1]
        stored = stored.reshape(self._shape)
        with np.errstate(all="ignore"):
            sample = stored.astype(self._dtype, order="C")
        if not (np.isfinite(sample) if sample.dtype.kind == "f" else sample == stored).all():
            raise InputError(
                f"sample {index} of input {self._name} has values that are not finite {self._dtype}. Leave it out"
            )
        return sample


def _infer_sample_shape(stack_shape: tuple[int, ...], tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of one sample for `tensor` in an array of `stack_shape`."""
    dims = tensor.dims
    batch_size = dims[0] if dims and isinstance(dims[0], int) else 1
    candidates = [stack_shape[1:]]
    if stack_shape and stack_shape[0] % batch_size == 0:
        candidates.append((batch_size, *stack_shape[1:]))
    for shape in (*candidates, stack_shape, (1, *stack_shape)):
        if len(shape) == len(dims) and all(size == dim or not isinstance(dim, int) for size, dim in zip(shape, dims)):
            return shape
    expected = ", ".join(["N", *map(str, dims[batch_size == 1 :])])
    is_permuted = stack_shape[1:] != dims[1:] and sorted(map(str, stack_shape[1:])) == sorted(map(str, dims[1:]))
    raise InputError(
        f"the samples for input {tensor.name} have the shape {list(stack_shape)}, but it needs a stack of "
        f"[{expected}]. " + ("Transpose them" if is_permuted else "Stack inputs of that shape")
    )


_SampleSource: TypeAlias = _SampleStack | ImageDirectory


class Samples(Sequence[Feeds]):
    """Model inputs by name. Each access reads its sample again, so none is kept in memory."""

    def __init__(self, sources: Mapping[str, _SampleSource], indices: Sequence[int]) -> None:
        self._sources, self._indices = sources, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Feeds: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Feeds | Samples":
        if isinstance(index, slice):
            return Samples(self._sources, self._indices[index])
        return {name: source.read_sample(self._indices[index]) for name, source in self._sources.items()}

    def __iter__(self) -> Iterator[Feeds]:
        return (self[index] for index in range(len(self)))

    def select_evenly(self, count: int) -> "Samples":
        """Return `count` evenly spaced samples, or all if there are fewer. Adjacent samples are often similar."""
        count = min(count, len(self))
        return Samples(self._sources, [self._indices[index * len(self) // count] for index in range(count)])

    def split_held_out(self) -> "tuple[Samples, Samples]":
        """Return the samples to calibrate on, and the others: evenly spaced, a fifth of all, and from 1 to 8."""
        count = min(max(len(self) // 5, 1), _MAX_HELD_OUT_COUNT, len(self) - 1)
        held_out = [self._indices[(index + 1) * len(self) // count - 1] for index in range(count)]
        remaining = [index for index in self._indices if index not in held_out]
        return Samples(self._sources, remaining), Samples(self._sources, held_out)

    def get_number(self, index: int) -> int:
        """Return the position in the data, from 1, of the sample at `index`."""
        return self._indices[index] + 1

    def exclude(self, others: "Samples") -> "Samples":
        """Return the samples that are not among `others`, which come from the same data."""
        excluded = set(others._indices)
        return Samples(self._sources, [index for index in self._indices if index not in excluded])

    @property
    def notes(self) -> list[str]:
        """Messages for the report about skipped files and assumed pixel ranges."""
        return list(dict.fromkeys(note for source in self._sources.values() for note in source.notes))


def read_samples(model: ir.Model, options: Options) -> Samples | None:
    """Return the samples of `options.calibrate`, checked against the inputs of `model`, or None without any."""
    data = options.calibrate
    if data is None:
        return None
    inputs = {value.name or "": Tensor(value) for value in model.graph.inputs if not value.is_initializer()}
    if not inputs or any(t.value.shape is None or not isinstance(t.value.type, ir.TensorType) for t in inputs.values()):
        raise InputError("--calibrate needs a model whose inputs are tensors of a known rank. Add --input-shape")
    if isinstance(data, str | os.PathLike):
        data = Path(data) if os.path.isdir(data) else open_arrays(Path(data))
    data_by_input = _group_by_input(data, list(inputs))
    sources = {name: _open_source(data_by_input[name], tensor, model, options) for name, tensor in inputs.items()}
    if len(directories := [source for source in sources.values() if isinstance(source, ImageDirectory)]) > 1:
        pair_images(directories)
    sample_counts = {len(source) for source in sources.values()}
    if len(sample_counts) > 1:
        counts = ", ".join(f"{len(source)} for {name}" for name, source in sources.items())
        raise InputError(f"the inputs have different numbers of samples: {counts}. Give each the same number")
    samples = Samples(sources, range(sample_counts.pop()))
    return samples.split_held_out()[0] if options.hold_out else samples


def _group_by_input(data: Any, names: list[str]) -> Mapping[str, Any]:
    """Return the stack or directory in `data` for each of the input `names`."""
    if isinstance(data, list | tuple) and data and all(isinstance(feeds, Mapping) for feeds in data):
        data = {name: [feeds.get(name) for feeds in data] for name in data[0]}
    if isinstance(data, Path) and len(names) > 1 and all((data / name).is_dir() for name in names):
        data = {name: data / name for name in names}
    if not isinstance(data, Mapping):
        if len(names) > 1:
            raise InputError(
                f"the model has the inputs {', '.join(names)}. "
                "Give an .npz with a stack under each name, or a directory with a subdirectory of images for each"
            )
        return {names[0]: data}
    if len(names) == 1 and list(data) == ["arr_0"]:  # what `numpy.savez` calls an array without a name
        return {names[0]: data["arr_0"]}
    if missing := [name for name in names if name not in data]:
        if unknown := [name for name in data if name not in names]:
            raise create_unknown_name_error("input", unknown[0], missing)
        raise InputError(f"there are no samples for input {missing[0]}. Add a stack under that name")
    return data


def _open_source(data: Any, tensor: Tensor, model: ir.Model, options: Options) -> _SampleSource:
    if isinstance(data, Iterator):
        raise InputError("the samples are read several times, which an iterator does not allow. Give a list")
    if isinstance(data, str | os.PathLike):
        input_format = read_input_formats(model).get(tensor.name)
        images = ImageDirectory(Path(data), ImageInput(tensor, input_format, read_image_fit(model, tensor.name)))
        # A format that an earlier compilation recorded may have no mean and std, which were folded or not needed.
        if tensor.is_float and not (input_format and (input_format.std or not options.input_format)):
            raise InputError(
                f"input {tensor.name} is {tensor.dtype.numpy()}, and the value range that it expects of the images in "
                f"{data} is unknown. Add the --mean and --std of training, in pixel units: "
                "--std 255 for 0 to 1, or --std 1 for 0 to 255"
            )
        return images
    try:
        return _SampleStack(data if isinstance(data, StoredArray) else np.asarray(data), tensor)
    except ValueError:
        raise InputError(f"the samples for input {tensor.name} differ in shape. Resize them to one") from None
