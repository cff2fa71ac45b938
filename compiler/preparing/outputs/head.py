"""Finds the boundary between a detector's learned layers and its box decoding."""

import onnx_ir as ir

from patterns import InputError, Op, Tensor
from patterns.graph.views import get_used_values, is_constant
from patterns.semantics.schemas import BROADCASTING, POINTWISE, RESHAPES
from targets.limits import is_weight

_CONVOLUTIONS = ("Conv", "ConvTranspose")
# Part of a final Conv: its unfolded BatchNorm, and the Q/DQ pair of a quantized model.
_CONV_EPILOGUE_OPS = ("BatchNormalization", "QuantizeLinear", "DequantizeLinear")
_FEATURE_MAP_OPS = POINTWISE | BROADCASTING | {*_CONV_EPILOGUE_OPS, "Identity", "Resize", "Transpose"}


def find_network_outputs(graph: ir.Graph) -> list[str]:
    """Return, in graph order, the tensors of a canonicalized `graph` that the decoding consumes or passes through."""
    network = _find_learned_subgraph(graph)
    feature_maps = {output: nodes for output in graph.outputs if (nodes := _find_feature_map_nodes(output, network))}
    if all(output in feature_maps or output.producer() in network for output in graph.outputs):
        # The only decoding that is left to cut is the Sigmoid of score maps.
        feature_maps = {output: nodes for output, nodes in feature_maps.items() if nodes[0].op_type != "Sigmoid"}
    network.update(*feature_maps.values())
    decoding = [node for node in graph if node not in network]
    consumed = {value for node in decoding for value in get_used_values(node) if not is_constant(value)}
    produced = [value for node in graph if node in network for value in node.outputs]
    if consumed.isdisjoint(produced):
        raise InputError("--cut-head found no decoding after the last Convs. Omit --cut-head")
    return [value.name or "" for value in produced if value in consumed or value.is_graph_output()]


def _find_learned_subgraph(graph: ir.Graph) -> set[ir.Node | None]:
    """Return the learned layers of `graph` and every node that they depend on."""
    network: set[ir.Node | None] = set()
    for op in map(Op, reversed(graph)):
        if op.node not in network and _is_learned(op):
            if op.type not in _CONVOLUTIONS:
                raise InputError(f"--cut-head needs a model that ends in Convs, but this ends in {op}. Use --outputs")
            network.update(_get_conv_with_epilogue(op))
        if op.node in network:
            network.update(value.producer() for value in get_used_values(op.node))
    return network


def _find_feature_map_nodes(output: ir.Value, network: set[ir.Node | None]) -> list[ir.Node]:
    """Return the nodes between `network` and `output`, last first, if they only activate or resample one feature map.

    Mask prototypes are such an output. Any other output is decoding, and gives an empty list.
    """
    nodes: dict[ir.Node, None] = {}
    pending, network_tensors = [Tensor(output)], set()
    while pending:
        tensor = pending.pop()
        op = tensor.producer
        if op is None or op.node in network:
            network_tensors.add(tensor)
        elif op.node not in nodes:
            if op.type not in _FEATURE_MAP_OPS or any(map(_is_spatial_constant, op.inputs)):
                return []
            nodes[op.node] = None
            pending += [operand for operand in op.inputs if not operand.is_constant]
    return list(nodes) if len(network_tensors) == 1 else []


def _is_spatial_constant(tensor: Tensor) -> bool:
    """Return whether `tensor` is a constant that varies along several axes, as a grid of anchors does."""
    return tensor.is_constant and sum(size > 1 for size in tensor.shape) > 1


def _get_conv_with_epilogue(op: Op) -> list[ir.Node]:
    nodes = [op.node]
    while op.output.has_one_consumer and (op := op.output.consumers[0]).type in _CONV_EPILOGUE_OPS:
        nodes.append(op.node)
    return nodes


def _is_learned(op: Op) -> bool:
    has_weights = op.type in (*_CONVOLUTIONS, "Gemm", "MatMul") and is_weight(op.inputs[1])
    return has_weights and not _is_dfl_projection(op)


def _is_dfl_projection(op: Op) -> bool:
    """Return whether `op` is the fixed weighted sum over Softmax bins that decodes a distribution focal loss."""
    weights, producer = op.inputs[1], op.input.producer
    while producer and producer.type in (*RESHAPES, "Transpose", *_CONV_EPILOGUE_OPS):
        producer = producer.input.producer
    return producer is not None and producer.type == "Softmax" and weights.size == max(weights.shape)
