"""Recognizes the nodes of a quantized model."""

import onnx_ir as ir

from passes.importing.quantized_weights import has_int8_activations
from passes.importing.runtime_domain import RUNTIME_DOMAIN
from patterns import Op, Tensor
from patterns.analysis.assumptions import LINEAR_LAYERS
from patterns.semantics.schemas import QUANTIZERS

# Layers on quantized operands, each with the input index of its weights.
_STATIC_LAYERS = {"QGemm": 3, "QLinearConv": 3, "QLinearMatMul": 3}
_DYNAMIC_LAYERS = dict.fromkeys(
    [
        "ConvInteger",
        "DynamicQuantizeLSTM",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "QAttention",
    ],
    1,
)
_QUANTIZED_OPS = QUANTIZERS | {*_STATIC_LAYERS, *_DYNAMIC_LAYERS, "GatherBlockQuantized", "MatMulNBits"}


def is_quantized_op(node: ir.Node) -> bool:
    """Return whether `node` produces or consumes a quantized tensor."""
    return node.domain in ("", RUNTIME_DOMAIN) and (
        node.op_type in _QUANTIZED_OPS or node.op_type.startswith("QLinear")
    )


def find_quantized_layer(graph: ir.Graph, *, dynamic_only: bool) -> Op | None:
    """Return the first layer of `graph` with quantized weights and activations, unless it is frozen.

    With `dynamic_only`, consider only the layers whose activation scale is computed at run time.
    """
    weight_indices = _DYNAMIC_LAYERS | ({} if dynamic_only else _STATIC_LAYERS)
    for op in map(Op, filter(is_quantized_op, graph)):
        op_type = op.node.op_type
        if op_type == "DequantizeLinear" and not dynamic_only and not op.is_frozen and _is_activation_pair(op):
            layers = [
                each
                for each in op.output.consumers
                if each.type in LINEAR_LAYERS and _is_dequantized_weight(each.inputs[1])
            ]
        elif op_type in weight_indices and not _reads_integer_input(op):
            layers = [op for weights in op.slots[weight_indices[op_type] :][:1] if weights and weights.is_constant]
        else:
            layers = [op] * (op_type == "MatMulNBits" and has_int8_activations(op))
        if layer := next((each for each in layers if not each.is_frozen), None):
            return layer
    return None


def _reads_integer_input(layer: Op) -> bool:
    """Return whether `layer` reads quantized values from a model input, whose type dequantization cannot change."""
    return layer.input.value.is_graph_input() and not layer.input.is_float


def _is_dequantized_weight(tensor: Tensor) -> bool:
    """Return whether `tensor` is a constant behind a DequantizeLinear or a Q/DQ pair of either domain."""
    if tensor.is_constant:
        return False
    for op_type in ("DequantizeLinear", "QuantizeLinear"):
        if (producer := tensor.producer) and producer.node.op_type == op_type:
            tensor = producer.input
    return tensor.is_constant


def _is_activation_pair(dequantize: Op) -> bool:
    producer = dequantize.input.producer
    return producer is not None and is_quantized_op(producer.node) and not _is_dequantized_weight(dequantize.output)
