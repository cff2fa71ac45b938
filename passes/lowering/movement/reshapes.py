"""Lowerings of Reshape and Identity, which move no data."""

from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Identity, Reshape


@lowering(Reshape(x, ...).named("node"))
def reshape_from_rank_4(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Insert an Unsqueeze, after a Flatten if the rank is above 4, so that a Reshape has a rank-4 input."""
    require(x.rank != 4, "the input already has rank 4")
    flattened = op.Flatten(x, axis=1) if x.rank > 4 else x
    return op.reshape(op.Unsqueeze(flattened, list(range(4 - flattened.rank))), node.output.shape)


@lowering(Identity(x))
def identity_as_reshape(op: Builder, x: Tensor) -> Tensor:
    """Replace the Identity that a graph output needs by a Reshape to the same shape."""
    require(x.size and not x.is_constant, "the input is empty or constant")
    return op.Reshape(x, list(x.shape))
