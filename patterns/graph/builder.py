"""Builds the nodes of a replacement, inferring the types of each as it is created."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from patterns.errors import require
from patterns.graph.constants import Constants, cast_array, create_attribute
from patterns.graph.ir_compat import count_uses, detach_node
from patterns.graph.tensor_mapping import TensorMapping
from patterns.graph.views import Array, Op, Tensor
from patterns.semantics.canonical import canonicalize_node
from patterns.semantics.evaluation import evaluate_node
from patterns.semantics.inference import infer_node
from patterns.semantics.schemas import get_signature

Operand: TypeAlias = Tensor | Array | np.generic | float | Sequence[Any] | None


def _require_known_type(op_type: str, index: int, inputs: list[ir.Value | None]) -> None:
    """Raise `MatchFailure` if input `index` of `op_type` takes its type from `inputs` whose types are all unknown.

    The outputs of an operator of another domain have no type, so a constant operand could not be typed.
    """
    if any(value is not None and value.type is None for value in inputs):
        get_type_variable = get_signature(op_type).get_type_variable
        same_type_inputs = [
            value
            for position, value in enumerate(inputs)
            if value is not None and get_type_variable(position) == get_type_variable(index)
        ]
        require(
            not same_type_inputs or any(value.type for value in same_type_inputs),
            f"the type of an input of {op_type} is not known",
        )


class Builder:
    """`op.Conv(x, w, strides=(2, 2))` creates a node and returns its first output.

    Arrays and numbers become constants of the type that the operator needs. Any input can be given by its name in
    the schema: `op.ReduceMean(x, axes=[1])`. A node whose inputs are all constant is folded at once. The nodes stay
    outside the graph until the editor commits them. The lower-case methods skip a node that would be a no-op.
    """

    def __init__(self, constants: Constants) -> None:
        self.nodes: list[ir.Node] = []
        self.mappings: dict[ir.Value, TensorMapping] = {}
        self._constants = constants

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        get_signature(op_type)
        return partial(self._emit_first_output, op_type)

    def _emit_first_output(self, op_type: str, /, *operands: Operand, **parameters: Any) -> Tensor:
        return self.emit(op_type, operands, parameters)[0]

    def emit(
        self, op_type: str, operands: Sequence[Operand], parameters: Mapping[str, Any], outputs: int = 1
    ) -> list[Tensor]:
        """Create an `op_type` node from positional `operands` and named `parameters`, and return its `outputs`
        tensors.
        """
        positions, arguments, attributes = get_signature(op_type).positions, list(operands), []
        for name, data in parameters.items():
            if name in positions:
                arguments += [None] * (positions[name] + 1 - len(arguments))
                arguments[positions[name]] = data
            elif data is not None:
                attributes.append(create_attribute(op_type, name, data))
        while arguments and arguments[-1] is None:
            arguments.pop()
        inputs = [operand.value if isinstance(operand, Tensor) else None for operand in arguments]
        for index, operand in enumerate(arguments):
            if operand is not None and inputs[index] is None:
                _require_known_type(op_type, index, inputs)
                inputs[index] = self._constants.create_input(op_type, index, operand, inputs)
        node = ir.Node("", op_type, inputs, attributes, num_outputs=outputs)
        self.nodes.append(node)
        canonicalize_node(node, self._constants)
        infer_node(node)
        if (arrays := evaluate_node(node)) is not None:
            detach_node(self.nodes.pop())
            return [self.constant(array) for array in arrays]
        return [Tensor(value, self) for value in node.outputs]

    def like(self, original: Op, *operands: Operand, **changes: Any) -> Tensor:
        """Return the first output of a copy of `original`, with `operands` as leading inputs and `changes` as
        parameters.
        """
        kept = original.slots[len(operands) :]
        return self.emit(original.type, [*operands, *kept], original.attrs | changes, len(original.outputs))[0]

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Tensor:
        """Return `data` as a constant tensor, cast to `dtype` if one is given."""
        return Tensor(self._constants.intern(np.asarray(data) if dtype is None else cast_array(data, dtype)), self)

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        sizes = tuple(shape)
        return x if x.is_static and x.shape == sizes else self.Reshape(x, sizes, allowzero=int(0 in sizes))

    def transpose(self, x: Tensor, perm: Iterable[int]) -> Tensor:
        order = list(perm)
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    def slice(self, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        is_full_range = (start, step) == (0, 1) and isinstance(x.dims[axis], int) and end >= x.dims[axis]
        return x if is_full_range else self.Slice(x, [start], [end], [axis], [step])

    def split(self, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
        return [x] if len(sizes) == 1 else self.emit("Split", [x, list(sizes)], {"axis": axis}, len(sizes))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def record_mapping(self, tensor: Tensor, mapping: TensorMapping) -> None:
        """State that `tensor` is `mapping` of another tensor, so that verification compares it after the commit."""
        self.mappings[tensor.value] = mapping

    def keep_only(self, results: Iterable[ir.Value]) -> None:
        """Detach the nodes that `results` do not depend on.

        With no `results`, this undoes every use of a graph value.
        """
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            if any(value in needed or count_uses(value) for value in node.outputs):
                kept.append(node)
            else:
                detach_node(node)
        self.nodes = kept[::-1]
