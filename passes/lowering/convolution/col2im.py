"""Lowerings of Col2Im (PyTorch's `fold`), which sums overlapping blocks into a spatial tensor."""

import math

import numpy as np

from passes.shared.selection import create_one_hot
from passes.shared.window import Axis
from patterns import FINITE, Array, Builder, Op, Tensor, const, lowering, require, x
from patterns.ops import Col2Im

_col2im = Col2Im(x, const.image_shape, const.block_shape).named("node")


def _compute_window(node: Op, image_shape: Array, block_shape: Array) -> list[Axis]:
    """Return the sliding window that extracts the input blocks of the Col2Im `node` from `image_shape`."""
    spatial_rank, window = len(image_shape), []
    strides = node.strides or [1] * spatial_rank
    dilations = node.dilations or [1] * spatial_rank
    pads = node.pads or [0] * 2 * spatial_rank
    # ONNX Runtime permutes the channels in this case, so a correct result would fail verification.
    require(spatial_rank == 2 or max(dilations) == 1, "the Col2Im is dilated and not 2-D")
    for size, kernel, stride, dilation, before, after in zip(
        image_shape.tolist(), block_shape.tolist(), strides, dilations, pads, pads[spatial_rank:]
    ):
        block_count = (before + size + after - (kernel - 1) * dilation - 1) // stride + 1
        window.append(Axis(size, kernel, stride, dilation, before, block_count))
    require(
        math.prod(axis.output_size for axis in window) == node.input.dim(2), "the input blocks do not fit image_shape"
    )
    return window


@lowering(_col2im, requires={"x": FINITE}, spreads_nan=True)
def col2im_as_conv_transpose(op: Builder, x: Tensor, image_shape: Array, block_shape: Array, node: Op) -> Tensor:
    """Replace Col2Im by a ConvTranspose with one group per output channel and one-hot filters."""
    require(x.is_float, "needs a float input")
    window, tap_count = _compute_window(node, image_shape, block_shape), int(block_shape.prod())
    return op.ConvTranspose(
        op.reshape(x, (*x.shape[:2], *(axis.output_size for axis in window))),
        create_one_hot(np.arange(x.dim(1)) % tap_count, tap_count).reshape(-1, 1, *block_shape),
        group=x.dim(1) // tap_count,
        strides=[axis.stride for axis in window],
        dilations=[axis.dilation for axis in window],
        pads=[axis.pad_begin for axis in window] + [max(axis.pad_end, 0) for axis in window],
        output_padding=[max(-axis.pad_end, 0) for axis in window],
    )


def _compute_source_indices(window: list[Axis]) -> Array:
    """Return the input indices to sum for each output pixel of `window`, as [terms, pixels].

    Unused terms hold the index one past the last input element.
    """
    pixels, is_inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for axis in window:
        pixels = np.kron(pixels * axis.size, np.ones_like(axis.taps.T)) + np.tile(axis.taps.T, pixels.shape)
        is_inside = np.kron(is_inside, axis.in_bounds.T)
    require(is_inside.any(), "every block lies in the padding")
    element_indices = np.flatnonzero(is_inside)[np.argsort(pixels[is_inside], kind="stable")]
    output_pixels = pixels.ravel()[element_indices]
    term_indices = np.arange(len(output_pixels)) - np.searchsorted(output_pixels, output_pixels)
    sources = np.full((term_indices.max() + 1, math.prod(axis.size for axis in window)), pixels.size)
    sources[term_indices, output_pixels] = element_indices
    return sources


@lowering(_col2im)
def col2im_as_gather(op: Builder, x: Tensor, image_shape: Array, block_shape: Array, node: Op) -> Tensor:
    """Replace Col2Im by a Gather of each output pixel's terms and a ReduceSum."""
    sources = _compute_source_indices(_compute_window(node, image_shape, block_shape))
    tap_count = int(block_shape.prod())
    channels, element_count = x.dim(1) // tap_count, tap_count * x.dim(2)
    flat = op.Reshape(x, (-1, element_count))
    if sources.max() == element_count:
        flat = op.Pad(flat, [0, 0, 0, 1])
    gathered = op.Gather(flat, sources.ravel(), axis=1)
    if len(sources) > 1:
        gathered = op.ReduceSum(op.Reshape(gathered, (-1, *sources.shape)), axes=[1])
    return op.Reshape(gathered, (-1, channels, *image_shape.tolist()))
