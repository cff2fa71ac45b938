"""Decomposition of the RotaryEmbedding operator."""

import numpy as np

from passes.lowering.matrix.attention import merge_heads, split_heads
from patterns import Builder, Op, Tensor, lowering, var, x
from patterns.ops import RotaryEmbedding


@lowering(RotaryEmbedding(x, var.cos, var.sin, var.positions.default(None)).named("node"))
def rotary_embedding_as_products(
    op: Builder, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, node: Op
) -> Tensor:
    """Replace RotaryEmbedding by `x * cos + swap(x) * sin`, where `swap` exchanges the two features of each pair.

    The sine is negated for the first feature of a pair.
    """
    heads = split_heads(op, x, node.num_heads)
    head_size = heads.dim(3)
    rotary_size = node.rotary_embedding_dim or head_size
    half = rotary_size // 2
    feature_indices, rotary_input = np.arange(rotary_size), op.slice(heads, 3, 0, rotary_size)
    pair_indices, is_second = divmod(feature_indices, 2) if node.interleaved else divmod(feature_indices, half)[::-1]

    def gather_per_feature(table: Tensor) -> Tensor:
        rows = table if positions is None else op.Gather(table, positions, axis=0)
        return op.Unsqueeze(op.Gather(rows, pair_indices, axis=2), [1])

    if node.interleaved:
        swapped = rotary_input @ np.eye(rotary_size)[feature_indices ^ 1]
    else:
        swapped = op.concat([op.slice(rotary_input, 3, half, rotary_size), op.slice(rotary_input, 3, 0, half)], 3)
    rotated = rotary_input * gather_per_feature(cos) + swapped * (gather_per_feature(sin) * (2 * is_second - 1))
    if rotary_size < head_size:
        rotated = op.concat([rotated, op.slice(heads, 3, rotary_size, head_size)], 3)
    return merge_heads(op, rotated, x)
