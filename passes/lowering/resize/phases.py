"""Lowers a spatial Resize by any ratio to Conv, Slice and Concat, for targets without MatMul.

The weights repeat with a period of input pixels. A phase is the position of an output within its period.
"""

import math

import numpy as np

from passes.lowering.resize.sampling import FILTERABLE, ResizedAxis, apply_extrapolation, find_spatial_axes
from patterns import Array, Builder, MatchFailure, Op, Tensor, lowering, require, x
from patterns.ops import Resize

_STRIDES = (7, 6, 5, 4, 3, 2)
_MAX_CHANNEL_COUNT = 2048
_MAX_SLICE_COUNT = 256


def _factor_into_strides(size: int) -> list[int] | None:
    """Return values from `_STRIDES` whose product is `size`, or None if there are none."""
    strides = []
    for stride in _STRIDES:
        while size % stride == 0:
            strides.append(stride)
            size //= stride
    return strides if size == 1 else None


def _convolve_axis(
    op: Builder, x: Tensor, axis: int, taps: Array, stride: int = 1, pads: tuple[int, int] = (0, 0)
) -> Tensor:
    """Return a Conv of `x` along `axis`, with `taps` of shape [output channels, input channels, kernel]."""
    if axis == 2:
        return op.Conv(x, taps[..., None], strides=(stride, 1), pads=(pads[0], 0, pads[1], 0))
    return op.Conv(x, taps[:, :, None], strides=(1, stride), pads=(0, pads[0], 0, pads[1]))


def _move_periods_to_channels(op: Builder, x: Tensor, axis: int, period: int) -> Tensor:
    """Move each `period` pixels of `x` along `axis` into the channels, zero-padding the last period.

    Pixel p of a period becomes the C channels that start at `p * C`.
    """
    require(period * x.dim(1) <= _MAX_CHANNEL_COUNT, "a period would need too many channels")
    end_pad = -x.dim(axis) % period
    for stride in _factor_into_strides(period) or ():
        one_hot = np.eye(stride * x.dim(1)).reshape(-1, stride, x.dim(1)).transpose(0, 2, 1)
        x, end_pad = _convolve_axis(op, x, axis, one_hot, stride, (0, end_pad)), 0
    return x


def _is_periodic(axis: ResizedAxis) -> bool:
    try:
        axis.to_periodic()
    except MatchFailure:
        return False
    return True


def _compute_periodic_weights(axis: ResizedAxis, period_count: int) -> tuple[Array, int, Array]:
    """Return the weights [phase, period offset, pixel] of `axis`, the number of preceding periods, and edge scales."""
    period, phase_count = int(axis.input_size) // period_count, int(axis.output_size) // period_count
    positions, weights = axis.compute_periodic_taps()
    rows, tap_indices = np.nonzero(weights[:phase_count])
    period_offsets, pixels = np.divmod(positions[rows, tap_indices], period)
    leading_periods = max(-int(period_offsets.min()), 0)
    table = np.zeros((phase_count, leading_periods + max(int(period_offsets.max()), 0) + 1, period))
    table[rows, period_offsets + leading_periods, pixels] = weights[rows, tap_indices]
    return table, leading_periods, axis.compute_edge_scales() if axis.excludes_outside else np.ones(len(weights))


def _resize_axis(op: Builder, x: Tensor, axis: ResizedAxis) -> tuple[Tensor, Array]:
    """Return `x` resized along `axis`, and the per-output scales that the caller must still apply."""
    input_size, output_size, index, channels = int(axis.input_size), int(axis.output_size), axis.index, x.dim(1)
    period_count, pads, scales = math.gcd(input_size, output_size), (0, 0), np.ones(output_size)
    if period_count > 1 and _is_periodic(axis) and _factor_into_strides(input_size // period_count) is not None:
        table, leading_periods, scales = _compute_periodic_weights(axis, period_count)
        margins = leading_periods, table.shape[1] - 1 - leading_periods
        if axis.excludes_outside:
            pads = margins
        elif any(margins):
            edge_pads = [
                margin * table.shape[2] * (other_axis == index) for margin in margins for other_axis in range(4)
            ]
            x = op.Pad(x, edge_pads, mode="edge")
    else:
        period_count = 1
        padded_size = next(n for n in range(input_size, 2 * input_size + 1) if _factor_into_strides(n) is not None)
        table = np.pad(axis.to_matrix(), [(0, 0), (0, padded_size - input_size)])[:, None]
    phase_count, _, period = table.shape
    require(
        phase_count + period_count <= _MAX_SLICE_COUNT and phase_count * channels <= _MAX_CHANNEL_COUNT,
        "the lowering would need too many slices or channels",
    )
    x = _move_periods_to_channels(op, x, index, period)
    taps = np.einsum("qkp,cd->qcpdk", table, np.eye(channels)).reshape(phase_count * channels, period * channels, -1)
    y = _convolve_axis(op, x, index, taps, pads=pads)
    if phase_count > 1:
        y = op.concat(op.split(y, 1, [channels] * phase_count), index)
    if phase_count > 1 and period_count > 1:  # the outputs are ordered by phase; interleave them
        y = op.concat([op.slice(y, index, first, output_size, period_count) for first in range(period_count)], index)
    return y, scales


@lowering(Resize(x, ...).named("resize"), requires={"x": FILTERABLE}, spreads_nan=True, last_resort=True)
def resize_by_phases(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a Resize by Convs that move each period into the channels and filter it, then Slices and Concats."""
    axes = find_spatial_axes(op, resize)
    scales = np.ones((1, 1, *resize.output.shape[2:]))
    for axis in axes:
        x, axis_scales = _resize_axis(op, x, axis)
        scales *= axis_scales[:, None] if axis.index == 2 else axis_scales
    return apply_extrapolation(op, x if np.allclose(scales, 1, rtol=1e-9) else x * scales, axes)
