"""Infers what each output of a cut detector holds, from the operators that the decoding applies to it."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from compiler.verification.sessions import create_session
from patterns import Op, Tensor
from patterns.semantics.runtime import NotRunnable
from patterns.semantics.schemas import REARRANGEMENTS

ROLE_KEY_PREFIX = "npufit.output_role."  # in the model's metadata, followed by the output's name
_ARITHMETIC_OPS = {"Add", "Div", "Exp", "Mul", "Pow", "Sub"}
_WEIGHTED_SUM_OPS = {"Conv", "Gemm", "MatMul"}


def record_output_roles(model: ir.Model, head: ir.Model) -> None:
    """Store the role of each output of `model` in its metadata. `head` is the canonicalized decoding."""
    roles = _infer_roles(head)
    for name in (value.name or "" for value in model.graph.outputs):
        if name in roles:
            model.metadata_props[ROLE_KEY_PREFIX + name] = roles[name]


def _infer_roles(head: ir.Model) -> dict[str, str]:
    """Return the roles of the inputs of `head`, by name.

    Decoders concatenate their inputs and split them again. To follow the elements, `head` runs once with each input
    filled with its own index: a tensor that is only moved then holds the indices of the inputs that it came from.
    """
    inputs = [Tensor(value) for value in head.graph.inputs]
    if not all(tensor.is_static for tensor in inputs):
        return {}
    uses = [(tensor, op) for tensor in _find_moved_tensors(inputs) for op in tensor.consumers]
    uses = [(tensor, op) for tensor, op in uses if op.type not in REARRANGEMENTS]
    feeds = {tensor.name: np.full(tensor.shape, index, tensor.dtype.numpy()) for index, tensor in enumerate(inputs)}
    try:
        arrays = feeds | create_session(head, read=[tensor.name for tensor, _ in uses]).run(feeds)
    except NotRunnable:
        return {}
    candidates: defaultdict[int, set[str]] = defaultdict(set)
    for tensor, op in uses:
        for index in np.unique(arrays[tensor.name]):
            candidates[int(index)].add(_classify_use(op))
    roles = {}
    for index, tensor in enumerate(inputs):
        found = candidates[index] or {"features" if tensor.is_output else "coefficients"}
        roles[tensor.name] = found.pop() if len(found) == 1 else "predictions"
    return roles


def _find_moved_tensors(sources: Collection[Tensor]) -> list[Tensor]:
    """Return `sources`, and the tensors that hold only their elements."""
    tensors = list(sources)
    found = set(tensors)
    for tensor in tensors:  # grows
        for op in tensor.consumers:
            data_inputs = op.inputs if op.type == "Concat" else [op.input]
            if op.type in REARRANGEMENTS and op.output not in found and found.issuperset(data_inputs):
                tensors += op.outputs
                found.update(op.outputs)
    return tensors


def _classify_use(op: Op) -> str:
    """Return the role of the elements that `op` is the first to compute with."""
    if op.type not in ("Sigmoid", "Softmax"):
        return "coordinates" if op.type in _ARITHMETIC_OPS else "predictions"
    next_types = {consumer.type for tensor in _find_moved_tensors([op.output]) for consumer in tensor.consumers}
    if next_types.isdisjoint(_ARITHMETIC_OPS | _WEIGHTED_SUM_OPS):
        return "scores"
    return "box_distribution" if op.type == "Softmax" else "predictions"
