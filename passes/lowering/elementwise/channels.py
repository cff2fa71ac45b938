"""Lowerings of arithmetic with a constant to operators that have one weight per channel."""

import numpy as np

from passes.shared.coefficients import create_affine_pattern, get_channel_coefficients
from passes.shared.window import build_pointwise_conv
from patterns import Array, Builder, Op, Tensor, any_of, const, lowering, require, x

_with_constant = any_of("Add", "Mul")(x, const.k).named("node")


@lowering(_with_constant)
def scalar_as_channel_vector(op: Builder, x: Tensor, k: Array, node: Op) -> Tensor:
    """Broadcast the scalar constant of an Add or Mul to one value per channel."""
    require(k.size == 1 and x.rank == 4 >= k.ndim, "needs an NCHW tensor and a scalar constant")
    require(k.shape != (shape := (1, x.dim(1), 1, 1)), "the constant already has one value per channel")
    return op.like(node, x, np.full(shape, k.flat[0]))


@lowering(_with_constant)
def arithmetic_as_batch_norm(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace a per-channel Add or Mul by a BatchNormalization whose variance and epsilon sum to exactly 1."""
    scale, bias = get_channel_coefficients(node)
    epsilon = 2.0**-10
    return op.BatchNormalization(x, scale, bias, 0 * scale, np.full(len(scale), 1 - epsilon), epsilon=epsilon)


@lowering(create_affine_pattern(x))
def affine_as_depthwise_conv(op: Builder, x: Tensor, affine: Op) -> Tensor:
    """Replace a BatchNormalization, or a per-channel scale or bias, by a 1x1 depthwise Conv."""
    scale, bias = get_channel_coefficients(affine)
    return build_pointwise_conv(op, x, scale[:, None], bias)
