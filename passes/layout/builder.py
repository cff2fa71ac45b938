"""Builds the NCHW tensors of a region, selecting shapes and alternatives with the target's cost model."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from passes.layout.lazy_tensor import LazyAffineTensor, invert_positions
from passes.layout.pixels import get_nhw_shape, rearrange_pixels, take_indices, transpose_to_nhwc
from passes.legalization.planner import Planner
from patterns import Array, Tensor

_Built = TypeVar("_Built")
_MIN_USED_PIXEL_FRACTION = 0.7  # below this, the used pixels are gathered before computing on them
_TYPICAL_CHANNEL_COUNT = 128


class PixelIndexMap(NamedTuple):
    """For each pixel of an (N, H, W) shape, the index of the item that it holds, such as a row or a source pixel.

    `valid` is false at padding positions. Those repeat a valid index, so that their values stay in range.
    """

    indices: Array  # [N, H, W]
    valid: Array  # [N, H, W]

    @classmethod
    def from_indices(cls, indices: Array) -> "PixelIndexMap":
        """Return a map of `indices`, an [N, H, W] array, without padding."""
        return cls(indices, np.ones(indices.shape, bool))

    @classmethod
    def identity(cls, shape: tuple[int, ...]) -> "PixelIndexMap":
        """Return the map of `shape` in which each pixel holds its own index."""
        return cls.from_indices(np.arange(math.prod(shape)).reshape(shape))

    @classmethod
    def from_padded_indices(cls, indices: Array, shape: tuple[int, ...]) -> "PixelIndexMap":
        """Return a map of `shape` that holds `indices` followed by padding.

        Padding comes last because slicing off the end of an axis costs less than slicing off its start.
        """
        positions = np.arange(math.prod(shape)).reshape(shape)
        return cls(indices[np.minimum(positions, len(indices) - 1)], positions < len(indices))

    def map_indices(self, values: Array) -> "PixelIndexMap":
        """Return a map of the same shape that holds `values[index]` instead of each index."""
        return PixelIndexMap(values[self.indices], self.valid)

    @property
    def valid_pixels(self) -> Array:
        """The flat indices of the pixels that are not padding."""
        return np.flatnonzero(self.valid)

    def is_identity_on(self, shape: tuple[int, ...]) -> bool:
        """Return whether the map has `shape` and each valid pixel holds its own index."""
        return self.indices.shape == shape and np.array_equal(self.indices[self.valid], self.valid_pixels)


def estimate_cost(planner: Planner, nodes: Sequence[ir.Node], limit_us: float = math.inf) -> tuple[bool, float]:
    """Return (needs the host, latency) for `nodes`. Lower is better, so full offload takes priority over latency.

    If the nodes need the host, their latency is summed only up to `limit_us`.
    """
    offloaded_cost = planner.estimate_cost(nodes)
    return (
        (False, offloaded_cost)
        if offloaded_cost < math.inf
        else (True, planner.estimate_cost(nodes, host_allowed=True, limit_us=limit_us))
    )


class LayoutBuilder:
    """Builds the nodes of one region, and caches cost comparisons and gathered tensors."""

    def __init__(self, planner: Planner) -> None:
        self.op = planner.editor.create_builder()
        self._planner = planner
        self._selection_cache = planner.selection_cache
        self._gather_cache: dict[Hashable, Tensor] = {}
        self._creation_counter = itertools.count()

    def make_lazy_tensor(
        self, base: Tensor, weights: Array | None = None, bias: Array | None = None, divisor: Tensor | None = None
    ) -> LazyAffineTensor:
        """Return `weights(base) / divisor + bias` as a lazy tensor with the next creation index."""
        return LazyAffineTensor(base, weights, bias, divisor, self.allocate_creation_index())

    def allocate_creation_index(self) -> int:
        return next(self._creation_counter)

    def make_placeholder(self, *shape: int) -> Tensor:
        """Return a float tensor of `shape` without a producer, as an input for cost estimation."""
        return Tensor(ir.Value(shape=ir.Shape(shape), type=ir.TensorType(ir.DataType.FLOAT)), self.op)

    def build_lowest_cost(self, cache_key: Hashable, *alternatives: Callable[[], _Built]) -> _Built:
        """Build the lowest-cost of `alternatives` and return its result."""
        return alternatives[self.select_lowest_cost(cache_key, *alternatives)]()

    def select_lowest_cost(self, cache_key: Hashable, *alternatives: Callable[[], object]) -> int:
        """Return the index of the lowest-cost of `alternatives`, cached under `cache_key`.

        Each alternative is called to build its nodes, which are costed and then removed.
        """
        if cache_key not in self._selection_cache:
            nodes, costs = self.op.nodes, []
            for alternative in alternatives:
                start = len(nodes)
                alternative()
                costs.append(estimate_cost(self._planner, nodes[start:]))
                while len(nodes) > start:
                    nodes.pop().resize_inputs(0)
            self._selection_cache[cache_key] = costs.index(min(costs))
        return self._selection_cache[cache_key]

    def build_pointwise_conv(self, nchw: Tensor, weights: Array, bias: Array | None = None) -> Tensor:
        """Return a 1x1 Conv that applies `weights` [out, in] and `bias` to the channels of `nchw`."""
        return self.op.Conv(nchw, weights[:, :, None, None], np.zeros(len(weights)) if bias is None else bias)

    def select_nhw_shape(self, group_count: int, token_count: int, *, may_pad: bool = False) -> tuple[int, int, int]:
        """Return the lowest-cost (N, H, W) shape for `group_count` groups of `token_count` tokens.

        Each group is one batch item or one row. With `may_pad`, the shape may have more pixels than there are tokens.
        """
        heights = [h for h in range(1, token_count + 1) if token_count % h == 0 or (may_pad and h in (2, 4, 8, 16))]
        shapes = [(group_count, h, math.ceil(token_count / h)) for h in heights if h * h <= 2 * token_count]
        if group_count > 1:
            shapes.append((1, group_count, token_count))
        shapes.sort(key=lambda shape: (math.prod(shape), -shape[1]))
        trials = (partial(self._build_typical_workload, group_count, shape) for shape in shapes)
        return shapes[self.select_lowest_cost(("nhw_shape", group_count, token_count, may_pad), *trials)]

    def _build_typical_workload(self, group_count: int, shape: tuple[int, int, int]) -> None:
        """Build the workload by which `shape` is costed: a projection, then one MatMul per group."""
        (batch, height, width), channels = shape, _TYPICAL_CHANNEL_COUNT
        nchw = self.build_pointwise_conv(
            self.make_placeholder(batch, channels, height, width), np.zeros((channels, channels), np.float32)
        )
        group_matrices = self.make_placeholder(batch, channels, group_count // batch, channels)
        self.op.MatMul(transpose_to_nhwc(self.op, nchw), transpose_to_nhwc(self.op, group_matrices))

    def select_pixel_map(self, storage: LazyAffineTensor, pixels: Array) -> PixelIndexMap:
        """Return the arrangement in which to compute on `pixels` of `storage`, as indices into `pixels`.

        The pixels keep their positions unless too much of `storage` would be unused.
        """
        distinct_count = len(np.unique(pixels))
        if distinct_count == len(pixels) >= _MIN_USED_PIXEL_FRACTION * storage.pixel_count:
            indices = invert_positions(storage.pixel_count, pixels)
            valid = pixels[indices] == np.arange(storage.pixel_count)
            return PixelIndexMap(indices.reshape(storage.nhw_shape), valid.reshape(storage.nhw_shape))
        order = np.argsort(pixels, kind="stable")
        block_shape = [len(np.unique(axis)) for axis in np.unravel_index(pixels, storage.nhw_shape)]
        is_block = math.prod(block_shape) == distinct_count == len(pixels)
        return PixelIndexMap.from_indices(
            order.reshape(block_shape if is_block else self.select_nhw_shape(1, len(pixels)))
        )

    def materialize(self, storage: LazyAffineTensor, channels: Array, pixel_map: PixelIndexMap) -> Tensor:
        """Return an NCHW tensor with `channels` of `storage` at the pixels of `pixel_map`. Results are cached."""
        is_identity = pixel_map.is_identity_on(storage.nhw_shape)
        channel_key = channels.tobytes()
        key = channel_key if is_identity else (channel_key, pixel_map.indices.tobytes(), pixel_map.indices.shape)
        if key not in storage.read_cache:
            pixel_count, (_, height, _) = pixel_map.indices.size, pixel_map.indices.shape
            # Gathering before a weight matrix lets its consumers share the gathered input, but a Conv on a tensor of
            # height 1 is slow.
            gathers_first = pixel_count < storage.pixel_count or (
                storage.has_weight_matrix and pixel_count <= 2 * storage.pixel_count and height > 1
            )
            if is_identity or (gathers_first and storage.weights is not None and channel_key not in storage.read_cache):
                storage.read_cache[key] = self._evaluate_lazy_tensor(
                    storage, channels, None if is_identity else pixel_map
                )
            else:
                storage.read_cache[key] = self.gather_pixels(
                    self.materialize(storage, channels, PixelIndexMap.identity(storage.nhw_shape)), pixel_map
                )
        return storage.read_cache[key]

    def gather_pixels(self, nchw: Tensor, pixel_map: PixelIndexMap) -> Tensor:
        """Return `nchw` with its pixels rearranged by `pixel_map`. Results are cached."""
        shape, pixel_count = pixel_map.indices.shape, math.prod(get_nhw_shape(nchw))
        is_reshape = pixel_map.indices.size == pixel_count and pixel_map.is_identity_on(shape)
        sources = np.arange(pixel_count).reshape(shape) if is_reshape else pixel_map.indices
        key = nchw, shape, sources.tobytes()
        if key not in self._gather_cache:
            self._gather_cache[key] = rearrange_pixels(self.op, nchw, sources)
        return self._gather_cache[key]

    def _evaluate_lazy_tensor(
        self, storage: LazyAffineTensor, channels: Array, pixel_map: PixelIndexMap | None
    ) -> Tensor:
        """Build the pending arithmetic of `storage` for `channels`, after gathering by `pixel_map` if it is given."""

        def apply_pixel_map(nchw: Tensor) -> Tensor:
            return nchw if pixel_map is None else self.gather_pixels(nchw, pixel_map)

        result, weights = apply_pixel_map(storage.base), None if storage.weights is None else storage.weights[channels]
        bias = np.zeros((1, 1)) if storage.bias is None else storage.bias[:, channels]
        if weights is not None and weights.ndim == 2:
            folds_bias = storage.bias is not None and len(bias) == 1 and storage.divisor is None
            result = self.build_pointwise_conv(result, weights, bias[0] if folds_bias else None)
            bias = bias * (not folds_bias)
        else:
            result = take_indices(self.op, result, 1, channels)
            if weights is not None and storage.has_channel_scale and (weights != 1).any():
                result = result * weights.reshape(1, -1, 1, 1)
        if storage.divisor is not None:
            result = result / apply_pixel_map(storage.divisor)
        if len(bias) > 1 and pixel_map is not None:
            bias = bias[pixel_map.indices.ravel()]
        return result + reshape_constant_to_nchw(bias, get_nhw_shape(result)) if bias.any() else result


def reshape_constant_to_nchw(values: Array, nhw_shape: tuple[int, ...]) -> Array:
    """Return `values` [1 or pixels, 1 or channels] as an NCHW array that broadcasts against `nhw_shape`.

    Where the values repeat, either the batch axis or all of N, H and W are reduced to size 1.
    """
    if len(values) == 1 or (values == values[:1]).all():
        return values[:1].reshape(1, -1, 1, 1)
    nchw = values.reshape(*nhw_shape, -1).transpose(0, 3, 1, 2)
    return nchw[:1] if (nchw == nchw[:1]).all() else nchw
