"""Maps the NCHW tensors of a rewritten region to the source tensors that they hold, so that both can be compared."""

import numpy as np

from passes.layout.dct_rotation import get_dct_matrix, is_rotated
from passes.layout.view import Tile, View
from patterns import Builder, Tensor
from patterns.graph.tensor_mapping import IndexMap, TensorMapping


def record_tensor_mappings(builder: Builder, views: dict[Tensor, View]) -> None:
    """Record a mapping for each NCHW tensor in `views` that holds source elements with no pending arithmetic."""
    for source, view in views.items():
        for tile in view.tiles:
            if tile.storage.base.value not in builder.mappings and _is_materialized(tile):
                matrix = get_dct_matrix(len(tile.columns)) if is_rotated(tile.storage) else None
                mapping = TensorMapping(source.name, _build_index_map(tile), channel_matrix=matrix)
                builder.record_mapping(tile.storage.base, mapping)


def _build_index_map(tile: Tile) -> IndexMap:
    batch, channels, height, width = tile.storage.base.shape
    row_offsets, is_mapped = np.zeros((batch, 1, height, width), np.int64), np.zeros((batch, 1, height, width), bool)
    row_offsets.flat[tile.pixels], is_mapped.flat[tile.pixels] = tile.rows, True
    channel_offsets = tile.columns[np.argsort(tile.channels)].reshape(1, channels, 1, 1)
    return IndexMap((row_offsets, channel_offsets), None if is_mapped.all() else is_mapped)


def _is_materialized(tile: Tile) -> bool:
    storage = tile.storage
    has_weights = storage.has_weight_matrix or storage.has_channel_scale
    is_identity = not has_weights and storage.bias is None and storage.divisor is None
    has_all_channels = np.array_equal(np.sort(tile.channels), np.arange(storage.channel_count))
    return (is_identity or is_rotated(storage)) and has_all_channels
