"""Lowers DeformConv to GridSample and Conv."""

import numpy as np

from passes.shared.floats import require_single_precision
from passes.shared.selection import permute_axis
from passes.shared.window import build_pointwise_conv
from patterns import FINITE, Array, Builder, Op, Tensor, const, lowering, require, var, x
from patterns.ops import DeformConv

_MAX_SAMPLER_COUNT = 256


def _compute_base_positions(conv: Op, kernel: tuple[int, ...]) -> Array:
    """Return the input position (x, y) that each tap of `kernel` reads for each output of `conv` at zero offset."""
    taps, outputs = (np.indices(sizes).reshape(2, -1).T for sizes in (kernel, conv.output.shape[2:]))
    positions = taps[:, None] * (conv.dilations or 1) + outputs * (conv.strides or 1) - (conv.pads or (0, 0))[:2]
    return np.asarray(positions[..., ::-1])


# This is a fallback because grid coordinates span the whole input while offsets span a few pixels, so the grid has a
# larger int8 quantization error.
@lowering(DeformConv(x, const.w, var.offsets, ...).named("conv"), last_resort=True)
def deform_conv_as_grid_sample(op: Builder, x: Tensor, w: Array, offsets: Tensor, conv: Op) -> Tensor:
    """Replace DeformConv by a GridSample of every tap and a 1x1 Conv with the taps as channels."""
    require(x.rank == 4, "the DeformConv is not 2-D")
    require_single_precision(x)
    (batch, channels, *sizes), (height, width) = x.shape, conv.output.shape[2:]
    sample_batch, tap_count, pixel_size = batch * conv.offset_group, w[0, 0].size, 2 / np.array(sizes[::-1])
    xy_offsets = op.Gather(op.reshape(offsets, (sample_batch, tap_count, 2, height * width)), [1, 0], axis=2)
    grid = op.transpose(xy_offsets, (0, 1, 3, 2)) * pixel_size + (
        (_compute_base_positions(conv, w.shape[2:]) + 0.5) * pixel_size - 1
    )
    grouped_input = op.reshape(x, (sample_batch, channels // conv.offset_group, *sizes))
    samples = op.GridSample(grouped_input, op.reshape(grid, (sample_batch, tap_count * height, width, 2)))
    if mask := conv.operand("mask"):
        samples = samples * op.reshape(mask, (sample_batch, 1, tap_count * height, width))
    columns = op.reshape(samples, (batch, channels * tap_count, height, width))
    return op.Conv(columns, w.reshape(len(w), -1, 1, 1), conv.operand("B"), group=conv.group)


@lowering(
    DeformConv(x, const.w, var.offsets, ...).named("conv"),
    last_resort=True,
    requires={"offsets": FINITE},
    spreads_nan=True,
)
def lower_deform_conv_by_tap(op: Builder, x: Tensor, w: Array, offsets: Tensor, conv: Op) -> Tensor:
    """Replace DeformConv by one GridSample per tap and offset group, and a 1x1 Conv. No tensor is reshaped."""
    require(x.rank == 4, "the DeformConv is not 2-D")
    require_single_precision(x)
    (_, channels, *sizes), tap_count, mask = x.shape, w[0, 0].size, conv.operand("mask")
    require(conv.offset_group * tap_count <= _MAX_SAMPLER_COUNT, f"it needs over {_MAX_SAMPLER_COUNT} GridSamples")
    pixel_size, group_size = 2 / np.array(sizes[::-1]), channels // conv.offset_group
    base_grids = (_compute_base_positions(conv, w.shape[2:]) + 0.5) * pixel_size - 1
    base_grids = base_grids.swapaxes(1, 2).reshape(tap_count, 1, 2, *conv.output.shape[2:])
    samples = []
    for group in range(conv.offset_group):
        group_input = op.slice(x, 1, group * group_size, (group + 1) * group_size)
        for index, base_grid in enumerate(base_grids, start=group * tap_count):
            selection = np.zeros((2, offsets.dim(1)))
            selection[[0, 1], [2 * index + 1, 2 * index]] = pixel_size
            grid = op.transpose(build_pointwise_conv(op, offsets, selection) + base_grid, (0, 2, 3, 1))
            sample = op.GridSample(group_input, grid)
            samples.append(sample * op.slice(mask, 1, index, index + 1) if mask else sample)
    # For each channel and tap, in the order of `w`, its index among the concatenated samples.
    order = np.arange(channels * tap_count).reshape(-1, tap_count, group_size).swapaxes(1, 2).ravel()
    columns, weights = op.concat(samples, 1), w.reshape(len(w), -1, 1, 1)
    if conv.group == 1:
        return op.Conv(columns, weights[:, np.argsort(order)], conv.operand("B"))
    return op.Conv(permute_axis(op, columns, order, 1), weights, conv.operand("B"), group=conv.group)
