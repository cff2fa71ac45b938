"""A Conv and its activation as an immutable value that rules can edit and combine before building nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from passes.shared.consumers import find_sole_consumer
from passes.shared.window import Axis, build_conv, expand_dilation, get_window
from patterns import Array, Builder, Op, Tensor, require

# Elementwise activations that have no per-channel parameter and are finite at zero.
ACTIVATIONS = (
    "Clip",
    "Elu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mish",
    "Relu",
    "Sigmoid",
    "Swish",
    "Tanh",
)
CHANNEL_MULTIPLE = 16  # the channel alignment of common multiplier arrays


@dataclass(frozen=True)
class ConvLayer:
    """A 2-D Conv of `x` with constant weights `w` and bias `b`. `activation` is a source node for `build` to copy."""

    x: Tensor
    w: Array
    b: Array
    window: list[Axis]
    group: int = 1
    activation: Op | None = None

    @classmethod
    def from_conv(cls, conv: Op, activation: Op | None = None) -> Self:
        """Return the layer for the node `conv`, followed by `activation` if given."""
        require(is_rewritable_conv(conv), "the node is not a rewritable 2-D Conv with constant weights")
        x, w, *bias = conv.inputs
        b = bias[0].array if bias else np.zeros(w.dim(0), w.array.dtype)
        return cls(x, w.array, b, get_window(conv), conv.group, activation)

    @classmethod
    def from_output(cls, y: Tensor) -> Self:
        """Return the layer that produces `y`: a Conv, or a Conv and an activation."""
        activation = y.match_producer(*ACTIVATIONS)
        conv = (activation.input if activation else y).producer
        require(
            conv and (not activation or conv.output.has_one_consumer),
            "the tensor has no producer, or the input of its activation has other consumers",
        )
        assert conv is not None
        return cls.from_conv(conv, activation)

    @property
    def multiply_adds(self) -> int:
        return self.w.size * math.prod(axis.output_size for axis in self.window)

    def build(self, op: Builder) -> Tensor:
        """Build the Conv and its activation, and return the output."""
        return self.apply_activation(op, build_conv(op, self.x, self.w, self.b, self.window, self.group))

    def apply_activation(self, op: Builder, y: Tensor) -> Tensor:
        return op.like(self.activation, y) if self.activation else y

    def select_filters(self, selected: Array) -> Self:
        """Return a layer with only the output channels at the indices `selected`."""
        require(self.group == 1, "group must be 1")
        return replace(self, w=self.w[selected], b=self.b[selected])

    def merge_groups(self, group: int) -> Self:
        """Return an equivalent layer with `group` groups, each a block-diagonal merge of adjacent groups."""
        merge_factor, (output_channels, input_channels, *kernel) = self.group // group, self.w.shape
        if merge_factor == 1:
            return self
        blocks = self.w.reshape(group, merge_factor, -1, input_channels, *kernel)
        w = np.zeros((*blocks.shape[:3], merge_factor, input_channels, *kernel), self.w.dtype)
        for index in range(merge_factor):
            w[:, index, :, index] = blocks[:, index]
        return replace(self, w=w.reshape(output_channels, merge_factor * input_channels, *kernel), group=group)

    def pad_kernel_to(self, window: list[Axis]) -> Self:
        """Return an equivalent layer whose kernel is zero-padded to `window`, which must cover the current window."""
        if window == self.window:
            return self
        offsets = [outer.pad_begin - inner.pad_begin for outer, inner in zip(window, self.window)]
        pads = [
            (lead, outer.kernel - inner.effective_kernel - lead)
            for lead, outer, inner in zip(offsets, window, self.window)
        ]
        dense = expand_dilation(self.w, [axis.dilation for axis in self.window])
        return replace(self, w=np.pad(dense, [(0, 0), (0, 0), *pads]), window=window)


def compute_common_window(layers: Sequence[ConvLayer]) -> list[Axis]:
    """Return the smallest window that covers the windows of `layers`, which must have the same input."""
    if all(layer.window == layers[0].window for layer in layers):
        return layers[0].window
    window = []
    for axes in zip(*(layer.window for layer in layers)):
        require(
            len({(axis.stride, axis.output_size) for axis in axes}) == 1, "the Convs differ in stride or output size"
        )
        before = max(axis.pad_begin for axis in axes)
        kernel = before + max(axis.effective_kernel - axis.pad_begin for axis in axes)
        window.append(replace(axes[0], kernel=kernel, dilation=1, pad_begin=before))
    return window


def is_rewritable_conv(node: Op) -> bool:
    """Return whether `node` is a 2-D Conv with constant weights that is not frozen."""
    has_constant_weights = node.type == "Conv" and all(tensor.is_constant for tensor in node.inputs[1:])
    return has_constant_weights and not node.is_frozen and node.input.rank == 4


def find_activation(node: Op) -> Op | None:
    """Return the activation that is the only consumer of `node`, or None."""
    return find_sole_consumer(node, *ACTIVATIONS)


def is_same_activation(first: Op | None, second: Op | None) -> bool:
    """Return whether `first` and `second` compute the same activation, or are both None."""
    if first is None or second is None:
        return first is second
    if (first.type, first.attrs) != (second.type, second.attrs):
        return False
    return first.type != "Clip" or (first.min, first.max) == (second.min, second.max)
