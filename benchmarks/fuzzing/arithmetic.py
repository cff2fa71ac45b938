"""Blocks of elementwise operators, reductions and norms: the decompositions that exporters write, and near misses."""

import math

import numpy as np
from onnx import TensorProto

from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, register_block, require

_UNARY = "Abs Atan Cos Elu Erf Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Relu Relu Selu Sigmoid Sin"
_MORE_UNARY = "Softplus Softsign Swish Tanh Celu Dropout Shrink ThresholdedRelu Sign Floor Ceil Round"
_REDUCTIONS = "Mean Mean Mean Sum Sum Max Max Min L1 L2 SumSquare LogSumExp"


@register_block(8)
def add_activation(builder: GraphBuilder, x: Value) -> Value:
    """Apply a random unary operator to `x`, with a random `alpha` where it has one."""
    name = builder.choose(*_UNARY.split(), *_MORE_UNARY.split())
    takes_alpha = name in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu")
    alpha = builder.choose(None, 0.3, 1 / 6, 1.0, 2.0, -0.5 if name != "Celu" else 0.5) if takes_alpha else None
    return builder.emit(
        name, [x], {"alpha": alpha, "approximate": builder.choose(None, "tanh") if name == "Gelu" else None}
    )[0]


@register_block(4)
def add_clip(builder: GraphBuilder, x: Value) -> Value:
    """Apply a PRelu to `x`, or a clamp written as Clip, as Clip with Relu, or as Max and Min."""
    low, high = builder.choose(None, 0.0, 0.0, -1.0, 0.5), builder.choose(None, 6.0, 1.0, 0.25, -0.5)
    match builder.choose("clip", "clip", "relu", "extrema", "slope"):
        case "relu":
            return (
                builder.Relu(builder.Clip(x, min=low, max=high))
                if builder.draw_bool(0.5)
                else builder.Clip(builder.Relu(x), min=low, max=high)
            )
        case "extrema":
            low, high = builder.add_scalar(low or 0), builder.add_scalar(high or 0)
            return (
                builder.Min(builder.Max(x, low), high)
                if builder.draw_bool(0.5)
                else builder.Max(low, builder.Min(high, x))
            )
        case "slope":
            slope = builder.add_weight(*builder.choose_broadcast_shape(x))
            require(np.broadcast_shapes(slope.shape, x.shape) == x.shape)
            return builder.PRelu(x, slope)
    return builder.Clip(x, min=low, max=high)


@register_block(2)
def add_positive_domain_function(builder: GraphBuilder, x: Value) -> Value:
    """Apply a function such as Log or Pow to a positive tensor derived from `x`."""
    positive = builder.Sigmoid(x) + 0.5
    if builder.draw_bool(0.5):
        return builder.Pow(positive, builder.add_scalar(builder.choose(2, 3, 0.5, -0.5, -1, 1, 0, 4, -2, 1.5)))
    return builder.emit(builder.choose("Sqrt", "Log", "Exp", "Reciprocal", "Sinh", "Cosh", "Asinh"), [positive], {})[0]


@register_block(10)
def add_affine(builder: GraphBuilder, x: Value) -> Value:
    """Apply a BatchNormalization to `x`, or arithmetic with a broadcast constant."""
    if x.rank > 1 and builder.draw_bool(0.3):
        size = x.shape[1]
        statistics = (
            builder.add_weight(size),
            builder.add_weight(size),
            builder.add_weight(size),
            builder.add_positive_constant(size),
        )
        return builder.BatchNormalization(x, *statistics, epsilon=builder.choose(None, 1e-3, 0.3))
    shape = builder.choose_broadcast_shape(x)
    constant = builder.add_weight(*shape)
    variants = [
        lambda: x + constant,
        lambda: x * constant,
        lambda: x - constant,
        lambda: builder.Sub(constant, x),
        lambda: x / builder.add_positive_constant(*shape),
    ]
    return builder.choose(*variants, *variants[:2])()


@register_block(6)
def add_binary_op(builder: GraphBuilder, x: Value) -> Value:
    """Combine `x` elementwise with another tensor, an input or a weight."""
    other = (
        builder.choose_similar_value(x)
        if builder.draw_bool(0.7)
        else builder.choose(
            x,
            builder.add_input(builder.choose_broadcast_shape(x)),
            builder.add_weight(*builder.choose_broadcast_shape(x)),
        )
    )
    if builder.draw_bool(0.15):
        other = builder.Expand(builder.add_input(builder.choose_broadcast_shape(x)), shape=np.array(x.shape, np.int64))
    name = builder.choose("Add", "Add", "Add", "Mul", "Mul", "Sub", "Max", "Min", "Sum", "Mean", "Div")
    if name == "Div":
        return builder.choose(x, builder.add_scalar(1)) / (builder.Abs(other) + 0.5)
    extra_operands = (
        [builder.choose_similar_value(x)] if name in ("Max", "Min", "Sum", "Mean") and builder.draw_bool(0.4) else []
    )
    return builder.emit(name, builder.shuffle([x, other, *extra_operands]), {})[0]


def _multiply_shuffled(builder: GraphBuilder, *factors: Value) -> Value:
    first, *others = builder.shuffle(factors)
    return math.prod(others, start=first)


def _scale(builder: GraphBuilder, x: Value, factor: float) -> Value:
    return x * builder.add_scalar(factor) if builder.draw_bool(0.5) else x / builder.add_scalar(1 / factor)


@register_block(6)
def add_decomposed_activation(builder: GraphBuilder, x: Value) -> Value:
    """Apply a decomposition of GELU, Swish, HardSwish, HardSigmoid or Mish to `x`, or a near miss of one."""
    add_scalar, operand = builder.add_scalar, x if builder.draw_bool(0.9) else builder.choose_similar_value(x)
    match builder.choose("gelu", "tanh gelu", "swish", "hard swish", "hard sigmoid", "mish"):
        case "gelu":
            return _multiply_shuffled(
                builder, add_scalar(0.5), operand, builder.Erf(_scale(builder, x, math.sqrt(0.5))) + add_scalar(1)
            )
        case "tanh gelu":
            cube = builder.Pow(x, 3) if builder.draw_bool(0.5) else x * (x * builder.perturb(x, operand))
            return _multiply_shuffled(
                builder,
                add_scalar(0.5),
                operand,
                builder.Tanh((x + cube * add_scalar(0.044715)) * add_scalar(math.sqrt(2 / math.pi))) + add_scalar(1),
            )
        case "swish":
            return operand * builder.Sigmoid(x * add_scalar(1.702) if builder.draw_bool(0.4) else x)
        case "hard swish" if builder.draw_bool(0.4):
            return operand * builder.HardSigmoid(x, alpha=builder.perturb(1 / 6, None), beta=builder.perturb(0.5))
        case "hard swish":
            return _scale(
                builder,
                operand
                * builder.Clip(x + add_scalar(3), min=builder.perturb(0.0), max=builder.perturb(6.0, None, 3.5)),
                1 / 6,
            )
        case "hard sigmoid":
            return _scale(
                builder,
                builder.Clip(x + add_scalar(3), min=builder.perturb(0.0), max=builder.perturb(6.0, None, 3.5)),
                1 / 6,
            )
    return operand * builder.Tanh(builder.Softplus(x))


@register_block(6, range(1, 6))
def add_decomposed_norm(builder: GraphBuilder, x: Value) -> Value:
    """Apply a decomposition of layer or RMS normalization to `x`, or a near miss of one."""
    axes = builder.choose_axes(x) if builder.draw_bool(0.4) else [builder.choose_axis(x, -1)]

    def add_mean(y: Value) -> Value:
        return builder.ReduceMean(
            y, axes=builder.perturb(axes, builder.choose_axes(x), None), keepdims=builder.perturb(1, 0)
        )

    def add_square(y: Value) -> Value:
        return y * y if builder.draw_bool(0.5) else builder.Pow(y, builder.perturb(2, 4))

    center, variant = add_mean(x), builder.choose("layer", "layer", "rms", "moments", "distributed")
    centered = x if variant == "rms" else x - center
    variance = (
        builder.Relu(add_mean(add_square(x)) - add_square(center))
        if variant == "moments"
        else add_mean(add_square(centered))
    )
    deviation = builder.Sqrt(
        variance
        + builder.perturb(
            builder.add_constant(builder.choose(1e-2, 0.3)),
            builder.add_positive_constant(*builder.choose_broadcast_shape(variance)),
        )
    )
    if variant == "distributed":
        scale = builder.Reciprocal(deviation) * builder.add_weight(*builder.choose_broadcast_shape(x))
        return x * scale + (builder.add_weight(*builder.choose_broadcast_shape(x)) - center * scale)
    y = centered / deviation if builder.draw_bool(0.6) else centered * builder.Div(builder.add_scalar(1), deviation)
    return builder.apply_block(builder.apply_block(y, add_affine), add_affine) if builder.draw_bool(0.6) else y


@register_block(5, range(2, 6))
def add_norm(builder: GraphBuilder, x: Value) -> Value:
    """Apply a normalization operator to `x`, or group normalization as a reshaped InstanceNormalization."""
    axis, channels, epsilon = (
        builder.choose_axis(x, builder.choose(-1, -1, None)),
        x.shape[1],
        builder.choose(1e-2, 0.2),
    )
    match builder.choose("layer", "layer", "rms", "instance", "group", "decomposed group", "length", "local"):
        case "layer":
            scale, bias = builder.add_weight(*x.shape[axis:]), builder.choose(None, builder.add_weight(*x.shape[axis:]))
            return builder.LayerNormalization(x, scale, B=bias, axis=axis, epsilon=epsilon)
        case "rms":
            return builder.RMSNormalization(x, builder.add_weight(*x.shape[axis:]), axis=axis, epsilon=epsilon)
        case "instance":
            require(x.rank > 2)
            return builder.InstanceNormalization(
                x, builder.add_weight(channels), builder.add_weight(channels), epsilon=epsilon
            )
        case "group":
            require(x.rank > 2 and builder.opset >= 21)
            parameters = {"num_groups": builder.choose_divisor(channels), "epsilon": epsilon}
            return builder.GroupNormalization(
                x, builder.add_weight(channels), builder.add_weight(channels), **parameters
            )
        case "decomposed group":
            groups = builder.choose_divisor(builder.perturb(channels, x.size // x.shape[0]))
            rows = builder.Reshape(x, shape=[builder.perturb(0, 1), groups, -1])
            rows = builder.InstanceNormalization(
                rows, builder.add_weight(groups), builder.add_weight(groups), epsilon=epsilon
            )
            return builder.apply_block(builder.Reshape(rows, shape=builder.perturb(x.shape, x.shape[::-1])), add_affine)
        case "local":
            require(x.rank == 4)
            return builder.LRN(x, size=builder.choose(1, 3, 5), alpha=0.3, beta=builder.choose(0.75, 0.5), bias=1.5)
    return builder.LpNormalization(builder.Sigmoid(x), axis=axis, p=builder.choose(1, 2))


@register_block(5, range(1, 7))
def add_reduction(builder: GraphBuilder, x: Value) -> Value:
    """Apply a reduction, ArgMax, ArgMin or CumSum to `x`. The result may be broadcast back against `x`."""
    keepdims = builder.choose(None, 0, 1)
    if builder.draw_bool(0.1):
        index = builder.emit(
            builder.choose("ArgMax", "ArgMin"), [x], {"axis": builder.choose_axis(x), "keepdims": keepdims}
        )[0]
        return builder.Cast(index, to=TensorProto.FLOAT)
    if builder.draw_bool(0.1):
        return builder.CumSum(
            x, axis=builder.choose_axis(x), exclusive=builder.choose(0, 1), reverse=builder.choose(0, 1)
        )
    y = builder.emit(
        f"Reduce{builder.choose(*_REDUCTIONS.split())}",
        [x],
        {"axes": builder.perturb(builder.choose_axes(x), None), "keepdims": keepdims},
    )[0]
    return (
        builder.choose(lambda: x * builder.Sigmoid(y), lambda: x - y)()
        if keepdims != 0 and builder.draw_bool(0.5)
        else y
    )


@register_block(3, range(2, 6))
def add_softmax(builder: GraphBuilder, x: Value) -> Value:
    return builder.emit(
        builder.choose("Softmax", "Softmax", "LogSoftmax"), [x], {"axis": builder.perturb(builder.choose_axis(x), None)}
    )[0]


def add_condition(builder: GraphBuilder, x: Value) -> Value:
    """Return a boolean tensor that broadcasts with `x`."""
    shape = builder.choose(x.shape, builder.choose_broadcast_shape(x))
    match builder.choose("constant", "input", "integers", "comparison", "logic"):
        case "constant":
            return builder.add_constant(builder.numpy_rng.random(shape) < builder.choose(0.5, 0.5, 0, 1))
        case "input":
            return builder.add_input(shape, TensorProto.BOOL)
        case "integers":
            numbers = builder.add_input(shape, TensorProto.INT64)
            return (
                builder.Cast(numbers, to=TensorProto.BOOL)
                if builder.draw_bool(0.5)
                else builder.Equal(numbers, builder.add_constant(builder.choose(0, 1)))
            )
        case "comparison":
            return builder.emit(
                builder.choose("Greater", "Less", "GreaterOrEqual", "LessOrEqual"), [x, builder.add_scalar(0.1)], {}
            )[0]
    if builder.draw_bool(0.5):
        return builder.Not(add_condition(builder, x))
    return builder.emit(builder.choose("And", "Or", "Xor"), [add_condition(builder, x), add_condition(builder, x)], {})[
        0
    ]


@register_block(3)
def add_where(builder: GraphBuilder, x: Value) -> Value:
    """Mask `x` with a random condition, by a Where or by a multiplication."""
    mask = add_condition(builder, x)
    if builder.draw_bool(0.2):
        return x * builder.Cast(mask, to=TensorProto.FLOAT)
    return builder.Where(
        mask,
        *builder.shuffle(
            [
                x,
                builder.choose(
                    builder.choose_similar_value(x),
                    builder.add_scalar(0),
                    builder.add_weight(*builder.choose_broadcast_shape(x)),
                ),
            ]
        ),
    )


@register_block(2)
def add_type_round_trip(builder: GraphBuilder, x: Value) -> Value:
    """Quantize or cast `x` to another type, and convert it back to float."""
    if builder.draw_bool(0.3):
        quantization_params = (
            builder.add_constant(0.05),
            builder.add_constant(builder.choose(0, 3), builder.choose(np.int8, np.uint8)),
        )
        return builder.DequantizeLinear(builder.QuantizeLinear(x, *quantization_params), *quantization_params)
    types = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
    y = builder.Cast(builder.Tanh(x) * 5, to=builder.choose(*types))
    if y.dtype in (TensorProto.INT32, TensorProto.INT64) and builder.draw_bool(0.7):
        k = builder.add_constant(builder.choose(1, 2, -3), np.int32 if y.dtype == TensorProto.INT32 else np.int64)
        y = builder.emit(builder.choose("Add", "Mul", "Div", "Sub", "Max", "Mod"), [y * k, k], {})[0]
    return builder.Cast(builder.Cast(y, to=builder.choose(*types)), to=TensorProto.FLOAT)
