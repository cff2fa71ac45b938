"""Connected components of the accelerator partitions, and those that are better run on the host."""

from collections.abc import Iterator

import onnx_ir as ir

from passes.partitioning.stages import Stages
from passes.partitioning.supernodes import Supernode, SupernodeGraph
from patterns import Op, Tensor
from targets import CostModel
from targets.cost import count_static_multiply_adds

# Host latencies are rough estimates, so they never move more than this fraction of the offloaded multiply-adds.
_MAX_MOVED_FRACTION = 0.1


def find_unprofitable_supernodes(graph: SupernodeGraph, stages: Stages, cost: CostModel) -> list[Supernode]:
    """Return the components whose transfers take longer than the accelerator saves on them."""
    offloaded = [supernode for supernode in graph.supernodes if supernode.on_accelerator]
    max_multiply_adds = _MAX_MOVED_FRACTION * _sum_multiply_adds(offloaded)
    unprofitable = []
    for component in _find_components(graph, stages):
        if _sum_multiply_adds(component) > max_multiply_adds:
            continue
        inside, ops = set(component), [Op(node) for supernode in component for node in supernode.nodes]
        inputs = {v: None for supernode in component for v, source in supernode.inputs.items() if source not in inside}
        produced = (tensor for op in ops for tensor in op.outputs)
        outputs = [t for t in produced if t.is_output or not inside.issuperset(graph.consumers.get(t.value, ()))]
        saved_us = sum(cost.estimate_group([op], on_host=True) - cost.estimate_group([op]) for op in ops)
        if saved_us < cost.estimate_transfer(map(Tensor, inputs)) + cost.estimate_transfer(outputs):
            unprofitable += component
    return unprofitable


def find_minor_tail(graph: SupernodeGraph, stages: Stages) -> list[Supernode]:
    """Return every subgraph after the first, if together they hold a small fraction of the multiply-adds."""
    offloaded = [supernode for supernode in graph.supernodes if supernode.on_accelerator]
    first_stage = min((stages[supernode] for supernode in offloaded), default=0)
    tail = [supernode for supernode in offloaded if stages[supernode] > first_stage]
    return tail if _sum_multiply_adds(tail) <= _MAX_MOVED_FRACTION * _sum_multiply_adds(offloaded) else []


def count_components(graph: SupernodeGraph, stages: Stages) -> int:
    """Return the number of components that share no tensor, not even an input."""
    return sum(1 for _ in _find_components(graph, stages, connect_shared_inputs=True))


def _find_components(
    graph: SupernodeGraph, stages: Stages, *, connect_shared_inputs: bool = False
) -> Iterator[list[Supernode]]:
    neighbors: dict[Supernode, list[Supernode]] = {each: [] for each in graph.supernodes if each.on_accelerator}
    first_consumers: dict[tuple[ir.Value, int], Supernode] = {}
    for supernode in neighbors:
        shared = supernode.inputs if connect_shared_inputs else ()
        siblings = [first_consumers.setdefault((value, stages[supernode]), supernode) for value in shared]
        for other in (*supernode.producers, *siblings):
            if stages[other] == stages[supernode]:
                neighbors[supernode].append(other)
                neighbors[other].append(supernode)
    visited = set()
    for start in neighbors:
        if start not in visited:
            visited.add(start)
            component = [start]
            for supernode in component:  # breadth-first: the list grows during the loop
                found = [other for other in dict.fromkeys(neighbors[supernode]) if other not in visited]
                visited.update(found)
                component += found
            yield component


def _sum_multiply_adds(supernodes: list[Supernode]) -> int:
    return sum(count_static_multiply_adds(Op(node)) for supernode in supernodes for node in supernode.nodes)
