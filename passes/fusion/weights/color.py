"""Folds a color conversion or input normalization, expressed as a 1x1 Conv, into the following Conv."""

import numpy as np

from patterns import Array, Builder, Op, Tensor, const, require, rule, x
from patterns.ops import Conv

_MAX_COLOR_CHANNELS = 4
_MAX_CONDITION_NUMBER = 1e3

_color_conv = Conv(
    x, const.matrix, const.bias.default(0.0), group=1, kernel_shape=(1, 1), strides=(1, 1), pads=(0,) * 4
)


@rule(Conv(_color_conv, const.w, const.b.default(0.0), group=1).named("conv"))
def fold_colours_into_conv(op: Builder, x: Tensor, matrix: Array, bias: Array, w: Array, b: Array, conv: Op) -> Tensor:
    """Fold a 1x1 Conv of up to 4 channels into the following Conv. If that Conv pads, the bias remains as a Sub."""
    color_matrix = matrix[:, :, 0, 0].astype(np.float64)
    require(color_matrix.shape[1] <= len(color_matrix) <= _MAX_COLOR_CHANNELS, "the merged Conv would do more work")
    weights = np.einsum("ochw,ci->oihw", w, color_matrix)
    bias = np.broadcast_to(bias, len(color_matrix)).astype(np.float64)
    if not bias.any() or (conv.pads and not any(conv.pads)):
        return op.like(conv, x, weights, b + np.einsum("ochw,c->o", w, bias))
    require(
        np.isfinite(color_matrix).all() and np.linalg.cond(color_matrix) < _MAX_CONDITION_NUMBER,
        "the color matrix is nearly singular",
    )
    zero_pixel = np.linalg.lstsq(color_matrix, -bias)[0]
    require(
        np.allclose(color_matrix @ zero_pixel, -bias, rtol=1e-6, atol=1e-12),
        "no pixel maps to the zeros of the padding",
    )
    return op.like(conv, x - zero_pixel.reshape(1, -1, 1, 1), weights)
