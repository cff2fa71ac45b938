"""The least and greatest value of each channel of each tensor: measured, saved and read back."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from compiler.files.arrays import StoredArray, open_arrays, write_arrays
from compiler.quantization.calibration.samples import Samples
from compiler.quantization.calibration.segments import SegmentedModel
from patterns import Array, InputError, Tensor
from patterns.graph.views import is_constant
from patterns.semantics.runtime import NotRunnable
from targets.quantization import Range

FORMAT_VERSION = 1
_VERSION_KEY = "format_version"
_ENDS = ("min", "max")


def find_activations(model: ir.Model) -> dict[str, Tensor]:
    """The float tensors that vary, by name."""
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    tensors = (Tensor(v) for v in values if v.name and isinstance(v.type, ir.TensorType) and not is_constant(v))
    return {tensor.name: tensor for tensor in tensors if tensor.is_float and not tensor.value.is_initializer()}


def measure_ranges(model: ir.Model, samples: Samples, progress: Callable[[str], None]) -> dict[str, Range]:
    """Return the range of each activation of `model` over `samples`."""
    return RangeMeter(model).measure_ranges(samples, progress)


class RangeMeter:
    """Measures the activations of `model`, with one segment of it in memory at a time."""

    def __init__(self, model: ir.Model) -> None:
        self.segments = SegmentedModel(model)
        self._channel_counts = {name: _channels(tensor) for name, tensor in find_activations(model).items()}

    def measure_ranges(self, samples: Samples, progress: Callable[[str], None]) -> dict[str, Range]:
        """Return the range of each activation over `samples`."""
        ranges: dict[str, Range] = {}
        for index, feeds in enumerate(samples, start=1):
            progress(f"calibrating: sample {index} of {len(samples)}")
            try:
                measured = {
                    name: _extremes(array, per_channel=self._channel_counts[name] > 1)
                    for name, array in self.segments.iterate_tensors(feeds)
                    if name in self._channel_counts and array.size
                }
            except NotRunnable as error:
                raise InputError(
                    f"the model does not run on sample {samples.get_number(index - 1)} of --calibrate. {error}"
                ) from None
            ranges = merge_ranges(ranges, measured)
        return ranges


def merge_ranges(first: Mapping[str, Range], second: Mapping[str, Range]) -> dict[str, Range]:
    """Return ranges that cover both `first` and `second`."""
    merged = {**first, **second}
    for name in first.keys() & second.keys():
        merged[name] = np.minimum(first[name][0], second[name][0]), np.maximum(first[name][1], second[name][1])
    return merged


def _channels(tensor: Tensor) -> int:
    """One, where there is no axis 1 of a fixed size."""
    shape = tensor.value.shape
    return size if shape is not None and len(shape) > 1 and isinstance(size := shape[1], int) else 1


def _extremes(array: Array, *, per_channel: bool) -> Range:
    rows = array.reshape(*(array.shape[:2] if per_channel else (1, 1)), -1).astype(np.float32, copy=False)
    low, high = rows.min((0, 2)), rows.max((0, 2))
    if np.isfinite(low).all() and np.isfinite(high).all():
        return low, high
    finite = np.where(np.isfinite(rows), rows, 0)  # the infinities of a mask have no place on any scale
    return finite.min((0, 2)), finite.max((0, 2))


def write_ranges(ranges: Mapping[str, Range], path: str | os.PathLike[str]) -> None:
    """An `.npz` that `--ranges` reads."""
    arrays = {f"{name}:{end}": array for name, pair in ranges.items() for end, array in zip(_ENDS, pair)}
    write_arrays({_VERSION_KEY: np.array(FORMAT_VERSION), **arrays}, path)


def read_ranges(path: str | os.PathLike[str], model: ir.Model) -> dict[str, Range]:
    """The ranges of the model's tensors. Others are passed over: the file may be for the model's source."""
    stored = open_arrays(Path(path))
    if isinstance(stored, StoredArray):
        raise InputError(f"{path} is a single array. --ranges takes an .npz with the keys TENSOR:min and TENSOR:max")
    if _VERSION_KEY in stored and (version := stored[_VERSION_KEY].read_all().tolist()) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this npufit reads {FORMAT_VERSION}. Calibrate again"
        )
    ranges = {}
    for name, tensor in find_activations(model).items():
        keys = [f"{name}:{end}" for end in _ENDS]
        if any(key in stored for key in keys):
            low, high = (_one_end(path, key, stored.get(key), _channels(tensor)) for key in keys)
            if (low > high).any():
                raise InputError(f"in {path}, {keys[0]} is above {keys[1]}. Swap them")
            ranges[name] = low, high
    if not ranges:
        raise InputError(
            f"{path} has no range for any tensor of this model. Its keys must be TENSOR:min and TENSOR:max"
        )
    return ranges


def _one_end(path: str | os.PathLike[str], key: str, stored: StoredArray | None, channels: int) -> Array:
    if stored is None:
        raise InputError(f"{path} lacks the key {key}. A tensor needs both a min and a max")
    array = stored.read_all().ravel()
    if array.dtype.kind not in "iuf" or not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise InputError(f"in {path}, {key} must hold finite numbers that fit in float32")
    if array.size not in (1, channels):
        raise InputError(f"in {path}, {key} has {array.size} entries. Give 1, or one for each of {channels} channels")
    return np.broadcast_to(array, channels).astype(np.float32)


def require_ranges(ranges: Mapping[str, Range], names: Collection[str]) -> None:
    if missing := [name for name in names if name not in ranges]:
        others = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise InputError(
            f"there is no range for the tensor {missing[0]}{others}. "
            f"Add --calibrate, or give {missing[0]}:min and {missing[0]}:max in --ranges"
        )
