"""Removes optional outputs that nothing uses."""

from patterns import Builder, Op, Tensor, rule, x
from patterns.ops import MaxPool


@rule(MaxPool(x).where(lambda pool: len(pool.node.outputs) > 1).named("pool"))
def remove_unused_pool_indices(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Remove the unused indices of a MaxPool. An importer may reject the node if it merely declares them."""
    return op.MaxPool(x, **pool.attrs)
