"""Lowers ConvTranspose to a Conv, or to a ConvTranspose without padding."""

import math

import numpy as np

from passes.shared.window import CONV_TRANSPOSE, Axis, build_conv, expand_dilation, get_window
from patterns import Array, Builder, Op, Tensor, lowering, require


def _to_conv_weights(w: Array, group: int) -> Array:
    """Return the ConvTranspose weights `w` in Conv layout, with the output channels first."""
    return w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2).reshape(group * w.shape[1], -1, *w.shape[2:])


def _crop_to_output(op: Builder, y: Tensor, starts: list[int], conv: Op) -> Tensor:
    """Return `y` sliced to the spatial output shape of `conv`, from the offsets `starts`."""
    for index, start in enumerate(starts, start=2):
        y = op.slice(y, index, start, start + conv.output.dim(index))
    return y


def _build_depth_to_space(op: Builder, y: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Move each run of `prod(strides)` channels of `y` into a spatial block of shape `strides`, at any rank."""
    if len(strides) == 2 and strides[0] == strides[1]:
        return op.DepthToSpace(y, blocksize=strides[0], mode="CRD")
    (batch, channels, *sizes), inner_size = y.shape, 1
    shape = batch, channels // math.prod(strides), *(size * stride for size, stride in zip(sizes, strides))
    for index, stride in reversed(list(enumerate(strides))):  # one axis at a time keeps the rank at 4
        if stride > 1:
            y = op.transpose(op.reshape(y, (-1, stride, math.prod(sizes[: index + 1]), inner_size)), (0, 2, 1, 3))
        inner_size *= sizes[index] * stride
    return op.reshape(y, shape)


@lowering(CONV_TRANSPOSE)
def unstrided_conv_transpose_as_conv(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a stride-1 ConvTranspose by a Conv with the flipped kernel."""
    require(set(conv.strides) == {1} and x.rank > 3, "the ConvTranspose has a stride above 1, or is 1-D")
    original_window = get_window(conv, x.rank - 2)
    window = [
        Axis(axis.size, axis.kernel, 1, axis.dilation, axis.effective_kernel - 1 - axis.pad_begin, axis.output_size)
        for axis in original_window
    ]
    require(all(axis.in_bounds.any() for axis in window), "the pads crop every output that depends on the input")
    return build_conv(op, x, np.flip(_to_conv_weights(w, conv.group), tuple(range(2, x.rank))), b, window, conv.group)


def _build_polyphase_conv(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, *, is_aligned: bool) -> Tensor:
    """Rebuild the ConvTranspose `conv` as a stride-1 Conv that computes each output phase as channels.

    Outputs one stride apart form a phase and use the same taps. With `is_aligned`, blocks start at the first output,
    which avoids cropping the start but may need one more tap.
    """
    require(max(conv.strides) > 1 and x.rank > 3, "the ConvTranspose has no stride above 1, or is 1-D")
    spatial_rank = x.rank - 2
    weights, window, starts, kernel_pads = expand_dilation(_to_conv_weights(w, conv.group), conv.dilations), [], [], []
    for axis in get_window(conv, spatial_rank):
        kernel_offset = -axis.pad_begin % axis.stride if is_aligned else 0
        skipped, start = divmod(axis.pad_begin + kernel_offset, axis.stride)
        kernel = math.ceil((axis.effective_kernel + kernel_offset) / axis.stride)
        block_count = math.ceil((start + axis.output_size) / axis.stride)
        window.append(Axis(axis.size, kernel, 1, 1, kernel - 1 - skipped, block_count))
        starts.append(start)
        kernel_pads.append((kernel_offset, kernel * axis.stride - axis.effective_kernel - kernel_offset))
    require(not is_aligned or any(kernel_offset for kernel_offset, _ in kernel_pads), "the blocks are already aligned")
    require(all(axis.in_bounds.any() for axis in window), "the pads crop every output that depends on the input")
    split_shape = [size for axis, stride in zip(window, conv.strides) for size in (axis.kernel, stride)]
    weights = np.pad(weights, [(0, 0), (0, 0), *kernel_pads]).reshape(*weights.shape[:2], *split_shape)
    tap_axes, phase_axes = range(2, 2 + 2 * spatial_rank, 2), range(3, 2 + 2 * spatial_rank, 2)
    bias = np.repeat(np.full(len(weights), b), math.prod(conv.strides))
    weights = (
        np.flip(weights, tuple(tap_axes))
        .transpose(0, *phase_axes, 1, *tap_axes)
        .reshape(len(bias), -1, *split_shape[::2])
    )
    y = build_conv(op, x, weights, bias, window, conv.group)
    return _crop_to_output(op, _build_depth_to_space(op, y, conv.strides), starts, conv)


@lowering(CONV_TRANSPOSE, spreads_nan=True)
def conv_transpose_as_conv_and_shuffle(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a ConvTranspose by a Conv that computes each output block as channels, a DepthToSpace and a crop."""
    return _build_polyphase_conv(op, x, w, b, conv, is_aligned=False)


@lowering(CONV_TRANSPOSE, spreads_nan=True)
def conv_transpose_as_aligned_conv_and_shuffle(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a ConvTranspose by a Conv and DepthToSpace with blocks aligned to the output.

    The kernel may be larger, but the start of the output needs no crop.
    """
    return _build_polyphase_conv(op, x, w, b, conv, is_aligned=True)


@lowering(CONV_TRANSPOSE, spreads_nan=True)
def conv_transpose_then_crop(op: Builder, x: Tensor, w: Array, conv: Op) -> Tensor:
    """Replace the pads of a ConvTranspose by a Slice, and its dilation and output padding by zeros in the kernel."""
    window = get_window(conv)
    require(
        any(conv.pads) or any(conv.output_padding or ()) or max(conv.dilations) > 1,
        "the ConvTranspose has no pads, output_padding or dilation",
    )
    kernel_pads = [
        max(axis.pad_begin + axis.output_size - (axis.size - 1) * axis.stride - axis.effective_kernel, 0)
        for axis in window
    ]
    weights = np.pad(expand_dilation(w, conv.dilations), [(0, 0), (0, 0), *((0, amount) for amount in kernel_pads)])
    y = op.like(conv, x, weights, kernel_shape=None, dilations=None, pads=None, output_padding=None)
    return _crop_to_output(op, y, [axis.pad_begin for axis in window], conv)
