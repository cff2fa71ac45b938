"""Finds output-side Concats whose operands cannot share one int8 scale, such as a detector's boxes and scores."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from patterns import Op, Tensor
from patterns.semantics.schemas import REARRANGEMENTS

_MAX_SCORE = 1.001  # the range of a Sigmoid includes the error of its kernel
_MAX_SHARED_MAGNITUDE = 8  # an int8 scale for this magnitude leaves 16 levels for a score in [0, 1]


def find_mixed_scale_nodes(graph: ir.Graph, host_nodes: Collection[ir.Node]) -> list[ir.Node]:
    """Return the output-side Concats of scores with larger values, and the nodes after them, except `host_nodes`."""
    output_side: set[ir.Node] = set()
    for node in reversed(graph):
        is_candidate = all(consumer in output_side for consumer in node.successors())
        if is_candidate and (node.op_type in REARRANGEMENTS or get_selected_channels(Op(node)) is not None):
            output_side.add(node)
    mixed: dict[ir.Node, None] = {}
    for node in (node for node in graph if node in output_side):
        if any(producer in mixed for producer in node.predecessors()) or _has_mixed_scales(Op(node)):
            mixed[node] = None
    return [node for node in mixed if node not in host_nodes]


def get_selected_channels(op: Op) -> list[int] | None:
    """Return the input channel of each output channel if `op` is a Conv that only selects channels, else None."""
    if op.type != "Conv" or len(op.inputs) != 2 or not op.inputs[1].is_constant:
        return None
    if op.group != 1 or set(op.kernel_shape) != {1} or set(op.strides) != {1} or any(op.pads):
        return None
    weights = op.inputs[1].array.reshape(op.inputs[1].shape[:2])
    is_one_hot = (np.count_nonzero(weights, axis=1) == 1).all() and (weights.max(axis=1) == 1).all()
    return weights.argmax(axis=1).tolist() if is_one_hot else None


def _has_mixed_scales(op: Op) -> bool:
    if op.type != "Concat" or not op.output.is_float:
        return False
    return any(map(_is_score, op.inputs)) and op.output.value_range.magnitude > _MAX_SHARED_MAGNITUDE


def _is_score(tensor: Tensor) -> bool:
    return not tensor.is_constant and tensor.value_range.lower >= 0 and tensor.value_range.upper <= _MAX_SCORE
