"""Lowerings of GatherElements and GatherND to Gathers along one axis."""

import math

import numpy as np

from passes.shared.selection import select_indices
from patterns import Array, Builder, Op, Tensor, const, lowering, require, var, x
from patterns.ops import GatherElements, GatherND


def compute_element_coordinates(indices: Array, axis: int) -> Array:
    """Convert the `indices` of GatherElements or ScatterElements on `axis` to those of GatherND or ScatterND."""
    coordinates = np.indices(indices.shape)
    coordinates[axis] = indices
    return np.moveaxis(coordinates, 0, -1)


def normalize_coordinates(coordinates: Array, shape: tuple[int, ...]) -> Array:
    """Return `coordinates` as a matrix with one non-negative index tuple per row.

    Fails to match if there is none, or if one is outside `shape`.
    """
    rows = coordinates.reshape(-1, coordinates.shape[-1])
    sizes = np.array(shape[: rows.shape[1]])
    require(rows.size and ((-sizes <= rows) & (rows < sizes)).all(), "an index is out of range")
    return np.asarray(rows % sizes)


def factor_cartesian_product(coordinates: Array) -> list[Array] | None:
    """Return the indices per axis whose ordered Cartesian product is `coordinates`, or None if none exist."""
    axis_indices = [column[np.sort(np.unique(column, return_index=True)[1])] for column in coordinates.T]
    if math.prod(map(len, axis_indices)) != len(coordinates):
        return None
    product = np.stack(np.meshgrid(*axis_indices, indexing="ij"), axis=-1).reshape(coordinates.shape)
    return axis_indices if np.array_equal(product, coordinates) else None


def _gather_coordinates(op: Builder, x: Tensor, coordinates: Array) -> Tensor:
    """Return the elements of `x` at the constant `coordinates`, in order. The caller reshapes the result."""
    normalized = normalize_coordinates(coordinates, x.shape)
    if axis_indices := factor_cartesian_product(normalized):
        for axis, indices in enumerate(axis_indices):
            x = select_indices(op, x, axis, indices)
        return x
    indexed_shape = x.shape[: normalized.shape[1]]
    rows = op.reshape(x, (math.prod(indexed_shape), x.size // math.prod(indexed_shape)))
    return select_indices(op, rows, 0, np.ravel_multi_index(tuple(normalized.T), indexed_shape))


@lowering(GatherElements(x, const.indices).named("gather"))
def gather_elements_as_gather(op: Builder, x: Tensor, indices: Array, gather: Op) -> Tensor:
    """Replace a GatherElements with constant indices by one selection per axis, or one from the flattened tensor."""
    return op.reshape(_gather_coordinates(op, x, compute_element_coordinates(indices, gather.axis)), indices.shape)


@lowering(GatherND(x, const.indices).named("gather"))
def gather_nd_as_gather(op: Builder, x: Tensor, indices: Array, gather: Op) -> Tensor:
    """Replace a GatherND with constant indices by one selection per axis, or one from the flattened leading axes."""
    batch_coordinates = np.moveaxis(np.indices(indices.shape[:-1])[: gather.batch_dims], 0, -1)
    return op.reshape(
        _gather_coordinates(op, x, np.concatenate([batch_coordinates, indices], axis=-1)), gather.output.shape
    )


@lowering(GatherND(x, var.indices).named("gather"))
def gather_nd_on_one_axis(op: Builder, x: Tensor, indices: Tensor, gather: Op) -> Tensor:
    """Replace a GatherND whose index tuples have one coordinate by a Gather."""
    require(indices.dim(-1) == 1 == math.prod(x.shape[: gather.batch_dims]), "the GatherND indexes several axes")
    vector = op.reshape(indices, [indices.size])
    return op.reshape(op.Gather(x, vector, axis=gather.batch_dims), gather.output.shape)
