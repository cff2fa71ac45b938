"""Models how TI's importer groups supported nodes into subgraphs. It can create more than an optimal partition has."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

import onnx_ir as ir

from patterns import Op, Tensor
from patterns.graph.views import get_used_values
from patterns.semantics.schemas import RESHAPES
from targets.limits import is_weight
from targets.placement import FusionMatch, SubgraphGrouping
from targets.tidl.windows import is_patch_embedding

MAX_SUBGRAPHS = 16
_MAX_FLOAT_NODES, _MAX_QUANTIZED_NODES = 864, 2048
_MAX_SUBGRAPH_COUNTS = {"inputs": 32, "outputs": 128, "layers": 1536}  # the importer fails above these


def group_subgraphs(
    nodes: Sequence[ir.Node], supported: Collection[ir.Node], vendor_patterns: Sequence[FusionMatch]
) -> SubgraphGrouping:
    """Return the subgraph count, host fallbacks and limit violations for `nodes`, which are in file order."""
    runs = [
        list(run)
        for is_supported, run in groupby(_traverse_breadth_first(nodes), supported.__contains__)
        if is_supported
    ]
    trivial_flags = [all(node.op_type in RESHAPES or node.op_type == "Cast" for node in run) for run in runs]
    host_fallbacks = {
        node: "TIDL does not create a subgraph of reshapes and casts alone"
        for run, is_trivial in zip(runs, trivial_flags)
        for node in run * is_trivial
    }
    pattern_roots = {node: match.nodes[0] for match in vendor_patterns for node in match.nodes}
    max_nodes = _MAX_QUANTIZED_NODES if is_prequantized(nodes) else _MAX_FLOAT_NODES
    merged = _merge_runs([run for run, is_trivial in zip(runs, trivial_flags) if not is_trivial])
    subgraphs = [subgraph for run in merged for subgraph in _split_run(run, max_nodes, pattern_roots)]
    subgraphs.sort(key=lambda members: -len({pattern_roots.get(node, node) for node in members}))
    for node in (node for members in subgraphs[MAX_SUBGRAPHS:] for node in members):
        host_fallbacks[node] = f"TIDL keeps only its {MAX_SUBGRAPHS} largest subgraphs"
    kept = subgraphs[:MAX_SUBGRAPHS]
    violations = [violation for members in kept for violation in _find_limit_violations(members, pattern_roots)]
    return SubgraphGrouping(len(kept), host_fallbacks, violations)


def is_prequantized(nodes: Sequence[ir.Node] | ir.Graph) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in nodes)


def _traverse_breadth_first(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Yield `nodes` in breadth-first topological order. The next source node is visited when the queue is empty."""
    consumers: dict[ir.Node | None, list[ir.Node]] = {node: [] for node in nodes}
    in_degree = dict.fromkeys(nodes, 0)
    for node in nodes:
        for producer in dict.fromkeys(value.producer() for value in get_used_values(node)):
            if producer in consumers:
                consumers[producer].append(node)
                in_degree[node] += 1
    for source in [node for node in nodes if not in_degree[node]]:
        queue = deque([source])
        while queue:
            yield (node := queue.popleft())
            for consumer in consumers[node]:
                in_degree[consumer] -= 1
                if not in_degree[consumer]:
                    queue.append(consumer)


def _merge_runs(runs: list[list[ir.Node]]) -> list[list[ir.Node]]:
    """Merge each of `runs` into an earlier run that produces all its variable inputs.

    Merging adds no input to the earlier run, so one iteration reaches the fixed point.
    """
    merged: list[list[ir.Node]] = []
    group_indices: dict[ir.Node | None, int] = {}
    for run in runs:
        run_nodes = set(run)
        variable_inputs = (value for node in run for value in get_used_values(node) if not is_weight(Tensor(value)))
        sources = {
            group_indices.get(value.producer()) for value in variable_inputs if value.producer() not in run_nodes
        }
        index = sources.pop() if len(sources) == 1 else None
        if index is None:
            index = len(merged)
            merged.append([])
        merged[index] += run
        group_indices.update(dict.fromkeys(run, index))
    return merged


def _split_run(run: list[ir.Node], max_nodes: int, pattern_roots: dict[ir.Node, ir.Node]) -> list[list[ir.Node]]:
    """Split `run` into near-equal chunks of about `max_nodes` or fewer. A fusion pattern stays with its root node."""
    chunk_count = math.ceil(len(run) / max_nodes)
    chunk_indices = {node: position * chunk_count // len(run) for position, node in enumerate(run)}
    chunks: list[list[ir.Node]] = [[] for _ in range(chunk_count)]
    for node in run:
        chunks[chunk_indices.get(pattern_roots.get(node, node), chunk_indices[node])].append(node)
    return chunks


def _find_limit_violations(members: Sequence[ir.Node], pattern_roots: Mapping[ir.Node, ir.Node]) -> list[str]:
    """Return a message for each limit that the subgraph `members` exceeds.

    `pattern_roots` maps each node of a vendor fusion pattern to the pattern's root node.
    """
    member_set = set(members)
    inputs = {value for node in members for value in get_used_values(node) if value.producer() not in member_set}
    produced = (value for node in members for value in node.outputs)
    counts = {
        "inputs": sum(not is_weight(Tensor(value)) for value in inputs),
        "outputs": sum(value.is_graph_output() or not member_set.issuperset(value.consumers()) for value in produced),
        "layers": sum(
            pattern_roots[node] is node if node in pattern_roots else _estimate_layer_count(Op(node))
            for node in members
        ),
    }
    return [
        f"The subgraph that starts at {members[0].name} has {counts[quantity]} {quantity} "
        f"by npufit's count, and TI's compiler fails above {maximum}. "
        "Split it with a lower advanced_options:max_num_subgraph_nodes, or with --outputs."
        for quantity, maximum in _MAX_SUBGRAPH_COUNTS.items()
        if counts[quantity] > maximum
    ]


def _estimate_layer_count(op: Op) -> int:
    """Return the approximate number of TIDL layers that `op` is imported as."""
    producer = op.input.producer
    match op.type:
        case "QuantizeLinear" | "DequantizeLinear" | "Cast":
            return 0
        case "Relu" | "BatchNormalization" if producer and producer.type == "Conv":
            return 0
        case "Sub" | "Div" if not any(map(is_weight, op.inputs)):
            return 2  # a negation or a reciprocal comes first
        case "LayerNormalization" | "ReduceMean" | "ReduceSum":
            return 3  # with a scale and a bias, or a product between two reshapes
        case "Conv" if is_patch_embedding(op):
            return 5  # an inner product among reshapes and transposes
    return 1
