"""Alternatives for an upsampling ConvTranspose: a different kernel size, or a Conv and DepthToSpace."""

import numpy as np

from passes.lowering.convolution.transposed import (
    conv_transpose_as_aligned_conv_and_shuffle,
    conv_transpose_as_conv_and_shuffle,
)
from passes.shared.window import CONV_TRANSPOSE, expand_dilation, get_window
from patterns import Array, Builder, Op, Tensor, alternative, require


@alternative(CONV_TRANSPOSE)
def conv_transpose_with_whole_strides(op: Builder, x: Tensor, w: Array, conv: Op) -> Tensor:
    """Zero-pad a ConvTranspose kernel to one stride without pads, or to two strides with symmetric pads."""
    window = get_window(conv)
    require(
        all(axis.output_size == axis.size * axis.stride > axis.size for axis in window),
        "the output size is not the input size times a stride above 1",
    )
    spans_two_strides = any(axis.pad_begin or axis.effective_kernel > axis.stride for axis in window)
    pads = [axis.stride // 2 * spans_two_strides for axis in window]
    kernel_pads = [
        (pad - axis.pad_begin, axis.stride + pad + axis.pad_begin - axis.effective_kernel)
        for axis, pad in zip(window, pads)
    ]
    require(
        np.min(kernel_pads) >= 0 < np.max(kernel_pads),
        "the kernel already has the required size, or does not fit in it",
    )
    weights = np.pad(expand_dilation(w, conv.dilations), [(0, 0), (0, 0), *kernel_pads])
    return op.like(conv, x, weights, kernel_shape=None, dilations=None, pads=pads * 2, output_padding=None)


@alternative(CONV_TRANSPOSE)
def upsample_by_conv_and_shuffle(op: Builder, conv: Op) -> Tensor:
    """Replace a ConvTranspose by a Conv that computes each output block as channels, and a DepthToSpace."""
    if any(axis.pad_begin % axis.stride for axis in get_window(conv)):
        return conv_transpose_as_aligned_conv_and_shuffle.build(op, conv)
    return conv_transpose_as_conv_and_shuffle.build(op, conv)
