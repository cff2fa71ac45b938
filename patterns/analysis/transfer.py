"""The transfer function of each operator: the range of its first result, from the ranges of its inputs.

A function returns real bounds, which the caller rounds to the result's type. An absent input has the range None.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import add, mul, sub, truediv
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from patterns.analysis.interval import UNKNOWN, ValueRange, create_singleton_range, join_ranges, measure_array
from patterns.semantics.schemas import RESHAPES, get_signature

Transfer: TypeAlias = Callable[..., ValueRange]
TRANSFER_FUNCTIONS: dict[str, Transfer] = {}

_KERNEL_ERROR = 1e-5  # relative error of a runtime's transcendental functions
_ZERO, _ONE = create_singleton_range(0), create_singleton_range(1)
_MAX_ELEMENT_COUNT = 2**31  # of a tensor with a dynamic shape


def _register(op_types: str) -> Callable[[Transfer], Transfer]:
    def register(function: Transfer) -> Transfer:
        TRANSFER_FUNCTIONS.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def _get_attribute(node: ir.Node, name: str) -> Any:
    attribute = node.attributes.get(name) or get_signature(node.op_type).defaults.get(name)
    return attribute and attribute.value


def _get_dtype(node: ir.Node) -> ir.DataType | None:
    return node.outputs[0].dtype


def _count_elements(value: ir.Value | None) -> int | None:
    shape = None if value is None else value.shape
    return math.prod(shape.numpy()) if shape is not None and shape.is_static() else None


def _replace_nan_flag(bounds: ValueRange, may_be_nan: bool) -> ValueRange:
    return ValueRange(bounds.lower, bounds.upper, may_be_nan)


# Data movement and selection.


@_register(
    " ".join(RESHAPES) + " Cast CastLike Compress DepthToSpace Expand Gather GatherElements GatherND Identity "
    "ReverseSequence Slice SpaceToDepth Split Tile Transpose"
)
def _transfer_copy(node: ir.Node, x: ValueRange, *_: ValueRange) -> ValueRange:
    is_bool_cast = node.op_type.startswith("Cast") and _get_dtype(node) == ir.DataType.BOOL
    return ValueRange(0.0, 1.0) if is_bool_cast else x


@_register("GlobalMaxPool MaxPool ReduceMax ReduceMin TopK")
def _transfer_extremum(node: ir.Node, x: ValueRange, *_: ValueRange) -> ValueRange:
    """Kernels start from the lowest finite value or from an infinity, and may return that for NaN or empty input."""
    if x.may_be_nan or _count_elements(node.inputs[0]) == 0:
        return UNKNOWN
    return x if x.upper > -math.inf else ValueRange(-math.inf, 0.0)


@_register("Concat")
def _transfer_concat(node: ir.Node, *parts: ValueRange) -> ValueRange:
    return join_ranges(parts)


@_register("Where")
def _transfer_where(node: ir.Node, condition: ValueRange, *branches: ValueRange) -> ValueRange:
    return join_ranges(branches)


@_register("Pad")
def _transfer_pad(node: ir.Node, x: ValueRange, _: Any = None, fill: ValueRange | None = None, *__: Any) -> ValueRange:
    return join_ranges([x, fill or _ZERO]) if _get_attribute(node, "mode") == "constant" else x


@_register("CenterCropPad Trilu")
def _transfer_zero_fill(node: ir.Node, x: ValueRange, *_: ValueRange) -> ValueRange:
    return join_ranges([x, _ZERO])


@_register("ScatterElements ScatterND")
def _transfer_scatter(node: ir.Node, x: ValueRange, indices: ValueRange, updates: ValueRange) -> ValueRange:
    return join_ranges([x, updates]) if _get_attribute(node, "reduction") in ("none", "max", "min") else UNKNOWN


@_register("OneHot")
def _transfer_one_hot(node: ir.Node, indices: ValueRange, depth: ValueRange, values: ValueRange) -> ValueRange:
    return values


@_register("ConstantOfShape")
def _transfer_fill(node: ir.Node, shape: ValueRange) -> ValueRange:
    value = node.attributes.get_tensor("value")
    return _ZERO if value is None else measure_array(value.numpy())


@_register("Range")
def _transfer_range(node: ir.Node, start: ValueRange, limit: ValueRange, step: ValueRange) -> ValueRange:
    return join_ranges([start, limit])


@_register("ArgMax ArgMin Shape Size")
def _transfer_index(node: ir.Node, x: ValueRange) -> ValueRange:
    return ValueRange(0.0, float(_count_elements(node.inputs[0]) or _MAX_ELEMENT_COUNT))


# Arithmetic.


@_register("Add Sub Sum Mul Div")
def _transfer_arithmetic(node: ir.Node, *operands: ValueRange) -> ValueRange:
    if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
        return _square(operands[0])
    operator = {"Sub": sub, "Mul": mul, "Div": truediv}.get(node.op_type, add)
    return reduce(lambda left, right: operator(left, right).round_to(_get_dtype(node)), operands)


def _square(x: ValueRange) -> ValueRange:
    return ValueRange(abs(x).lower * abs(x).lower, x.magnitude * x.magnitude, x.may_be_nan)


@_register("Neg")
def _transfer_neg(node: ir.Node, x: ValueRange) -> ValueRange:
    return -x


@_register("Abs")
def _transfer_abs(node: ir.Node, x: ValueRange) -> ValueRange:
    return abs(x)


@_register("Reciprocal")
def _transfer_reciprocal(node: ir.Node, x: ValueRange) -> ValueRange:
    return _ONE / x


def _compute_extremum_range(extremum: Callable[..., float], *operands: ValueRange) -> ValueRange:
    """Return the range of an elementwise `max` or `min`. Runtimes differ on whether it propagates NaN."""
    lower, upper = extremum(operand.lower for operand in operands), extremum(operand.upper for operand in operands)
    return ValueRange(lower, upper, any(operand.may_be_nan for operand in operands))


@_register("Max Min")
def _transfer_max_min(node: ir.Node, *operands: ValueRange) -> ValueRange:
    return _compute_extremum_range(max if node.op_type == "Max" else min, *operands)


@_register("Clip")
def _transfer_clip(
    node: ir.Node, x: ValueRange, low: ValueRange | None = None, high: ValueRange | None = None
) -> ValueRange:
    """An absent bound may act as the largest finite value, or not at all."""
    dtype = _get_dtype(node)
    limit = float(dtype.max) if dtype and dtype.is_floating_point() else math.inf
    return _compute_extremum_range(
        min, _compute_extremum_range(max, x, low or ValueRange(-math.inf, -limit)), high or ValueRange(limit, math.inf)
    )


@_register("Relu")
def _transfer_relu(node: ir.Node, x: ValueRange) -> ValueRange:
    return _compute_extremum_range(max, x, _ZERO)


@_register("LeakyRelu PRelu")
def _transfer_leaky_relu(node: ir.Node, x: ValueRange, slope: ValueRange | None = None) -> ValueRange:
    slope = slope or create_singleton_range(_get_attribute(node, "alpha"))
    return join_ranges([_compute_extremum_range(max, x, _ZERO), _compute_extremum_range(min, x, _ZERO) * slope])


@_register("Pow")
def _transfer_pow(node: ir.Node, base: ValueRange, exponent: ValueRange) -> ValueRange:
    """Return the range of `base ** exponent`. A negative base gives NaN unless the exponent is an integer."""
    is_integer = exponent.lower == exponent.upper and exponent.lower.is_integer()
    with np.errstate(all="ignore"):
        corners = np.power.outer([abs(base).lower, base.magnitude], [exponent.lower, exponent.upper])
    size = ValueRange(float(corners.min()), float(corners.max())).add_relative_error(_KERNEL_ERROR)
    is_even = is_integer and exponent.lower % 2 == 0
    keeps_sign = is_even or base.lower > 0 or (base.lower == 0 and exponent.lower >= 0)  # -0 ** -1 is -inf
    may_be_nan = base.may_be_nan or exponent.may_be_nan or (base.lower < 0 and not is_integer)
    bounds = size if keeps_sign else join_ranges([size, -size])
    return _replace_nan_flag(join_ranges([bounds, _ONE]) if may_be_nan else bounds, may_be_nan)


@_register("Mod")
def _transfer_mod(node: ir.Node, x: ValueRange, divisor: ValueRange) -> ValueRange:
    return ValueRange(-divisor.magnitude, divisor.magnitude, not x.is_finite or divisor.may_be_nan or 0 in divisor)


@_register("DequantizeLinear")
def _transfer_dequantize(node: ir.Node, x: ValueRange, scale: ValueRange, zero: ValueRange | None = None) -> ValueRange:
    return ((x - (zero or _ZERO)) * scale).add_relative_error(_KERNEL_ERROR)


@_register("BatchNormalization")
def _transfer_batch_norm(node: ir.Node, x: ValueRange, *parameters: ValueRange) -> ValueRange:
    """Return the range of `x` after inference-mode normalization with the scale, bias, mean and variance
    `parameters`.
    """
    scale, bias, mean, variance = parameters
    shifted = variance + create_singleton_range(_get_attribute(node, "epsilon"))
    if _get_attribute(node, "training_mode") or shifted.lower <= 0:
        return UNKNOWN
    factor = scale / ValueRange(math.sqrt(shifted.lower), math.sqrt(shifted.upper), shifted.may_be_nan)
    scaled_x, scaled_mean = ((term * factor).add_relative_error(_KERNEL_ERROR) for term in (x, mean))
    return scaled_x + (bias - scaled_mean).add_relative_error(_KERNEL_ERROR)


@_register("RMSNormalization")
def _transfer_rms_norm(node: ir.Node, x: ValueRange, scale: ValueRange) -> ValueRange:
    bound = math.sqrt(_count_elements(node.inputs[0]) or _MAX_ELEMENT_COUNT)
    is_defined = x.is_finite and _get_attribute(node, "epsilon") > 0
    return (ValueRange(-bound, bound) * scale).add_relative_error(_KERNEL_ERROR) if is_defined else UNKNOWN


# Functions of one variable.

# Each increasing function, with its domain. Outside the domain the result is NaN.
_INCREASING: dict[str, tuple[Callable[[Any], Any], float, float]] = {
    "Acosh": (np.arccosh, 1, math.inf),
    "Asin": (np.arcsin, -1, 1),
    "Asinh": (np.arcsinh, -math.inf, math.inf),
    "Atan": (np.arctan, -math.inf, math.inf),
    "Atanh": (np.arctanh, -1, 1),
    "Ceil": (np.ceil, -math.inf, math.inf),
    "Exp": (np.exp, -math.inf, math.inf),
    "Floor": (np.floor, -math.inf, math.inf),
    "Log": (np.log, 0, math.inf),
    "Round": (np.round, -math.inf, math.inf),
    "Sign": (np.sign, -math.inf, math.inf),
    "Sinh": (np.sinh, -math.inf, math.inf),
    "Sqrt": (np.sqrt, 0, math.inf),
}
_MIN_NORMAL = float(np.finfo(np.float32).tiny)


def _apply_increasing(op_type: str, x: ValueRange) -> ValueRange:
    """Return the range of the increasing function `op_type` over `x`."""
    function, first, last = _INCREASING[op_type]
    with np.errstate(all="ignore"):
        lower, upper = function(np.clip([x.lower, x.upper], first, last)).tolist()
    if op_type == "Exp":  # vectorized kernels flush or saturate subnormal results
        lower, upper = lower * (lower > _MIN_NORMAL), max(upper, _MIN_NORMAL)
    if op_type == "Log" and x.lower < _MIN_NORMAL:
        lower, upper = -math.inf, max(upper, math.log(_MIN_NORMAL))
    bounds = ValueRange(lower, upper, x.may_be_nan or x.lower < first or x.upper > last)
    return bounds if op_type in ("Ceil", "Floor", "Round", "Sign") else bounds.add_relative_error(_KERNEL_ERROR)


@_register(" ".join(_INCREASING))
def _transfer_increasing(node: ir.Node, x: ValueRange) -> ValueRange:
    return _apply_increasing(node.op_type, x)


_BOUNDED = {
    "Erf": ValueRange(-1.0, 1.0).add_relative_error(_KERNEL_ERROR),
    "HardSigmoid": ValueRange(0.0, 1.0),
    "Hardmax": ValueRange(0.0, 1.0),
    "Sigmoid": ValueRange(0.0, 1.0).add_relative_error(_KERNEL_ERROR),
    "Tanh": ValueRange(-1.0, 1.0).add_relative_error(_KERNEL_ERROR),
}


@_register(" ".join(_BOUNDED))
def _transfer_bounded(node: ir.Node, x: ValueRange) -> ValueRange:
    has_zero_slope = node.op_type == "HardSigmoid" and not _get_attribute(node, "alpha")
    return _replace_nan_flag(_BOUNDED[node.op_type], x.may_be_nan or (has_zero_slope and x.may_be_infinite))


@_register("Cos Sin Softsign LpNormalization")
def _transfer_unit_bounded(node: ir.Node, x: ValueRange) -> ValueRange:
    return ValueRange(-1.0, 1.0, not x.is_finite).add_relative_error(_KERNEL_ERROR)


@_register("Gelu HardSwish Mish Swish")
def _transfer_gated(node: ir.Node, x: ValueRange) -> ValueRange:
    """Return the range of `x` times a gate in [0, 1]."""
    return (x * ValueRange(0.0, 1.0)).add_relative_error(_KERNEL_ERROR)


@_register("Celu Elu Selu")
def _transfer_exponential_unit(node: ir.Node, x: ValueRange) -> ValueRange:
    alpha = _get_attribute(node, "alpha")
    if alpha <= 0:
        return UNKNOWN
    scale = create_singleton_range(_get_attribute(node, "gamma") if node.op_type == "Selu" else 1)
    return (ValueRange(-alpha, max(x.upper, 0.0), x.may_be_nan) * scale).add_relative_error(_KERNEL_ERROR)


@_register("Softplus")
def _transfer_softplus(node: ir.Node, x: ValueRange) -> ValueRange:
    return ValueRange(0.0, max(x.upper, 0.0) + 1, x.may_be_nan)


@_register("ThresholdedRelu")
def _transfer_thresholded_relu(node: ir.Node, x: ValueRange) -> ValueRange:
    return _compute_extremum_range(
        max, join_ranges([x, _ZERO]), create_singleton_range(min(_get_attribute(node, "alpha"), 0))
    )


@_register("Softmax")
def _transfer_softmax(node: ir.Node, x: ValueRange) -> ValueRange:
    """A row that holds +inf, or only -inf, gives NaN."""
    return ValueRange(0.0, 1.0, not x.is_finite).add_relative_error(_KERNEL_ERROR)


@_register("LogSoftmax")
def _transfer_log_softmax(node: ir.Node, x: ValueRange) -> ValueRange:
    spread = x.upper - x.lower if x.is_finite else math.inf
    lower = -spread - math.log(_MAX_ELEMENT_COUNT)
    return ValueRange(lower, _KERNEL_ERROR, not x.is_finite).add_relative_error(_KERNEL_ERROR)


# Sums.


def _sum_terms(node: ir.Node, term: ValueRange, count: int) -> ValueRange:
    """Return the range of a sum of at most `count` values of `term`, accumulated in any order."""
    dtype = _get_dtype(node)
    term = term.round_to(dtype)
    error = min(count * 2.0**-23, 1.0) + _KERNEL_ERROR
    total = (
        (join_ranges([term, _ZERO]) * create_singleton_range(max(count, 1))).add_relative_error(error).round_to(dtype)
    )
    return _replace_nan_flag(total, total.may_be_nan or (total.lower == -math.inf and total.upper == math.inf))


def _count_reduced_elements(node: ir.Node) -> int:
    """Return an upper bound on the number of input elements that `node` sums into one output element."""
    before, after = _count_elements(node.inputs[0]), _count_elements(node.outputs[0])
    if before is None or not after:
        return _MAX_ELEMENT_COUNT
    return before if node.op_type == "CumSum" else before // after


@_register("CumSum ReduceL1 ReduceL2 ReduceSum ReduceSumSquare")
def _transfer_sum(node: ir.Node, x: ValueRange, *_: ValueRange) -> ValueRange:
    term = _square(x) if node.op_type in ("ReduceL2", "ReduceSumSquare") else x
    total = _sum_terms(node, abs(term) if node.op_type == "ReduceL1" else term, _count_reduced_elements(node))
    return _apply_increasing("Sqrt", total) if node.op_type == "ReduceL2" else total


@_register("AveragePool GlobalAveragePool Mean ReduceMean")
def _transfer_mean(node: ir.Node, *operands: ValueRange) -> ValueRange:
    """Return the range of a mean, computed as a sum and a division so that overflow of the sum is included."""
    if node.op_type == "Mean":
        x, count = join_ranges(operands), len(operands)
    else:
        kernel_shape = _get_attribute(node, "kernel_shape")
        x, count = operands[0], math.prod(kernel_shape) if kernel_shape else _count_reduced_elements(node)
    if not count:
        return UNKNOWN
    total = _sum_terms(node, x, count)
    return total / create_singleton_range(count)


@_register("Resize")
def _transfer_resize(node: ir.Node, x: ValueRange, *_: ValueRange) -> ValueRange:
    """Return the range of `x` after interpolation, including the extrapolation value and cubic overshoot."""
    if _get_attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        x = join_ranges([x, create_singleton_range(_get_attribute(node, "extrapolation_value"))])
    mode = _get_attribute(node, "mode")
    if mode == "nearest":
        return x
    weight = ValueRange(0.0, 1.0) if mode == "linear" else ValueRange(-4.0, 4.0)  # bounds on the sum of the taps
    return _sum_terms(node, x * weight, 2)


@_register("Conv ConvTranspose Gemm MatMul")
def _transfer_linear_layer(node: ir.Node, a: ValueRange, b: ValueRange, bias: ValueRange | None = None) -> ValueRange:
    """For a layer that is not learned, so one operand is constant. Its nonzero weights bound the number of terms."""
    constants = [operand.const_value for operand in node.inputs[:2] if operand and operand.const_value is not None]
    weights = constants[-1].numpy() != 0
    counts = weights.reshape(len(weights), -1).sum(1) if node.op_type == "Conv" and weights.size else weights.sum()
    total, bias = _sum_terms(node, a * b, int(np.max(counts))), bias or _ZERO
    if node.op_type == "Gemm":
        total, bias = (
            operand * create_singleton_range(_get_attribute(node, name))
            for operand, name in ((total, "alpha"), (bias, "beta"))
        )
    return total + bias.add_relative_error(_KERNEL_ERROR)
