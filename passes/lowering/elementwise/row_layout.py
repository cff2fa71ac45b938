"""Lowering of elementwise operators and Concat to the (N, C, 1, L) layout of lowered 1-D Convs and pools."""

from passes.shared.elementwise import ELEMENTWISE, get_data_operands
from passes.shared.shapes import pad_to_rank
from patterns import Builder, Op, Tensor, any_of, lowering, require, x


def _insert_unit_height(op: Builder, operand: Tensor) -> Tensor:
    """Return `operand`, which broadcasts to (N, C, L), reshaped to (N, C, 1, L). A constant scalar is unchanged."""
    batch, channels, length = pad_to_rank(operand.shape, 3)
    return operand if operand.is_constant and not operand.rank else op.reshape(operand, (batch, channels, 1, length))


@lowering(any_of("Concat", *ELEMENTWISE)(x, ...).named("node"))
def elementwise_over_one_row(op: Builder, node: Op) -> Tensor:
    """Apply a rank-3 elementwise operator or Concat to (N, C, 1, L) views of its operands.

    The Reshapes then cancel against those of an adjacent 1-D Conv or pool.
    """
    require(node.output.rank == 3, "the output rank is not 3")
    operands = get_data_operands(node)
    attributes = {"axis": (0, 1, 3)[node.axis]} if node.type == "Concat" else {}
    return op.reshape(
        op.like(node, *[_insert_unit_height(op, operand) for operand in operands], **attributes), node.output.shape
    )
