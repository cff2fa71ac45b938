"""Alternatives for a Conv that follows an upsampling Resize or a Concat, as in a feature pyramid or a U-Net."""

from dataclasses import replace
from functools import reduce

import numpy as np

from passes.alternatives.convolution.layer import ConvLayer
from patterns import Builder, MatchFailure, Op, Tensor, alternative, const, require, x
from patterns.ops import Concat, Conv, Resize


def _match_upsampling(part: Tensor) -> Op | None:
    """Return the upsampling Resize that produces `part` if a 1x1 Conv commutes with it, and otherwise None.

    They commute if each output pixel is a weighted mean of input pixels of the same channel.
    """
    resize = part.match_producer("Resize")
    if resize is None or resize.coordinate_transformation_mode == "tf_crop_and_resize" or resize.axes:
        return None
    is_spatial = resize.input.shape[:2] == part.shape[:2] and (resize.scales or (1, 1))[:2] == (1, 1)
    commutes = is_spatial and resize.keep_aspect_ratio_policy == "stretch"
    return resize if commutes and part.has_one_consumer and resize.input.size < part.size else None


def _build_conv_then_resize(op: Builder, layer: ConvLayer, resize: Op) -> Tensor:
    """Build the 1x1 `layer` on the input of `resize`, followed by a copy of `resize`."""
    window = [replace(axis, size=size, output_size=size) for axis, size in zip(layer.window, resize.input.shape[2:])]
    y = replace(layer, x=resize.input, window=window).build(op)
    return op.like(resize, y, **({"sizes": (*y.shape[:2], *resize.output.shape[2:])} if resize.sizes else {}))


_POINTWISE_ATTRIBUTES = {"group": 1, "kernel_shape": (1, 1), "strides": (1, 1), "pads": (0, 0, 0, 0)}


@alternative(Conv(Resize(x, ...), const.w, ..., **_POINTWISE_ATTRIBUTES).named("conv"))
def conv_before_upsampling(op: Builder, conv: Op) -> Tensor:
    """Move a 1x1 Conv before the upsampling Resize that it follows, so that it processes fewer pixels."""
    if resize := _match_upsampling(conv.input):
        return _build_conv_then_resize(op, ConvLayer.from_conv(conv), resize)
    raise MatchFailure("the Resize is not a spatial upsampling with a single consumer")


@alternative(Conv(Concat(x, ..., axis=1).named("concat"), const.w, ..., group=1).named("conv"))
def fold_concat_into_conv(op: Builder, concat: Op, conv: Op) -> Tensor:
    """Replace a Conv of a Concat by a sum of Convs. A 1x1 Conv of an upsampled input moves before the Resize."""
    layer, parts = ConvLayer.from_conv(conv), concat.inputs
    part_of_channel = np.repeat(np.arange(len(parts)), [part.dim(1) for part in parts])
    is_pointwise = all(axis.is_identity for axis in layer.window)
    resizes = {
        index: resize for index, part in enumerate(parts) if is_pointwise and (resize := _match_upsampling(part))
    }
    require(resizes or len(parts) == 2, "the Concat has too many inputs to quantize a partial sum for each")
    other_indices = [index for index in range(len(parts)) if index not in resizes]
    terms: list[Tensor] = []
    # The Conv without a Resize comes last, so that the target can fuse the final Add and activation into it.
    for selected in filter(None, [*([index] for index in resizes), other_indices] if resizes else [[0], [1]]):
        partial_layer = replace(layer, w=layer.w[:, np.isin(part_of_channel, selected)], b=layer.b * (not terms))
        if selected[0] in resizes:
            terms.append(_build_conv_then_resize(op, partial_layer, resizes[selected[0]]))
        else:
            terms.append(replace(partial_layer, x=op.concat([parts[index] for index in selected], 1)).build(op))
    return reduce(op.Add, terms)
