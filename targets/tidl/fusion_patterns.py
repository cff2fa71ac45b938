"""The subgraphs that TI's importer fuses into one layer, exactly as it matches them."""

import math

from patterns import Op, Pattern, const, x
from patterns.expression import Call
from patterns.ops import BatchNormalization, Clip, Conv, Erf, Log, ReduceMean, Relu, Reshape, Sigmoid, Sqrt, Transpose


def _create_width_mean_pattern(operand: Pattern) -> Pattern:
    return ReduceMean(operand, ..., keepdims=1).where(_is_over_width)


def _is_over_width(mean: Op) -> bool:
    return bool(mean.axes == (mean.input.rank - 1,))


def _has_only_scalar_constants(op: Op) -> bool:
    return all(operand.size == 1 for operand in op.inputs if operand.is_constant)


def _is_channel_shuffle(reshape: Op) -> bool:
    return reshape.output.rank == 4 and reshape.output.shape[-2:] == reshape.input.shape[-2:]


def _is_pixel_shuffle(reshape: Op) -> bool:
    if reshape.input.rank != 6:
        return False
    batch, channels, height, block_height, width, block_width = reshape.input.shape
    return block_height == block_width in (2, 4, 8) and reshape.output.shape == (
        batch,
        channels,
        height * block_height,
        width * block_height,
    )


def _create_shuffle_pattern(*perm: int) -> Call:
    return Reshape(Transpose(Reshape(x, const.split), perm=perm), const.merged)


_centered = x - _create_width_mean_pattern(x)
_clipped_to_unit = Clip(x, 0, 1)

LAYER_NORM = _centered / Sqrt(
    (_create_width_mean_pattern(_centered**2) + const.epsilon).where(_has_only_scalar_constants)
)
GELU = x * (Erf(x / math.sqrt(2)) + 1) * 0.5

# The patterns that the manuals of all SDK versions list.
DOCUMENTED: dict[str, Pattern] = {"LayerNorm": LAYER_NORM, "GELU": GELU}

FUSED: dict[str, Pattern] = {
    **DOCUMENTED,
    "SiLU": x * Sigmoid(x),
    "Swish": x * Sigmoid((x * const.beta).where(_has_only_scalar_constants)),
    "Logit": Log(Clip(_clipped_to_unit, const.floor) / Clip(1 - _clipped_to_unit, const.other_floor)),
    "ChannelShuffle": _create_shuffle_pattern(0, 2, 1, 3, 4).where(_is_channel_shuffle),
    "PixelShuffle": _create_shuffle_pattern(0, 1, 4, 2, 5, 3).where(_is_pixel_shuffle),
}

# From opset 18 the axes of ReduceMean are an input, and the matcher reads an attribute that is not there.
MAX_OPSET_BY_PATTERN = {"LayerNorm": 17}

_convolution = Conv(x, ...) | BatchNormalization(Conv(x, ...), ...)

# A residual Add is an elementwise layer of its own.
LAYERS: dict[str, Pattern] = {"Conv+ReLU": Relu(_convolution), "Conv+ReLU6": Clip(_convolution, 0, 6)}
