"""Fuses LayerNormalization and RMSNormalization from the decompositions that exporters emit."""

import numpy as np

from passes.shared.coefficients import create_affine_pattern, get_coefficients
from passes.shared.floats import require_single_precision
from passes.shared.shapes import invert_permutation
from patterns import Array, Builder, Op, Pattern, Tensor, any_of, const, require, rule, var, x
from patterns.ops import BatchNormalization, Clip, Max, Reciprocal, ReduceMean, ReduceSumSquare, Relu, Sqrt, Transpose
from patterns.semantics.schemas import RESHAPES


def _create_square_pattern(value: Pattern) -> Pattern:
    return value**2 | value * value


def _create_rsqrt_pattern(value: Pattern) -> Pattern:
    return Reciprocal(Sqrt(value)) | 1 / Sqrt(value) | value**-0.5


def _create_divide_by_sqrt_pattern(numerator: Pattern, value: Pattern) -> Pattern:
    return numerator / (Sqrt(value) | value**0.5) | numerator * _create_rsqrt_pattern(value)


_mean = ReduceMean(x, ..., keepdims=1).named("mean")
_centered = x - _mean
_second_moment = ReduceMean(_create_square_pattern(x), ..., keepdims=1).named("second_moment")
_variance_from_moments = _second_moment - _create_square_pattern(_mean)
_variance = (
    ReduceMean(_create_square_pattern(_centered), ..., keepdims=1).named("second_moment")
    | _variance_from_moments
    | Clip(_variance_from_moments, 0)
    | Relu(_variance_from_moments)
    | Max(_variance_from_moments, 0)
)


def _build_norm(
    op: Builder, x: Tensor, axes: tuple[int, ...], epsilon: float, *, subtracts_mean: bool = True
) -> Tensor:
    """Build a LayerNorm of `x` over `axes`, or an RMSNorm unless `subtracts_mean`, with scale 1 and bias 0.

    ONNX normalizes only trailing axes, so other axes are transposed to the end and back.
    """
    require_single_precision(x)
    require(axes and all(map(x.dim, axes)), "the normalized axes are unknown or empty")
    order = [axis for axis in range(x.rank) if axis not in axes] + list(axes)
    transposed, ones, first_axis = op.transpose(x, order), np.ones([x.dim(axis) for axis in axes]), x.rank - len(axes)
    if subtracts_mean:
        result = op.LayerNormalization(transposed, ones, 0 * ones, axis=first_axis, epsilon=epsilon)
    else:
        result = op.RMSNormalization(transposed, ones, axis=first_axis, epsilon=epsilon)
    return op.transpose(result, invert_permutation(order))


def _get_scalar(constant: Array, x: Tensor) -> float:
    """Return the only element of `constant`, which must not increase the rank of `x` by broadcasting."""
    require(constant.size == 1 and constant.ndim <= x.rank, "the constant is not a scalar")
    return float(constant.flat[0])


@rule(_create_divide_by_sqrt_pattern(_centered, _variance + const.epsilon))
def fuse_layer_norm(op: Builder, x: Tensor, mean: Op, second_moment: Op, epsilon: Array) -> Tensor:
    """Fuse `(x - mean) / sqrt(variance + epsilon)`, over any axes, into LayerNormalization."""
    require(mean.axes == second_moment.axes, "the mean and the variance are over different axes")
    return _build_norm(op, x, mean.axes, _get_scalar(epsilon, x))


_inverse_std = _create_rsqrt_pattern(_variance + const.epsilon)


def _create_distributed_norm_pattern(scale: Pattern) -> Pattern:
    """Return the pattern of `(x - mean) * scale`, also in the expanded form `x * scale + (beta - mean * scale)`."""
    return x * scale + (const.beta.default(0.0) - _mean * scale | any_of("Neg")(_mean) * scale) | _centered * scale


# Use one pattern per scale: an alternation inside the scale would match independently for x and for the mean.
@rule(
    _create_distributed_norm_pattern(_inverse_std * const.gamma.default(1.0))
    | _create_distributed_norm_pattern(_inverse_std)
)
def fuse_distributed_layer_norm(
    op: Builder, x: Tensor, mean: Op, second_moment: Op, epsilon: Array, gamma: Array, beta: Array
) -> Tensor:
    """Fuse the TensorFlow and Flax decomposition `x * scale + (beta - mean * scale)` into LayerNormalization.

    Here `scale` is gamma divided by the standard deviation.
    """
    require(mean.axes == second_moment.axes, "the mean and the variance are over different axes")
    return _build_norm(op, x, mean.axes, _get_scalar(epsilon, x)) * gamma + beta


_any_reshape = any_of(*RESHAPES)
_sum_of_squares = ReduceSumSquare(_centered, ...).named("second_moment") / const.count


@rule(
    BatchNormalization(
        x,
        const.gamma,
        const.beta,
        _any_reshape(_mean, ...),
        _sum_of_squares | _any_reshape(_sum_of_squares, ...),
        training_mode=0,
    ).named("norm")
)
def fuse_batch_statistics_layer_norm(
    op: Builder, x: Tensor, mean: Op, second_moment: Op, count: Array, gamma: Array, beta: Array, norm: Op
) -> Tensor:
    """Fuse the Keras decomposition of LayerNorm: a BatchNorm by its input's own statistics, one channel per row."""
    require(mean.axes == second_moment.axes == (0, *range(2, x.rank)), "the statistics are not per channel")
    require(_get_scalar(count, x) == x.size // x.dim(1), "the variance divisor is not the element count per channel")
    parameter_shape = (-1, *[1] * (x.rank - 2))
    return _build_norm(op, x, mean.axes, norm.epsilon) * gamma.reshape(parameter_shape) + beta.reshape(parameter_shape)


@rule(
    _create_divide_by_sqrt_pattern(
        x, ReduceMean(_create_square_pattern(x), ..., keepdims=1).named("second_moment") + const.epsilon
    )
)
def fuse_rms_norm(op: Builder, x: Tensor, second_moment: Op, epsilon: Array) -> Tensor:
    """Fuse `x / sqrt(mean(x * x) + epsilon)`, over any axes, into RMSNormalization."""
    return _build_norm(op, x, second_moment.axes, _get_scalar(epsilon, x), subtracts_mean=False)


_norm = any_of("LayerNormalization", "RMSNormalization")(var.y, const.scale, const.bias.default(0.0)).named("norm")


@rule(create_affine_pattern(_norm | Transpose(_norm).named("transpose")))
def fold_affine_into_norm(
    op: Builder, y: Tensor, scale: Array, bias: Array, norm: Op, transpose: Op | None, affine: Op
) -> Tensor:
    """Fold a constant scale or bias along the normalized axes into the preceding LayerNorm or RMSNorm."""
    order = invert_permutation(transpose.perm) if transpose else range(y.rank)
    affine_scale, affine_bias = (np.transpose(array, order) for array in get_coefficients(affine))
    leading_sizes = affine_scale.shape[: norm.axis] + affine_bias.shape[: norm.axis]
    require(set(leading_sizes) <= {1}, "the affine transform varies along an axis that is not normalized")
    require(
        np.ndim(scale) <= y.rank - norm.axis >= np.ndim(bias),
        "the norm's scale or bias varies along an axis that is not normalized",
    )
    shape = [y.dim(axis) for axis in range(norm.axis, y.rank)]
    affine_scale, affine_bias = (
        np.broadcast_to(array.reshape(array.shape[norm.axis :]), shape) for array in (affine_scale, affine_bias)
    )
    if norm.type == "RMSNormalization":
        require(not affine_bias.any(), "RMSNorm has no bias")
        result = op.like(norm, y, scale * affine_scale)
    else:
        result = op.like(norm, y, scale * affine_scale, bias * affine_scale + affine_bias)
    return op.like(transpose, result) if transpose else result
