"""Lowers GridSample to a weighted sum of Gathers. The builder folds a constant grid into indices and weights."""

from functools import reduce
from itertools import product
from typing import NamedTuple

import onnx_ir as ir

from passes.shared.floats import promote_to_float32, require_single_precision
from passes.shared.shapes import build_axis_size
from passes.shared.window import pad_with_zeros
from patterns import Builder, Op, Tensor, lowering, require, var, x
from patterns.ops import GridSample

_CUBIC_COEFFICIENT = -0.75  # the coefficient of Keys' filter, which ONNX fixes
# Same size as a coordinate, because constant folding skips large results that exceed their inputs.
_INDEX_DTYPE = ir.DataType.INT32


class _Tap(NamedTuple):
    """One input pixel per grid point along one axis. Its weight is the product of `factors`."""

    pixel: Tensor
    factors: list[Tensor]


def _build_taps(op: Builder, position: Tensor, mode: str) -> list[_Tap]:
    """Return the interpolation taps of `mode` around `position`, which is in pixels."""
    if mode == "nearest":
        return [_Tap(op.Round(position), [])]
    left = op.Floor(position)
    fraction = position - left
    complement = 1 - fraction
    if mode == "linear":
        return [_Tap(left, [complement]), _Tap(left + 1, [fraction])]
    inner = [
        (distance * (_CUBIC_COEFFICIENT + 2) - (_CUBIC_COEFFICIENT + 3)) * distance * distance + 1
        for distance in (fraction, complement)
    ]
    outer = fraction * complement * _CUBIC_COEFFICIENT
    weights = outer * complement, *inner, outer * fraction
    return [_Tap(left + offset if offset else left, [weight]) for offset, weight in enumerate(weights, start=-1)]


def _build_padded_index(op: Builder, pixel: Tensor, size: Tensor, node: Op) -> Tensor:
    """Return the storage index of `pixel`, which may be outside the axis of `size`, under the padding mode of `node`.

    In `zeros` mode, the index refers to the input with a one-pixel border of zeros.
    """
    if node.padding_mode == "zeros":
        return op.cast(op.Clip(pixel + 1, 0, size + 1), _INDEX_DTYPE)
    if node.padding_mode == "reflection":
        period = op.Max((size - node.align_corners) * 2, 1)
        pixel = pixel - op.Floor(pixel / period) * period
        pixel = op.Min(pixel, period - (1 - node.align_corners) - pixel)
    return op.cast(op.Clip(pixel, 0, size - 1), _INDEX_DTYPE)


def _build_dimensions(op: Builder, x: Tensor, axes: range) -> list[Tensor]:
    """Return the size of `x` along each of `axes`, as one-element tensors."""
    return [op.reshape(build_axis_size(op, x, axis), [1]) for axis in axes]


@lowering(GridSample(x, var.grid).named("node"))
def grid_sample_as_gathers(op: Builder, x: Tensor, grid: Tensor, node: Op) -> Tensor:
    """Replace GridSample by one weighted Gather per interpolation tap, from the input with one row per pixel."""
    require_single_precision(x)
    require(0 not in (*x.dims, *grid.dims), "the input or the grid is empty")
    spatial_rank = x.rank - 2
    padded = pad_with_zeros(op, x, [1] * spatial_rank, [1] * spatial_rank) if node.padding_mode == "zeros" else x
    pixels = op.transpose(op.Reshape(padded, [0, 0, -1]), (0, 2, 1))
    rows = op.Flatten(pixels, axis=2)

    points = op.Reshape(promote_to_float32(op, grid), [0, -1, spatial_rank])
    batch_indices = op.Reshape(op.cast(op.Range(0, build_axis_size(op, x, 0), 1), _INDEX_DTYPE), [-1, 1])
    taps_by_axis = []
    for axis in range(2, x.rank):
        size = op.cast(build_axis_size(op, x, axis), points.dtype)
        # Follow the specification's order of operations, so that a midpoint between pixels rounds the same way.
        shifted = op.Gather(points, x.rank - 1 - axis, axis=2) + 1
        position = shifted * 0.5 * (size - 1) if node.align_corners else (shifted * size - 1) * 0.5
        taps_by_axis.append(
            [
                _Tap(_build_padded_index(op, pixel, size, node), factors)
                for pixel, factors in _build_taps(op, position, node.mode)
            ]
        )

    terms, padded_sizes = [], [op.cast(build_axis_size(op, padded, axis), _INDEX_DTYPE) for axis in range(2, x.rank)]
    for taps in product(*taps_by_axis):
        row = batch_indices
        for size, tap in zip(padded_sizes, taps):
            row = row * size + tap.pixel
        term = op.Gather(rows, op.Reshape(row, [-1]), axis=0)
        if factors := [factor for tap in taps for factor in tap.factors]:
            term = term * op.cast(op.Reshape(reduce(op.Mul, factors), [-1, 1]), x.dtype)
        terms.append(term)

    batch, channels = _build_dimensions(op, x, range(2))
    sampled = op.Reshape(reduce(op.Add, terms), op.concat([batch, op.constant([-1]), channels], 0))
    shape = op.concat([batch, channels, *_build_dimensions(op, grid, range(1, spatial_rank + 1))], 0)
    return op.Reshape(op.transpose(sampled, (0, 2, 1)), shape)
