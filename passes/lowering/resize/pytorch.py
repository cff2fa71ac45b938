"""PyTorch's antialiased resize, including what its exporter loses: `align_corners`, explicit scales, uint8 rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from passes.context import PassContext
from passes.lowering.resize.arithmetic import NUMPY, Backend, Operand, select_backend
from passes.lowering.resize.gather import build_weighted_sums, round_to_uint8
from passes.lowering.resize.windows import Filter, Windows, build_index_column, clamp_taps, compute_filter_taps
from passes.opset.convert import Spell
from passes.shared.shapes import build_axis_size, replace_size
from patterns import Array, Builder, Editor, InputError, Tensor
from patterns.graph.views import FLOATS
from patterns.semantics.schemas import WORKING_OPSET
from targets import find_target

_FILTERS = {"bicubic": Filter(-0.5), "bilinear": Filter(None)}
_FIXED_POINT_UNITS = 2.0 ** np.arange(1, 23)
_MAX_WEIGHT_MAGNITUDE = 1 << 15


@dataclass(frozen=True)
class TorchResize:
    """`torch.nn.functional.interpolate(x, size, mode=mode, antialias=True)` on the last two axes.

    `scales` are the height's and the width's `scale_factor`. One that is not positive is ignored, as in PyTorch.
    """

    size: tuple[int, int]
    mode: Literal["bicubic", "bilinear"] = "bicubic"
    align_corners: bool = False
    scales: tuple[float | None, float | None] = (None, None)

    def __post_init__(self) -> None:
        if self.mode not in _FILTERS:
            raise InputError(f"mode must be bicubic or bilinear, got {self.mode}")
        if np.shape(self.size) != (2,) or min(self.size) < 1 or np.asarray(self.scales).shape != (2,):
            raise InputError("size must be a positive height and width, and scales must be a pair")

    def weights(self, height: int, width: int) -> tuple[Array, Array]:
        """Return float64 matrices (rows, columns) so that `rows @ image @ columns.T` resizes `height` x `width`."""
        self._validate_input((height, width), ir.DataType.DOUBLE)
        rows, columns = (
            self._compute_windows(NUMPY, np.float64(input_size), axis).to_matrix(input_size)
            for axis, input_size in ((-2, height), (-1, width))
        )
        return rows, columns

    def __call__(self, image: Array) -> Array:
        """Return the resized `image`, a float or uint8 array."""
        dtype = ir.DataType.from_numpy(image.dtype)
        self._validate_input(image.shape, dtype)
        weight_dtype = _get_weight_dtype(dtype).numpy()
        for axis in (-1, -2):
            windows = self._compute_windows(NUMPY, weight_dtype.type(image.shape[axis]), axis)
            if dtype == ir.DataType.UINT8:
                unit = _select_fixed_point_unit(NUMPY, windows)
                image = (
                    np.clip(_apply_windows(image, axis, windows.to_fixed_point(NUMPY, unit)) / unit + 0.5, 0, 255) // 1
                )
            else:
                image = _apply_windows(image.astype(weight_dtype), axis, windows.distribute_padding_weights(NUMPY))
        return image.astype(dtype.numpy())

    def nodes(self, op: Builder, x: Tensor) -> Tensor:
        """Build the resize of `x` as ONNX nodes, for use in a rule. The height and width of `x` may be dynamic."""
        dtype = x.dtype
        self._validate_input(x.dims, dtype)
        weight_dtype = _get_weight_dtype(dtype)
        # The sums can overflow int32 only if an explicit scale is inconsistent with the sizes.
        accumulator_dtype = ir.DataType.INT64 if any(map(self._get_scale, (-2, -1))) else ir.DataType.INT32
        sizes = {
            axis: op.cast(build_axis_size(op, x, x.rank + axis), weight_dtype)
            for axis in (-1, -2)
            if x.dims[axis] != self.size[axis]
        }
        for axis, size_tensor in sizes.items():
            backend, (input_size,) = select_backend(op, size_tensor)
            windows = self._compute_windows(backend, input_size, axis)
            if dtype == ir.DataType.UINT8:
                unit = _select_fixed_point_unit(backend, windows)
                sums = build_weighted_sums(
                    op, x, x.rank + axis, windows.to_fixed_point(backend, unit), accumulator_dtype
                )
                x = round_to_uint8(op, sums, backend, unit)
            else:
                x = build_weighted_sums(op, x, x.rank + axis, windows.distribute_padding_weights(backend), weight_dtype)
        return op.cast(x, dtype)

    def model(self, shape: Sequence[int | str], dtype: np.typing.DTypeLike = np.float32, opset: int = 13) -> ir.Model:
        """Return an ONNX model with the input `image` and the output `resized`. A string in `shape` is dynamic."""
        type_ = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        image = ir.Value(name="image", type=type_, shape=ir.Shape(shape))
        resized = ir.Value(name="resized", type=type_, shape=ir.Shape([*shape[:-2], *self.size]))
        identity = ir.Node("", "Identity", [image], outputs=[resized], name="resize")
        graph = ir.Graph([image], [resized], nodes=[identity], opset_imports={"": WORKING_OPSET}, name="resize")
        editor = Editor(ir.Model(graph, ir_version=11))
        op = editor.create_builder()
        result = self.nodes(op, Tensor(image, op))
        editor.insert(op.nodes, identity, [identity])
        identity.replace_input_with(0, result.value)
        editor.flush()
        Spell(find_target("onnx", opset=opset)).run(PassContext(editor))
        return editor.model

    def _get_scale(self, axis: int) -> float | None:
        """Return the explicit scale factor of `axis`, or None if it is absent or PyTorch ignores it."""
        scale = self.scales[axis]
        return scale if scale is not None and scale > 0 and not self.align_corners else None

    def _validate_input(self, dims: Sequence[object], dtype: ir.DataType) -> None:
        """Raise `InputError` if an input with `dims` and `dtype` cannot be resized."""
        if dtype not in FLOATS | {ir.DataType.UINT8}:
            raise InputError(f"PyTorch resizes floats and uint8, not {dtype.name.lower()}")
        if len(dims) < 2 or 0 in dims[-2:]:
            raise InputError("the image needs a height and a width of at least one pixel")
        for axis in (-2, -1):
            if (
                (scale := self._get_scale(axis))
                and isinstance(input_size := dims[axis], int)
                and scale * input_size < 1
            ):
                raise InputError(f"scale {scale:g} reduces {input_size} pixels to less than one")

    def _compute_windows(self, op: Backend, input_size: Operand, axis: int) -> Windows:
        """Return PyTorch's normalized filter windows for `axis`, which has `input_size` pixels."""
        output_size, kernel, zero = self.size[axis], _FILTERS[self.mode], input_size * 0
        if self.align_corners:
            ratio = (input_size - 1) / (output_size - 1) if output_size > 1 else zero
        else:
            ratio = zero + 1 / scale if (scale := self._get_scale(axis)) else input_size / output_size
        is_copied = op.Equal(input_size, output_size)
        ratio = op.Where(is_copied, 1, ratio)
        stretch = op.Max(ratio, 1)
        centers = (build_index_column(op, zero + output_size) + 0.5) * ratio
        taps = compute_filter_taps(op, kernel, centers, stretch, op.Where(is_copied, 0.5, stretch * kernel.radius))
        windows, total = clamp_taps(op, taps, input_size, exclude_outside=True)
        return windows._replace(weights=windows.weights / total)


def _get_weight_dtype(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType.DOUBLE if dtype in (ir.DataType.DOUBLE, ir.DataType.UINT8) else ir.DataType.FLOAT


def _select_fixed_point_unit(op: Backend, windows: Windows) -> Operand:
    """Return the largest power of two, up to 2**22, by which the largest weight of `windows` still fits in int16."""
    max_weight = op.ReduceMax(windows.weights, keepdims=0)
    fits = op.Less(max_weight * _FIXED_POINT_UNITS + 0.5, _MAX_WEIGHT_MAGNITUDE)
    unit: Operand = op.ReduceMax(op.Where(fits, max_weight * 0 + _FIXED_POINT_UNITS, 1), keepdims=0)
    if op is NUMPY and (unit < 2 or windows.weights.min() * unit < -_MAX_WEIGHT_MAGNITUDE):
        raise InputError("the weights for this scale overflow PyTorch's int16 weights; resize a float image instead")
    return unit


def _apply_windows(image: Array, axis: int, windows: Windows) -> Array:
    """Return the weighted sum of each of `windows` along the negative `axis` of `image`."""
    shape = replace_size([1] * image.ndim, image.ndim + axis, -1)
    taps = zip(windows.pixels.T.astype(np.int64), windows.weights.T)
    return np.asarray(sum(image.take(pixels, axis) * weights.reshape(shape) for pixels, weights in taps))
