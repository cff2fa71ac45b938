"""Alternatives for BatchNorm and per-channel arithmetic without an adjacent Conv."""

from dataclasses import replace

import numpy as np

from passes.alternatives.convolution.layer import ConvLayer
from passes.lowering.elementwise.channels import affine_as_depthwise_conv
from passes.shared.coefficients import create_affine_pattern, get_channel_coefficients
from patterns import Array, Builder, MatchFailure, Op, Tensor, alternative, require, x

_MAX_UPSTREAM_NODES = 4


def _fold_into_producers(op: Builder, y: Tensor, scale: Array, bias: Array, max_depth: int) -> Tensor:
    """Return `y * scale + bias`, built by changing the weights of the Convs at most `max_depth` nodes upstream."""
    node = y.producer
    if node is None or node.is_frozen or not y.has_one_consumer or not max_depth:
        raise MatchFailure("a path upstream does not reach a Conv through single-consumer nodes within the depth limit")

    def fold_upstream(x: Tensor, scale: Array = scale, bias: Array = bias) -> Tensor:
        return _fold_into_producers(op, x, scale, bias, max_depth - 1)

    match node.type:
        case "Conv":
            layer = ConvLayer.from_conv(node)
            return replace(layer, w=layer.w * scale.reshape(-1, 1, 1, 1), b=layer.b * scale + bias).build(op)
        case "Concat" if node.axis == 1:
            split_indices = np.cumsum([part.dim(1) for part in node.inputs[:-1]], dtype=int)
            return op.concat(
                list(map(fold_upstream, node.inputs, np.split(scale, split_indices), np.split(bias, split_indices))), 1
            )
        case "Add" if all(term.shape == y.shape for term in node.inputs):
            return fold_upstream(node.input) + fold_upstream(node.inputs[1], bias=0 * bias)
        case "Relu" | "LeakyRelu" if scale.min() > 0 and not bias.any():
            return op.like(node, fold_upstream(node.input))
        case "MaxPool" if scale.min() > 0 and len(node.outputs) == 1:
            return op.like(node, fold_upstream(node.input))
        case "AveragePool" if not (node.count_include_pad and any(node.pads or [1]) and bias.any()):
            return op.like(node, fold_upstream(node.input))
    raise MatchFailure(f"the affine transform does not commute with {node.type}")


@alternative(create_affine_pattern(x))
def fold_affine_upstream(op: Builder, x: Tensor, affine: Op) -> Tensor:
    """Move a per-channel affine transform up through Concat, Add, pools and Relu, and fold it into Conv weights."""
    require(
        x.match_producer("Conv", "Concat", "Add", "Relu", "LeakyRelu", "MaxPool", "AveragePool"),
        "the producer is not a Conv or a node that the affine transform commutes with",
    )
    return _fold_into_producers(op, x, *get_channel_coefficients(affine), _MAX_UPSTREAM_NODES)


@alternative(create_affine_pattern(x))
def convolve_lone_affine(op: Builder, affine: Op) -> Tensor:
    """Replace a standalone BatchNorm or per-channel affine transform by a 1x1 depthwise Conv."""
    require(any(operand.is_constant and operand.size > 1 for operand in affine.inputs), "the constant is a scalar")
    return affine_as_depthwise_conv.build(op, affine)
