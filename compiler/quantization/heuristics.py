"""Finds quantization-sensitive nodes from the graph's structure alone. It runs after lowering, on decompositions."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from patterns import Op, Tensor
from patterns.graph.views import get_used_values
from targets.limits import is_weight

_NORMALIZATION_OPS = {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"}
_NORMALIZATION_OPS |= {"LogSoftmax", "RMSNormalization", "Softmax"}
_MAX_STATISTIC_DEPTH = 12  # nodes between a tensor and its division by a statistic of itself


def find_sensitive_nodes(model: ir.Model) -> set[str]:
    """Return the names of the nodes to promote when there are no calibration samples."""
    normalizations = _find_normalizations(model)
    return normalizations | _find_residual_streams(model, normalizations) | find_box_decoding(model)


def _find_normalizations(model: ir.Model) -> set[str]:
    """Return norms and softmaxes: single operators, or the nodes that divide a tensor by a statistic of itself."""
    found = set()
    for op in map(Op, model.graph):
        if op.type in _NORMALIZATION_OPS:
            found.add(op.name)
        elif op.type in ("Div", "Mul") and len(operands := _get_activations(op)) == 2:
            for scaled, statistic in (operands, operands[::-1]):
                # Attention may divide by the sum of its exponentials after the product with the values.
                data = next((step.output for step in _iterate_ancestors(statistic) if step.type == "Exp"), scaled)
                path = _find_reduction_path(data, statistic)
                if path and any(step.type in ("Div", "Pow", "Reciprocal", "Sqrt") for step in (op, *path)):
                    found |= {step.name for step in (op, *path, *_find_centering(data))}
    return found


def _find_residual_streams(model: ir.Model, normalizations: Collection[str]) -> set[str]:
    """Return chains of Adds that norms read, and the layers that feed them. Outlier tokens set all their scales."""
    adds = dict.fromkeys(op for op in map(Op, model.graph) if op.type == "Add" and len(_get_activations(op)) == 2)
    found = set()
    for op in adds:
        producers, consumers = [producer for term in op.inputs if (producer := term.producer)], op.output.consumers
        is_normalized = any(consumer.name in normalizations for consumer in consumers)
        if is_normalized and any(other in adds for other in (*producers, *consumers)):
            found |= {op.name, *(producer.name for producer in producers if _has_learned_weights(producer))}
    return found


def _find_centering(data: Tensor) -> Iterator[Op]:
    """Yield the Exp of a softmax that produces `data`, and the subtraction of a maximum or a mean before it."""
    op = data.producer
    if op and op.type == "Exp":
        yield op
        op = op.input.producer
    if op and op.type in ("Add", "Sub") and len(operands := _get_activations(op)) == 2:
        path = _find_reduction_path(*operands) or _find_reduction_path(*operands[::-1])
        yield from (op, *path) if path else ()


def _find_reduction_path(data: Tensor, statistic: Tensor) -> list[Op]:
    """Return the nodes that reduce `data` alone to `statistic`, or an empty list if there are none."""
    path: list[Op] = []
    for op in _iterate_ancestors(statistic):
        path.append(op)
        if data in op.inputs:
            return path if any(step.output.value.shape != data.value.shape for step in path) else []
    return []


def _iterate_ancestors(tensor: Tensor) -> Iterator[Op]:
    """Yield the producers of `tensor`, the nearest first, while each reads a single activation."""
    for _ in range(_MAX_STATISTIC_DEPTH):
        op = tensor.producer
        if op is None or len(operands := _get_activations(op)) != 1:
            return
        yield op
        tensor = operands[0]


def _get_activations(op: Op) -> list[Tensor]:
    return list(dict.fromkeys(tensor for tensor in op.inputs if not is_weight(tensor)))


def find_box_decoding(model: ir.Model) -> set[str]:
    """Return the nodes after the last learned layers, if they apply anchors or strides and concatenate the results."""
    suffix: list[Op] = []
    learned_ancestors: set[ir.Node | None] = set()
    for node in reversed(model.graph):
        if node in learned_ancestors or _has_learned_weights(Op(node)):
            learned_ancestors.update(value.producer() for value in get_used_values(node))
        else:
            suffix.append(Op(node))
    has_anchors = any(op.type in ("Add", "Mul", "Sub") and any(map(_is_anchor_table, op.inputs)) for op in suffix)
    is_decoding = learned_ancestors and has_anchors and any(op.type == "Concat" for op in suffix)
    return {op.name for op in suffix} if is_decoding else set()


def _has_learned_weights(op: Op) -> bool:
    """A layer with one output channel, such as the expectation of a DFL distribution, counts as decoding."""
    if op.type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or op.inputs[1].value.shape is None:
        return False
    return is_weight(op.inputs[1]) and op.inputs[1].dims[-1 if op.type == "MatMul" else 0] != 1


def _is_anchor_table(tensor: Tensor) -> bool:
    """Anchor positions and strides are multiples of 0.5, which learned constants are not."""
    if not (tensor.is_constant and tensor.is_float and tensor.size > 1):
        return False
    return bool(np.isfinite(tensor.array).all() and (tensor.array % 0.5 == 0).all())
