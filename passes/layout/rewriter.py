"""Converts tensors between their source layout and their views while one region is rewritten."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from passes.layout.builder import LayoutBuilder, PixelIndexMap
from passes.layout.matrix import MatrixView, assemble_view
from passes.layout.pixels import build_merged_reshape, transpose_any_rank, transpose_to_nchw, transpose_to_nhwc
from passes.layout.view import Tile, View, group_by_first_occurrence
from passes.shared.shapes import invert_permutation
from patterns import Array, MatchFailure, Op, Tensor, require

_MAX_COPY_DEPTH = 32


class RegionRewriter:
    """The rewrite state of one region. Each source tensor maps to a view, a tensor in source layout, or both."""

    def __init__(self, builder: LayoutBuilder, region_ops: set[Op], *, adopt_window_order: bool) -> None:
        self.builder, self.op, self._region_ops = builder, builder.op, region_ops
        # Whether a residual stream adopts the pixel order of the term added to it.
        self.adopt_window_order = adopt_window_order
        self.has_repeated_window_order = False
        self._last_window_order = b""
        self.views: dict[Tensor, View] = {}
        self._source_layouts: dict[Tensor, Tensor] = {}
        self._matrices: dict[tuple[View, tuple[int, ...]], MatrixView] = {}
        self._imported_views: dict[tuple[Tensor, tuple[int, ...]], View] = {}

    def record_window_order(self, view: View) -> None:
        """Record that a term with the pixel order of `view` is added to a residual stream.

        Adopting that order can reduce the cost only if the next block uses the same order.
        """
        order = view.tiles[0].rows[np.argsort(view.tiles[0].pixels)].tobytes()
        self.has_repeated_window_order |= order == self._last_window_order
        self._last_window_order = order

    def is_produced_in_region(self, tensor: Tensor) -> bool:
        return tensor.producer in self._region_ops

    def get_view(self, tensor: Tensor) -> View:
        """Return the view of `tensor`. A rank-4 tensor from outside the region is interpreted as NCHW.

        Raises `MatchFailure` for any other tensor without a view; a handler must import it with explicit channel axes.
        """
        if tensor not in self.views:
            require(
                tensor.rank == 4 and not tensor.is_constant and tensor not in self._source_layouts,
                "the tensor has no view yet",
            )
            self.views[tensor] = self.import_tensor(tensor, [1])
        return self.views[tensor]

    def get_matrix(self, view: View, axes: Sequence[int]) -> MatrixView:
        """Return the cached `MatrixView` of `view` with `axes` as its features."""
        key = view, tuple(axes)
        if key not in self._matrices:
            self._matrices[key] = MatrixView(self.builder, view, axes)
        return self._matrices[key]

    def get_view_with_channels(self, tensor: Tensor, axes: Sequence[int]) -> View:
        """Return a view of `tensor` that can have `axes` as channels, transposing the data only if necessary."""
        with suppress(MatchFailure):
            view = self.get_view(tensor)
            if not self.are_pixel_axes(view, axes):
                self.get_matrix(view, axes)
                return view
        return self.import_tensor(tensor, axes)

    @staticmethod
    def are_pixel_axes(view: View, axes: Sequence[int]) -> bool:
        """Return whether `axes` include a size above 1 and all such axes of `view` are stored along pixels only."""
        non_unit_axes = {axis for axis in axes if view.shape[axis] > 1}
        return bool(non_unit_axes) and non_unit_axes <= view.pixel_axes and not non_unit_axes & view.axes_with_channels

    def import_tensor(self, tensor: Tensor, axes: Sequence[int]) -> View:
        """Return a cached view of the source `tensor`, converted from its source layout with `axes` as channels."""
        if (key := (tensor, tuple(axes))) not in self._imported_views:
            self._imported_views[key] = self.build_view(self.get_source_layout(tensor), axes)
        return self._imported_views[key]

    def build_view(self, x: Tensor, axes: Sequence[int]) -> View:
        """Convert the already built tensor `x` to NCHW with `axes` as channels, and return its view."""
        other_axes = [axis for axis in range(x.rank) if axis not in axes]
        feature_count = math.prod(x.shape[axis] for axis in axes)
        sizes, rows = [x.shape[axis] for axis in other_axes], np.arange(x.size // feature_count)
        if x.rank == 4 and list(axes) == [1]:
            nchw, pixel_map = x, PixelIndexMap.from_indices(rows.reshape(sizes))
        elif len(rows) == 1 and list(axes) == sorted(axes):
            nchw = build_merged_reshape(self.op, x, (1, feature_count, 1, 1))
            pixel_map = PixelIndexMap.identity((1, 1, 1))
        else:
            pixel_map = self.select_row_map(sizes)
            nhw_shape = pixel_map.indices.shape if pixel_map.valid.all() else (1, 1, len(rows))
            nhwc = build_merged_reshape(
                self.op, transpose_any_rank(self.op, x, [*other_axes, *axes]), (*nhw_shape, feature_count)
            )
            nchw = transpose_to_nchw(self.op, nhwc)
            nchw = nchw if pixel_map.valid.all() else self.builder.gather_pixels(nchw, pixel_map)
        tile = Tile.from_all_channels(
            self.builder.make_lazy_tensor(nchw), pixel_map.valid_pixels, rows * feature_count, np.arange(feature_count)
        )
        return View((*sizes, *(x.shape[axis] for axis in axes)), [tile]).transpose(
            invert_permutation([*other_axes, *axes])
        )

    def select_row_map(self, sizes: Sequence[int]) -> PixelIndexMap:
        """Return a map from pixels to consecutive rows, for row axes of `sizes`.

        The last two sizes above 1 become H and W. If there are fewer, the cost model selects the shape.
        """
        rows, non_unit_sizes = np.arange(math.prod(sizes)), [size for size in sizes if size > 1]
        if len(non_unit_sizes) >= 2:
            return PixelIndexMap.from_indices(rows.reshape(-1, *non_unit_sizes[-2:]))
        return PixelIndexMap.from_padded_indices(rows, self.builder.select_nhw_shape(1, len(rows), may_pad=True))

    def merge_tiles(self, view: View, axes: Sequence[int]) -> View:
        """Return `view` copied into a single storage, with `axes` as channels."""
        matrix = self.get_matrix(view, axes)
        pixel_map, features = self.select_row_map(matrix.row_shape), np.arange(matrix.feature_count)
        storage = self.builder.make_lazy_tensor(matrix.build_nchw(pixel_map, features))
        return assemble_view(matrix, [(storage, pixel_map, features)], matrix.feature_shape)

    def copy_node(self, node: Op, depth: int = 0) -> None:
        """Copy `node` with its operands in source layout. `depth` counts the enclosing recursive copies."""
        require(depth < _MAX_COPY_DEPTH, "the chain of nodes without a view is too long to copy")
        operands = [operand and self.get_source_layout(operand, depth + 1) for operand in node.slots]
        if node.type == "Transpose":
            self._source_layouts[node.output] = transpose_any_rank(
                self.op, self.get_source_layout(node.input), node.perm
            )
        else:
            self._source_layouts.update(
                zip(node.outputs, self.op.emit(node.type, operands, node.attrs, len(node.outputs)))
            )

    def get_source_layout(self, tensor: Tensor, depth: int = 0) -> Tensor:
        """Return the rewritten equivalent of `tensor` with its source shape and element order."""
        producer = tensor.producer
        if producer is None or producer not in self._region_ops:
            return Tensor(tensor.value, self.op)
        if tensor not in self._source_layouts:
            try:
                self._source_layouts[tensor] = self.build_source_layout(self.views[tensor])
            except MatchFailure:
                self.copy_node(producer, depth)
        return self._source_layouts[tensor]

    def build_source_layout(self, view: View) -> Tensor:
        """Build the tensor that `view` represents, with its source shape and element order."""
        op, shape = self.op, view.shape
        is_nchw = len(shape) == 4 and view.axes_with_channels <= {1} and not self.are_pixel_axes(view, [1])
        axes = (1,) if is_nchw else view.channel_axes
        require(view.axes_with_channels <= set(axes), "an axis is stored along both pixels and channels")
        matrix = self.get_matrix(view, axes)
        rows, features = np.arange(matrix.row_count), np.arange(matrix.feature_count)

        def build_rows(part: Array) -> Tensor:
            return matrix.build_nchw(
                PixelIndexMap.from_indices(part.reshape(matrix.find_stored_nhw_shape(part) or (1, 1, -1))), features
            )

        if is_nchw:
            return matrix.build_nchw(PixelIndexMap.from_indices(rows.reshape(matrix.row_shape)), features)
        row_groups = group_by_first_occurrence(matrix.row_class)
        has_leading_channels = all(shape[axis] == 1 for axis in matrix.row_axes if axes and axis < axes[-1])
        if has_leading_channels and np.array_equal(np.concatenate(row_groups), rows):
            nchw_tensors = [build_rows(part) for part in row_groups]
            if all(part.shape[0] == 1 for part in nchw_tensors):
                flat_tensors = [
                    op.reshape(part, (1, len(features), part.size // len(features))) for part in nchw_tensors
                ]
                return build_merged_reshape(op, op.concat(flat_tensors, 2), shape)
        channels_last = build_merged_reshape(
            op, transpose_to_nhwc(op, build_rows(rows)), matrix.row_shape + matrix.feature_shape
        )
        return transpose_any_rank(op, channels_last, invert_permutation(matrix.row_axes + matrix.feature_axes))
