"""Removes the Transposes around a chain of nodes, as converters from NHWC leave them."""

from passes.shared.elementwise import ELEMENTWISE, get_data_operands
from passes.shared.shapes import invert_permutation, pad_to_rank
from patterns import Builder, MatchFailure, Op, Tensor, any_of, require, rule
from patterns.ops import Transpose

_CHAIN_OPS = sorted(ELEMENTWISE | {"Slice"})
_MAX_CHAIN_LENGTH = 8


def _build_transposed(op: Builder, tensor: Tensor, perm: tuple[int, ...], depth: int = 0) -> Tensor:
    """Return `tensor` transposed by `perm`, by moving the Transpose up to constants and to inverse Transposes."""
    if tensor.is_constant:
        return (
            tensor if tensor.rank == 0 else op.transpose(op.reshape(tensor, pad_to_rank(tensor.shape, len(perm))), perm)
        )
    inverse, producer = invert_permutation(perm), tensor.match_producer("Transpose", *_CHAIN_OPS)
    if producer and producer.type == "Transpose":
        require(list(producer.perm) == inverse, "the Transposes do not cancel")
        return producer.input
    if producer is None or depth > _MAX_CHAIN_LENGTH or not tensor.has_one_consumer or tensor.rank != len(perm):
        raise MatchFailure(f"{tensor.name} is shared, or is not an elementwise function or Slice of a Transpose")
    if producer.type == "Slice":
        source = _build_transposed(op, producer.input, perm, depth + 1)
        return op.like(producer, source, axes=[inverse[axis] for axis in producer.axes])
    return op.like(producer, *(_build_transposed(op, each, perm, depth + 1) for each in get_data_operands(producer)))


@rule(Transpose(any_of(*_CHAIN_OPS)(...)).named("last"))
def cancel_transposes_around_chain(op: Builder, last: Op) -> Tensor:
    """Apply the elementwise nodes and Slices between two inverse Transposes in the outer layout."""
    return _build_transposed(op, last.input, last.perm)
