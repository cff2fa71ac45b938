"""What the value-range analysis assumes rather than proves.

Interval bounds grow by the L1 norm of the weights at each layer, so they overflow in any deep network. The analysis
therefore assumes that the result of a learned layer is finite and at most `MAX_ACTIVATION` in magnitude. The exception
is a layer whose operand may not be finite and whose result a Where may discard: such a model expects NaN there.

A float graph input may hold any value except NaN, including infinities, unless a learned layer or an interpolating
Resize consumes all of it.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from patterns.analysis.interval import ValueRange, get_type_range
from patterns.graph.annotations import Annotation
from patterns.semantics.schemas import RESHAPES

MAX_ACTIVATION = 2.0**40  # its cube, as in GELU, is finite in float32
ACTIVATION_RANGE = ValueRange(-MAX_ACTIVATION, MAX_ACTIVATION)
IS_BODY = Annotation[bool]("is_body")  # graph metadata: the inputs of a Loop or Scan body may hold NaN too
FINITE_INPUTS = Annotation[bool]("finite_inputs")  # on a graph: every float input is in ACTIVATION_RANGE
DERIVED = Annotation[bool]("derived")  # on a linear layer: it replaces an operator that may read infinities

LINEAR_LAYERS = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul"])
_OTHER_LAYERS = {
    *("DeformConv", "Einsum", "GRU", "LSTM", "RNN"),
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization"),
}
# A non-finite element of a data operand always makes an element of the result non-finite.
_NON_FINITE_PROPAGATING_OPS = RESHAPES | {
    *("Add", "AveragePool", "BatchNormalization", "Concat", "DepthToSpace", "Expand", "GlobalAveragePool", "Identity"),
    *("Abs", "Col2Im", "Gelu", "HardSwish", "LeakyRelu", "LRN", "Mish", "RMSNormalization", "Swish"),
    *("Mul", "Neg", "Pad", "ReduceMean", "ReduceSum", "SpaceToDepth", "Sub", "Sum", "Tile", "Transpose"),
}
_WEIGHT_SAMPLE_SIZE = 256
_MAX_VISITED_VALUES = 256  # per search, which keeps the analysis linear
_UsePredicate: TypeAlias = Callable[[ir.Node, int], bool]


def is_learned_layer(node: ir.Node) -> bool:
    """Return whether `node` is a layer that mixes its operand's elements with arbitrary weights.

    A Conv or MatMul that only scales channels, or whose nonzero weights are all equal (a selection, sum or mean), is
    not one. Lowerings build those from operators that do see masked values.
    """
    if node.domain or node.op_type not in LINEAR_LAYERS:
        return not node.domain and node.op_type in _OTHER_LAYERS
    constants = [operand.const_value for operand in node.inputs[:2] if operand and operand.const_value is not None]
    if not constants:
        return True
    if DERIVED.get(node) is not None:
        return False
    shape = constants[-1].shape.numpy()
    if node.op_type == "Conv" and math.prod(shape[1:]) == 1 and node.attributes.get_int("group", 1) == shape[0]:
        return False
    weights = constants[-1].numpy()
    return any(np.unique(part[part != 0]).size > 1 for part in (weights.flat[:_WEIGHT_SAMPLE_SIZE], weights))


def _is_interpolation(node: ir.Node) -> bool:
    return node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest"


def _propagates_non_finite(node: ir.Node, index: int) -> bool:
    """Return whether every non-finite element of input `index` makes an element of the result non-finite."""
    if index or node.op_type not in ("Div", "Gather", "Resize"):
        return node.op_type in _NON_FINITE_PROPAGATING_OPS
    data, second = node.inputs[:2]
    if node.op_type == "Div" or data is None or data.shape is None or not data.shape.is_static():
        return node.op_type == "Div"
    if node.op_type == "Resize":
        result_shape = node.outputs[0].shape
        if result_shape is None or not result_shape.is_static():
            return False
        return all(before <= after for before, after in zip(data.shape.numpy(), result_shape.numpy()))
    size = data.shape.numpy()[node.attributes.get_int("axis", 0)]
    indices = None if second is None else second.const_value
    return indices is not None and size > 0 and np.unique(indices.numpy() % size).size == size


def _can_reach_use(value: ir.Value, is_goal: _UsePredicate, is_followed: _UsePredicate) -> bool:
    """Return whether a use that satisfies `is_goal` is reachable from `value` along uses that satisfy `is_followed`."""
    pending, visited = deque([value]), {value}
    while pending and len(visited) < _MAX_VISITED_VALUES:
        for node, index in pending.popleft().uses():
            if node.graph is None or node.domain:  # the former belongs to an uncommitted rewrite
                continue
            if is_goal(node, index):
                return True
            if is_followed(node, index):
                pending.extend(output for output in node.outputs if output not in visited)
                visited.update(node.outputs)
    return False


def _reaches_learned_layer(value: ir.Value) -> bool:
    """Return whether a learned layer or an interpolating Resize consumes every element of `value`.

    A layer in an If or Loop body does not count, because the body may not run.
    """
    return _can_reach_use(
        value,
        lambda node, _: node.graph is value.graph and (is_learned_layer(node) or _is_interpolation(node)),
        _propagates_non_finite,
    )


def is_matmul_of_activations(node: ir.Node) -> bool:
    """Return whether `node` multiplies two activations, as attention does. Its result is always assumed finite."""
    return node.op_type in ("Einsum", "MatMul") and all(
        operand and operand.const_value is None for operand in node.inputs
    )


def reaches_where_branch(layer: ir.Node) -> bool:
    """Return whether a Where may discard elements that depend on the result of `layer`."""
    return _can_reach_use(
        layer.outputs[0],
        lambda node, index: node.op_type == "Where" and index > 0,
        lambda node, _: not is_matmul_of_activations(node),
    )


def assume_input_range(value: ir.Value) -> ValueRange:
    """Return the range of `value`, which has no producer and is not constant."""
    type_range, graph = get_type_range(value.dtype), value.graph
    is_body_input = graph is not None and (IS_BODY.get(graph) or False)
    if not type_range.may_be_nan or is_body_input:
        return type_range
    is_activation = graph is None or FINITE_INPUTS.get(graph)  # a cost estimate's placeholder has no graph
    return ACTIVATION_RANGE if is_activation or _reaches_learned_layer(value) else ValueRange(-math.inf, math.inf)
