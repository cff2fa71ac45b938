"""Lowerings of a Conv with DequantizeLinear weights, which preserve the quantized values and their scales."""

import numpy as np

from passes.lowering.convolution.kernels import MAX_COMMON_KERNEL_SIZE
from patterns import Array, Builder, Op, Tensor, const, lowering, require, x
from patterns.ops import Conv, DequantizeLinear

_weights = (
    DequantizeLinear(const.w, const.scale, const.zero_point.default(0), block_size=0).named("dequantize").shared()
)
_QUANTIZED_CONV = Conv(x, _weights, ..., auto_pad="NOTSET").named("conv")


def _require_per_filter_scale(w: Array, scale: Array, dequantize: Op) -> None:
    """Fail to match unless `w` is a 2-D kernel and `scale` is per tensor or per output channel."""
    require(w.ndim == 4, "the Conv is not 2-D")
    require(scale.size == 1 or dequantize.axis % w.ndim == 0, "the scale varies within a filter")


@lowering(_QUANTIZED_CONV, spreads_nan=True)
def quantized_conv_with_square_kernel(
    op: Builder, x: Tensor, w: Array, scale: Array, zero_point: Array, dequantize: Op, conv: Op
) -> Tensor:
    """Pad a quantized kernel with its zero point to an odd square."""
    _require_per_filter_scale(w, scale, dequantize)
    kernel_size, (height, width) = max(*w.shape[2:], 3) | 1, w.shape[2:]
    require(
        min(height, width) < kernel_size <= MAX_COMMON_KERNEL_SIZE, "the kernel is already an odd square, or too large"
    )
    # With an odd number of new taps, the extra one goes on the side with less padding, to balance the pads.
    top, left = ((kernel_size - w.shape[2 + axis] + (conv.pads[axis] < conv.pads[2 + axis])) // 2 for axis in (0, 1))
    padded_weights = np.full((*w.shape[:2], kernel_size, kernel_size), np.reshape(zero_point, (-1, 1, 1, 1)), w.dtype)
    padded_weights[:, :, top : top + height, left : left + width] = w
    extra_pads = np.array([top, left, kernel_size - height - top, kernel_size - width - left]) * (conv.dilations * 2)
    return op.like(
        conv,
        x,
        op.like(dequantize, op.constant(padded_weights)),
        kernel_shape=None,
        pads=(extra_pads + conv.pads).tolist(),
    )


@lowering(_QUANTIZED_CONV)
def quantized_patches_as_product(op: Builder, x: Tensor, w: Array, scale: Array, dequantize: Op, conv: Op) -> Tensor:
    """Replace a quantized Conv whose windows tile the input by a MatMul with one row per window."""
    _require_per_filter_scale(w, scale, dequantize)
    (batch, channels) = x.shape[:2]
    (kernel_height, kernel_width) = w.shape[2:]
    (output_height, output_width) = conv.output.shape[2:]
    require(
        conv.strides == (kernel_height, kernel_width)
        and x.shape[2:] == (output_height * kernel_height, output_width * kernel_width),
        "the windows do not tile the input exactly",
    )
    require(
        conv.group == 1 and conv.dilations == (1, 1) and not any(conv.pads), "the Conv is grouped, dilated or padded"
    )
    patches = op.transpose(
        op.reshape(x, (batch, channels, output_height, kernel_height, output_width, kernel_width)), (0, 2, 4, 1, 3, 5)
    )
    matrix = op.like(dequantize, op.constant(np.ascontiguousarray(w.reshape(len(w), -1).T)), axis=1)
    tokens = op.MatMul(
        op.reshape(patches, (batch, output_height * output_width, channels * kernel_height * kernel_width)), matrix
    )
    tokens = tokens + bias if (bias := conv.operand("B")) else tokens
    return op.reshape(op.transpose(tokens, (0, 2, 1)), conv.output.shape)
