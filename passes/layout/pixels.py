"""Builds any rearrangement of the pixels of an NCHW tensor from the lowest-cost known operators."""

import math
from collections.abc import Sequence

import numpy as np

from passes.lowering.movement.transposes import build_rank4_transposes
from passes.shared.index_map import IndexMap, StridedLoop
from passes.shared.selection import select_indices, split_consecutive
from patterns import Array, Builder, Tensor

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)
_MAX_SLICE_COUNT = 4  # a selection that needs more Slices becomes one Gather


def get_nhw_shape(nchw: Tensor) -> tuple[int, int, int]:
    batch, _, height, width = nchw.shape
    return batch, height, width


def transpose_to_nhwc(op: Builder, nchw: Tensor) -> Tensor:
    """Return `nchw` in NHWC order, cancelling Transposes from NHWC that produce it or its concatenated parts."""
    concat = nchw.match_producer("Concat")
    if concat and concat.node.graph is None and nchw.dim(0) == 1 and all(map(_is_transposed_from_nhwc, concat.inputs)):
        # Concatenate at rank 3. A vendor compiler would cancel the Transposes around a rank-4 Concat, and then
        # interpret the remaining rank-4 tensors as NCHW.
        parts = [
            build_merged_reshape(op, nhwc := transpose_to_nhwc(op, part), nhwc.shape[1:]) for part in concat.inputs
        ]
        concatenated = op.concat(parts, CHANNELS_LAST.index(concat.axis) - 1)
        return op.reshape(concatenated, (1, *concatenated.shape))
    return _transpose_or_cancel(op, nchw, CHANNELS_LAST, inverse_perm=CHANNELS_FIRST)


def _is_transposed_from_nhwc(nchw: Tensor) -> bool:
    producer = nchw.match_producer("Transpose")
    return producer is not None and producer.perm == CHANNELS_FIRST


def transpose_to_nchw(op: Builder, nhwc: Tensor) -> Tensor:
    return _transpose_or_cancel(op, nhwc, CHANNELS_FIRST, inverse_perm=CHANNELS_LAST)


def _transpose_or_cancel(op: Builder, x: Tensor, perm: tuple[int, ...], inverse_perm: tuple[int, ...]) -> Tensor:
    """Return `x` transposed by `perm`, or its producer's input if that is a Transpose by `inverse_perm`."""
    producer = x.match_producer("Transpose")
    return producer.input if producer and producer.perm == inverse_perm else op.Transpose(x, perm=perm)


def transpose_any_rank(op: Builder, x: Tensor, perm: Sequence[int]) -> Tensor:
    """Return `x` transposed by `perm`, using only Transposes of rank 4 or less."""
    return (
        op.transpose(x, perm)
        if x.rank <= 4
        else build_rank4_transposes(op, x, IndexMap.identity(x.shape).transpose(perm))
    )


def build_merged_reshape(op: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `x` reshaped to `shape`, bypassing any uncommitted Reshapes that produce `x`."""
    while (producer := x.match_producer("Reshape")) and producer.node.graph is None:
        x = producer.input
    return op.reshape(x, shape)


def reshape_pixels(op: Builder, nchw: Tensor, nhw_shape: Sequence[int]) -> Tensor:
    """Return `nchw` with the same pixels in the same order, arranged as `nhw_shape`."""
    if get_nhw_shape(nchw) == tuple(nhw_shape):
        return nchw
    return transpose_to_nchw(op, build_merged_reshape(op, transpose_to_nhwc(op, nchw), (*nhw_shape, nchw.shape[1])))


def take_indices(op: Builder, nchw: Tensor, axis: int, indices: Array) -> Tensor:
    """Return the elements of `nchw` at `indices` along `axis`, using Slices where they cost less than a Gather."""
    return select_indices(op, nchw, axis, indices, stepped=True, max_slices=_MAX_SLICE_COUNT)


def rearrange_pixels(op: Builder, nchw: Tensor, source_pixels: Array) -> Tensor:
    """Return an NCHW tensor whose pixel (n, h, w) is the pixel of `nchw` with index `source_pixels[n, h, w]`."""
    source_shape, flat_pixels, channel_count = get_nhw_shape(nchw), source_pixels.ravel(), nchw.shape[1]
    pixel_count = math.prod(source_shape)
    if np.array_equal(flat_pixels, np.arange(pixel_count)):
        return reshape_pixels(op, nchw, source_pixels.shape)
    n, h, w = np.unravel_index(source_pixels, source_shape)
    if (n == n[:, :1, :1]).all() and (h == h[:1, :, :1]).all() and (w == w[:1, :1, :]).all():
        for axis, indices in (0, n[:, 0, 0]), (2, h[0, :, 0]), (3, w[0, 0, :]):
            nchw = take_indices(op, nchw, axis, indices)
        return nchw
    if len(split_consecutive(flat_pixels)) <= _MAX_SLICE_COUNT:
        return reshape_pixels(
            op, take_indices(op, reshape_pixels(op, nchw, (1, 1, pixel_count)), 3, flat_pixels), source_pixels.shape
        )
    nhwc = transpose_to_nhwc(op, nchw)
    if len(flat_pixels) == pixel_count and (runs := find_loop_nest(flat_pixels)):
        for blocks in _plan_block_swaps(runs):
            nhwc = op.Transpose(build_merged_reshape(op, nhwc, (*blocks, channel_count)), perm=(0, 2, 1, 3))
    else:
        nhwc = op.Gather(build_merged_reshape(op, nhwc, (pixel_count, channel_count)), flat_pixels, axis=0)
    return transpose_to_nchw(op, build_merged_reshape(op, nhwc, (*source_pixels.shape, channel_count)))


def find_loop_nest(order: Array) -> list[StridedLoop] | None:
    """Return the nested loops, outermost first, that visit every position once in `order`, or None if none do."""
    runs: list[StridedLoop] = []
    total = len(order)
    while len(order) > 1:
        stride = int(order[1] - order[0])
        size = int(np.argmin(np.append(np.diff(order) == stride, False))) + 1
        if stride <= 0 or len(order) % size or (np.diff(order.reshape(-1, size)) != stride).any():
            return None
        runs.insert(0, StridedLoop(size, stride))
        order = order[::size]
    by_stride = sorted(runs, key=lambda run: run.stride)
    dense_strides = np.cumprod([1, *(run.size for run in by_stride)]).tolist()
    return runs if order[0] == 0 and dense_strides == [*(run.stride for run in by_stride), total] else None


def _plan_block_swaps(runs: list[StridedLoop]) -> list[tuple[int, int, int]]:
    """Return the shortest known sequence of block swaps that performs the permutation `runs`.

    Each step reshapes the pixels to three axes of the given sizes and transposes the last two.
    """
    source = sorted(runs, key=lambda run: -run.stride)
    forward, backward = _plan_rotations(source, runs), _plan_rotations(runs, source)
    return min(forward, [(kept, second, first) for kept, first, second in reversed(backward)], key=len)


def _plan_rotations(order: list[StridedLoop], target_order: list[StridedLoop]) -> list[tuple[int, int, int]]:
    """Return the block swaps that turn `order` into `target_order`, each rotating one run into its position."""

    def count_elements(runs: list[StridedLoop]) -> int:
        return math.prod(run.size for run in runs)

    swaps = []
    for index, run in enumerate(target_order):
        if (current_index := order.index(run)) != index:
            swaps.append(
                (
                    count_elements(order[:index]),
                    count_elements(order[index:current_index]),
                    count_elements(order[current_index:]),
                )
            )
            order = order[:index] + order[current_index:] + order[index:current_index]
    return swaps


def reorder_windows(pixels: Array) -> Array:
    """Return `pixels` [windows, tokens] with windows and tokens reordered to need the fewest block swaps."""
    runs = find_loop_nest(pixels.ravel())
    if runs is None:
        return pixels
    window_runs, token_runs = IndexMap(tuple(runs), pixels.shape).split_loops_by_axis()
    order = sorted(window_runs + token_runs, key=lambda run: -run.stride)
    for position in range(len(window_runs)):
        found = next(index for index in range(position, len(order)) if order[index] in window_runs)
        order = order[:position] + order[found:] + order[position:found]
    visited = np.zeros((), np.int64)
    for size, stride in order:
        visited = visited[..., None] + np.arange(size) * stride
    return visited.reshape(pixels.shape)
