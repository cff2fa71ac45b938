"""Assigns each supernode a stage. The host runs the even stages and the accelerator the odd ones, so no cycle forms.

An as-soon-as-possible schedule has the fewest subgraphs: as many as the path with the most device changes needs.
Supernodes off that path have slack, and a minimum cut decides which of them move to a later subgraph.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import TypeAlias

from passes.partitioning.supernodes import Supernode, SupernodeGraph
from patterns import Tensor
from targets import CostModel

Stages: TypeAlias = dict[Supernode, int]
_MAX_CUT_SUPERNODES = 1000  # maximum flow is superlinear, so a larger set stays in its earliest stage
_MAX_CUT_CONSUMERS = 64  # a tensor with more is transferred wherever the cut lies, and its edges would be quadratic


def schedule_earliest(graph: SupernodeGraph) -> Stages:
    """Return the earliest stage of each supernode. The accelerator goes first, unless that adds a subgraph."""
    candidates = _schedule_from(graph, 1), _schedule_from(graph, 0)
    return min(candidates, key=lambda stages: len({stage for stage in stages.values() if stage % 2}))


def schedule_min_transfer(graph: SupernodeGraph, cost: CostModel) -> Stages:
    """Return stages with as many subgraphs as `schedule_earliest`, and a lower transfer cost between them."""
    earliest = schedule_earliest(graph)
    latest = _schedule_latest(graph, max(earliest.values(), default=0))
    by_stage: defaultdict[int, list[Supernode]] = defaultdict(list)
    for supernode, stage in earliest.items():
        by_stage[stage].append(supernode)
    stages = dict(earliest)
    for stage, members in sorted(by_stage.items()):
        _delay_until_ready(members, stages)
        movable = [each for each in members if each.on_accelerator and stages[each] == stage < latest[each]]
        if 0 < len(movable) <= _MAX_CUT_SUPERNODES:
            # A delayed supernode moves to its latest stage, so that each is in only one cut.
            stages |= {supernode: latest[supernode] for supernode in _select_delayed(graph, movable, stages, cost)}
            _delay_until_ready(members, stages)
    return stages


def _align_to_device(supernode: Supernode, stage: int, step: int) -> int:
    """Return `stage` if it belongs to the device of `supernode`, or else `stage + step`."""
    return stage + step * (stage % 2 != supernode.on_accelerator)


def _delay_until_ready(supernodes: list[Supernode], stages: Stages) -> None:
    """Raise the stage of each of `supernodes` to that of its latest producer."""
    for supernode in supernodes:
        ready = max([stages[supernode], *(stages[producer] for producer in supernode.producers)])
        stages[supernode] = _align_to_device(supernode, ready, +1)


def _schedule_from(graph: SupernodeGraph, first_stage: int) -> Stages:
    stages = dict.fromkeys(graph.supernodes, first_stage)
    _delay_until_ready(graph.supernodes, stages)
    return stages


def _schedule_latest(graph: SupernodeGraph, last_stage: int) -> Stages:
    stages = dict.fromkeys(graph.supernodes, last_stage)
    for supernode in reversed(graph.supernodes):
        stages[supernode] = _align_to_device(supernode, stages[supernode], -1)
        for producer in supernode.producers:
            stages[producer] = min(stages[producer], stages[supernode])
    return stages


def _select_delayed(
    graph: SupernodeGraph, movable: list[Supernode], stages: Stages, cost: CostModel
) -> list[Supernode]:
    """Return the sink side of a minimum cut through `movable`. A tensor's transfer counts once for all consumers."""
    import networkx

    source, sink, stage = "this stage", "later stage", stages[movable[0]]
    index: dict[Supernode | None, int] = {supernode: position for position, supernode in enumerate(movable)}
    network: networkx.DiGraph[Hashable] = networkx.DiGraph()
    network.add_nodes_from([source, sink, *index.values()])

    def get_vertex(supernode: Supernode) -> Hashable:
        return index.get(supernode, source if stages[supernode] <= stage else sink)

    # An edge without a capacity cannot be cut.
    network.add_edges_from(
        (index[each], index[other]) for each in movable for other in each.producers if other in index
    )
    produced = {value: supernode for supernode in movable for node in supernode.nodes for value in node.outputs}
    consumed = {value: producer for supernode in movable for value, producer in supernode.inputs.items()}
    for number, (value, producer) in enumerate((consumed | produced).items()):
        if len(consumers := graph.consumers.get(value, [])) > _MAX_CUT_CONSUMERS:
            continue
        capacity = round(cost.estimate_transfer([Tensor(value)])) + 1
        is_local = producer is not None and stages[producer] == stage
        vertices = [get_vertex(each) for each in consumers if each.on_accelerator and stages[each] >= stage]
        # If a consumer is delayed, the tensor enters the later subgraph. It also becomes a new output of this one,
        # unless the host reads it in any case.
        adds_output = is_local and not value.is_graph_output() and all(each.on_accelerator for each in consumers)
        network.add_edge(index.get(producer, source), ("output", number), capacity=capacity * (1 + adds_output))
        network.add_edges_from((("output", number), vertex) for vertex in vertices)
        if not is_local:  # it is an input of this subgraph if any consumer stays
            network.add_edges_from((vertex, ("input", number)) for vertex in vertices)
            network.add_edge(("input", number), sink, capacity=capacity)
    _, (_, delayed) = networkx.minimum_cut(network, source, sink)
    return [supernode for supernode in movable if index[supernode] in delayed]
