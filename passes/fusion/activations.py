"""Fuses activation functions from the decompositions that exporters emit."""

import math

import numpy as np

from passes.shared.floats import require_single_precision
from patterns import Array, Builder, Tensor, const, near, product, require, rule, scaled, x
from patterns.ops import Clip, Erf, Exp, HardSigmoid, Log, Max, Min, Neg, Sigmoid, Softplus, Tanh

GELU_CUBIC = 0.044715
GELU_TANH_SCALE = math.sqrt(2 / math.pi)


_erf = Erf(scaled(x, math.sqrt(0.5)))
_cube = x**3 | x * (x * x) | x * x**2
_cubic_term = _cube * near(GELU_CUBIC) | product(near(GELU_CUBIC), x, x) * x
_tanh = Tanh(
    (x + _cubic_term) * near(GELU_TANH_SCALE)
    | product(near(GELU_TANH_SCALE), x, 1 + (product(near(GELU_CUBIC), x, x) | x**2 * near(GELU_CUBIC)))
)


@rule(product(0.5, x, _erf + 1) | x * (_erf + 1) / 2 | x * ((_erf + 1) / 2) | x * (_erf * 0.5 + 0.5))
def fuse_gelu(op: Builder, x: Tensor) -> Tensor:
    """Fuse `x * (1 + erf(x / sqrt(2))) / 2` into Gelu."""
    require_single_precision(x)
    return op.Gelu(x, approximate="none")


@rule(product(0.5, x, _tanh + 1) | x * (_tanh + 1) / 2)
def fuse_tanh_gelu(op: Builder, x: Tensor) -> Tensor:
    """Fuse the tanh approximation of GELU into Gelu with `approximate="tanh"`, which differs from the erf form."""
    require_single_precision(x)
    return op.Gelu(x, approximate="tanh")


@rule(x * Sigmoid(x) | x * Sigmoid(x * const.alpha.default(1.0)) | x / (1 + Exp(Neg(x))))
def fuse_swish(op: Builder, x: Tensor, alpha: Array) -> Tensor:
    """Fuse `x * sigmoid(alpha * x)` into Swish. This covers SiLU (alpha 1) and QuickGELU (alpha 1.702)."""
    require(np.size(alpha) == 1, "alpha is not a scalar")
    require_single_precision(x)
    return op.Swish(x, alpha=float(np.ravel(alpha)[0]))


_relu6_of_shifted = Clip(x + 3, 0, 6)


@rule(
    x * HardSigmoid(x, alpha=lambda alpha: math.isclose(alpha, 1 / 6, rel_tol=1e-5), beta=0.5)
    | scaled(x * _relu6_of_shifted, 1 / 6)
    | scaled(x, 1 / 6) * _relu6_of_shifted
)
def fuse_hard_swish(op: Builder, x: Tensor) -> Tensor:
    """Fuse `x * relu6(x + 3) / 6` into HardSwish."""
    require_single_precision(x)
    return op.HardSwish(x)


@rule(scaled(_relu6_of_shifted, 1 / 6))
def fuse_hard_sigmoid(op: Builder, x: Tensor) -> Tensor:
    """Fuse `relu6(x + 3) / 6` into HardSigmoid."""
    require_single_precision(x)
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@rule(x * Tanh(Softplus(x) | Log(Exp(x) + 1)))
def fuse_mish(op: Builder, x: Tensor) -> Tensor:
    """Fuse `x * tanh(softplus(x))` into Mish."""
    require_single_precision(x)
    return op.Mish(x)


@rule(Min(Max(x, const.low), const.high) | Max(Min(x, const.high), const.low))
def fuse_clip(op: Builder, x: Tensor, low: Array, high: Array) -> Tensor:
    """Fuse a Max and a Min with scalar bounds into Clip."""
    require(
        x.is_float and low.size == high.size == 1 and low.item() <= high.item(),
        "the input is not float, a bound is not a scalar, or low exceeds high",
    )
    return op.Clip(x, low.reshape(()), high.reshape(()))
