"""Lowerings that reduce the input count or constant input count of a Concat."""

import itertools

import numpy as np

from passes.shared.shapes import replace_size
from patterns import Builder, Op, Tensor, lowering, require
from patterns.ops import Concat

_concat = Concat(...).named("concat")
MAX_CONCAT_INPUTS = 16


@lowering(_concat)
def concat_in_stages(op: Builder, concat: Op) -> Tensor:
    """Replace a Concat by one Concat per group of inputs, and a Concat of the groups."""
    operands = concat.inputs
    require(len(operands) > 2, "the Concat has at most two inputs")
    group_size = MAX_CONCAT_INPUTS if len(operands) > MAX_CONCAT_INPUTS else (len(operands) + 1) // 2
    groups = [tuple(operands[start : start + group_size]) for start in range(0, len(operands), group_size)]
    concatenated = {group: op.concat(group, concat.axis) for group in dict.fromkeys(groups)}
    return op.concat([concatenated[group] for group in groups], concat.axis)


@lowering(_concat)
def concat_one_constant_at_a_time(op: Builder, concat: Op) -> Tensor:
    """Merge adjacent constant inputs of a Concat, and nest Concats so that each has at most one constant."""
    require(sum(operand.is_constant for operand in concat.inputs) > 1, "the Concat has at most one constant input")
    pending: list[Tensor] = []
    for is_constant, group in itertools.groupby(concat.inputs, lambda operand: operand.is_constant):
        operands = list(group)
        if is_constant and any(operand.is_constant for operand in pending):
            pending = [op.concat(pending, concat.axis)]
        pending += (
            [op.constant(np.concatenate([operand.array for operand in operands], concat.axis))]
            if is_constant
            else operands
        )
    return op.concat(pending, concat.axis)


@lowering(_concat)
def concat_as_pad_and_add(op: Builder, concat: Op) -> Tensor:
    """Replace a Concat with one variable input by a zero Pad of that input and an Add of the constants."""
    variables = [operand for operand in concat.inputs if not operand.is_constant]
    require(len(variables) == 1 and variables[0].is_float, "needs exactly one variable input, of a float type")
    (x,), axis = variables, concat.axis
    pad_begin = sum(operand.dim(axis) for operand in concat.inputs[: concat.inputs.index(x)])
    pad_end, zeros = concat.output.dim(axis) - pad_begin - x.dim(axis), [0] * x.rank
    constants = np.concatenate(
        [np.zeros(x.shape) if operand == x else operand.array for operand in concat.inputs], axis
    )
    padded = op.Pad(x, replace_size(zeros, axis, pad_begin) + replace_size(zeros, axis, pad_end))
    return padded + constants if constants.any() else padded
