"""Lowerings that reduce the stride of a Conv."""

import math
from dataclasses import replace

import numpy as np

from passes.shared.window import (
    CONV,
    Axis,
    build_conv,
    build_pointwise_conv,
    equalize_strides,
    get_window,
    pad_with_zeros,
)
from patterns import Array, Builder, Op, Tensor, lowering, require

_MAX_COMPUTED_PER_KEPT_OUTPUT = 4


@lowering(CONV)
def conv_with_equal_strides(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Set the stride of an axis that has one output to the stride of the other axis."""
    return build_conv(op, x, w, b, equalize_strides(get_window(conv)), conv.group)


@lowering(CONV)
def whole_plane_conv_as_pointwise(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a Conv whose kernel covers the whole input by a 1x1 Conv of the flattened input."""
    require(
        all(axis.is_global for axis in get_window(conv)) and max(w.shape[2:]) > 1,
        "the kernel does not cover exactly the input",
    )
    return build_pointwise_conv(op, op.reshape(x, (x.dim(0), x.size // x.dim(0), 1, 1)), w.reshape(len(w), -1), b)


@lowering(CONV)
def conv_of_subsampled_input(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Subsample the input of a Conv by the common factor of its stride and dilation; other pixels are never read."""
    original_window, window = get_window(conv), []
    steps = [math.gcd(axis.stride, axis.dilation if axis.kernel > 1 else 0) for axis in original_window]
    require(max(steps) > 1, "every pixel is read")
    for index, (axis, step) in enumerate(zip(original_window, steps), start=2):
        first = -axis.pad_begin % step
        require(first < axis.size, "the Conv reads only padding")
        x = op.slice(x, index, first, axis.size, step) if axis.size > 1 else x
        dilation, before = max(axis.dilation // step, 1), (axis.pad_begin + first) // step
        window.append(Axis(x.dim(index), axis.kernel, axis.stride // step, dilation, before, axis.output_size))
    return build_conv(op, x, w, b, window, conv.group)


def _build_conv_on_blocks(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, block_shape: list[int]) -> Tensor:
    """Rebuild `conv` with each `block_shape` block of input pixels moved into the channels.

    The kernel is zero-padded to whole blocks and rearranged to match.
    """
    window, start_pads, kernel_pads = [], [], []
    for axis, block_size in zip(get_window(conv), block_shape):
        require(block_size == 1 or axis.dilation == 1, "the Conv is dilated")
        kernel, kernel_offset = math.ceil(axis.kernel / block_size), -axis.pad_begin % block_size
        # Shift the input if the padded kernel would need another block.
        start_pad = 0 if kernel_offset + axis.kernel <= kernel * block_size else axis.pad_begin % block_size
        kernel_offset = (start_pad - axis.pad_begin) % block_size
        size = math.ceil((axis.size + start_pad) / block_size)
        before = (axis.pad_begin - start_pad + kernel_offset) // block_size
        window.append(Axis(size, kernel, axis.stride // block_size, axis.dilation, before, axis.output_size))
        start_pads.append(start_pad)
        kernel_pads.append((kernel_offset, kernel * block_size - axis.kernel - kernel_offset))
    (height_axis, width_axis), (block_height, block_width), (batch, channels) = window, block_shape, x.shape[:2]
    end_pads = [
        axis.size * block_size - start_pad - size
        for axis, block_size, start_pad, size in zip(window, block_shape, start_pads, x.shape[2:])
    ]
    x = pad_with_zeros(op, x, start_pads, end_pads)
    weights = np.pad(w, [(0, 0), (0, 0), *kernel_pads]).reshape(
        *w.shape[:2], height_axis.kernel, block_height, width_axis.kernel, block_width
    )
    if block_height == block_width and conv.group == 1:
        x, weights = op.SpaceToDepth(x, blocksize=block_height), weights.transpose(0, 3, 5, 1, 2, 4)
    else:  # keep the pixels of each channel adjacent, so that they stay in its group
        x = op.transpose(
            op.reshape(x, (batch * channels, height_axis.size, block_height, width_axis.size, block_width)),
            (0, 2, 4, 1, 3),
        )
        x = op.reshape(x, (batch, channels * block_height * block_width, height_axis.size, width_axis.size))
        weights = weights.transpose(0, 1, 3, 5, 2, 4)
    return build_conv(op, x, weights.reshape(len(w), -1, height_axis.kernel, width_axis.kernel), b, window, conv.group)


@lowering(CONV, spreads_nan=True)
def conv_after_space_to_depth(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a strided Conv by SpaceToDepth and a stride-1 Conv with a smaller kernel."""
    require(max(conv.strides) > 1 and max(w.shape[2:]) > 1, "the Conv has stride 1, or a 1x1 kernel")
    return _build_conv_on_blocks(op, x, w, b, conv, list(conv.strides))


@lowering(CONV, spreads_nan=True)
def conv_with_half_the_stride(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Halve an even stride above 2 by moving 2x2 pixel blocks into the channels."""
    require(all(stride > 2 and stride % 2 == 0 for stride in conv.strides), "a stride is odd or at most 2")
    require(min(w.shape[2:]) > 1, "a kernel size is 1")
    return _build_conv_on_blocks(op, x, w, b, conv, [2, 2])


@lowering(CONV)
def conv_then_subsample(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a strided Conv by a stride-1 Conv and a strided Slice, if the extra computation is small."""
    original_window = get_window(conv)
    require(max(conv.strides) > 1 and max(w.shape[2:]) > 1, "the Conv has stride 1, or a 1x1 kernel")
    require(
        math.prod(conv.strides) <= _MAX_COMPUTED_PER_KEPT_OUTPUT or w.shape[1] == 1,
        "stride 1 would need too many multiply-adds",
    )
    unstrided_window = [axis.remove_stride() for axis in original_window]
    # Also compute the extra outputs that the original pads allow, so that symmetric pads stay symmetric.
    unstrided_window = [
        replace(axis, output_size=axis.output_size + after - axis.pad_end)
        for axis, after in zip(unstrided_window, conv.pads[2:])
    ]
    y = build_conv(op, x, w, b, unstrided_window, conv.group)
    return op.Slice(y, [0, 0], y.shape[2:], [2, 3], conv.strides)
