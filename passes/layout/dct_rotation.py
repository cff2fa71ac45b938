"""DCT rotation of a residual stream, which reduces the cost of normalization and the int8 quantization error.

The first DCT coefficient is the mean, so LayerNorm ignores that channel instead of subtracting a mean. The transform
preserves lengths, so the variance follows from the squares of the other channels. It also spreads the few outlier
channels of a trained transformer over all channels. The DCT and its inverse fold into the weights of the stream's
producers and consumers.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from passes.layout.builder import LayoutBuilder
from passes.layout.lazy_tensor import LazyAffineTensor
from patterns import Array, Tensor

_MEAN_SCALE = 1 / 4  # keeps a large mean from becoming an outlier channel
MAX_DCT_CHANNELS = 4096


@cache
def get_dct_matrix(channel_count: int) -> Array:
    """Return the orthonormal DCT-II matrix of size `channel_count`, with its first row scaled by `_MEAN_SCALE`."""
    index = np.arange(channel_count)
    basis = np.cos(np.pi * index[:, None] * (index + 0.5) / channel_count) * np.sqrt(2 / channel_count)
    basis[0] *= _MEAN_SCALE / np.sqrt(2)
    return np.asarray(basis)


@cache
def get_inverse_dct_matrix(channel_count: int) -> Array:
    """Return the inverse of `get_dct_matrix(channel_count)`. `is_rotated` relies on the cached array's identity."""
    inverse = get_dct_matrix(channel_count).T.copy()
    inverse[:, 0] /= _MEAN_SCALE**2
    return inverse


def is_rotated(storage: LazyAffineTensor) -> bool:
    """Return whether `storage` holds DCT coefficients, with only the inverse DCT pending."""
    has_only_matrix = storage.has_weight_matrix and storage.bias is None and storage.divisor is None
    return (
        has_only_matrix
        and storage.channel_count <= MAX_DCT_CHANNELS
        and storage.weights is get_inverse_dct_matrix(storage.channel_count)
    )


def apply_dct(storage: LazyAffineTensor, channels: Array) -> LazyAffineTensor:
    """Return the DCT of `channels` of `storage`, cancelling a pending inverse DCT where possible."""
    if is_rotated(storage) and np.array_equal(channels, np.arange(storage.channel_count)):
        return replace(storage, weights=None)
    return storage.apply_matrix(channels, get_dct_matrix(len(channels)))


def normalize_rotated(
    builder: LayoutBuilder, nchw: Tensor, epsilon: float, *, subtracts_mean: bool
) -> LazyAffineTensor:
    """Return the LayerNorm (RMSNorm unless `subtracts_mean`) of the tensor whose DCT coefficients are `nchw`."""
    channel_count = nchw.shape[1]
    variance_weights = np.full((1, channel_count), 1 / channel_count)
    inverse_dct = get_inverse_dct_matrix(channel_count).copy()
    variance_weights[0, 0] *= 0 if subtracts_mean else 1 / _MEAN_SCALE**2
    inverse_dct[:, 0] *= not subtracts_mean
    return builder.make_lazy_tensor(
        nchw
        / builder.op.Sqrt(
            builder.build_pointwise_conv(builder.op.Pow(nchw, 2.0), variance_weights, np.array([epsilon]))
        ),
        inverse_dct,
    )
