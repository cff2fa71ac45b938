"""Lowerings of normalizations without parameters: LpNormalization and MeanVarianceNormalization."""

import math

import numpy as np

from passes.shared.floats import promote_to_float32
from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import LpNormalization, MeanVarianceNormalization

# Avoids 0 / 0, so that a zero vector stays zero. Adding it does not change a float32 norm above 1e-12.
_NORM_EPSILON = float(np.finfo(np.float32).tiny)
_DEVIATION_EPSILON = 1e-9  # from the operator's definition


@lowering(LpNormalization(x, p=lambda p: p in (1, 2)).named("norm"))
def lp_normalization_as_division(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Replace LpNormalization by `x / ReduceL1(x)` or `x / ReduceL2(x)`."""
    promoted = promote_to_float32(op, x)
    magnitude = op.emit(f"ReduceL{norm.p}", [promoted, [norm.axis]], {})[0]
    return op.cast(promoted / (magnitude + _NORM_EPSILON), x.dtype)


@lowering(LpNormalization(x, p=2).named("norm"))
def l2_normalization_as_rms_norm(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Replace an L2 normalization over n elements by an RMSNormalization with scale `1 / sqrt(n)`."""
    axis_size = x.dim(norm.axis)
    require(axis_size, "the tensor is empty")
    y = op.RMSNormalization(
        op.move_axis(x, norm.axis, -1), np.full(axis_size, 1 / math.sqrt(axis_size)), epsilon=_NORM_EPSILON
    )
    return op.move_axis(y, -1, norm.axis)


@lowering(MeanVarianceNormalization(x).named("norm"))
def mean_variance_normalization_written_out(op: Builder, x: Tensor, norm: Op) -> Tensor:
    """Replace MeanVarianceNormalization by `(x - mean) / (standard_deviation + 1e-9)`."""
    promoted = promote_to_float32(op, x)
    centered = promoted - op.ReduceMean(promoted, norm.axes)
    deviation = op.Sqrt(op.ReduceMean(centered * centered, norm.axes))
    return op.cast(centered / (deviation + _DEVIATION_EPSILON), x.dtype)
