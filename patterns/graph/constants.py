"""Creates constant values and node parameters from Python and NumPy data."""

from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from patterns.errors import require
from patterns.graph.views import FLOATS, Array
from patterns.semantics.schemas import find_signature, get_signature

_MAX_INTERNED_ELEMENTS = 16


@cache
def get_tensor_type(dtype: ir.DataType) -> ir.TensorType:
    return ir.TensorType(dtype)


def annotate_constant(value: ir.Value, array: Array) -> ir.Value:
    """Set the constant data, type and shape of `value` from `array`, and return `value`."""
    tensor = ir.Tensor(array)
    value.const_value, value.type, value.shape = tensor, get_tensor_type(tensor.dtype), tensor.shape
    return value


def parse_constant_attribute(attribute_name: str, data: Any) -> Array:
    """Return the array of a Constant node whose attribute `attribute_name` holds `data`."""
    if attribute_name == "value":
        return np.asarray(data.numpy())
    return np.array(data, np.int64 if "int" in attribute_name else np.float32)


def cast_array(data: Any, dtype: ir.DataType) -> Array:
    """Return `data` as an array of `dtype`. Raise `MatchFailure` if a finite number overflows."""
    array = np.asarray(data)
    if array.dtype == dtype.numpy():
        return array
    with np.errstate(over="ignore"):
        result: Array = array.astype(dtype.numpy())
    if dtype in FLOATS and not np.isfinite(result).all():
        require((np.isfinite(result) == np.isfinite(array)).all(), f"a constant would overflow {dtype.name.lower()}")
    return result


class Constants:
    """Creates constant values. Small ones are interned, so that equal parameters are the same value."""

    def __init__(self) -> None:
        self._interned: dict[tuple[Any, ...], ir.Value] = {}

    def intern(self, array: Array) -> ir.Value:
        """Return a constant value for `array`, shared with equal arrays if it is small."""
        if array.size > _MAX_INTERNED_ELEMENTS:
            return annotate_constant(ir.Value(), array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._interned:
            self._interned[key] = annotate_constant(ir.Value(), array)
        return self._interned[key]

    def create_input(self, op_type: str, index: int, data: Any, inputs: list[ir.Value | None]) -> ir.Value:
        """Return `data` as a constant for input `index` of `op_type`, in the type that the schema and `inputs`
        require.
        """
        schema = get_signature(op_type)
        variable = schema.get_type_variable(index)
        for position, other in enumerate(inputs):
            if (
                other is not None
                and other.dtype
                and position != index
                and schema.get_type_variable(position) == variable
            ):
                return self.intern(cast_array(data, other.dtype))
        array, allowed = np.asarray(data), schema.get_allowed_types(variable)
        if len(allowed) == 1:
            return self.intern(cast_array(array, ir.DataType[next(iter(allowed))[len("tensor(") : -1].upper()]))
        if array.dtype == np.float64:  # the precision of weight arithmetic, not a choice of type
            floats = (other.dtype for other in inputs if other is not None and other.dtype in FLOATS)
            return self.intern(cast_array(array, next(floats, None) or ir.DataType.FLOAT))
        return self.intern(array)

    def set_parameter(self, node: ir.Node, name: str, data: Any) -> None:
        """Set the attribute or constant input `name` of `node` to `data`. None removes it."""
        index = get_signature(node.op_type).positions.get(name)
        if index is None:
            node.attributes.pop(name, None)
            if data is not None:
                node.attributes[name] = create_attribute(node.op_type, name, data)
            return
        inputs = [*node.inputs, *[None] * (index + 1 - len(node.inputs))]
        inputs[index] = None if data is None else self.create_input(node.op_type, index, data, inputs)
        set_inputs(node, inputs)


def create_attribute(op_type: str, name: str, data: Any) -> ir.Attr:
    """Return the attribute `name` of `op_type` with the value `data`, in the type that the schema declares."""
    schema = find_signature(op_type)
    if schema is None or name not in schema.attribute_types:
        raise AttributeError(f"{op_type} has no parameter {name}")
    type_ = schema.attribute_types[name]
    return ir.Attr(name, type_, ir.tensor(data) if type_ == ir.AttributeType.TENSOR else data)


def set_inputs(node: ir.Node, inputs: list[ir.Value | None]) -> None:
    """Replace the inputs of `node` by `inputs`, without trailing absent ones."""
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    node.resize_inputs(len(inputs))
    for index, (old, new) in enumerate(zip(node.inputs, inputs)):
        if old is not new:
            node.replace_input_with(index, new)
