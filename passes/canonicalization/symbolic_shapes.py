"""Partial evaluation of shape arithmetic: propagates partly symbolic `Shape` results and finds the constant ones."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from patterns import Array, MatchFailure, Op, Tensor
from patterns.graph.constants import Constants
from patterns.semantics.evaluation import DATA_MOVEMENT_OPS
from patterns.semantics.inference import infer_node

_PROPAGATED_OPS = frozenset(["Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"])


class SymbolicShapeEvaluator:
    """Tracks integer tensors in which some entries are symbolic dimensions."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._symbolic_values: dict[ir.Value, Array] = {}

    def evaluate(self, node: ir.Node) -> list[Array] | None:
        """Return the outputs of `node` if they contain no symbolic dimension. Otherwise record them and return None."""
        if node.op_type not in ("Shape", "Size") and not any(value in self._symbolic_values for value in node.inputs):
            return None
        with suppress(MatchFailure, IndexError, ValueError):
            entries = self._compute_entries(Op(node))
            if all(isinstance(entry, int) for entry in entries.flat):
                return [entries.astype(np.int64)]
            self._symbolic_values[node.outputs[0]] = entries
        return None

    def _compute_entries(self, op: Op) -> Array:
        """Return the result of `op` as an object array of integers and symbolic dimensions."""
        if op.type == "Shape":
            return np.array(op.input.dims[op.start : op.end], object)
        if op.type == "Size":
            return np.array(op.input.size, object)
        if op.type not in _PROPAGATED_OPS or op.output.dtype != ir.DataType.INT64:
            raise MatchFailure("the result is not an int64 shape vector")
        data = [self._get_entries(tensor) for tensor in (op.inputs if op.type == "Concat" else op.inputs[:1])]
        parameters = [tensor.array for tensor in op.inputs[len(data) :]]
        return data[0] if op.type == "Cast" else np.array(DATA_MOVEMENT_OPS[op.type](op, *data, *parameters), object)

    def _get_entries(self, tensor: Tensor) -> Array:
        """Return the entries of `tensor`, with an anonymous symbolic dimension for each unknown one."""
        if tensor.value in self._symbolic_values:
            return self._symbolic_values[tensor.value]
        return (
            tensor.array.astype(object) if tensor.is_constant else np.full(tensor.shape, ir.SymbolicDim(None), object)
        )

    def refine_reshape(self, node: ir.Node) -> None:
        """Set the static output dimensions of the Reshape `node` from its partly symbolic shape input.

        If exactly one dimension is unknown, that input becomes a constant with -1 for it.
        """
        entries = self._symbolic_values.get(node.inputs[1]) if node.inputs[1] is not None else None
        if entries is None or entries.ndim != 1:
            return
        static_dims = [entry if isinstance(entry, int) and entry > 0 else None for entry in entries]
        node.outputs[0].shape = ir.Shape(static_dims)
        if static_dims.count(None) == 1:
            self._constants.set_parameter(node, "shape", [size or -1 for size in static_dims])
            infer_node(node)
