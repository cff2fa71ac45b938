"""Renders a graph as a column of blocks. An expanded block has one row per node, with its edges in lanes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from compiler.reporting.html.blocks import find_blocks, find_last_consumers
from compiler.reporting.html.markup import Html, create_element
from compiler.suggestions import format_list

if TYPE_CHECKING:
    from compiler.reporting.survey import GraphNode, Survey

_ROW_PX, _LANE_PX, _MAX_LANES_PX, _MARGIN_PX = 22, 12, 110, 9  # the style sheet has the same row height
_MAX_EXPANDED_NODES = 12
SUBGRAPH_COLOR_COUNT = 3


def render_graph(survey: Survey) -> Html:
    """Return the diagram of `survey.graph`, colored by partition."""
    subgraphs = [partition.name for partition in survey.partitions if partition.on_accelerator]
    colors = {name: f"npu{index % SUBGRAPH_COLOR_COUNT}" for index, name in enumerate(subgraphs)}
    colors = {partition.name: "host" if survey.estimate else "npu0" for partition in survey.partitions} | colors
    nodes = survey.graph
    blocks = (
        _render_block(nodes[block.start :][: block.length], block.repeat_count, colors) for block in find_blocks(nodes)
    )
    return create_element("div.graph", _render_partition_bar(nodes, colors), blocks)


def _render_partition_bar(nodes: Sequence[GraphNode], colors: dict[str, str]) -> Html:
    runs = ((name, len(list(run))) for name, run in itertools.groupby(node.partition for node in nodes))
    cells = (
        create_element(f"i.{colors[name]}", style=f"flex:{count}", title=f"{name}: {count} nodes")
        for name, count in runs
    )
    return create_element("div.partition-bar", cells)


def _render_block(nodes: Sequence[GraphNode], repeat_count: int, colors: dict[str, str]) -> Html:
    operators = [op + f" {count}" * (count > 1) for op, count in Counter(node.op for node in nodes).most_common()]
    summary = create_element(
        "summary",
        create_element("span.title", _format_block_title(nodes)),
        create_element("span.repeat-count", f"\u00d7 {repeat_count}") if repeat_count > 1 else None,
        create_element("span.muted.size", f"{len(nodes)} node{'s' * (len(nodes) > 1)} \u2192 {nodes[-1].shape}"),
        _render_partition_bar(nodes, colors),
        create_element("span.muted.operators", format_list(operators, 6)),
    )
    rows = (
        create_element(
            "div.row" + ".on-host" * (colors[node.partition] == "host"),
            create_element("b", node.op),
            create_element("span.muted", node.shape),
            create_element("code", create_element("bdi", node.name)),
            title=f"{node.name}, in partition {node.partition}",
        )
        for node in nodes
    )
    body = create_element("div.nodes", _render_edges(nodes, colors), create_element("div.rows", rows))
    is_open = "" if len(nodes) <= _MAX_EXPANDED_NODES else None
    return create_element("details.block" + ".repeated" * (repeat_count > 1), summary, body, open=is_open)


def _format_block_title(nodes: Sequence[GraphNode]) -> str:
    """Return the module paths of the first and last of `nodes`, down to the level at which they differ."""
    first, last = (node.origin.strip("/").split("/") for node in (nodes[0], nodes[-1]))
    depth = next((level for level, (a, b) in enumerate(zip(first, last)) if a != b), len(first))
    if depth >= min(len(first), len(last)) - 1 and depth:
        return "/".join(first[:depth])
    ends = ("/".join(path[depth : depth + (1 if depth else 2)]) for path in (first, last))
    return "/".join([*first[:depth], " \u2026 ".join(ends)])


def _render_edges(nodes: Sequence[GraphNode], colors: dict[str, str]) -> Html:
    positions = dict(_assign_lanes(nodes))
    lane_count = 1 + max(lane for lane, _ in positions.values())
    lane_width = min(_LANE_PX, _MAX_LANES_PX / lane_count)
    points = {name: (_MARGIN_PX + lane * lane_width, (row + 0.5) * _ROW_PX) for name, (lane, row) in positions.items()}
    edges = [_format_edge_path(points[source], points[node.name]) for node in nodes for source in node.reads]
    markers = (
        create_element(f"circle.{colors[n.partition]}", cx=points[n.name][0], cy=points[n.name][1], r=4) for n in nodes
    )
    width = 2 * _MARGIN_PX + max(lane_count - 1, 2) * lane_width
    return create_element(
        "svg", create_element("path", d="".join(edges)), markers, width=width, height=len(nodes) * _ROW_PX
    )


def _assign_lanes(nodes: Sequence[GraphNode]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each node's name with its (lane, row). A lane is occupied until the node's last consumer.

    Producers outside the block get row -1.
    """
    last, block_names = find_last_consumers(nodes), {node.name for node in nodes}
    lane_end_rows: list[int] = []
    external = [(-1, name) for name in last if name not in block_names]
    for row, name in [*external, *enumerate(node.name for node in nodes)]:
        lane = next((lane for lane, end in enumerate(lane_end_rows) if end <= row), len(lane_end_rows))
        lane_end_rows[lane : lane + 1] = [last.get(name, row + 1)]
        yield name, (lane, row)


def _format_edge_path(start: tuple[float, float], end: tuple[float, float]) -> str:
    """Return the SVG path that runs down the lane of `start`, and curves to `end` within the last row."""
    (x0, y0), (x1, y1) = start, end
    return f"M{x0:.1f} {y0:.0f}V{y1 - _ROW_PX:.0f}C{x0:.1f} {y1 - 6:.0f} {x1:.1f} {y1 - 16:.0f} {x1:.1f} {y1:.0f}"
