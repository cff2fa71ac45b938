"""Computes the positions at which an ONNX Resize samples each axis, in float32 as ONNX Runtime does."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from passes.lowering.resize.arithmetic import Backend, Operand, select_backend
from passes.lowering.resize.windows import Filter, Taps, Windows, build_index_column, clamp_taps, compute_filter_taps
from passes.shared.shapes import build_axis_size, replace_size
from patterns import Array, Builder, MatchFailure, Op, Tensor, limit_magnitude, require

# Filtering one axis must not overflow, because the next axis multiplies the result by zero weights.
FILTERABLE = limit_magnitude(2.0**126)

_TIE_TOLERANCE = 1e-6  # ONNX Runtime treats a position this close to the midpoint of two pixels as a tie
_APERIODIC_MODES = ("align_corners", "tf_crop_and_resize")


@dataclass(frozen=True)
class ResizedAxis:
    """Axis `index` of `resize`, from `input_size` to `output_size` pixels. Dynamic values are tensors, not arrays."""

    resize: Op
    index: int
    op: Backend
    input_size: Operand
    output_size: Operand
    scale: Operand
    roi: tuple[float, ...]

    def compute_coordinates(self) -> Operand:
        """Return the input coordinate of each output, as a column. Input pixel j has coordinate j."""
        op, input_size, output_size, scale = self.op, self.input_size, self.output_size, self.scale
        outputs = build_index_column(op, output_size)
        is_single = op.Less(output_size, 2)
        interval_count = op.Max(output_size - 1, 1)
        match mode := self.resize.coordinate_transformation_mode:
            case "half_pixel":
                positions = (outputs + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                positions = op.Where(is_single, 0, (outputs + 0.5) / scale - 0.5)
            case "half_pixel_symmetric":
                offset, outputs_float64, scale_float64 = (
                    op.Cast(term, to=ir.DataType.DOUBLE)
                    for term in (input_size / 2 * (1 - output_size / (scale * input_size)), outputs, scale)
                )
                positions = op.Cast(offset + (outputs_float64 + 0.5) / scale_float64 - 0.5, to=ir.DataType.FLOAT)
            case "asymmetric":
                positions = outputs / scale
            case "tf_half_pixel_for_nn":
                positions = (outputs + 0.5) / scale
            case "align_corners":
                positions = outputs * (input_size - 1) / interval_count
            case "tf_crop_and_resize":
                start, end = self.roi
                roi_positions = outputs * (end - start) * (input_size - 1) / interval_count + (input_size - 1) * start
                positions = op.Where(is_single, (input_size - 1) * ((start + end) / 2), roi_positions)
            case _:
                raise MatchFailure(f"unknown coordinate_transformation_mode {mode}")
        return op.Where(self._is_copied(), outputs, positions)

    def _is_copied(self) -> Operand:
        return (
            self.op.Equal(self.input_size, self.output_size) if self.resize.antialias else self.op.Equal(self.scale, 1)
        )

    def compute_nearest_pixels(self) -> Operand:
        """Return the index of the input pixel nearest to each output, as a column, not clamped to the input."""
        op, coordinates = self.op, self.compute_coordinates()
        below = op.Floor(coordinates)
        match self.resize.nearest_mode:
            case "floor":
                return below
            case "ceil":
                return op.Ceil(coordinates)
            case "round_prefer_ceil":
                return op.Where(op.Less(coordinates - below, 0.5 - _TIE_TOLERANCE), below, below + 1)
        return op.Where(op.Less(0.5 + _TIE_TOLERANCE, coordinates - below), below + 1, below)

    def compute_taps(self) -> Taps:
        """Return the unnormalized filter taps of each output, not clamped to the input."""
        op, resize = self.op, self.resize
        if resize.mode == "nearest":
            pixels = self.compute_nearest_pixels()
            return Taps(pixels, pixels * 0 + 1, pixels + 1)
        kernel = Filter(resize.cubic_coeff_a if resize.mode == "cubic" else None)
        stretch = op.Max(1 / self.scale, 1) if resize.antialias else self.scale * 0 + 1
        support = op.Where(self._is_copied(), 0.5, stretch * kernel.radius)
        return compute_filter_taps(op, kernel, self.compute_coordinates() + 0.5, stretch, support)

    @property
    def excludes_outside(self) -> bool:
        return bool(self.resize.exclude_outside and (self.resize.antialias or self.resize.mode == "cubic"))

    def compute_windows(self) -> Windows:
        """Return the input pixels and normalized weights of each output."""
        op = self.op
        if self.resize.mode == "nearest":
            pixels = op.Max(op.Min(self.compute_nearest_pixels(), self.input_size - 1), 0)
            return Windows(pixels, pixels * 0 + 1)
        windows, total = clamp_taps(op, self.compute_taps(), self.input_size, exclude_outside=self.excludes_outside)
        return windows._replace(weights=windows.weights * (1 / total))

    def to_matrix(self) -> Array:
        """Return the resize as a constant matrix [output_size, input_size]."""
        return self.compute_windows().to_matrix(int(self.input_size))

    def to_periodic(self) -> ResizedAxis:
        """Return this static axis in float64, or fail to match unless its size ratio gives periodic weights."""
        input_size, output_size = np.float64(self.input_size), np.float64(self.output_size)
        require(np.float32(output_size / input_size) == self.scale, "the scale is not the ratio of the sizes")
        require(self.resize.coordinate_transformation_mode not in _APERIODIC_MODES, "the weights do not repeat")
        return replace(self, input_size=input_size, output_size=output_size, scale=output_size / input_size)

    def compute_periodic_taps(self) -> tuple[Array, Array]:
        """Return each output's input positions, not clamped to the input, and their weights, which sum to 1."""
        positions, weights, _ = self.to_periodic().compute_taps()
        return positions.astype(np.int64), weights / weights.sum(axis=1, keepdims=True)

    def compute_edge_scales(self) -> Array:
        """Return the scale that renormalizes each output after its periodic taps outside the input are dropped."""
        positions, weights = self.compute_periodic_taps()
        return np.asarray(1 / (weights * ((positions >= 0) & (positions < self.input_size))).sum(axis=1))


def get_specified_axes(resize: Op) -> list[int]:
    """Return the non-negative axes to which the `scales`, `sizes` and `roi` of `resize` refer."""
    rank = resize.input.rank
    return [axis % rank for axis in resize.axes or range(rank)]


def find_resized_axes(op: Builder, resize: Op) -> list[ResizedAxis]:
    """Return the axes that `resize` does not copy unchanged, in ascending order."""
    require(0 not in resize.input.dims, "the tensor is empty")
    specified_axes, changed = get_specified_axes(resize), []
    roi = resize.roi or (0,) * len(specified_axes) + (1,) * len(specified_axes)
    for position, (index, geometry) in enumerate(zip(specified_axes, _compute_geometry(op, resize))):
        axis_roi = roi[position], roi[len(specified_axes) + position]
        axis = ResizedAxis(resize, index, *_unpack_geometry(op, geometry), axis_roi)
        input_size, output_size, scale = geometry
        keeps_size = scale.is_constant and scale.array == 1
        keeps_size = keeps_size or (
            input_size.is_constant and output_size.is_constant and input_size.array == output_size.array
        )
        require(not keeps_size or axis_roi == (0, 1), "runtimes disagree on cropping an axis whose size is unchanged")
        require(not output_size.is_constant or output_size.array > 0, "the result is empty")
        is_copied = keeps_size and (resize.antialias or scale.array == 1 or _is_shape_unchanged(resize))
        changed += [] if is_copied else [axis]
    return sorted(changed, key=lambda axis: axis.index)


def find_static_axes(op: Builder, resize: Op) -> list[ResizedAxis]:
    """Return the resized axes of `resize`, or fail to match if its shapes, and so its weights, are not static."""
    require(resize.input.is_static and resize.output.is_static, "the sizes are not static")
    return find_resized_axes(op, resize)


def find_float_axes(op: Builder, resize: Op) -> list[ResizedAxis]:
    """Return the resized axes of a static float `resize`, in ascending order of scale."""
    x = resize.input
    require(
        x.is_float and (x.dtype.bitwidth > 16 or resize.mode == "nearest"), "the input is not in float32 or float64"
    )
    return sorted(find_static_axes(op, resize), key=lambda axis: float(axis.scale))


def find_spatial_axes(op: Builder, resize: Op) -> list[ResizedAxis]:
    """Return `find_float_axes` of `resize`, or fail to match unless they are H or W of an NCHW tensor."""
    axes = find_float_axes(op, resize)
    is_spatial = resize.input.rank == 4 and axes and min(axis.index for axis in axes) >= 2
    require(is_spatial, "the resized axes are not H or W of a rank-4 tensor")
    return axes


def _is_shape_unchanged(resize: Op) -> bool:
    return resize.output.is_static and resize.input.dims == resize.output.dims


def _unpack_geometry(op: Builder, geometry: tuple[Tensor, ...]) -> tuple[Backend, Operand, Operand, Operand]:
    backend, (input_size, output_size, scale) = select_backend(op, *geometry)
    return backend, input_size, output_size, scale


def _compute_geometry(op: Builder, resize: Op) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return (input size, output size, scale) for each specified axis of `resize`."""
    sizes = [op.cast(build_axis_size(op, resize.input, axis), ir.DataType.FLOAT) for axis in get_specified_axes(resize)]
    scales_or_sizes = resize.operand("scales") or resize.operand("sizes")
    assert scales_or_sizes is not None
    values = [op.Gather(op.cast(scales_or_sizes, ir.DataType.FLOAT), position) for position in range(len(sizes))]
    if scales_or_sizes.is_float:
        return [(input_size, op.Floor(input_size * scale), scale) for input_size, scale in zip(sizes, values)]
    if resize.keep_aspect_ratio_policy == "stretch":
        return [
            _compute_stretch_geometry(op, resize, *geometry)
            for geometry in zip(get_specified_axes(resize), sizes, values)
        ]
    scales = [output_size / input_size for input_size, output_size in zip(sizes, values)]
    scale = op.Min(*scales) if resize.keep_aspect_ratio_policy == "not_larger" else op.Max(*scales)
    return [(input_size, op.Floor(input_size * scale + 0.5), scale) for input_size in sizes]


def _compute_stretch_geometry(
    op: Builder, resize: Op, axis: int, input_size: Tensor, output_size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (input size, output size, scale) for `axis` of a `resize` that has `sizes` and the `stretch` policy.

    `sizes` is often computed from the input shape, so the inferred output shape is used where it is more specific.
    """
    input_dim, output_dim = resize.input.dims[axis], resize.output.dims[axis]
    if isinstance(output_dim, int):
        output_size = op.constant(output_dim, ir.DataType.FLOAT)
    elif output_dim.value and output_dim == input_dim:
        return input_size, input_size, op.constant(1, ir.DataType.FLOAT)
    return input_size, output_size, output_size / input_size


def apply_extrapolation(op: Builder, y: Tensor, axes: list[ResizedAxis]) -> Tensor:
    """Return `y` with `extrapolation_value` wherever the crop of one of `axes` samples outside the input."""
    for axis in axes:
        if min(axis.roi) < 0 or max(axis.roi) > 1:
            shape, positions = replace_size([1] * y.rank, axis.index, y.dim(axis.index)), axis.compute_coordinates()
            require(isinstance(positions, np.ndarray), "the crop depends on the input's size")
            outside = (positions < 0) | (positions > axis.input_size - 1)
            y = op.Where(outside.reshape(shape), axis.resize.extrapolation_value, y)
    return y
