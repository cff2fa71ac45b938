"""Layout handlers for normalizations, Softmax and reductions. The reduced axes map to C, to (H, W), or to all three."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from passes.layout.builder import LayoutBuilder, PixelIndexMap
from passes.layout.dct_rotation import is_rotated, normalize_rotated
from passes.layout.lazy_tensor import LazyAffineTensor
from passes.layout.matrix import MatrixView, assemble_view, map_window_rows
from passes.layout.operators.elementwise import apply_affine
from passes.layout.pixels import reshape_pixels, transpose_to_nchw, transpose_to_nhwc
from passes.layout.rewriter import RegionRewriter
from passes.layout.view import Tile, View, concatenate_views, group_by_label
from patterns import Array, MatchFailure, Op, Tensor, require
from patterns.graph.annotations import Annotation

# Metadata key on a Softmax's Exp: an [N, H, W] mask, true at padding positions, whose results are unused.
PADDING_MASK = Annotation[Array]("padding_mask")
_CHANNEL_AXES, _SPATIAL_AXES, _NON_BATCH_AXES = (1,), (2, 3), (1, 2, 3)
_MAX_PROJECTION_CHANNELS = 2048
_MAX_UNROLLED_AXIS_SIZE = 4
_BINARY_OP_BY_REDUCTION = {"ReduceSum": "Add", "ReduceMean": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
# Takes an NCHW tensor and one of the axis tuples above.
AxisComputation = Callable[[Tensor, tuple[int, ...]], LazyAffineTensor]


def _compute_along_axes(
    rewriter: RegionRewriter, x: Tensor, axes: Sequence[int], compute: AxisComputation, *, is_reduction: bool = False
) -> View:
    """Return the view of `compute` applied to `x` along `axes`, which become size 1 if `is_reduction`."""
    with suppress(MatchFailure):
        if rewriter.are_pixel_axes(rewriter.get_view(x), axes):
            return _compute_along_spatial_axes(rewriter, rewriter.get_view(x), axes, compute, is_reduction)
    return _compute_along_channels(rewriter, x, axes, compute, is_reduction)


def _compute_along_channels(
    rewriter: RegionRewriter, x: Tensor, axes: Sequence[int], compute: AxisComputation, is_reduction: bool
) -> View:
    """Return the view of `compute` applied to `x` with `axes` stored as channels."""
    matrix, parts = rewriter.get_matrix(rewriter.get_view_with_channels(x, axes), axes), []
    for pixel_map in matrix.iter_pixel_maps():
        features = matrix.get_stored_feature_order(pixel_map.indices.flat[0])
        storage = compute(matrix.build_nchw(pixel_map, features), _CHANNEL_AXES)
        if storage.divisor is not None and not pixel_map.valid.all() and (exponentials := storage.base.producer):
            PADDING_MASK.set(exponentials.node, ~pixel_map.valid)
        parts.append((storage, pixel_map, np.zeros(1, int) if is_reduction else features))
    return assemble_view(matrix, parts, [1] * len(axes) if is_reduction else matrix.feature_shape)


def _compute_along_spatial_axes(
    rewriter: RegionRewriter, view: View, axes: Sequence[int], compute: AxisComputation, is_reduction: bool
) -> View:
    """Return the view of `compute` applied to `view` with `axes` stored as H and W."""
    matrix, parts = rewriter.get_matrix(view, view.channel_axes), []
    reduced_axes = [matrix.row_axes.index(axis) for axis in axes]
    row_indices = np.moveaxis(
        np.arange(matrix.row_count).reshape(matrix.row_shape), reduced_axes, range(-len(reduced_axes), 0)
    )
    windows = row_indices.reshape(-1, np.prod(row_indices.shape[-len(reduced_axes) :]))
    for _, selected in group_by_label(matrix.row_class[windows[:, 0]]):
        order, pixel_map = matrix.arrange_windows(windows[selected], may_pad=False)
        row_map = map_window_rows(windows[selected][order], pixel_map)
        features = matrix.get_stored_feature_order(windows[selected[0], 0])
        nchw = matrix.build_nchw(row_map, features)
        if nchw.shape[0] != len(selected):
            row_map = PixelIndexMap.from_indices(row_map.indices.reshape(len(selected), 1, -1))
            nchw = reshape_pixels(rewriter.op, nchw, row_map.indices.shape)
        output_map = PixelIndexMap.from_indices(selected[order]) if is_reduction else row_map
        parts.append((compute(nchw, _SPATIAL_AXES), output_map, features))
    if not is_reduction:
        return assemble_view(matrix, parts, matrix.feature_shape)
    tiles = [
        Tile.from_all_channels(storage, pixel_map.valid_pixels, pixel_map.indices * matrix.feature_count, features)
        for storage, pixel_map, features in parts
    ]
    row_shape = tuple(1 if axis in axes else view.shape[axis] for axis in matrix.row_axes)
    return View(row_shape + matrix.feature_shape, tiles).transpose(
        np.argsort(matrix.row_axes + matrix.feature_axes).tolist()
    )


def _compute_unrolled(
    rewriter: RegionRewriter, view: View, axis: int, compute: Callable[[list[Tensor]], list[LazyAffineTensor]]
) -> View:
    """Return the view of the elementwise `compute` applied to one NCHW tensor per index of `axis`.

    This suits a short axis, such as one that stacks a few branches.
    """
    feature_axes = [other for other in view.channel_axes if other != axis]
    require(
        feature_axes and view.shape[axis] <= _MAX_UNROLLED_AXIS_SIZE,
        "the axis is too long to unroll, or is the only channel axis",
    )
    parts = [rewriter.get_matrix(view.take(axis, np.array([index])), feature_axes) for index in range(view.shape[axis])]
    results = []
    for pixel_map in parts[0].iter_pixel_maps():
        features = parts[0].get_stored_feature_order(pixel_map.indices.flat[0])
        outputs = compute([part.build_nchw(pixel_map, features) for part in parts])
        results.append([(storage, pixel_map, features) for storage in outputs])
    return concatenate_views(
        [assemble_view(parts[0], output_parts, parts[0].feature_shape) for output_parts in zip(*results)], axis
    )


def _compute_along_all_axes(rewriter: RegionRewriter, view: View, compute: AxisComputation) -> View:
    """Return the view of `compute` applied across all elements of `view`, which must fill a single storage."""
    tile = view.tiles[0]
    batch, height, width = tile.storage.nhw_shape
    fills_storage = len(np.unique(tile.pixels)) == len(tile.pixels) == tile.storage.pixel_count
    require(
        len(view.tiles) == 1 and fills_storage and tile.storage.pixel_count > 1,
        "the view does not cover exactly one NCHW tensor",
    )
    all_pixels = PixelIndexMap.from_indices(np.arange(tile.storage.pixel_count).reshape(1, batch * height, width))
    storage = compute(rewriter.builder.materialize(tile.storage, tile.channels, all_pixels), _NON_BATCH_AXES)
    return View(view.shape, [Tile.from_all_channels(storage, tile.pixels, tile.rows, tile.columns)])


def _build_sum(
    builder: LayoutBuilder, nchw: Tensor, axes: tuple[int, ...], weight: float = 1.0, bias: float = 0.0
) -> Tensor:
    """Return `weight * sum(nchw, axes) + bias`, as a ReduceMean or, where it costs less, a 1x1 Conv."""
    op, channel_count = builder.op, nchw.shape[1]

    def build_reduce_mean() -> Tensor:
        scale = weight * np.prod([nchw.shape[axis] for axis in axes])
        result = op.ReduceMean(nchw, axes)
        result = result if np.isclose(scale, 1, rtol=1e-12) else result * float(scale)
        return result + bias if bias else result

    def build_conv() -> Tensor:
        return builder.build_pointwise_conv(nchw, np.full((1, channel_count), weight), np.array([bias]))

    if axes == _NON_BATCH_AXES:
        channel_mean = _build_sum(builder, nchw, _CHANNEL_AXES, 1 / channel_count)
        return _build_sum(builder, channel_mean, _SPATIAL_AXES, weight * channel_count, bias)
    if axes == _SPATIAL_AXES:
        return build_reduce_mean()
    return builder.build_lowest_cost(("sum", nchw.shape), build_conv, build_reduce_mean)


def rewrite_reduction(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of the reduction `node`."""
    op, builder = rewriter.op, rewriter.builder

    def build_reduction(nchw: Tensor, axes: tuple[int, ...]) -> LazyAffineTensor:
        if node.type in ("ReduceMean", "ReduceSum"):
            weight = node.output.size / node.input.size if node.type == "ReduceMean" else 1.0
            return builder.make_lazy_tensor(_build_sum(builder, nchw, axes, weight))
        if node.type == "ReduceL2":
            return builder.make_lazy_tensor(op.Sqrt(_build_sum(builder, op.Pow(nchw, 2.0), axes)))
        return builder.make_lazy_tensor(op.like(node, nchw, axes=axes, keepdims=1))

    def combine_parts(parts: list[Tensor]) -> list[LazyAffineTensor]:
        scales = np.full(parts[0].dim(1), 1 / len(parts)) if node.type == "ReduceMean" else None
        return [
            builder.make_lazy_tensor(functools.reduce(getattr(op, _BINARY_OP_BY_REDUCTION[node.type]), parts), scales)
        ]

    require(node.axes, "axes must not be empty")
    with suppress(MatchFailure):
        if node.type in _BINARY_OP_BY_REDUCTION and len(node.axes) == 1:
            view = _compute_unrolled(rewriter, rewriter.get_view(node.input), node.axes[0], combine_parts)
            return view.reshape(node.output.shape)
    reduced = _compute_along_axes(rewriter, node.input, node.axes, build_reduction, is_reduction=True)
    return reduced.reshape(node.output.shape)


def rewrite_softmax(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of the Softmax `node`.

    The division stays pending, because the following product with the attention values is smaller than the scores.
    """
    op, builder = rewriter.op, rewriter.builder

    def build_softmax(nchw: Tensor, axes: tuple[int, ...]) -> LazyAffineTensor:
        def build_decomposed() -> LazyAffineTensor:
            exponentials = op.Exp(nchw - op.ReduceMax(nchw, axes))
            total = _build_sum(builder, exponentials, axes)
            if axes == _SPATIAL_AXES:
                return builder.make_lazy_tensor(exponentials / total)
            return builder.make_lazy_tensor(exponentials, divisor=total)

        def build_native() -> LazyAffineTensor:
            return builder.make_lazy_tensor(transpose_to_nchw(op, op.Softmax(transpose_to_nhwc(op, nchw), axis=3)))

        if axes == _SPATIAL_AXES:
            return build_decomposed()
        return builder.build_lowest_cost(("softmax", nchw.shape), build_decomposed, build_native)

    def build_sigmoid_pair(parts: list[Tensor]) -> list[LazyAffineTensor]:
        return [builder.make_lazy_tensor(op.Sigmoid(part - other)) for part, other in (parts, parts[::-1])]

    with suppress(MatchFailure):
        if node.input.dim(node.axis) == 2:
            return _compute_unrolled(rewriter, rewriter.get_view(node.input), node.axis, build_sigmoid_pair)
    return _compute_along_axes(rewriter, node.input, [node.axis], build_softmax)


def rewrite_layer_norm(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of a LayerNorm or RMSNorm `node`, with its scale and bias pending for folding."""
    require(len(node.outputs) == 1, "the Mean and InvStdDev outputs must be absent")
    scale, bias = node.inputs[1].array, node.inputs[2].array if len(node.inputs) > 2 else np.zeros(())
    view = _normalize_input(rewriter, node, range(node.axis, node.input.rank))
    return apply_affine(rewriter, view, scale.astype(np.float64), bias.astype(np.float64))


def rewrite_instance_norm(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of an InstanceNorm `node`, or of a one-group GroupNorm, which includes the channels."""
    is_grouped = node.type == "GroupNormalization"
    require(not is_grouped or node.num_groups == 1, "num_groups must be 1")
    parameter_shape = (-1, *[1] * (node.input.rank - 2))
    scale, bias = (operand.array.astype(np.float64).reshape(parameter_shape) for operand in node.inputs[1:])
    return apply_affine(
        rewriter, _normalize_input(rewriter, node, range(1 if is_grouped else 2, node.input.rank)), scale, bias
    )


def _normalize_residual_stream(rewriter: RegionRewriter, matrix: MatrixView, node: Op) -> View:
    """Return `matrix` normalized as by `node`, without scale and bias. `matrix` must be DCT-rotated."""
    parts = []
    for pixel_map in matrix.iter_pixel_maps():
        tile, pixels = matrix.find_single_tile(pixel_map) or (None, pixel_map)
        if (
            tile is None
            or not is_rotated(tile.storage)
            or not np.array_equal(np.sort(tile.channels), np.arange(tile.storage.channel_count))
        ):
            raise MatchFailure("the input is not a DCT-rotated residual stream")
        nchw = rewriter.builder.gather_pixels(tile.storage.base, pixels)
        storage = normalize_rotated(
            rewriter.builder, nchw, node.epsilon, subtracts_mean=node.type != "RMSNormalization"
        )
        parts.append((storage, pixel_map, np.argsort(tile.channels)))
    return assemble_view(matrix, parts, matrix.feature_shape)


def _normalize_input(rewriter: RegionRewriter, node: Op, axes: Sequence[int]) -> View:
    """Return the input of `node` normalized along `axes`, without scale and bias, by the lowest-cost alternative."""
    op, builder, subtracts_mean = rewriter.op, rewriter.builder, node.type != "RMSNormalization"

    def build_normalization(nchw: Tensor, nchw_axes: tuple[int, ...]) -> LazyAffineTensor:
        count = math.prod(nchw.shape[axis] for axis in nchw_axes)

        def divide_by_rms(centered: Tensor) -> Tensor:
            return centered / op.Sqrt(_build_sum(builder, op.Pow(centered, 2.0), nchw_axes, 1 / count, node.epsilon))

        def build_decomposed() -> Tensor:
            return divide_by_rms(nchw - _build_sum(builder, nchw, nchw_axes, 1 / count) if subtracts_mean else nchw)

        def build_with_centering_conv() -> Tensor:
            return divide_by_rms(builder.build_pointwise_conv(nchw, np.eye(count) - 1 / count))

        def build_native() -> Tensor:
            nhwc, ones = transpose_to_nhwc(op, nchw), np.ones(count)
            if subtracts_mean:
                return transpose_to_nchw(op, op.LayerNormalization(nhwc, ones, 0 * ones, epsilon=node.epsilon))
            return transpose_to_nchw(op, op.RMSNormalization(nhwc, ones, epsilon=node.epsilon))

        if nchw_axes != _CHANNEL_AXES:
            return builder.make_lazy_tensor(build_decomposed())
        alternatives = [
            build_decomposed,
            build_native,
            *[build_with_centering_conv] * (subtracts_mean and count <= _MAX_PROJECTION_CHANNELS),
        ]
        return builder.make_lazy_tensor(builder.build_lowest_cost(("norm", subtracts_mean, nchw.shape), *alternatives))

    with suppress(MatchFailure):
        return _normalize_residual_stream(rewriter, rewriter.get_matrix(rewriter.get_view(node.input), axes), node)
    with suppress(MatchFailure):
        if math.prod(node.input.shape[axis] for axis in axes) == node.input.size:
            return _compute_along_all_axes(rewriter, rewriter.get_view(node.input), build_normalization)
    return _compute_along_axes(rewriter, node.input, axes, build_normalization)
