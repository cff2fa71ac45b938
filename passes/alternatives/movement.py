"""Alternatives for data movement across several nodes, which avoid tensors that a target does not support."""

from passes.lowering.movement.transposes import build_rank4_transposes
from passes.shared.index_map import find_movement_chain
from passes.shared.shapes import pad_to_rank
from patterns import Builder, Op, Tensor, alternative, any_of, require, var, x
from patterns.ops import GatherElements, Reshape, Transpose


@alternative(Reshape(Transpose(x), ...).named("last") | Transpose(x).named("last"))
def rearrange_at_rank_4(op: Builder, last: Op) -> Tensor:
    """Rebuild a chain of Reshapes and Transposes without intermediate tensors above rank 4."""
    continues = last.type == "Transpose" and last.output.has_one_consumer and last.output.consumers[0].type == "Reshape"
    require(not continues, "the chain continues with a Reshape")
    chain = find_movement_chain(last)
    require(any(step.input.rank > 4 for step in chain.nodes), "no node of the chain has an input above rank 4")
    return build_rank4_transposes(op, chain.source, chain.index_map)


@alternative(GatherElements(x, any_of("Expand", "Tile")(var.indices, ...).shared()).named("gather"))
def gather_by_unrepeated_indices(op: Builder, x: Tensor, indices: Tensor, gather: Op) -> Tensor:
    """Replace a GatherElements whose indices repeat along all other axes by a Gather."""
    axis, shape = gather.axis, gather.output.shape
    indices_shape = pad_to_rank(indices.shape, x.rank)
    require(indices_shape[axis] == shape[axis] == indices.size, "the indices vary along another axis")
    require(
        all(x.dim(other) == shape[other] for other in range(x.rank) if other != axis),
        "the output is smaller than the input along another axis",
    )
    return op.Gather(x, op.reshape(indices, [indices.size]), axis=axis)
