"""Layout handlers for matrix products: a 1x1 Conv for constant weights, and one MatMul per head otherwise."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from passes.layout.builder import PixelIndexMap
from passes.layout.lazy_tensor import LazyAffineTensor
from passes.layout.matrix import MatrixView, assemble_view, map_window_rows
from passes.layout.operators.elementwise import apply_affine
from passes.layout.pixels import build_merged_reshape, transpose_to_nchw, transpose_to_nhwc
from passes.layout.rewriter import RegionRewriter
from passes.layout.view import Tile, View, group_by_first_occurrence
from passes.shared.window import get_window
from patterns import Array, MatchFailure, Op, Tensor, require
from patterns.semantics.schemas import BROADCASTING, POINTWISE, RESHAPES

_MAX_LOOKAHEAD_NODES = 6
_MAX_MATRIX_CHANNELS = 2048
_MAX_STACKED_HEAD_TOKENS = 64
_MAX_STACKED_BATCH_SIZE = 16


def is_pointwise_conv(node: Op) -> bool:
    """Return whether the Conv `node` is 1x1 with stride 1, one group, no padding and constant weights."""
    pads = node.attrs.get("pads")  # None if the pads depend on an unknown size
    is_one_by_one = set(node.kernel_shape or ()) == set(node.strides or ()) == {1} and not any(pads or [1])
    return is_one_by_one and node.group == 1 and all(operand.is_constant for operand in node.inputs[1:])


def is_vector_conv(node: Op) -> bool:
    """Return whether the Conv `node` filters a single vector, as efficient channel attention does after pooling."""
    if not all(tensor.is_static for tensor in (node.input, node.output)) or node.input.rank != 4:
        return False
    is_vector = all(tensor.size == tensor.dim(-1) <= _MAX_MATRIX_CHANNELS for tensor in (node.input, node.output))
    return is_vector and node.kernel_shape[0] == 1 and all(operand.is_constant for operand in node.inputs[1:])


def rewrite_conv(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of a pointwise Conv `node`, or of a vector Conv where a banded matrix costs less."""
    weights, *bias = (operand.array for operand in node.inputs[1:])
    if is_pointwise_conv(node):
        return _apply_linear(rewriter, node.input, 1, weights.reshape(weights.shape[:2]), *bias)
    height_axis, width_axis = get_window(node)
    banded_matrix = (
        (width_axis.taps[..., None] == np.arange(width_axis.size)).swapaxes(1, 2)
        @ weights.ravel()
        * height_axis.in_bounds.item()
    )
    op, placeholder = rewriter.op, rewriter.builder.make_placeholder(1, width_axis.size, 1, 1)

    def build_row_conv() -> Tensor:
        return op.reshape(op.like(node, op.reshape(placeholder, node.input.shape)), (1, -1, 1, 1))

    def build_banded_conv() -> Tensor:
        return rewriter.builder.build_pointwise_conv(placeholder, banded_matrix)

    selected_index = rewriter.builder.select_lowest_cost(("band", width_axis), build_row_conv, build_banded_conv)
    require(selected_index == 1, "the 1-D Conv costs no more than the banded matrix")
    return _apply_linear(
        rewriter, node.input, 3, banded_matrix, *(np.repeat(values, width_axis.output_size) for values in bias)
    )


def rewrite_gemm(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of the Gemm `node`, whose weights and bias must be constant."""
    require(not node.transA, "transA must be 0")
    weights, *bias = (operand.array for operand in node.inputs[1:])
    view = _apply_linear(rewriter, node.input, 1, weights if node.transB else weights.T)
    return apply_affine(
        rewriter, view, np.array(node.alpha), node.beta * bias[0].astype(np.float64) if bias else np.zeros(())
    )


def _apply_linear(rewriter: RegionRewriter, x: Tensor, axis: int, weights: Array, bias: Array | None = None) -> View:
    """Return the view of `weights` [out, in] and `bias` applied along `axis` of `x`."""
    with suppress(MatchFailure):
        return _apply_linear_across_heads(rewriter, rewriter.get_view(x), axis, weights, bias)
    return _apply_weights(
        rewriter, rewriter.get_matrix(rewriter.get_view_with_channels(x, [axis]), [axis]), weights, bias, [len(weights)]
    )


def _apply_linear_across_heads(
    rewriter: RegionRewriter, view: View, axis: int, weights: Array, bias: Array | None
) -> View:
    """Return the view of `weights` and `bias` applied along the head `axis` of `view`.

    One matrix covers the channels of all heads, and combines each channel with the same channel of the other heads.
    """
    axes = (axis, *view.channel_axes)
    channel_shape = [view.shape[other] for other in view.channel_axes]
    head_channel_count = math.prod(channel_shape)
    require(
        axis not in view.axes_with_channels and 1 < head_channel_count <= _MAX_MATRIX_CHANNELS // max(weights.shape),
        "the axis does not index heads, or the combined matrix is too large",
    )
    repeated_bias = None if bias is None else np.repeat(bias, head_channel_count)
    return _apply_weights(
        rewriter,
        rewriter.get_matrix(view, axes),
        np.kron(weights, np.eye(head_channel_count)),
        repeated_bias,
        [len(weights), *channel_shape],
    )


def _apply_weights(
    rewriter: RegionRewriter, matrix: MatrixView, weights: Array, bias: Array | None, feature_shape: list[int]
) -> View:
    """Return the view of `weights` and `bias` applied to the features of `matrix`, giving `feature_shape`."""
    parts = []
    for pixel_map in matrix.iter_pixel_maps():
        storage = _compose_weights(rewriter, matrix, pixel_map, weights)
        if bias is not None:
            storage = storage.add_bias(pixel_map.valid_pixels, np.arange(len(bias)), bias[None])
        parts.append((storage, pixel_map, np.arange(len(weights))))
    return assemble_view(matrix, parts, feature_shape)


def _compose_weights(
    rewriter: RegionRewriter, matrix: MatrixView, pixel_map: PixelIndexMap, weights: Array
) -> LazyAffineTensor:
    """Return the lazy product of `weights` with the rows of `matrix` in `pixel_map`.

    Pending scales and biases, and the stored channel order, are folded into the weights.
    """
    if found := matrix.find_aligned_storage(pixel_map):
        storage, channels = found
        keeps_or_adds_channels = len(weights) >= len(channels)
        has_per_pixel_terms = storage.divisor is not None or (storage.bias is not None and len(storage.bias) > 1)
        if storage.base.shape[1] <= len(channels) and not (keeps_or_adds_channels and has_per_pixel_terms):
            return replace(
                storage.apply_matrix(channels, weights), creation_index=rewriter.builder.allocate_creation_index()
            )
    features = matrix.get_stored_feature_order(pixel_map.indices.flat[0])
    reordered = weights if (np.diff(features) == 1).all() else weights[:, features]
    return rewriter.builder.make_lazy_tensor(matrix.build_nchw(pixel_map, features), reordered)


def rewrite_matmul(rewriter: RegionRewriter, node: Op) -> View | list[View]:
    """Return the output view of the MatMul `node`."""
    a, b = node.inputs
    require(a.rank >= 2 and b.rank >= 2, "an operand is a vector")
    if b.is_constant and b.rank == 2:
        return _apply_linear(rewriter, a, a.rank - 1, b.array.T)
    if a.is_constant and a.rank == 2:
        return _apply_linear(rewriter, b, b.rank - 2, a.array)
    *batch, row_count, column_count = node.output.shape
    swap_last_axes = [*range(len(batch)), len(batch) + 1, len(batch)]
    left, right = (_get_operand_view(rewriter, x).broadcast((*batch, *x.shape[-2:])) for x in (a, b))
    scale = _find_output_scale(node)
    right = right.transpose(swap_last_axes)  # both are now [..., free axis, contracted axis]
    if _is_channel_contraction(right) and (
        not _is_channel_contraction(left) or (column_count > row_count and not _is_followed_by_softmax(node))
    ):
        scaled_right = apply_affine(rewriter, right, np.array(scale), np.zeros(()))
        product = _build_matmul(rewriter, scaled_right, left).transpose(swap_last_axes)
    else:
        product = _build_matmul(rewriter, apply_affine(rewriter, left, np.array(scale), np.zeros(())), right)
    return apply_affine(rewriter, product, np.array(1 / scale), np.zeros(()))


def _get_operand_view(rewriter: RegionRewriter, x: Tensor) -> View:
    """Return a view of `x` that has one of its last two axes as channels, importing `x` if necessary."""
    try:
        view = rewriter.get_view(x)
        rewriter.get_matrix(view, [x.rank - 1 if _is_channel_contraction(view) else x.rank - 2])
    except MatchFailure:
        return rewriter.import_tensor(x, [x.rank - 1])
    return view


def _is_channel_contraction(view: View) -> bool:
    """Return whether the last axis of `view`, which the product contracts, can be read as channels."""
    last_axis = len(view.shape) - 1
    is_transposed = last_axis - 1 in view.channel_axes and last_axis not in view.channel_axes
    return not is_transposed and not RegionRewriter.are_pixel_axes(view, [last_axis])


def _find_output_scale(node: Op) -> float:
    """Return the scalar by which the only consumer of `node` multiplies its output, or 1.

    The caller folds it into an operand's weights and applies its reciprocal to the result, where the two cancel.
    """
    (consumer, *_) = node.output.consumers or [node]
    if node.output.has_one_consumer and consumer.type in ("Mul", "Div") and consumer.input == node.output:
        factor = consumer.inputs[1]
        if factor.is_constant and factor.size == 1 and np.isfinite(number := factor.array.item()) and number:
            return float(number if consumer.type == "Mul" else 1 / number)
    return 1.0


def _is_followed_by_softmax(node: Op) -> bool:
    """Return whether `node` reaches a Softmax through a short chain of elementwise operators and reshapes."""
    for _ in range(_MAX_LOOKAHEAD_NODES):
        if not (consumers := node.output.consumers):
            break
        node = consumers[0]
        if node.type not in POINTWISE | BROADCASTING | RESHAPES:
            return node.type == "Softmax"
    return False


class _MatMulOperand:
    """An operand [..., free axis, contracted axis], as a matrix whose features are the axis stored as channels."""

    def __init__(self, rewriter: RegionRewriter, view: View) -> None:
        self.is_channel_contraction = _is_channel_contraction(view)
        self.matrix = rewriter.get_matrix(view, [len(view.shape) - (1 if self.is_channel_contraction else 2)])
        self.rows = np.arange(self.matrix.row_count).reshape(-1, view.shape[-2 if self.is_channel_contraction else -1])
        self.batch_classes = self.matrix.row_class[self.rows[:, 0]]

    def get_feature_order(self, batches: Array) -> Array:
        """Return the stored feature order of the first of `batches`."""
        return self.matrix.get_stored_feature_order(self.rows[batches[0], 0])


def _build_matmul(rewriter: RegionRewriter, left_view: View, right_view: View) -> View:
    """Build the product of two views of shape [..., free axis, contracted axis], and return its view.

    The free axis of `left_view` becomes the pixels, and that of `right_view` the channels.
    """
    op, left, right = rewriter.op, _MatMulOperand(rewriter, left_view), _MatMulOperand(rewriter, right_view)
    height, width = left_view.shape[-2], right_view.shape[-2]
    tiles = []
    heads = group_by_first_occurrence(left.batch_classes * (right.batch_classes.max() + 1) + right.batch_classes)
    for batches in _stack_small_heads(heads, left.rows.shape[1], right.rows.shape[1]):
        order, pixel_map = left.matrix.arrange_windows(left.rows[batches], may_pad=left.is_channel_contraction)
        batches = batches[order]
        row_map = map_window_rows(left.rows[batches], pixel_map)
        contraction_order = (
            left.get_feature_order(batches)
            if left.is_channel_contraction
            else pixel_map.indices.ravel()[: left.rows.shape[1]]
        )
        if right.is_channel_contraction:
            columns, window_rows = right.matrix.build_window_rows(right.rows[batches], contraction_order)
            weights = op.Transpose(transpose_to_nhwc(op, window_rows), perm=(0, 1, 3, 2))
        else:
            columns = right.get_feature_order(batches)
            contraction_order, window_rows = right.matrix.build_window_rows(
                right.rows[batches], columns, None if left.is_channel_contraction else contraction_order
            )
            weights = transpose_to_nhwc(op, window_rows)
        divisor = None
        if left.is_channel_contraction:
            nchw, divisor = _build_without_divisor(rewriter, left.matrix, row_map, contraction_order)
            data = transpose_to_nhwc(op, nchw)
        else:
            free_order = left.get_feature_order(batches)
            flat = build_merged_reshape(
                op,
                transpose_to_nhwc(op, left.matrix.build_nchw(row_map, free_order)),
                (len(batches), 1, len(contraction_order), height),
            )
            data = op.Transpose(flat, perm=(0, 1, 3, 2))
            pixel_map = PixelIndexMap.from_indices(np.tile(free_order, (len(batches), 1, 1)))
        weights = build_merged_reshape(op, weights, (data.shape[0], len(batches) // data.shape[0], *weights.shape[2:]))
        storage = rewriter.builder.make_lazy_tensor(transpose_to_nchw(op, data @ weights), divisor=divisor)
        row_offsets = (
            map_window_rows(batches[:, None] * height + np.arange(height), pixel_map).indices[pixel_map.valid] * width
        )
        tiles.append(Tile.from_all_channels(storage, pixel_map.valid_pixels, row_offsets, columns))
    return View((*left_view.shape[:-1], width), tiles)


def _stack_small_heads(heads: list[Array], *token_counts: int) -> list[Array]:
    """Return the batch indices of `heads`, with small heads merged into stacks to amortize the fixed cost per layer."""
    window_count = len(heads[0])
    is_small = max(token_counts) <= _MAX_STACKED_HEAD_TOKENS and all(len(head) == window_count for head in heads)
    heads_per_stack = max(_MAX_STACKED_BATCH_SIZE // window_count, 1) if is_small else 1
    if heads_per_stack == 1:
        return heads
    return [np.concatenate(stack) for stack in np.array_split(heads, math.ceil(len(heads) / heads_per_stack))]


def _build_without_divisor(
    rewriter: RegionRewriter, matrix: MatrixView, row_map: PixelIndexMap, features: Array
) -> tuple[Tensor, Tensor | None]:
    """Return the NCHW tensor of `row_map` and `features`, and the divisor that is still pending on it, if any."""
    storage, channels = matrix.find_aligned_storage(row_map) or (None, features)
    if storage is None or storage.divisor is None or storage.bias is not None:
        return matrix.build_nchw(row_map, features), None
    numerator, pixel_map = replace(storage, divisor=None), PixelIndexMap.identity(storage.nhw_shape)
    return rewriter.builder.materialize(numerator, channels[features], pixel_map), storage.divisor
