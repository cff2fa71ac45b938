"""An NCHW tensor with a pending affine transform, which can be sliced, gathered or folded before it is built."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from passes.layout.pixels import get_nhw_shape
from patterns import Array, Tensor, require


@dataclass(frozen=True, eq=False)
class LazyAffineTensor:
    """The value `weights(base) / divisor + bias`, for which no nodes have been built yet."""

    base: Tensor  # [N, C, H, W]
    weights: Array | None = None  # a per-channel scale, or a matrix [out, in]
    bias: Array | None = None  # [1 or pixels, channels]
    divisor: Tensor | None = None  # [N, 1, H, W]
    creation_index: int = 0  # the number of lazy tensors created before this one
    read_cache: dict[Hashable, Tensor] = field(default_factory=dict, init=False)  # results of LayoutBuilder.materialize

    @property
    def nhw_shape(self) -> tuple[int, int, int]:
        return get_nhw_shape(self.base)

    @property
    def pixel_count(self) -> int:
        return math.prod(self.nhw_shape)

    @property
    def channel_count(self) -> int:
        return self.base.shape[1] if self.weights is None else len(self.weights)

    @property
    def has_weight_matrix(self) -> bool:
        return self.weights is not None and self.weights.ndim == 2

    @property
    def has_channel_scale(self) -> bool:
        """Whether `weights` is a per-channel scale other than 1, ignoring the rounding error of a cancelled scale."""
        scales = self.weights
        return scales is not None and scales.ndim == 1 and not np.allclose(scales, 1, rtol=1e-12, atol=0)

    def scale_channels(self, channels: Array, scale: Array) -> LazyAffineTensor:
        """Return a copy with `channels` multiplied by `scale`."""
        scales = np.ones(self.channel_count)
        scales[channels] = scale
        weights = scales if self.weights is None else (self.weights.T * scales).T
        return replace(self, weights=weights, bias=None if self.bias is None else self.bias * scales)

    def apply_matrix(self, channels: Array, matrix: Array) -> LazyAffineTensor:
        """Return the lazy tensor whose channels are `matrix` [out, in] applied to `channels`."""
        if self.weights is not None and self.has_weight_matrix:
            weights = matrix @ self.weights[channels]
        elif self.weights is None and np.array_equal(channels, np.arange(self.channel_count)):
            weights = matrix
        else:
            reads_all = len(np.unique(channels)) == self.channel_count
            require(reads_all or self.base.value_range.is_finite, "an unused channel may not be finite")
            weights = np.zeros((len(matrix), self.channel_count))
            np.add.at(weights.T, channels, matrix.T)
            weights *= 1 if self.weights is None else self.weights
        return replace(self, weights=weights, bias=None if self.bias is None else self.bias[:, channels] @ matrix.T)

    def add_bias(self, pixels: Array, channels: Array, bias: Array) -> LazyAffineTensor:
        """Return a copy with `bias` [1 or pixels, channels] added at `pixels` and `channels`."""
        full_bias = np.zeros((1 if len(bias) == 1 else self.pixel_count, self.channel_count))
        full_bias[:, channels] = bias if len(bias) == 1 else bias[invert_positions(self.pixel_count, pixels)]
        return replace(self, bias=full_bias if self.bias is None else self.bias + full_bias)


def invert_positions(count: int, positions: Array) -> Array:
    """Return, for each position in `range(count)`, its index in `positions`.

    A position that is absent gets the index of the next larger one, or of the largest if there is none.
    """
    order = np.argsort(positions)
    following = np.searchsorted(positions[order], np.arange(count))
    return order[np.minimum(following, len(order) - 1)]
