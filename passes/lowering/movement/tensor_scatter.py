"""Lowering of TensorScatter, which writes new keys or values into a cache."""

import numpy as np

from patterns import Array, Builder, Op, Tensor, const, lowering, require, var
from patterns.ops import TensorScatter


@lowering(TensorScatter(var.cache, var.update, const.starts.default(0)).named("node"))
def tensor_scatter_as_scatter_nd(op: Builder, cache: Tensor, update: Tensor, starts: Array, node: Op) -> Tensor:
    """Replace a TensorScatter with constant write indices by a ScatterND with the coordinates of each updated row."""
    axis = node.axis % cache.rank
    coordinates = np.indices(update.shape[: axis + 1])
    coordinates[axis] += np.reshape(starts, (-1, *[1] * axis))
    if node.mode == "circular":
        coordinates[axis] %= cache.dim(axis)
    require(
        ((coordinates[axis] >= 0) & (coordinates[axis] < cache.dim(axis))).all(), "a write index is outside the cache"
    )
    return op.ScatterND(cache, np.moveaxis(coordinates, 0, -1), update)
