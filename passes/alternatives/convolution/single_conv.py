"""Alternatives that change the kernel, group count or channel count of a Conv."""

import math
from dataclasses import replace

import numpy as np

from passes.alternatives.convolution.layer import ACTIVATIONS, CHANNEL_MULTIPLE, ConvLayer, find_activation
from passes.lowering.convolution.kernels import conv_without_idle_taps, dilated_conv_tap_by_tap
from passes.shared.consumers import find_sole_consumer
from passes.shared.window import CONV
from patterns import Array, Builder, MatchFailure, Op, Tensor, alternative, const, require, x
from patterns.ops import Conv

_MAX_DENSE_WEIGHT_COUNT = 1 << 20
_MAX_KEPT_DILATION = 4


_dilated_conv = Conv(x, const.w, const.b.default(0.0), dilations=lambda values: values and max(values) > 1).named(
    "conv"
)


@alternative(_dilated_conv)
def drop_taps_over_padding(op: Builder, conv: Op) -> Tensor:
    """Remove the kernel taps of a dilated Conv that read only padding."""
    return conv_without_idle_taps.build(op, conv)


@alternative(_dilated_conv)
def undo_large_dilation(op: Builder, conv: Op) -> Tensor:
    """Replace a Conv with a large dilation by a sum of 1x1 Convs.

    Some accelerators compute a dilated Conv phase by phase, which wastes most of the work at a large dilation.
    """
    require(
        min(conv.dilations) > _MAX_KEPT_DILATION, "the dilation is too small to justify quantizing each partial sum"
    )
    return dilated_conv_tap_by_tap.build(op, conv)


_grouped_conv = CONV.where(lambda conv: 1 < conv.group < conv.input.dim(1))


@alternative(_grouped_conv)
def merge_narrow_groups(op: Builder, w: Array, conv: Op) -> Tensor:
    """Merge adjacent groups of a Conv until each has a multiple of 16 input channels."""
    merge_factor = CHANNEL_MULTIPLE // math.gcd(CHANNEL_MULTIPLE, w.shape[1])
    require(
        merge_factor > 1 and conv.group % merge_factor == 0,
        "each group already has a multiple of 16 channels, or the groups cannot be merged evenly",
    )
    return ConvLayer.from_conv(conv).merge_groups(conv.group // merge_factor).build(op)


@alternative(_grouped_conv)
def merge_all_groups(op: Builder, w: Array, conv: Op) -> Tensor:
    """Replace a grouped Conv by a dense Conv with block-diagonal weights."""
    require(w.size * conv.group <= _MAX_DENSE_WEIGHT_COUNT, "the dense weights would be too large")
    return ConvLayer.from_conv(conv).merge_groups(1).build(op)


def _pad_group_channels(array: Array, axis: int, group_count: int) -> Array:
    """Return `array` with each of the `group_count` groups along `axis` zero-padded to `CHANNEL_MULTIPLE`."""
    grouped = array.reshape(*array.shape[:axis], group_count, -1, *array.shape[axis + 1 :])
    pads = [(0, -size % CHANNEL_MULTIPLE * (index == axis + 1)) for index, size in enumerate(grouped.shape)]
    return np.pad(grouped, pads).reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


@alternative(Conv(x, const.w, ..., group=1).named("conv"))
def pad_hidden_channels(op: Builder, conv: Op) -> dict[Tensor, Tensor]:
    """Zero-pad the channels between two dense Convs to a multiple of 16, per group if a grouped Conv is between."""
    chain = [conv]
    while len(chain) == 1 or chain[-1].group > 1:
        next_conv = find_sole_consumer(find_sole_consumer(chain[-1], *ACTIVATIONS) or chain[-1], "Conv")
        if next_conv is None or len(chain) > 2 or next_conv.group == next_conv.input.dim(1):
            raise MatchFailure("the chain does not end in a Conv with group 1")
        chain.append(next_conv)
    require(
        any(node.inputs[1].dim(1) % CHANNEL_MULTIPLE for node in chain[1:]),
        "the channel counts are already multiples of 16",
    )
    y, group_count = conv.input, chain[1].group
    for node in chain:
        layer = ConvLayer.from_conv(node, None if node == chain[-1] else find_activation(node))
        w = layer.w if node == conv else _pad_group_channels(layer.w, 1, group_count // layer.group)
        if node != chain[-1]:
            w, layer = (
                _pad_group_channels(w, 0, group_count),
                replace(layer, b=_pad_group_channels(layer.b, 0, group_count)),
            )
        y = replace(layer, x=y, w=w).build(op)
    return {chain[-1].output: y}
