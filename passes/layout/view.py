"""Views: index maps from a tensor's elements to the NCHW tensors that store them. Data movement only edits indices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from passes.layout.lazy_tensor import LazyAffineTensor
from passes.shared.shapes import get_part_bounds, pad_to_rank, replace_size
from patterns import Array, require

MAX_TILE_COUNT = 256


@dataclass(frozen=True, eq=False)
class Tile:
    """A block of a tensor: flat element `rows[i] + columns[j]` is at `pixels[i]`, `channels[j]` of `storage`."""

    storage: LazyAffineTensor
    pixels: Array
    channels: Array
    rows: Array
    columns: Array

    @classmethod
    def from_all_channels(cls, storage: LazyAffineTensor, pixels: Array, rows: Array, columns: Array) -> Tile:
        """Return a tile in which channel `j` of `storage` holds `columns[j]`."""
        return cls(storage, pixels, np.arange(len(columns)), rows, columns)

    def select_rows(self, selected: Array, rows: Array) -> Tile:
        """Return a tile of the rows at indices `selected`, with `rows` as their new offsets."""
        return replace(self, pixels=self.pixels[selected], rows=rows)

    def select_columns(self, selected: Array, columns: Array) -> Tile:
        """Return a tile of the columns at indices `selected`, with `columns` as their new offsets."""
        return replace(self, channels=self.channels[selected], columns=columns)


def compute_strides(shape: Sequence[int]) -> Array:
    """Return the row-major strides of `shape`, in elements."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def unravel_positions(positions: Array, shape: Sequence[int]) -> Array:
    """Return the coordinates in `shape` of the flat `positions`, as [positions, rank]."""
    result: Array = positions[:, None] // compute_strides(shape) % np.array(shape, np.int64)
    return result


def find_varying_axes(coordinates: Array) -> set[int]:
    """Return the axes along which `coordinates` [count, rank] are not all equal."""
    return set(np.flatnonzero((coordinates != coordinates[0]).any(0)).tolist())


def group_by_label(labels: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct value of `labels`, in ascending order, with the indices at which it occurs."""
    if (labels == labels[0]).all():
        yield int(labels[0]), np.arange(len(labels))
        return
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    require(len(groups) <= MAX_TILE_COUNT, f"the view needs more than {MAX_TILE_COUNT} tiles")
    for indices in groups:
        yield int(labels[indices[0]]), indices


def group_by_first_occurrence(labels: Array) -> list[Array]:
    """Return the indices of each distinct value of `labels`, ordered by the value's first occurrence."""
    return sorted((indices for _, indices in group_by_label(labels)), key=lambda indices: indices[0])


@dataclass(frozen=True, eq=False)
class View:
    """A tensor of `shape`, represented by tiles that cover each element exactly once."""

    shape: tuple[int, ...]
    tiles: Sequence[Tile]

    @cached_property
    def tile_coordinates(self) -> list[tuple[Tile, Array, Array]]:
        """Each tile with its row and column coordinates. An element's coordinates are the sum of the two."""
        result = [
            (tile, unravel_positions(tile.rows, self.shape), unravel_positions(tile.columns, self.shape))
            for tile in self.tiles
        ]
        for _, rows, columns in result:
            require((rows.max(0) + columns.max(0) < self.shape).all(), "a Reshape mixes pixel and channel indices")
        return result

    @cached_property
    def pixel_axes(self) -> set[int]:
        """The axes along which the pixel index changes within a tile."""
        return set().union(*(find_varying_axes(rows) for _, rows, _ in self.tile_coordinates))

    @cached_property
    def axes_with_channels(self) -> set[int]:
        """The axes along which the channel index changes within a tile."""
        return set().union(*(find_varying_axes(columns) for *_, columns in self.tile_coordinates))

    @property
    def channel_axes(self) -> tuple[int, ...]:
        """The axes along which the channel index changes and the pixel index does not."""
        return tuple(sorted(self.axes_with_channels - self.pixel_axes))

    @property
    def creation_index(self) -> int:
        """The creation index of the view's oldest storage."""
        return min(tile.storage.creation_index for tile in self.tiles)

    def reshape(self, shape: Sequence[int]) -> View:
        return View(tuple(shape), self.tiles)

    def transpose(self, perm: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in perm)
        return self._apply_strides(shape, compute_strides(shape)[np.argsort(perm)], 0)

    def _apply_strides(self, shape: tuple[int, ...], axis_strides: Array, offset: int) -> View:
        """Return a view of `shape` in which each element's flat position is `coordinates @ axis_strides + offset`."""
        tiles = [
            replace(tile, rows=rows @ axis_strides + offset, columns=columns @ axis_strides)
            for tile, rows, columns in self.tile_coordinates
        ]
        return View(shape, tiles)

    def take(self, axis: int, indices: Array) -> View:
        """Return the view of `indices` along `axis`. They may have any order and may repeat."""
        shape = replace_size(self.shape, axis, len(indices))
        axis_strides, stride = compute_strides(shape), compute_strides(shape)[axis]
        axis_strides[axis] = 0
        tiles = []
        for tile, rows, columns in self.tile_coordinates:
            tile = replace(tile, rows=rows @ axis_strides, columns=columns @ axis_strides)
            if axis not in find_varying_axes(rows):
                selected, positions = _find_equal_pairs(columns[:, axis] + rows[0, axis], indices)
                tiles.append(tile.select_columns(selected, tile.columns[selected] + positions * stride))
                continue
            for offset, column_indices in group_by_label(columns[:, axis]):
                selected, positions = _find_equal_pairs(rows[:, axis] + offset, indices)
                part = tile.select_columns(column_indices, tile.columns[column_indices])
                tiles.append(part.select_rows(selected, tile.rows[selected] + positions * stride))
        return View(shape, [tile for tile in tiles if len(tile.rows) and len(tile.columns)])

    def broadcast(self, shape: Sequence[int]) -> View:
        """Return the view broadcast to `shape`."""
        view = self.reshape(pad_to_rank(self.shape, len(shape)))
        for axis, size in enumerate(shape):
            if view.shape[axis] != size:
                view = view.repeat(axis, size)
        return view

    def repeat(self, axis: int, count: int) -> View:
        """Return `count` copies of the view, concatenated along `axis`."""
        require(count * len(self.tiles) <= MAX_TILE_COUNT, f"the view needs more than {MAX_TILE_COUNT} tiles")
        return concatenate_views([self] * count, axis)


def _find_equal_pairs(values: Array, indices: Array) -> tuple[Array, Array]:
    """Return index arrays (i, j) of all pairs with `values[i] == indices[j]`."""
    order = np.argsort(indices, kind="stable")
    first, last = np.searchsorted(indices[order], values), np.searchsorted(indices[order], values, "right")
    selected = np.repeat(np.arange(len(values)), last - first)
    occurrence = np.arange(len(selected)) - np.searchsorted(selected, selected)
    return selected, order[first[selected] + occurrence]


def concatenate_views(parts: Sequence[View], axis: int) -> View:
    """Return the concatenation of `parts` along `axis`.

    Tiles with the same storage and columns but different pixels, such as the two halves of a roll, are merged.
    """
    sizes = [part.shape[axis] for part in parts]
    shape = replace_size(parts[0].shape, axis, sum(sizes))
    axis_strides = compute_strides(shape)
    merged: dict[object, Tile] = {}
    for part, (start, _) in zip(parts, get_part_bounds(sizes)):
        for tile in part._apply_strides(shape, axis_strides, int(start * axis_strides[axis])).tiles:
            key: tuple[object, ...] = tile.storage, tile.channels.tobytes(), tile.columns.tobytes()
            if (existing := merged.get(key)) and not np.isin(tile.pixels[:1], existing.pixels).any():
                pixels, rows = np.append(existing.pixels, tile.pixels), np.append(existing.rows, tile.rows)
                tile = replace(tile, pixels=pixels, rows=rows)
            elif existing:
                key = (*key, len(merged))
            merged[key] = tile
    require(len(merged) <= MAX_TILE_COUNT, f"the view needs more than {MAX_TILE_COUNT} tiles")
    return View(shape, list(merged.values()))
