"""Runs a model in ONNX Runtime, with intermediate tensors returned or overridden."""

from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from compiler.files.writing import needs_external_data, serialize_model, write_temporary_model
from compiler.verification.integer_kernels import convert_layers_to_uint8
from passes import Spell
from passes.base import copy_model
from passes.opset.vendor_domain import move_to_runtime_domain
from patterns import Array
from patterns.semantics.runtime import Session
from patterns.semantics.schemas import RANDOM

_OVERRIDE_SUFFIX = " (override)"
_NEWEST_RANDOM_KERNEL_OPSET = 21  # ONNX Runtime has no kernel for the later versions of the random operators


class OverridingSession:
    """Runs `model` and returns its `read` tensors, with the consumers of some tensors fed from given arrays."""

    def __init__(self, model: ir.Model, read: Collection[str]) -> None:
        self._model, self._read = model, read
        self._session: Session | None = None
        self._signature: dict[str, tuple[Any, int]] = {}

    def run(self, feeds: Mapping[str, Any], overrides: Mapping[str, Array]) -> dict[str, Any]:
        """Return the tensors as their producers compute them. Consumers receive the arrays in `overrides` instead."""
        signature = {name: (array.dtype, array.ndim) for name, array in overrides.items()}
        if self._session is None or signature != self._signature:
            self._session = create_session(_add_override_inputs(self._model, overrides), read=self._read)
            self._signature = signature
        return self._session.run({**feeds, **{name + _OVERRIDE_SUFFIX: array for name, array in overrides.items()}})


def _add_override_inputs(model: ir.Model, overrides: Mapping[str, Array]) -> ir.Model:
    """Return a copy of `model` in which the consumers of each tensor in `overrides` use a new graph input."""
    if not overrides:
        return model
    model = copy_model(model)
    for value in (value for node in model.graph for value in node.outputs):
        if value.name and (array := overrides.get(value.name)) is not None:
            dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape([None] * array.ndim)
            model.graph.inputs.append(override := ir.val(value.name + _OVERRIDE_SUFFIX, dtype, shape))
            for consumer, index in value.uses():
                consumer.replace_input_with(index, override)
    return model


def create_session(
    model: ir.Model, *, read: Collection[str] = (), threads: int = 0, retain_memory: bool = True
) -> Session:
    """Return a session of `model` that has the tensors in `read` as additional outputs."""
    model = convert_layers_to_uint8(move_to_runtime_domain(model))
    if read:
        model, read = copy_model(model), set(read)
        for value in (value for node in model.graph for value in node.outputs):
            if value.name in read and not value.is_graph_output():
                model.graph.outputs.append(value)
    if not needs_external_data(model):
        return Session(serialize_model(model), threads=threads, retain_memory=retain_memory)
    with write_temporary_model(model) as path:
        return Session(str(path), threads=threads, retain_memory=retain_memory)


def create_calibration_session(model: ir.Model) -> Session:
    """Return a session of `model` that frees its memory after each run. The model may be at the working opset."""
    if model.opset_imports.get("", 0) > _NEWEST_RANDOM_KERNEL_OPSET and any(
        n.op_type in RANDOM for n in model.graph.all_nodes()
    ):
        model = Spell(_NEWEST_RANDOM_KERNEL_OPSET)(model).model
    return create_session(model, retain_memory=False)
