"""Finds the consumers of a match, for rules that also replace nodes outside their pattern."""

from patterns import Op, Tensor, require
from patterns.graph.ir_compat import count_uses

_MAX_CONSUMER_COUNT = 16


def get_rewritable_consumers(x: Tensor, root: Op) -> list[Op]:
    """Return the consumers of `x` that are not frozen and are in the same graph as the matched node `root`.

    Fails to match if `x` has many consumers, which keeps compile time linear.
    """
    require(count_uses(x.value) <= _MAX_CONSUMER_COUNT, f"the tensor has more than {_MAX_CONSUMER_COUNT} consumers")
    return [consumer for consumer in x.consumers if consumer.node.graph is root.node.graph and not consumer.is_frozen]


def find_sole_consumer(node: Op, *op_types: str) -> Op | None:
    """Return the only consumer of `node` if it has one of `op_types` and `node` produces its first input, else None."""
    consumers = get_rewritable_consumers(node.output, node) if node.output.has_one_consumer else []
    return next(
        (consumer for consumer in consumers if consumer.type in op_types and consumer.input == node.output), None
    )
