"""Lowering of a continuous Shrink (soft thresholding) without comparisons."""

from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Shrink


@lowering(Shrink(x).named("node"))
def soft_shrink_as_clip(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a Shrink whose bias equals lambd by `x - clip(x, -lambd, lambd)`."""
    require(x.is_float and node.bias == node.lambd >= 0, "needs a float input and bias == lambd >= 0")
    return x - op.Clip(x, -node.lambd, node.lambd)
