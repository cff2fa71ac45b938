"""Finds regions: connected subgraphs whose layout can change, from where data leaves NCHW to where it returns."""

from collections.abc import Sequence

import onnx_ir as ir

from passes.layout.operators import HANDLERS
from passes.layout.operators.matmul import is_pointwise_conv, is_vector_conv
from passes.shared.masks import MASK_ARITHMETIC
from patterns import Op, Tensor
from patterns.semantics.schemas import RESHAPES

_START_OP_TYPES = RESHAPES | {
    "Transpose",
    "MatMul",
    "Softmax",
    "LayerNormalization",
    "RMSNormalization",
    "GroupNormalization",
}
# Producers whose channels can be sliced, or that weights can fold into.
_ABSORBED_PRODUCER_OP_TYPES = frozenset(["Concat", "Conv", "Slice", "Split"])


def _can_change_layout(op: Op) -> bool:
    """Return whether `op` can join a region: it has a handler and operates on static, non-empty float32 data."""
    if op.type not in HANDLERS or op.is_frozen or MASK_ARITHMETIC.get(op.node) is not None:
        return False
    if op.type == "Conv" and not (is_pointwise_conv(op) or is_vector_conv(op)):
        return False
    if op.type == "GroupNormalization" and op.num_groups > 1:
        return False
    data = [tensor for tensor in (*op.inputs, *op.outputs) if not tensor.is_constant]
    return len(data) > len(op.outputs) and all(
        tensor.is_static and tensor.dtype == ir.DataType.FLOAT and tensor.rank and tensor.size for tensor in data
    )


def find_regions(nodes: Sequence[ir.Node]) -> list[list[Op]]:
    """Return the regions of `nodes`, each in graph order. They are connected components, found by union-find."""
    ops, members = [Op(node) for node in nodes], set()
    for op in ops:
        if (
            op.type in _START_OP_TYPES or any(tensor.producer in members for tensor in op.inputs)
        ) and _can_change_layout(op):
            members.add(op)
    for op in reversed(ops):
        if op.type in _ABSORBED_PRODUCER_OP_TYPES and _can_change_layout(op):
            consumers = [consumer for tensor in op.outputs for consumer in tensor.consumers]
            if (
                all(consumer in members and consumer.type != "Conv" for consumer in consumers)
                and not op.output.is_output
            ):
                members.add(op)
    parents = {op: op for op in ops if op in members}

    def find_root(op: Op) -> Op:
        while parents[op] != op:
            parents[op] = parents[parents[op]]
            op = parents[op]
        return op

    first_consumers: dict[Tensor, Op] = {}
    for op in list(parents):
        for tensor in op.inputs:
            if not tensor.is_constant:  # consumers of one tensor share its layout conversion
                producer = tensor.producer
                parents[find_root(op)] = find_root(
                    producer if producer in parents else first_consumers.setdefault(tensor, op)
                )
    regions: dict[Op, list[Op]] = {}
    for op in list(parents):
        regions.setdefault(find_root(op), []).append(op)
    return list(regions.values())
