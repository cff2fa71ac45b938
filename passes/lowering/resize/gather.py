"""Lowers Resize by gathering each output's window. Sizes may be dynamic, and a NaN reaches the same outputs."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from passes.lowering.resize.arithmetic import NUMPY, Backend, Operand
from passes.lowering.resize.sampling import apply_extrapolation, find_resized_axes
from passes.lowering.resize.windows import TAP_GROUP_COUNT, Windows
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Resize

_RUNTIME_FIXED_POINT_ONE = 1 << 22  # ONNX Runtime resizes uint8 with 22 fractional bits
_SLICE_END = np.iinfo(np.int32).max


def build_weighted_sums(op: Builder, x: Tensor, axis: int, windows: Windows, dtype: ir.DataType) -> Tensor:
    """Return the weighted sum of each of `windows` along `axis` of `x`, in `dtype`.

    The taps are gathered in groups, so that no Gather output is larger than the input or the result.
    """
    if x.rank == 1:
        return op.Squeeze(build_weighted_sums(op, op.Unsqueeze(x, [1]), 0, windows, dtype), [1])
    if axis == x.rank - 1:  # gathering whole rows is several times faster than gathering single values
        rows = build_weighted_sums(op, op.move_axis(x, axis, axis - 1), axis - 1, windows, dtype)
        return op.move_axis(rows, axis - 1, axis)
    is_static = isinstance(windows.pixels, np.ndarray)
    pixels, weights = (op.constant(table) if is_static else table for table in windows)
    pixels, weights = op.cast(pixels, ir.DataType.INT64), op.Unsqueeze(op.cast(weights, dtype), [1])
    rows, sums = op.move_axis(x, axis, -2), []
    for group_index in range(min(pixels.dim(1), TAP_GROUP_COUNT) if is_static else TAP_GROUP_COUNT):
        gathered = op.Gather(rows, op.slice(pixels, 1, group_index, _SLICE_END, TAP_GROUP_COUNT), axis=x.rank - 2)
        sums.append(op.slice(weights, 2, group_index, _SLICE_END, TAP_GROUP_COUNT) @ op.cast(gathered, dtype))
    return op.move_axis(op.Squeeze(reduce(op.Add, sums), [-2]), -2, axis)


def round_to_uint8(op: Builder, sums: Tensor, backend: Backend, unit: Operand) -> Tensor:
    """Return the fixed-point `sums`, in which `unit` represents 1, rounded and clipped to uint8.

    Integer Div rounds negative sums toward zero instead of down, but those are clipped to zero either way.
    """
    divisor = op.constant(unit, sums.dtype) if backend is NUMPY else op.cast(unit, sums.dtype)
    quotient = op.cast((sums + divisor / 2) / divisor, ir.DataType.FLOAT)
    return op.cast(op.Clip(quotient, 0, 255), ir.DataType.UINT8)


@lowering(Resize(x, ..., mode="nearest").named("resize"))
def nearest_as_gathers(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a nearest Resize by one Gather per axis."""
    axes = find_resized_axes(op, resize)
    for axis in reversed(axes):
        pixels = axis.op.Gather(axis.compute_windows().pixels, 0, axis=1)
        x = op.Gather(x, axis.op.Cast(pixels, to=ir.DataType.INT64), axis=axis.index)
    return apply_extrapolation(op, x, axes)


_interpolating_resize = Resize(x, ..., mode=lambda mode: mode != "nearest").named("resize")


@lowering(_interpolating_resize)
def resize_in_float32(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Compute a Resize of a 16-bit float tensor in float32, and round once at the end."""
    require(x.is_float and x.dtype.bitwidth == 16, "the input is not a 16-bit float tensor")
    return op.cast(op.like(resize, op.cast(x, ir.DataType.FLOAT)), x.dtype)


@lowering(_interpolating_resize)
def resize_as_windows(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a linear or cubic Resize by a Gather of each output's window and a MatMul with its weights."""
    require(x.is_float and x.dtype.bitwidth > 16, "the input is not in float32 or float64")
    axes = find_resized_axes(op, resize)
    # Height first, because it needs no Transpose.
    for axis in sorted(axes, key=lambda axis: (axis.index != x.rank - 2, -axis.index)):
        x = build_weighted_sums(op, x, axis.index, axis.compute_windows().distribute_padding_weights(axis.op), x.dtype)
    return apply_extrapolation(op, x, axes)


@lowering(_interpolating_resize)
def resize_in_fixed_point(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Lower an antialiased uint8 Resize as in ONNX Runtime: integer weights, and rounding to uint8 after each axis."""
    require(x.dtype == ir.DataType.UINT8 and resize.antialias, "the Resize does not antialias a uint8 tensor")
    axes = find_resized_axes(op, resize)
    for axis in reversed(axes):
        windows = axis.compute_windows().to_fixed_point(axis.op, _RUNTIME_FIXED_POINT_ONE)
        sums = build_weighted_sums(op, x, axis.index, windows, ir.DataType.INT32)
        x = round_to_uint8(op, sums, NUMPY, _RUNTIME_FIXED_POINT_ONE)
    return apply_extrapolation(op, x, axes)
