"""Alternatives for convolutions whose constant weights are scaled per channel at run time, as in StyleGAN."""

from typing import NamedTuple

import numpy as np

from patterns import Array, Builder, MatchFailure, Op, Tensor, alternative, any_of, require, var, x
from patterns.ops import Pow, ReduceSum
from patterns.semantics.schemas import RESHAPES

_MAX_DEPTH = 12  # of the nodes between the constant weights and their consumer


class _Factor(NamedTuple):
    """A variable factor. `indices` has, for each element of the product, the flat index of its element of `tensor`."""

    tensor: Tensor
    indices: Array


def _factorize_weights(weights: Tensor, depth: int = 0) -> tuple[Array, list[_Factor]]:
    """Return a constant of the shape of `weights`, and the smaller variable factors that scale it to `weights`."""
    if weights.is_constant:
        return weights.array.astype(np.float64), []
    producer = weights.match_producer("Mul", "Transpose", *RESHAPES)
    if producer is None or depth > _MAX_DEPTH:
        raise MatchFailure(f"{weights.name} is not a product with a constant")
    source, *scales = (
        sorted(producer.inputs, key=lambda each: -each.size) if producer.type == "Mul" else [producer.input]
    )
    constant, factors = _factorize_weights(source, depth + 1)
    for scale in scales:
        if scale.is_constant:
            constant = constant * scale.array
        else:
            factors.append(_Factor(scale, np.arange(scale.size, dtype=np.int32).reshape(scale.shape)))

    def apply_producer(array: Array) -> Array:
        if producer.type == "Mul":
            return np.broadcast_to(array, weights.shape)
        return array.transpose(producer.perm) if producer.type == "Transpose" else array.reshape(weights.shape)

    return apply_producer(constant), [_Factor(tensor, apply_producer(indices)) for tensor, indices in factors]


def _select_elements(op: Builder, factor: Tensor, indices: Array, shape: tuple[int, ...]) -> Tensor:
    """Return the elements of `factor` at the flat `indices`, with `shape`."""
    if not np.array_equal(indices.ravel(), np.arange(factor.size)):
        factor = op.Gather(op.reshape(factor, (1, factor.size)), indices.ravel(), axis=1)
    return op.reshape(factor, shape)


@alternative(any_of("Conv", "ConvTranspose")(x, any_of("Mul", "Transpose", *RESHAPES)(...).shared(), ...).named("conv"))
def scale_activations_instead_of_weights(op: Builder, x: Tensor, conv: Op) -> Tensor:
    """Move the per-channel factors of a convolution's weights to its input and output, so the weights are constant."""
    weights, factors = _factorize_weights(conv.inputs[1])
    require(factors and x.is_float, "needs float weights with a variable factor")
    channel_shape, output_scales = (1, -1, *[1] * (x.rank - 2)), []
    for tensor, indices in factors:
        by_group = indices.reshape(conv.group, -1, weights.shape[1], weights[0, 0].size)
        by_group = by_group if conv.type == "Conv" else by_group.swapaxes(1, 2)  # [group, output, input, tap]
        if (by_group == by_group[:, :, :1, :1]).all():
            output_scales.append(_select_elements(op, tensor, by_group[:, :, 0, 0], channel_shape))
        else:
            require((by_group == by_group[:, :1, :, :1]).all(), f"{tensor.name} is not a factor per channel")
            x = x * _select_elements(op, tensor, by_group[:, 0, :, 0], channel_shape)
    result = op.emit(conv.type, [x, weights], conv.attrs)[0]
    for scale in output_scales:
        result = result * scale
    bias = conv.operand("B")
    return result + op.reshape(bias, channel_shape) if bias else result


_weights = var.weights


@alternative(ReduceSum(Pow(_weights, 2) | _weights * _weights, ...).named("reduction"))
def sum_squared_weights_by_matmul(op: Builder, weights: Tensor, reduction: Op) -> Tensor:
    """Replace the sum of squares of each scaled filter by `scale ** 2 @ sum(constant ** 2)`."""
    constant, factors = _factorize_weights(weights)
    require(len(factors) == 1 and weights.is_float and weights.size, "needs float weights with one variable factor")
    (scale, indices), axes, filter_count = factors[0], reduction.axes, reduction.output.size
    require(axes and filter_count * scale.size <= weights.size, "the matrix would be larger than the weights")
    filters = np.arange(filter_count).reshape([1 if axis in axes else size for axis, size in enumerate(weights.shape)])
    cells = (indices.astype(np.int64) * filter_count + filters).ravel()
    matrix = np.bincount(cells, np.square(constant).ravel(), scale.size * filter_count).reshape(scale.size, -1)
    row = op.reshape(scale, (1, scale.size))
    return op.reshape((row * row) @ matrix, reduction.output.shape)
