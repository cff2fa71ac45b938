"""Lowers a Resize to other Resizes, because targets differ in the attributes, ranks and scales that they support."""

import math
from typing import Any

import numpy as np

from passes.lowering.resize.sampling import find_static_axes, get_specified_axes
from passes.shared.shapes import invert_permutation
from patterns import FINITE, Builder, Op, Tensor, lowering, require, x
from patterns.ops import Resize

_resize = Resize(x, ...).named("resize")
_nearest = Resize(x, ..., mode="nearest").named("resize")
_REPEAT_ATTRIBUTES = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_MAX_STAGE_FACTOR = 32
_MAX_BLOCK_SIZE = 4


@lowering(_resize)
def resize_naming_every_axis(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace the `axes` attribute of a Resize by scales or sizes for all axes."""
    require(
        resize.axes and resize.keep_aspect_ratio_policy == "stretch",
        "axes is absent, or the Resize keeps the aspect ratio",
    )
    require(resize.operand("roi") is None, "the Resize crops")
    order = np.arange(x.rank)
    order[get_specified_axes(resize)] = x.rank + np.arange(len(resize.axes))
    name = "scales" if resize.operand("scales") else "sizes"
    defaults = np.ones(x.rank) if name == "scales" else list(x.shape) if x.is_static else op.Shape(x)
    return op.like(resize, x, axes=None, **{name: op.Gather(op.Concat(defaults, resize.operand(name), axis=0), order)})


def _rebuild_with_attributes(op: Builder, resize: Op, **attributes: Any) -> Tensor:
    """Rebuild `resize` with only `attributes`, or fail to match if its weights would change.

    The new node uses `scales` if they are exact, and `sizes` otherwise.
    """
    x, shape = resize.input, resize.output.shape
    require(x.is_float or resize.mode == "nearest", "integer rounding depends on the attributes")
    original_axes, scales = find_static_axes(op, resize), np.divide(shape, x.shape, dtype=np.float32)
    require(all(axis.roi == (0, 1) for axis in original_axes), "the Resize crops")
    require(not resize.antialias or x.value_range.is_finite, "the zero weights differ, and x may not be finite")
    is_exact = np.array_equal(scales.astype(np.float64) * x.shape, shape)
    y = op.Resize(x, **{"scales": scales} if is_exact else {"sizes": shape}, **attributes)
    new_resize = y.producer
    assert new_resize is not None
    require(
        (new_resize.attrs, new_resize.scales) != (resize.attrs, resize.scales),
        "the Resize already has these attributes",
    )
    new_axes = find_static_axes(op, new_resize)
    axis_matches = (
        a.index == b.index and np.allclose(a.to_matrix(), b.to_matrix(), atol=1e-6)
        for a, b in zip(original_axes, new_axes)
    )
    require(
        len(original_axes) == len(new_axes) and all(axis_matches), "the new attributes would sample other positions"
    )
    return y


@lowering(_nearest)
def nearest_from_the_corner(op: Builder, resize: Op) -> Tensor:
    """Convert a nearest Resize to `asymmetric` coordinates with `floor` rounding, if that selects the same pixels."""
    return _rebuild_with_attributes(op, resize, **_REPEAT_ATTRIBUTES)


@lowering(_resize)
def resize_from_the_centre(op: Builder, resize: Op) -> Tensor:
    """Convert a Resize to `half_pixel` coordinates with no other option, if that gives the same weights."""
    options = {"nearest": {"nearest_mode": "round_prefer_ceil"}, "cubic": {"cubic_coeff_a": resize.cubic_coeff_a}}
    return _rebuild_with_attributes(op, resize, mode=resize.mode, **options.get(resize.mode, {}))


@lowering(_resize)
def resize_as_image(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Rewrite a Resize of NHWC data or of another rank as a Resize of the H and W axes of an NCHW tensor."""
    axes = find_static_axes(op, resize)
    resized_axes = [axis.index for axis in axes]
    require(
        0 < len(resized_axes) <= 2 and (x.rank != 4 or resized_axes[0] < 2),
        "the Resize already changes only H and W, or changes no axis or more than two",
    )
    require(
        resize.operand("roi") is None and resize.keep_aspect_ratio_policy == "stretch",
        "the Resize crops or keeps the aspect ratio",
    )
    perm = [axis for axis in range(x.rank) if axis not in resized_axes] + resized_axes
    transposed, ones = op.transpose(x, perm), [1] * (2 - len(resized_axes))
    leading_shape = [1, math.prod(transposed.shape[: -len(resized_axes)]), *ones]
    nchw = op.reshape(transposed, [*leading_shape, *transposed.shape[-len(resized_axes) :]])
    if resize.scales:
        y = op.like(resize, nchw, axes=None, scales=[1, 1, *ones, *(float(axis.scale) for axis in axes)])
    else:
        y = op.like(resize, nchw, axes=None, sizes=[*leading_shape, *(int(axis.output_size) for axis in axes)])
    return op.transpose(op.reshape(y, [resize.output.dim(axis) for axis in perm]), invert_permutation(perm))


def _get_repeat_factors(op: Builder, resize: Op) -> list[int]:
    """Return how many times `resize` repeats each row and each column, or fail to match if it does anything else."""
    require(resize.input.rank == 4 and resize.operand("roi") is None, "the input is not rank 4, or the Resize crops")
    factors = [1, 1]
    for axis in find_static_axes(op, resize):
        factor = int(axis.output_size // axis.input_size)
        repeated = np.arange(axis.input_size).repeat(factor)
        require(
            axis.index >= 2 and np.array_equal(axis.compute_windows().pixels[:, 0], repeated),
            "the Resize does not repeat pixels",
        )
        factors[axis.index - 2] = factor
    return factors


def _repeat_pixels(op: Builder, x: Tensor, height_factor: int, width_factor: int) -> Tensor:
    return op.Resize(x, scales=[1, 1, height_factor, width_factor], **_REPEAT_ATTRIBUTES)


@lowering(_nearest)
def nearest_in_stages(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Split a nearest upsampling in two, with the factors' common power of two last, where the tensor is largest."""
    height_factor, width_factor = _get_repeat_factors(op, resize)
    common_factor = math.gcd(height_factor, width_factor, _MAX_STAGE_FACTOR)
    require(1 < common_factor < max(height_factor, width_factor), "the factors share no smaller power of two")
    return _repeat_pixels(
        op,
        _repeat_pixels(op, x, height_factor // common_factor, width_factor // common_factor),
        common_factor,
        common_factor,
    )


@lowering(_nearest)
def nearest_evenly_then_slice(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Upsample both axes by the larger factor, and subsample the other axis with a Slice."""
    height_factor, width_factor = _get_repeat_factors(op, resize)
    factor = max(height_factor, width_factor)
    require(factor == 2 * min(height_factor, width_factor), "one factor is not twice the other")
    y, axis = _repeat_pixels(op, x, factor, factor), 2 if height_factor < factor else 3
    return op.slice(y, axis, 0, y.dim(axis), 2)


@lowering(_nearest, requires={"x": FINITE}, spreads_nan=True)
def nearest_by_overshooting(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Upsample by the next power of two, then downsample linearly, so each output averages two copies of one pixel."""
    height_factor, width_factor = _get_repeat_factors(op, resize)
    factor = 1 << (max(height_factor, width_factor) - 1).bit_length()
    require(
        x.is_float and min(height_factor, width_factor) < factor,
        "the input holds integers, or both factors are the same power of two",
    )
    return op.Resize(_repeat_pixels(op, x, factor, factor), sizes=resize.output.shape, mode="linear")


@lowering(_nearest)
def nearest_as_depth_to_space(op: Builder, x: Tensor, resize: Op) -> Tensor:
    """Replace a nearest upsampling by a Concat of copies of the input and a DepthToSpace."""
    height_factor, width_factor = _get_repeat_factors(op, resize)
    require(1 < height_factor == width_factor <= _MAX_BLOCK_SIZE, "the factors differ, or are large")
    return op.DepthToSpace(op.concat([x] * height_factor**2, 1), blocksize=height_factor, mode="DCR")
