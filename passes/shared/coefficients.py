"""Matches BatchNormalization and arithmetic with a constant as one affine transform, `x * scale + bias`."""

import numpy as np

from passes.shared.shapes import can_broadcast_to
from patterns import Array, Op, Pattern, any_of, const, require
from patterns.ops import BatchNormalization


def create_affine_pattern(inner: Pattern) -> Pattern:
    """Return a pattern for `inner` scaled or offset by constants. It captures that node as `affine`."""
    statistics = const.norm_scale, const.norm_shift, const.norm_mean, const.norm_variance
    return (
        any_of("Add", "Sub", "Mul", "Div")(inner, const.k).named("affine")
        | (const.k - inner).named("affine")
        | BatchNormalization(inner, *statistics, training_mode=0).named("affine")
    )


def get_coefficients(affine: Op) -> tuple[Array, Array]:
    """Return the scale and bias of the matched `affine` node, in float64 and at the rank of its output."""
    data = affine.inputs[1] if affine.input.is_constant else affine.input
    require(data.is_float and not data.is_constant, "needs a variable float tensor")
    constants = [tensor.array.astype(np.float64) for tensor in affine.inputs if tensor != data]
    with np.errstate(all="ignore"):
        if affine.type == "BatchNormalization":
            gamma, beta, mean, variance = (array.reshape(-1, *[1] * (data.rank - 2)) for array in constants)
            scale = gamma / np.sqrt(variance + affine.epsilon)
            bias = beta - mean * scale
        else:
            (k,) = constants
            sign = -1.0 if affine.type == "Sub" and affine.input.is_constant else 1.0
            coefficients_by_type = {"Add": (1.0, k), "Sub": (sign, -sign * k), "Mul": (k, 0.0), "Div": (1 / k, 0.0)}
            scale, bias = map(np.asarray, coefficients_by_type[affine.type])
    require(
        can_broadcast_to(scale.shape, data) and can_broadcast_to(bias.shape, data), "the constant broadcasts the tensor"
    )
    require(np.isfinite(scale).all() and np.isfinite(bias).all(), "a coefficient is not finite")
    return np.array(scale, ndmin=data.rank), np.array(bias, ndmin=data.rank)


def get_axis_coefficients(affine: Op, axis: int, size: int) -> tuple[Array, Array]:
    """Return the scale and bias of `affine` as vectors of `size`. Fail to match unless they vary only along `axis`."""
    scale, bias = get_coefficients(affine)
    require(all(array.size == array.shape[axis] for array in (scale, bias)), "the constant varies along another axis")
    return np.broadcast_to(scale.ravel(), size), np.broadcast_to(bias.ravel(), size)


def get_channel_coefficients(affine: Op) -> tuple[Array, Array]:
    """Return the per-channel scale and bias of the matched `affine` node, whose output must be NCHW."""
    require(affine.output.rank == 4, "the output rank is not 4")
    return get_axis_coefficients(affine, 1, affine.output.dim(1))
