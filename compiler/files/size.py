"""Rejects a graph that is too large or too deeply nested, before it is processed."""

from typing import NamedTuple

import onnx_ir as ir

from patterns import InputError
from patterns.graph.views import get_subgraphs

MAX_NODE_COUNT = 1_000_000
MAX_SUBGRAPH_DEPTH = 30  # protobuf reads 100 levels of messages, and each body takes three
MAX_CALL_DEPTH = 100


class _GraphSize(NamedTuple):
    node_count: int
    subgraph_depth: int


def check_node_count(count: int, label: str) -> None:
    if count > MAX_NODE_COUNT:
        raise InputError(f"{label} has more than {MAX_NODE_COUNT:,} nodes, which is the limit. Export it in parts")


def create_depth_error(label: str) -> InputError:
    return InputError(
        f"{label} nests If and Loop bodies more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit. Flatten it"
    )


def check_graph_size(model: ir.Model, label: str) -> None:
    """Raise `InputError` if `model` exceeds a limit on node count or nesting depth.

    Functions count as inlined: a few that each call the next twice expand to billions of nodes.
    """
    inlined: dict[ir.Function, _GraphSize] = {}

    def measure_graph(graph: ir.Graph | ir.Function, depth: int, call_depth: int) -> _GraphSize:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise create_depth_error(label)
        if call_depth > MAX_CALL_DEPTH:
            raise InputError(
                f"the functions of {label} call themselves, or nest over {MAX_CALL_DEPTH} deep. Inline them"
            )
        node_count, subgraph_depth = len(graph), 0
        for node in graph:
            for body in get_subgraphs(node):
                inner = measure_graph(body, depth + 1, call_depth)
                node_count, subgraph_depth = (
                    node_count + inner.node_count,
                    max(subgraph_depth, inner.subgraph_depth + 1),
                )
            if (function := model.functions.get(node.op_identifier())) is not None:
                inner = inlined[function] = inlined.get(function) or measure_graph(function, depth, call_depth + 1)
                node_count, subgraph_depth = (
                    node_count + inner.node_count - 1,
                    max(subgraph_depth, inner.subgraph_depth),
                )
        return _GraphSize(node_count, subgraph_depth)

    total = measure_graph(model.graph, 0, 0)
    check_node_count(total.node_count, label)
    if total.subgraph_depth > MAX_SUBGRAPH_DEPTH:
        raise create_depth_error(label)
