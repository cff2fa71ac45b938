"""Decompositions of activations into simpler operators, in the patterns that vendor importers recognize."""

import math

import numpy as np

from passes.fusion.activations import GELU_CUBIC, GELU_TANH_SCALE
from patterns import FINITE, Array, Builder, Op, RangeCondition, Tensor, const, lowering, require, var, x
from patterns.ops import (
    Celu,
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Mish,
    PRelu,
    Relu,
    Selu,
    Sigmoid,
    Softplus,
    Softsign,
    Swish,
    Tanh,
    ThresholdedRelu,
)

_CAN_BE_DOUBLED = RangeCondition("at most half the largest float32", lambda values: values.upper < 2.0**127)


@lowering(Gelu(x, approximate="none"), requires={"x": _CAN_BE_DOUBLED})
def gelu_as_erf(op: Builder, x: Tensor) -> Tensor:
    """Replace Gelu by `x * (erf(x / sqrt(2)) + 1) * 0.5`."""
    return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5


@lowering(Gelu(x, approximate="none"), last_resort=True)
def lower_gelu_without_overflow(op: Builder, x: Tensor) -> Tensor:
    """Replace Gelu by `x * (erf(x / sqrt(2)) * 0.5 + 0.5)`, which importers do not fuse, but which cannot overflow."""
    return x * (op.Erf(x / math.sqrt(2)) * 0.5 + 0.5)


@lowering(Gelu(x, approximate="tanh"))
def gelu_as_tanh(op: Builder, x: Tensor) -> Tensor:
    """Replace a tanh-approximated Gelu by its formula, with the polynomial factored."""
    return x * (op.Tanh(x * (x * x * (GELU_CUBIC * GELU_TANH_SCALE) + GELU_TANH_SCALE)) * 0.5 + 0.5)


@lowering(Gelu(x, approximate="none"), approximate=True)
def erf_gelu_as_tanh_gelu(op: Builder, x: Tensor) -> Tensor:
    """Approximate an exact Gelu by the tanh variant, for targets without Erf. The error is at most 4.8e-4."""
    return op.Gelu(x, approximate="tanh")


@lowering(Gelu(x, approximate="tanh"), approximate=True)
def tanh_gelu_as_erf_gelu(op: Builder, x: Tensor) -> Tensor:
    """Approximate a tanh Gelu by the exact variant, which vendors fuse. The error is at most 4.8e-4."""
    return op.Gelu(x, approximate="none")


@lowering(Swish(x).named("swish"))
def swish_as_sigmoid(op: Builder, x: Tensor, swish: Op) -> Tensor:
    """Replace Swish by `x * sigmoid(alpha * x)`."""
    return x * op.Sigmoid(x if swish.alpha == 1 else x * swish.alpha)


@lowering(HardSwish(x))
def hard_swish_as_hard_sigmoid(op: Builder, x: Tensor) -> Tensor:
    """Replace HardSwish by `x * HardSigmoid(x)`."""
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@lowering(Mish(x))
def mish_as_softplus(op: Builder, x: Tensor) -> Tensor:
    """Replace Mish by `x * tanh(softplus(x))`."""
    return x * op.Tanh(op.Softplus(x))


@lowering(Mish(x))
def mish_as_exponential(op: Builder, x: Tensor) -> Tensor:
    """Replace Mish by `x * tanh(log(exp(x) + 1))`. Where `exp` overflows, `tanh` is still 1."""
    return x * op.Tanh(op.Log(op.Exp(x) + 1))


@lowering(Mish(x))
def mish_as_sigmoid(op: Builder, x: Tensor) -> Tensor:
    """Replace Mish by `x * (1 - s * s) / (1 + s * s)`, where `s = sigmoid(-x)`."""
    s = op.Sigmoid(x * -1)
    square = s * s
    return x * ((square * -1 + 1) / (square + 1))


@lowering(HardSigmoid(x).named("node"))
def hard_sigmoid_as_clip(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace HardSigmoid by `clip(alpha * x + beta, 0, 1)`."""
    return op.Clip(x * node.alpha + node.beta, 0.0, 1.0)


@lowering(Tanh(x))
def tanh_as_sigmoid(op: Builder, x: Tensor) -> Tensor:
    """Replace Tanh by `2 * sigmoid(2 * x) - 1`."""
    return op.Sigmoid(x * 2) * 2 + -1


@lowering(Sigmoid(x))
def sigmoid_as_tanh(op: Builder, x: Tensor) -> Tensor:
    """Replace Sigmoid by `(tanh(x / 2) + 1) / 2`."""
    return op.Tanh(x * 0.5) * 0.5 + 0.5


@lowering(Softplus(x))
def softplus_as_logarithm(op: Builder, x: Tensor) -> Tensor:
    """Replace Softplus by `relu(x) + log(1 + exp(-abs(x)))`, which cannot overflow."""
    return op.Relu(x) + op.Log(op.Exp(op.Abs(x) * -1) + 1)


@lowering(Softsign(x))
def softsign_as_division(op: Builder, x: Tensor) -> Tensor:
    """Replace Softsign by `x / (abs(x) + 1)`."""
    return x / (op.Abs(x) + 1)


@lowering(Elu(x).named("elu"))
def elu_as_exponential(op: Builder, x: Tensor, elu: Op) -> Tensor:
    """Replace Elu by `relu(x) + alpha * (exp(min(x, 0)) - 1)`."""
    return op.Relu(x) + (op.Exp(op.Relu(x * -1) * -1) + -1) * float(elu.alpha)


@lowering(Elu(x).named("elu"))
def elu_as_tanh(op: Builder, x: Tensor, elu: Op) -> Tensor:
    """Replace Elu by `relu(x) - 2 * alpha * t / (1 + t)`, where `t = tanh(relu(-x) / 2)`. The divisor is at least 1."""
    t = op.Tanh(op.Relu(x * -0.5))
    return op.Relu(x) + t / (t + 1) * (-2 * float(elu.alpha))


@lowering(Selu(x).named("selu"))
def selu_as_elu(op: Builder, x: Tensor, selu: Op) -> Tensor:
    """Replace Selu by `gamma * elu(x)`."""
    return op.Elu(x, alpha=selu.alpha) * float(selu.gamma)


@lowering(Celu(x).named("celu"))
def celu_as_elu(op: Builder, x: Tensor, celu: Op) -> Tensor:
    """Replace Celu by `alpha * elu(x / alpha)`."""
    require(celu.alpha > 0, "alpha is not positive")
    return op.Elu(x) if celu.alpha == 1 else op.Elu(x * (1 / celu.alpha)) * celu.alpha


@lowering(PRelu(x, const.slope))
def prelu_as_leaky_relu(op: Builder, x: Tensor, slope: Array) -> Tensor:
    """Replace a PRelu whose slope is uniform by LeakyRelu."""
    require(
        x.dtype.numpy() != np.float64 and np.unique(slope).size == 1, "the slope is not uniform, or the type is float64"
    )
    return op.LeakyRelu(x, alpha=float(slope.flat[0]))


@lowering(PRelu(x, const.slope))
def prelu_slope_per_channel(op: Builder, x: Tensor, slope: Array) -> Tensor:
    """Broadcast the slope of a PRelu to the input rank, with one value per channel."""
    require(x.rank >= 2, "the input has no channel axis")
    shape, aligned = (1, x.dim(1), *[1] * (x.rank - 2)), np.array(slope, ndmin=x.rank)
    require(slope.shape != shape, "the slope already has this shape")
    require(aligned.size == aligned.shape[1], "the slope varies along another axis")
    return op.PRelu(x, np.broadcast_to(aligned, shape))


@lowering(PRelu(x, var.slope), requires={"slope": FINITE})
def prelu_as_relus(op: Builder, x: Tensor, slope: Tensor) -> Tensor:
    """Replace PRelu by `relu(x) - slope * relu(-x)`."""
    require(x.is_float, "needs floats")
    return op.Relu(x) + op.Relu(x * -1) * (slope * -1)


@lowering(LeakyRelu(x).named("leaky"))
def leaky_relu_as_prelu(op: Builder, x: Tensor, leaky: Op) -> Tensor:
    """Replace LeakyRelu by a PRelu with the constant slope `alpha`."""
    return op.PRelu(x, [leaky.alpha] if x.rank else leaky.alpha)


@lowering(Relu(x))
def relu_as_max(op: Builder, x: Tensor) -> Tensor:
    """Replace Relu by `max(x, 0)`."""
    return op.Max(x, 0)


@lowering(ThresholdedRelu(x).named("node"))
def thresholded_relu_as_where(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace ThresholdedRelu by `where(x > alpha, x, 0)`."""
    return op.Relu(x) if node.alpha == 0 else op.Where(op.Greater(x, node.alpha), x, 0.0)
