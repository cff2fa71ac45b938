"""The elementwise operators, which can be applied at any shape."""

from patterns import Op, Tensor
from patterns.semantics.schemas import BROADCASTING, POINTWISE

ELEMENTWISE = (POINTWISE | BROADCASTING) - {"Cast"}


def get_data_operands(node: Op) -> list[Tensor]:
    """Return the inputs of `node` that broadcast against each other, without parameters such as Clip bounds."""
    return node.inputs[:1] if node.type in POINTWISE else node.inputs
