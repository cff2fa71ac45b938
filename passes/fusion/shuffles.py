"""Fuses pixel and channel shuffles from Reshape, Transpose and Reshape."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from passes.shared.index_map import IndexMap, find_movement_chain
from passes.shared.selection import permute_axis
from patterns import Builder, MatchFailure, Op, Tensor, require, rule, x
from patterns.ops import Reshape, Transpose

# The element types for which ONNX Runtime implements DepthToSpace and SpaceToDepth.
PIXEL_SHUFFLE_DTYPES = frozenset(ir.DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8"))

_reshape_transpose_reshape = Reshape(Transpose(Reshape(x, ...).shared()), ...).named("last")


@rule(_reshape_transpose_reshape)
def fuse_pixel_shuffle(op: Builder, x: Tensor, last: Op) -> Tensor:
    """Fuse Reshape, Transpose and Reshape into DepthToSpace, SpaceToDepth or a channel Gather."""
    require(
        x.rank == last.output.rank == 4 and x.dim(0) == last.output.dim(0),
        "the input and output are not rank 4 with the same batch size",
    )
    (n, c, h, w), (_, out_c, out_h, out_w) = x.shape, last.output.shape
    transpose = last.input.producer
    assert transpose is not None
    actual_runs = IndexMap.identity(transpose.input.shape).apply_node(transpose).loops

    def is_equivalent(shape: tuple[int, ...], *perm: int) -> bool:
        return math.prod(shape) == x.size and IndexMap.identity(shape).transpose(perm).loops == actual_runs

    is_dtype_supported = x.dtype in PIXEL_SHUFFLE_DTYPES
    if is_dtype_supported and (block := out_h // h) > 1 and (out_h, out_w) == (h * block, w * block):
        if is_equivalent((n, out_c, block, block, h, w), 0, 1, 4, 2, 5, 3):
            return op.DepthToSpace(x, blocksize=block, mode="CRD")
        if is_equivalent((n, block, block, out_c, h, w), 0, 3, 4, 1, 5, 2):
            return op.DepthToSpace(x, blocksize=block, mode="DCR")
    if is_dtype_supported and (block := h // out_h) > 1 and (h, w) == (out_h * block, out_w * block):
        blocks = np.arange(out_c).reshape(block, block, c)
        for order in itertools.permutations(range(3)):
            if is_equivalent((n, c, out_h, block, out_w, block), 0, *[(3, 5, 1)[axis] for axis in order], 2, 4):
                return permute_axis(op, op.SpaceToDepth(x, blocksize=block), blocks.transpose(order).ravel(), 1)
    if x.shape == last.output.shape and h * w > 1:
        for group_count in range(2, c):
            if c % group_count == 0 and is_equivalent((n, group_count, c // group_count, h * w), 0, 2, 1, 3):
                return op.Gather(x, np.arange(c).reshape(group_count, -1).T.ravel(), axis=1)
    raise MatchFailure("the permutation is not a pixel shuffle or a channel shuffle")


@rule(_reshape_transpose_reshape)
def lower_transpose_rank(op: Builder, last: Op) -> Tensor:
    """Reduce the rank of a Transpose between Reshapes by merging the axes that stay adjacent.

    Patch merging and window partition then need only rank 4.
    """
    chain = find_movement_chain(last)
    require(
        last.input.rank > max(4, len(chain.index_map.loops)),
        "the Transpose has rank 4 or less, or no axes can be merged",
    )
    return chain.index_map.build(op, chain.source)
