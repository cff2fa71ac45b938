"""Sliding-window geometry of convolutions and pools. A lowering edits each `Axis`, and the pads are derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from patterns import Array, Builder, Op, Tensor, const, require, x
from patterns.ops import Conv, ConvTranspose

CONV = Conv(x, const.w, const.b.default(0.0)).named("conv")
CONV_TRANSPOSE = ConvTranspose(x, const.w, const.b.default(0.0), output_shape=None).named("conv")


@dataclass(frozen=True)
class Axis:
    """A sliding window along one spatial axis of `size` elements.

    It has `output_size` positions, of which the first starts `pad_begin` elements before the input. A tap is one
    element of the kernel.
    """

    size: int
    kernel: int
    stride: int
    dilation: int
    pad_begin: int
    output_size: int

    @property
    def effective_kernel(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def pad_end(self) -> int:
        """The number of elements by which the last window extends past the input. Negative if it ends earlier."""
        return (self.output_size - 1) * self.stride + self.effective_kernel - self.size - self.pad_begin

    @property
    def taps(self) -> Array:
        """The input index that each output (row) reads with each tap (column)."""
        return np.add.outer(
            np.arange(self.output_size) * self.stride - self.pad_begin, np.arange(self.kernel) * self.dilation
        )

    @property
    def in_bounds(self) -> Array:
        """A boolean array that is true where `taps` is inside the input, and false in the padding."""
        taps = self.taps
        return (taps >= 0) & (taps < self.size)

    @property
    def is_global(self) -> bool:
        """Whether there is one window, and it covers exactly the input."""
        return (self.kernel, self.effective_kernel, self.pad_begin, self.output_size) == (self.size, self.size, 0, 1)

    @property
    def is_identity(self) -> bool:
        """Whether each output reads only the input element at the same index."""
        return (self.kernel, self.pad_begin, self.output_size) == (1, 0, self.size) and (
            self.stride == 1 or self.size == 1
        )

    def slice_taps(self, first_tap: int, kernel: int) -> Self:
        """Return the window of `kernel` taps that starts at `first_tap`. It may extend outside the original kernel."""
        return replace(self, kernel=kernel, pad_begin=self.pad_begin - first_tap * self.dilation)

    def remove_stride(self) -> Self:
        """Return this window with stride 1, including the outputs that the stride skips."""
        return replace(self, stride=1, output_size=(self.output_size - 1) * self.stride + 1)

    def trim_padding_taps(self) -> Self:
        """Return this window without the outer taps that read only padding."""
        used_taps = np.flatnonzero(self.in_bounds.any(axis=0)).tolist()
        require(used_taps, "the window reads only padding")
        return self.slice_taps(used_taps[0], used_taps[-1] - used_taps[0] + 1)


@lru_cache(maxsize=1024)
def has_data_in_every_window(axis: Axis) -> bool:
    """Return whether every window position of `axis` reads at least one input element."""
    return bool(axis.in_bounds.any(axis=1).all())


def create_identity_axis(size: int) -> Axis:
    """Return the window that copies an axis of `size` elements."""
    return Axis(size, 1, 1, 1, 0, size)


def get_window(node: Op, spatial_rank: int = 2) -> list[Axis]:
    """Return one `Axis` per spatial axis of the Conv or pool `node`. Fail to match unless there are `spatial_rank`."""
    require(node.input.rank == spatial_rank + 2, f"the node is not {spatial_rank}-D")
    require(
        node.auto_pad == "NOTSET" and node.pads and node.output.size,
        "the pads are not explicit, or the output is empty",
    )
    fields = node.input.shape[2:], node.kernel_shape, node.strides, node.dilations, node.pads, node.output.shape[2:]
    return [Axis(*values) for values in zip(*fields)]


def equalize_strides(window: list[Axis]) -> list[Axis]:
    """Return `window` with each single-output axis, whose stride is arbitrary, set to the largest other stride.

    Fails to match if no stride changes.
    """
    stride = max((axis.stride for axis in window if axis.output_size > 1), default=1)
    changed = [replace(axis, stride=stride) if axis.output_size == 1 else axis for axis in window]
    require(changed != window, "no axis with one output has a different stride")
    return changed


def remove_padding_taps(window: list[Axis]) -> list[Axis]:
    """Return `window` without the outer taps that read only padding.

    Fails to match if there are none, unless a size-1 kernel axis has a dilation that `materialize_window` removes.
    """
    trimmed = [axis.trim_padding_taps() for axis in window]
    require(trimmed != window or any(axis.kernel == 1 < axis.dilation for axis in window), "every tap reads data")
    return trimmed


def materialize_window(op: Builder, x: Tensor, window: Sequence[Axis]) -> tuple[Tensor, dict[str, Any]]:
    """Return the input and the Conv or pool attributes that apply `window` to `x`.

    A negative pad becomes a Slice of `x`. The other pads are as symmetric as the strides allow.
    """
    pads_begin, pads_end = [], []
    for index, axis in enumerate(window, start=2):
        pad_begin = max(axis.pad_begin, 0)
        pad_end = min(max(pad_begin, axis.pad_end), axis.pad_end + axis.stride - 1)
        x = op.slice(x, index, pad_begin - axis.pad_begin, axis.size + (axis.pad_end if pad_end < 0 else 0))
        pads_begin.append(pad_begin)
        pads_end.append(max(pad_end, 0))
    return x, {
        "kernel_shape": [axis.kernel for axis in window],
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation if axis.kernel > 1 else 1 for axis in window],
        "pads": pads_begin + pads_end,
    }


def materialize_pool_window(op: Builder, x: Tensor, window: Sequence[Axis]) -> tuple[Tensor, dict[str, Any]]:
    """Return the result of `materialize_window`. Fail to match unless each pad is below the kernel size."""
    x, attributes = materialize_window(op, x, window)
    pads = zip(attributes["pads"], attributes["kernel_shape"] * 2)
    require(all(pad < kernel for pad, kernel in pads), "a pad would be as large as the kernel")
    return x, attributes


def build_conv(op: Builder, x: Tensor, w: Array, b: Array | float, window: Sequence[Axis], group: int = 1) -> Tensor:
    """Return the Conv of `x` over `window` with weights `w`, bias `b` and `group` groups."""
    x, attributes = materialize_window(op, x, window)
    return op.Conv(x, w, np.full(len(w), b), group=group, **attributes)


def build_pointwise_conv(op: Builder, x: Tensor, matrix: Array, b: Array | float = 0.0) -> Tensor:
    """Return the 1x1 Conv of `x` with bias `b`.

    `matrix` has one row per output channel, and one column per input channel of a group.
    """
    require(x.size, "the tensor is empty")
    window = [create_identity_axis(size) for size in x.shape[2:]]
    weights = matrix.reshape(*matrix.shape, *[1] * len(window))
    return build_conv(op, x, weights, b, window, x.dim(1) // matrix.shape[1])


def pad_with_zeros(op: Builder, x: Tensor, pads_begin: Sequence[int], pads_end: Sequence[int]) -> Tensor:
    """Return `x` with its spatial axes zero-padded by `pads_begin` and `pads_end`."""
    return op.Pad(x, [0, 0, *pads_begin, 0, 0, *pads_end]) if any(pads_begin) or any(pads_end) else x


def expand_dilation(w: Array, dilations: Sequence[int]) -> Array:
    """Return the undilated weights that equal `w` with `dilations`, by inserting zeros between the taps."""
    effective_kernel = [(kernel - 1) * dilation + 1 for kernel, dilation in zip(w.shape[2:], dilations)]
    dense = np.zeros((*w.shape[:2], *effective_kernel), w.dtype)
    dense[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = w
    return dense
