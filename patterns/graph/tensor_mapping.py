"""How a tensor that a rewrite creates corresponds to a tensor of the graph before that rewrite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from patterns.graph.annotations import Annotation

_MAPPINGS = Annotation[dict[str, "TensorMapping"]]("tensor_mappings")


@dataclass(frozen=True)
class IndexMap:
    """The flat source index of each element of a tensor, as the sum of `offsets`, which broadcast to its shape.

    `is_mapped` broadcasts to the same shape, and is false at padding positions, which have no source element.
    """

    offsets: tuple[NDArray[Any], ...]
    is_mapped: NDArray[Any] | None = None

    @staticmethod
    def from_permutation(source_shape: Sequence[int], permutation: Sequence[int]) -> IndexMap:
        """Return the index map of `Transpose(source, perm=permutation)`."""
        offsets = [np.arange(source_shape[axis]) * math.prod(source_shape[axis + 1 :]) for axis in permutation]
        return IndexMap(np.ix_(*offsets))


@dataclass(frozen=True)
class TensorMapping:
    """A tensor as `channel_matrix @ source[index_map] * scale`, in any float type. An absent part is the identity."""

    source: str  # a tensor name, which may have a mapping of its own
    index_map: IndexMap | None = None
    scale: NDArray[Any] | None = None  # per channel, in a shape that broadcasts to the mapped tensor
    channel_matrix: NDArray[Any] | None = None  # a change of basis along axis 1

    def apply(self, source: NDArray[Any]) -> NDArray[Any]:
        """Return the values of the mapped tensor, given those of `source`. Padding positions are masked."""
        values = source if self.index_map is None else np.take(source, sum(self.index_map.offsets))
        if self.channel_matrix is not None:
            values = np.moveaxis(np.moveaxis(values, 1, -1) @ self.channel_matrix.T, -1, 1)
        if self.scale is not None:
            values = values * self.scale
        if self.index_map is not None and self.index_map.is_mapped is not None:
            values = np.ma.masked_array(values, np.broadcast_to(~self.index_map.is_mapped, values.shape))
        return values


def get_tensor_mappings(model: ir.Model) -> dict[str, TensorMapping]:
    """Return the mappings that rewrites of `model` have recorded, by the name of the mapped tensor."""
    mappings: dict[str, TensorMapping] = _MAPPINGS.set_default(model.graph, {})
    return mappings


def clear_tensor_mappings(model: ir.Model) -> None:
    """Remove the mappings of an earlier compilation from `model`, but not from the model that it is a clone of."""
    _MAPPINGS.remove(model.graph)
