"""Layout handlers for elementwise operators: one operand sets the layout, and the others are aligned with it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from passes.layout.builder import PixelIndexMap, reshape_constant_to_nchw
from passes.layout.operators.residual import rewrite_residual_add
from passes.layout.rewriter import RegionRewriter
from passes.layout.view import Tile, View, compute_strides, find_varying_axes, group_by_label, unravel_positions
from passes.shared.coefficients import get_coefficients
from passes.shared.elementwise import get_data_operands
from passes.shared.masks import MASK_ARITHMETIC
from passes.shared.shapes import pad_to_rank
from patterns import Array, MatchFailure, Op, Tensor, require


def rewrite_batch_norm(rewriter: RegionRewriter, node: Op) -> View:
    """Return the input view of `node` with the BatchNormalization pending as a scale and bias."""
    require(not node.training_mode, "training_mode must be 0")
    return apply_affine(rewriter, rewriter.get_view(node.input), *get_coefficients(node))


def rewrite_elementwise(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of the elementwise `node`: a pending affine transform, or one copy of it per tile."""
    variables = [operand for operand in node.inputs if not operand.is_constant]
    with suppress(MatchFailure):
        if node.type == "Neg":
            return apply_affine(rewriter, rewriter.get_view(node.input), np.array(-1.0), np.array(0.0))
        is_linear = node.type in ("Add", "Sub", "Mul") or (node.type == "Div" and not node.input.is_constant)
        if is_linear and len(variables) == 1:
            return apply_affine(rewriter, rewriter.get_view(variables[0]), *get_coefficients(node))
    variables = [operand for operand in variables if not _is_attention_mask(operand)] or variables
    reference = _select_reference_view(rewriter, node, variables)
    with suppress(MatchFailure):
        if node.type == "Add" and len(variables) == 2:
            return rewrite_residual_add(rewriter, node, reference)
    tiles = []
    for tile, rows, columns in (
        _split_separable_tiles(rewriter, reference, variables) if len(variables) > 1 else reference.tile_coordinates
    ):
        order = np.argsort(tile.channels, kind="stable")
        tile, columns = tile.select_columns(order, tile.columns[order]), columns[order]
        pixel_map = rewriter.builder.select_pixel_map(tile.storage, tile.pixels)
        operands = [
            rewriter.builder.materialize(tile.storage, tile.channels, pixel_map.map_indices(tile.pixels))
            if rewriter.views.get(operand) is reference
            else _align_operand(rewriter, operand, reference, pixel_map, rows, columns)
            for operand in get_data_operands(node)
        ]
        result = rewriter.op.like(node, *operands)
        require(
            result.shape == (len(pixel_map.indices), len(columns), *pixel_map.indices.shape[1:]),
            "the result is smaller than the tile and would need broadcasting",
        )
        row_offsets = tile.rows[pixel_map.indices[pixel_map.valid]]
        tiles.append(
            Tile.from_all_channels(
                rewriter.builder.make_lazy_tensor(result), pixel_map.valid_pixels, row_offsets, tile.columns
            )
        )
    return View(reference.shape, tiles)


def _is_attention_mask(operand: Tensor) -> bool:
    """Return whether `operand` is a mask, which is aligned with the scores and does not affect their layout."""
    return operand.producer is not None and MASK_ARITHMETIC.get(operand.producer.node) is not None


def _select_reference_view(rewriter: RegionRewriter, node: Op, variables: list[Tensor]) -> View:
    """Return the view whose layout the result of `node` takes, given its non-constant operands `variables`.

    Among views with the fewest tiles this is the oldest (the residual stream), or with `adopt_window_order` the newest
    (the latest window order).
    """
    full_size_views = []
    for operand in variables:
        with suppress(MatchFailure):
            if operand.shape == node.output.shape:
                full_size_views.append(rewriter.get_view(operand))
    if not full_size_views:
        views = _collect_views(rewriter, variables, node.output.rank)
        key_axes = {node.output.rank - 1} if len(variables) < len(node.inputs) else set()
        return _broadcast_reference_view(views, node.output.shape, key_axes)
    full_size_views = [
        view for view in full_size_views if not view.axes_with_channels & view.pixel_axes
    ] or full_size_views
    candidates = [
        rewriter.views[operand]
        for operand in variables
        if rewriter.views.get(operand) in full_size_views and rewriter.is_produced_in_region(operand)
    ] or full_size_views
    if len({view.tiles[0].storage.nhw_shape for view in candidates}) > 1:
        rewriter.record_window_order(max(candidates, key=lambda view: view.creation_index))
    min_tile_count = min(len(view.tiles) for view in candidates)
    select = max if rewriter.adopt_window_order else min
    return select(
        (view for view in candidates if len(view.tiles) == min_tile_count), key=lambda view: view.creation_index
    )


def _collect_views(rewriter: RegionRewriter, operands: list[Tensor], rank: int) -> list[View]:
    """Return the views of those `operands` that have one, with their shapes padded to `rank`."""
    views = []
    for operand in operands:
        with suppress(MatchFailure):
            views.append(rewriter.get_view(operand).reshape(pad_to_rank(operand.shape, rank)))
    return views


def _broadcast_reference_view(views: list[View], shape: tuple[int, ...], key_axes: set[int]) -> View:
    """Return a view of `shape` for a result that is larger than every operand.

    It has the pixels of the largest of `views` and the channel axes of all of them. The `key_axes`, along which
    a mask or a constant varies, become channels too.
    """
    require(views, "no operand has a view yet")
    view = max(views, key=lambda view: sum(len(tile.rows) for tile in view.tiles))
    for axis in sorted({axis for other in views for axis in other.channel_axes} | key_axes):
        if view.shape[axis] == 1:
            view = view.take(axis, np.zeros(shape[axis], int))
    return view.broadcast(shape)


def _split_separable_tiles(
    rewriter: RegionRewriter, view: View, operands: list[Tensor]
) -> list[tuple[Tile, Array, Array]]:
    """Return the tiles of `view` with their coordinates, split so that no axis varies along both rows and columns.

    Tiles are also split by head where one of `operands` has one value per pixel and head, in a separate tensor per
    head.
    """
    head_axes: set[int] = set()
    for other in _collect_views(rewriter, operands, len(view.shape)):
        if all(len(tile.columns) == 1 for tile in other.tiles):
            head_axes |= {axis for axis, size in enumerate(other.shape) if size > 1}
    result = []
    for tile, rows, columns in view.tile_coordinates:
        shared_axes = sorted((find_varying_axes(rows) | head_axes) & find_varying_axes(columns))
        for _, column_indices in group_by_label(columns[:, shared_axes] @ compute_strides(view.shape)[shared_axes]):
            result.append(
                (tile.select_columns(column_indices, tile.columns[column_indices]), rows, columns[column_indices])
            )
    return result


def _compute_broadcast_strides(shape: tuple[int, ...], rank: int) -> Array:
    """Return the strides of an operand of `shape` along the axes of a broadcast result of `rank`."""
    padded = pad_to_rank(shape, rank)
    result: Array = compute_strides(padded) * (np.array(padded) > 1)
    return result


def _collapse_if_uniform(indices: Array) -> Array:
    """Return only the first of `indices` if all are equal, and otherwise all of them."""
    return indices[:1] if (indices == indices[0]).all() else indices


def _gather_constant(array: Array, rows: Array, columns: Array) -> Array:
    """Return the broadcast `array` at the tile coordinates `rows` and `columns`, as [1 or rows, 1 or columns]."""
    axis_strides = _compute_broadcast_strides(array.shape, rows.shape[1])
    row_offsets = _collapse_if_uniform(rows @ axis_strides)
    column_offsets = _collapse_if_uniform(columns @ axis_strides)
    return np.asarray(np.take(array, row_offsets[:, None] + column_offsets))


def _align_operand(
    rewriter: RegionRewriter, operand: Tensor, reference: View, pixel_map: PixelIndexMap, rows: Array, columns: Array
) -> Tensor:
    """Return `operand` as an NCHW tensor that broadcasts against one tile of `reference`.

    `rows` and `columns` are the tile's coordinates, and `pixel_map` gives the index into `rows` at each pixel.
    """
    if operand.is_constant:
        values = _gather_constant(operand.array, rows, columns)
        if values.size == 1:
            return rewriter.op.constant(values.reshape(()))
        pixel_values = values if len(values) == 1 else values[pixel_map.indices.ravel()]
        return rewriter.op.constant(reshape_constant_to_nchw(pixel_values, pixel_map.indices.shape))
    axis_strides = _compute_broadcast_strides(operand.shape, len(reference.shape))
    rows, columns = (unravel_positions(coordinates @ axis_strides, operand.shape) for coordinates in (rows, columns))
    axes = find_varying_axes(columns)
    with suppress(MatchFailure):
        axes |= set(rewriter.get_view(operand).channel_axes) - find_varying_axes(rows)
    matrix = rewriter.get_matrix(rewriter.get_view_with_channels(operand, sorted(axes)), sorted(axes))
    row_map = pixel_map.map_indices((rows + columns[0]) @ matrix.row_strides)
    features = (columns + rows[0]) @ matrix.feature_strides
    for broadcast_slice in (slice(None), slice(1), slice(1)), (slice(1), slice(1), slice(1)):
        if (row_map.indices == row_map.indices[broadcast_slice]).all():
            row_map = PixelIndexMap.from_indices(row_map.indices[broadcast_slice])
    return matrix.build_nchw(row_map, _collapse_if_uniform(features))


def apply_affine(rewriter: RegionRewriter, view: View, scale: Array, bias: Array) -> View:
    """Return `view * scale + bias` without building nodes, so that both can fold into weights later.

    `scale` may vary by channel only. `bias` may be any constant.
    """
    tiles = []
    for tile, rows, columns in view.tile_coordinates:
        scales, biases = _gather_constant(scale, rows, columns), _gather_constant(bias, rows, columns)
        require(len(scales) == 1, "the scale differs between pixels")
        require(len(np.unique(tile.channels)) == len(columns), "a channel is repeated")
        require(len(biases) == 1 or len(np.unique(tile.pixels)) == len(rows), "a pixel is repeated")
        storage = tile.storage.scale_channels(tile.channels, scales[0]) if (scales != 1).any() else tile.storage
        tiles.append(
            replace(tile, storage=storage.add_bias(tile.pixels, tile.channels, biases) if biases.any() else storage)
        )
    return View(view.shape, tiles)
