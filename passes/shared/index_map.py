"""Represents a chain of Reshapes and Transposes as one index map."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from patterns import Builder, MatchFailure, Op, Tensor, require


class StridedLoop(NamedTuple):
    """A loop over `size` source elements that are `stride` apart."""

    size: int
    stride: int


class IndexMap(NamedTuple):
    """A rearrangement of a source tensor.

    `loops` are the nested loops, outermost first, that visit the source elements in result order. `shape` is the shape
    of the result.
    """

    loops: tuple[StridedLoop, ...]
    shape: tuple[int, ...]

    @classmethod
    def identity(cls, shape: Sequence[int]) -> IndexMap:
        """Return the map that leaves a non-empty tensor of `shape` unchanged."""
        require(0 not in shape, "the tensor is empty")
        return cls(coalesce_loops([StridedLoop(math.prod(shape), 1)]), tuple(shape))

    def reshape(self, shape: Iterable[int]) -> IndexMap:
        """Return this map followed by a Reshape to `shape`."""
        return IndexMap(self.loops, tuple(shape))

    def transpose(self, perm: Sequence[int]) -> IndexMap:
        """Return this map followed by a Transpose by `perm`."""
        axis_loops = self.split_loops_by_axis()
        return IndexMap(
            coalesce_loops(loop for axis in perm for loop in axis_loops[axis]), tuple(self.shape[axis] for axis in perm)
        )

    def apply_node(self, node: Op) -> IndexMap:
        """Return this map followed by the Transpose or Reshape `node`."""
        return self.transpose(node.perm) if node.type == "Transpose" else self.reshape(node.output.shape)

    def split_loops_by_axis(self) -> list[list[StridedLoop]]:
        """Return the loops of each result axis. Fail to match if an axis boundary does not divide a loop evenly."""
        pending, axis_loops = list(reversed(self.loops)), []
        for remaining_size in self.shape:
            loops = []
            while remaining_size > 1:
                size, stride = pending.pop()
                require(
                    max(size, remaining_size) % min(size, remaining_size) == 0,
                    "a Reshape does not divide the transposed axes evenly",
                )
                if size > remaining_size:
                    pending.append(StridedLoop(size // remaining_size, stride))
                    size, stride = remaining_size, stride * (size // remaining_size)
                loops.append(StridedLoop(size, stride))
                remaining_size //= size
            axis_loops.append(loops)
        return axis_loops

    @property
    def is_identity(self) -> bool:
        """Whether the element order is unchanged, so that the map is a Reshape."""
        return len(self.loops) <= 1

    def to_transpose(self) -> tuple[list[int], list[int]]:
        """Return the input shape and permutation of the lowest-rank Transpose that implements this map."""
        source_order = sorted(self.loops, key=lambda loop: -loop.stride)
        return [loop.size for loop in source_order], [source_order.index(loop) for loop in self.loops]

    def build(self, op: Builder, source: Tensor) -> Tensor:
        """Return `source` rearranged by this map, using Reshapes and at most one Transpose."""
        if self.is_identity:
            return op.reshape(source, self.shape)
        input_shape, perm = self.to_transpose()
        return op.reshape(op.transpose(op.reshape(source, input_shape), perm), self.shape)


def coalesce_loops(loops: Iterable[StridedLoop]) -> tuple[StridedLoop, ...]:
    """Return `loops` without those of size 1, and with adjacent loops merged where they are contiguous."""
    result: list[StridedLoop] = []
    for loop in loops:
        if result and result[-1].stride == loop.size * loop.stride:
            result[-1] = StridedLoop(result[-1].size * loop.size, loop.stride)
        elif loop.size > 1:
            result.append(loop)
    return tuple(result)


class MovementChain(NamedTuple):
    """Consecutive Reshape and Transpose `nodes`, in execution order, that apply `index_map` to `source`."""

    source: Tensor
    nodes: list[Op]
    index_map: IndexMap

    @property
    def transpose_count(self) -> int:
        return sum(node.type == "Transpose" for node in self.nodes)

    @property
    def max_rank(self) -> int:
        return max(self.source.rank, *(node.output.rank for node in self.nodes))


_MAX_CHAIN_NODES = 7


def find_movement_chain(last: Op, *, through_shared: bool = False) -> MovementChain:
    """Return the longest chain that ends at the node `last` and is representable as one index map.

    Unless `through_shared` is set, each intermediate result must have one consumer.
    """
    nodes = [last]
    while len(nodes) < _MAX_CHAIN_NODES and (through_shared or nodes[0].input.has_one_consumer):
        if not (producer := nodes[0].input.match_producer("Reshape", "Transpose")):
            break
        nodes.insert(0, producer)
    while True:
        try:
            index_map = IndexMap.identity(nodes[0].input.shape)
            for node in nodes:
                index_map = index_map.apply_node(node)
            return MovementChain(nodes[0].input, nodes, index_map)
        except MatchFailure:
            if len(nodes) == 1:
                raise
            nodes.pop(0)
