"""Constraints on the kernels, strides and pads of convolutions and pools."""

from collections.abc import Mapping
from typing import TypeAlias

from patterns import Op
from targets.limits import Constraint, at_most, attr, either, measure, needs, one_of, when

Pair: TypeAlias = tuple[int, int]

SQUARE_KERNELS = "1x1 2x2 3x3 5x5 7x7"
ONE_DIMENSIONAL_KERNELS = "1x3 3x1 1x5 5x1 1x7 7x1"


def _parse_size(text: str) -> Pair:
    """Parse "3x5" as (3, 5), and "2" as (2, 2)."""
    height, _, width = text.partition("x")
    return int(height), int(width or height)


def allow_kernels(by_stride: Mapping[int | str, str]) -> Constraint[Op]:
    """Return a constraint that accepts only the kernels that `by_stride` lists for the node's strides.

    `{2: "1x1 3x3", "1x2": "1x1"}` allows two kernels at stride 2, and one at strides (1, 2).
    """
    supported = {
        (_parse_size(kernel), _parse_size(str(stride)))
        for stride, names in by_stride.items()
        for kernel in names.split()
    }
    text = "; ".join(f"{names.replace(' ', ', ')} at stride {stride}" for stride, names in by_stride.items())

    def check(op: Op) -> str | None:
        if (op.kernel_shape, op.strides) in supported:
            return None
        kernel, strides = ("x".join(map(str, sizes or ())) for sizes in (op.kernel_shape, op.strides))
        return f"kernel is {kernel} at stride {strides}, must be {text}"

    return Constraint(text, check)


def is_depthwise(conv: Op) -> bool:
    """Return whether the importer treats `conv` as depthwise. That includes a Conv from one channel to one."""
    filters, channels = conv.inputs[1].shape[:2]
    return conv.group == filters and channels in (1, conv.group)


def is_patch_embedding(conv: Op, min_patch_size: int = 4) -> bool:
    """Return whether `conv` is a dense, unpadded Conv over disjoint square patches of at least `min_patch_size`."""
    size = conv.strides[0]
    is_tiling = conv.kernel_shape == conv.strides == (size, size) and not any(n % size for n in conv.input.shape[2:])
    return is_tiling and size >= min_patch_size and conv.group == 1 and conv.dilations == (1, 1) and not any(conv.pads)


def allow_kernels_or_patch_embedding(by_stride: Mapping[int | str, str], min_patch_size: int) -> Constraint[Op]:
    """Like `allow_kernels`, but also accepts a patch embedding of at least `min_patch_size`."""
    kernel_constraint = allow_kernels(by_stride)
    patch_text = f"or NxN at stride N from {min_patch_size} up, ungrouped, unpadded and dividing the input size"

    def check(conv: Op) -> str | None:
        reason = None if is_patch_embedding(conv, min_patch_size) else kernel_constraint.find_rejection_reason(conv)
        return reason and f"{reason}; {patch_text}"

    return Constraint(f"{kernel_constraint.text}; {patch_text}", check)


def constrain_depthwise_side_pads(max_pad: int) -> Constraint[Op]:
    return when("depthwise", is_depthwise, measure("left and right pad", lambda op: op.pads[1::2], at_most(max_pad)))


def _has_supported_transposed_pads(op: Op) -> bool:
    required_pad = {2: 0, 4: 1, 5: 1}.get(op.kernel_shape[0])
    return required_pad is None or max(op.pads[0::2]) == max(op.pads[1::2]) == required_pad


def _is_supported_global_pool(pool: Op) -> bool:
    height, width = pool.input.shape[2:]
    return pool.kernel_shape == (height, width) and height == width and height * width <= MAX_GLOBAL_POOL_PIXELS


MAX_GLOBAL_POOL_PIXELS = 1024
_POOL_KERNELS: dict[int | str, str] = {1: "1x1 3x3", 2: "1x1 2x2 3x3"}

undilated = attr("dilations", one_of(1))
explicit_pads = attr("auto_pad", one_of("NOTSET"))
dilated_only_at_stride_1 = when("strided", lambda op: max(op.strides) > 1 and max(op.kernel_shape) > 1, undilated)
transposed_pads = needs("pad 0 with a 2x2 kernel, and pad 1 with 4x4 and 5x5", _has_supported_transposed_pads)
max_pool_kernels = allow_kernels(_POOL_KERNELS | {size: f"1x1 {size}" for size in ("1x2", "2x1", "1x3", "3x1")})
average_pool_kernels = either(
    allow_kernels(_POOL_KERNELS),
    needs(f"a global pool over a square input of at most {MAX_GLOBAL_POOL_PIXELS} pixels", _is_supported_global_pool),
)
