"""Folds BatchNorm and arithmetic with constants into adjacent weights."""

import numpy as np

from passes.shared.coefficients import create_affine_pattern, get_axis_coefficients
from passes.shared.window import CONV
from patterns import Array, Builder, Op, Tensor, const, require, rule, x
from patterns.ops import Conv, ConvTranspose, Gemm, Reshape


def _scale_weights(weights: Array, scale: Array) -> Array:
    """Return `weights * scale`, or fail to match if the product would underflow float16."""
    if (scale == 1).all():
        return weights
    scaled: Array = weights * scale
    if weights.dtype == np.float16 and scaled.any():
        require(np.abs(scaled).max() >= np.finfo(np.float16).tiny, "the product would underflow float16")
    return scaled


def _broadcast_to_grouped_weights(vector: Array, w: Array, group_count: int) -> Array:
    """Reshape the per-channel `vector` to broadcast against `w`, whose axis 1 holds the channels of one group."""
    per_filter = np.repeat(vector.reshape(group_count, -1), len(w) // group_count, axis=0)
    return per_filter.reshape(*w.shape[:2], *[1] * (w.ndim - 2))


_conv_transpose = ConvTranspose(x, const.w, const.b.default(0.0)).named("conv")
_gemm = Gemm(x, const.w, const.b.default(0.0)).named("gemm")


@rule(create_affine_pattern(CONV))
def fold_affine_into_conv(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, affine: Op) -> Tensor:
    """Fold BatchNorm or a per-channel affine transform into the preceding Conv."""
    scale, bias = get_axis_coefficients(affine, 1, len(w))
    return op.like(conv, x, _scale_weights(w, scale.reshape(-1, *[1] * (w.ndim - 1))), b * scale + bias)


@rule(create_affine_pattern(_conv_transpose))
def fold_affine_into_conv_transpose(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, affine: Op) -> Tensor:
    """Fold BatchNorm or a per-channel affine transform into the preceding ConvTranspose.

    Axis 1 of its weights holds the output channels of one group.
    """
    scale, bias = get_axis_coefficients(affine, 1, w.shape[1] * conv.group)
    return op.like(conv, x, _scale_weights(w, _broadcast_to_grouped_weights(scale, w, conv.group)), b * scale + bias)


@rule(create_affine_pattern(_gemm))
def fold_affine_into_gemm(op: Builder, x: Tensor, w: Array, b: Array, gemm: Op, affine: Op) -> Tensor:
    """Fold BatchNorm or a per-feature affine transform into the preceding Gemm."""
    scale, bias = get_axis_coefficients(affine, 1, gemm.output.dim(1))
    weights = _scale_weights(w, gemm.alpha * (scale[:, None] if gemm.transB else scale))
    return op.like(gemm, x, weights, gemm.beta * b * scale + bias, alpha=1.0, beta=1.0)


_matmul = x @ const.w
_linear = _matmul | (_matmul + const.b.default(0.0)).named("biased")


@rule(create_affine_pattern(_linear))
def fold_affine_into_matmul(op: Builder, x: Tensor, w: Array, b: Array, biased: Op | None, affine: Op) -> Tensor:
    """Fold BatchNorm or a per-feature affine transform into the preceding MatMul and its bias."""
    require(biased or affine.type != "Add", "the Add is the bias of the MatMul")
    require(w.ndim == 2, "the weights are not a matrix")
    scale, bias = get_axis_coefficients(affine, -1, w.shape[1])
    require(np.size(b) <= w.shape[1], "the bias has more than one value per feature")
    result, folded_bias = x @ _scale_weights(w, scale), b * scale + bias
    return result + folded_bias if biased or folded_bias.any() else result


@rule(create_affine_pattern(Reshape(_linear, ...).named("reshape")))
def fold_affine_through_reshape(op: Builder, w: Array, reshape: Op, affine: Op) -> Tensor:
    """Move a per-feature affine transform before a Reshape that keeps the last axis, so that it folds into a MatMul."""
    features = reshape.input
    require(
        w.ndim == 2 and reshape.output.dim(-1) == w.shape[1],
        "the Reshape changes the last axis, or the weights are not a matrix",
    )
    scale, bias = get_axis_coefficients(affine, -1, w.shape[1])
    return op.like(reshape, features * scale + bias)


_affine_input = create_affine_pattern(x)


@rule(Conv(_affine_input, const.w, const.b.default(0.0)).named("conv"))
def fold_affine_before_conv(op: Builder, x: Tensor, w: Array, b: Array, conv: Op, affine: Op) -> Tensor:
    """Fold a per-channel affine transform into the following Conv. A bias folds only if the Conv has no padding."""
    scale, bias = get_axis_coefficients(affine, 1, w.shape[1] * conv.group)
    require(not bias.any() or (conv.pads and not any(conv.pads)), "the bias would also apply to the padding")
    folded_bias = (
        b + (w * _broadcast_to_grouped_weights(bias, w, conv.group)).reshape(len(w), -1).sum(1) if bias.any() else None
    )
    return op.like(
        conv,
        x,
        _scale_weights(w, _broadcast_to_grouped_weights(scale, w, conv.group)),
        *([] if folded_bias is None else [folded_bias]),
    )


@rule(ConvTranspose(_affine_input, const.w, ...).named("conv"))
def fold_scale_before_conv_transpose(op: Builder, x: Tensor, w: Array, conv: Op, affine: Op) -> Tensor:
    """Fold a per-channel scale into the following ConvTranspose."""
    scale, bias = get_axis_coefficients(affine, 1, len(w))
    require(not bias.any(), "a bias would reach each output through a different number of taps")
    return op.like(conv, x, _scale_weights(w, scale.reshape(-1, *[1] * (w.ndim - 1))))


@rule(Gemm(_affine_input, const.w, const.b.default(0.0), transA=0).named("gemm"))
def fold_affine_before_gemm(op: Builder, x: Tensor, w: Array, b: Array, gemm: Op, affine: Op) -> Tensor:
    """Fold a per-feature affine transform into the following Gemm."""
    matrix = w.T if gemm.transB else w
    scale, bias = get_axis_coefficients(affine, 1, len(matrix))
    weights = _scale_weights(w, scale if gemm.transB else scale[:, None])
    return op.like(gemm, x, weights, gemm.beta * b + gemm.alpha * (bias @ matrix), beta=1.0)


@rule(_affine_input @ const.w)
def fold_affine_before_matmul(op: Builder, x: Tensor, w: Array, affine: Op) -> Tensor:
    """Fold a per-feature affine transform into the following MatMul."""
    require(
        w.ndim == 2 and not x.match_producer("MatMul"),
        "the weights are not a matrix, or the affine node belongs to a preceding MatMul",
    )
    scale, bias = get_axis_coefficients(affine, -1, len(w))
    result = x @ _scale_weights(w, scale[:, None])
    return result + bias @ w if bias.any() else result


@rule(x * const.first * const.second)
def merge_scales(op: Builder, x: Tensor, first: Array, second: Array) -> Tensor:
    """Merge two consecutive multiplications by constants into one."""
    broadcast = np.broadcast(first, second)
    require(broadcast.size <= max(first.size, second.size), "the product is larger than its factors")
    return x * _scale_weights(
        np.broadcast_to(first, broadcast.shape), second.astype(np.float64) if x.is_float else second
    )
