"""Alternatives that fold channel routing nodes (Concat, Split, Slice and Gather) into the adjacent Convs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from passes.alternatives.convolution.layer import ConvLayer, find_activation, is_rewritable_conv
from passes.shared.consumers import find_sole_consumer, get_rewritable_consumers
from passes.shared.selection import Selection, find_index_ranges
from passes.shared.shapes import get_part_bounds
from patterns import FINITE, Array, Builder, Op, Tensor, alternative, any_of, const, require, x
from patterns.ops import Conv

_SELECTION_OP_TYPES = ("Gather", "Slice", "Split")
_MAX_ROUTING_NODES = 128

_selection = any_of(*_SELECTION_OP_TYPES)(x, ...).named("selection")


def _is_channel_routing(node: Op | None) -> bool:
    """Return whether `node` only concatenates or selects channels of NCHW tensors, and is not frozen."""
    if node is None or node.is_frozen or node.type not in (*_SELECTION_OP_TYPES, "Concat"):
        return False
    if node.type == "Concat":
        return bool(node.axis == 1 and node.input.rank == 4)
    has_constant_parameters = all(tensor.is_constant and tensor.rank == 1 for tensor in node.inputs[1:])
    return (
        has_constant_parameters
        and node.input.rank == 4
        and (node.axes == (1,) if node.type == "Slice" else node.axis == 1)
    )


def _get_selected_channels(selection: Op) -> dict[Tensor, Array]:
    """Return, for each output of `selection`, the indices of the input channels that it holds."""
    require(_is_channel_routing(selection), "the node does not select constant channels of an NCHW tensor")
    if selection.type != "Split":
        return {selection.output: Selection.from_node(selection).indices}
    sizes = [part.dim(1) for part in selection.outputs]
    require(all(sizes), "a Split output is empty")
    return {part: np.arange(start, end) for part, (start, end) in zip(selection.outputs, get_part_bounds(sizes))}


class _RoutingSubgraph:
    """The connected channel routing nodes around `start`. Each channel of their source tensors has a unique ID."""

    def __init__(self, start: Op) -> None:
        self.nodes, self._channel_ids = {start: None}, dict[Tensor, Array]()
        self.sources: dict[Tensor, range] = {}
        pending = [start]
        while pending:
            node = pending.pop()
            neighbors = [tensor.producer for tensor in node.inputs]
            neighbors += [consumer for tensor in node.outputs for consumer in get_rewritable_consumers(tensor, start)]
            for other in neighbors:
                if (
                    other
                    and other not in self.nodes
                    and other.node.graph is start.node.graph
                    and _is_channel_routing(other)
                ):
                    self.nodes[other] = None
                    pending.append(other)
            require(len(self.nodes) <= _MAX_ROUTING_NODES, "the routing subgraph has too many nodes")

    def trace_channels(self, tensor: Tensor) -> Array:
        """Return the source channel ID of each channel of `tensor`, and add newly reached sources to `sources`."""
        if tensor not in self._channel_ids:
            node = tensor.producer
            if node is None or node not in self.nodes:
                first_id = sum(map(len, self.sources.values()))
                self.sources[tensor] = range(first_id, first_id + tensor.dim(1))
                self._channel_ids[tensor] = np.array(self.sources[tensor], np.int64)
            elif node.type == "Concat":
                self._channel_ids[tensor] = np.concatenate([self.trace_channels(part) for part in node.inputs])
            else:
                self._channel_ids |= {
                    part: self.trace_channels(node.input)[indices]
                    for part, indices in _get_selected_channels(node).items()
                }
        return self._channel_ids[tensor]

    def find_source_ranges(self, channel_ids: Array) -> list[tuple[Tensor, int, int]]:
        """Return the (source, start, end) channel ranges whose concatenation holds `channel_ids`."""
        return [
            (source, max(run.start, span.start) - span.start, min(run.stop, span.stop) - span.start)
            for run in find_index_ranges(channel_ids)
            for source, span in self.sources.items()
            if run.start < span.stop and span.start < run.stop
        ]


class _ConvConsumer(NamedTuple):
    """A dense Conv, optionally after a depthwise Conv. Permuting its weights lets it accept any channel order."""

    depthwise: ConvLayer | None
    dense: ConvLayer
    result: Tensor

    @classmethod
    def match(cls, node: Op) -> "_ConvConsumer | None":
        """Return the consumer that starts at `node`, or None if `node` starts neither form."""
        if not is_rewritable_conv(node):
            return None
        if node.group == 1:
            return cls(None, ConvLayer.from_conv(node), node.output)
        activation = find_activation(node)
        dense = find_sole_consumer(activation or node, "Conv")
        is_depthwise = node.group == node.input.dim(1) == node.output.dim(1)
        if is_depthwise and dense and is_rewritable_conv(dense) and dense.group == 1:
            return cls(ConvLayer.from_conv(node, activation), ConvLayer.from_conv(dense), dense.output)
        return None

    def build(self, op: Builder, x: Tensor, order: Array) -> Tensor:
        """Build the consumer on `x`, whose channel `i` is the original channel `order[i]`."""
        if depthwise := self.depthwise:
            x = replace(depthwise, x=x, w=depthwise.w[order], b=depthwise.b[order]).build(op)
        return replace(self.dense, x=x, w=self.dense.w[:, order]).build(op)


def _is_concatenated_again(selection: Op) -> bool:
    """Return whether a Concat that consumes `selection` has several inputs selected from the same tensor."""
    concats = [
        consumer
        for part in selection.outputs
        for consumer in get_rewritable_consumers(part, selection)
        if consumer.type == "Concat"
    ]
    selections = [
        [other for part in concat.inputs if (other := part.match_producer(*_SELECTION_OP_TYPES))] for concat in concats
    ]
    return any(sum(other.input == selection.input for other in group) > 1 for group in selections)


@alternative(_selection.where(_is_channel_routing))
def fold_channel_routing(op: Builder, selection: Op) -> dict[Tensor, Tensor]:
    """Connect each consumer of a subgraph of channel shuffles, Splits and Concats directly to the source tensors.

    A Conv consumes the channels in their stored order, so ShuffleNet's shuffles fold into its weights.
    """
    is_indirect = (
        selection.type == "Gather"
        or _is_channel_routing(selection.input.match_producer("Concat", "Slice", "Split"))
        or _is_concatenated_again(selection)
    )
    require(is_indirect, "the node slices a source directly, or follows a Gather at which this rule matches instead")
    routing, replacements = _RoutingSubgraph(selection), {}
    slices: dict[tuple[Tensor, int, int], Tensor] = {}

    def gather_channels(channel_ids: Array) -> Tensor:
        """Return `channel_ids` as a Concat of Slices of the sources, reusing equal Slices."""
        ranges = routing.find_source_ranges(channel_ids)
        slices.update(
            {
                channel_range: op.slice(channel_range[0], 1, *channel_range[1:])
                for channel_range in ranges
                if channel_range not in slices
            }
        )
        return op.concat([slices[channel_range] for channel_range in ranges], 1)

    for tensor in [tensor for node in routing.nodes for tensor in node.outputs]:
        external_consumers = [
            consumer
            for consumer in tensor.consumers
            if consumer not in routing.nodes and consumer.node.graph is not None
        ]
        if not external_consumers and not tensor.is_output:
            continue
        channel_ids = routing.trace_channels(tensor)
        order = np.argsort(channel_ids, kind="stable")
        consumers = [
            _ConvConsumer.match(node) if node.node.graph is selection.node.graph else None
            for node in external_consumers
        ]
        is_shuffled = (np.diff(channel_ids) != 1).sum() > (np.diff(channel_ids[order]) != 1).sum() + len(
            routing.sources
        )
        if not is_shuffled:
            replacements[tensor] = gather_channels(channel_ids)
        elif all(consumers) and not tensor.is_output:
            source = gather_channels(channel_ids[order])
            replacements |= {consumer.result: consumer.build(op, source, order) for consumer in consumers if consumer}
        else:
            replacements[tensor] = op.Gather(gather_channels(channel_ids[order]), np.argsort(order), axis=1)
    require(
        replacements.keys().isdisjoint(replacements.values()),
        "the output of a replaced Conv is also a replacement value",
    )
    return replacements


@alternative(_selection.where(_is_channel_routing))
def split_conv_at_its_cuts(op: Builder, x: Tensor, selection: Op) -> dict[Tensor, Tensor]:
    """Replace a Conv whose output is only split, sliced or shuffled by one Conv per part, with that part's filters."""
    layer, selections = ConvLayer.from_output(x), get_rewritable_consumers(x, selection)
    require(selection == selections[0], "the rule matches only at the first consumer of the Conv")
    require(
        not x.is_output and len(selections) == len(x.consumers) and all(map(_is_channel_routing, selections)),
        "the Conv output is also used without channel selection",
    )
    parts = {
        part: indices
        for selection in selections
        for part, indices in _get_selected_channels(selection).items()
        if part.consumers or part.is_output
    }
    require(sum(map(len, parts.values())) <= x.dim(1), "the selected channels overlap")
    return {part: layer.select_filters(indices).build(op) for part, indices in parts.items()}


@alternative(
    Conv(any_of("Gather", "Slice")(x, ...).named("selection"), const.w, ..., group=1).named("conv"),
    requires={"x": FINITE},
)
def fold_cut_into_conv(op: Builder, x: Tensor, w: Array, selection: Op, conv: Op) -> Tensor:
    """Fold a Slice or Gather of most channels into the next Conv, with zero weights for the other channels."""
    (indices,) = _get_selected_channels(selection).values()
    require(4 * len(indices) >= 3 * x.dim(1), "the Conv reads less than 3/4 of the channels")
    weights = np.zeros((len(w), x.dim(1), *w.shape[2:]))
    np.add.at(weights.swapaxes(0, 1), indices, w.swapaxes(0, 1))
    return op.like(conv, x, weights)
