"""Lowerings that change the rank or broadcasting of the operands of an elementwise operator."""

import math

import numpy as np

from passes.shared.elementwise import ELEMENTWISE, get_data_operands
from passes.shared.shapes import pad_to_rank
from patterns import Array, Builder, Op, Tensor, any_of, const, lowering, require, x, y
from patterns.semantics.schemas import BROADCASTING

_NCHW_RANK = 4
_binary = any_of(*BROADCASTING - {"Where", "PRelu"})


def _compute_rank4_shapes(
    output_shape: tuple[int, ...], operand_shapes: list[tuple[int, ...]]
) -> list[tuple[int, ...]]:
    """Return a rank-4 shape for each of `operand_shapes`, which broadcast to `output_shape`.

    Above rank 4, adjacent axes are merged if the same operands broadcast along both.
    """
    rank = max(len(output_shape), _NCHW_RANK)
    padded_output, *padded_shapes = [pad_to_rank(shape, rank) for shape in (output_shape, *operand_shapes)]
    if rank == _NCHW_RANK:
        return padded_shapes
    axis_groups = [[axis] for axis in range(rank) if padded_output[axis] != 1]
    for index in reversed(range(1, len(axis_groups))):
        left, right = axis_groups[index - 1][0], axis_groups[index][0]
        if len(axis_groups) >= _NCHW_RANK and all((shape[left] == 1) == (shape[right] == 1) for shape in padded_shapes):
            axis_groups[index - 1] += axis_groups.pop(index)
    require(len(axis_groups) <= _NCHW_RANK, "the operands broadcast along too many axes")
    return [
        pad_to_rank([math.prod(shape[axis] for axis in group) for group in axis_groups], _NCHW_RANK)
        for shape in padded_shapes
    ]


@lowering(any_of(*ELEMENTWISE)(x, ...).named("node"))
def elementwise_in_four_axes(op: Builder, node: Op) -> Tensor:
    """Reshape the operands of an elementwise operator to rank 4, and the result back."""
    operands = get_data_operands(node)
    require(
        any(operand.rank != _NCHW_RANK and not operand.is_constant for operand in operands),
        "every variable operand already has rank 4",
    )
    shapes = _compute_rank4_shapes(node.output.shape, [operand.shape for operand in operands])
    reshaped = [
        operand if operand.is_constant and not operand.rank else op.reshape(operand, shape)
        for operand, shape in zip(operands, shapes)
    ]
    return op.reshape(op.like(node, *reshaped), node.output.shape)


def broadcast_to_shape(op: Builder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `x` expanded to `shape`."""
    if x.is_constant:
        return op.constant(np.broadcast_to(x.array, shape))
    return op.reshape(x, shape) if x.size == math.prod(shape) else op.Expand(x, shape)


@lowering(_binary(x, y).named("node"))
def expand_one_operand(op: Builder, node: Op) -> Tensor:
    """Expand one operand to the output shape if both broadcast: the variable one, or else the larger."""
    shape = node.output.shape
    require(
        all(operand.size < node.output.size for operand in node.inputs),
        "one operand already has the size of the output",
    )
    larger = max(node.inputs, key=lambda operand: (not operand.is_constant, operand.size))
    return op.like(
        node, *[broadcast_to_shape(op, operand, shape) if operand == larger else operand for operand in node.inputs]
    )


@lowering(_binary(x, y).named("node"))
def expand_operands(op: Builder, node: Op) -> Tensor:
    """Expand both operands of a binary operator to the output shape, so that neither broadcasts."""
    shape = node.output.shape
    require(any(operand.shape != shape for operand in node.inputs), "no operand broadcasts")
    return op.like(node, *[broadcast_to_shape(op, operand, shape) for operand in node.inputs])


@lowering(_binary(x, const.k).named("node"))
def uniform_constant_as_scalar(op: Builder, x: Tensor, k: Array, node: Op) -> Tensor:
    """Replace a constant operand whose elements are all equal by a scalar."""
    require(
        k.ndim and k.size and x.shape == node.output.shape and (k == k.flat[0]).all(),
        "the constant is not uniform, is already a scalar, or determines the output shape",
    )
    return op.like(node, x, np.asarray(k.flat[0]))
