"""Lowerings of LayerNormalization and RMSNormalization."""

import math

import numpy as np

from passes.shared.floats import promote_to_float32
from passes.shared.shapes import pad_to_rank
from patterns import FINITE, Builder, Op, Tensor, any_of, lowering, require, var, x
from patterns.ops import LayerNormalization, RMSNormalization

_LAYER_NORM = LayerNormalization(x, var.scale, var.bias.default(None)).named("norm")
_RMS_NORM = RMSNormalization(x, var.scale).named("norm")
_LAYER_OR_RMS_NORM = any_of("LayerNormalization", "RMSNormalization")(x, var.scale, var.bias.default(None)).named(
    "norm"
)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Return `y + bias`, or `y` if `bias` is None or zero."""
    return y if bias is None or (bias.is_constant and not bias.array.any()) else y + bias


def apply_scale_and_bias(y: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """Return `y * scale + bias`, omitting a scale of ones and a bias that is None or zero."""
    return _add_bias(y if scale.is_constant and np.all(scale.array == 1) else y * scale, bias)


def standardize_last_axis(op: Builder, x: Tensor, epsilon: float) -> Tensor:
    """Return the LayerNormalization of `x` over its last axis, with scale 1 and bias 0."""
    return op.LayerNormalization(x, np.ones(x.dim(-1)), np.zeros(x.dim(-1)), axis=-1, epsilon=epsilon)


def _get_normalized_axes(norm: Op) -> list[int]:
    return list(range(norm.axis, norm.input.rank))


@lowering(_LAYER_NORM)
def layer_norm_as_chain(op: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, norm: Op) -> Tensor:
    """Decompose LayerNormalization into the seven-node pattern that importers recognize, then the scale and bias."""
    axes, promoted = _get_normalized_axes(norm), promote_to_float32(op, x)
    require(
        len(axes) == 1 or not x.is_static, "importers would fuse the pattern into a normalization of the last axis only"
    )
    centered = promoted - op.ReduceMean(promoted, axes)
    y = centered / op.Sqrt(op.ReduceMean(op.Pow(centered, 2.0), axes) + norm.epsilon)
    return apply_scale_and_bias(op.cast(y, x.dtype), scale, bias)


@lowering(LayerNormalization(x, var.scale).named("norm"))
def layer_norm_with_bias(op: Builder, x: Tensor, scale: Tensor, norm: Op) -> Tensor:
    """Add a zero bias to a LayerNormalization, for importers that require one."""
    require(len(norm.outputs) == 1, "the node also outputs its statistics")
    return op.like(norm, x, scale, np.zeros(scale.shape))


@lowering(_LAYER_OR_RMS_NORM)
def norm_over_one_axis(op: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, norm: Op) -> Tensor:
    """Merge the normalized axes of a LayerNormalization or RMSNormalization, and apply scale and bias separately.

    Also applies to one axis if the scale or bias is not a constant vector.
    """
    feature_count = math.prod(x.shape[norm.axis :])
    has_vector_parameters = all(tensor.is_constant and tensor.shape == (feature_count,) for tensor in norm.inputs[1:])
    require(
        len(_get_normalized_axes(norm)) > 1 or not has_vector_parameters,
        "the node already has one axis and constant vector parameters",
    )
    require(scale.dtype == x.dtype, "the scale and the input have different types")
    rows = op.reshape(x, (*x.shape[: norm.axis], feature_count))
    if norm.type == "RMSNormalization":
        y = op.RMSNormalization(rows, np.ones(feature_count), axis=-1, epsilon=norm.epsilon)
    else:
        y = standardize_last_axis(op, rows, norm.epsilon)
    return apply_scale_and_bias(op.reshape(y, x.shape), scale, bias)


@lowering(_LAYER_OR_RMS_NORM)
def norm_in_rank_4(op: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, norm: Op) -> Tensor:
    """Apply a last-axis LayerNormalization or RMSNormalization at rank 4, by adding or merging leading axes."""
    require(x.rank != 4 and norm.axis == x.rank - 1, "the input already has rank 4, or several axes are normalized")
    require(scale.rank <= 1 and (bias is None or bias.rank <= 1), "the scale or bias is not a vector")
    *leading, rows, features = pad_to_rank(x.shape, 2)
    nchw = op.reshape(x, (1, math.prod(leading), rows, features))
    return op.reshape(op.like(norm, nchw, axis=3), x.shape)


@lowering(_LAYER_NORM)
def layer_norm_as_rms_norm(op: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, norm: Op) -> Tensor:
    """Replace LayerNormalization by the RMSNormalization of `x - mean(x)`."""
    require(x.dtype.bitwidth >= 32, "the mean would be rounded to 16 bits")
    centered = x - op.ReduceMean(x, _get_normalized_axes(norm))
    return _add_bias(op.RMSNormalization(centered, scale, axis=norm.axis, epsilon=norm.epsilon), bias)


@lowering(_RMS_NORM)
def rms_norm_as_chain(op: Builder, x: Tensor, scale: Tensor, norm: Op) -> Tensor:
    """Replace RMSNormalization by `x / sqrt(mean(x * x) + epsilon) * scale`."""
    promoted = promote_to_float32(op, x)
    y = promoted / op.Sqrt(op.ReduceMean(promoted * promoted, _get_normalized_axes(norm)) + norm.epsilon)
    return apply_scale_and_bias(op.cast(y, scale.dtype), scale, None)


@lowering(_RMS_NORM, requires={"x": FINITE})
def rms_norm_as_layer_norm(op: Builder, x: Tensor, scale: Tensor, norm: Op) -> Tensor:
    """Replace RMSNormalization by the first half of the LayerNormalization of `concat(x, -x)`.

    That tensor has mean 0, and its variance is the mean square of `x`.
    """
    require(
        norm.axis == x.rank - 1 and scale.dtype == x.dtype,
        "several axes are normalized, or the scale has a different type",
    )
    normalized = standardize_last_axis(op, op.concat([x, x * -1], -1), norm.epsilon)
    return apply_scale_and_bias(op.slice(normalized, norm.axis, 0, x.dim(-1)), scale, None)


@lowering(_RMS_NORM, last_resort=True)
def rms_norm_by_l2_norm(op: Builder, x: Tensor, scale: Tensor, norm: Op) -> Tensor:
    """Decompose RMSNormalization with ReduceL2, for targets without Sqrt.

    `sqrt(sum(x * x) + n * epsilon)` is the L2 norm of `x` with the element `sqrt(n * epsilon)` appended.
    """
    require(
        norm.axis == x.rank - 1 and scale.dtype == x.dtype,
        "several axes are normalized, or the scale has a different type",
    )
    require(norm.epsilon >= 0 and x.dtype.bitwidth >= 32, "epsilon is negative, or the L2 norm could overflow 16 bits")
    feature_count = x.dim(-1)
    epsilon_element = op.constant(np.full((*x.shape[:-1], 1), math.sqrt(feature_count * norm.epsilon)), x.dtype)
    return x / op.ReduceL2(op.concat([x, epsilon_element], -1), [-1]) * (scale * math.sqrt(feature_count))
