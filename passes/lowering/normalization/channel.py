"""Lowerings of normalizations with a per-channel scale and bias: BatchNorm, InstanceNorm and GroupNorm."""

import math

import numpy as np

from passes.lowering.normalization.layer import apply_scale_and_bias, standardize_last_axis
from passes.shared.coefficients import get_coefficients
from passes.shared.window import build_pointwise_conv
from patterns import Builder, Op, Tensor, any_of, const, lowering, require, var, x
from patterns.ops import BatchNormalization, GroupNormalization

_BATCH_NORM = BatchNormalization(x, const.scale, const.bias, const.mean, const.variance, training_mode=0).named("norm")
_GROUP_OR_INSTANCE_NORM = any_of("GroupNormalization", "InstanceNormalization")(x, var.scale, var.bias).named("norm")


@lowering(BatchNormalization(x, ..., training_mode=0).named("norm"))
def batch_norm_in_rank_4(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Apply a BatchNormalization to a rank-4 view of its input."""
    require(x.rank > 1 and x.rank != 4, "the input already has rank 4, or has no channel axis")
    nchw = op.reshape(x, (*x.shape[:2], math.prod(x.shape[2:-1]), math.prod(x.shape[2:][-1:])))
    return op.reshape(op.like(norm, nchw), x.shape)


@lowering(_BATCH_NORM)
def batch_norm_as_arithmetic(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Replace BatchNormalization by `x * scale + bias`."""
    scale, bias = get_coefficients(norm)
    return x * scale + bias


def _get_group_count(norm: Op) -> int:
    """Return the group count of `norm`. An InstanceNormalization has one group per channel."""
    require(0 not in norm.input.dims, "the tensor is empty")
    group_count: int = norm.attrs.get("num_groups") or norm.input.dim(1)
    require(norm.input.dim(1) % group_count == 0, "num_groups does not divide the channel count")
    return group_count


def _apply_channel_affine(op: Builder, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Return `y * scale + bias`, where the vectors `scale` and `bias` have one element per channel."""
    shape = (1, y.dim(1), *[1] * (y.rank - 2))
    return apply_scale_and_bias(y, op.reshape(scale, shape), op.reshape(bias, shape))


@lowering(GroupNormalization(x, var.scale, var.bias).named("norm"))
def group_norm_as_instance_norm(op: Builder, x: Tensor, scale: Tensor, bias: Tensor, norm: Op) -> Tensor:
    """Replace GroupNormalization by an InstanceNormalization with one channel per group, as exporters do."""
    group_count = _get_group_count(norm)
    rows = op.Reshape(x, [0, group_count, -1])
    y = op.InstanceNormalization(rows, np.ones(group_count), np.zeros(group_count), epsilon=norm.epsilon)
    return _apply_channel_affine(op, op.Reshape(y, x.shape if x.is_static else op.Shape(x)), scale, bias)


@lowering(_GROUP_OR_INSTANCE_NORM)
def group_norm_as_layer_norm(op: Builder, x: Tensor, scale: Tensor, bias: Tensor, norm: Op) -> Tensor:
    """Replace GroupNormalization or InstanceNormalization by a LayerNormalization with one row per group."""
    group_count = _get_group_count(norm)
    rows = op.reshape(x, (1, x.dim(0), group_count, math.prod(x.shape[1:]) // group_count))
    return _apply_channel_affine(op, op.reshape(standardize_last_axis(op, rows, norm.epsilon), x.shape), scale, bias)


@lowering(_GROUP_OR_INSTANCE_NORM)
def group_norm_by_pooling(op: Builder, x: Tensor, scale: Tensor, bias: Tensor, norm: Op) -> Tensor:
    """Decompose GroupNormalization or InstanceNormalization without a Reshape.

    GlobalAveragePool computes the mean of each channel, and a grouped 1x1 Conv averages these within each group.
    """
    require(
        x.rank == 4 and x.dtype.bitwidth >= 32,
        "needs an NCHW tensor of at least 32 bits, so that squares do not overflow",
    )
    channel_count = x.dim(1)
    group_size = channel_count // _get_group_count(norm)

    def build_group_mean(values: Tensor, factor: float, offset: float) -> Tensor:
        return build_pointwise_conv(
            op, op.GlobalAveragePool(values), np.full((channel_count, group_size), factor / group_size), offset
        )

    centered = x + build_group_mean(x, -1.0, 0.0)
    return _apply_channel_affine(
        op, centered / op.Sqrt(build_group_mean(centered * centered, 1.0, norm.epsilon)), scale, bias
    )
