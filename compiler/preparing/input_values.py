"""Replaces model inputs by constants, for `--input-value`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.suggestions import create_unknown_name_error, format_list
from patterns import Array, InputError

_BOOLEANS = {"true": 1, "false": 0}


def set_input_values(model: ir.Model, values: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Turn each input of `model` that `values` names into an initializer, and return notes for the report.

    A value is a number, an array or comma-separated text. A single number fills the input's shape, which
    `shapes` may override.
    """
    graph = model.graph
    inputs = {value.name or "": value for value in graph.inputs}
    for name, data in values.items():
        if not name:
            raise InputError(f"--input-value needs an input name: write NAME=VALUE, for {format_list(list(inputs))}")
        if name not in inputs:
            raise create_unknown_name_error("input", name, inputs)
        value = inputs[name]
        value.shape = ir.Shape(shapes[name]) if name in shapes else value.shape
        array = _convert_elements(value, data).reshape(-1)
        shape = _resolve_shape(value, array.size)
        filled = np.full(shape, array[0]) if array.size == 1 else array.reshape(shape)
        graph.inputs.remove(value)
        value.const_value, value.shape = ir.Tensor(filled, name=name), ir.Shape(shape)
        graph.initializers[name] = value
    return [f"--input-value removed {format_list(list(values))} from the inputs."] if values else []


def _parse_number(text: str) -> float:
    word = text.strip(" []()").lower()
    return _BOOLEANS[word] if word in _BOOLEANS else int(word) if word.lstrip("+-").isdigit() else float(word)


def _convert_elements(value: ir.Value, data: Any) -> Array:
    """Return `data` in the element type of the input `value`. Raise `InputError` unless that type can hold it."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise InputError(f"--input-value {value.name}: the input is not a numeric tensor")
    dtype = value.type.dtype
    try:
        numbers = np.array([_parse_number(word) for word in data.split(",")] if isinstance(data, str) else data)
        with np.errstate(all="ignore"):
            array: Array = numbers.astype(dtype.numpy())
        is_valid = np.isfinite(array) == np.isfinite(numbers) if dtype.is_floating_point() else array == numbers
    except (ValueError, TypeError, OverflowError):
        is_valid = False
    if not np.all(is_valid) or not array.size:
        raise InputError(f"--input-value {value.name} must be one or more {dtype.numpy()} values, got {data!r}")
    return array


def _resolve_shape(value: ir.Value, element_count: int) -> tuple[int, ...]:
    """Return the shape of the input `value`. One symbolic dimension takes the size that `element_count` implies."""
    if value.shape is None:
        return () if element_count == 1 else (element_count,)
    sizes = [dim if isinstance(dim, int) and dim >= 0 else -1 for dim in value.shape]
    known_count = math.prod(size for size in sizes if size >= 0)
    if element_count == 1 and (-1 not in sizes[1:]):
        return tuple(abs(size) for size in sizes)  # a symbolic batch size is 1
    if sizes.count(-1) > 1 or element_count == 1:
        raise InputError(f"--input-value {value.name}: its shape {value.shape} is not fixed. Add --input-shape")
    if not known_count or (element_count % known_count if -1 in sizes else element_count != known_count):
        raise InputError(f"--input-value {value.name} has {element_count} values, but its shape is {value.shape}")
    return tuple(element_count // known_count if size < 0 else size for size in sizes)
