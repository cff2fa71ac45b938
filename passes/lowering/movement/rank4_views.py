"""Lowerings that apply a single-axis Concat, Gather, Pad or Slice to a rank-4 view of its data."""

from collections.abc import Callable

from passes.lowering.movement.pads import build_pad_like, get_axis_pads
from passes.shared.shapes import collapse_around_axis
from patterns import Builder, Op, Tensor, any_of, lowering, require, x

_single_axis_op = any_of("Concat", "Gather", "Pad", "Slice")(x, ...).named("node")


def _get_single_axis(node: Op) -> int:
    """Return the axis that `node` changes. Fail to match if there are several, or if the rank changes."""
    axes = node.axes if node.type == "Slice" else list(get_axis_pads(node)) if node.type == "Pad" else [node.axis]
    require(len(axes or ()) == 1, "the node changes several axes")
    require(node.output.rank == node.input.rank and node.output.size, "the rank changes, or the result is empty")
    return int(axes[0])


def _apply_to_view(
    op: Builder, node: Op, new_axis: int, get_view_shape: Callable[[int, int, int], tuple[int, ...]]
) -> Tensor:
    """Return `node` applied along `new_axis` of its reshaped data, with the result reshaped back.

    `get_view_shape` maps the sizes from `collapse_around_axis` to the shape of the view.
    """
    axis = _get_single_axis(node)
    data = node.inputs if node.type == "Concat" else [node.input]
    views = [op.reshape(operand, get_view_shape(*collapse_around_axis(operand.shape, axis))) for operand in data]
    if node.type == "Pad":
        result = build_pad_like(op, node, views[0], {new_axis: get_axis_pads(node)[axis]})
    else:
        result = op.like(node, *views, **{"axes": [new_axis]} if node.type == "Slice" else {"axis": new_axis})
    return op.reshape(result, node.output.shape)


@lowering(_single_axis_op)
def move_along_height(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Apply a single-axis Concat, Gather, Pad or Slice along the height of a (1, outer, size, inner) view."""
    require(x.rank != 4 or _get_single_axis(node) < 2, "the axis is already a spatial axis of an NCHW tensor")
    return _apply_to_view(op, node, 2, lambda outer_size, size, inner_size: (1, outer_size, size, inner_size))


@lowering(_single_axis_op)
def move_along_channels(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Apply a single-axis Concat, Gather, Pad or Slice along the channels of an (outer, size, 1, inner) view."""
    require(
        x.rank != 4 or _get_single_axis(node) == 0,
        "the axis is already the channel axis or a spatial axis of an NCHW tensor",
    )
    return _apply_to_view(op, node, 1, lambda outer_size, size, inner_size: (outer_size, size, 1, inner_size))
