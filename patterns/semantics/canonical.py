"""Canonical operator parameters: explicit defaults, non-negative axes, and bounds clamped to the shape."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import onnx_ir as ir

from patterns.errors import MatchFailure, require
from patterns.graph.constants import Constants
from patterns.graph.views import Op
from patterns.semantics.schemas import REDUCTIONS, get_signature

Parameters: TypeAlias = dict[str, Any]
_CANONICALIZERS: dict[str, list[Callable[[Op], Parameters]]] = {}


def canonicalize_node(node: ir.Node, constants: Constants) -> None:
    """Rewrite the parameters of the standard-domain `node` in canonical form, as far as its input shapes are known."""
    attributes = node.attributes.data
    for name, default in get_signature(node.op_type).defaults.items():
        attributes.setdefault(name, default)
    op = Op(node)
    for canonicalizer in _CANONICALIZERS.get(node.op_type, ()):
        try:
            changes = {name: data for name, data in canonicalizer(op).items() if _is_parameter_changed(op, name, data)}
        except MatchFailure:
            continue
        for name, data in changes.items():
            constants.set_parameter(node, name, data)


def _is_parameter_changed(op: Op, name: str, data: Any) -> bool:
    """Return whether setting the parameter `name` of `op` to `data` would change the node."""
    is_input = name in get_signature(op.type).positions
    if data is None and is_input:
        return op.operand(name) is not None
    current = getattr(op, name) if is_input else op.attrs.get(name)
    return bool(current != (tuple(data) if isinstance(data, list) else data))


def _register_canonicalizer(*op_types: str) -> Callable[[Callable[[Op], Parameters]], None]:
    """Return a decorator that registers a canonicalizer for `op_types`.

    A canonicalizer returns the parameters to set, with None for one to remove, or raises `MatchFailure` to skip.
    """

    def register(canonicalizer: Callable[[Op], Parameters]) -> None:
        for op_type in op_types:
            _CANONICALIZERS.setdefault(op_type, []).append(canonicalizer)

    return register


def _normalize_axes(axes: int | Iterable[int], rank: int) -> list[int]:
    """Return `axes` as non-negative indices into a shape of `rank` dimensions."""
    axis_list = [axes] if isinstance(axes, int) else list(axes)
    require(all(-rank <= axis < rank for axis in axis_list), "an axis is out of range")
    return [axis % rank for axis in axis_list]


@_register_canonicalizer(
    *("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "Hardmax", "LayerNormalization", "LogSoftmax"),
    *("LpNormalization", "RMSNormalization", "ScatterElements", "Softmax", "Split", "TopK"),
)
def _canonicalize_axis(op: Op) -> Parameters:
    return {"axis": _normalize_axes(op.axis, op.input.rank)[0]}


@_register_canonicalizer(*REDUCTIONS)
def _canonicalize_reduction(op: Op) -> Parameters:
    require(op.axes or not op.noop_with_empty_axes, "reduces nothing")
    require(op.input.rank, "reduces a scalar")
    axes = _normalize_axes(op.axes or range(op.input.rank), op.input.rank)
    return {"axes": sorted(set(axes)), "noop_with_empty_axes": 0}


@_register_canonicalizer("BatchNormalization")
def _canonicalize_batch_norm(op: Op) -> Parameters:
    """Reset the momentum of `op` to its default in inference mode, which ignores it."""
    return {} if op.training_mode else {"momentum": get_signature(op.type).defaults["momentum"].value}


@_register_canonicalizer("Transpose")
def _canonicalize_transpose(op: Op) -> Parameters:
    return {"perm": op.perm or list(reversed(range(op.input.rank))) or None}


@_register_canonicalizer("Slice")
def _canonicalize_slice(op: Op) -> Parameters:
    """Return explicit Slice parameters, sorted by axis, with bounds clamped to the input shape."""
    axes = _normalize_axes(op.axes or range(len(op.starts)), op.input.rank)
    slices = sorted(zip(axes, op.starts, op.ends, op.steps or [1] * len(axes)))
    require(slices and all(step for *_, step in slices), "a step is zero")
    bounds = [_clamp_slice(start, end, step, op.input.dims[axis]) for axis, start, end, step in slices]
    starts, ends, steps = map(list, zip(*bounds))
    return {"starts": starts, "ends": ends, "axes": sorted(axes), "steps": steps}


def _clamp_slice(start: int, end: int, step: int, size: Any) -> tuple[int, int, int]:
    """Return the canonical `start`, `end` and `step` for an axis of `size` elements.

    A symbolic `size` changes nothing.
    """
    if not isinstance(size, int):
        return start, end, step
    indices = get_slice_range(start, end, step, size)
    if len(indices) <= 1:
        return (indices[0], indices[0] + 1, 1) if indices else (0, 0, 1)
    return indices.start, indices.stop if indices.stop >= 0 else -size - 1, step


def get_slice_range(start: int, end: int, step: int, size: int) -> range:
    """Return the indices that Slice selects from `size` elements.

    Unlike Python, Slice clamps a `start` before the axis to index 0 even if `step` is negative.
    """
    return range(size)[max(start, -size) : end : step]


@_register_canonicalizer("Split")
def _canonicalize_split(op: Op) -> Parameters:
    """Replace `num_outputs` by explicit split sizes."""
    if op.split:
        return {"num_outputs": None}
    size, count = op.input.dim(op.axis), len(op.outputs)
    part_size = -(-size // count)
    return {"split": [part_size] * (count - 1) + [size - part_size * (count - 1)], "num_outputs": None}


@_register_canonicalizer("Pad")
def _canonicalize_pad(op: Op) -> Parameters:
    """Replace `axes` by pads for every axis."""
    require(op.axes, "already pads every axis")
    rank, count = op.input.rank, len(op.axes)
    pads = [0] * 2 * rank
    for axis, before, after in zip(_normalize_axes(op.axes, rank), op.pads[:count], op.pads[count:]):
        pads[axis], pads[rank + axis] = before, after
    return {"pads": pads, "axes": None}


@_register_canonicalizer("Resize")
def _canonicalize_resize(op: Op) -> Parameters:
    """Remove unused `roi` and `scales` inputs. Opsets 11 and 12 require them, so exporters pass empty tensors."""
    unused = [name for name in ("roi", "scales") if (given := op.operand(name)) and given.dims == (0,)]
    return dict.fromkeys(unused + ["roi"] * (op.coordinate_transformation_mode != "tf_crop_and_resize"))


@_register_canonicalizer("Conv", "ConvTranspose")
def _canonicalize_kernel_shape(op: Op) -> Parameters:
    weights = op.inputs[1]
    return {"kernel_shape": [weights.dim(axis) for axis in range(2, weights.rank)]}


@_register_canonicalizer("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool")
def _canonicalize_window(op: Op) -> Parameters:
    """Return explicit strides and dilations, and explicit pads unless they depend on the input shape."""
    require(op.kernel_shape, "the kernel is not known")
    ones = [1] * len(op.kernel_shape)
    window = {"strides": op.strides or ones, "dilations": op.dilations or ones}
    if op.auto_pad in ("NOTSET", "VALID", "") and not op.attrs.get("output_shape"):
        window |= {
            "auto_pad": "NOTSET",
            "pads": (op.auto_pad != "VALID" and op.attrs.get("pads")) or [0] * 2 * len(ones),
        }
    return window


def _get_window_extents(op: Op) -> list[tuple[int, int, int]]:
    """Return the input size, the stride and the dilated kernel size of `op` for each spatial axis."""
    require(op.kernel_shape and op.input.rank == len(op.kernel_shape) + 2, "the kernel does not fit the input")
    require(len(op.strides) == len(op.dilations) == len(op.kernel_shape) and min(op.strides) > 0, "invalid window")
    window = enumerate(zip(op.kernel_shape, op.strides, op.dilations), start=2)
    return [(op.input.dim(axis), stride, (kernel - 1) * dilation + 1) for axis, (kernel, stride, dilation) in window]


def _split_padding(totals: list[int], *, extra_at_end: bool) -> Parameters:
    """Return pads that divide `totals` between both ends of each axis.

    `extra_at_end` selects the end for an odd unit.
    """
    require(min(totals) >= 0, "needs negative padding")
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return {"auto_pad": "NOTSET", "pads": smaller + larger if extra_at_end else larger + smaller}


@_register_canonicalizer("Conv", "AveragePool", "MaxPool", "LpPool")
def _canonicalize_same_padding(op: Op) -> Parameters:
    """Replace a SAME `auto_pad` by explicit pads."""
    require(op.auto_pad.startswith("SAME"), "the pads are explicit")
    require(op.type == "Conv" or set(op.dilations or [1]) == {1}, "ONNX Runtime pads a pool as if it were not dilated")
    totals = [
        max((-(-size // stride) - 1) * stride + extent - size, 0) for size, stride, extent in _get_window_extents(op)
    ]
    return _split_padding(totals, extra_at_end=op.auto_pad == "SAME_UPPER")


@_register_canonicalizer("ConvTranspose")
def _canonicalize_transposed_padding(op: Op) -> Parameters:
    """Replace a SAME `auto_pad` or an `output_shape` by explicit pads and output padding."""
    require(op.auto_pad.startswith("SAME") or op.output_shape, "the pads are explicit")
    extents = _get_window_extents(op)
    output_sizes = (
        op.output_shape[-len(extents) :] if op.output_shape else [size * stride for size, stride, _ in extents]
    )
    output_padding = op.output_padding or [0] * len(extents)
    totals = [
        (size - 1) * stride + extent + padding - output_size
        for (size, stride, extent), padding, output_size in zip(extents, output_padding, output_sizes)
    ]
    changes = _split_padding([max(total, 0) for total in totals], extra_at_end=op.auto_pad == "SAME_UPPER")
    if min(totals) < 0:  # the result is larger than what the kernel reaches, and grows at its end
        changes["output_padding"] = [padding + max(-total, 0) for padding, total in zip(output_padding, totals)]
        require(op.output_shape and all(map(int.__lt__, changes["output_padding"], op.strides)), "it grows too much")
    return changes | {"output_shape": None}


@_register_canonicalizer("AveragePool", "MaxPool", "LpPool")
def _remove_redundant_ceil_mode(op: Op) -> Parameters:
    """Clear `ceil_mode` if rounding up adds no window."""
    require(op.ceil_mode and op.pads, "already rounds down")
    extents = _get_window_extents(op)
    for (size, stride, extent), before, after in zip(extents, op.pads, op.pads[len(extents) :]):
        step_count, remainder = divmod(size + before + after - extent, stride)
        require(not remainder or (step_count + 1) * stride >= size + before, "rounding up adds a window")
    return {"ceil_mode": 0}
