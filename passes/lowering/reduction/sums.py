"""Lowerings of sums, means and cumulative sums to MatMul, Conv and pools."""

import math

import numpy as np

from passes.lowering.reduction.axes import get_reduced_axes, make_axes_adjacent
from passes.shared.selection import multiply_along
from passes.shared.shapes import replace_size
from passes.shared.window import build_pointwise_conv
from patterns import FINITE, Builder, Op, Tensor, any_of, const, lowering, require, x
from patterns.ops import CumSum, ReduceSum

_LINEAR_REDUCTION = any_of("ReduceMean", "ReduceSum")(x, ...).named("reduction")
_MAX_CUMSUM_LENGTH = 2048


def _count_reduced_elements(reduction: Op) -> int:
    """Return the number of input elements per output element of the float `reduction`."""
    require(reduction.input.is_float, "needs floats")
    return math.prod(reduction.input.dim(axis) for axis in get_reduced_axes(reduction))


def _get_element_weight(reduction: Op) -> float:
    """Return the weight of each input element in `reduction`: 1 / n for ReduceMean, and 1 for ReduceSum."""
    reduced_size = _count_reduced_elements(reduction)
    require(reduced_size < 1 << 14 or reduction.input.dtype.bitwidth > 16, "the weight would underflow")
    return 1 / reduced_size if reduction.type == "ReduceMean" else 1.0


@lowering(ReduceSum(x, ...).named("reduction"))
def sum_as_mean(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceSum by ReduceMean times the number of reduced elements."""
    return op.ReduceMean(x, get_reduced_axes(reduction), keepdims=reduction.keepdims) * _count_reduced_elements(
        reduction
    )


@lowering(_LINEAR_REDUCTION)
def sum_as_matmul(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceSum or ReduceMean by a MatMul with a constant column, after moving the reduced axes last."""
    axes = get_reduced_axes(reduction)
    x, outer_size, reduced_size, inner_size = make_axes_adjacent(op, x, axes)
    if axes != (x.rank - 1,) or x.rank == 1:
        x = op.reshape(
            x, (1, 1, outer_size, reduced_size) if inner_size == 1 else (1, outer_size, reduced_size, inner_size)
        )
        x = x if inner_size == 1 else op.transpose(x, (0, 1, 3, 2))
    return op.reshape(x @ np.full((reduced_size, 1), _get_element_weight(reduction)), reduction.output.shape)


@lowering(_LINEAR_REDUCTION)
def sum_as_matmul_from_the_left(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceSum or ReduceMean over an inner axis by a MatMul with a constant row on the left.

    The reduced axis does not have to be transposed to the end.
    """
    x, outer_size, reduced_size, inner_size = make_axes_adjacent(op, x, get_reduced_axes(reduction))
    require(inner_size > 1, "the reduced axes are the last ones")
    y = np.full((1, reduced_size), _get_element_weight(reduction)) @ op.reshape(
        x, (1, outer_size, reduced_size, inner_size)
    )
    return op.reshape(y, reduction.output.shape)


@lowering(_LINEAR_REDUCTION)
def sum_as_conv(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace ReduceSum or ReduceMean by a 1x1 Conv with one output channel, viewing the reduced axes as channels."""
    axes = get_reduced_axes(reduction)
    x, outer_size, reduced_size, inner_size = make_axes_adjacent(op, x, axes)
    if (x.rank, axes) != (4, (1,)):
        require(inner_size > 1 and outer_size == 1, "the reduced axes are not the leading ones")
        x = op.reshape(x, (1, reduced_size, 1, inner_size))
    return op.reshape(
        build_pointwise_conv(op, x, np.full((1, reduced_size), _get_element_weight(reduction))), reduction.output.shape
    )


@lowering(any_of("ReduceMean", "ReduceMax")(x, ...).named("reduction"))
def reduction_as_pool(op: Builder, x: Tensor, reduction: Op) -> Tensor:
    """Replace a ReduceMean or ReduceMax over spatial axes by a pool whose kernel spans them."""
    axes, pool_type = get_reduced_axes(reduction), "AveragePool" if reduction.type == "ReduceMean" else "MaxPool"
    require(x.is_float and x.rank == 4 and axes[0] >= 2, "needs spatial axes of an NCHW float tensor")
    kernel = [x.dim(axis) if axis in axes else 1 for axis in (2, 3)]
    return op.reshape(op.emit(pool_type, [x], {"kernel_shape": kernel})[0], reduction.output.shape)


@lowering(CumSum(x, const.axis).named("scan"), requires={"x": FINITE}, spreads_nan=True)
def cumsum_as_matmul(op: Builder, x: Tensor, scan: Op) -> Tensor:
    """Replace CumSum by a MatMul with a triangular matrix of ones."""
    axis = scan.inputs[1].array.item()
    require(
        x.is_float and x.size and x.dim(axis) <= _MAX_CUMSUM_LENGTH,
        f"needs 1 to {_MAX_CUMSUM_LENGTH} floats along the axis",
    )
    triangle = np.tri(x.dim(axis), k=-scan.exclusive)
    return multiply_along(op, x, axis % x.rank, triangle.T if scan.reverse else triangle)


@lowering(CumSum(x, const.axis).named("scan"), last_resort=True)
def lower_cumsum_to_shifted_sums(op: Builder, x: Tensor, scan: Op) -> Tensor:
    """Replace CumSum by a Hillis-Steele scan, which adds shifted copies at doubling distances.

    Unlike a MatMul, it multiplies no element by zero.
    """
    require(x.is_float and x.size, "needs a non-empty float tensor")
    axis = scan.inputs[1].array.item() % x.rank
    length, zeros = x.dim(axis), [0] * x.rank

    def shift_along_axis(tensor: Tensor, distance: int) -> Tensor:
        pad_begin, pad_end = (0, distance) if scan.reverse else (distance, 0)
        padded = op.Pad(tensor, replace_size(zeros, axis, pad_begin) + replace_size(zeros, axis, pad_end))
        return op.slice(padded, axis, pad_end, pad_end + length)

    result = shift_along_axis(x, 1) if scan.exclusive else x
    for exponent in range((length - 1).bit_length()):
        result = result + shift_along_axis(result, 1 << exponent)
    return result
