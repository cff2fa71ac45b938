"""Parses the operator constraints and tensor constraints of a target file."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from patterns import Op, Tensor
from patterns.semantics.schemas import get_signature
from targets import limits as L
from targets.from_file.document import Entry

_NODE_PROPERTIES: dict[str, Callable[[Op], Any]] = {
    "input_rank": lambda op: op.input.rank,
    "input_count": lambda op: len(op.inputs),
    "input_channels": lambda op: op.input.dim(1) if op.input.rank > 1 else None,
    "output_channels": lambda op: op.output.dim(1) if op.output.rank > 1 else None,
    "input_size": lambda op: op.input.shape[2:],
}
_INPUT_CONSTRAINTS = {"constant": L.constant, "any_constant": L.any_constant}
_TYPES = {dtype.numpy().name: dtype for dtype in ir.DataType if dtype.name not in ("UNDEFINED", "STRING")}


def parse_operator_constraints(row: Entry) -> list[L.Constraint[Op]]:
    """Return the constraints of `row`, one operator's entry in the [ops] table."""
    schema = get_signature(row.name)
    parameters = [*schema.attribute_types, *list(schema.positions)[1:]]
    allowed_keys = [*parameters, *_NODE_PROPERTIES, *_INPUT_CONSTRAINTS, "replace"]
    constraints = []
    for key, entry in row.get_fields(allowed_keys, f"a constraint or a parameter of {row.name}").items():
        if key in _INPUT_CONSTRAINTS:
            inputs = [
                entry.validate_choice(name, schema.positions, f"an input of {row.name}") for name in entry.get_list(str)
            ]
            constraints.append(_INPUT_CONSTRAINTS[key](*inputs))
        elif key in _NODE_PROPERTIES:
            constraints.append(L.measure(key.replace("_", " "), _NODE_PROPERTIES[key], _parse_value_constraint(entry)))
        elif schema.attribute_types.get(key) in (ir.AttributeType.STRING, ir.AttributeType.STRINGS):
            constraints.append(L.attr(key, L.one_of(*entry.get_list(str))))
        elif key in ("axis", "axes") and _has_negative_axes(entry):
            constraints.append(L.axis_from_end(_parse_value_constraint(entry), key))
        elif key != "replace":
            constraints.append(L.attr(key, _parse_value_constraint(entry)))
    return constraints


def parse_tensor_constraints(table: Entry) -> list[L.Constraint[Tensor]]:
    """Return the constraints of the [tensors] `table`."""
    constraints = []
    for key, entry in table.get_fields(["rank", "size", "types"]).items():
        if key == "types":
            constraints.append(
                L.element_type(*(_TYPES[entry.validate_choice(name, _TYPES, "a type")] for name in entry.get_list(str)))
            )
        else:
            constraints.append((L.rank if key == "rank" else _constrain_dimensions)(_parse_value_constraint(entry)))
    return constraints


def _constrain_dimensions(allowed: L.ValueConstraint) -> L.Constraint[Tensor]:
    return L.each_tensor(f"every size {allowed.text}", lambda tensor: allowed.is_satisfied_by(tensor.shape))


def _parse_value_constraint(entry: Entry) -> L.ValueConstraint:
    """Parse `entry`: a number, a list of allowed numbers, or a table with `min`, `max` or both."""
    numbers = _parse_numbers(entry)
    if not isinstance(entry.value, dict):
        return L.one_of(*numbers)
    if len(numbers) == 1:
        return (L.at_least if "min" in entry.value else L.at_most)(*numbers)
    if entry.value["min"] > entry.value["max"]:
        entry.fail("min is above max")
    return L.between(entry.value["min"], entry.value["max"])


def _parse_numbers(entry: Entry) -> list[float]:
    """Return the allowed values or the range bounds in `entry`."""
    is_range = isinstance(entry.value, dict)
    numbers = (
        [bound.get_value(float) for bound in entry.get_fields(["min", "max"]).values()]
        if is_range
        else entry.get_list(float)
    )
    return numbers or entry.fail("is empty: give the allowed values, or {min = A, max = B}")


def _has_negative_axes(entry: Entry) -> bool:
    """Return whether the axes in `entry` are negative. Fails if their signs differ."""
    signs = {number < 0 for number in _parse_numbers(entry)}
    if len(signs) > 1:
        entry.fail("count every axis from the front (0, 1) or every one from the end (-2, -1)")
    return True in signs
