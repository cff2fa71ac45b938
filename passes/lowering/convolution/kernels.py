"""Lowerings that change the kernel size, dilation or padding of a Conv."""

import itertools
import math
from dataclasses import replace
from functools import reduce

import numpy as np

from passes.shared.window import (
    CONV,
    Axis,
    build_conv,
    expand_dilation,
    get_window,
    pad_with_zeros,
    remove_padding_taps,
)
from patterns import Array, Builder, Op, Tensor, any_of, lowering, require, var, x
from patterns.ops import Conv

MAX_COMMON_KERNEL_SIZE = 7
_MAX_TILE_COUNT = 25  # a kernel that needs more is first split into larger tiles


@lowering(any_of("Conv", "ConvTranspose")(x, var.w).named("conv"))
def conv_with_bias(op: Builder, x: Tensor, w: Tensor, conv: Op) -> Tensor:
    """Add a zero bias to a Conv or ConvTranspose, for importers that require one."""
    return op.like(conv, x, w, np.zeros(conv.output.dim(1)))


@lowering(Conv(x, ...).named("conv"))
def conv_after_pad(op: Builder, x: Tensor, conv: Op) -> Tensor:
    """Move the padding of a Conv into a separate Pad node."""
    require(x.rank == 4 and conv.pads and any(conv.pads), "the Conv is not 2-D with pads")
    return op.like(conv, pad_with_zeros(op, x, conv.pads[:2], conv.pads[2:]), pads=[0] * 4)


def _extract_kernel(w: Array, first_taps: list[int], window: list[Axis]) -> Array:
    """Return the kernel of `window`, which starts at `first_taps` of `w`. Taps outside `w` are zero."""
    spans = list(zip(first_taps, (first + axis.kernel for first, axis in zip(first_taps, window)), w.shape[2:]))
    rows, columns = (slice(max(first, 0), end) for first, end, _ in spans)
    kept = w[:, :, rows, columns]
    pads = [(max(-first, 0), max(end - size, 0)) for first, end, size in spans]
    return np.pad(kept, [(0, 0), (0, 0), *pads]) if np.any(pads) else kept


@lowering(CONV)
def conv_without_idle_taps(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Remove the outer kernel taps that read only padding, and the dilation of an axis with one tap."""
    original_window = get_window(conv)
    window = remove_padding_taps(original_window)
    first_taps = [
        (original.pad_begin - axis.pad_begin) // axis.dilation for original, axis in zip(original_window, window)
    ]
    return build_conv(op, x, _extract_kernel(w, first_taps, window), b, window, conv.group)


def _build_with_padded_kernel(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, kernel: list[int]) -> Tensor:
    """Rebuild `conv` with its weights `w` zero-padded to the shape `kernel`."""
    original_window = get_window(conv)
    require(tuple(kernel) != conv.kernel_shape, "the kernel already has the requested shape")
    require(max(kernel) <= MAX_COMMON_KERNEL_SIZE, "the padded kernel would be too large")
    # With an odd number of zeros, the extra one goes on the side with less padding, to balance the pads.
    first_taps = [
        -((size - axis.kernel + (axis.pad_begin < axis.pad_end)) // 2) for axis, size in zip(original_window, kernel)
    ]
    dilation = max(axis.dilation for axis in original_window if axis.kernel > 1 or max(conv.kernel_shape) == 1)
    original_window = [axis if axis.kernel > 1 else replace(axis, dilation=dilation) for axis in original_window]
    window = list(map(Axis.slice_taps, original_window, first_taps, kernel))
    return build_conv(op, x, _extract_kernel(w, first_taps, window), b, window, conv.group)


@lowering(CONV, spreads_nan=True)
def conv_with_odd_kernel(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Zero-pad each even kernel size to the next odd size."""
    return _build_with_padded_kernel(op, x, w, b, conv, [size | 1 for size in w.shape[2:]])


@lowering(CONV, spreads_nan=True)
def conv_with_square_kernel(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Zero-pad a rectangular kernel to an odd square, and a depthwise 1x1 kernel to 3x3."""
    kernel_size = max(*w.shape[2:], 3 if w.shape[1] == 1 else 1) | 1
    require(kernel_size > min(w.shape[2:]) | 1, "padding to odd sizes already makes the kernel square")
    return _build_with_padded_kernel(op, x, w, b, conv, [kernel_size, kernel_size])


@lowering(CONV, spreads_nan=True)
def conv_without_dilation(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a small dilated kernel by a dense kernel with zeros between the taps."""
    original_window = get_window(conv)
    require(any(axis.effective_kernel > axis.kernel for axis in original_window), "the Conv is not dilated")
    require(
        all(axis.effective_kernel <= MAX_COMMON_KERNEL_SIZE for axis in original_window),
        "the undilated kernel would be too large",
    )
    window = [replace(axis, kernel=axis.effective_kernel, dilation=1) for axis in original_window]
    return build_conv(op, x, expand_dilation(w, conv.dilations), b, window, conv.group)


def _build_tiled_conv(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, tile_size: int) -> Tensor:
    """Rebuild `conv` as a sum of Convs, one per `tile_size` square tile of its kernel.

    A Conv is linear in its kernel.
    """
    original_window = get_window(conv)
    require(max(conv.kernel_shape) > tile_size, f"the kernel fits in {tile_size}x{tile_size}")
    starts = [
        [first for first in range(0, a.kernel, tile_size) if a.slice_taps(first, tile_size).in_bounds.any()]
        for a in original_window
    ]
    max_tile_count = 4 * _MAX_TILE_COUNT if tile_size == MAX_COMMON_KERNEL_SIZE else _MAX_TILE_COUNT
    require(0 < math.prod(map(len, starts)) <= max_tile_count, "there would be too many tiles, or none")
    terms: list[Tensor] = []
    for first_taps in map(list, itertools.product(*starts)):
        window = [
            axis.slice_taps(first, min(tile_size, axis.kernel)) for axis, first in zip(original_window, first_taps)
        ]
        terms.append(build_conv(op, x, _extract_kernel(w, first_taps, window), 0.0 if terms else b, window, conv.group))
    return reduce(op.Add, terms)


@lowering(CONV, spreads_nan=True)
def conv_in_tiles_of_7(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a Conv with a larger kernel by a sum of 7x7 Convs."""
    return _build_tiled_conv(op, x, w, b, conv, 7)


@lowering(CONV, spreads_nan=True)
def conv_in_tiles_of_5(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a Conv with a larger kernel by a sum of 5x5 Convs."""
    return _build_tiled_conv(op, x, w, b, conv, 5)


@lowering(CONV, spreads_nan=True)
def conv_in_tiles_of_3(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a Conv with a larger kernel by a sum of 3x3 Convs."""
    return _build_tiled_conv(op, x, w, b, conv, 3)


@lowering(CONV)
def dilated_conv_tap_by_tap(op: Builder, x: Tensor, w: Array, b: Array, conv: Op) -> Tensor:
    """Replace a dilated Conv by a sum of 1x1 Convs of the shifted input, one per tap."""
    require(any(axis.effective_kernel > axis.kernel for axis in get_window(conv)), "the Conv is not dilated")
    return _build_tiled_conv(op, x, w, b, conv, 1)
