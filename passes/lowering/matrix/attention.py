"""Decomposition of the Attention operator."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from passes.lowering.matrix.matmul import swap_last_axes
from patterns import Builder, Op, Tensor, lowering, require, var
from patterns.ops import Attention


def split_heads(op: Builder, x: Tensor, head_count: int) -> Tensor:
    """Return `x` in the layout [batch, head, sequence, feature]."""
    if x.rank == 4:
        return x
    batch, length, head_size = x.shape
    return op.transpose(op.reshape(x, (batch, length, head_count, head_size // head_count)), (0, 2, 1, 3))


def merge_heads(op: Builder, x: Tensor, like: Tensor) -> Tensor:
    """Return `x`, which has the layout of `split_heads`, converted to the layout of `like`."""
    return x if like.rank == 4 else op.reshape(op.transpose(x, (0, 2, 1, 3)), like.shape)


def _repeat_heads(op: Builder, x: Tensor, head_count: int) -> Tensor:
    """Return the keys or values `x` with each head repeated for the query heads of its group."""
    group_count = x.dim(1)
    if group_count in (1, head_count):
        return x
    batch, _, length, head_size = x.shape
    copies = op.concat([op.reshape(x, (batch, group_count, 1, length * head_size))] * (head_count // group_count), 2)
    return op.reshape(copies, (batch, head_count, length, head_size))


def _build_additive_mask(op: Builder, node: Op, key_count: int, past_length: int) -> Tensor | None:
    """Return the term that `attn_mask` and `is_causal` of `node` add to the scores, or None if it has neither."""
    mask, dtype = node.operand("attn_mask"), node.input.dtype
    zero, minus_infinity = op.constant(0, dtype), op.constant(-np.inf, dtype)
    if mask is not None:
        require(mask.dims[-1] == key_count, "the mask is shorter than the keys")
        mask = op.Where(mask, zero, minus_infinity) if mask.dtype == ir.DataType.BOOL else op.cast(mask, dtype)
    if not node.is_causal:
        return mask
    require(isinstance(key_count, int), "the number of keys is not static")
    causal = op.constant(np.where(np.tri(node.input.dim(-2), key_count, past_length), 0, -np.inf), dtype)
    return causal if mask is None else mask + causal


def _build_guarded_softmax(op: Builder, scores: Tensor, mask: Tensor) -> Tensor:
    """Return `Softmax(scores + mask)` with zeros in the rows that `mask` excludes entirely.

    As in ONNX Runtime, the lowest finite value excludes a key like minus infinity.
    """
    weights = op.Softmax(scores + mask, axis=-1)
    has_key = op.Greater(op.ReduceMax(mask, [-1]), np.finfo(mask.dtype.numpy()).min)
    return weights if has_key.is_constant and has_key.array.all() else op.Where(has_key, weights, 0)


def decompose_attention(
    op: Builder, node: Op, build_masked_softmax: Callable[[Builder, Tensor, Tensor], Tensor]
) -> list[Tensor | None]:
    """Return every output of the Attention `node`. `build_masked_softmax` receives the scores and an additive mask."""
    require(node.operand("nonpad_kv_seqlen") is None, "nonpad_kv_seqlen is not supported")
    require(
        max(node.attrs.get(f"{side}_window_size", -1) for side in ("left", "right")) < 0,
        "sliding-window attention is not supported",
    )
    require(
        node.input.dtype.numpy().kind == "f" and node.softmax_precision in (None, node.input.dtype),
        "needs a float input, and no different softmax_precision",
    )
    require(all(0 not in operand.dims for operand in node.inputs[:3]), "the query, key or value is empty")
    query = split_heads(op, node.inputs[0], node.q_num_heads)
    key, value = (split_heads(op, operand, node.kv_num_heads) for operand in node.inputs[1:3])
    past_key, past_value, past_length = node.operand("past_key"), node.operand("past_value"), 0
    if past_key is not None and past_value is not None:
        key, value = op.Concat(past_key, key, axis=2), op.Concat(past_value, value, axis=2)
        past_length = past_key.dim(2)
    head_count, scale = query.dim(1), 1 / math.sqrt(query.dim(3)) if node.scale is None else node.scale
    scores = (query * scale) @ swap_last_axes(op, _repeat_heads(op, key, head_count))
    capped_scores = op.Tanh(scores * (1 / node.softcap)) * node.softcap if node.softcap > 0 else scores
    if (mask := _build_additive_mask(op, node, key.dims[2], past_length)) is None:
        masked_scores, weights = capped_scores, op.Softmax(capped_scores, axis=-1)
    else:
        masked_scores, weights = capped_scores + mask, build_masked_softmax(op, capped_scores, mask)
    result = merge_heads(op, weights @ _repeat_heads(op, value, head_count), node.output)
    return [result, key, value, (scores, capped_scores, masked_scores, weights)[node.qk_matmul_output_mode]]


@lowering(Attention(var.query, var.key, var.value, ...).named("node"))
def attention_as_matmuls(op: Builder, node: Op) -> list[Tensor | None]:
    """Replace Attention by `softmax(Q @ K.T * scale + mask) @ V`.

    Supports grouped heads, a key-value cache, a soft cap and a causal mask.
    """
    return decompose_attention(op, node, _build_guarded_softmax)
