"""Fuses patch merging from strided Slices and a Concat. A phase is one combination of the Slices' start offsets."""

import itertools

import numpy as np

from passes.fusion.shuffles import PIXEL_SHUFFLE_DTYPES
from passes.shared.index_map import IndexMap
from passes.shared.selection import get_slice_ranges, permute_axis
from patterns import Array, Builder, Op, Tensor, require, rule, x
from patterns.ops import Concat, Slice


def _trace_strided_slices(part: Tensor) -> tuple[Tensor, list[range]]:
    """Return the tensor from which up to two strided Slices produce `part`, and the index range along each axis."""
    ranges = [range(size) for size in part.shape]
    for _ in range(2):
        slice_node = part.match_producer("Slice")
        if slice_node is None or max(slice_node.steps or [1]) == 1:
            break
        require(min(slice_node.steps) > 0, "a Slice has a negative step")
        ranges = [
            outer[inner.start : inner.stop : inner.step] for outer, inner in zip(get_slice_ranges(slice_node), ranges)
        ]
        part = slice_node.input
    return part, ranges


@rule(Concat(Slice(x, ...).shared(), ...).named("concat"))
def fuse_patch_merging(op: Builder, concat: Op) -> Tensor:
    """Fuse strided Slices of every phase, concatenated on the channels, as in Swin's patch merging and YOLO's Focus."""
    sources, views = zip(*map(_trace_strided_slices, concat.inputs))
    source, channel_axis = sources[0], concat.axis
    steps = [size // sliced_size if sliced_size else 0 for size, sliced_size in zip(source.shape, concat.input.shape)]
    require(
        len(set(sources)) == 1 and steps[channel_axis] == 1, "the Concat inputs are not spatial slices of one tensor"
    )
    for view in views:
        is_complete = (
            list(indices) == list(range(indices.start, size, step or 1))
            for indices, size, step in zip(view, source.shape, steps)
        )
        require(all(is_complete), "a Concat input is not a complete phase")
    require(
        [size * step for size, step in zip(concat.input.shape, steps)] == list(source.shape),
        "an axis size is not a multiple of its step",
    )
    phases = [tuple(indices.start for indices in view) for view in views]
    require(sorted(phases) == list(np.ndindex(*steps)), "a phase is missing or repeated")

    def plan_merge(phase_axes: tuple[int, ...]) -> tuple[IndexMap, Array]:
        """Return the index map that moves `phase_axes` before the channels, and the Concat's channel order in it."""
        split = IndexMap.identity([part for size, step in zip(source.shape, steps) for part in (size // step, step)])
        block_axes = [2 * axis for axis in range(source.rank)]
        unit_axes = [2 * axis + 1 for axis in range(source.rank) if axis not in phase_axes]
        perm = [
            *block_axes[:channel_axis],
            *(2 * axis + 1 for axis in phase_axes),
            *block_axes[channel_axis:],
            *unit_axes,
        ]
        blocks = np.ravel_multi_index(tuple(np.array(phases).T[list(phase_axes)]), [steps[axis] for axis in phase_axes])
        order = (blocks[:, None] * source.dim(channel_axis) + np.arange(source.dim(channel_axis))).ravel()
        return split.transpose(perm).reshape(concat.output.shape), order

    strided_axes = [axis for axis, step in enumerate(steps) if step > 1]
    require(0 < len(strided_axes) <= 3, "the number of strided axes is not 1, 2 or 3")
    if (
        (source.rank, channel_axis, strided_axes) == (4, 1, [2, 3])
        and steps[2] == steps[3]
        and source.dtype in PIXEL_SHUFFLE_DTYPES
    ):
        return permute_axis(op, op.SpaceToDepth(source, blocksize=steps[2]), plan_merge((2, 3))[1], 1)
    index_map, order = min(map(plan_merge, itertools.permutations(strided_axes)), key=lambda option: option[1].tolist())
    return permute_axis(op, index_map.build(op, source), order, channel_axis)
