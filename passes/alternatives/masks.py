"""Alternative for a Where whose condition is computed at run time."""

from passes.shared.masks import blend_by_mask, build_mask_for_data
from patterns import Builder, Tensor, alternative, require, var
from patterns.ops import Where


@alternative(Where(var.condition, var.if_true, var.if_false))
def where_with_indicator(op: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Convert a Where and the logic of its condition to arithmetic, so that at most a Cast runs on the host."""
    require(not condition.is_constant, "the mask is constant")
    data, producer = max(if_true, if_false, key=lambda branch: branch.size), condition.producer
    compares_data = producer and producer.inputs and producer.input.is_float and condition.size >= data.size
    require(not compares_data, "the comparison already transfers the data to the host")
    return blend_by_mask(op, build_mask_for_data(op, condition, data), if_true, if_false)
