"""Lowerings of arithmetic toward the operators that every target supports: Add, and Mul by a constant."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from passes.shared.floats import promote_to_float32
from patterns import Array, Builder, Op, Tensor, any_of, const, lowering, require, x, y
from patterns.ops import Abs, Mean, Neg, Reciprocal, Sqrt, Sum

_MAX_UNROLLED_EXPONENT = 8


def negate_tensor(x: Tensor) -> Tensor:
    """Return `x * -1`. Fail to match if `x` is unsigned."""
    require(x.is_float or x.dtype.numpy().kind == "i", "an unsigned integer cannot be negated")
    return x * -1


@lowering(Neg(x))
def neg_as_product(op: Builder, x: Tensor) -> Tensor:
    """Replace Neg by `x * -1`."""
    return negate_tensor(x)


@lowering(x - y)
def sub_as_add(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Replace Sub by `x + y * -1`, with a constant operand second."""
    return negate_tensor(y) + x if x.is_constant else x + negate_tensor(y)


@lowering(x / const.divisor)
def div_by_constant_as_product(op: Builder, x: Tensor, divisor: Array) -> Tensor:
    """Replace a Div by a constant with `x * (1 / divisor)`."""
    require(x.is_float and divisor.all(), "needs floats, and no zero divisor")
    return x * (1 / divisor.astype(np.float64))


@lowering(x / y)
def div_as_reciprocal(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Replace Div by `reciprocal(y) * x`."""
    require(x.is_float and not y.is_constant, "needs floats, and a variable divisor")
    is_one = x.is_constant and x.size == 1 and x.rank <= y.rank and x.array.item() == 1
    require(is_one or x.dtype != ir.DataType.FLOAT16, "the reciprocal could overflow float16")
    return op.Reciprocal(y) if is_one else op.Reciprocal(y) * x


@lowering(Reciprocal(x))
def reciprocal_as_power(op: Builder, x: Tensor) -> Tensor:
    """Replace Reciprocal by `x ** -1`."""
    return op.Pow(x, -1.0)


@lowering(Reciprocal(x))
def reciprocal_as_division(op: Builder, x: Tensor) -> Tensor:
    """Replace Reciprocal by `1 / x`."""
    return 1 / x


@lowering(Sqrt(x))
def sqrt_as_power(op: Builder, x: Tensor) -> Tensor:
    """Replace Sqrt by `x ** 0.5`."""
    return op.Pow(x, 0.5)


@lowering(x**const.exponent)
def power_as_products(op: Builder, x: Tensor, exponent: Array) -> Tensor:
    """Replace a Pow whose exponent is a small multiple of 0.5 by Mul, Sqrt and Reciprocal nodes."""
    require(exponent.size == 1 and exponent.ndim <= x.rank, "the exponent is not a scalar")
    power = float(exponent.item())
    integer_part, fraction = divmod(abs(power), 1)
    require(
        0 < abs(power) <= _MAX_UNROLLED_EXPONENT and fraction in (0, 0.5),
        "the exponent is not a small nonzero multiple of 0.5",
    )
    require(x.is_float or power == integer_part, "an integer base needs a positive integer exponent")
    factors, square = [op.Sqrt(x)] if fraction else [], x
    for bit in reversed(f"{int(integer_part):b}"):
        factors += [square] * int(bit)
        square = square * square
    result = reduce(op.Mul, factors)
    return result if power > 0 else op.Reciprocal(result)


@lowering(x**y)
def power_of_one_type(op: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Cast the base and exponent of a Pow to one float type of at least 32 bits.

    A 16-bit type could round an odd exponent to an even one.
    """
    require(x.is_float and x.dtype != y.dtype, "the types agree, or the base is an integer")
    promoted = promote_to_float32(op, x)
    return op.cast(op.Pow(promoted, op.cast(y, promoted.dtype)), x.dtype)


@lowering(const.base**x)
def power_of_constant_as_exponential(op: Builder, base: Array, x: Tensor) -> Tensor:
    """Replace a Pow with a constant base by `exp(x * log(base))`."""
    require(base.dtype.kind == "f" and base.dtype == x.dtype.numpy() and (base > 0).all(), "needs a positive base")
    require(np.isfinite(base).all(), "the base is infinite")
    require((base != 1).all() or x.value_range.is_finite, f"log(1) * {x.name} may be NaN")
    return op.Exp(x * np.log(base.astype(np.float64)))


@lowering(Abs(x))
def abs_as_relu(op: Builder, x: Tensor) -> Tensor:
    """Replace Abs by `relu(x) + relu(-x)`."""
    require(x.is_float, "negating the lowest integer overflows")
    return op.Relu(x) + op.Relu(negate_tensor(x))


@lowering(Sum(x, y, ...).named("node"))
def sum_as_adds(op: Builder, node: Op) -> Tensor:
    """Replace Sum by a chain of Adds, with its constant inputs folded into one."""
    constants = [term for term in node.inputs if term.is_constant]
    terms = [term for term in node.inputs if not term.is_constant]
    return reduce(op.Add, terms + ([reduce(op.Add, constants)] if constants else []))


@lowering(Mean(x, y, ...).named("node"))
def mean_as_sum(op: Builder, node: Op) -> Tensor:
    """Replace Mean by Sum times `1 / input_count`."""
    return op.Sum(*node.inputs) * (1 / len(node.inputs))


@lowering(any_of("Add", "Mul", "Max", "Min")(x, y).named("node"))
def constant_operand_last(op: Builder, node: Op) -> Tensor:
    """Swap the operands of a commutative operator so that the constant is second."""
    first, second = node.inputs
    require(
        first.is_constant and not second.is_constant, "needs a constant first operand and a variable second operand"
    )
    return op.like(node, second, first)
