"""Supported nodes that hb_mapper assigns to the CPU because of their producers and consumers.

A convolution at the end of a subgraph outputs its int32 accumulators. To preserve that precision, hb_mapper runs in
float the data movement between it and a graph output or a CPU node. It visits the layers in file order, and stops
searching at the first other layer whose output reaches a graph output through data movement alone. All of this was
observed with hb_mapper 1.24.3.
"""

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from patterns import Op, Tensor
from patterns.matcher import match_pattern
from patterns.semantics.schemas import RESHAPES
from targets.horizon.common import is_per_channel
from targets.horizon.fusion_patterns import ACTIVATIONS
from targets.limits import is_weight

_DATA_MOVEMENT_OPS = RESHAPES | {
    *("Concat", "DepthToSpace", "Expand", "GlobalMaxPool", "MaxPool", "Pad", "Resize", "Slice", "SpaceToDepth"),
    *("Tile", "TopK", "Transpose"),
}
_RECTIFIERS = frozenset(["Clip", "LeakyRelu", "PRelu", "Relu"])
_CONVOLUTIONS = frozenset(["AveragePool", "BatchNormalization", "Conv", "Gemm", "GlobalAveragePool"])

_REASON_INT32_OUTPUT = (
    "hb_mapper keeps the int32 output of a subgraph's last convolution, and runs later nodes in float"
)
_REASON_CANNOT_END_SUBGRAPH = "hb_mapper cannot end a subgraph with this operator"
_REASON_ONLY_DATA_MOVEMENT = "hb_mapper does not create a subgraph that only moves data"
_REASON_RANK_CHANGE = "the BPU stores only rank-4 tensors, so a rank change runs on the CPU"


def find_bayes_host_fallbacks(nodes: Sequence[ir.Node], unsupported: Collection[ir.Node]) -> dict[ir.Node, str]:
    """Return the reason for each supported node that Bayes runs on the CPU. `nodes` are topologically sorted."""
    return _find_trailing_fallbacks(nodes, unsupported, _DATA_MOVEMENT_OPS, cannot_end_subgraph=lambda op: False)


def find_bernoulli2_host_fallbacks(nodes: Sequence[ir.Node], unsupported: Collection[ir.Node]) -> dict[ir.Node, str]:
    """Like `find_bayes_host_fallbacks`, for Bernoulli2, where rectifiers, Concat, Mul and Div can fall back too."""
    supported = (Op(node) for node in nodes if node not in unsupported)
    reshapes = {op.node: _REASON_RANK_CHANGE for op in supported if _is_reshape_between_rank_3_and_4(op)}
    return reshapes | _find_trailing_fallbacks(
        nodes, {*unsupported, *reshapes}, (_DATA_MOVEMENT_OPS - RESHAPES) | _RECTIFIERS, _is_invalid_subgraph_end
    )


def _find_trailing_fallbacks(
    nodes: Sequence[ir.Node],
    unsupported: Collection[ir.Node],
    candidate_types: frozenset[str],
    cannot_end_subgraph: Callable[[Op], bool],
) -> dict[ir.Node, str]:
    """Return the reason for each supported node at the end of a subgraph that runs on the CPU.

    A node can fall back if its type is in `candidate_types`, or if `cannot_end_subgraph` is true for it.
    """
    supported = [Op(node) for node in nodes if node not in unsupported]
    trailing: set[ir.Node] = set()  # candidates whose consumers are all unsupported or trailing
    output_only: set[ir.Node] = set()  # the trailing nodes that lead only to graph outputs

    def has_only_host_or_trailing_consumers(tensor: Tensor) -> bool:
        return all(consumer.node in unsupported or consumer.node in trailing for consumer in _get_consumers(tensor))

    def has_only_output_consumers(op: Op) -> bool:
        consumers = [consumer.node for tensor in op.outputs for consumer in _get_consumers(tensor)]
        return all(consumer in output_only for consumer in consumers)

    for op in reversed(supported):
        is_candidate = op.type in candidate_types or cannot_end_subgraph(op)
        if is_candidate and all(map(has_only_host_or_trailing_consumers, op.outputs)):
            trailing.add(op.node)
            if has_only_output_consumers(op):
                output_only.add(op.node)

    fallbacks: dict[ir.Node, str] = {}
    int32_outputs: set[ir.Value] = set()
    is_searching = True
    for op in supported:
        variable_inputs = [tensor.value for tensor in op.inputs if not is_weight(tensor)]
        if op.node not in trailing:
            if not _can_output_int32(op):
                is_searching &= not (_get_consumers(op.output) and has_only_output_consumers(op))
            elif has_only_host_or_trailing_consumers(op.output) and (is_searching or not has_only_output_consumers(op)):
                int32_outputs.add(op.output.value)
        elif op.type == "Transpose" and op.input.rank == 4 and op.input.value in int32_outputs:
            int32_outputs.add(op.output.value)  # the subgraph can write its output in either layout
        elif any(value in int32_outputs or value.producer() in fallbacks for value in variable_inputs):
            fallbacks[op.node] = _REASON_INT32_OUTPUT
        elif cannot_end_subgraph(op):
            fallbacks[op.node] = _REASON_CANNOT_END_SUBGRAPH
        elif op.type in _DATA_MOVEMENT_OPS and all(value.producer() in unsupported for value in variable_inputs):
            fallbacks[op.node] = _REASON_ONLY_DATA_MOVEMENT
    return fallbacks


def _get_consumers(tensor: Tensor) -> list[Op]:
    """Return the consumers of `tensor` that hb_mapper does not fold, as it does the Shape of a static tensor."""
    return [consumer for consumer in tensor.consumers if not consumer.output.is_constant]


def _can_output_int32(op: Op) -> bool:
    """Return whether `op` is a convolution, or a Relu that is fused into one."""
    if op.type == "Relu":
        return (producer := op.input.producer) is not None and _is_convolution(producer)
    return _is_convolution(op)


def _is_convolution(op: Op) -> bool:
    """Return whether hb_mapper runs `op` as a convolution, or fuses it into one."""
    if op.type == "Add" and any(operand.producer and operand.producer.type == "Conv" for operand in op.inputs):
        return True
    if op.type == "MatMul":
        return is_weight(op.inputs[1])
    if op.type in ("Add", "Mul", "Div"):
        return _has_channel_constant(op) and (
            op.output.rank == 4 or op.input.match_producer("Gemm", "MatMul") is not None
        )
    return op.type in _CONVOLUTIONS


def _has_channel_constant(op: Op) -> bool:
    return any(is_weight(operand) and is_per_channel(operand, op) for operand in op.inputs)


def _is_invalid_subgraph_end(op: Op) -> bool:
    """Return whether `op` is a Concat, Mul or Div that cannot be the last node of a Bernoulli2 subgraph."""
    if op.type not in ("Mul", "Div"):
        return op.type == "Concat"
    return not _has_channel_constant(op) and not any(
        match_pattern(pattern, op.node) for pattern in ACTIVATIONS.values()
    )


def _is_reshape_between_rank_3_and_4(op: Op) -> bool:
    return op.type in RESHAPES and {op.input.rank, op.output.rank} == {3, 4}
