"""Infers the set of values that each model input can take, from the model's metadata and the input's consumers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from patterns import Array
from patterns.graph.views import get_array, get_subgraphs, get_used_values, is_constant
from patterns.semantics.schemas import RESHAPES
from targets.input_format import read_input_formats

_FORWARDING_OPS = RESHAPES | {"Cast", "Expand", "Gather", "Identity", "Slice", "Split", "Tile", "Transpose"}

_MAX_TRIP_COUNT = 1 << 16
# The operands whose values, not shapes, set the size of an operator's result or its iteration count.
_SIZE_OPERANDS = {
    **dict.fromkeys(["ConstantOfShape", "Loop"], (0,)),
    **dict.fromkeys(["Expand", "OneHot", "Pad", "Tile", "Upsample"], (1,)),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
}


@dataclass(frozen=True)
class InputDomain:
    """Pixels lie in [0, 255], masks in {0, 1}, and indices in [0, `index_count`)."""

    kind: Literal["unconstrained", "pixels", "mask", "indices"] = "unconstrained"
    index_count: int = 0


def infer_input_domains(source: ir.Model, compiled: ir.Model) -> dict[str, InputDomain]:
    """Return the domain of each input of `source`. `compiled` supplies the shapes that `source` does not declare."""
    pixel_inputs = read_input_formats(source)
    compiled_inputs = {value.name: value for value in compiled.graph.inputs}
    shapes = {value.name: value.shape for node in compiled.graph for value in node.outputs}
    domains = {}
    for value in source.graph.inputs:
        name = value.name or ""
        domain = InputDomain("pixels") if name in pixel_inputs else _infer_domain(value, shapes)
        if domain.kind == "unconstrained" and source.functions and name in compiled_inputs:
            domain = _infer_domain(compiled_inputs[name], shapes)  # the compiled model has its functions inlined
        domains[name] = domain
    return domains


def has_data_dependent_cost(model: ir.Model) -> bool:
    """Return whether input values set a tensor size or an iteration count, which an edge case could make unbounded."""
    data_dependent = set(model.graph.inputs)
    for node in model.graph.all_nodes():
        operands = dict(enumerate(node.inputs))
        if any(operands.get(index) in data_dependent for index in _SIZE_OPERANDS.get(node.op_type, ())):
            return True
        if node.op_type == "Loop":
            trip_count = _get_constant(node.inputs[0])
            if trip_count is None or trip_count.item() > _MAX_TRIP_COUNT:  # only its condition ends it
                return True
        if node.op_type not in ("Shape", "Size") and not data_dependent.isdisjoint(get_used_values(node)):
            data_dependent.update(node.outputs, *(body.inputs for body in get_subgraphs(node)))
    return False


def _infer_domain(value: ir.Value, shapes: dict[str | None, ir.Shape | None]) -> InputDomain:
    uses = list(_find_transitive_uses(value))
    index_counts = [size - offset for node, index, offset in uses if (size := _get_indexed_size(node, index, shapes))]
    if index_counts and min(index_counts) > 0:
        return InputDomain("indices", min(index_counts))
    is_integer = value.dtype is not None and value.dtype.is_integer()
    is_cast_to_bool = any(_is_cast_to_bool(node) for node, _, _ in uses)
    is_integer_mask = is_integer and (is_cast_to_bool or "mask" in (value.name or "").lower())
    if value.dtype == ir.DataType.BOOL or is_integer_mask or any(_is_additive_mask(node) for node, _, _ in uses):
        return InputDomain("mask")
    return InputDomain()


def _find_transitive_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int, int]]:
    """Yield (node, input index, added constant) for each use of `value` through data movement and integer offsets."""
    pending, visited = [(value, 0)], set()
    while pending:
        value, offset = pending.pop()
        for node, index in value.uses():
            yield node, index, offset
            if node in visited:
                continue
            if node.op_type == "Concat" or (node.op_type in _FORWARDING_OPS and index == 0):
                visited.add(node)
                pending += [(output, offset) for output in node.outputs]
            elif node.op_type == "Add":
                addend = _get_constant(node.inputs[1 - index])
                if addend is not None and addend.dtype.kind in "iu":
                    visited.add(node)
                    pending.append((node.outputs[0], offset + int(addend.max(initial=0))))


def _get_indexed_size(node: ir.Node, input_index: int, shapes: dict[str | None, ir.Shape | None]) -> int | None:
    """Return the size of the axis that input `input_index` of `node` indexes, or None if it is not an index."""
    if node.op_type == "OneHot" and input_index == 0:
        depth = _get_constant(node.inputs[1])
        return None if depth is None else int(depth.item())
    if node.op_type == "Equal" and (classes := _get_constant(node.inputs[1 - input_index])) is not None:
        is_one_hot = (
            classes.size > 1 and classes.dtype.kind == "i" and np.array_equal(classes.flat, range(classes.size))
        )
        return classes.size if is_one_hot else None
    if node.op_type not in ("Gather", "GatherElements") or input_index != 1 or (data := node.inputs[0]) is None:
        return None
    shape = data.shape or shapes.get(data.name) or getattr(_get_constant(data), "shape", None)
    size = shape[node.attributes.get_int("axis", 0)] if shape else None
    return size if isinstance(size, int) else None


def _is_cast_to_bool(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL


def _is_additive_mask(node: ir.Node) -> bool:
    """Return whether `node` is the Sub in `(1 - mask) * large_constant`."""
    if node.op_type != "Sub" or not any(_is_uniform(_get_constant(operand), 1) for operand in node.inputs):
        return False
    products = [consumer for consumer, _, _ in _find_transitive_uses(node.outputs[0]) if consumer.op_type == "Mul"]
    factors = [_get_constant(operand) for product in products for operand in product.inputs]
    return any(factor is not None and factor.size == 1 and abs(factor.item()) >= 1e3 for factor in factors)


def _is_uniform(array: Array | None, number: float) -> bool:
    return array is not None and bool((array == number).all())


def _get_constant(value: ir.Value | None) -> Array | None:
    if value is None:
        return None
    if is_constant(value):
        return get_array(value)
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
