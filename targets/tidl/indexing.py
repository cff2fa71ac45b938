"""Constraints of Gather, ScatterND, Resize, Pad and Transpose."""

import math

import numpy as np

from patterns import Op
from targets.limits import attr, either, is_weight, needs, one_of, when
from targets.tidl.shapes import CHANNEL, TIDL_RANK, get_6d_shape, get_effective_rank


def _has_consecutive_indices(gather: Op) -> bool:
    """Return whether `gather` selects consecutive constant indices on one of the last three axes."""
    steps = np.diff(gather.inputs[1].array.ravel())
    return bool(gather.axis - gather.input.rank >= CHANNEL and np.all(steps == 1))


def _is_gather_from_unit_axis(gather: Op) -> bool:
    return gather.inputs[1].array.size == gather.input.dim(gather.axis) == 1


def _has_power_of_two_scale(resize: Op) -> bool:
    """Return whether `resize` scales only the last two axes, both by the same power of two."""
    input_shape, output_shape = resize.input.shape, resize.output.shape
    scale = output_shape[-1] // input_shape[-1]
    is_exact = all(float(factor).is_integer() for factor in resize.scales or ())
    expected_shape = (*input_shape[:-2], *(size * scale for size in input_shape[-2:]))
    return is_exact and len(input_shape) >= 2 and output_shape == expected_shape and scale.bit_count() == 1


def _has_reduction(scatter: Op) -> bool:
    return bool(scatter.reduction != "none")


leading_ones = needs("only ones before the axis", lambda op: math.prod(op.input.shape[: op.axis]) == 1)
GATHER = [
    needs("variable data of rank 2 or more", lambda op: not is_weight(op.input) and op.input.rank >= 2),
    needs("indices along one axis", lambda op: get_effective_rank(op.inputs[1]) <= 1),
    needs("non-negative indices", lambda op: not op.inputs[1].is_constant or op.inputs[1].array.min() >= 0),
    either(
        leading_ones,
        needs("constant consecutive indices on one of the last three axes", _has_consecutive_indices),
        needs("a constant index into an axis of size 1", _is_gather_from_unit_axis),
    ),
]

zero_data = needs("data that is all zero", lambda op: not op.input.array.any())
SCATTER_ND = [
    attr("reduction", one_of("none", "add", "max", "min")),
    needs("indices into every axis, or all but the last", lambda op: op.inputs[1].shape[-1] >= op.input.rank - 1),
    when("reducing into a constant", lambda op: _has_reduction(op) and is_weight(op.input), zero_data),
    when(
        "adding variable updates",
        lambda op: op.reduction == "add" and not is_weight(op.inputs[2]),
        needs("one channel of updates", lambda op: get_6d_shape(op.inputs[2])[CHANNEL] == 1),
    ),
]

_HALF_PIXEL = attr("coordinate_transformation_mode", one_of("half_pixel", "pytorch_half_pixel"))
RESIZE = [
    needs("the last two axes scaled by one power of two", _has_power_of_two_scale),
    attr("mode", one_of("nearest", "linear")),
    attr("antialias", one_of(0)),
    attr("exclude_outside", one_of(0)),
    attr("keep_aspect_ratio_policy", one_of("stretch")),
    when("linear", lambda op: op.mode == "linear", _HALF_PIXEL),
    when(
        "nearest, rounding down",
        lambda op: op.mode == "nearest" and op.nearest_mode == "floor",
        attr("coordinate_transformation_mode", one_of("asymmetric")),
    ),
    when(
        "nearest, otherwise",
        lambda op: op.mode == "nearest" and op.nearest_mode != "floor",
        attr("nearest_mode", one_of("round_prefer_ceil", "round_prefer_floor")),
        _HALF_PIXEL,
    ),
    when(
        "pytorch_half_pixel",
        lambda op: op.coordinate_transformation_mode == "pytorch_half_pixel",
        needs("a result larger than 1 on both axes", lambda op: min(op.output.shape[-2:]) > 1),
    ),
]

PAD = [
    attr("mode", one_of("constant")),
    attr("constant_value", one_of(0)),
    needs(
        "pads on the last two axes only",
        lambda op: not any(op.pads[: op.input.rank][:-2] + op.pads[op.input.rank :][:-2]),
    ),
]

# The importer accepts a few more permutations, but the manual forbids them.
last_axis_destination = needs(
    "the last axis to end among the last four",
    lambda op: op.perm.index(op.input.rank - 1) - op.input.rank >= 2 - TIDL_RANK,
)
