"""Evaluates a node with constant inputs: common operators with NumPy, and the others with ONNX Runtime."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from patterns.errors import MatchFailure, require
from patterns.graph.views import Array, Op, is_constant
from patterns.semantics.canonical import get_slice_range
from patterns.semantics.runtime import NotRunnable, Session
from patterns.semantics.schemas import CONTROL_FLOW, QUANTIZERS, RANDOM, RESHAPES, WORKING_OPSET, get_signature

MAX_FREE_GROWTH_BYTES = 1 << 20  # bytes that folding may add to any model

_UNFOLDABLE_OPS = RANDOM | QUANTIZERS | CONTROL_FLOW
_DATA_DEPENDENT_SHAPE_OPS = frozenset(["NonZero", "Unique", "Compress"])


def evaluate_node(node: ir.Node, max_growth_bytes: int = MAX_FREE_GROWTH_BYTES) -> list[Array] | None:
    """Return the outputs of `node`, or None unless they are constant and at most `max_growth_bytes` larger than its
    inputs.
    """
    for value in node.inputs:
        if value is not None and not is_constant(value):
            return None
    if node.domain or node.op_type in _UNFOLDABLE_OPS or not node.inputs:
        return None
    op = Op(node)
    try:
        require(all(tensor.dtype != ir.DataType.STRING for tensor in (*op.inputs, *op.outputs)), "has a string tensor")
        if node.op_type not in _DATA_DEPENDENT_SHAPE_OPS:
            growth_bytes = sum(tensor.nbytes for tensor in op.outputs) - sum(tensor.nbytes for tensor in op.inputs)
            require(growth_bytes <= max_growth_bytes, "the outputs exceed max_growth_bytes")
        with np.errstate(all="ignore"):
            return _evaluate_with_numpy(op) if _can_evaluate_with_numpy(op) else _evaluate_with_runtime(op)
    except (MatchFailure, NotRunnable, IndexError, ValueError):  # what fails here is left to fail when the model runs
        return None


def _can_evaluate_with_numpy(op: Op) -> bool:
    """Return whether `op` has a NumPy implementation that agrees with ONNX Runtime for its element types."""
    if op.type in DATA_MOVEMENT_OPS:
        return True
    has_native_types = all(
        tensor.dtype.numpy().kind in "biuf" and tensor.dtype.bitwidth != 16 for tensor in (*op.inputs, op.output)
    )
    return has_native_types and op.type in _ARITHMETIC_OPS and op.output.dtype.numpy().isbuiltin == 1


def _evaluate_with_numpy(op: Op) -> list[Array]:
    """Return the output of `op` from its NumPy evaluator, in the inferred element type."""
    arrays = [tensor.array for tensor in op.inputs]
    result = (
        DATA_MOVEMENT_OPS[op.type](op, *arrays)
        if op.type in DATA_MOVEMENT_OPS
        else _ARITHMETIC_OPS[op.type](op, *arrays)
    )
    return [np.asarray(result).astype(op.output.dtype.numpy(), copy=False)]


def _evaluate_with_runtime(op: Op) -> list[Array]:
    """Return the outputs of `op` from a one-node model run in ONNX Runtime."""
    inputs = [
        value and ir.Value(name=f"input{index}", type=value.type, shape=value.shape)
        for index, value in enumerate(op.node.inputs)
    ]
    outputs = [ir.Value(name=f"output{index}", type=value.type) for index, value in enumerate(op.node.outputs)]
    opset = max(WORKING_OPSET, get_signature(op.type).schema.since_version)
    node = ir.Node("", op.type, inputs, op.node.attributes, outputs=outputs)
    graph_inputs = [value for value in inputs if value is not None]
    graph = ir.Graph(graph_inputs, outputs, nodes=[node], opset_imports={"": opset}, name="fold")
    model = ir.serde.serialize_model(ir.Model(graph, ir_version=onnx.IR_VERSION))
    feeds = {value.name or "": np.array(tensor.array) for value, tensor in zip(graph_inputs, op.inputs)}
    results = list(Session(model.SerializeToString(), threads=1).run(feeds).values())
    for result, tensor in zip(results, op.outputs):
        require(result.dtype == tensor.dtype.numpy(), "numpy cannot hold the result")
    return results


def _evaluate_slice(op: Op, data: Array, *_: Array) -> Array:
    for axis, start, end, step in zip(op.axes, op.starts, op.ends, op.steps):
        indices = get_slice_range(start, end, step, data.shape[axis])
        data = data[(slice(None),) * axis + (slice(indices.start, indices.stop if indices.stop >= 0 else None, step),)]
    return data


def _evaluate_div(op: Op, a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    require(b.all(), "divides by zero")
    return (a - np.fmod(a, b)) // b  # integers truncate toward zero


def _evaluate_scatter_nd(op: Op, data: Array, indices: Array, updates: Array) -> Array:
    if op.reduction != "none":
        return _evaluate_with_runtime(op)[0]
    result = data.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _wrap_numpy_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return an evaluator that applies `function` to the input arrays and ignores the node."""
    return lambda op, *arrays: function(*arrays)


# These only move elements, so they suit every element type, and the partly known shapes of a dynamic model too.
DATA_MOVEMENT_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda op, data, *_: data.reshape(op.output.shape)),
    "Concat": lambda op, *parts: np.concatenate(parts, op.axis),
    "ConstantOfShape": lambda op, _: np.broadcast_to(op.value.numpy().reshape(()) if op.value else 0, op.output.shape),
    "Expand": lambda op, data, _: np.broadcast_to(data, op.output.shape),
    "Gather": lambda op, data, indices: np.take(data, indices, op.axis),
    "Identity": lambda op, data: data,
    "Slice": _evaluate_slice,
    "Tile": _wrap_numpy_function(np.tile),
    "Transpose": lambda op, data: data.transpose(op.perm),
    "Where": _wrap_numpy_function(np.where),
}

_ARITHMETIC_OPS: dict[str, Callable[..., Any]] = {
    "Abs": _wrap_numpy_function(np.abs),
    "Add": _wrap_numpy_function(np.add),
    "And": _wrap_numpy_function(np.logical_and),
    "Cast": lambda op, data: data,
    "Ceil": _wrap_numpy_function(np.ceil),
    "Div": _evaluate_div,
    "Equal": _wrap_numpy_function(np.equal),
    "Floor": _wrap_numpy_function(np.floor),
    "Greater": _wrap_numpy_function(np.greater),
    "GreaterOrEqual": _wrap_numpy_function(np.greater_equal),
    "Less": _wrap_numpy_function(np.less),
    "LessOrEqual": _wrap_numpy_function(np.less_equal),
    "Max": lambda op, *arrays: reduce(np.maximum, arrays),
    "Min": lambda op, *arrays: reduce(np.minimum, arrays),
    "Mod": lambda op, a, b: np.fmod(a, b) if op.fmod else np.mod(a, b),
    "Mul": _wrap_numpy_function(np.multiply),
    "Neg": _wrap_numpy_function(np.negative),
    "Not": _wrap_numpy_function(np.logical_not),
    "Or": _wrap_numpy_function(np.logical_or),
    "Range": lambda op, start, _, step: start + step * np.arange(op.output.size),
    "Reciprocal": lambda op, data: 1 / data,
    "ScatterND": _evaluate_scatter_nd,
    "Sqrt": _wrap_numpy_function(np.sqrt),
    "Sub": _wrap_numpy_function(np.subtract),
}
