"""Lowerings of DepthToSpace and SpaceToDepth."""

import numpy as np

from passes.lowering.movement.transposes import build_rank4_transposes
from passes.shared.index_map import IndexMap
from passes.shared.selection import create_one_hot, select_indices
from passes.shared.shapes import find_smallest_factor
from patterns import FINITE, Array, Builder, Op, Tensor, any_of, lowering, require, x
from patterns.ops import DepthToSpace, SpaceToDepth

_shuffle = any_of("DepthToSpace", "SpaceToDepth")(x).named("node")
_depth_to_space = DepthToSpace(x).named("node")
_space_to_depth = SpaceToDepth(x).named("node")
_CHANNEL_MULTIPLE = 4


def _get_reshape_and_perm(node: Op) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the rank-6 shape and the permutation by which ONNX defines the DepthToSpace or SpaceToDepth `node`."""
    (n, c, h, w), b = node.input.shape, node.blocksize
    if node.type == "SpaceToDepth":
        return (n, c, h // b, b, w // b, b), (0, 3, 5, 1, 2, 4)
    if node.mode == "CRD":
        return (n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3)
    return (n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2)


def _compute_channel_map(node: Op) -> Array:
    """Return the channel indices of the low-resolution tensor of `node`.

    The array is indexed by the channel of the high-resolution tensor, and by the row and column within a block.
    """
    require(node.input.size, "the tensor is empty")
    is_depth_to_space, block_size = node.type == "DepthToSpace", node.blocksize
    depth_channels = np.arange((node.input if is_depth_to_space else node.output).dim(1))
    return (
        depth_channels.reshape(-1, block_size, block_size)
        if is_depth_to_space and node.mode == "CRD"
        else depth_channels.reshape(block_size, block_size, -1).transpose(2, 0, 1)
    )


@lowering(_shuffle)
def shuffle_as_transpose(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace DepthToSpace or SpaceToDepth by the vendors' pixel shuffle pattern: Reshape, Transpose, Reshape."""
    shape, perm = _get_reshape_and_perm(node)
    return op.reshape(op.transpose(op.reshape(x, shape), perm), node.output.shape)


@lowering(_shuffle)
def shuffle_at_rank_4(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace DepthToSpace or SpaceToDepth by Reshapes and rank-4 Transposes."""
    shape, perm = _get_reshape_and_perm(node)
    return build_rank4_transposes(op, x, IndexMap.identity(shape).transpose(perm).reshape(node.output.shape))


@lowering(_shuffle)
def shuffle_by_smaller_blocks(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Split a DepthToSpace or SpaceToDepth of blocksize p * q into one of p and one of q, and a channel permutation."""
    block_size = node.blocksize
    outer_block = find_smallest_factor(block_size)
    require(outer_block < block_size, "blocksize is prime")
    inner_block = block_size // outer_block
    channel_order = (
        _compute_channel_map(node)
        .reshape(-1, outer_block, inner_block, outer_block, inner_block)
        .transpose(1, 3, 2, 4, 0)
        .ravel()
    )
    if node.type == "DepthToSpace":
        return op.DepthToSpace(
            op.DepthToSpace(select_indices(op, x, 1, channel_order), blocksize=outer_block), blocksize=inner_block
        )
    return select_indices(
        op,
        op.SpaceToDepth(op.SpaceToDepth(x, blocksize=inner_block), blocksize=outer_block),
        1,
        np.argsort(channel_order),
    )


@lowering(_shuffle, requires={"x": FINITE}, spreads_nan=True)
def shuffle_as_conv(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace DepthToSpace by a one-hot ConvTranspose, or SpaceToDepth by a one-hot Conv.

    The kernel size and the stride are the blocksize.
    """
    require(x.is_float, "needs a float input")
    channel_map = _compute_channel_map(node)
    filters = create_one_hot(channel_map.ravel(), channel_map.size).T.reshape(-1, *channel_map.shape)
    convolve = op.ConvTranspose if node.type == "DepthToSpace" else op.Conv
    return convolve(x, filters, strides=[node.blocksize] * 2)


@lowering(_depth_to_space)
def depth_to_space_in_other_mode(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Convert a DepthToSpace between the DCR and CRD modes by permuting its input channels."""
    mode, perm = ("DCR", (1, 2, 0)) if node.mode == "CRD" else ("CRD", (0, 1, 2))
    return op.like(node, select_indices(op, x, 1, _compute_channel_map(node).transpose(perm).ravel()), mode=mode)


@lowering(_depth_to_space)
def depth_to_space_with_spare_channels(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Pad the output channel count of a DepthToSpace to a multiple of 4, and slice off the padding channels."""
    channel_map = _compute_channel_map(node)
    require(len(channel_map) % _CHANNEL_MULTIPLE, "the output channel count is already a multiple of 4")
    padded_map = np.pad(channel_map, [(0, -len(channel_map) % _CHANNEL_MULTIPLE), (0, 0), (0, 0)], "wrap")
    return op.slice(op.like(node, select_indices(op, x, 1, padded_map.ravel()), mode="CRD"), 1, 0, len(channel_map))


@lowering(_space_to_depth)
def space_to_depth_as_slices(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace SpaceToDepth by a Concat of one strided Slice per offset within a block."""
    block_size = node.blocksize
    require(block_size <= 4, "blocksize is above 4, which needs too many Slices")
    slices = [
        op.Slice(x, list(offset), x.shape[2:], [2, 3], [block_size] * 2)
        for offset in np.ndindex(block_size, block_size)
    ]
    return op.concat(slices, 1)
