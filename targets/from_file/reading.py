"""Reads a target file, which defines a complete operator table or overrides a built-in target."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import onnx

from patterns import InputError, Op, Pattern, any_of, x
from patterns.semantics.schemas import NEWEST_OPSET
from targets.cost import CostModel
from targets.from_file.constraints import parse_operator_constraints, parse_tensor_constraints
from targets.from_file.document import Entry
from targets.limits import Constraint, static_shape
from targets.quantization import QuantizationSpec
from targets.target import OLDEST_OPSET, Target

VERSION = 1
_KEYS = [
    "version",
    "name",
    "base",
    "device",
    "sdk",
    "opset",
    "unfuse",
    "tensors",
    "ops",
    "layers",
    "cost",
    "quantization",
]
# The [cost] keys that differ from the names of their `CostModel` fields.
_COST_KEYS = {"min_relative_improvement": "least_saving", "attention_cost_multiplier": "attention_doubt"}
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def read_target(
    file: Path, find_builtin: Callable[[str, str | None, str | None], Target], device: str | None, sdk: str | None
) -> Target:
    """Return the target that `file` defines. `device` and `sdk` override the file's choice of base variant."""
    document = Entry.read(file)
    entries = document.get_fields(_KEYS)
    if "version" in entries and entries["version"].get_value(int) != VERSION:
        entries["version"].fail(f"this npufit reads version {VERSION}. Upgrade npufit")
    if "base" in entries:
        variant = {key: str(entries[key].value) for key in ("device", "sdk") if key in entries}
        name = entries["base"].get_value(str)
        try:
            base = find_builtin(name, device or variant.get("device"), sdk or variant.get("sdk"))
        except InputError as error:
            entries["base"].fail(str(error))
        if not base.is_accelerator:
            entries["base"].fail(f"{name} has no table to change. Omit base, and list the operators")
        base = replace(base, evidence=f"{file.name}, and otherwise {base.evidence}")
    else:
        if device or sdk or {"device", "sdk"} & set(entries):
            document.fail('a device or an SDK needs a built-in target to start from: add base = "..."')
        if not {"opset", "ops"} <= set(entries):
            document.fail('a target needs an opset and an [ops] table, or a built-in one to start from: base = "..."')
        base = Target(name="", ops={}, every_tensor=[static_shape], quantization=QuantizationSpec(), evidence=file.name)
    overrides: dict[str, Any] = {"name": file.stem}
    for key, entry in entries.items():
        overrides |= _parse_overrides(base, key, entry)
    return replace(base, **overrides)


def _parse_overrides(base: Target, key: str, entry: Entry) -> dict[str, Any]:
    """Return the `Target` fields that the top-level `key` overrides in `base`."""
    match key:
        case "name":
            return {"name": entry.get_value(str).strip() or entry.fail("is empty: give a name, or omit the key")}
        case "opset":
            if not OLDEST_OPSET <= entry.get_value(int) <= NEWEST_OPSET:
                entry.fail(f"must be from {OLDEST_OPSET} to {NEWEST_OPSET}")
            return {"opset": entry.value, "newest_opset": max(entry.value, base.newest_opset or 0)}
        case "unfuse":
            removed = [
                entry.validate_choice(name, base.fused, "a fusion pattern of the base target")
                for name in entry.get_list(str)
            ]
            return {"fused": {name: pattern for name, pattern in base.fused.items() if name not in removed}}
        case "tensors":
            return {"every_tensor": [*base.every_tensor, *parse_tensor_constraints(entry)]}
        case "ops":
            return {"ops": _parse_operator_table(base.ops or {}, entry)}
        case "layers":
            return {"layers": {layer.name: _parse_layer_pattern(layer) for layer in entry} | dict(base.layers)}
        case "cost":
            return {"cost": _parse_cost_model(base.cost, entry)}
        case "quantization":
            return {"quantization": _parse_quantization(base.quantization or QuantizationSpec(), entry)}
    return {}


def _parse_operator_table(
    inherited: Mapping[str, Sequence[Constraint[Op]]], table: Entry
) -> dict[str, Sequence[Constraint[Op]]]:
    """Return the operator table `inherited`, updated with the rows of the [ops] `table`."""
    ops = dict(inherited)
    for row in table:
        is_custom = "." in row.name and isinstance(row.value, bool)
        name = row.name if is_custom else row.validate_choice(row.name, _OPERATORS, "an ONNX operator")
        if row.value is False:
            ops.pop(name, None)
        elif row.value is True:
            ops[name] = []
        elif isinstance(row.value, dict):
            replaces = any(entry.get_value(bool) for entry in row if entry.name == "replace")
            ops[name] = [*(() if replaces else ops.get(name, ())), *parse_operator_constraints(row)]
        else:
            row.fail(f"must be true, false or a table of constraints, not {row.value!r}")
    return ops


def _parse_layer_pattern(layer: Entry) -> Pattern:
    """Return the pattern for a [layers] entry, which lists a chain of operator types."""
    names = [layer.validate_choice(name, _OPERATORS, "an ONNX operator") for name in layer.get_list(str)]
    if len(names) < 2:
        layer.fail('list the operators in their order, such as ["Conv", "Relu"]')
    pattern: Pattern = x
    for name in names:
        pattern = any_of(name)(pattern, ...)
    return pattern


def _parse_cost_model(inherited: CostModel, table: Entry) -> CostModel:
    """Return the cost model `inherited`, updated with the coefficients of the [cost] `table`."""
    numeric = [field.name for field in fields(inherited) if type(getattr(inherited, field.name)) in (int, float)]
    field_names = {_COST_KEYS.get(name, name): name for name in numeric}
    coefficients: dict[str, Any] = {}
    for key, entry in table.get_fields(list(field_names)).items():
        coefficients[field_names[key]] = entry.get_value(float)
        if not 0 <= entry.value < math.inf or (entry.value == 0 and "_per_" in key):
            entry.fail("must be a positive number")
    return replace(inherited, **coefficients, basis=f"the coefficients in {table.file.name}")


def _parse_quantization(inherited: QuantizationSpec, table: Entry) -> QuantizationSpec:
    """Return the spec `inherited`, updated with the flags of the [quantization] `table`."""
    if inherited.kernel:
        table.fail("cannot change a base target whose kernels define the arithmetic")
    flags = [field.name for field in fields(inherited) if isinstance(getattr(inherited, field.name), bool)]
    return replace(inherited, **{key: entry.get_value(bool) for key, entry in table.get_fields(flags).items()})
