"""Shortens chains of Reshape, Transpose, Slice and Concat."""

from passes.shared.index_map import find_movement_chain
from passes.shared.selection import get_slice_ranges
from patterns import Array, Builder, MatchFailure, Op, Tensor, any_of, const, require, rule, x
from patterns.ops import Concat, Reshape, Slice, Split, Transpose
from patterns.semantics.schemas import RESHAPES


@rule(any_of(*RESHAPES)(any_of(*RESHAPES)(x, ...).shared(), ...).named("last"))
def merge_reshapes(op: Builder, x: Tensor, last: Op) -> Tensor:
    """Replace two consecutive reshaping operators by one Reshape."""
    if last.output.is_static:
        return op.reshape(x, last.output.shape)
    require(
        last.type == "Reshape" and 0 not in last.shape, "a 0 in the shape copies a dimension of the intermediate tensor"
    )
    return op.like(last, x)


@rule(any_of("Flatten", "Squeeze", "Unsqueeze")(x, ...).named("node") | Reshape(x, ...).named("node"))
def spell_as_reshape(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace Flatten, Squeeze, Unsqueeze, or a Reshape with 0 or -1 entries, by a Reshape to the static shape."""
    shape = node.output.shape
    require(
        node.type != "Reshape" or (node.shape, node.allowzero) != (shape, 0 in shape),
        "the node is already a Reshape to an explicit shape",
    )
    require(x.is_static, "the input shape is dynamic")
    return op.reshape(x, shape)


@rule(Transpose(Transpose(x).named("first").shared()).named("second"))
def merge_transposes(op: Builder, x: Tensor, first: Op, second: Op) -> Tensor:
    """Replace two consecutive Transposes by one with the composed permutation."""
    require(first.perm and second.perm, "the rank is unknown")
    return op.transpose(x, [first.perm[axis] for axis in second.perm])


@rule(Transpose(x).named("node"))
def transpose_as_reshape(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Transpose that moves only axes of size 1 by a Reshape."""
    non_unit_axes = [axis for axis in node.perm or () if x.dims[axis] != 1]
    require(node.perm and non_unit_axes == sorted(non_unit_axes), "the Transpose changes the element order")
    return x if list(node.perm) == sorted(node.perm) else op.reshape(x, node.output.shape)


@rule(Transpose(Reshape(Transpose(x).shared(), ...).shared()).named("last"))
def merge_transposes_across_reshape(op: Builder, last: Op) -> Tensor:
    """Remove Transposes separated by Reshapes if they cancel, or merge them into one Transpose of no higher rank."""
    chain = find_movement_chain(last, through_shared=True)
    if not chain.index_map.is_identity:
        chain = find_movement_chain(last)
        require(chain.transpose_count > 1, "the earlier Transpose cannot be removed")
        require(len(chain.index_map.loops) <= chain.max_rank, "one Transpose would need a higher rank")
    return chain.index_map.build(op, chain.source)


@rule(Slice(Slice(x, ...).named("first").shared(), ...).named("second"))
def merge_slices(op: Builder, x: Tensor, first: Op, second: Op) -> Tensor:
    """Replace two consecutive Slices along the same axis by one."""
    require(first.axes == second.axes and len(first.axes or ()) == 1, "the Slices are not along the same single axis")
    (axis,) = first.axes
    first_range, second_range = get_slice_ranges(first)[axis], get_slice_ranges(second)[axis]
    require(second_range, "the result is empty")
    start, step = first_range[second_range[0]], first_range.step * second_range.step
    end = start + step * len(second_range)
    return op.slice(x, axis, start, end if end >= 0 else -x.dim(axis) - 1, step)


@rule(Slice(Concat(...).named("concat").shared(), ...).named("slice_node"))
def slice_one_part(op: Builder, concat: Op, slice_node: Op) -> Tensor:
    """Replace a Slice of a Concat by a Slice of the one input that contains its range."""
    require(
        slice_node.axes == (concat.axis,) and slice_node.steps == (1,),
        "the Slice is strided, or not along the Concat axis",
    )
    index_range, offset = get_slice_ranges(slice_node)[concat.axis], 0
    for operand in concat.inputs:
        size = operand.dim(concat.axis)
        if offset <= index_range.start and index_range.stop <= offset + size:
            return op.slice(operand, concat.axis, index_range.start - offset, index_range.stop - offset)
        offset += size
    raise MatchFailure("the Slice spans several Concat inputs")


@rule(Concat(Split(x, ...).named("split").shared(), ...).named("concat"))
def drop_split_and_concat(op: Builder, x: Tensor, split: Op, concat: Op) -> Tensor:
    """Remove a Split and a Concat that restores its input."""
    require(
        concat.axis == split.axis and concat.inputs == split.outputs,
        "the Concat does not restore the input of the Split",
    )
    return x


@rule(Split(x, const.sizes))
def drop_single_split(op: Builder, x: Tensor, sizes: Array) -> Tensor:
    """Remove a Split that has one output."""
    require(sizes.size == 1, "the Split has several outputs")
    return x
