"""The structural checks that every later step relies on."""

import onnx_ir as ir

from patterns import InputError, Op
from patterns.graph.editor import iterate_graphs


def validate_model(model: ir.Model, label: str) -> None:
    """Raise `InputError` on undefined values, cycles and incomplete constants in `model`, and sort its nodes."""
    if not model.graph.outputs:
        raise InputError(f"{label} has no outputs. Export it again")
    seen: set[ir.Node | None] = {None}
    is_sorted = True
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is not None:
                _require_defined(value, f"node {node.name or node.op_type} of {label} reads")
                is_sorted = is_sorted and value.producer() in seen
        seen.add(node)
        if node.op_type == "Constant" and isinstance(constant := Op(node).attrs.get("value"), ir.TensorProtoTensor):
            _require_data(constant, label)
    for graph in iterate_graphs(model.graph):
        for value in graph.outputs:
            _require_defined(value, f"{label} has the output")
        for tensor in graph.initializers.tensors():
            _require_data(tensor, label)
    if not is_sorted:
        try:
            model.graph.sort()
        except ValueError:
            raise InputError(f"{label} has a cycle: some node depends on its own result. Export it again") from None
    if model.ir_version < 4:  # these list every weight as an input, though none can be fed
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]


def _require_defined(value: ir.Value, context: str) -> None:
    if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
        raise InputError(f"{context} {value.name}, which nothing produces. Export the model again")


def _require_data(tensor: ir.TensorProtocol, label: str) -> None:
    """Raise `InputError` unless `tensor` stores the byte count of its shape, which would otherwise be allocated."""
    if isinstance(tensor, ir.TensorProtoTensor) and len(tensor.tobytes()) != tensor.nbytes:
        raise InputError(
            f"the constant {tensor.name} of {label} does not hold the data of its shape {tensor.shape}. Export it again"
        )
