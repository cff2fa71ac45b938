"""Removes nodes and operands that have no effect."""

import numpy as np

from passes.shared.shapes import can_broadcast_to
from patterns import Array, Builder, Op, Tensor, any_of, const, require, rule, var, x
from patterns.ops import (
    Clip,
    Concat,
    Dropout,
    Expand,
    Identity,
    Pad,
    Relu,
    Resize,
    Slice,
    Where,
)
from patterns.semantics.schemas import BROADCASTING, RESHAPES


@rule(Identity(x) | any_of("Concat", "Max", "Mean", "Min", "Sum")(x))
def drop_copy(op: Builder, x: Tensor) -> Tensor:
    """Remove an Identity, or a variadic operator that has one input."""
    return x


@rule(Dropout(x, ..., training_mode=lambda training: not training))
def drop_dropout(op: Builder, x: Tensor) -> Tensor:
    """Remove a Dropout that is not in training mode."""
    return x


@rule((x + const.k).named("node") | (x - const.k).named("node") | any_of("Mul", "Div", "Pow")(x, const.k).named("node"))
def drop_neutral_arithmetic(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Remove `x + 0`, `x - 0`, `x * 1`, `x / 1` or `x ** 1`."""
    k = node.inputs[0] if node.inputs[1] == x else node.inputs[1]
    require(np.all(k.array == (0 if node.type in ("Add", "Sub") else 1)), "the constant is not neutral")
    require(can_broadcast_to(k.shape, x), "the constant broadcasts")
    return x


@rule(any_of(*RESHAPES, "Expand", "Tile")(x, ...).named("node"))
def drop_reshape(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Remove a reshaping operator, Expand or Tile that does not change the shape."""
    require(x.shape == node.output.shape, "the shape changes")
    return x


@rule(Slice(x, ...).named("node"))
def drop_whole_slice(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Remove a Slice that selects every element in order."""
    require(
        node.axes and set(node.steps or [1]) == {1} and not any(node.starts), "a start is not 0, or a step is not 1"
    )
    ends = zip(node.axes, node.ends)
    require(
        all(end >= np.iinfo(np.int32).max or end >= x.dim(axis) for axis, end in ends),
        "the Slice ends before the end of an axis",
    )
    return x


@rule(Pad(x, ..., pads=lambda pads: not any(pads)))
def drop_pad(op: Builder, x: Tensor) -> Tensor:
    """Remove a Pad whose amounts are all 0."""
    return x


@rule(Concat(x, ...).named("concat"))
def drop_empty_parts(op: Builder, concat: Op) -> Tensor:
    """Remove the empty inputs of a Concat."""
    operands = [operand for operand in concat.inputs if operand.dims[concat.axis] != 0]
    require(0 < len(operands) < len(concat.inputs), "no input is empty, or all are")
    return op.concat(operands, concat.axis)


@rule(Where(const.condition, var.if_true, var.if_false))
def drop_decided_where(op: Builder, condition: Array, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Replace a Where whose constant condition is uniform by the selected branch."""
    require(condition.all() or not condition.any(), "the condition varies")
    selected, other = (if_true, if_false) if condition.all() else (if_false, if_true)
    require(
        can_broadcast_to(condition.shape, selected) and can_broadcast_to(other.shape, selected),
        "the selected branch is broadcast",
    )
    return selected


_expanded = Expand(x, ...).named("expand").shared()
_binary = any_of(*BROADCASTING - {"PRelu"})


@rule(_binary(var.other, _expanded).named("node") | _binary(_expanded, var.other).named("node"))
def drop_expand_before_broadcast(op: Builder, x: Tensor, other: Tensor, expand: Op, node: Op) -> Tensor:
    """Remove an Expand whose consumer broadcasts to the same shape without it."""
    require(np.broadcast_shapes(x.shape, other.shape) == node.output.shape, "the Expand sets the result's shape")
    return op.like(node, *[x if operand == expand.output else operand for operand in node.inputs])


@rule(Clip(x))
def drop_clip(op: Builder, x: Tensor) -> Tensor:
    """Remove a Clip that has no bounds."""
    return x


@rule(Clip(Relu(x), const.low.default(0), const.high) | Relu(Clip(x, const.low.default(0), const.high)))
def merge_relu_and_clip(op: Builder, x: Tensor, low: Array, high: Array) -> Tensor:
    """Merge a Relu into an adjacent Clip by raising the lower bound to at least 0."""
    require(high >= 0, "the upper bound is negative")
    return op.Clip(x, np.maximum(low, 0), high)


_IDENTITY_AT_SCALE_ONE_MODES = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "asymmetric",
    "align_corners",
)


@rule(Resize(x, ..., coordinate_transformation_mode=lambda mode: mode in _IDENTITY_AT_SCALE_ONE_MODES).named("resize"))
def drop_resize(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Remove a Resize with scale 1, which samples every pixel at its own center."""
    require(x.shape == resize.output.shape and set(resize.scales or [1]) == {1}, "a scale is not 1")
    require(resize.keep_aspect_ratio_policy == "stretch", "the scale may differ from one")
    return x
