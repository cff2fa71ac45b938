"""Interprets a view as a matrix whose rows are stored as pixels and whose features are stored as channels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from passes.layout.builder import LayoutBuilder, PixelIndexMap
from passes.layout.lazy_tensor import LazyAffineTensor
from passes.layout.pixels import reorder_windows, reshape_pixels, take_indices
from passes.layout.view import MAX_TILE_COUNT, Tile, View, compute_strides, group_by_first_occurrence, group_by_label
from passes.shared.shapes import invert_permutation
from patterns import Array, Tensor, require

_MAX_PIXELS_PER_ROW = 16  # source pixels that the features of one row may come from
_MIN_HEAD_CHANNELS = 2
_MAX_HEADS_PER_FEATURE = 8


class MatrixView:
    """A view as a matrix: `axes` index the features, and the remaining axes index the rows.

    Attention heads (rows in different channels) and merged patches (features in different pixels) are split into
    separate tiles. Raises `MatchFailure` if the view is stored transposed, with its features along the pixels.
    """

    def __init__(self, builder: LayoutBuilder, view: View, axes: Sequence[int]) -> None:
        self._builder = builder
        self.feature_axes = tuple(axes)
        self.row_axes = tuple(axis for axis in range(len(view.shape)) if axis not in axes)
        self.row_shape = tuple(view.shape[axis] for axis in self.row_axes)
        self.feature_shape = tuple(view.shape[axis] for axis in self.feature_axes)
        self.row_count, self.feature_count = math.prod(self.row_shape), math.prod(self.feature_shape)
        self.row_strides, self.feature_strides = np.zeros((2, len(view.shape)), np.int64)
        self.row_strides[list(self.row_axes)] = compute_strides(self.row_shape)
        self.feature_strides[list(axes)] = compute_strides(self.feature_shape)
        self._tiles = [
            part for tile, rows, columns in view.tile_coordinates for part in self._split_tile(tile, rows, columns)
        ]
        require(len(self._tiles) <= MAX_TILE_COUNT, f"the view needs more than {MAX_TILE_COUNT} tiles")
        # Tiles with the same features form a band (a block of columns). A row has at most one tile per band.
        bands: dict[bytes, list[int]] = {}
        for index, tile in enumerate(self._tiles):
            bands.setdefault(tile.columns.tobytes(), []).append(index)
        self._tile_indices, self._pixel_indices = np.full((2, len(bands), self.row_count), -1)
        for band, tile_indices in enumerate(bands.values()):
            for index in tile_indices:
                tile = self._tiles[index]
                self._tile_indices[band, tile.rows], self._pixel_indices[band, tile.rows] = index, tile.pixels
        # Rows have the same class if they are stored in the same tiles.
        self.row_class = np.zeros(self.row_count, np.int64)
        for tiles in self._tile_indices:
            if (tiles != tiles[0]).any():
                self.row_class = np.unique(self.row_class * (MAX_TILE_COUNT + 1) + tiles, return_inverse=True)[1]

    def _split_tile(self, tile: Tile, rows: Array, columns: Array) -> Iterator[Tile]:
        """Split `tile` by head and by phase, and yield tiles whose rows and columns are matrix indices.

        `rows` and `columns` are the coordinates of `tile` in the view. A phase is a set of pixels with the same feature
        offset.
        """
        phases = list(group_by_label(rows @ self.feature_strides))
        heads = list(group_by_label(columns @ self.row_strides))
        is_transposed = len(phases) > 1 and len(tile.columns) < _MIN_HEAD_CHANNELS * len(heads)
        require(
            len(phases) <= _MAX_PIXELS_PER_ROW and not is_transposed, "the features are stored along the pixel axes"
        )
        require(
            len(heads) <= _MAX_HEADS_PER_FEATURE * len(tile.columns) / len(heads),
            "the heads have too few channels for their number",
        )
        for first_feature, same_phase in phases:
            for first_row, same_head in heads:
                features = columns[same_head] @ self.feature_strides + first_feature
                part = tile.select_rows(same_phase, rows[same_phase] @ self.row_strides + first_row)
                yield part.select_columns(same_head[np.argsort(features)], np.sort(features))

    def _locate_rows(self, rows: Array) -> list[tuple[Tile, Array]]:
        """Return each tile that stores `rows`, with their pixel indices in it. `rows` must have a single class."""
        bands = enumerate(self._tile_indices[:, rows.flat[0]])
        return [(self._tiles[tile], self._pixel_indices[band, rows]) for band, tile in bands if tile >= 0]

    def _is_single_class(self, rows: Array) -> bool:
        return bool((self.row_class[rows] == self.row_class[rows.flat[0]]).all())

    def iter_pixel_maps(self) -> Iterator[PixelIndexMap]:
        """Yield, for each row class, the map from pixels to rows in which to compute on it."""
        for _, rows in group_by_label(self.row_class):
            tile, pixels = self._locate_rows(rows)[0]
            yield self._builder.select_pixel_map(tile.storage, pixels).map_indices(rows)

    def get_stored_feature_order(self, row: int) -> Array:
        """Return the feature indices of `row`, ordered by the channels that store them."""
        tiles = sorted((tile for tile, _ in self._locate_rows(np.array([row]))), key=lambda tile: tile.columns[0])
        return np.concatenate([tile.columns[np.argsort(tile.channels, kind="stable")] for tile in tiles])

    def find_stored_nhw_shape(self, rows: Array) -> tuple[int, ...] | None:
        """Return the (N, H, W) shape of the storage that holds exactly `rows`, in order, or None if there is none."""
        tile, pixels = self._locate_rows(rows)[0]
        fills_storage = self._is_single_class(rows) and np.array_equal(pixels, np.arange(tile.storage.pixel_count))
        return tile.storage.nhw_shape if fills_storage else None

    def arrange_windows(self, rows: Array, *, may_pad: bool = True) -> tuple[Array, PixelIndexMap]:
        """Arrange `rows` [windows, tokens] so that each window is one batch item or one row of an NCHW tensor.

        Returns the window order and a map from pixels to token indices within a window.
        """
        window_count, token_count = rows.shape
        window_order, token_order = np.arange(window_count), np.arange(token_count)
        if not self._is_single_class(rows) and (stacked := self._stack_head_windows(rows, may_pad)):
            return stacked
        if self._is_single_class(rows):
            tile, pixels = self._locate_rows(rows)[0]
            window_order, token_order = np.argsort(pixels.min(1), kind="stable"), np.argsort(pixels[0], kind="stable")
            pixels, shape = pixels[window_order][:, token_order], tile.storage.nhw_shape
            # One window per batch item, or per row.
            shape_fits = window_count == shape[0] or (1, window_count) == shape[:2]
            if window_count == 1 == shape[0]:
                pixel_map = self._builder.select_pixel_map(tile.storage, pixels[0])
                if may_pad or pixel_map.valid.all():
                    return window_order, pixel_map.map_indices(token_order)
            elif shape_fits and np.array_equal(pixels.ravel(), np.arange(tile.storage.pixel_count)):
                return window_order, PixelIndexMap.from_indices(np.tile(token_order, window_count).reshape(shape))
            elif (regrouped := reorder_windows(pixels)) is not pixels:
                window_order = window_order[np.searchsorted(pixels[:, 0], regrouped[:, 0])]
                token_order = token_order[np.searchsorted(pixels[0], regrouped[0])]
        shape = self._builder.select_nhw_shape(window_count, token_count)
        return window_order, PixelIndexMap.from_indices(np.tile(token_order, window_count).reshape(shape))

    def _stack_head_windows(self, rows: Array, may_pad: bool) -> tuple[Array, PixelIndexMap] | None:
        """Return the arrangement of `rows` with its heads stacked on the batch axis, or None if their maps differ."""
        heads = group_by_first_occurrence(self.row_class[rows[:, 0]])
        if not all(self._is_single_class(rows[windows]) for windows in heads):
            return None
        orders, pixel_maps = zip(*(self.arrange_windows(rows[windows], may_pad=may_pad) for windows in heads))
        if not all(np.array_equal(a, b) for pixel_map in pixel_maps for a, b in zip(pixel_map, pixel_maps[0])):
            return None
        order = np.concatenate([windows[within_head] for windows, within_head in zip(heads, orders)])
        return order, PixelIndexMap(*(np.concatenate([part] * len(heads)) for part in pixel_maps[0]))

    def find_single_tile(self, row_map: PixelIndexMap) -> tuple[Tile, PixelIndexMap] | None:
        """Return the tile that stores all rows of `row_map` and their pixels in it, or None if there are several."""
        if self._is_single_class(row_map.indices) and len(sources := self._locate_rows(row_map.indices)) == 1:
            return sources[0][0], PixelIndexMap(sources[0][1], row_map.valid)
        return None

    def find_aligned_storage(self, row_map: PixelIndexMap) -> tuple[LazyAffineTensor, Array] | None:
        """Return the storage that already matches `row_map` and its channel for each feature, or None."""
        found = self.find_single_tile(row_map)
        if found is None:
            return None
        tile, pixel_map = found
        return (tile.storage, tile.channels) if pixel_map.is_identity_on(tile.storage.nhw_shape) else None

    def build_nchw(self, row_map: PixelIndexMap, features: Array) -> Tensor:
        """Build an NCHW tensor with the rows of `row_map` as pixels and `features` as channels."""
        if self._is_single_class(row_map.indices):
            return self._build_single_class(row_map, features)
        op, flat_rows, shape = self._builder.op, row_map.indices.ravel(), row_map.indices.shape
        valid = row_map.valid.ravel()
        row_groups = group_by_first_occurrence(self.row_class[flat_rows])
        order = np.concatenate(row_groups)
        if (np.diff(order) == 1).all():
            for axis, part_shape in (0, (-1, *shape[1:])), (2, (1, -1, shape[2])):
                if (axis == 0 or shape[0] == 1) and all(
                    len(indices) % -math.prod(part_shape) == 0 for indices in row_groups
                ):
                    pixel_maps = [
                        PixelIndexMap(flat_rows[indices].reshape(part_shape), valid[indices].reshape(part_shape))
                        for indices in row_groups
                    ]
                    return op.concat([self._build_single_class(pixel_map, features) for pixel_map in pixel_maps], axis)
        flat_tensors = [
            self._build_single_class(PixelIndexMap.from_indices(flat_rows[indices].reshape(1, 1, -1)), features)
            for indices in row_groups
        ]
        return self._builder.gather_pixels(
            op.concat(flat_tensors, 3), PixelIndexMap.from_indices(np.argsort(order).reshape(shape))
        )

    def _build_single_class(self, row_map: PixelIndexMap, features: Array) -> Tensor:
        """Build the result of `build_nchw` for a `row_map` whose rows all have the same class."""
        parts = []
        for tile, pixels in self._locate_rows(row_map.indices):
            column_indices = np.minimum(np.searchsorted(tile.columns, features), len(tile.columns) - 1)
            if len(indices := np.flatnonzero(tile.columns[column_indices] == features)):
                nchw = self._builder.materialize(
                    tile.storage, tile.channels[column_indices[indices]], PixelIndexMap(pixels, row_map.valid)
                )
                parts.append((indices, nchw))
        parts.sort(key=lambda part: part[0][0])
        concatenated = self._builder.op.concat([nchw for _, nchw in parts], 1)
        return take_indices(
            self._builder.op, concatenated, 1, np.argsort(np.concatenate([indices for indices, _ in parts]))
        )

    def build_window_rows(self, rows: Array, features: Array, token_order: Array | None = None) -> tuple[Array, Tensor]:
        """Build an NCHW tensor of `features` in which each window of `rows` spans the W axis.

        Returns the token order along W, which is `token_order` if given, and the tensor.
        """
        pixel_map = self.arrange_windows(rows)[1]
        length = pixel_map.indices.size // len(rows)
        valid = np.flatnonzero(pixel_map.valid.ravel()[:length])
        stored_tokens = pixel_map.indices.ravel()[valid]
        indices = valid if token_order is None else valid[np.argsort(stored_tokens)[token_order]]
        has_window_per_row = pixel_map.indices.shape[2] == length
        nchw = self.build_nchw(map_window_rows(rows, pixel_map), features)
        nchw = nchw if has_window_per_row else reshape_pixels(self._builder.op, nchw, (len(rows), 1, length))
        return pixel_map.indices.ravel()[indices], take_indices(self._builder.op, nchw, 3, indices)


def map_window_rows(rows: Array, pixel_map: PixelIndexMap) -> PixelIndexMap:
    """Return the map from pixels to `rows` [windows, tokens] for a `pixel_map` from `MatrixView.arrange_windows`."""
    indices = np.take_along_axis(rows, pixel_map.indices.reshape(len(rows), -1), axis=1)
    return PixelIndexMap(indices.reshape(pixel_map.indices.shape), pixel_map.valid)


def assemble_view(
    matrix: MatrixView, parts: Sequence[tuple[LazyAffineTensor, PixelIndexMap, Array]], feature_shape: Sequence[int]
) -> View:
    """Return the view that consists of `parts`, with the axis order of `matrix` and features of `feature_shape`.

    Each part is a storage, the row at each of its pixels, and the feature in each of its channels.
    """
    feature_count = math.prod(feature_shape)
    tiles = [
        Tile.from_all_channels(
            storage, pixel_map.valid_pixels, pixel_map.indices[pixel_map.valid] * feature_count, features
        )
        for storage, pixel_map, features in parts
    ]
    return View((*matrix.row_shape, *feature_shape), tiles).transpose(
        invert_permutation(matrix.row_axes + matrix.feature_axes)
    )
