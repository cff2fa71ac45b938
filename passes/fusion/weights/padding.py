"""Folds zero padding into the Conv, ConvTranspose or matrix product that consumes it, and crops into pads."""

import numpy as np

from passes.shared.selection import get_slice_ranges
from patterns import Array, Builder, Op, Tensor, const, require, rule, x
from patterns.ops import Conv, ConvTranspose, Gemm, Pad, Slice

_zero_pad = Pad(x, ..., mode="constant", constant_value=lambda value: not np.any(value or 0), axes=None).named("pad")


def _get_spatial_pads(pad: Op) -> Array:
    """Return the spatial pads of `pad` in Conv attribute order, or fail to match if it pads N or C, or crops."""
    pad_sizes = np.reshape(pad.pads, (2, -1))
    require(
        not pad_sizes[:, :2].any() and pad_sizes.min() >= 0,
        "the Pad changes the batch or channel axis, or has negative pads",
    )
    return pad_sizes[:, 2:].ravel()


@rule(Conv(_zero_pad.shared(), ..., auto_pad="NOTSET").named("conv"))
def fold_pad_into_conv(op: Builder, x: Tensor, pad: Op, conv: Op) -> Tensor:
    """Fold spatial zero padding into the `pads` of the following Conv."""
    return op.like(conv, x, pads=_get_spatial_pads(pad) + (conv.pads or 0))


@rule(ConvTranspose(_zero_pad.shared(), ..., auto_pad="NOTSET", output_shape=None).named("conv"))
def fold_pad_into_conv_transpose(op: Builder, x: Tensor, pad: Op, conv: Op) -> Tensor:
    """Fold spatial zero padding into the following ConvTranspose by reducing its `pads`, which crop the output."""
    require(conv.pads, "the ConvTranspose pads are unknown")
    pads = conv.pads - _get_spatial_pads(pad) * (conv.strides * 2)
    require(pads.min() >= 0, "the ConvTranspose pads would be negative")
    return op.like(conv, x, pads=pads)


@rule(
    (_zero_pad.shared() @ const.w).named("product") | Gemm(_zero_pad.shared(), const.w, ..., transA=0).named("product")
)
def fold_pad_into_matmul(op: Builder, x: Tensor, w: Array, pad: Op, product: Op) -> Tensor:
    """Remove zero padding of the features before a MatMul or Gemm, and the weight rows that it multiplies."""
    pad_sizes = np.reshape(pad.pads, (2, -1))
    require(
        w.ndim == 2 and not pad_sizes[:, :-1].any() and pad_sizes.min() >= 0,
        "the Pad changes an axis other than the last or has negative pads, or the weights are not a matrix",
    )
    rows = np.arange(x.dim(-1)) + pad_sizes[0, -1]
    return op.like(product, x, np.take(w, rows, axis=product.attrs.get("transB", 0)))


@rule(Slice(Conv(x, ..., auto_pad="NOTSET").named("conv"), ...).named("crop"))
def fold_crop_into_conv_pads(op: Builder, x: Tensor, conv: Op, crop: Op) -> Tensor:
    """Remove a spatial crop after an unstrided Conv by reducing its `pads`."""
    require(min(crop.axes) >= 2 and set(crop.steps + conv.strides) == {1}, "needs a spatial crop, and no strides")
    ranges = get_slice_ranges(crop)[2:]
    cropped = [kept.start for kept in ranges] + [size - kept.stop for size, kept in zip(conv.output.shape[2:], ranges)]
    pads = np.subtract(conv.pads, cropped)
    require(pads.min() >= 0 and all(ranges), "the crop exceeds the pads")
    require(np.array_equal(*pads.reshape(2, -1)), "the pads would be uneven, which some targets do not support")
    return op.like(conv, x, pads=pads)
