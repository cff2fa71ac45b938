"""Replaces operators on sequences of a known length by operators on their elements."""

import numpy as np

from patterns import Array, Builder, MatchFailure, Op, Tensor, const, require, rule, var, x
from patterns.ops import ConcatFromSequence, SequenceAt, SequenceLength, SplitToSequence

MAX_SEQUENCE_LENGTH = 1024


def get_elements(sequence: Tensor) -> list[Tensor]:
    """Return the tensors in `sequence`. Fail to match unless it is constructed and edited at constant positions."""
    edits = []
    while edit := sequence.match_producer("SequenceInsert", "SequenceErase", "Identity"):
        edits.append(edit)
        sequence = edit.input
    if (origin := sequence.match_producer("SequenceConstruct", "SequenceEmpty")) is None:
        raise MatchFailure(f"the length of {sequence.name} is not known")
    elements = origin.inputs
    for edit in reversed(edits):
        if edit.type == "SequenceInsert":
            index = _resolve_position(edit, len(elements), max_index=len(elements))
            elements.insert(index, edit.inputs[1])
        elif edit.type == "SequenceErase":
            del elements[_resolve_position(edit, len(elements), max_index=len(elements) - 1)]
    return elements


def _resolve_position(node: Op, length: int, *, max_index: int) -> int:
    """Return the non-negative `position` of `node` in a sequence of `length`. It defaults to `max_index`."""
    operand = node.operand("position")
    position = max_index if operand is None else int(operand.array.item())
    index = position + length * (position < 0)
    require(0 <= index <= max_index, f"position {position} is out of range for {length} elements")
    return index


@rule(SplitToSequence(x, const.sizes.default(None)).named("node"))
def lower_split_to_sequence(op: Builder, x: Tensor, sizes: Array | None, node: Op) -> Tensor:
    """Construct the sequence from the results of a Split."""
    axis, length = node.axis % x.rank, x.dim(node.axis)
    if sizes is not None and sizes.ndim:
        part_sizes = sizes.tolist()
    else:
        step = 1 if sizes is None else int(sizes)
        require(step > 0, "the part size is not positive")
        part_sizes = [min(step, length - start) for start in range(0, length, step)]
    require(0 < len(part_sizes) <= MAX_SEQUENCE_LENGTH, f"it needs 1 to {MAX_SEQUENCE_LENGTH} parts")
    parts = op.split(x, axis, part_sizes)
    if sizes is None and not node.keepdims:
        parts = [op.Squeeze(part, [axis]) for part in parts]
    return op.SequenceConstruct(*parts)


@rule(SequenceAt(var.sequence, var.position).named("node"))
def lower_sequence_at(op: Builder, sequence: Tensor, position: Tensor, node: Op) -> Tensor:
    """Select the element at a constant position, or Gather from the stacked elements at a computed one."""
    elements = get_elements(sequence)
    if position.is_constant:
        return elements[_resolve_position(node, len(elements), max_index=len(elements) - 1)]
    require(len({element.shape for element in elements}) == 1, "the elements differ in shape")
    return op.Gather(stack_tensors(op, elements, 0), op.reshape(position, ()), axis=0)


@rule(SequenceLength(var.sequence))
def fold_sequence_length(op: Builder, sequence: Tensor) -> Array:
    """Replace the length of a sequence by a constant."""
    return np.array(len(get_elements(sequence)), np.int64)


@rule(ConcatFromSequence(var.sequence).named("node"))
def lower_concat_from_sequence(op: Builder, sequence: Tensor, node: Op) -> Tensor:
    """Concatenate or stack the elements of a sequence."""
    elements = get_elements(sequence)
    require(elements, "the sequence is empty")
    return stack_tensors(op, elements, node.axis) if node.new_axis else op.concat(elements, node.axis)


def stack_tensors(op: Builder, tensors: list[Tensor], axis: int) -> Tensor:
    """Return `tensors` concatenated along a new `axis`."""
    return op.concat([op.Unsqueeze(tensor, [axis]) for tensor in tensors], axis)
