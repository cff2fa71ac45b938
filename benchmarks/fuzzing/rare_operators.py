"""Blocks of rare operators and parameters, and of subgraphs to preserve: loops, Q/DQ groups and other domains."""

import math

import numpy as np
from onnx import TensorProto, helper

from benchmarks.fuzzing.arithmetic import add_activation, add_affine, add_binary_op
from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, register_block, require
from benchmarks.fuzzing.layers import add_conv, add_linear, add_pool
from benchmarks.fuzzing.movement import add_concat, add_reshape, add_resize, add_slice, add_transpose


@register_block(2, range(1, 5))
def add_rare_function(builder: GraphBuilder, x: Value) -> Value:
    """Apply a rarely used operator to `x`, after scaling `x` into its domain."""
    small = builder.Tanh(x) * 0.8
    match name := builder.choose("Tan", "Acos", "Asin", "Atanh", "Pow", "ReduceProd", "ReduceLogSum", "Trilu", "Mod"):
        case "Pow":
            return (
                builder.Pow(builder.choose(0.5, 2), small)
                if builder.draw_bool(0.5)
                else builder.Pow(small, builder.add_constant(builder.choose(0, 2, 3, 5)))
            )
        case "ReduceProd" | "ReduceLogSum":
            return builder.emit(
                name, [small * 0.1 + 1], {"axes": builder.choose_axes(x), "keepdims": builder.choose(0, 1)}
            )[0]
        case "Trilu":
            return builder.Trilu(x, k=builder.choose(None, 1, -1), upper=builder.choose(0, 1))
        case "Mod":
            return builder.Mod(x, builder.choose(0.7, -2), fmod=1)
    return builder.emit(name, [small], {})[0]


@register_block(2, range(1, 5))
def add_rare_indexing(builder: GraphBuilder, x: Value) -> Value:
    """Apply TopK, Hardmax, ScatterElements, a variable Gather, ArgMax or ArgMin to `x`."""
    axis = builder.choose_axis(x)
    size = x.shape[axis]
    match builder.choose("top", "hard", "scatter", "lookup", "last"):
        case "top":
            return builder.emit(
                "TopK", [x], {"K": [builder.choose(1, size)], "axis": axis, "largest": builder.choose(None, 0)}, 2
            )[0]
        case "hard":
            return builder.Hardmax(x, axis=axis)
        case "scatter":
            order = (
                np.argsort(builder.numpy_rng.random(x.shape), axis)
                if builder.draw_bool(0.3)
                else np.indices(x.shape)[axis]
            )
            indices = np.take(order, range(size // 2, size), axis)
            reduction = builder.perturb(None, "add")
            return builder.ScatterElements(
                x, indices=indices, updates=builder.add_input(indices.shape), axis=axis, reduction=reduction
            )
        case "lookup":
            require(size > 1)
            return builder.Gather(x, builder.add_input(builder.choose((), (3,), (1, 4)), TensorProto.INT64), axis=axis)
    index = builder.emit(
        builder.choose("ArgMax", "ArgMin"),
        [builder.Round(x)],
        {"axis": axis, "select_last_index": builder.choose(0, 1)},
    )[0]
    return builder.Cast(index, to=TensorProto.FLOAT)


@register_block(3, [4])
def add_rare_spatial_op(builder: GraphBuilder, x: Value) -> Value:
    """Apply a rare pool, GridSample, RotaryEmbedding, stem Conv or MeanVarianceNormalization to `x`."""
    (batch, channels, height, width), kernel = x.shape, [builder.choose(1, 2, 3), builder.choose(2, 3)]
    require(min(height, width) > 4)
    window = {
        "kernel_shape": kernel,
        "strides": [builder.choose(1, 2)] * 2,
        "pads": [builder.random.randrange(k) for k in kernel * 2],
    }
    match builder.choose("lp", "global", "dilated", "indices", "full extent", "moments", "sample", "rotary", "stem"):
        case "lp":
            return builder.LpPool(x, p=builder.choose(1, 2, 3), **window)
        case "global":
            return builder.GlobalLpPool(x, p=builder.choose(1, 2))
        case "dilated":
            return builder.emit(
                builder.choose("MaxPool", "AveragePool"), [x], window | {"dilations": [2, builder.choose(1, 2)]}
            )[0]
        case "indices":
            return builder.choose(
                *(builder.Cast(y, to=TensorProto.FLOAT) for y in builder.emit("MaxPool", [x], window, 2))
            )
        case "full extent":
            return builder.emit(
                builder.choose("MaxPool", "AveragePool"), [x], {"kernel_shape": [height, builder.perturb(width, 1)]}
            )[0]
        case "sample":
            grid = builder.choose(builder.add_input, lambda shape: builder.add_weight(*shape))((batch, 3, 4, 2))
            return builder.GridSample(
                x,
                grid,
                padding_mode=builder.choose("zeros", "border", "reflection"),
                align_corners=builder.choose(0, 1),
            )
        case "rotary":
            require(width % 2 == 0)
            angles = [builder.add_weight(batch, height, width // 2) for _ in range(2)]
            return builder.RotaryEmbedding(x, *angles, interleaved=builder.choose(0, 1))
        case "stem":
            size, stride, pad = builder.choose(
                (7, 2, 3), (6, 2, 2), (4, 4, 0), (8, 8, 0), (7, 4, 3), (11, 4, 2), (2, 2, 0)
            )
            require(min(height, width) + 2 * pad >= size)
            weights = builder.add_weight(builder.choose(16, 24, 64), channels, size, size, fan_in=channels * size**2)
            return builder.Conv(x, weights, strides=[stride] * 2, pads=[pad] * 4)
    require(builder.opset >= 13)
    axes = builder.choose([0, 2, 3], [2, 3])
    node = helper.make_node(
        "MeanVarianceNormalization", [(x + builder.add_input(x.shape)).name], [builder.create_name("t")], axes=axes
    )
    return builder.add_node(node, [(x.dtype, x.shape)])[0]


@register_block(2, [4])
def add_filtered_resize(builder: GraphBuilder, x: Value) -> Value:
    """Apply a linear or cubic Resize to `x`, optionally with antialiasing."""
    require(builder.opset >= 13 and min(x.shape[2:]) > 1)
    mode, antialias = builder.choose("linear", "cubic"), builder.choose(None, 1)
    return builder.Resize(
        x,
        sizes=[*x.shape[:2], *(builder.choose(size // 2, size * 2, size * 3 // 4, 5) for size in x.shape[2:])],
        mode=mode,
        antialias=antialias,
        exclude_outside=builder.choose(0, 1) if antialias or mode == "cubic" else None,
        cubic_coeff_a=builder.choose(None, -0.5),
        coordinate_transformation_mode=builder.choose(None, None, "pytorch_half_pixel", "align_corners", "asymmetric"),
    )


@register_block(3, range(2, 5))
def add_quantized_layer(builder: GraphBuilder, x: Value) -> Value:
    """Apply an operator to `x` between Q/DQ pairs. A Conv or MatMul gets int8 weights."""

    def add_qdq(y: Value) -> Value:
        quantization_params = builder.add_constant(builder.choose(0.03, 0.05)), builder.add_constant(0, dtype)
        return builder.DequantizeLinear(builder.QuantizeLinear(y, *quantization_params), *quantization_params)

    dtype = builder.choose(np.int8, np.uint8)
    x = add_qdq(x)
    if builder.draw_bool(0.5):
        return add_qdq(
            builder.apply_block(
                x,
                add_activation,
                add_binary_op,
                add_pool,
                add_slice,
                add_concat,
                add_reshape,
                add_resize,
                add_transpose,
            )
        )
    size = builder.choose(1, 3, 8, 9)
    shape, axis = ((4, x.shape[1], size, size), 0) if x.rank == 4 else ((x.shape[-1], 4), 1)
    scale_shape = (4,) if builder.opset >= 13 and builder.draw_bool(0.5) else ()
    scale = builder.add_constant(
        builder.numpy_rng.uniform(0.01, 0.02, scale_shape) / math.sqrt(math.prod(shape)), np.float32
    )
    quantized, zero_point = (
        builder.add_constant(builder.numpy_rng.integers(-127, 128, shape), np.int8),
        builder.add_constant(np.zeros(scale_shape, np.int8)),
    )
    weights = builder.DequantizeLinear(quantized, scale, zero_point, axis=axis if scale_shape else None)
    y = (
        builder.Conv(x, weights, pads=[size // 2] * 4, strides=[builder.choose(1, 2, 3)] * 2)
        if x.rank == 4
        else x @ weights
    )
    return add_qdq(builder.Relu(y) if builder.draw_bool(0.5) else y)


@register_block(2, range(1, 5))
def add_custom_domain_op(builder: GraphBuilder, x: Value) -> Value:
    """Add an operator of another domain, after which ONNX infers neither types nor shapes."""
    node = helper.make_node("QuickGelu", [x.name], [builder.create_name("t")], domain="com.microsoft")
    return builder.apply_block(builder.add_node(node, [(x.dtype, x.shape)])[0])


@register_block(1, range(1, 5))
def add_loop(builder: GraphBuilder, x: Value) -> Value:
    """Add a Loop of one or two iterations whose state starts as `x`."""
    nodes, visible_values = builder.nodes, builder.visible_values
    step, condition = (
        Value(builder, builder.create_name("s"), dtype, ()) for dtype in (TensorProto.INT64, TensorProto.BOOL)
    )
    state = Value(builder, builder.create_name("s"), x.dtype, x.shape)
    builder.nodes, builder.visible_values = [], [*visible_values, state]
    y = builder.apply_block(builder.apply_block(state, add_affine, add_binary_op, add_conv, add_linear))
    results = (
        builder.Identity(condition),
        builder.Tanh(y if y.shape == x.shape else state + builder.ReduceMean(y, keepdims=0)),
    )
    body = helper.make_graph(
        builder.nodes, "body", [v.value_info for v in (step, condition, state)], [v.value_info for v in results]
    )
    builder.nodes, builder.visible_values = nodes, visible_values
    inputs = builder.add_constant(builder.choose(1, 2)), builder.add_constant(True), x
    return builder.add_node(
        helper.make_node("Loop", [v.name for v in inputs], [builder.create_name("t")], body=body), [(x.dtype, x.shape)]
    )[0]
