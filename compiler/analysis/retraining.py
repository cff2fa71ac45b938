"""Suggests architecture changes that require retraining, ranked by estimated latency saving.

Each change builds the replacement layers from shapes alone, and evaluates them with the target's cost model. The model
itself is not modified.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passes.partitioning.planning import assign_bit_widths
from patterns import Builder, MatchFailure, Op, Tensor, require
from patterns.graph.constants import Constants
from targets import ExecutionPlan, Target
from targets.cost import count_multiply_adds

_MIN_SAVING_FRACTION = 0.01  # of the model's latency
_CHANNEL_MULTIPLE = 16
_MAX_GATE_NODES = 16  # nodes from a tensor to its own gate, lowered pools and activations included


@dataclass
class RetrainingSuggestion:
    """One architecture change. Each saving is relative to the current model, so savings are not additive."""

    topic: str
    text: str
    microseconds_saved: float
    nodes: list[str]


class _ArchitectureChange(NamedTuple):
    name: str
    text: str
    # Returns the replaced nodes. The last node that it builds, if any, is their replacement.
    build_replacement: Callable[[Builder, Op], Sequence[Op]]
    requires_higher_throughput: bool = False  # fewer channels always save time, so require less time per multiply-add


def suggest_retraining(graph: ir.Graph, plan: ExecutionPlan, target: Target) -> list[RetrainingSuggestion]:
    """Return the changes that would each save at least 1% of the predicted int8 latency, the largest first."""
    estimate = target.cost.estimate_plan(assign_bit_widths(plan, {}), graph)
    nodes = {node.name: node for node in graph}
    latencies_us = {nodes[layer.name]: layer.microseconds for layer in estimate.layers if layer.on_accelerator}
    suggestions = []
    for change in _ARCHITECTURE_CHANGES:
        savings = list(_estimate_savings(change, latencies_us, target))
        saved_us = sum(saving_us for _, saving_us in savings)
        if saved_us > _MIN_SAVING_FRACTION * (estimate.microseconds - estimate.crossing_microseconds):
            names = [op.name for op, _ in sorted(savings, key=lambda saving: -saving[1])]
            suggestions.append(RetrainingSuggestion(change.name, change.text, saved_us, names))
    return sorted(suggestions, key=lambda suggestion: -suggestion.microseconds_saved)


def _estimate_savings(
    change: _ArchitectureChange, latencies_us: dict[ir.Node, float], target: Target
) -> Iterator[tuple[Op, float]]:
    """Yield each node at which `change` reduces the latency, with the saving in microseconds."""
    constants, remaining_us = Constants(), dict(latencies_us)
    for op in map(Op, latencies_us):
        with suppress(MatchFailure):
            builder = Builder(constants)
            replaced = change.build_replacement(builder, op)
            require(all(old.node in remaining_us for old in replaced), "a node is on the host, or counted already")
            before_us = sum(remaining_us[old.node] for old in replaced)
            new = [Op(node) for node in builder.nodes[-1:]]
            after_us = target.cost.estimate_group(new, unknown=math.inf)
            if change.requires_higher_throughput:
                require(
                    after_us / count_multiply_adds(new[0]) < before_us / count_multiply_adds(op),
                    "it would be no more efficient",
                )
            if after_us < before_us:
                for old in replaced:
                    del remaining_us[old.node]
                yield op, before_us - after_us


def _build_conv(op: Builder, template: Op, in_channels: int, out_channels: int, **overrides: Any) -> Tensor:
    """Build a Conv like `template` with `in_channels` and `out_channels`, on a tensor outside the model."""
    batch, _, *spatial_dims = template.input.shape
    attributes = template.attrs | overrides
    x = ir.Value(type=template.input.value.type, shape=ir.Shape([batch, in_channels, *spatial_dims]))
    shape = out_channels, in_channels // attributes["group"], *attributes["kernel_shape"]
    return op.Conv(Tensor(x), np.broadcast_to(np.ones((), template.input.dtype.numpy()), shape), **attributes)


def _get_channel_counts(conv: Op) -> tuple[int, int]:
    require(conv.type == "Conv" and conv.pads, "not a Conv")
    return conv.input.dim(1), conv.output.dim(1)


def _find_pointwise_chain(start: Op, get_neighbor: Callable[[Op], Op | None]) -> list[Op]:
    """Return the nodes from `start` to an adjacent 1x1 Conv, or [] unless only an activation is between them."""
    chain = [start]
    while len(chain) < 4 and (neighbor := get_neighbor(chain[-1])) and neighbor.type in _POINTWISE_CHAIN_OPS:
        chain.append(neighbor)
        if neighbor.type == "Conv":
            return chain if neighbor.group == 1 and set(neighbor.kernel_shape + neighbor.strides) == {1} else []
    return []


def _replace_separable_conv(op: Builder, conv: Op) -> Sequence[Op]:
    in_channels, out_channels = _get_channel_counts(conv)
    require(conv.group == in_channels > 1, "not depthwise")
    if chain := _find_pointwise_chain(conv, lambda node: node.input.producer):
        in_channels = min(in_channels, chain[-1].input.dim(1))
    if in_channels == conv.group:  # nothing expands the channels, so the 1x1 Conv after it is the one to fuse
        chain = _find_pointwise_chain(conv, lambda node: next(iter(node.output.consumers), None))
        require(chain, "no adjacent 1x1 Conv")
        out_channels = chain[-1].output.dim(1)
    _build_conv(op, conv, in_channels, out_channels, group=1)
    return conv, chain[-1]


def _replace_kernel(op: Builder, conv: Op, kernel: Sequence[int]) -> Sequence[Op]:
    pads = [size // 2 for size in kernel] * 2
    _build_conv(op, conv, *_get_channel_counts(conv), kernel_shape=kernel, dilations=[1] * len(kernel), pads=pads)
    return [conv]


def _shrink_kernel(op: Builder, conv: Op) -> Sequence[Op]:
    require(conv.type == "Conv" and max(conv.kernel_shape or [0]) > 3 > max(conv.strides), "the kernel is small")
    return _replace_kernel(op, conv, [min(size, 3) for size in conv.kernel_shape])


def _remove_dilation(op: Builder, conv: Op) -> Sequence[Op]:
    require(conv.type == "Conv" and max(conv.dilations or [1]) > 1, "not dilated")
    return _replace_kernel(op, conv, conv.kernel_shape)


def _round_down_channels(op: Builder, conv: Op) -> Sequence[Op]:
    counts = _get_channel_counts(conv)
    is_fixed = conv.input.producer is None, conv.output.is_output
    in_channels, out_channels = (
        count if fixed else count - count % _CHANNEL_MULTIPLE or count for count, fixed in zip(counts, is_fixed)
    )
    require(conv.group == 1 and (in_channels, out_channels) != counts, "the channel counts are aligned")
    _build_conv(op, conv, in_channels, out_channels)
    return [conv]


def _build_relu(op: Builder, x: Tensor) -> None:
    """Build a Relu of `x`, after a copy of its producer if that is a Conv: a cost model may fuse the two."""
    producer = x.match_producer("Conv")
    detached = Tensor(ir.Value(type=x.value.type, shape=x.value.shape))
    op.Relu(_build_conv(op, producer, *_get_channel_counts(producer)) if producer else detached)


def _replace_prelu(op: Builder, node: Op) -> Sequence[Op]:
    require(node.type == "PRelu", "not a PRelu")
    _build_relu(op, node.input)
    return [node]


def _replace_smooth_activation(op: Builder, node: Op) -> Sequence[Op]:
    require(node.type in _ACTIVATIONS - {"PRelu"}, "not a smooth activation")
    x, gate = _match_gate(node) if node.type == "Mul" else (node.input, [])
    require(
        all(member.output.shape == x.shape and not count_multiply_adds(member) for member in gate), "not elementwise"
    )
    _build_relu(op, x)
    return [node, *gate]


def _remove_squeeze_excitation(op: Builder, node: Op) -> Sequence[Op]:
    require(node.type == "Mul", "not a product")
    x, gate = _match_gate(node)
    is_learned = any(map(count_multiply_adds, gate))
    require(is_learned and x.rank == 4 and gate[0].output.shape[2:] == (1, 1), "not a learned gate of each channel")
    return [node, *gate]


def _match_gate(product: Op) -> tuple[Tensor, list[Op]]:
    """Match `product` as `x * f(x)`. Return x and the nodes of f, the last one first."""
    for x, factor in (product.inputs, product.inputs[::-1]):
        gate: list[Op] = []
        pending = [factor]
        while pending and len(gate) < _MAX_GATE_NODES and (producer := pending[-1].producer):
            pending.pop()
            if producer not in gate:
                gate.append(producer)
                pending += [tensor for tensor in producer.inputs if tensor != x and not tensor.is_constant]
        if gate and not pending:
            return x, gate
    raise MatchFailure("neither factor is computed from the other")


_ACTIVATIONS = frozenset(["PRelu", "Mul", "Gelu", "HardSwish", "Mish", "Swish", "Elu"])
_POINTWISE_CHAIN_OPS = _ACTIVATIONS | {"Conv", "Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid"}
_ARCHITECTURE_CHANGES = [
    _ArchitectureChange(
        "depthwise",
        "Train one dense Conv in place of each depthwise Conv and the adjacent 1x1 Conv.",
        _replace_separable_conv,
    ),
    _ArchitectureChange(
        "squeeze-and-excitation", "Train without the squeeze-and-excitation blocks.", _remove_squeeze_excitation
    ),
    _ArchitectureChange("large kernels", "Train with 3x3 kernels in place of 5x5 and larger ones.", _shrink_kernel),
    _ArchitectureChange("dilation", "Train without dilation.", _remove_dilation),
    _ArchitectureChange("PReLU", "Train with ReLU in place of PReLU.", _replace_prelu),
    _ArchitectureChange(
        "smooth activations",
        "Train with ReLU in place of SiLU, HardSwish, GELU and similar.",
        _replace_smooth_activation,
    ),
    _ArchitectureChange(
        "channel counts", f"Round channel counts down to multiples of {_CHANNEL_MULTIPLE}.", _round_down_channels, True
    ),
]
