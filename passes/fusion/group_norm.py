"""Fuses GroupNormalization from the Reshape, InstanceNormalization and Reshape that exporters emit."""

import numpy as np

from passes.shared.coefficients import create_affine_pattern, get_axis_coefficients
from patterns import Array, Builder, Op, Tensor, const, require, rule, x
from patterns.ops import GroupNormalization, InstanceNormalization, Reshape

_instance_norm_of_groups = InstanceNormalization(Reshape(x, ...), const.scale, const.bias).named("norm")


@rule(Reshape(_instance_norm_of_groups, ...).named("reshape"))
def fuse_group_norm(op: Builder, x: Tensor, scale: Array, bias: Array, norm: Op, reshape: Op) -> Tensor:
    """Fuse a Reshape to one channel per group, InstanceNorm and the inverse Reshape into GroupNormalization."""
    require(x.rank > 2 and reshape.output.shape == x.shape, "the final Reshape does not restore the input shape")
    require(x.size, "the tensor is empty")
    batch, group_count = norm.input.shape[:2]
    require(
        batch == x.dim(0) and x.dim(1) % group_count == 0,
        "the InstanceNormalization channels are not groups of channels of the input",
    )
    scale, bias = (np.repeat(vector, x.dim(1) // group_count) for vector in (scale, bias))
    return op.GroupNormalization(x, scale, bias, num_groups=group_count, epsilon=norm.epsilon)


@rule(create_affine_pattern(GroupNormalization(x, const.scale, const.bias).named("norm")))
def fold_affine_into_group_norm(op: Builder, x: Tensor, scale: Array, bias: Array, norm: Op, affine: Op) -> Tensor:
    """Fold a constant per-channel scale or bias into the preceding GroupNormalization."""
    affine_scale, affine_bias = get_axis_coefficients(affine, 1, len(scale))
    return op.like(norm, x, scale * affine_scale, bias * affine_scale + affine_bias)
