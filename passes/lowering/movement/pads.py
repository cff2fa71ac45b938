"""Lowerings of Pad in every mode, with any value, on any axis."""

import numpy as np

from passes.shared.shapes import build_axis_size, replace_size
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Pad

_pad = Pad(x, ...).named("pad")
_non_negative_pad = Pad(x, ..., pads=lambda pads: min(pads) >= 0).named("pad")


def get_axis_pads(pad: Op) -> dict[int, tuple[int, int]]:
    """Return the (begin, end) amounts of the Pad node `pad`, keyed by each axis that it changes."""
    rank = pad.input.rank
    require(pad.axes is None, "the axes of the Pad are not known")
    return {axis: amounts for axis, amounts in enumerate(zip(pad.pads[:rank], pad.pads[rank:])) if any(amounts)}


def build_pad_like(op: Builder, pad: Op, x: Tensor, axis_pads: dict[int, tuple[int, int]]) -> Tensor:
    """Return `x` padded by the (begin, end) amounts in `axis_pads`, with the mode and value of `pad`."""
    pads = [axis_pads.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    return op.like(pad, x, pads) if any(pads) else x


def _get_pad_value(pad: Op) -> float:
    """Return the `constant_value` of `pad`. Fail to match unless its mode is `constant`."""
    require(pad.mode == "constant", "mode is not constant")
    value = pad.operand("constant_value")
    return 0 if value is None else value.array.item()


@lowering(_pad)
def negative_pad_as_slice(op: Builder, x: Tensor, pad: Op) -> Tensor:
    """Replace the negative amounts of a Pad by Slices, followed by a Pad with the positive amounts."""
    require(min(pad.pads) < 0, "no pad amount is negative")
    for axis, (pad_begin, pad_end) in get_axis_pads(pad).items():
        require(x.dim(axis) + min(pad_begin, 0) + min(pad_end, 0) > 0, "the negative amounts remove the entire axis")
        x = op.slice(x, axis, max(-pad_begin, 0), x.dim(axis) + min(pad_end, 0))
    positive_pads = {
        axis: (max(pad_begin, 0), max(pad_end, 0)) for axis, (pad_begin, pad_end) in get_axis_pads(pad).items()
    }
    return build_pad_like(op, pad, x, positive_pads)


@lowering(_non_negative_pad)
def pad_leading_axes_apart(op: Builder, x: Tensor, pad: Op) -> Tensor:
    """Split a Pad into one for the last two axes and one for each leading axis."""
    spatial_pads = get_axis_pads(pad)
    groups = [{axis: spatial_pads.pop(axis)} for axis in list(spatial_pads) if axis < x.rank - 2]
    require(len(groups) + bool(spatial_pads) > 1, "the Pad changes only the last two axes, or one leading axis")
    for group in (spatial_pads, *groups):
        x = build_pad_like(op, pad, x, group)
    return x


@lowering(_non_negative_pad)
def pad_as_gather(op: Builder, x: Tensor, pad: Op) -> Tensor:
    """Replace a Pad in `reflect`, `wrap` or `edge` mode by one Gather per axis."""
    require(pad.mode != "constant", "mode is constant")
    for axis, (pad_begin, pad_end) in get_axis_pads(pad).items():
        if pad.mode == "wrap" and not isinstance(x.dims[axis], int):  # older opsets have only the other modes
            size = build_axis_size(op, x, axis)
            x = op.Gather(x, op.Mod(op.Range(-pad_begin, size + pad_end, 1), size), axis=axis)
        else:
            require(x.dim(axis), "the axis is empty")
            x = op.Gather(x, np.pad(np.arange(x.dim(axis)), (pad_begin, pad_end), pad.mode), axis=axis)
    return x


@lowering(_non_negative_pad)
def pad_as_concat(op: Builder, x: Tensor, pad: Op) -> Tensor:
    """Replace a constant Pad by a Concat with constant borders along each axis."""
    pad_value, dtype = _get_pad_value(pad), x.dtype
    for axis, amounts in get_axis_pads(pad).items():
        prefix, suffix = (op.constant(np.full(replace_size(x.shape, axis, size), pad_value), dtype) for size in amounts)
        x = op.concat([operand for operand in (prefix, x, suffix) if operand.dim(axis)], axis)
    return x


@lowering(_non_negative_pad)
def pad_with_zeros_and_add(op: Builder, x: Tensor, pad: Op) -> Tensor:
    """Replace a Pad with a nonzero value by a zero Pad and an Add of that value along the border."""
    pad_value, axis_pads = _get_pad_value(pad), get_axis_pads(pad)
    require(pad_value != 0 and x.is_float, "constant_value is 0, or the input is not float")
    interior = np.zeros([x.dim(axis) if axis in axis_pads else 1 for axis in range(x.rank)])
    border = np.pad(interior, [axis_pads.get(axis, (0, 0)) for axis in range(x.rank)], constant_values=pad_value)
    return op.Pad(x, pad.pads) + border
