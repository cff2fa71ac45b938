"""Lowerings of Tile and Expand."""

import numpy as np

from passes.lowering.movement.concat import MAX_CONCAT_INPUTS
from passes.shared.shapes import collapse_around_axis, pad_to_rank, replace_size
from patterns import Builder, Op, Tensor, any_of, lowering, require, x
from patterns.ops import Tile

_repeat = any_of("Tile", "Expand")(x, ...).named("node")


def _get_repeat_counts(op: Builder, x: Tensor, node: Op) -> tuple[Tensor, dict[int, int]]:
    """Return `x` reshaped to the output rank of `node`, and the repeat count of each axis that `node` enlarges."""
    require(node.output.size, "the result is empty")
    x = op.reshape(x, pad_to_rank(x.shape, node.output.rank))
    sizes = enumerate(zip(x.shape, node.output.shape))
    return x, {
        axis: output_size // input_size for axis, (input_size, output_size) in sizes if output_size != input_size
    }


@lowering(_repeat)
def repeat_one_axis_at_a_time(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Split a Tile or Expand into one node per repeated axis."""
    result, repeat_counts = _get_repeat_counts(op, x, node)
    require(len(repeat_counts) > 1 or result != x, "at most one axis repeats, and the rank does not change")
    for axis, count in repeat_counts.items():
        result = op.like(
            node, result, replace_size([1] * result.rank if node.type == "Tile" else result.shape, axis, count)
        )
    return result


@lowering(_repeat)
def repeat_as_concat(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Tile or Expand by Concats of copies, nested if the repeat count is large."""
    x, repeat_counts = _get_repeat_counts(op, x, node)
    for axis, count in repeat_counts.items():
        extra_copies: list[Tensor] = []
        while count > MAX_CONCAT_INPUTS:
            count, remainder = divmod(count, 4)
            extra_copies += [x] * remainder
            x = op.concat([x] * 4, axis)
        x = op.concat([x] * count + extra_copies, axis)
    return x


@lowering(_repeat)
def repeat_as_broadcast(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Tile or Expand of size-1 axes by a broadcasting Add of zeros."""
    x, repeat_counts = _get_repeat_counts(op, x, node)
    require(
        x.is_float and all(x.dim(axis) == 1 for axis in repeat_counts),
        "the input is not float, or a repeated axis has a size above 1",
    )
    return x + np.zeros([repeat_counts.get(axis, 1) for axis in range(x.rank)])


@lowering(Tile(x, ...).named("node"))
def tile_as_expand(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Tile by an Expand of its size-1 axes, or of a new axis inserted before the repeated one."""
    x, repeat_counts = _get_repeat_counts(op, x, node)
    if all(x.dim(axis) == 1 for axis in repeat_counts):
        return op.Expand(x, node.output.shape)
    require(len(repeat_counts) == 1, "the Tile repeats several axes")
    ((axis, count),) = repeat_counts.items()
    outer_size, size, inner_size = collapse_around_axis(x.shape, axis)
    rows = op.reshape(x, (1, outer_size, 1, size * inner_size))
    return op.reshape(op.Expand(rows, (1, outer_size, count, size * inner_size)), node.output.shape)
