"""Layout handler for the additions of a residual stream, which are computed on DCT coefficients (`dct_rotation`)."""

import numpy as np

from passes.layout.dct_rotation import (
    MAX_DCT_CHANNELS,
    apply_dct,
    get_inverse_dct_matrix,
    is_rotated,
    normalize_rotated,
)
from passes.layout.lazy_tensor import LazyAffineTensor
from passes.layout.matrix import assemble_view
from passes.layout.pixels import transpose_to_nchw, transpose_to_nhwc
from passes.layout.rewriter import RegionRewriter
from passes.layout.view import View
from patterns import MatchFailure, Op, Tensor, require
from patterns.semantics.schemas import RESHAPES

_MAX_LOOKAHEAD_NODES = 3


def rewrite_residual_add(rewriter: RegionRewriter, node: Op, reference: View) -> View:
    """Return the DCT-rotated view of the Add `node`, in the pixel order of `reference`.

    The sum must feed a normalization, and one term must have the pending weights of a Linear layer.
    """
    matrix = rewriter.get_matrix(reference, reference.channel_axes)
    pixel_map, channel_count = next(matrix.iter_pixel_maps()), matrix.feature_count
    require(
        pixel_map.valid.sum() == matrix.row_count and all(term.shape == reference.shape for term in node.inputs),
        "the sum has several row classes, or a term is broadcast",
    )
    require(
        is_rotated(reference.tiles[0].storage) or _has_norm_consumer(node.output, channel_count, _MAX_LOOKAHEAD_NODES),
        "no normalization consumes the sum",
    )
    require(
        1 < channel_count <= MAX_DCT_CHANNELS and _is_rotated_norm_faster(rewriter, channel_count),
        "the channel count is out of range, or native LayerNorm costs no more",
    )
    sources = []
    for term in node.inputs:
        term_matrix = rewriter.get_matrix(rewriter.get_view(term), matrix.feature_axes)
        if (found := term_matrix.find_single_tile(pixel_map)) is None:
            raise MatchFailure("a term is stored in several tiles")
        sources.append(found)
    require(
        any(tile.storage.has_weight_matrix for tile, _ in sources), "no term has a weight matrix to fold the DCT into"
    )
    first, second = (
        rewriter.builder.materialize(apply_dct(tile.storage, tile.channels), np.arange(channel_count), source_pixels)
        for tile, source_pixels in sources
    )
    storage = rewriter.builder.make_lazy_tensor(first + second, get_inverse_dct_matrix(channel_count))
    return assemble_view(matrix, [(storage, pixel_map, np.arange(channel_count))], matrix.feature_shape)


def _has_norm_consumer(tensor: Tensor, channel_count: int, max_depth: int) -> bool:
    """Return whether a norm over `channel_count` values consumes `tensor`, within `max_depth` movement nodes."""
    return any(
        consumer.input.size // np.prod(consumer.input.shape[: consumer.axis]) == channel_count
        if consumer.type in ("LayerNormalization", "RMSNormalization")
        else max_depth > 0
        and consumer.type in RESHAPES | {"Transpose"}
        and _has_norm_consumer(consumer.output, channel_count, max_depth - 1)
        for consumer in tensor.consumers
    )


def _is_rotated_norm_faster(rewriter: RegionRewriter, channel_count: int) -> bool:
    """Return whether LayerNorm of `channel_count` DCT coefficients costs less than the native operator."""
    op, nchw = rewriter.op, rewriter.builder.make_placeholder(1, channel_count, 16, 16)

    def build_native() -> Tensor:
        return transpose_to_nchw(
            op, op.LayerNormalization(transpose_to_nhwc(op, nchw), np.ones(channel_count), np.zeros(channel_count))
        )

    def build_rotated() -> LazyAffineTensor:
        return normalize_rotated(rewriter.builder, nchw, 1.0, subtracts_mean=True)

    return rewriter.builder.select_lowest_cost(("dct", channel_count), build_native, build_rotated) == 1
