"""Expands ONNX Runtime's attention and rotary embedding operators into standard operators."""

import math

import numpy as np
import onnx_ir as ir

from passes.importing.runtime_domain import (
    add_optional,
    find_operand,
    get_operand,
    match_runtime_op,
    require_known_parameters,
)
from passes.importing.runtime_operators import IS_COUNT_CAST
from passes.lowering.matrix.attention import split_heads
from patterns import Builder, Op, Tensor, require, rule

ATTENTION_ATTRIBUTES = ("mask_filter_value", "num_heads", "scale", "unidirectional")
_DEFAULT_MASK_VALUE = -10000.0


def _build_key_weights(op: Builder, mask: Tensor, scores: Tensor) -> Tensor:
    """Return 1 for each attended key and 0 for the others, broadcastable to `scores`.

    `mask` holds integers: a flag per key or per query and key, or the end positions and optionally the start positions.
    """
    batch_size, _, query_count, key_count = scores.shape
    cast = mask.match_producer("Cast")
    values = op.cast(cast.input if cast and IS_COUNT_CAST.get(cast.node) else mask, ir.DataType.FLOAT)
    if mask.rank > 1:
        require(
            mask.shape in ((batch_size, key_count), (batch_size, query_count, key_count)), "the mask shape is unknown"
        )
        return op.reshape(op.Clip(values, 0, 1), (batch_size, 1, mask.size // batch_size // key_count, key_count))
    require(mask.size in (batch_size, 2 * batch_size), "the mask has neither one nor two positions per batch entry")
    bounds = op.split(op.reshape(values, (mask.size, 1, 1, 1)), 0, [batch_size] * (mask.size // batch_size))
    positions = np.arange(key_count).reshape(1, 1, 1, -1)
    before_end = op.Clip(bounds[0] - positions, 0, 1)
    return before_end if len(bounds) == 1 else before_end * op.Clip(positions + 1 - bounds[1], 0, 1)


def _build_attention(
    op: Builder, node: Op, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Return the result of `node` as [batch, sequence, feature], for operands in [batch, head, sequence, feature]."""
    batch_size, head_count, query_count, head_size = query.shape
    key_count = key.dim(2)
    scale = node.attrs.get("scale") or 1 / math.sqrt(head_size)
    scores = add_optional((query @ op.transpose(key, (0, 1, 3, 2))) * scale, bias)
    if mask is not None:
        is_masked = 1 - op.cast(_build_key_weights(op, mask, scores), scores.dtype)
        scores = scores + is_masked * node.attrs.get("mask_filter_value", _DEFAULT_MASK_VALUE)
    if node.attrs.get("unidirectional") and query_count > 1:
        scores = scores + np.where(np.tri(query_count, key_count, key_count - query_count), 0, -np.inf)
    heads = op.transpose(op.Softmax(scores, axis=-1) @ value, (0, 2, 1, 3))
    return op.reshape(heads, (batch_size, query_count, head_count * value.dim(3)))


def build_self_attention(
    op: Builder, node: Op, x: Tensor, weights: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Return the output and the key-value cache of `node`, which projects `x` by the packed `weights` and input 2."""
    sizes = node.attrs.get("qkv_hidden_sizes") or [weights.dim(1) // 3] * 3
    projection_bias, projections = find_operand(node, 2), []
    for start, size in zip(np.cumsum([0, *sizes]).tolist(), sizes):
        projection = x @ op.slice(weights, 1, start, start + size)
        projection = add_optional(projection, projection_bias and op.slice(projection_bias, 0, start, start + size))
        projections.append(split_heads(op, projection, node.attrs["num_heads"]))
    query, key, value = projections
    if past is not None:
        key, value = (op.Concat(op.Gather(past, np.int64(i)), new, axis=2) for i, new in enumerate((key, value)))
    output = _build_attention(op, node, query, key, value, mask, bias)
    if key.shape != value.shape:
        return [output]
    return [output, op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0)]


@rule(match_runtime_op("Attention"))
def expand_runtime_attention(op: Builder, node: Op) -> list[Tensor]:
    """Self-attention with packed projection weights, a padding mask, a causal mask, a bias and a key-value cache."""
    require_known_parameters(node, 6, "qkv_hidden_sizes", *ATTENTION_ATTRIBUTES)
    mask, past, bias = (find_operand(node, index) for index in (3, 4, 5))
    return build_self_attention(op, node, node.input, get_operand(node, 1), mask, past, bias)


@rule(match_runtime_op("MultiHeadAttention"))
def expand_multi_head_attention(op: Builder, node: Op) -> list[Tensor]:
    """Attention on projected queries, keys and values, with the same masks and a key-value cache."""
    require_known_parameters(node, 8, *ATTENTION_ATTRIBUTES)
    operands, start = [get_operand(node, index) for index in range(3)], 0
    require(operands[0].rank == 3 and operands[1].rank == operands[2].rank <= 4, "the operands are packed")
    for index, operand in enumerate(operands):
        if operand.rank == 3 and (bias := find_operand(node, 3)):  # keys and values of rank 4 include their bias
            operands[index] = operand + op.slice(bias, 0, start, start + operand.dim(2))
            start += operand.dim(2)
    query, key, value = (split_heads(op, operand, node.attrs["num_heads"]) for operand in operands)
    if past_key := find_operand(node, 6):
        require(operands[1].rank == 3, "it has both projected keys and a cache")
        key, value = op.Concat(past_key, key, axis=2), op.Concat(get_operand(node, 7), value, axis=2)
    is_self_attention = operands[1].rank == 3 and operands[1].dim(1) == query.dim(2)
    require(is_self_attention or not node.attrs.get("unidirectional"), "it is causal cross-attention")
    return [_build_attention(op, node, query, key, value, find_operand(node, 4), find_operand(node, 5)), key, value]


def _build_rotation(
    op: Builder, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, head_count: int, interleaved: int
) -> Tensor:
    """Return the standard RotaryEmbedding of `x`. A single value in `positions` is the position of the first token."""
    shape = (x.dim(0), x.dim(-2))
    if positions.size == 1 and positions.rank < 2:
        positions = op.reshape(positions, (1, 1)) + np.broadcast_to(np.arange(shape[1]), shape)
    require(positions.shape == shape, "the positions are not one per token")
    return op.RotaryEmbedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=head_count, rotary_embedding_dim=2 * cos.dim(1)
    )


@rule(match_runtime_op("RotaryEmbedding"))
def expand_runtime_rotary_embedding(op: Builder, node: Op) -> Tensor:
    """The standard RotaryEmbedding, which orders its inputs differently and needs the head count."""
    require_known_parameters(node, 4, "interleaved", "num_heads", "rotary_embedding_dim", "scale")
    require(node.attrs.get("scale", 1) == 1, "it has a scale")
    x, positions, cos, sin = (get_operand(node, index) for index in range(4))
    require(node.attrs.get("rotary_embedding_dim", 0) in (0, 2 * cos.dim(1)), "the tables are wider than the rotation")
    head_count = x.dim(1) if x.rank == 4 else node.attrs.get("num_heads") or x.dim(2) // (2 * cos.dim(1))
    return _build_rotation(op, x, cos, sin, positions, head_count, node.attrs.get("interleaved", 0))


@rule(match_runtime_op("GroupQueryAttention"))
def expand_group_query_attention(op: Builder, node: Op) -> list[Tensor]:
    """The standard causal Attention, if the sequence lengths are constant and the cache has no unused entries."""
    neutral = {"causal": 1, "local_window_size": -1, "smooth_softmax": -1, "k_quant_type": "NONE"}
    neutral |= {"v_quant_type": "NONE"}
    defaults = [name for name, value in neutral.items() if node.attrs.get(name, value) == value]
    known = ("do_rotary", "kv_num_heads", "num_heads", "qk_norm_epsilon", "rotary_interleaved", "scale", "softcap")
    require_known_parameters(node, 9, *known, *defaults)
    require("causal" in defaults and "local_window_size" in defaults, "it is not causal over all keys")
    head_count, group_count = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    if find_operand(node, 1):
        query, key, value = (get_operand(node, index) for index in range(3))
    else:
        head_size = node.input.dim(2) // (head_count + 2 * group_count)
        query, key, value = op.split(node.input, 2, [head_size * n for n in (head_count, group_count, group_count)])
    past_key, past_value = find_operand(node, 3), find_operand(node, 4)
    past_length = past_key.dim(2) if past_key else 0
    total_length = past_length + query.dim(1)
    is_full = (get_operand(node, 5).array == total_length - 1).all() and get_operand(node, 6).array == total_length
    require(is_full, "the sequence lengths differ from the cache size plus the new tokens")
    if node.attrs.get("do_rotary"):
        tables, first_position = (get_operand(node, 7), get_operand(node, 8)), op.constant(np.int64(past_length))
        query, key = (
            _build_rotation(op, operand, *tables, first_position, count, node.attrs.get("rotary_interleaved", 0))
            for operand, count in ((query, head_count), (key, group_count))
        )
    parameters = {"q_num_heads": head_count, "kv_num_heads": group_count, "is_causal": 1}
    parameters |= {name: node.attrs.get(name) or None for name in ("scale", "softcap")}
    if past_length:
        return op.emit("Attention", [query, key, value, None, past_key, past_value], parameters, 3)
    cache = [split_heads(op, operand, group_count) for operand in (key, value)]
    return [op.Attention(query, key, value, **parameters), *cache]
