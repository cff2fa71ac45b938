"""Lowers a spatial Resize by integer ratios to a depthwise Conv or ConvTranspose."""

from typing import NamedTuple

import numpy as np

from passes.lowering.resize.sampling import FILTERABLE, ResizedAxis, find_spatial_axes
from patterns import Array, Builder, Op, Tensor, lowering, require, x
from patterns.ops import Resize

_MAX_KERNEL_SIZE = 16


class _AxisFilter(NamedTuple):
    """A 1-D convolution, with its input padding, its output crop and the per-output scales that correct the edges."""

    kernel: Array
    stride: int
    input_pads: tuple[int, int] = (0, 0)
    output_crop: tuple[int, int] = (0, 0)
    edge_scales: Array = np.ones(1)


def _compute_axis_filter(axis: ResizedAxis) -> _AxisFilter:
    """Return the 1-D convolution that resizes `axis`, or fail to match if the size ratio is not an integer."""
    input_size, output_size = int(axis.input_size), int(axis.output_size)
    stride, remainder = divmod(max(input_size, output_size), min(input_size, output_size))
    require(not remainder, "the size ratio is not an integer")
    positions, weights = axis.compute_periodic_taps()
    is_used, outputs = np.abs(weights) > 1e-9, np.arange(output_size)[:, None]
    offsets = (positions - outputs * stride if output_size < input_size else outputs - positions * stride)[is_used]
    kernel = np.zeros(np.ptp(offsets) + 1)
    kernel[offsets - offsets.min()] = weights[is_used]
    require(len(kernel) <= _MAX_KERNEL_SIZE, "the kernel would be too long")
    before, after = -int(positions[is_used].min()), int(positions[is_used].max()) + 1 - input_size
    scales = axis.compute_edge_scales() if axis.excludes_outside else np.ones(1)
    if output_size < input_size:
        return _AxisFilter(kernel, stride, (before, after), edge_scales=scales)
    start_crop = before * stride - int(offsets.min())
    end_crop = (input_size + before + after - 1) * stride + len(kernel) - start_crop - output_size
    return _AxisFilter(kernel, stride, (before, after), (start_crop, end_crop), scales)


@lowering(Resize(x, ...).named("resize"), requires={"x": FILTERABLE}, spreads_nan=True)
def resize_as_convolution(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a Resize by an integer ratio by a depthwise strided Conv (downsampling) or ConvTranspose (upsampling)."""
    axes = find_spatial_axes(op, resize)
    is_upsampling = {bool(axis.scale > 1) for axis in axes}
    require(len(is_upsampling) == 1, "one axis is upsampled and the other downsampled")
    require(is_upsampling.pop() or resize.mode != "nearest", "nearest downsampling needs no convolution")
    axis_filters = {axis.index: _compute_axis_filter(axis) for axis in axes}
    height_filter, width_filter = (axis_filters.get(index, _AxisFilter(np.ones(1), 1)) for index in (2, 3))
    (top, bottom), (left, right) = height_filter.input_pads, width_filter.input_pads
    if any((top, left, bottom, right)):
        x = op.Pad(x, [0, 0, top, left, 0, 0, bottom, right], mode="constant" if axes[0].excludes_outside else "edge")
    convolve = op.ConvTranspose if axes[0].scale > 1 else op.Conv
    filters = np.tile(np.outer(height_filter.kernel, width_filter.kernel), (x.dim(1), 1, 1, 1))
    pads = [axis_filter.output_crop[side] for side in (0, 1) for axis_filter in (height_filter, width_filter)]
    y = convolve(x, filters, strides=(height_filter.stride, width_filter.stride), pads=pads, group=x.dim(1))
    scales = np.outer(height_filter.edge_scales, width_filter.edge_scales)
    return y if np.allclose(scales, 1, rtol=1e-9) else y * scales[None, None]
