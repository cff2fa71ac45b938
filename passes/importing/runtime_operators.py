"""Expands ONNX Runtime's fused activations, normalizations and linear layers into standard operators."""

from typing import Any

import numpy as np
import onnx_ir as ir

from passes.importing.runtime_domain import (
    add_optional,
    find_operand,
    get_operand,
    match_runtime_op,
    require_known_parameters,
)
from patterns import Builder, Op, Tensor, any_of, require, rule, var, x
from patterns.graph.annotations import Annotation

IS_COUNT_CAST = Annotation[bool]("is_count_cast")  # on a Cast: its float input holds small integers

_DEFAULT_EPSILON = 1e-12
_QUICK_GELU_ALPHA = 1.702
# For each activation that can be fused, its parameters in the order in which ONNX Runtime stores them.
_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@rule(match_runtime_op("Gelu", "BiasGelu", "FastGelu"))
def expand_runtime_gelu(op: Builder, node: Op) -> Tensor:
    """Gelu(x + bias). FastGelu is the tanh form."""
    require_known_parameters(node, 2)
    biased = add_optional(node.input, find_operand(node, 1))
    return op.Gelu(biased, approximate="tanh" if node.node.op_type == "FastGelu" else "none")


@rule(match_runtime_op("QuickGelu"))
def expand_quick_gelu(op: Builder, node: Op) -> Tensor:
    """x * sigmoid(alpha * x)."""
    alpha = node.attrs.get("alpha", _QUICK_GELU_ALPHA)
    return node.input * op.Sigmoid(node.input if alpha == 1 else node.input * alpha)


def _build_activation(op: Builder, x: Tensor, name: str | None, parameters: dict[str, Any]) -> Tensor:
    return op.emit(name, [x], parameters)[0] if name else x


def _get_parameter_names(node: Op) -> tuple[str, ...]:
    """Return the parameter names of the activation that is fused into `node`."""
    activation = node.attrs.get("activation") or "Relu"
    require(activation in _ACTIVATION_PARAMETERS, f"the activation is {activation}")
    return _ACTIVATION_PARAMETERS[activation]


@rule(match_runtime_op("FusedConv"))
def expand_fused_conv(op: Builder, node: Op) -> Tensor:
    """activation(Conv(x, w, b) + z)."""
    window = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    require_known_parameters(node, 4, "activation", "activation_params", *window)
    conv = op.Conv(*node.slots[:3], **{name: node.attrs.get(name) for name in window})
    parameters = dict(zip(_get_parameter_names(node), node.attrs.get("activation_params", ())))
    return _build_activation(op, add_optional(conv, find_operand(node, 3)), node.attrs.get("activation"), parameters)


@rule(match_runtime_op("FusedGemm"))
def expand_fused_gemm(op: Builder, node: Op) -> Tensor:
    """activation(Gemm(a, b, c))."""
    gemm = op.Gemm(*node.slots, **{name: node.attrs.get(name) for name in ("alpha", "beta", "transA", "transB")})
    parameters = {name: node.attrs.get(f"activation_{name}") for name in _get_parameter_names(node)}
    return _build_activation(op, gemm, node.attrs.get("activation"), parameters)


@rule(match_runtime_op("FusedMatMul", "TransposeMatMul"))
def expand_fused_matmul(op: Builder, node: Op) -> Tensor:
    """alpha * (a @ b), after the transpositions that the attributes request."""
    require_known_parameters(node, 2, "alpha", "transA", "transB", "transBatchA", "transBatchB")

    def transpose_operand(index: int, suffix: str) -> Tensor:
        operand = get_operand(node, index)
        order = list(range(operand.rank))
        if node.attrs.get(f"transBatch{suffix}"):
            order = [*order[1:-1], 0, order[-1]]
        if node.attrs.get(f"trans{suffix}"):
            order[-2:] = order[-2:][::-1]
        return op.transpose(operand, order)

    product, alpha = transpose_operand(0, "A") @ transpose_operand(1, "B"), node.attrs.get("alpha", 1)
    return product if alpha == 1 else product * alpha


@rule(any_of("SimplifiedLayerNormalization")(x, var.scale).named("node"))
def expand_simplified_layer_norm(op: Builder, x: Tensor, scale: Tensor, node: Op) -> Tensor:
    """ONNX Runtime's name for RMSNormalization, which it registers in the standard domain."""
    return op.RMSNormalization(x, scale, axis=node.attrs.get("axis"), epsilon=node.attrs.get("epsilon"))


@rule(match_runtime_op("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def expand_skip_layer_norm(op: Builder, node: Op) -> list[Tensor | None]:
    """LayerNormalization or RMSNormalization of x + bias + skip. The sum is the fourth output."""
    is_simplified = "Simplified" in node.type
    bias_index = 3 if is_simplified else 4
    require_known_parameters(node, bias_index + 1, "epsilon")
    total = add_optional(node.input, find_operand(node, bias_index)) + get_operand(node, 1)
    normalize = op.RMSNormalization if is_simplified else op.LayerNormalization
    epsilon = node.attrs.get("epsilon", _DEFAULT_EPSILON)
    return [normalize(total, *node.slots[2:bias_index], epsilon=epsilon), None, None, total]


@rule(match_runtime_op("EmbedLayerNormalization"))
def expand_embed_layer_norm(op: Builder, node: Op) -> list[Tensor]:
    """LayerNormalization of the word, position and segment embeddings, and the number of ones in each mask row."""
    require_known_parameters(node, 9, "epsilon", "mask_index_type")
    batch_size, length = node.input.shape
    positions = find_operand(node, 8) or np.arange(length)[None]
    total = op.Gather(get_operand(node, 2), node.input) + op.Gather(get_operand(node, 3), positions)
    if segments := find_operand(node, 1):
        total = total + op.Gather(get_operand(node, 4), segments)
    lengths = op.constant(np.zeros(batch_size, np.int32))
    if mask := find_operand(node, 7):
        is_one = op.Relu(1 - op.Abs(op.cast(mask, ir.DataType.FLOAT) - 1))
        lengths = op.cast(op.ReduceSum(is_one, [1], keepdims=0), ir.DataType.INT32)
        if cast := lengths.producer:
            IS_COUNT_CAST.set(cast.node, True)
    epsilon = node.attrs.get("epsilon", _DEFAULT_EPSILON)
    return [op.LayerNormalization(total, *node.slots[5:7], epsilon=epsilon), lengths, total]
