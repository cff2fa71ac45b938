"""Lowerings of a Transpose of any rank to rank-4 Transposes, or to Slices."""

import itertools
import math
from collections.abc import Sequence

from passes.shared.index_map import IndexMap
from passes.shared.shapes import invert_permutation
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Transpose

_SWAP_MIDDLE_AXES = (0, 2, 1, 3)
_MAX_SLICED_AXIS_SIZE = 8


def _count_breakpoints(order: Sequence[int]) -> int:
    """Return the number of adjacent pairs in `order`, including both ends, that are not adjacent once it is sorted."""
    return sum(right != left + 1 for left, right in itertools.pairwise([-1, *order, len(order)]))


def _find_best_block_swap(order: list[int]) -> tuple[tuple[int, int, int], list[int]]:
    """Return the boundaries of the two adjacent blocks of `order` whose swap removes most breakpoints, and the result.

    Unless `order` is sorted, some swap removes at least one breakpoint.
    """
    boundaries = itertools.combinations(range(len(order) + 1), 3)
    candidates = (((a, b, c), order[:a] + order[b:c] + order[a:b] + order[c:]) for a, b, c in boundaries)
    return min(candidates, key=lambda candidate: _count_breakpoints(candidate[1]))


def build_rank4_transposes(op: Builder, x: Tensor, index_map: IndexMap, *, swaps_only: bool = False) -> Tensor:
    """Return `x` rearranged by `index_map`, using only Reshapes and rank-4 Transposes.

    Swaps adjacent blocks of axes until one Transpose completes the permutation, or, with `swaps_only`, until the axes
    are in order.
    """
    factors, perm = index_map.to_transpose()
    sizes, order = [factors[axis] for axis in perm], invert_permutation(perm)
    while _count_breakpoints(order):
        remaining_map = IndexMap.identity([sizes[axis] for axis in order]).transpose(invert_permutation(order))
        if len(remaining_map.loops) <= 4 and not swaps_only:
            shape, final_perm = remaining_map.to_transpose()
            unit_axis_count = 4 - len(shape)
            x = op.transpose(
                op.reshape(x, [1] * unit_axis_count + shape),
                [*range(unit_axis_count), *(unit_axis_count + axis for axis in final_perm)],
            )
            break
        boundaries, swapped = _find_best_block_swap(order)
        blocks = [order[start:end] for start, end in itertools.pairwise([0, *boundaries, len(order)])]
        x = op.transpose(
            op.reshape(x, [math.prod(sizes[axis] for axis in block) for block in blocks]), _SWAP_MIDDLE_AXES
        )
        order = swapped
    return op.reshape(x, index_map.shape)


@lowering(Transpose(x).named("node"))
def transpose_at_rank_4(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Transpose by rank-4 Transposes, merging the axes that stay adjacent.

    More than four merged axes need several Transposes.
    """
    require(x.rank != 4, "the input already has rank 4")
    return build_rank4_transposes(op, x, IndexMap.identity(x.shape).apply_node(node))


@lowering(Transpose(x).named("node"))
def transpose_as_swaps(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Transpose by a sequence of Transposes with perm (0, 2, 1, 3)."""
    require(node.perm != _SWAP_MIDDLE_AXES, "perm is already (0, 2, 1, 3)")
    return build_rank4_transposes(op, x, IndexMap.identity(x.shape).apply_node(node), swaps_only=True)


@lowering(Transpose(x, perm=_SWAP_MIDDLE_AXES).named("node"))
def transpose_as_slices(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a (0, 2, 1, 3) Transpose by Slices along the shorter swapped axis and a Concat along the other."""
    batch, row_count, column_count, width = x.shape
    require(x.size, "the tensor is empty")
    require(
        min(row_count, column_count) <= _MAX_SLICED_AXIS_SIZE,
        f"both swapped axes are longer than {_MAX_SLICED_AXIS_SIZE}",
    )
    if column_count <= row_count:
        slices = [op.slice(x, 2, column, column + 1) for column in range(column_count)]
        return op.reshape(op.concat(slices, 1), node.output.shape)
    slices = [op.reshape(op.slice(x, 1, row, row + 1), (batch, column_count, 1, width)) for row in range(row_count)]
    return op.concat(slices, 2)
