"""Generates models of one random convolution, pool, reduction or normalization from a `random.Random`."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from tests.small_models import build_model_from_text


def build_single_node_model(op_type, shape, *operands, opset=19, **attributes):
    """Return a model of one `op_type` node on an input of `shape`. Each operand is a constant or an input shape."""
    shapes = {"x": shape} | {f"in{i}": operand for i, operand in enumerate(operands) if isinstance(operand, list)}
    constants = [numpy_helper.from_array(a, f"in{i}") for i, a in enumerate(operands) if isinstance(a, np.ndarray)]
    node = helper.make_node(op_type, ["x", *(f"in{i}" for i in range(len(operands)))], ["y"], **attributes)
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in shapes.items()]
    output_type = TensorProto.INT64 if op_type.startswith("Arg") else TensorProto.FLOAT
    outputs = [helper.make_tensor_value_info("y", output_type, shape if "Norm" in op_type else None)]
    graph = helper.make_graph([node], op_type, inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return shape_inference.infer_shapes(model)


def sample_normal(random, *shape):
    return np.random.default_rng(random.getrandbits(32)).normal(size=shape).astype(np.float32)


def _sample_per_axis(random, count, options):
    return [random.choice(options)] * count if random.random() < 0.6 else random.choices(options, k=count)


def _sample_window(random, kernels, strides, dilations, get_max_pad):
    """Return random input sizes, and the attributes of a window that fits them."""
    spatial_rank = random.choice([1, 2, 2, 2, 2, 2, 3])
    kernel = _sample_per_axis(random, spatial_rank, kernels if spatial_rank < 3 else [1, 2, 3])
    stride, dilation = (
        _sample_per_axis(random, spatial_rank, strides),
        _sample_per_axis(random, spatial_rank, dilations),
    )
    stride = kernel if random.random() < 0.15 else stride
    effective_kernel = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
    max_pads = [get_max_pad(k, r) for k, r in zip(kernel, effective_kernel)] * 2
    centered_pads = [min(r // 2, max_pad) for r, max_pad in zip(effective_kernel * 2, max_pads)]
    pads = random.choice([[0] * 2 * spatial_rank, centered_pads, [random.randint(0, max_pad) for max_pad in max_pads]])
    margins = _sample_per_axis(random, spatial_rank, [0, 0, 1, 4, 7, 10, 15])
    sizes = [
        max(r - pads[i] - pads[spatial_rank + i], 1) + margin
        for i, (r, margin) in enumerate(zip(effective_kernel, margins))
    ]
    return sizes, {"kernel_shape": kernel, "strides": stride, "dilations": dilation, "pads": pads}


def _sample_channels(random):
    """Return a group count, and the input and output channels per group."""
    return random.choice([(1, 3, 4), (1, 3, 4), (1, 1, 1), (4, 1, 1), (3, 1, 2), (2, 3, 2)])


def generate_conv(random, computed_weights=False):
    sizes, window = _sample_window(random, [1, 2, 3, 3, 4, 5, 7, 9, 11], [1, 1, 2, 2, 3, 4, 6], [1, 1, 1, 1, 2, 3], max)
    group, in_channels, out_channels = _sample_channels(random)
    weights = [group * out_channels, in_channels, *window["kernel_shape"]]
    operands = [
        weights if computed_weights else sample_normal(random, *weights),
        sample_normal(random, group * out_channels),
    ]
    shape = [random.choice([1, 1, 2]), group * in_channels, *sizes]
    return build_single_node_model("Conv", shape, *operands[: random.randint(1, 2)], group=group, **window)


def generate_dynamic_weight_conv(random):
    return generate_conv(random, computed_weights=True)


def generate_quantized_conv(random):
    """Return a Conv with dequantized int8 weights, and strides of 1 or of the kernel size."""
    kernel, (_, in_channels, out_channels) = _sample_per_axis(random, 2, [2, 3, 4]), _sample_channels(random)
    constants = {
        "w": (sample_normal(random, out_channels, in_channels, *kernel) * 20).astype(np.int8),
        "scale": 0.02,
        "zero": np.int8(3),
    }
    body = f"k = DequantizeLinear(w, scale, zero); y = Conv<strides={random.choice([kernel, [1, 1]])}>(x, k)"
    return build_model_from_text(body, f"float[1,{in_channels},12,12] x", **constants)


def generate_many_channel_conv(random):
    """Return a 1x1 or 3x3 Conv with irregular channel and group counts."""
    group, in_channels, out_channels = random.choice(
        [(1, 70, 3), (1, 3, 99), (40, 1, 1), (37, 2, 3), (2, 3, 2), (5, 1, 1)]
    )
    kernel, stride = random.choice([1, 3]), random.choice([1, 2])
    operands = [
        sample_normal(random, group * out_channels, in_channels, kernel, kernel),
        sample_normal(random, group * out_channels),
    ][: random.randint(1, 2)]
    return build_single_node_model(
        "Conv", [1, group * in_channels, 5, 4], *operands, group=group, strides=[stride] * 2, pads=[kernel // 2] * 4
    )


def generate_conv_transpose(random):
    _, window = _sample_window(
        random, [1, 2, 3, 4, 5, 8], [1, 2, 2, 3, 4], [1, 1, 1, 2], lambda _, effective_kernel: effective_kernel // 2
    )
    group, in_channels, out_channels = _sample_channels(random)
    operands = [
        sample_normal(random, group * in_channels, out_channels, *window["kernel_shape"]),
        sample_normal(random, group * out_channels),
    ]
    output_padding = [random.randrange(stride) for stride in window["strides"]]
    shape = [random.choice([1, 1, 2]), group * in_channels, *(random.randint(2, 5) for _ in output_padding)]
    return build_single_node_model(
        "ConvTranspose", shape, *operands[: random.randint(1, 2)], group=group, output_padding=output_padding, **window
    )


def _generate_pool(random, op_type, **attributes):
    kernels, strides = [1, 2, 3, 3, 4, 5, 6, 9, 12], [1, 1, 2, 2, 3, 4, 6]
    sizes, window = _sample_window(
        random,
        kernels,
        strides,
        [1] * 5 + [2],
        lambda kernel, effective_kernel: (kernel - 1) * (kernel == effective_kernel),
    )
    return build_single_node_model(op_type, [random.choice([1, 1, 2]), 3, *sizes], opset=22, **window, **attributes)


def generate_max_pool(random):
    return _generate_pool(random, "MaxPool", ceil_mode=int(random.random() < 0.3))


def generate_single_row_max_pool(random):
    """Return a MaxPool over an input of height 1."""
    kernel, stride = random.choice([2, 3]), random.choice([1, 2])
    return build_single_node_model(
        "MaxPool", [1, 2, 1, 9], kernel_shape=[1, kernel], strides=[1, stride], pads=[0, kernel // 2] * 2
    )


def generate_average_pool(random):
    return _generate_pool(
        random, "AveragePool", ceil_mode=int(random.random() < 0.3), count_include_pad=random.randint(0, 1)
    )


def generate_lp_pool(random):
    return _generate_pool(random, "LpPool", p=random.randint(1, 3), ceil_mode=int(random.random() < 0.3))


def generate_global_pool(random):
    sizes = [random.choice([1, 5, 12, 33, 40]) for _ in range(random.choice([1, 2, 2, 2, 3]))]
    return build_single_node_model(
        random.choice(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]), [1, 2, *sizes]
    )


def generate_lrn(random):
    return build_single_node_model(
        "LRN", [1, random.randint(1, 9), 3, 4], size=random.choice([1, 3, 5]), alpha=0.3, bias=2.0
    )


def _sample_shape(random, min_rank=1):
    rank = random.choice([rank for rank in (1, 2, 3, 3, 4, 4, 4, 5) if rank >= min_rank])
    return [random.choice([1, 1, 2]) if rank > 2 else 3, *(random.choice([1, 2, 3, 5, 6]) for _ in range(rank - 1))]


def _sample_axis(random, shape):
    return random.randrange(-len(shape), len(shape))


def generate_reduction(random, reduction_types=("Mean", "Sum", "Max", "Min")):
    shape = _sample_shape(random)
    axes = random.sample(range(len(shape)), min(random.choice([1, 1, 2, 3]), len(shape)))
    keepdims = int(len(axes) == len(shape) or random.random() < 0.6)
    return build_single_node_model(f"Reduce{random.choice(reduction_types)}", shape, np.array(axes), keepdims=keepdims)


def generate_composite_reduction(random):
    return generate_reduction(random, ("L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Prod"))


def generate_cumsum(random):
    shape, flags = _sample_shape(random), {name: random.randint(0, 1) for name in ("exclusive", "reverse")}
    return build_single_node_model("CumSum", shape, np.array(_sample_axis(random, shape)), **flags)


def generate_arg_reduction(random):
    shape, flags = _sample_shape(random, 2), {name: random.randint(0, 1) for name in ("keepdims", "select_last_index")}
    return build_single_node_model(
        random.choice(["ArgMax", "ArgMin"]), shape, axis=_sample_axis(random, shape), **flags
    )


def generate_softmax(random):
    shape = _sample_shape(random)
    return build_single_node_model(
        random.choice(["Softmax", "Softmax", "LogSoftmax"]), shape, axis=_sample_axis(random, shape)
    )


def generate_layer_norm(random):
    shape, op_type = _sample_shape(random), random.choice(["LayerNormalization", "RMSNormalization"])
    axis = random.choice([-1, _sample_axis(random, shape)])
    count = 1 if op_type == "RMSNormalization" else random.randint(1, 2)
    operands = [shape[axis:] if random.random() < 0.2 else sample_normal(random, *shape[axis:]) for _ in range(count)]
    return build_single_node_model(op_type, shape, *operands, opset=23, axis=axis, epsilon=0.1)


def generate_channel_norm(random):
    shape = _sample_shape(random, 3)
    vectors = [sample_normal(random, shape[1]) for _ in range(3)]
    groups = math.gcd(shape[1], random.randint(1, 6))
    return random.choice(
        [
            lambda: build_single_node_model("BatchNormalization", shape, *vectors, np.exp(vectors[0]), epsilon=0.1),
            lambda: build_single_node_model("InstanceNormalization", shape, *vectors[:2], epsilon=0.1),
            lambda: build_single_node_model(
                "GroupNormalization", shape, *vectors[:2], opset=21, num_groups=groups, epsilon=0.1
            ),
        ]
    )()


def generate_unscaled_norm(random):
    shape = _sample_shape(random)
    if random.random() < 0.3:
        return build_single_node_model(
            "MeanVarianceNormalization", [2, 3, 4, 5], axes=random.choice([[0, 2, 3], [1], [2, 3]])
        )
    return build_single_node_model("LpNormalization", shape, axis=_sample_axis(random, shape), p=random.randint(1, 2))


def generate_col2im(random):
    spatial_rank = random.randint(1, 3)
    rng = np.random.default_rng(random.getrandbits(32))
    block, strides, dilations = rng.integers(1, 4, (3, spatial_rank))
    dilations = dilations if spatial_rank == 2 else np.ones_like(dilations)
    image, pads = rng.integers(7, 11, spatial_rank), rng.integers(0, 3, (2, spatial_rank))
    blocks = (image + pads.sum(0) - (block - 1) * dilations - 1) // strides + 1
    window = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.ravel().tolist()}
    return build_single_node_model("Col2Im", [2, 3 * int(block.prod()), int(blocks.prod())], image, block, **window)
