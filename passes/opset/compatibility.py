"""Checks whether a canonicalized node can be converted to an opset without being decomposed."""

from functools import cache

import onnx_ir as ir

from passes.opset.schema_changes import (
    ATTRIBUTE_VALUE_OPSETS,
    ATTRIBUTES_TO_INPUTS,
    FLATTENING_OPS,
    IMPLIED_ATTRIBUTES,
    SPLITS_EVENLY,
)
from patterns import MatchFailure, Op
from patterns.semantics.schemas import NEWEST_OPSET, Signature, find_signature, format_type


def find_opset_incompatibility(op: Op, opset: int) -> str | None:
    """Return why `op` cannot be converted to `opset`, or None if it can. Other domains do not depend on the opset."""
    newest = find_signature(op.type)
    if newest is None:
        return None
    old = find_signature(op.type, opset)
    if old is None or (old.is_deprecated and not newest.is_deprecated):
        return f"opset {opset} has no {op.type}"
    try:
        reason = (
            _find_attribute_incompatibility(op, old, newest, opset)
            or _find_operand_incompatibility(op, opset)
            or _find_semantic_incompatibility(op, opset)
        )
    except MatchFailure as unknown:
        reason = str(unknown)
    return reason and f"at opset {opset}, {reason}"


def find_lowest_opset(ops: list[Op], min_opset: int) -> int:
    """Return the lowest opset from `min_opset` on to which all of `ops` can be converted."""
    return next(
        (n for n in range(min_opset, NEWEST_OPSET) if not any(find_opset_incompatibility(op, n) for op in ops)),
        NEWEST_OPSET,
    )


def _find_attribute_incompatibility(op: Op, old: Signature, newest: Signature, opset: int) -> str | None:
    """Return why the signature `old` of `opset` cannot express an attribute of `op`, or None."""
    for name, attribute in op.node.attributes.data.items():
        value = attribute.value
        if name in old.attribute_types:
            if isinstance(value, str) and ATTRIBUTE_VALUE_OPSETS.get((op.type, name, value), 0) > opset:
                return f"{name} cannot be {value}"
        elif not _is_implied(op, name, value, newest):
            return f"{op.type} has no {name}"
    return None


def _is_implied(op: Op, name: str, value: object, newest: Signature) -> bool:
    """Return whether `op` behaves as with `value` in opsets that lack the attribute `name`."""
    if (op.type, name) in IMPLIED_ATTRIBUTES:
        return value == IMPLIED_ATTRIBUTES[op.type, name]
    if name == "dilations":
        return set(op.dilations) == {1}
    if name == "num_outputs":
        return SPLITS_EVENLY.get(op.node) is not None
    if name == "allowzero" and value:
        return 0 not in op.shape
    return name in newest.defaults and value == newest.defaults[name].value


def _find_operand_incompatibility(op: Op, opset: int) -> str | None:
    """Return why `opset` rejects the inputs or outputs of `op`, or None.

    Raise `MatchFailure` if an input that is an attribute at `opset` is not constant.
    """
    for change in ATTRIBUTES_TO_INPUTS.get(op.type, ()):
        if opset < change.since and op.operand(change.input):
            getattr(op, change.input)  # an attribute must be constant
    inputs = tuple([value and _format_value_type(value) for value in op.node.inputs])
    return _find_type_incompatibility(
        op.type, opset, inputs, tuple([_format_value_type(value) for value in op.node.outputs])
    )


def _format_value_type(value: ir.Value) -> str:
    return "" if (type_ := value.type) is None else format_type(type_)


@cache
def _find_type_incompatibility(
    op_type: str, opset: int, inputs: tuple[str | None, ...], outputs: tuple[str, ...]
) -> str | None:
    """Return why `op_type` at `opset` rejects the type names `inputs` and `outputs`, or None.

    An absent input is None, and an unknown type is the empty string.
    """
    old, newest = find_signature(op_type, opset), find_signature(op_type)
    assert old is not None and newest is not None
    attribute_inputs = {change.input for change in ATTRIBUTES_TO_INPUTS.get(op_type, ()) if opset < change.since}
    bound_types: dict[str, str] = {}
    for index, type_name in enumerate(inputs):
        if type_name is None or newest.get_input_name(index) in attribute_inputs:
            continue
        if index >= old.schema.max_input:
            return f"{op_type} has no input {newest.get_input_name(index)}"
        variable = old.get_type_variable(index)
        if type_name and type_name not in old.get_allowed_types(variable):
            return f"{op_type} does not accept {type_name}"
        if (
            type_name
            and op_type in _FORMERLY_HOMOGENEOUS_OPS
            and bound_types.setdefault(variable, type_name) != type_name
        ):
            return f"the inputs of {op_type} must have one type"
    for type_name, formal in zip(outputs, old.schema.outputs):
        if type_name and type_name not in old.get_allowed_types(formal.type_str):
            return f"{op_type} cannot produce a {type_name}"
    return None


_FORMERLY_HOMOGENEOUS_OPS = frozenset(["Pow", "BatchNormalization", "QuantizeLinear"])


def _find_semantic_incompatibility(op: Op, opset: int) -> str | None:
    """Return why `op` would compute something else or fail to run at `opset`, although its schema accepts it, or
    None.
    """
    if (
        op.type in FLATTENING_OPS
        and opset < 13
        and op.axis != -1
        and any(dim != 1 for dim in op.input.dims[op.axis + 1 :])
    ):
        return f"{op.type} would flatten the axes after its own"
    if op.type == "Mod" and opset < 28 and op.input.is_float and not op.fmod:
        return "Mod of floats needs fmod"
    if op.type == "Swish" and opset > 24:
        return "ONNX Runtime has no Swish"
    if op.type == "GridSample" and opset < 20 and op.input.rank != 4:
        return "GridSample accepts only 4-D inputs"
    if op.type in ("QuantizeLinear", "DequantizeLinear") and opset < 13 and op.inputs[1].size > 1:
        return "quantization cannot be per axis"
    return None
