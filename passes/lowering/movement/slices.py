"""Lowerings of Split, and of Slices that are strided, reversed or on several axes."""

import numpy as np

from passes.shared.selection import Selection, get_slice_ranges
from passes.shared.shapes import collapse_around_axis, get_part_bounds, replace_size
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Slice, Split

_slice = Slice(x, ...).named("node")
_strided_slice = Slice(x, ..., steps=lambda steps: steps and set(steps) != {1}).named("node")
_MAX_SPLIT_OUTPUTS = 8


@lowering(_slice)
def slice_one_axis_at_a_time(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Split a Slice into one Slice per axis."""
    require(len(node.axes or ()) > 1, "the Slice has one axis")
    for axis, start, end, step in zip(node.axes, node.starts, node.ends, node.steps):
        x = op.slice(x, axis, start, end, step)
    return x


@lowering(_strided_slice)
def slice_as_gather(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a strided or reversed Slice by a Gather with explicit indices."""
    axis, indices = Selection.from_node(node)
    return op.Gather(x, indices, axis=axis)


@lowering(_strided_slice)
def slice_as_phase(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a strided Slice by a Reshape of the axis into rows of `step` elements, and a Slice of one column."""
    axis, indices = Selection.from_node(node)
    (step,), (outer_size, size, inner_size) = node.steps, collapse_around_axis(x.shape, axis)
    require(step > 1, "the step is negative")
    first_index, length = int(indices[0]), step * len(indices)
    start = max(min(first_index, size - length), 0)
    rows = op.slice(x, axis, start, start + length)
    if length > size:
        rows = op.Pad(rows, [0] * x.rank + list(replace_size([0] * x.rank, axis, length - size)))
    rows = op.reshape(rows, (1, outer_size, len(indices), step * inner_size))
    return op.reshape(
        op.slice(rows, 3, (first_index - start) * inner_size, (first_index - start + 1) * inner_size), node.output.shape
    )


def _crop_for_subsampling(op: Builder, x: Tensor, node: Op) -> tuple[Tensor, list[int]]:
    """Return a crop of the NCHW tensor `x`, and the spatial strides that subsample it to the output of Slice `node`."""
    index_ranges = get_slice_ranges(node)
    require(
        x.rank == 4 and x.is_float and min(node.steps) > 0 and all(index_ranges),
        "needs positive steps and a non-empty slice of an NCHW float tensor",
    )
    require(index_ranges[0].step == index_ranges[1].step == 1, "the batch or channel axis has a step above 1")
    for axis, index_range in enumerate(index_ranges):
        x = op.slice(x, axis, index_range.start, index_range[-1] + index_range.step)
    return x, [index_range.step for index_range in index_ranges[2:]]


@lowering(_strided_slice)
def slice_as_max_pool(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Slice with spatial steps by a strided 1x1 MaxPool."""
    cropped, strides = _crop_for_subsampling(op, x, node)
    return op.MaxPool(cropped, kernel_shape=(1, 1), strides=strides)


@lowering(_strided_slice)
def slice_as_strided_conv(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Slice with spatial steps by a strided 1x1 depthwise Conv."""
    cropped, strides = _crop_for_subsampling(op, x, node)
    return op.Conv(cropped, np.ones((cropped.dim(1), 1, 1, 1)), strides=strides, group=cropped.dim(1))


@lowering(Split(x, ...).named("split"))
def split_as_slices(op: Builder, x: Tensor, split: Op) -> list[Tensor]:
    """Replace a Split by one Slice per output."""
    require(split.split, "the sizes are unknown")
    return [op.slice(x, split.axis, start, end) for start, end in get_part_bounds(split.split)]


@lowering(Split(x, ...).named("split"))
def split_in_stages(op: Builder, x: Tensor, split: Op) -> list[Tensor]:
    """Replace a Split with many outputs by a Split into groups, and one Split per group."""
    require(len(split.split or ()) > _MAX_SPLIT_OUTPUTS, f"the Split has at most {_MAX_SPLIT_OUTPUTS} outputs")
    groups = [
        split.split[start : start + _MAX_SPLIT_OUTPUTS] for start in range(0, len(split.split), _MAX_SPLIT_OUTPUTS)
    ]
    group_tensors = op.split(x, split.axis, [sum(group) for group in groups])
    return [output for tensor, group in zip(group_tensors, groups) for output in op.split(tensor, split.axis, group)]
