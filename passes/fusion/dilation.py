"""Fuses TensorFlow's decomposition of a dilated convolution: SpaceToBatch, Conv and BatchToSpace."""

from passes.shared.index_map import IndexMap, find_movement_chain
from patterns import Builder, MatchFailure, Op, Tensor, any_of, require, rule, x
from patterns.ops import DepthToSpace

_SWAP_BATCH_AND_CHANNELS = (1, 0, 2, 3)


def _match_swapped_producer(tensor: Tensor, op_type: str) -> Op:
    """Return the `op_type` node whose output, with the batch and channel axes swapped, is `tensor`."""
    if movement := tensor.match_producer("Reshape", "Transpose"):
        chain = find_movement_chain(movement)
        producer = chain.source.match_producer(op_type)
        if producer and chain.source.rank == 4 and chain.source.has_one_consumer and tensor.has_one_consumer:
            require(
                chain.index_map == IndexMap.identity(chain.source.shape).transpose(_SWAP_BATCH_AND_CHANNELS),
                f"the data movement after the {op_type} does not swap the batch and channel axes",
            )
            return producer
    raise MatchFailure(f"{tensor.name} is not the transposed output of a {op_type} without other consumers")


@rule(any_of("Reshape", "Transpose")(DepthToSpace(x).named("merge"), ...).named("last"))
def fuse_space_to_batch_conv(op: Builder, x: Tensor, merge: Op, last: Op) -> Tensor:
    """Replace a Conv between SpaceToBatch and BatchToSpace by a dilated Conv.

    Converters write those as SpaceToDepth and DepthToSpace on a tensor whose channel axis holds the batch.
    """
    conv = _match_swapped_producer(x, "Conv")
    split, block_size = _match_swapped_producer(conv.input, "SpaceToDepth"), merge.blocksize
    require(split.blocksize == block_size, "the block sizes differ")
    require(merge.mode == "DCR" or split.input.dim(1) == 1, "DepthToSpace orders the batch differently")
    require(conv.strides == (1, 1) and conv.auto_pad == "NOTSET", "the Conv has a stride, or implicit pads")
    source, pads = split.input, [pad * block_size for pad in conv.pads]
    pad = source.match_producer("Pad")
    if pad and pad.mode == "constant" and pad.constant_value in (None, 0) and pad.axes is None:
        sizes = pad.pads
        if min(sizes) >= 0 and not any(sizes[:2] + sizes[4:6]):
            source, pads = pad.input, [first + second for first, second in zip(pads, sizes[2:4] + sizes[6:])]
    dilations = [dilation * block_size for dilation in conv.dilations]
    dilated = op.like(conv, op.transpose(source, _SWAP_BATCH_AND_CHANNELS), dilations=dilations, pads=pads)
    if last.type == "Transpose":
        return op.transpose(dilated, [_SWAP_BATCH_AND_CHANNELS[axis] for axis in last.perm])
    return op.like(last, op.transpose(dilated, _SWAP_BATCH_AND_CHANNELS))
