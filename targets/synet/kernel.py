"""Simd's `SimdSynetMergedConvolution8i` in numpy: every float32 operation in the order of its scalar code.

Follows src/Simd/SimdBaseSynetMergedConvolution8i.cpp and SimdSynet.h of Simd 7.1.162, as built for x86-64.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from patterns import Array
from targets.quantization import Range

Mode: TypeAlias = Literal["narrowed", "precise", "overflow"]
MIN_SCALE = np.float32(1e-7)  # a channel with a smaller scale counts as dead, and gets scale 1


class IntegerRanges(NamedTuple):
    unsigned_max: int
    signed_min: int
    signed_max: int


INTEGER_RANGES = {
    "narrowed": IntegerRanges(180, -90, 90),
    "precise": IntegerRanges(255, -128, 127),
    "overflow": IntegerRanges(255, -128, 127),
}


class Activation(IntEnum):
    """`SimdConvolutionActivationType`."""

    IDENTITY = 0
    RELU = 1
    LEAKY_RELU = 2  # slope
    RESTRICT_RANGE = 3  # low, high
    PRELU = 4  # a slope for each channel
    ELU = 5  # alpha
    HSWISH = 6  # shift, scale
    MISH = 7  # threshold
    HARD_SIGMOID = 8  # scale, shift
    SWISH = 9  # slope
    GELU = 10


@dataclass(frozen=True, eq=False)
class Convolution:
    """One stage of a chain. `weight` is [kY, kX, srcC, dstC], or [kY, kX, 1, C] if `depthwise`."""

    weight: Array
    bias: Array | None = None
    stride: int = 1
    pads: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    depthwise: bool = False
    activation: Activation = Activation.IDENTITY
    params: Array | Sequence[float] = ()

    @property
    def bias_or_zeros(self) -> Array:
        return np.zeros(self.weight.shape[-1], np.float32) if self.bias is None else self.bias.astype(np.float32)


class Quantizer:
    """The uint8 quantization parameters of a tensor: a scale for each channel, and one zero point."""

    def __init__(self, statistics: Range, mode: Mode = "narrowed") -> None:
        low, high = (np.asarray(bound, np.float32) for bound in statistics)
        self.mode, self.integer_ranges = mode, INTEGER_RANGES[mode]
        self.zero_point = -self.integer_ranges.signed_min if (low < 0).any() else 0
        max_magnitude = self.integer_ranges.signed_max if self.zero_point else self.integer_ranges.unsigned_max
        scale = np.maximum(abs(low), abs(high)) / max_magnitude
        self.is_dead: Array = scale < MIN_SCALE
        self.scale: Array = np.where(self.is_dead, np.float32(1), scale)
        self.inverse_scale: Array = (1 / self.scale.astype(np.float64)).astype(np.float32)

    def quantize(self, x: Array) -> Array:
        """Return the uint8 quantized values of the channels-last array `x`."""
        rounded = np.rint(x * self.inverse_scale + self.zero_point)
        quantized: Array = np.clip(rounded, 0, self.integer_ranges.unsigned_max)
        return quantized.astype(np.uint8)

    def dequantize(self, quantized: Array) -> Array:
        """Return the float32 values of the channels-last array `quantized`."""
        values: Array = quantized * self.scale + -self.zero_point * self.scale
        return values


class IntegerWeights(NamedTuple):
    """The convolution is `sum(quantized_input * weight) * norm + bias`. `bias` compensates for the zero point."""

    weight: Array
    norm: Array
    bias: Array


def quantize_weights(conv: Convolution, input_quantizer: Quantizer) -> IntegerWeights:
    """Return the int8 weights of the ordinary convolution `conv`, with the scales of `input_quantizer` folded in."""
    _, min_weight, max_weight = input_quantizer.integer_ranges
    folded = conv.weight.astype(np.float32) / input_quantizer.inverse_scale[:, None]
    with np.errstate(divide="ignore", over="ignore"):
        scale = max_weight / abs(folded).max((0, 1, 2))
    weight = np.clip(np.rint(folded * np.where(np.isinf(scale), np.float32(0), scale)), min_weight, max_weight)
    divisor = 2 if input_quantizer.mode == "overflow" and input_quantizer.zero_point else 1
    if divisor == 2:  # 7-bit weights keep most sums of two products within int16
        weight = np.where(weight % 2, 4 * np.rint(weight / 4), weight)
    zero_point_offset = -input_quantizer.zero_point * weight.sum((0, 1, 2), dtype=np.float64)
    bias = conv.bias_or_zeros + zero_point_offset.astype(np.float32) / scale
    return IntegerWeights((weight / divisor).astype(np.int8), divisor / scale, bias)


def merged_convolution(
    src: Array,
    convolutions: Sequence[Convolution],
    statistics: Sequence[Array],
    *,
    uint8_output: bool = False,
    mode: Mode = "narrowed",
) -> Array:
    """Return the kernel's output for the NHWC `src`: float32, or uint8 quantized with the first pair of statistics.

    `statistics` are the kernel's six arrays: the minima and maxima by channel of the chain's input, of its last
    convolution's input, and of its output. A default build of Simd is always in the mode "narrowed".
    """
    kind = "".join("D" if conv.depthwise else "C" for conv in convolutions)
    if kind not in ("CDC", "CD", "DC") or len(statistics) != 6 or mode not in INTEGER_RANGES:
        raise ValueError(
            f"the kernel takes a CDC, CD or DC chain, six statistics, and a mode of {', '.join(INTEGER_RANGES)}"
        )
    input_quantizer, inner_quantizer, output_quantizer = (
        Quantizer((statistics[i], statistics[i + 1]), mode) for i in (0, 2, 4)
    )
    x = src if src.dtype == np.uint8 else src.astype(np.float32)
    for conv, quantizer in zip(convolutions, (input_quantizer, inner_quantizer, inner_quantizer)):
        if conv.depthwise:
            x = _run_depthwise_conv(quantizer.dequantize(x) if x.dtype == np.uint8 else x, conv)
        else:
            x = _run_integer_conv(x if x.dtype == np.uint8 else quantizer.quantize(x), conv, quantizer)
        with np.errstate(over="ignore"):
            x = _apply_activation(x, conv.activation, np.asarray(conv.params, np.float32))
    return output_quantizer.quantize(x) if uint8_output else x


def _iterate_taps(x: Array, conv: Convolution, weight: Array, pad_value: int) -> Iterator[tuple[Array, Array]]:
    """Yield the strided slice of `x` and the weights for each kernel position, in row-major order."""
    top, left, bottom, right = conv.pads
    padded = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=pad_value)
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[:2], (1, 2))
    for row, column in np.ndindex(weight.shape[:2]):
        yield windows[:, :: conv.stride, :: conv.stride, :, row, column], weight[row, column]


def _run_depthwise_conv(x: Array, conv: Convolution) -> Array:
    total = conv.bias_or_zeros
    for inputs, weights in _iterate_taps(x, conv, conv.weight.astype(np.float32), 0):
        total = total + inputs * weights
    return total


def _run_integer_conv(quantized: Array, conv: Convolution, input_quantizer: Quantizer) -> Array:
    """Return the float32 output of the ordinary convolution `conv` on the uint8 input `quantized`."""
    weight, norm, bias = quantize_weights(conv, input_quantizer)
    # float64 holds any 32-bit sum exactly.
    taps = _iterate_taps(quantized.astype(np.float64), conv, weight, input_quantizer.zero_point)
    if input_quantizer.mode == "overflow":
        pair_sums = (
            inputs[..., c : c + 2] @ weights[c : c + 2] for inputs, weights in taps for c in range(0, len(weights), 2)
        )
        total = sum(np.clip(pair_sum, -32768, 32767) for pair_sum in pair_sums)
    else:
        total = sum(inputs @ weights for inputs, weights in taps)
    result: Array = np.asarray(total, np.float32) * norm + bias
    return result


def _apply_activation(x: Array, activation: Activation, params: Array) -> Array:
    y = x
    match activation:
        case Activation.RELU:
            y = np.maximum(x, 0)
        case Activation.LEAKY_RELU | Activation.PRELU:
            y = np.maximum(x, 0) + (params if activation == Activation.PRELU else params[0]) * np.minimum(x, 0)
        case Activation.RESTRICT_RANGE:
            y = np.minimum(np.maximum(x, params[0]), params[1])
        case Activation.ELU:
            y = np.where(x >= 0, x, params[0] * (_compute_exp(x) - 1))
        case Activation.HSWISH:
            y = np.maximum(np.minimum(x, params[0]) + params[0], 0) * params[1] * x
        case Activation.MISH:
            y = np.where(x > params[0], x, x * (1 - 2 / (np.square(_compute_exp(x) + 1) + 1)))
        case Activation.HARD_SIGMOID:
            y = np.clip(x * params[0] + params[1], 0, 1)
        case Activation.SWISH:
            y = x / (1 + _compute_exp(-params[0] * x))
        case Activation.GELU:
            y = x * (np.vectorize(math.erf, [np.float32])(x * math.sqrt(0.5)) + 1) / 2
    return y


def _compute_exp(x: Array) -> Array:
    """Return exp(`x`) correctly rounded to float32. C's `expf` nearly always is; numpy's float32 `exp` is not."""
    result: Array = np.exp(x.astype(np.float64)).astype(np.float32)
    return result
