"""Alternatives for the strided Convs of a network's stem, which move data between pixels and channels."""

from dataclasses import replace

import numpy as np

from passes.alternatives.convolution.layer import CHANNEL_MULTIPLE, ConvLayer, find_activation
from passes.lowering.convolution.strides import conv_after_space_to_depth
from passes.shared.window import Axis
from patterns import Array, Builder, Op, Tensor, alternative, const, require, x
from patterns.ops import Conv, SpaceToDepth, Transpose

_strided_conv = Conv(
    x, const.w, const.b.default(0.0), group=1, strides=lambda values: values and min(values) == max(values) > 1
)


@alternative(_strided_conv.named("conv"))
def stem_as_3x3_between_shuffles(op: Builder, x: Tensor, conv: Op) -> dict[Tensor, Tensor]:
    """Replace a large strided stem by SpaceToDepth, a 3x3 Conv that computes 2x2 output blocks, and DepthToSpace."""
    stem = ConvLayer.from_conv(conv, find_activation(conv))
    require(x.dim(1) < CHANNEL_MULTIPLE, "the input has 16 or more channels")
    require(
        all(3 * axis.stride < axis.effective_kernel <= 5 * axis.stride for axis in stem.window),
        "the kernel must span more than 3 and at most 5 strides to become 3x3",
    )
    require(not any(axis.output_size % 2 for axis in stem.window), "the output height or width is odd")
    window = [
        Axis(axis.size, axis.effective_kernel + axis.stride, 2 * axis.stride, 1, axis.pad_begin, axis.output_size // 2)
        for axis in stem.window
    ]
    phases = [
        replace(
            stem,
            window=[
                replace(axis, pad_begin=axis.pad_begin - step * axis.stride) for axis, step in zip(stem.window, steps)
            ],
        )
        for steps in np.ndindex(2, 2)
    ]
    w, b = np.concatenate([phase.pad_kernel_to(window).w for phase in phases]), np.tile(stem.b, 4)
    block_conv = ConvLayer(x, w, b, window).build(op).producer
    assert block_conv is not None
    y = conv_after_space_to_depth.build(op, block_conv)
    return {(stem.activation or conv).output: op.DepthToSpace(stem.apply_activation(op, y), blocksize=2, mode="DCR")}


@alternative(_strided_conv.named("conv"))
def stem_after_space_to_depth(op: Builder, x: Tensor, conv: Op) -> Tensor:
    """Replace a strided Conv with few channels or a large kernel by SpaceToDepth and a smaller, stride-1 Conv."""
    require(
        x.dim(1) < CHANNEL_MULTIPLE or max(conv.kernel_shape) > 3,
        "the input has 16 or more channels and the kernel is at most 3x3",
    )
    return conv_after_space_to_depth.build(op, conv)


@alternative(Conv(SpaceToDepth(x).named("shuffle"), const.w, ..., group=1, dilations=(1, 1)).named("conv"))
def fold_space_to_depth_into_conv(op: Builder, x: Tensor, w: Array, shuffle: Op, conv: Op) -> Tensor:
    """Fold a SpaceToDepth into the next Conv by enlarging its kernel and stride, as for YOLO's Focus layer."""
    layer, block_size = ConvLayer.from_conv(conv), shuffle.blocksize
    window = [
        Axis(
            axis.size * block_size,
            axis.kernel * block_size,
            axis.stride * block_size,
            1,
            axis.pad_begin * block_size,
            axis.output_size,
        )
        for axis in layer.window
    ]
    w = w.reshape(len(w), block_size, block_size, -1, *w.shape[2:]).transpose(0, 3, 4, 1, 5, 2)
    return ConvLayer(x, w.reshape(*w.shape[:2], window[0].kernel, window[1].kernel), layer.b, window).build(op)


@alternative(Conv(x, const.w, ..., group=1, dilations=(1, 1), pads=(0, 0, 0, 0)).named("conv"))
def gather_patches_in_steps(op: Builder, x: Tensor, w: Array, conv: Op) -> Tensor:
    """Halve the kernel and stride of a Conv by first moving 2x2 pixel blocks into channels with a one-hot Conv."""
    filter_count, channels, height, width = w.shape
    require(
        min(conv.strides) > 2 and not any(n % 2 for n in (height, width, *conv.strides)),
        "a stride is at most 2, or a stride or kernel size is odd",
    )
    stacked = op.Conv(x, np.eye(4 * channels).reshape(-1, channels, 2, 2), np.zeros(4 * channels), strides=(2, 2))
    blocks = w.reshape(filter_count, channels, height // 2, 2, width // 2, 2).transpose(0, 1, 3, 5, 2, 4)
    halved_weights = blocks.reshape(filter_count, 4 * channels, height // 2, width // 2)
    return op.like(conv, stacked, halved_weights, kernel_shape=None, strides=[stride // 2 for stride in conv.strides])


_conv_of_nhwc = Conv(
    Transpose(x, perm=(0, 3, 1, 2)), const.w, const.b.default(0.0), group=1, dilations=(1, 1), pads=(0, 0, 0, 0)
).named("conv")


@alternative(Transpose(_conv_of_nhwc, perm=(0, 2, 3, 1)))
def channels_last_patches_as_product(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a patch embedding Conv between Transposes from and to NHWC by a MatMul that stays in NHWC."""
    (batch, height, width, channels), (kernel_height, kernel_width) = x.shape, w.shape[2:]
    require(
        conv.strides == (kernel_height, kernel_width) and not (height % kernel_height or width % kernel_width),
        "the windows do not tile the input exactly",
    )
    output_height, output_width = height // kernel_height, width // kernel_width
    patches = op.transpose(
        op.reshape(x, (batch * output_height, kernel_height, output_width, kernel_width * channels)), (0, 2, 1, 3)
    )
    flat = op.reshape(patches, (batch, output_height, output_width, kernel_height * kernel_width * channels))
    product = op.MatMul(flat, w.transpose(2, 3, 1, 0).reshape(-1, len(w)))
    return product + b if np.any(b) else product
