"""The subgraphs that hb_mapper 1.24.3 fuses into one layer, on every BPU generation unless stated."""

import math

import onnx_ir as ir

from patterns import Op, Pattern, any_of, const, near, var, x, y
from patterns.ops import (
    Cast,
    Clip,
    Conv,
    Erf,
    Gemm,
    HardSigmoid,
    MatMul,
    Reciprocal,
    Relu,
    Reshape,
    Sigmoid,
    Softplus,
    Sqrt,
    Tanh,
    Transpose,
)

_relu6_of_shifted = Clip(x + 3, 0, 6)

ACTIVATIONS: dict[str, Pattern] = {
    "GELU": x * (Erf(x / near(math.sqrt(2))) + 1) * 0.5,
    "SiLU": x * Sigmoid(x),
    "HardSwish": x * HardSigmoid(x, alpha=lambda alpha: math.isclose(alpha, 1 / 6, rel_tol=1e-5), beta=0.5)
    | x * _relu6_of_shifted / 6
    | x * (_relu6_of_shifted / 6),
    "Mish": x * Tanh(Softplus(x)),
}

_linear = Conv(x, ...) | Gemm(x, ...) | MatMul(x, const.w) + const.b
_conv_add = Conv(x, ..., strides=lambda strides: max(strides) <= 2) + y

LAYERS: dict[str, Pattern] = {
    "Conv+Add+ReLU": Relu(_conv_add) | Clip(_conv_add, 0, var.high),
    "Conv+ReLU": Relu(_linear) | Clip(_linear, 0, var.high),
    "Conv+Add": _conv_add,
    "Rsqrt": Reciprocal(Sqrt(x) | Sqrt(x + const.epsilon)),
}


def _get_outer_shapes(transpose: Op) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the input shape of the Reshape before `transpose`, and the output shape of the Reshape after it."""
    producer = transpose.input.producer
    return producer.input.shape if producer else (), transpose.output.consumers[0].output.shape


def _is_channel_shuffle(transpose: Op) -> bool:
    batch, groups, group_size, height, width = transpose.input.shape
    return set(_get_outer_shapes(transpose)) == {(batch, groups * group_size, height, width)}


def _is_pixel_shuffle(transpose: Op) -> bool:
    batch, channels, *block, height, width = transpose.input.shape
    expected = (batch, 4 * channels, height, width), (batch, channels, 2 * height, 2 * width)
    return block == [2, 2] and channels % 4 == 0 and _get_outer_shapes(transpose) == expected


SHUFFLES: dict[str, Pattern] = {
    "ChannelShuffle": Reshape(Transpose(Reshape(x, ...), perm=(0, 2, 1, 3, 4)).where(_is_channel_shuffle), ...),
    "PixelShuffle": Reshape(Transpose(Reshape(x, ...), perm=(0, 1, 4, 2, 5, 3)).where(_is_pixel_shuffle), ...),
}


def _is_supported_comparison(op: Op) -> bool:
    """Return whether `op` compares float32 tensors of at most rank 4, of which a variable one is not broadcast."""
    has_full_operand = any(tensor.shape == op.output.shape and not tensor.is_constant for tensor in op.inputs)
    return op.input.dtype == ir.DataType.FLOAT and op.output.rank <= 4 and has_full_operand


# Bayes only. The BPU has no boolean tensors: it writes the result of a comparison as quantized zeros and ones.
COMPARISONS: dict[str, Pattern] = {
    name: Cast(any_of(name)(x, y).where(_is_supported_comparison), to=ir.DataType.FLOAT)
    for name in ("Equal", "Greater", "Less")
}
