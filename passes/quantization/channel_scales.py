"""Finds the regions of a graph through which a positive scale per channel passes without changing the function."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from patterns import Array, MatchFailure, Op, Tensor
from patterns.semantics.schemas import RESHAPES

# f(s * x) = s * f(x), and channels do not mix.
_HOMOGENEOUS_OPS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Identity", "LeakyRelu", "MaxPool", "Relu"}
_GATE_OPS = ("HardSigmoid", "Sigmoid")


@dataclass(eq=False)
class ScaleRegion:
    """Tensors whose channels can be scaled together. Layers with weights produce and consume them at the boundary."""

    channels: dict[Tensor, Array] = field(default_factory=dict)  # for each index of axis 1, the index of its scale
    gated_activations: list[Op] = field(default_factory=list)  # these block the scales until their gates are split

    @property
    def scale_count(self) -> int:
        return 1 + max(int(indices.max()) for indices in self.channels.values())


def find_gate(op: Op) -> tuple[Tensor, Op] | None:
    """Return `x` and the node that holds the gate's parameters, if `op` computes `x * gate(x)`."""
    if op.type in ("HardSwish", "Swish"):
        return op.input, op
    for x, other in (op.inputs, op.inputs[::-1]) if op.type == "Mul" else ():
        if (gate := other.producer) and gate.type in _GATE_OPS and gate.input == x and other.has_one_consumer:
            return x, gate
    return None


def can_absorb_scales(op: Op) -> bool:
    """Return whether `op` has constant weights with an axis for its input channels, and one for its output channels."""
    if op.type not in ("Conv", "Gemm") or not all(tensor.is_constant for tensor in op.inputs[1:]):
        return False
    return op.input.value.dtype == ir.DataType.FLOAT and not (op.type == "Gemm" and op.transA)


def find_scale_regions(graph: ir.Graph, editable_nodes: Collection[str]) -> list[ScaleRegion]:
    """Return the regions of `graph` whose tensors only `editable_nodes` produce and consume."""
    channels: dict[Tensor, Array] = {}
    parents: list[int] = []  # a union-find forest of scale indices
    links: list[list[Tensor]] = []  # tensors that are in one region
    transparent_uses: set[tuple[Op, Tensor]] = set()
    gated: list[Op] = []

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    for op in (op for op in map(Op, graph) if op.name in editable_nodes and op.output.is_static and op.output.size):
        if can_absorb_scales(op):
            transparent_uses.add((op, op.input))
            channels[op.output] = np.arange(len(parents), len(parents) + op.output.shape[1])
            parents += channels[op.output].tolist()
            links.append([op.output])
        elif (sources := _find_sources(op, channels)) and (outputs := _propagate(op, sources, channels)):
            if op.type in ("Add", "Sub"):
                for first, second in zip(channels[sources[0]].tolist(), channels[sources[-1]].tolist()):
                    parents[find_root(first)] = find_root(second)
            channels |= zip(op.outputs, outputs)
            transparent_uses.update((op, source) for source in sources)
            links.append([*sources, *op.outputs])
            if gate := find_gate(op):
                gated.append(op)
                transparent_uses.add((gate[1], gate[0]))
    roots = np.array([find_root(index) for index in range(len(parents))], int)
    regions: dict[Tensor, ScaleRegion] = {}
    for tensors in _merge_overlapping(links):
        if not any(t.is_output or any((op, t) not in transparent_uses for op in t.consumers) for t in tensors):
            indices = np.unique(roots[np.concatenate([channels[tensor] for tensor in tensors])])
            region = ScaleRegion({tensor: np.searchsorted(indices, roots[channels[tensor]]) for tensor in tensors})
            regions |= dict.fromkeys(tensors, region)
    for op in (op for op in gated if op.output in regions):
        regions[op.output].gated_activations.append(op)
    return list(dict.fromkeys(regions.values()))


def _merge_overlapping(links: list[list[Tensor]]) -> Iterator[list[Tensor]]:
    """Yield the connected components of `links`, each in the order of its first mention."""
    import networkx

    graph: networkx.Graph[Tensor] = networkx.Graph()
    for tensors in links:
        networkx.add_path(graph, tensors)
    positions = {tensor: index for index, tensor in enumerate(graph)}
    return (sorted(component, key=positions.__getitem__) for component in networkx.connected_components(graph))


def _find_sources(op: Op, channels: Collection[Tensor]) -> list[Tensor]:
    """Return the inputs of `op` whose scales would reach its outputs, or an empty list if one has no scale."""
    sources = op.inputs[:1]
    if op.type in ("Add", "Concat", "Sub"):
        sources = [tensor for tensor in op.inputs if op.type == "Concat" or not tensor.is_constant]
    elif op.type == "Mul" and op.inputs[0] != op.inputs[1]:
        sources = [tensor for tensor in op.inputs if tensor in channels and tensor.shape == op.output.shape][:1]
    elif op.type == "Mul":
        return []
    return sources if all(tensor in channels for tensor in sources) else []


def _propagate(op: Op, sources: list[Tensor], channels: dict[Tensor, Array]) -> list[Array]:
    """Return the scale indices of the outputs of `op`, or an empty list if scales do not pass through it."""
    indices, shape = channels[sources[0]], op.output.shape
    try:
        if op.type == "Concat" and op.axis % len(shape) == 1:
            return [np.concatenate([channels[source] for source in sources])]
        if op.type == "Split" and op.axis % len(shape) == 1:
            return np.split(indices, np.cumsum([output.shape[1] for output in op.outputs[:-1]], dtype=int))
        if op.type == "Slice" and op.axes == (1,) and op.steps in (None, (1,)):
            return [indices[op.starts[0] : op.ends[0]]]
        if len(op.outputs) > 1 or any(source.shape[:2] != shape[:2] for source in sources):
            return []
        return [indices] * _preserves_scales(op, sources)
    except MatchFailure:
        return []


def _preserves_scales(op: Op, sources: list[Tensor]) -> bool:
    """Return whether `op`, which keeps the sizes of axes 0 and 1, scales each channel as its `sources` do."""
    rank = op.output.rank
    match op.type:
        case "Add" | "Sub" | "Mul":
            return all(source.rank == rank for source in sources)
        case "ReduceMean" | "ReduceMax" | "ReduceSum":
            return bool(op.axes) and all(axis % op.input.rank > 1 for axis in op.axes)
        case "Pad":
            return op.axes is None and not op.constant_value and op.pads[1] == op.pads[rank + 1] == 0
        case "Resize":
            return bool(op.coordinate_transformation_mode != "tf_crop_and_resize")
    return op.type in _HOMOGENEOUS_OPS or op.type in RESHAPES or find_gate(op) is not None
