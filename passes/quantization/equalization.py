"""Exact rewrites that give the channels of a tensor similar ranges, so that one int8 scale suits them all."""

from collections.abc import Collection, Mapping

import numpy as np

from passes.base import Pass
from passes.context import PassContext
from passes.quantization.channel_scales import can_absorb_scales, find_gate
from patterns import Array, Builder, Editor, Op, Tensor
from patterns.graph.editor import RewriteCandidate, RewriteRecord
from targets import CostModel

_DUPLICATION_COST_FACTOR = 2  # a copy of the Conv is worth this multiple of a scaling Conv: it adds no rounding


def build_split_activation(op: Builder, activation: Op, cost: CostModel) -> Tensor:
    """Build `activation`, which is `x * gate(x)`, with a Conv of its own before the gate.

    That Conv is a copy of the producer of `x`, or a depthwise identity on `x` if that is faster. It absorbs the scales
    of `x`, and the product is then linear in `x`.
    """
    found = find_gate(activation)
    assert found is not None
    x, gate = found
    is_linear = gate.type in ("HardSigmoid", "HardSwish")
    scale = 1 / 6 if gate.type == "HardSwish" else gate.attrs.get("alpha", 1)
    bias = gate.attrs.get("beta", 0.5) * is_linear
    count = x.shape[1]
    argument = op.Conv(x, np.full((count, *[1] * (x.rank - 1)), scale), np.full(count, bias), group=count)
    max_us = _DUPLICATION_COST_FACTOR * cost.estimate_group([Op(op.nodes[-1])])
    if (
        (conv := x.producer)
        and conv.type == "Conv"
        and can_absorb_scales(conv)
        and cost.estimate_group([conv]) <= max_us
    ):
        conv_bias = conv.inputs[2].array if len(conv.inputs) > 2 else np.zeros(count)
        argument = op.like(conv, conv.input, conv.inputs[1].array * scale, conv_bias * scale + bias)
    result = op.Mul(x, op.Clip(argument, 0, 1) if is_linear else op.Sigmoid(argument))
    op.keep_only([result.value])
    return result


class SplitGates(Pass):
    """With samples, give the gate of a SiLU or HardSwish its own input, so that scales pass the activation."""

    name = "split-gates"

    def __init__(self, node_names: Collection[str] = (), cost: CostModel | None = None) -> None:
        self.node_names, self._cost = frozenset(node_names), cost or CostModel()

    def run(self, context: PassContext) -> None:
        editor = context.editor
        for activation in [op for op in map(Op, editor.model.graph) if op.name in self.node_names]:
            builder = editor.create_builder()
            result = build_split_activation(builder, activation, self._cost)
            editor.commit(
                RewriteCandidate(self.name, activation.node, builder, {activation.output.value: result.value})
            )
        editor.flush_commits()


class EqualizeChannels(Pass):
    """With samples, multiply each channel of a tensor by its own factor, and undo that in the next weights.

    `scales` has the factors, by tensor name, of whole regions of `find_scale_regions` whose gates are split.
    """

    name = "equalize-channels"

    def __init__(self, scales: Mapping[str, Array] | None = None) -> None:
        self.scales = scales or {}

    def run(self, context: PassContext) -> None:
        editor = context.editor
        ops, scales = list(map(Op, editor.model.graph)), self.scales
        sources = []
        for op in ops:
            output_scales = scales.get(op.output.name)
            if can_absorb_scales(op) and (output_scales is not None or op.input.name in scales):
                _scale_weights(editor, op, scales.get(op.input.name, np.ones(1)), output_scales)
                sources.append(op.origin)
            elif op.type in ("Add", "Sub") and output_scales is not None:
                for name, operand in zip("AB", op.inputs):
                    if operand.is_constant:
                        scaled = operand.array * _align_with_channels(output_scales, op.output)
                        editor.constants.set_parameter(op.node, name, scaled)
        for tensor in (tensor for op in ops for tensor in op.outputs if tensor.name in scales):
            editor.remap_tensor(tensor.value, scale=_align_with_channels(scales[tensor.name], tensor))
        editor.flush()
        if sources:
            editor.record(RewriteRecord(self.name, tuple(dict.fromkeys(sources))))


def _align_with_channels(scales: Array, tensor: Tensor) -> Array:
    return scales.reshape(-1, *[1] * (tensor.rank - 2))


def _scale_weights(editor: Editor, op: Op, input_scales: Array, output_scales: Array | None) -> None:
    """Make the Conv or Gemm `op` divide its input by `input_scales`, and multiply its output by `output_scales`."""
    is_conv = op.type == "Conv"
    is_transposed = not is_conv and not op.transB
    weight = op.inputs[1].array.T if is_transposed else op.inputs[1].array
    group = op.group if is_conv else 1
    divisors = np.broadcast_to(input_scales, weight.shape[1] * group).reshape(group, 1, -1, 1)
    scaled = weight.reshape(group, -1, weight.shape[1], weight[0, 0].size) / divisors
    if output_scales is not None:
        scaled *= output_scales.reshape(group, -1, 1, 1)
        if len(op.inputs) > 2:
            editor.constants.set_parameter(op.node, "B" if is_conv else "C", op.inputs[2].array * output_scales)
    scaled = scaled.reshape(weight.shape)
    editor.constants.set_parameter(op.node, "W" if is_conv else "B", scaled.T if is_transposed else scaled)
