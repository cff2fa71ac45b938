"""Lowers AffineGrid to a MatMul with the identity grid."""

import numpy as np

from patterns import Array, Builder, Op, Tensor, const, lowering, require, var
from patterns.ops import AffineGrid


@lowering(AffineGrid(var.theta, const.size).named("node"))
def affine_grid_as_matmul(op: Builder, theta: Tensor, size: Array, node: Op) -> Tensor:
    """Replace AffineGrid by `theta @ (x, y, 1)` for the center of every pixel."""
    batch, _, *sizes = size.tolist()
    require(min(sizes) > node.align_corners, "a spatial axis is empty, or has one pixel while align_corners is set")
    centers = [(2 * np.arange(size) + 1 - size) / (size - node.align_corners) for size in sizes]
    identity_grid = np.stack([*np.meshgrid(*centers, indexing="ij")[::-1], np.ones(sizes)]).reshape(len(sizes) + 1, -1)
    return op.reshape(op.transpose(theta @ identity_grid, (0, 2, 1)), (batch, *sizes, len(sizes)))
