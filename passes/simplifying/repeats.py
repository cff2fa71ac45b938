"""Avoids materializing a constant that repeats a small tile and is too large to fold."""

import math

import numpy as np

from patterns import Array, Builder, Op, Tensor, any_of, const, require, rule, x

_repeated = any_of("Tile", "Expand", "ConstantOfShape")(const.first, ...).named("repeat").shared()
_arithmetic = any_of("Add", "Sub", "Mul", "Div", "Max", "Min")


def _get_repeated_tile(repeat: Op, first_input: Array, rank: int) -> Array:
    """Return the constant that the Tile, Expand or ConstantOfShape node `repeat` repeats, at `rank`."""
    if repeat.type == "ConstantOfShape":
        value = repeat.node.attributes.get_tensor("value")
        return np.full((1,) * rank, value.numpy().item() if value else 0, repeat.output.dtype.numpy())
    return np.array(first_input, ndmin=rank)


@rule(_arithmetic(x, _repeated).named("node") | _arithmetic(_repeated, x).named("node"))
def repeat_result_not_constant(op: Builder, x: Tensor, first: Array, repeat: Op, node: Op) -> Tensor:
    """Apply arithmetic with a repeated constant to one broadcast tile, and Tile the result where `x` is broadcast."""
    require(
        not repeat.output.is_constant and node.output.size,
        "the repeated constant is already folded, or the output is empty",
    )
    require(x != repeat.output, "both operands are the constant")
    shape, rank = node.output.shape, node.output.rank
    tile, input_shape = _get_repeated_tile(repeat, first, rank), (1,) * (rank - x.rank) + x.shape
    result_shape = np.maximum(input_shape, tile.shape).tolist()
    periods = [size // length if length > 1 else 1 for size, length in zip(result_shape, tile.shape)]

    def apply_arithmetic(data: Tensor, constant: Array) -> Tensor:
        return op.like(node, *(data if operand == x else constant for operand in node.inputs))

    if max(periods, default=1) == 1:
        result = apply_arithmetic(x, tile)
    else:  # split the axis with the most periods, so that the tile broadcasts along the new axis
        axis = int(np.argmax(periods))
        count, periods[axis] = periods[axis], 1
        tile = np.expand_dims(np.tile(tile, periods), axis)
        split_shape = (*input_shape[:axis], count, input_shape[axis] // count, *input_shape[axis + 1 :])
        non_unit_sizes = [pair for pair in zip(split_shape, tile.shape) if math.prod(pair) > 1]
        data_shape, tile_shape = zip(*non_unit_sizes)
        result = op.reshape(apply_arithmetic(op.reshape(x, data_shape), tile.reshape(tile_shape)), result_shape)
    repeat_counts = [output_size // size for output_size, size in zip(shape, result_shape)]
    return op.Tile(result, repeat_counts) if max(repeat_counts, default=1) > 1 else result
