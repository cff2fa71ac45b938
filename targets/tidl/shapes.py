"""TIDL's 6-D tensor shapes, right-aligned: batch, dim1, dim2, channel, height, width."""

from patterns import Op, Tensor
from targets.limits import at_most, measure

TIDL_RANK = 6
BATCH, CHANNEL, HEIGHT, WIDTH = -6, -3, -2, -1


def get_6d_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of `tensor`, padded to rank 6 with leading ones."""
    return (1,) * (TIDL_RANK - tensor.rank) + tensor.shape


def get_effective_rank(tensor: Tensor) -> int:
    """Return the rank of `tensor` without leading ones: its "non-singleton dimensions" in TI's manuals."""
    return next((tensor.rank - axis for axis, size in enumerate(tensor.shape) if size != 1), 0)


def get_non_unit_axes(tensor: Tensor) -> set[int]:
    """Return the axes of `tensor` whose size is not 1, as negative indices."""
    return {axis - tensor.rank for axis, size in enumerate(tensor.shape) if size != 1}


def is_per_channel(tensor: Tensor) -> bool:
    """Return whether `tensor` has one element, or one for each channel."""
    return get_non_unit_axes(tensor) <= {CHANNEL}


def get_broadcast_axes(op: Op, operand: Tensor) -> set[int]:
    """Return the axes along which `op` broadcasts `operand`, as negative indices."""
    return get_non_unit_axes(op.output) - get_non_unit_axes(operand)


effective_rank_at_most_4 = measure("rank without leading ones", lambda op: get_effective_rank(op.input), at_most(4))
