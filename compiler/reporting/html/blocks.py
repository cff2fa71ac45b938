"""Divides a graph's nodes into blocks, and finds those that repeat."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from patterns import Array

if TYPE_CHECKING:
    from compiler.reporting.survey import GraphNode

_MIN_COLLAPSED_NODES, _MAX_PERIOD_NODES, _MAX_BLOCK_NODES = 8, 500, 60


class Block(NamedTuple):
    """`repeat_count` consecutive repetitions of `length` nodes, from the index `start`."""

    start: int
    length: int
    repeat_count: int = 1

    @property
    def end(self) -> int:
        return self.start + self.length * self.repeat_count


def find_blocks(nodes: Sequence[GraphNode]) -> list[Block]:
    """Return blocks that cover `nodes` in order. Repetitions have equal operators, shapes and placement."""
    token_ids: dict[object, int] = {}
    tokens = np.array(
        [token_ids.setdefault((node.op, node.shape, node.on_accelerator), len(token_ids)) for node in nodes]
    )
    live_counts, is_covered, repeats = _count_live_values(nodes), np.zeros(len(nodes), bool), []
    for block in sorted(_find_repeats(tokens, live_counts), key=lambda block: -block.length * (block.repeat_count - 1)):
        if not is_covered[block.start : block.end].any():
            is_covered[block.start : block.end] = True
            repeats.append(block)
    blocks, start_index = [], 0
    for block in [*sorted(repeats), Block(len(nodes), 0)]:
        blocks += [*_split_range(start_index, block.start, live_counts), block]
        start_index = block.end
    return blocks[:-1]


def find_last_consumers(nodes: Sequence[GraphNode]) -> dict[str, int]:
    """Return the index in `nodes` of each producer's last consumer, by producer name."""
    return {source: index for index, node in enumerate(nodes) for source in node.reads}


def _count_live_values(nodes: Sequence[GraphNode]) -> Array:
    """Return the number of live values before each node. Block boundaries go where it is lowest."""
    deltas, last = np.zeros(len(nodes) + 1, int), find_last_consumers(nodes)
    for index, node in enumerate(nodes):
        deltas[index + 1] += 1
        deltas[last.get(node.name, index) + 1] -= 1
    return np.cumsum(deltas)


def _find_repeats(tokens: Array, live_counts: Array) -> Iterator[Block]:
    """Yield each periodic run of `tokens` as a block. The blocks may overlap."""
    for period in range(1, min(_MAX_PERIOD_NODES, len(tokens) // 2) + 1):
        edges = np.flatnonzero(np.diff(tokens[:-period] == tokens[period:], prepend=False, append=False))
        runs = edges.reshape(-1, 2)
        for first, last in runs[runs[:, 1] - runs[:, 0] >= max(period, _MIN_COLLAPSED_NODES)].tolist():
            repeat_count, remainder = divmod(last + period - first, period)
            yield Block(
                first + remainder - int(np.argmin(live_counts[first : first + remainder + 1][::-1])),
                period,
                repeat_count,
            )


def _split_range(start: int, end: int, live_counts: Array) -> list[Block]:
    """Return non-repeating blocks of bounded length that cover the nodes from `start` to `end`."""
    boundaries = [start]
    while end - boundaries[-1] > _MAX_BLOCK_NODES:
        low, high = (
            boundaries[-1] + _MAX_BLOCK_NODES // 4,
            min(boundaries[-1] + 2 * _MAX_BLOCK_NODES, end - _MAX_BLOCK_NODES // 6),
        )
        boundaries.append(high - int(np.argmin(live_counts[low : high + 1][::-1])))
    return [Block(first, last - first) for first, last in itertools.pairwise([*boundaries, end]) if last > first]
