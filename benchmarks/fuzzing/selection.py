"""Blocks that select and index, and variants of convolutions and recurrences."""

import numpy as np
from onnx import TensorProto, helper

from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, register_block, require


def _add_comparison(builder: GraphBuilder, left: Value, right: Value | float) -> Value:
    op_type = builder.choose("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    return builder.emit(op_type, [left, right], {})[0]


@register_block(2, range(1, 5))
def add_masked_assignment(builder: GraphBuilder, x: Value) -> Value:
    """Assign a function of the selected elements of `x`, or of another tensor, to those elements."""
    require(builder.opset >= 11)
    mask, source = _add_comparison(builder, x, builder.choose(0, 0, 0.5)), builder.perturb(x, builder.Neg(x))
    non_zero, indices, selected, updates, result = (builder.create_name("t") for _ in range(5))
    operands = builder.shuffle([selected, builder.add_constant(0.25).name])
    builder.nodes += [  # their shapes depend on the data, so later blocks must not see them
        helper.make_node("NonZero", [mask.name], [non_zero]),
        helper.make_node("Transpose", [non_zero], [indices], perm=[1, 0]),
        helper.make_node("GatherND", [source.name, indices], [selected]),
        helper.make_node(builder.choose("Mul", "Mul", "Sub"), operands, [updates]),
    ]
    return builder.add_node(helper.make_node("ScatterND", [x.name, indices, updates], [result]), [(x.dtype, x.shape)])[
        0
    ]


@register_block(3, range(1, 5))
def add_comparison_logic(builder: GraphBuilder, x: Value) -> Value:
    """Select by comparisons of `x`: an extremum, a guarded division, or a combination of two masks."""
    other = builder.choose_similar_value(x)
    match builder.choose("extremum", "division", "logic"):
        case "extremum":
            return builder.Where(_add_comparison(builder, x, other), *builder.shuffle([x, other]))
        case "division":
            divisor = builder.Round(other)
            return builder.Where(builder.Equal(divisor, 0), builder.choose(0, 1), x / divisor)
    first = _add_comparison(builder, builder.Round(x), builder.choose(0, 1))
    mask = builder.emit(
        builder.choose("And", "Or", "Xor"), [builder.Not(first), _add_comparison(builder, x, other)], {}
    )[0]
    return builder.Where(mask, x, other * 2) + builder.Cast(first, to=TensorProto.FLOAT)


@register_block(3, range(2, 5))
def add_fixed_indexing(builder: GraphBuilder, x: Value) -> Value:
    """Apply ReverseSequence, a scatter with repeated indices, TopK and a gather, or a Clip with a computed bound."""
    match builder.choose("reverse", "scatter", "top", "clip"):
        case "reverse":
            time_axis = builder.choose(0, 1)
            step_count, batch = x.shape[time_axis], x.shape[1 - time_axis]
            lengths = builder.numpy_rng.integers(builder.choose(1, step_count), step_count + 1, batch)
            return builder.ReverseSequence(x, sequence_lens=lengths, time_axis=time_axis, batch_axis=1 - time_axis)
        case "scatter":
            axis = builder.random.randrange(x.rank)
            indices = builder.numpy_rng.integers(-3, 3, x.shape[axis])[np.indices(x.shape)[axis]]
            data = builder.add_weight(*x.shape[:axis], 3, *x.shape[axis + 1 :])
            reduction = builder.choose("add", "add", "max", "min", "mul")
            return builder.ScatterElements(data, indices=indices, updates=x, axis=axis, reduction=reduction)
        case "top":
            scores = builder.add_input([size if axis == 1 else 1 for axis, size in enumerate(x.shape)])
            top = builder.emit("TopK", [scores], {"K": [(x.shape[1] + 1) // 2], "axis": 1}, 2)[1]
            return builder.GatherElements(x, builder.Tile(top, repeats=[x.shape[0], 1, *x.shape[2:]]), axis=1)
    return builder.Clip(x, **{builder.choose("min", "max"): builder.ReduceMax(x, keepdims=0) - 1})


@register_block(3, [4])
def add_convolution_variant(builder: GraphBuilder, x: Value) -> Value:
    """Apply a deformable, modulated or SpaceToBatch convolution, or a MaxPool and MaxUnpool, to `x`."""
    (batch, channels, height, width), filter_count = x.shape, builder.choose(2, 4)
    weights = builder.add_weight(filter_count, channels, 3, 3, fan_in=9 * channels)
    match builder.choose("deformable", "modulated", "dilated", "unpool"):
        case "deformable":
            group_count = builder.choose_divisor(channels)
            require(group_count <= 2)
            offsets = builder.add_input((batch, 18 * group_count, height, width))
            mask = builder.choose(None, builder.add_input((batch, 9 * group_count, height, width)))
            return builder.DeformConv(x, weights, offsets, mask=mask, pads=[1] * 4, offset_group=group_count)
        case "modulated":
            weights = weights * builder.add_input(builder.perturb((1, channels, 1, 1), (filter_count, channels, 1, 1)))
            norms = builder.Sqrt(builder.ReduceSum(weights * weights, axes=[1, 2, 3]) + 0.1)
            return builder.Conv(x, builder.choose(weights, weights * builder.Reciprocal(norms)), pads=[1] * 4)
        case "dilated":
            padded = builder.Pad(
                builder.Transpose(x, perm=[1, 0, 2, 3]), pads=[0, 0, 2, 2, 0, 0, 2 + height % 2, 2 + width % 2]
            )
            blocks = builder.Transpose(builder.SpaceToDepth(padded, blocksize=2), perm=[1, 0, 2, 3])
            blocks = builder.Transpose(builder.Conv(blocks, weights), perm=[1, 0, 2, 3])
            merged = builder.DepthToSpace(blocks, blocksize=2, mode=builder.perturb(None, "CRD"))
            return builder.Slice(
                builder.Transpose(merged, perm=[1, 0, 2, 3]), starts=[0, 0], ends=[height, width], axes=[2, 3]
            )
    require(height % 2 == width % 2 == 0)
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled, indices = builder.emit("MaxPool", [builder.Relu(x)], window, 2)
    return builder.MaxUnpool(pooled + 1, indices, **window)


@register_block(1, [3])
def add_bidirectional_recurrence(builder: GraphBuilder, x: Value) -> Value:
    """Apply a bidirectional GRU or LSTM with initial states to `x`, and return one of its outputs."""
    op_type, gate_count = builder.choose(("GRU", 3), ("LSTM", 4))
    (_, batch, input_size), hidden_size = x.shape, builder.choose(2, 5)
    weights = [builder.add_weight(2, gate_count * hidden_size, size, fan_in=size) for size in (input_size, hidden_size)]
    parameters = {
        "B": builder.add_weight(2, 2 * gate_count * hidden_size),
        "initial_h": builder.choose(None, builder.add_weight(2, batch, hidden_size)),
        "hidden_size": hidden_size,
        "direction": "bidirectional",
    }
    return builder.choose(*builder.emit(op_type, [x, *weights], parameters, 2))
