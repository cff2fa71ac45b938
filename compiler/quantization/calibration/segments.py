"""Runs a model in segments, so that every tensor can be read without all of them being in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import onnx_ir as ir

from compiler.verification.sessions import create_calibration_session
from passes.base import copy_model
from patterns import Op
from patterns.graph.views import get_known_bytes, get_used_values
from patterns.semantics.runtime import Session

MAX_SEGMENT_BYTES = 192 << 20  # of the node outputs of one segment
MAX_CHECKPOINT_BYTES = 384 << 20


@dataclass(frozen=True)
class Segment:
    """Consecutive nodes, and a session that returns all their outputs."""

    ops: list[Op]
    session: Session
    input_names: list[str]
    live_names: frozenset[str]  # the tensors that later segments read
    live_bytes: int

    def run(self, live: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors in `live`, and those that the segment computes from them."""
        return {**live, **self.session.run({name: live[name] for name in self.input_names if name in live})}

    def select_live(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `tensors` that later segments read."""
        return {name: tensors[name] for name in self.live_names if name in tensors}


class SegmentedModel:
    """The segments of `model`. A model whose tensors take less than `MAX_SEGMENT_BYTES` has one."""

    def __init__(self, model: ir.Model) -> None:
        nodes = list(model.graph)
        self.tensor_bytes = sum(get_known_bytes(value) for node in nodes for value in node.outputs)
        last_uses = {v: i for i, node in enumerate(nodes) for v in get_used_values(node) if _is_variable(v)}
        self._segments: list[Segment] = []
        live, start = [value for value in model.graph.inputs if value in last_uses], 0
        for end in _find_segment_ends(nodes, last_uses):
            inputs, outputs = live, [value for node in nodes[start:end] for value in node.outputs if value.name]
            live = [value for value in (*inputs, *outputs) if last_uses.get(value, -1) >= end]
            self._segments.append(
                Segment(
                    list(map(Op, nodes[start:end])),
                    _create_session(model, nodes[start:end], inputs, outputs),
                    [value.name or "" for value in inputs],
                    frozenset(value.name or "" for value in live),
                    sum(map(get_known_bytes, live)),
                )
            )
            start = end

    def iterate_tensors(self, feeds: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the name and the value of each input and each node output, once."""
        yield from feeds.items()
        live = dict(feeds)
        for segment in self._segments:
            tensors = segment.run(live)
            yield from ((name, value) for name, value in tensors.items() if name not in live)
            live = segment.select_live(tensors)
            del tensors

    def iterate_backward(self, feeds: Mapping[str, Any]) -> Iterator[tuple[Op, Mapping[str, Any]]]:
        """Yield the nodes in reverse order, each with values that include its inputs and outputs.

        A segment is recomputed from the nearest checkpoint. The smallest boundaries are checkpoints.
        """
        segments = self._segments
        by_size = sorted(range(len(segments)), key=lambda index: segments[index].live_bytes)
        totals = accumulate(segments[index].live_bytes for index in by_size)
        stored = {index for index, total in zip(by_size, totals) if total <= MAX_CHECKPOINT_BYTES}
        checkpoints = {0: dict(feeds)}
        for last in reversed(range(len(segments))):
            checkpoints.pop(last + 1, None)
            live = checkpoints[first := max(checkpoints)]
            for index in range(first, last):
                live = segments[index].select_live(segments[index].run(live))
                if index in stored:
                    checkpoints[index + 1] = live
            tensors = segments[last].run(live)
            yield from ((op, tensors) for op in reversed(segments[last].ops))
            tensors.clear()


def _is_variable(value: ir.Value) -> bool:
    return value.is_graph_input() or not value.is_initializer()


def _find_segment_ends(nodes: list[ir.Node], last_uses: Mapping[ir.Value, int]) -> Iterator[int]:
    """Yield the node index at which each segment ends: where the fewest bytes are live, and all have a known type."""
    sizes, untyped_counts = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        for value in (value for value in node.outputs if value in last_uses):
            for position, sign in (index + 1, 1), (last_uses[value] + 1, -1):
                sizes[position] += sign * get_known_bytes(value)
                untyped_counts[position] += sign * (not isinstance(value.type, ir.TensorType))
    live_bytes, untyped_counts = list(accumulate(sizes)), list(accumulate(untyped_counts))
    totals = [0, *accumulate(sum(map(get_known_bytes, node.outputs)) for node in nodes)]
    start, candidates = 0, list[int]()
    for index in range(1, len(nodes)):
        candidates += [index] * (not untyped_counts[index])
        if totals[index + 1] - totals[start] > MAX_SEGMENT_BYTES and candidates:
            late = [end for end in candidates if totals[end] - totals[start] >= MAX_SEGMENT_BYTES // 4]
            yield (start := min(reversed(late or candidates), key=live_bytes.__getitem__))
            candidates = [end for end in candidates if end > start]
    yield from [len(nodes)] * bool(nodes)


def _create_session(model: ir.Model, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]) -> Session:
    weights = dict.fromkeys(value for node in nodes for value in get_used_values(node) if value.is_initializer())
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=list(weights), opset_imports=model.opset_imports, name="segment"
    )
    functions = [function.clone() for function in model.functions.values()]
    segment = ir.Model(view.clone(), ir_version=model.ir_version, functions=functions)
    return create_calibration_session(copy_model(segment))
