"""Blocks of convolutions, pools and matrix products, and the network modules built from them."""

import math
from typing import Any

import numpy as np

from benchmarks.fuzzing.arithmetic import (
    add_activation,
    add_affine,
    add_clip,
    add_condition,
    add_decomposed_activation,
    add_decomposed_norm,
    add_norm,
)
from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, register_block, require
from benchmarks.fuzzing.movement import (
    add_concat,
    add_gather_or_scatter,
    add_pad,
    add_patch_merging,
    add_resize,
    add_shuffle,
    add_slice,
    add_split_concat,
)


def _choose_window(builder: GraphBuilder, x: Value, kernels: tuple[int, ...]) -> dict[str, Any]:
    """Return random window attributes for `x`, with kernel sizes from `kernels`."""
    spatial_rank = x.rank - 2

    def choose_per_axis(*choices: int) -> list[int]:
        usual = builder.choose(*choices)
        return [builder.perturb(usual, *choices) for _ in range(spatial_rank)]

    kernel, strides = choose_per_axis(*kernels), choose_per_axis(1, 1, 1, 1, 2, 2, 3, 4)
    pads = builder.choose(
        [size // 2 for size in kernel] * 2, [0] * 2 * spatial_rank, [builder.random.randrange(k) for k in kernel * 2]
    )
    require(all(size + pads[i] + pads[spatial_rank + i] >= kernel[i] for i, size in enumerate(x.shape[2:])))
    if builder.draw_bool(0.1) and all(map(int.__ge__, kernel, strides)):
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": builder.choose("SAME_UPPER", "SAME_LOWER")}
    return {"kernel_shape": kernel, "strides": strides, "pads": pads}


def _emit_conv(
    builder: GraphBuilder, x: Value, filters: int, kernel_shape: list[int], group: int = 1, **window: Any
) -> Value:
    shape = filters, x.shape[1] // group, *kernel_shape
    bias = builder.add_weight(filters) if builder.draw_bool(0.7) else None
    return builder.Conv(x, builder.add_weight(*shape, fan_in=math.prod(shape[1:])), B=bias, group=group, **window)


def _emit_same_padded_conv(
    builder: GraphBuilder, x: Value, filters: int, kernel: int, group: int = 1, stride: int = 1
) -> Value:
    dilation = builder.perturb(1, 2, 5)
    window = {"pads": [kernel // 2 * dilation] * 4, "dilations": [dilation] * 2, "strides": [stride] * 2}
    return _emit_conv(builder, x, filters, [kernel] * 2, group, **window)


def _add_optional_activation(builder: GraphBuilder, x: Value) -> Value:
    return builder.choose(
        lambda y: y,
        builder.Relu,
        builder.Relu,
        lambda y: builder.apply_block(y, add_activation, add_clip, add_affine, add_decomposed_activation),
    )(x)


@register_block(14, [3, 4, 5])
def add_conv(builder: GraphBuilder, x: Value) -> Value:
    """Apply a random Conv to `x`, optionally between operators that can be folded into it."""
    x = (
        builder.apply_block(
            x,
            add_pad,
            add_affine,
            add_gather_or_scatter,
            add_slice,
            add_resize,
            add_concat,
            add_shuffle,
            add_patch_merging,
        )
        if builder.draw_bool(0.35)
        else x
    )
    require(3 <= x.rank <= 5)
    group, window = (
        builder.choose(1, 1, 1, x.shape[1], builder.choose_divisor(x.shape[1])),
        _choose_window(builder, x, (1, 1, 1, 2, 3, 3, 3, 4, 5, 7, 9)),
    )
    if "pads" in window and builder.draw_bool(0.15):
        window["dilations"] = [builder.choose(1, 2, 2, 3) for _ in x.shape[2:]]
        require(all(size > (k - 1) * d for size, k, d in zip(x.shape[2:], window["kernel_shape"], window["dilations"])))
    y = _emit_conv(builder, x, group * builder.choose(1, 1, 2, 3, 4, 8, 16), group=group, **window)
    return (
        builder.apply_block(y, add_affine, add_affine, add_activation, add_split_concat, add_shuffle, add_slice)
        if builder.draw_bool(0.5)
        else y
    )


@register_block(4, [3, 4])
def add_conv_transpose(builder: GraphBuilder, x: Value) -> Value:
    """Apply a random ConvTranspose to `x`, optionally between operators that can be folded into it."""
    x = builder.apply_block(x, add_pad, add_affine) if builder.draw_bool(0.3) else x
    require(3 <= x.rank <= 4)
    group, window = (
        builder.choose(1, 1, builder.choose_divisor(x.shape[1])),
        _choose_window(builder, x, (1, 2, 2, 3, 4, 4, 5)),
    )
    if "pads" in window:
        window["output_padding"] = builder.choose(
            None, [builder.random.randrange(stride) for stride in window["strides"]]
        )
        window["dilations"] = builder.perturb(None, [2] * (x.rank - 2))
    filters = builder.choose(1, 2, 4)
    weights = builder.add_weight(x.shape[1], filters, *window["kernel_shape"], fan_in=x.shape[1])
    y = builder.ConvTranspose(
        x, weights, B=builder.choose(None, builder.add_weight(filters * group)), group=group, **window
    )
    return builder.apply_block(y, add_affine) if builder.draw_bool(0.4) else y


@register_block(8, [4])
def add_conv_branches(builder: GraphBuilder, x: Value) -> Value:
    """Add parallel Convs of `x` that are summed or concatenated, as in RepVGG, Inception and CSP."""
    filters, stride = builder.choose(x.shape[1], x.shape[1], 4), builder.choose(1, 1, 1, 2)
    groups = builder.choose(1, 1, builder.choose_divisor(math.gcd(filters, x.shape[1])))
    parts = [
        _emit_same_padded_conv(builder, x, filters, builder.choose(1, 1, 3), builder.perturb(groups, 1), stride)
        for _ in range(builder.choose(1, 2, 2, 3))
    ]
    parts = [_add_optional_activation(builder, part) for part in parts] if builder.draw_bool(0.5) else parts
    first, *others = builder.shuffle(parts + [x] * (len(parts) == 1 or builder.draw_bool(0.2)))
    y = (
        sum(others, first)
        if builder.draw_bool(0.5)
        else builder.Concat(first, *others, axis=builder.choose_axis(x, builder.perturb(1, 2)))
    )
    return builder.apply_block(y, add_affine, add_shuffle, add_conv) if builder.draw_bool(0.6) else y


@register_block(6, [4])
def add_inverted_bottleneck(builder: GraphBuilder, x: Value) -> Value:
    """Add an inverted bottleneck in which the expansion, depthwise Conv, gate and residual are each optional."""
    y, hidden = x, builder.choose(3, 6, 12, 16, 20, 44)
    if builder.draw_bool(0.8):
        y = _add_optional_activation(builder, _emit_same_padded_conv(builder, y, hidden, builder.choose(1, 1, 3)))
    require(y.rank == 4)
    if builder.draw_bool(0.6):
        y = _add_optional_activation(
            builder,
            _emit_same_padded_conv(
                builder, y, y.shape[1], builder.choose(3, 3, 5), y.shape[1], builder.choose(1, 1, 2)
            ),
        )
    require(y.rank == 4)
    if builder.draw_bool(0.2):
        y = y * builder.Sigmoid(_emit_same_padded_conv(builder, builder.GlobalAveragePool(y), y.shape[1], 1))
    y = _emit_same_padded_conv(builder, y, x.shape[1], builder.choose(1, 1, 3))
    return y + x if y.shape == x.shape and builder.draw_bool(0.5) else y


@register_block(7, [3, 4, 5])
def add_pool(builder: GraphBuilder, x: Value) -> Value:
    """Apply a global or windowed pool to `x`, or a spatial pyramid of MaxPools."""
    if builder.draw_bool(0.15):
        return builder.emit(builder.choose("GlobalAveragePool", "GlobalMaxPool"), [x], {})[0]
    if x.rank == 4 and builder.draw_bool(0.15):
        sizes = builder.choose((3, 5, 7), (5, 9, 13), (3, 7), (5, 3))
        return builder.Concat(x, *(builder.MaxPool(x, kernel_shape=[k, k], pads=[k // 2] * 4) for k in sizes), axis=1)
    window = _choose_window(builder, x, (1, 2, 2, 3, 3, 4, 5, 6, 8, 9))
    if "pads" in window and builder.draw_bool(0.25):
        window["ceil_mode"] = 1
        # Before opset 22, ONNX's shape inference counts a last window that starts in the padding, and runtimes do not.
        sides = zip(
            x.shape[2:], window["kernel_shape"], window["strides"], window["pads"], window["pads"][x.rank - 2 :]
        )
        require(all(math.ceil((n + a + b - k) / s) * s < n + a for n, k, s, a, b in sides))
    if builder.draw_bool(0.5):
        return builder.MaxPool(x, **window)
    return builder.AveragePool(x, count_include_pad=builder.choose(None, 1), **window)


def _emit_linear(builder: GraphBuilder, x: Value, features: int) -> Value:
    y = x @ builder.add_weight(x.shape[-1], features, fan_in=x.shape[-1])
    return (
        y + builder.add_weight(*builder.perturb((features,), (), builder.choose_broadcast_shape(y)))
        if builder.draw_bool(0.7)
        else y
    )


@register_block(8, range(1, 6))
def add_linear(builder: GraphBuilder, x: Value) -> Value:
    """Multiply `x` by a weight matrix, as a Gemm or as a MatMul with the weights on either side."""
    x = builder.apply_block(x, add_affine, add_pad, add_gather_or_scatter, add_norm) if builder.draw_bool(0.3) else x
    require(x.rank)
    features, size = builder.choose(1, 3, 4, 8, x.shape[-1]), x.shape[-1]
    if x.rank == 2 and builder.draw_bool(0.6):
        transpose_x, transpose_w = builder.perturb(0, 1), builder.choose(0, 1)
        rows, size = x.shape[::-1] if transpose_x else x.shape
        weights = builder.add_weight(*((features, size) if transpose_w else (size, features)), fan_in=size)
        bias = builder.choose(
            None, builder.add_weight(*builder.perturb((features,), (), (1, features), (rows, 1), (rows, features)))
        )
        y = builder.Gemm(
            x,
            weights,
            C=bias,
            transA=transpose_x,
            transB=transpose_w,
            alpha=builder.perturb(1.0),
            beta=builder.perturb(1.0),
        )
    elif builder.draw_bool(0.15):
        y = builder.add_weight(*builder.choose((), (features,)), x.shape[-2:][0], fan_in=x.shape[-2:][0]) @ x
    elif builder.draw_bool(0.15):
        y = x @ builder.add_weight(
            *builder.choose((size,), (*x.shape[:-2], size, features), (1, size, features)), fan_in=size
        )
    else:
        y = _emit_linear(builder, x, features)
    return builder.apply_block(y, add_affine) if builder.draw_bool(0.4) else y


@register_block(2, range(1, 5))
def add_einsum(builder: GraphBuilder, x: Value) -> Value:
    """Contract `x` with an input or a weight by a random Einsum equation."""
    left = "abcd"[: x.rank]
    sizes = dict(zip(left, x.shape)) | {"z": 3}
    right = builder.shuffle([letter for letter in sizes if builder.draw_bool(0.6)] or ["a"])
    result = builder.shuffle([letter for letter in sizes if letter in (*left, *right) and builder.draw_bool(0.7)])
    shape = [sizes[letter] for letter in right]
    other = builder.add_input(shape) if builder.draw_bool(0.5) else builder.add_weight(*shape)
    return builder.Einsum(x, other, equation=f"{left},{''.join(right)}->{''.join(result)}")


def _add_attention_mask(builder: GraphBuilder, scores: Value) -> Value:
    """Return `scores` unchanged, or with a bias, a causal mask or a variable mask applied."""
    fill, causal = builder.choose(-1e4, -1e9, -np.inf, -5.0), np.tri(*scores.shape[-2:], dtype=bool)
    match builder.choose("none", "none", "none", "bias", "add", "where", "variable"):
        case "bias":
            return scores + builder.add_weight(*scores.shape[builder.choose(-2, -3) :])
        case "add":
            return scores + np.where(causal, 0, fill)
        case "where":
            return builder.Where(builder.add_constant(causal), scores, fill)
        case "variable":
            return builder.Where(add_condition(builder, scores), *builder.shuffle([scores, max(fill, -1e9)]))
    return scores


@register_block(6, [3])
def add_attention(builder: GraphBuilder, x: Value) -> Value:
    """Apply multi-head self-attention to `x`, decomposed or as the Attention operator."""
    (batch, tokens, width), heads = x.shape, builder.choose_divisor(x.shape[2])
    y = builder.apply_block(x, add_norm, add_decomposed_norm) if builder.draw_bool(0.3) else x
    if builder.draw_bool(0.5):
        packed = builder.Reshape(_emit_linear(builder, y, 3 * width), shape=[batch, tokens, 3, heads, -1])
        packed = builder.Transpose(packed, perm=[2, 0, 3, 1, 4])
        q, k, v = (builder.Gather(packed, indices=builder.perturb(index, 0)) for index in range(3))
    else:
        parts = (builder.Reshape(_emit_linear(builder, y, width), shape=[batch, tokens, heads, -1]) for _ in range(3))
        q, k, v = (builder.Transpose(part, perm=[0, 2, 1, 3]) for part in parts)
    if builder.opset >= 23 and builder.draw_bool(0.5):
        mask = builder.choose(
            None, builder.add_weight(tokens, tokens), builder.add_constant(np.tri(tokens, dtype=bool))
        )
        mixed = builder.Attention(
            q, k, v, attn_mask=mask, is_causal=builder.choose(0, 1), scale=builder.choose(None, 0.3)
        )
    else:
        keys = builder.Transpose(k, perm=[0, 1, 3, 2])
        scores = (q * 0.4) @ keys if builder.draw_bool(0.5) else (q @ keys) / 2.5
        weights = builder.Softmax(
            _add_attention_mask(builder, scores), axis=builder.choose_axis(scores, builder.perturb(3, 2))
        )
        mixed = (builder.Where(builder.IsNaN(weights), 0, weights) if builder.draw_bool(0.15) else weights) @ v
    merged = builder.Reshape(builder.Transpose(mixed, perm=builder.perturb([0, 2, 1, 3], [0, 1, 2, 3])), shape=x.shape)
    return x + _emit_linear(builder, merged, width) if builder.draw_bool(0.7) else merged


@register_block(4, [3, 4])
def add_mixer(builder: GraphBuilder, x: Value) -> Value:
    """Add a norm and an MLP over the last axis. A 4-D `x` is first converted to tokens or to channels-last."""
    if x.rank == 4 and builder.draw_bool(0.5):
        tokens = builder.Transpose(builder.Reshape(x, shape=[*x.shape[:2], -1]), perm=[0, 2, 1])
        tokens = builder.apply_block(tokens, add_attention, add_mixer)
        require(tokens.size == x.size)
        return builder.Reshape(builder.Transpose(tokens, perm=[0, 2, 1]), shape=x.shape)
    y = builder.apply_block(
        builder.Transpose(x, perm=[0, 2, 3, 1]) if x.rank == 4 else x, add_norm, add_decomposed_norm
    )
    require(y.rank)
    y = _emit_linear(
        builder,
        builder.apply_block(_emit_linear(builder, y, builder.choose(4, 16)), add_decomposed_activation, add_activation),
        y.shape[-1],
    )
    return x + (builder.Transpose(y, perm=[0, 3, 1, 2]) if x.rank == 4 else y)


@register_block(1, [3])
def add_recurrent_layer(builder: GraphBuilder, x: Value) -> Value:
    """Apply an RNN, GRU or LSTM to `x`, and return its sequence output or its final state."""
    require(x.shape[0] <= 3)
    (name, gates), hidden = builder.choose(("RNN", 1), ("GRU", 3), ("LSTM", 4)), builder.choose(2, 3)
    direction = builder.choose("forward", "reverse", "bidirectional")
    rows = 1 + (direction == "bidirectional"), gates * hidden
    weights = builder.add_weight(*rows, x.shape[2], fan_in=x.shape[2]), builder.add_weight(*rows, hidden, fan_in=hidden)
    parameters = {
        "hidden_size": hidden,
        "direction": direction,
        "B": builder.choose(None, builder.add_weight(rows[0], 2 * rows[1])),
    }
    return builder.choose(*builder.emit(name, [x, *weights], parameters, 2))
