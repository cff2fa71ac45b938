"""Lowers Resize to MatMuls with constant matrices, for accelerators. A separable filter is a banded matrix per axis."""

import math

import numpy as np

from passes.lowering.resize.sampling import FILTERABLE, ResizedAxis, apply_extrapolation, find_float_axes
from passes.shared.selection import multiply_along
from passes.shared.shapes import replace_size
from patterns import Array, Builder, Op, Tensor, lowering, require, x
from patterns.ops import Resize

_resize = Resize(x, ...).named("resize")
_MAX_SMALL_MATRIX_WEIGHTS = 1 << 17  # per axis; above this, nearly all multiplications are by zero
_MAX_LARGE_MATRIX_WEIGHTS = 1 << 21
_BAND_SIZE_MULTIPLE = 16
_MAX_BAND_COUNT = 16
_MIN_PERIOD_PIXELS = 32
_MIN_PERIOD_COUNT = 4


def _resize_axis_in_bands(op: Builder, x: Tensor, axis: ResizedAxis) -> Tensor:
    """Resize `x` along `axis` with one Slice and MatMul per band of consecutive outputs."""
    matrix, parts = axis.to_matrix(), []
    band_size = _BAND_SIZE_MULTIPLE * math.ceil(len(matrix) / (_BAND_SIZE_MULTIPLE * _MAX_BAND_COUNT))
    for band in np.split(matrix, range(band_size, len(matrix), band_size)):
        used_pixels = np.flatnonzero(band.any(axis=0)).tolist() or [0]
        start, end = used_pixels[0], used_pixels[-1] + 1
        parts.append(multiply_along(op, op.slice(x, axis.index, start, end), axis.index, band[:, start:end]))
    return op.concat(parts, axis.index)


def _resize_with_dense_matrices(op: Builder, x: Tensor, resize: Op, max_weight_count: int) -> Tensor:
    """Resize `x` with one MatMul per axis, or fail to match if a matrix has more than `max_weight_count` elements."""
    axes = find_float_axes(op, resize)
    require(
        all(axis.input_size * axis.output_size <= max_weight_count for axis in axes), "the matrices would be too large"
    )
    for axis in axes:
        x = multiply_along(op, x, axis.index, axis.to_matrix())
    return apply_extrapolation(op, x, axes)


@lowering(_resize, requires={"x": FILTERABLE}, spreads_nan=True)
def resize_as_matmuls(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a Resize of a small tensor by one MatMul per axis."""
    return _resize_with_dense_matrices(op, x, resize, _MAX_SMALL_MATRIX_WEIGHTS)


@lowering(_resize, requires={"x": FILTERABLE}, spreads_nan=True, last_resort=True)
def resize_as_large_matmuls(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a Resize of a large tensor by one MatMul per axis.

    On some accelerators, multiplying by zeros costs far less than slicing the input into bands.
    """
    return _resize_with_dense_matrices(op, x, resize, _MAX_LARGE_MATRIX_WEIGHTS)


@lowering(_resize, requires={"x": FILTERABLE}, spreads_nan=True)
def resize_as_bands(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a Resize by one Slice and MatMul per band of outputs, using only the input range that the band reads."""
    axes = find_float_axes(op, resize)
    for axis in axes:
        x = _resize_axis_in_bands(op, x, axis)
    return apply_extrapolation(op, x, axes)


@lowering(_resize, requires={"x": FILTERABLE}, spreads_nan=True)
def resize_by_periods(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a Resize whose weights repeat along the width by one small MatMul for all periods, without input Slices.

    That MatMul gives each period's partial sums for the outputs that it affects. They are added last, after the other
    axes have been resized and few rows remain.
    """
    axes = {axis.index: axis for axis in find_float_axes(op, resize)}
    require(
        x.rank > 1 and x.rank - 1 in axes and resize.mode != "nearest",
        "the last axis is not resized with linear or cubic interpolation",
    )
    partial_weights, sum_matrix = _factor_periodic_matrix(axes.pop(x.rank - 1))
    periods = op.reshape(x, (*x.shape[:-2], x.dim(-2) * x.dim(-1) // len(partial_weights), len(partial_weights)))
    y = op.reshape(periods @ partial_weights, replace_size(x.shape, x.rank - 1, len(sum_matrix)))
    for axis in axes.values():
        y = _resize_axis_in_bands(op, y, axis)
    return y @ sum_matrix


def _factor_periodic_matrix(axis: ResizedAxis) -> tuple[Array, Array]:
    """Return two factors of the matrix of `axis`.

    The first maps one period's pixels to its partial sums, and the second maps all partial sums to the outputs.
    """
    input_size, output_size = int(axis.input_size), int(axis.output_size)
    max_period_count = math.gcd(input_size, output_size)
    divisors = (n for n in range(1, max_period_count + 1) if max_period_count % n == 0)
    period_count = max((n for n in divisors if input_size // n >= _MIN_PERIOD_PIXELS), default=0)
    require(
        period_count >= _MIN_PERIOD_COUNT and input_size >= 2 * output_size,
        "the weights have too few periods, or the axis shrinks by less than 2",
    )
    period, phase_count = input_size // period_count, output_size // period_count
    positions, weights = (table[:phase_count] for table in axis.compute_periodic_taps())
    weight_columns: dict[tuple[int, int], Array] = {}  # keyed by output phase and by the offset of the input period
    for (phase, tap), weight in np.ndenumerate(weights):
        if weight:
            period_offset, pixel = divmod(int(positions[phase, tap]), period)
            weight_columns.setdefault((phase, period_offset), np.zeros(period))[pixel] = weight
    edge_columns = [] if axis.excludes_outside else list(np.eye(period)[[0, -1]])
    partial_weights = np.stack([*weight_columns.values(), *edge_columns], axis=1)
    sum_matrix = np.zeros((period_count, partial_weights.shape[1], output_size))
    for column, ((phase, period_offset), weight_column) in enumerate(weight_columns.items()):
        for source, output in enumerate(range(phase, output_size, phase_count), start=period_offset):
            if 0 <= source < period_count:
                sum_matrix[source, column, output] = 1
            elif edge_columns:
                sum_matrix[(0, -2, output) if source < 0 else (-1, -1, output)] += weight_column.sum()
    sum_matrix /= np.einsum("pso,s->o", sum_matrix, partial_weights.sum(axis=0))
    return partial_weights, sum_matrix.reshape(-1, output_size)
