"""Computes float64 operators in float32, by moving the Cast at the end of a float64 region toward its start."""

import numpy as np
import onnx_ir as ir

from passes.type_legalization.half_floats import VALUE_PRESERVING_OPS
from patterns import Builder, Op, Tensor, any_of, require, rule, x
from patterns.ops import Cast
from patterns.semantics.schemas import CONTROL_FLOW, OPERATORS, QUANTIZERS, RANDOM

_FLOAT32 = np.finfo(np.float32)
_EXACT_TYPES = frozenset(["BFLOAT16", "BOOL", "FLOAT", "FLOAT16", "INT16", "INT8", "UINT16", "UINT8"])
# A small relative error in an operand gives a small relative error in the result.
_WELL_CONDITIONED_OPS = VALUE_PRESERVING_OPS | {"Div", "Mul", "Reciprocal", "Sigmoid", "Sqrt", "Tanh"}
_SUMS = frozenset(["Add", "GlobalAveragePool", "Mean", "ReduceMean", "ReduceSum", "Sum"])
_DISCONTINUOUS_OPS = frozenset(["Ceil", "Floor", "Mod", "Round", "Sign"])
_MAX_OFFSET = 256  # of a constant term, whose rounding error then stays below 1e-5
_MAX_GAIN = 256  # of a constant factor after a sum, which amplifies that error

_narrowing = Cast(
    any_of(*OPERATORS - CONTROL_FLOW - QUANTIZERS - RANDOM - _DISCONTINUOUS_OPS - {"Cast", "CastLike", "EyeLike"})(
        x, ...
    )
    .where(lambda node: node.output.dtype == ir.DataType.DOUBLE and len(node.outputs) == 1)
    .named("node")
    .shared(),
    to=ir.DataType.FLOAT,
)


def _is_exact(operand: Tensor) -> bool:
    """Return whether float32 holds every element of the float64 `operand` exactly."""
    while mover := operand.match_producer(*VALUE_PRESERVING_OPS - {"Clip", "Concat", "Max", "Min", "Pad", "Where"}):
        operand = mover.input
    if operand.is_constant:
        with np.errstate(over="ignore"):
            return bool((operand.array.astype(np.float32) == operand.array).all())
    cast = operand.match_producer("Cast")
    return cast is not None and cast.input.dtype.name in _EXACT_TYPES


def _has_normal_range(operand: Tensor, *, is_divisor: bool) -> bool:
    """Return whether rounding `operand` to float32 neither overflows nor, where that matters, underflows."""
    if operand.is_constant:
        magnitudes = np.abs(operand.array[operand.array != 0])
        return bool(((magnitudes >= _FLOAT32.tiny) & (magnitudes <= _FLOAT32.max)).all())
    if not is_divisor and (producer := operand.producer) and _is_small_offset(producer):
        return True  # adding it cannot round a finite float32 to infinity
    values = operand.value_range
    is_away_from_zero = max(values.lower, -values.upper) >= float(_FLOAT32.tiny)
    return values.magnitude <= float(_FLOAT32.max) and bool(is_away_from_zero or not is_divisor)


def _is_small_offset(node: Op) -> bool:
    """Return whether `node` adds a constant of at most `_MAX_OFFSET` to an operand, or subtracts one."""
    constants = [operand.array for operand in node.inputs if operand.is_constant]
    return node.type in ("Add", "Sub") and any(np.abs(array).max(initial=0) <= _MAX_OFFSET for array in constants)


def _require_float32_accuracy(node: Op) -> None:
    """Fail to match if rounding the operands of `node` to float32 could cause more than a rounding error."""
    operands = [operand for operand in node.inputs if operand.dtype == ir.DataType.DOUBLE]
    inexact = [operand for operand in operands if not _is_exact(operand)]
    for operand in inexact:
        is_divisor = node.type in ("Div", "Reciprocal") and operand == operands[-1]
        require(_has_normal_range(operand, is_divisor=is_divisor), f"{operand.name} may leave the range of float32")
    if node.type in ("Div", "Mul") and any(operand.match_producer("Add", "Sub") for operand in operands):
        for factor in (np.abs(operand.array) for operand in operands if operand.is_constant):
            is_small = factor * _MAX_GAIN >= 1 if node.type == "Div" else factor <= _MAX_GAIN
            require(is_small.all(), "it amplifies the rounding error of a sum")
    is_single_rounding = node.type in ("Add", "Sub", "Exp", "Log", "Pow") and not inexact
    has_one_sign = node.type in _SUMS and all(operand.value_range.lower >= 0 for operand in operands)
    is_small_power = node.type == "Pow" and operands[-1].is_constant and np.isin(operands[-1].array, (0.5, 2, 3)).all()
    require(
        node.type in _WELL_CONDITIONED_OPS
        or is_single_rounding
        or has_one_sign
        or is_small_power
        or _is_small_offset(node),
        f"{node.type} may lose digits in float32",
    )


def _build_in_float32(op: Builder, node: Op) -> dict[Tensor, Tensor]:
    """Return, for each Cast of the result of `node` to float32, that result computed in float32."""
    casts = node.output.consumers
    is_only_narrowed = all(cast.type == "Cast" and cast.to == ir.DataType.FLOAT for cast in casts)
    require(is_only_narrowed and not node.output.is_output, "the float64 result is used too")
    require(all(cast.node.graph is node.node.graph and not cast.is_frozen for cast in casts), "a Cast must stay")

    def narrow_operand(operand: Tensor) -> Tensor:
        if operand.dtype != ir.DataType.DOUBLE:
            return operand
        if operand.is_constant:
            return op.constant(operand.array, ir.DataType.FLOAT)
        cast = operand.match_producer("Cast")
        return op.cast(cast.input if cast else operand, ir.DataType.FLOAT)

    result = op.emit(node.type, [operand and narrow_operand(operand) for operand in node.slots], node.attrs)[0]
    return {cast.output: result for cast in casts}


@rule(_narrowing)
def narrow_doubles(op: Builder, node: Op) -> dict[Tensor, Tensor]:
    """Compute a float64 operator in float32 if its result is cast to float32, and only rounding errors can arise."""
    _require_float32_accuracy(node)
    return _build_in_float32(op, node)


@rule(_narrowing, approximate=True)
def narrow_ill_conditioned_doubles(op: Builder, node: Op) -> dict[Tensor, Tensor]:
    """Compute a float64 operator in float32, even if it may overflow or lose digits to cancellation."""
    return _build_in_float32(op, node)
