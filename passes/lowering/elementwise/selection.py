"""Lowering of Where to arithmetic on a mask of zeros and ones."""

from passes.shared.masks import blend_by_mask
from patterns import Builder, Tensor, lowering, var
from patterns.ops import Where


@lowering(Where(var.condition, var.if_true, var.if_false), spreads_nan=True)
def where_as_arithmetic(op: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Replace Where by `if_true * mask + if_false * (1 - mask)`.

    With a constant mask, a constant branch is selected at compile time and added, so an infinity in it causes no NaN.
    """
    return blend_by_mask(op, op.cast(condition, if_true.dtype), if_true, if_false)
