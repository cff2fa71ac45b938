"""Lowerings of scatters with constant indices, which exporters emit for slice assignment and pooling into cells."""

import math
from functools import reduce

import numpy as np

from passes.lowering.movement.gather_nd import (
    compute_element_coordinates,
    factor_cartesian_product,
    normalize_coordinates,
)
from passes.shared.selection import create_one_hot, multiply_along, select_indices
from passes.shared.shapes import replace_size
from patterns import FINITE, Array, Builder, Op, Tensor, any_of, const, lowering, require, var, x

_REDUCTION_OPS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MAX_CONCAT_SLICES = 16
_MAX_UPDATES_PER_ROW = 64

_scatter = any_of("ScatterND", "ScatterElements")(x, const.indices, var.updates).named("scatter")


@lowering(_scatter)
def scatter_as_concat(op: Builder, x: Tensor, indices: Array, updates: Tensor, scatter: Op) -> Tensor:
    """Replace a ScatterND or ScatterElements by a Concat of the updates and the unchanged slices of the data."""
    coordinates = normalize_coordinates(
        indices if scatter.type == "ScatterND" else compute_element_coordinates(indices, scatter.axis), x.shape
    )
    indexed_shape, slice_shape = x.shape[: coordinates.shape[1]], x.shape[coordinates.shape[1] :]
    if (axis_indices := factor_cartesian_product(coordinates)) is None:
        axis_indices = [np.ravel_multi_index(tuple(coordinates.T), indexed_shape)]
        require(len(np.unique(axis_indices[0])) == len(coordinates), "an element is written twice")
        x = op.reshape(x, (math.prod(indexed_shape), *slice_shape))
    regions = [x]
    for axis, written_indices in enumerate(axis_indices):
        regions.append(select_indices(op, regions[-1], axis, written_indices))
    original = regions.pop()
    updated = op.reshape(updates, original.shape)
    if scatter.reduction != "none":
        updated = op.emit(_REDUCTION_OPS[scatter.reduction], [original, updated], {})[0]
    for axis in reversed(range(len(axis_indices))):
        updated = _replace_along_axis(op, regions[axis], axis, axis_indices[axis], updated)
    return op.reshape(updated, scatter.output.shape)


def _replace_along_axis(op: Builder, original: Tensor, axis: int, written_indices: Array, updated: Tensor) -> Tensor:
    """Return `original` with its entries at `written_indices` along `axis` replaced by those of `updated`."""
    size = original.dim(axis)
    source_indices = np.arange(size)  # indices into the concatenation of `original` and `updated`
    source_indices[written_indices] = size + np.arange(len(written_indices))
    segments = np.split(
        source_indices, np.flatnonzero((np.diff(source_indices) != 1) | (source_indices[1:] == size)) + 1
    )
    if len(segments) > _MAX_CONCAT_SLICES:
        return op.Gather(op.concat([original, updated], axis), source_indices, axis=axis)
    slices = [
        select_indices(op, original, axis, segment)
        if segment[0] < size
        else select_indices(op, updated, axis, segment - size)
        for segment in segments
    ]
    return op.concat(slices, axis)


def _view_as_row_scatter(op: Builder, scatter: Op) -> tuple[Tensor, Tensor, int, Array]:
    """Return views of the data and updates of `scatter`, an axis, and the index along it that each update targets."""
    data, indices, updates = scatter.inputs[0], scatter.inputs[1].array, scatter.inputs[2]
    require(indices.size and data.size, "the tensor is empty")
    if scatter.type == "ScatterElements":
        axis = scatter.axis
        rows = np.moveaxis(indices, axis, -1).reshape(-1, indices.shape[axis])
        if (rows == rows[0]).all() and replace_size(updates.shape, axis, data.dim(axis)) == data.shape:
            return data, updates, axis, normalize_coordinates(rows[0][:, None], data.shape[axis:]).ravel()
        indices = compute_element_coordinates(indices, axis)
    indexed_shape = data.shape[: indices.shape[-1]]
    targets = np.ravel_multi_index(tuple(normalize_coordinates(indices, data.shape).T), indexed_shape)
    row_size = data.size // math.prod(indexed_shape)
    return (
        op.reshape(data, (data.size // row_size, row_size)),
        op.reshape(updates, (len(targets), row_size)),
        0,
        targets,
    )


@lowering(_scatter, requires={"updates": FINITE}, spreads_nan=True)
def lower_scatter_add_to_matmul(op: Builder, scatter: Op) -> Tensor:
    """Replace a scatter that adds by a MatMul of the updates with a one-hot matrix."""
    require(scatter.reduction == "add" and scatter.input.is_float, "needs a sum of floats")
    data, updates, axis, targets = _view_as_row_scatter(op, scatter)
    sums = multiply_along(op, updates, axis, create_one_hot(targets, data.dim(axis)).T)
    return op.reshape(sums if data.is_constant and not data.array.any() else sums + data, scatter.output.shape)


@lowering(_scatter)
def lower_scatter_reduction_to_gathers(op: Builder, scatter: Op) -> Tensor:
    """Replace a scatter that reduces by Gathers of the first, second, ... update of every row.

    A row without further updates gathers a value that does not change it.
    """
    require(scatter.reduction != "none" and scatter.input.is_float, "needs a reduction of floats")
    data, updates, axis, targets = _view_as_row_scatter(op, scatter)
    counts, order = np.bincount(targets, minlength=data.dim(axis)), np.argsort(targets, kind="stable")
    require(counts.max() <= _MAX_UPDATES_PER_ROW, f"a row has more than {_MAX_UPDATES_PER_ROW} updates")
    neutral = data
    if scatter.reduction in ("add", "mul"):
        neutral = op.constant(np.full(replace_size(data.shape, axis, 1), scatter.reduction == "mul"), data.dtype)
    table = np.tile(len(targets) + np.arange(len(counts)) % neutral.dim(axis), (counts.max(), 1))
    table[np.arange(len(targets)) - np.repeat(counts.cumsum() - counts, counts), targets[order]] = order
    source = op.concat([updates, neutral], axis)
    terms = [op.Gather(source, row, axis=axis) for row in table]
    return op.reshape(reduce(getattr(op, _REDUCTION_OPS[scatter.reduction]), [*terms, data]), scatter.output.shape)
