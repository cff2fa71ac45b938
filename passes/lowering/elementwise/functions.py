"""Lowerings of trigonometric, hyperbolic, rounding and error functions by identities between them."""

import math

from passes.fusion.activations import GELU_CUBIC, GELU_TANH_SCALE
from patterns import Builder, Op, Tensor, any_of, lowering, x
from patterns.ops import Acos, Atanh, Ceil, Cos, Erf, Tan


@lowering(Cos(x))
def cos_as_sin(op: Builder, x: Tensor) -> Tensor:
    """Replace Cos by `1 - 2 * sin(x / 2) ** 2`. Unlike adding pi / 2, halving does not round a large angle."""
    half_angle_sine = op.Sin(x * 0.5)
    return half_angle_sine * half_angle_sine * -2 + 1


@lowering(Tan(x))
def tan_as_ratio(op: Builder, x: Tensor) -> Tensor:
    """Replace Tan by `sin(x) / cos(x)`."""
    return op.Sin(x) / op.Cos(x)


@lowering(Acos(x))
def acos_as_asin(op: Builder, x: Tensor) -> Tensor:
    """Replace Acos by `pi / 2 - asin(x)`."""
    return op.Asin(x) * -1 + math.pi / 2


@lowering(any_of("Sinh", "Cosh")(x).named("node"))
def hyperbolic_as_exponentials(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Replace Sinh by `(exp(x) - exp(-x)) / 2`, or Cosh by `(exp(x) + exp(-x)) / 2`."""
    return op.Exp(x) * 0.5 + op.Exp(x * -1) * (0.5 if node.type == "Cosh" else -0.5)


@lowering(Atanh(x))
def atanh_as_logarithms(op: Builder, x: Tensor) -> Tensor:
    """Replace Atanh by `(log(1 + x) - log(1 - x)) / 2`."""
    return (op.Log(x + 1) - op.Log(x * -1 + 1)) * 0.5


@lowering(Ceil(x))
def ceil_as_floor(op: Builder, x: Tensor) -> Tensor:
    """Replace Ceil by `-floor(-x)`."""
    return op.Floor(x * -1) * -1


@lowering(Erf(x), approximate=True)
def erf_as_tanh(op: Builder, x: Tensor) -> Tensor:
    """Approximate Erf by the tanh of a cubic, as in the tanh variant of GELU. The error is at most 3.6e-4."""
    scale = GELU_TANH_SCALE * math.sqrt(2)
    return op.Tanh(x * (x * x * (2 * GELU_CUBIC * scale) + scale))
