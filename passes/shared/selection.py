"""Represents Slice and Gather uniformly, as a constant list of indices along one axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passes.shared.shapes import collapse_around_axis, replace_size
from patterns import Array, Builder, Op, Tensor, require
from patterns.semantics.canonical import get_slice_range

MAX_SLICE_COUNT = 64
_MAX_ONE_HOT_ELEMENTS = 1 << 22


def get_slice_ranges(node: Op) -> list[range]:
    """Return the range of indices that the Slice `node` selects along each axis of its input."""
    index_ranges = [range(size) for size in node.input.shape]
    for axis, start, end, step in zip(node.axes, node.starts, node.ends, node.steps):
        index_ranges[axis] = get_slice_range(start, end, step, len(index_ranges[axis]))
    return index_ranges


class Selection(NamedTuple):
    """The non-negative `indices` that a node selects along `axis`."""

    axis: int
    indices: Array

    @classmethod
    def from_node(cls, node: Op) -> "Selection":
        """Return the selection of `node`, which is a single-axis Slice or a Gather with a constant index vector."""
        if node.type == "Slice":
            require(len(node.axes or ()) == 1, "the Slice has several axes")
            axis, indices = node.axes[0], np.array(get_slice_ranges(node)[node.axes[0]])
        else:
            axis, indices = node.axis, node.inputs[1].array
            require(indices.ndim == 1, "the indices are not a vector")
        size = node.input.dim(axis)
        require(
            indices.size and -size <= indices.min() and indices.max() < size, "the indices are empty or out of range"
        )
        return cls(axis, indices.astype(np.int64) % size)


def find_index_ranges(indices: Array, *, stepped: bool = False) -> list[range]:
    """Return `indices` as ascending ranges, which have step 1 unless `stepped` is set.

    Fails to match if there are more than `MAX_SLICE_COUNT`.
    """
    index_ranges: list[range] = []
    for index in indices.tolist():
        step = index - index_ranges[-1][-1] if index_ranges else 0
        if step > 0 and (step == index_ranges[-1].step or (stepped and len(index_ranges[-1]) == 1)):
            index_ranges[-1] = range(index_ranges[-1].start, index + 1, step)
        else:
            require(len(index_ranges) < MAX_SLICE_COUNT, f"the indices need more than {MAX_SLICE_COUNT} Slices")
            index_ranges.append(range(index, index + 1))
    return index_ranges


def concat_slices(op: Builder, x: Tensor, axis: int, index_ranges: Sequence[range]) -> Tensor:
    """Return the concatenation of the `index_ranges` of `x` along `axis`. Equal ranges share one Slice."""
    slices = {
        index_range: op.slice(x, axis, index_range.start, index_range.stop, index_range.step)
        for index_range in dict.fromkeys(index_ranges)
    }
    return op.concat([slices[index_range] for index_range in index_ranges], axis)


def split_consecutive(indices: Array) -> list[Array]:
    """Split `indices` into maximal segments of consecutive values."""
    return np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)


def select_indices(
    op: Builder, x: Tensor, axis: int, indices: Array, *, stepped: bool = False, max_slices: int = 1
) -> Tensor:
    """Return the entries of `x` at `indices` along `axis`, by up to `max_slices` Slices or otherwise by a Gather.

    With `stepped`, evenly spaced ascending indices become one strided Slice.
    """
    steps = np.unique(np.diff(indices))
    if stepped and len(steps) == 1 and steps[0] > 0:
        return op.slice(x, axis, int(indices[0]), int(indices[-1]) + 1, int(steps[0]))
    segments = split_consecutive(indices)
    if len(segments) > max_slices:
        return op.Gather(x, indices, axis=axis)
    return op.concat([op.slice(x, axis, int(segment[0]), int(segment[-1]) + 1) for segment in segments], axis)


def create_one_hot(indices: Array, size: int) -> Array:
    """Return the matrix with `size` columns whose row i is 1 at `indices[i]` and 0 elsewhere."""
    require(indices.size * size <= _MAX_ONE_HOT_ELEMENTS, "the one-hot weights would be too large")
    return np.equal.outer(indices, np.arange(size)).astype(np.float32)


def multiply_along(op: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
    """Return `x` with `matrix` applied along `axis`, by a MatMul and no Transpose."""
    if x.rank > 1 and axis >= x.rank - 2:
        return x @ matrix.T if axis == x.rank - 1 else op.MatMul(matrix, x)
    matrices = op.reshape(x, (1, *collapse_around_axis(x.shape, axis)))
    return op.reshape(op.MatMul(matrix, matrices), replace_size(x.shape, axis, len(matrix)))


def permute_axis(op: Builder, x: Tensor, order: Array, axis: int) -> Tensor:
    """Return `x` gathered in `order` along `axis`, or `x` if `order` is the identity."""
    return x if np.array_equal(order, np.arange(len(order))) else op.Gather(x, order, axis=axis)
