"""Alternatives that merge concatenated, summed or consecutive Convs into one Conv."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np

from passes.alternatives.convolution.layer import (
    ConvLayer,
    compute_common_window,
    find_activation,
    is_rewritable_conv,
    is_same_activation,
)
from passes.shared.coefficients import get_channel_coefficients
from passes.shared.consumers import get_rewritable_consumers
from passes.shared.shapes import get_part_bounds
from passes.shared.window import Axis, create_identity_axis, expand_dilation
from patterns import Builder, MatchFailure, Op, Tensor, alternative, const, require, x, y
from patterns.ops import Add, Concat, Conv

_MAX_MULTIPLY_ADD_RATIO = 2  # of merged to original; above it no target benefits, so no weights are computed
_MAX_TERM_COUNT = 16


def _require_bounded_multiply_adds(
    layers: list[ConvLayer], output_channels: int, input_channels: int, window: list[Axis]
) -> None:
    """Fail to match if a Conv of this size needs over `_MAX_MULTIPLY_ADD_RATIO` times the work of `layers`."""
    multiply_adds = output_channels * input_channels * math.prod(axis.kernel * axis.output_size for axis in window)
    require(
        multiply_adds <= _MAX_MULTIPLY_ADD_RATIO * sum(layer.multiply_adds for layer in layers),
        "the merged Conv would need too many multiply-adds",
    )


def _concatenate_filters(layers: list[ConvLayer]) -> ConvLayer:
    """Return one layer whose output is the channel concatenation of the outputs of `layers`."""
    window = compute_common_window(layers)
    _require_bounded_multiply_adds(layers, sum(len(layer.w) for layer in layers), layers[0].w.shape[1], window)
    w = np.concatenate([layer.pad_kernel_to(window).w for layer in layers])
    return replace(layers[0], w=w, b=np.concatenate([layer.b for layer in layers]), window=window)


def _can_merge_filters(first: ConvLayer, second: ConvLayer) -> bool:
    """Return whether `first` and `second` are dense Convs with the same input and activation."""
    is_dense = first.group == second.group == 1
    return first.x == second.x and is_dense and is_same_activation(first.activation, second.activation)


@alternative(Concat(x, y, ..., axis=1).named("concat"))
def merge_concatenated_convs(op: Builder, concat: Op) -> Tensor:
    """Merge adjacent Concat inputs that are Convs of the same tensor into one Conv with all their filters."""
    runs: list[list[tuple[Tensor, ConvLayer]] | Tensor] = []
    for part in concat.inputs:
        try:
            layer = ConvLayer.from_output(part)
        except MatchFailure:
            runs.append(part)
            continue
        if runs and isinstance(last := runs[-1], list) and _can_merge_filters(last[0][1], layer):
            last.append((part, layer))
        else:
            runs.append([(part, layer)])
    require(len(runs) < len(concat.inputs), "no adjacent Concat inputs are Convs of the same tensor")

    def build_run(run: list[tuple[Tensor, ConvLayer]]) -> Tensor:
        return run[0][0] if len(run) == 1 else _concatenate_filters([layer for _, layer in run]).build(op)

    return op.concat([build_run(run) if isinstance(run, list) else run for run in runs], 1)


@alternative(Conv(x, const.w, ..., group=1).named("conv"))
def merge_sibling_convs(op: Builder, x: Tensor, conv: Op) -> dict[Tensor, Tensor]:
    """Merge Convs with the same input and window into one Conv, and slice its output."""
    require(not x.has_one_consumer, "no other Conv has the same input, window and activation")
    first, layers = ConvLayer.from_conv(conv, find_activation(conv)), {}
    for consumer in filter(is_rewritable_conv, get_rewritable_consumers(x, conv)):
        layer = ConvLayer.from_conv(consumer, find_activation(consumer))
        result = (layer.activation or consumer).output
        # Graph outputs can differ widely in range, and merging would give them one int8 scale.
        if _can_merge_filters(first, layer) and layer.window == first.window and not result.is_output:
            layers[result] = layer
    require(len(layers) > 1, "no other Conv has the same input, window and activation")
    merged = _concatenate_filters(list(layers.values())).build(op)
    bounds = get_part_bounds(len(layer.w) for layer in layers.values())
    return {result: op.slice(merged, 1, start, end) for result, (start, end) in zip(layers, bounds)}


def _collect_terms(add: Op) -> list[Tensor]:
    """Return the operands of the tree of Adds whose root is `add`."""
    terms, pending = list[Tensor](), add.inputs[::-1]
    while pending:
        term = pending.pop()
        inner = term.match_producer("Add")
        if inner and term.has_one_consumer and len(terms) + len(pending) < _MAX_TERM_COUNT:
            pending += inner.inputs[::-1]
        else:
            terms.append(term)
    return terms


def _make_depthwise_layer(term: Tensor, source: Tensor) -> ConvLayer:
    """Return the 1x1 depthwise layer that maps `source` to `term`, which is `source` or an affine transform of it."""
    channel_count = source.dim(1)
    scale, bias = np.ones(channel_count), np.zeros(channel_count)
    if term != source:
        affine = term.match_producer("BatchNormalization", "Mul")
        if affine is None or [part for part in affine.inputs if not part.is_constant] != [source]:
            raise MatchFailure("the term is not a per-channel affine transform of the source")
        require(
            not affine.attrs.get("training_mode") and term.shape == source.shape,
            "training_mode is set, or the term broadcasts the source",
        )
        scale, bias = get_channel_coefficients(affine)
    return ConvLayer(
        source,
        scale.reshape(-1, 1, 1, 1),
        bias,
        [create_identity_axis(size) for size in source.shape[2:]],
        channel_count,
    )


@alternative(Add(x, y).named("add"))
def merge_parallel_convs(op: Builder, add: Op) -> Tensor:
    """Merge a sum of Convs of one tensor, and of the tensor itself, into one Conv (RepVGG reparameterization)."""
    terms = _collect_terms(add)
    convs = {term: conv for term in terms if (conv := term.match_producer("Conv")) and is_rewritable_conv(conv)}
    for source in dict.fromkeys(conv.input for conv in convs.values()):
        branches: dict[int, ConvLayer] = {}
        for index, term in enumerate(terms):
            with suppress(MatchFailure):
                require(term.shape == add.output.shape, "the term is broadcast")
                is_conv = term in convs and convs[term].input == source
                branches[index] = ConvLayer.from_conv(convs[term]) if is_conv else _make_depthwise_layer(term, source)
        if len(branches) > 1:
            other_terms = [term for index, term in enumerate(terms) if index not in branches]
            return reduce(op.Add, [_sum_layers(list(branches.values())).build(op), *other_terms])
    raise MatchFailure("no two terms are linear in the same tensor")


def _sum_layers(layers: list[ConvLayer]) -> ConvLayer:
    """Return one layer whose output is the sum of the outputs of `layers`, which must have the same input."""
    window, group, first = compute_common_window(layers), math.gcd(*(layer.group for layer in layers)), layers[0]
    _require_bounded_multiply_adds(layers, len(first.w), first.x.dim(1) // group, window)
    w = np.array([layer.merge_groups(group).pad_kernel_to(window).w for layer in layers], np.float64).sum(axis=0)
    return ConvLayer(first.x, w, np.array([layer.b for layer in layers], np.float64).sum(axis=0), window, group)


@alternative(Conv(Conv(x, const.w, ...).named("inner"), const.v, ...).named("outer"))
def merge_consecutive_convs(op: Builder, inner: Op, outer: Op) -> Tensor:
    """Merge two consecutive Convs into one Conv whose kernel is the convolution of their kernels."""
    first, second = ConvLayer.from_conv(inner), ConvLayer.from_conv(outer)
    window = []
    for first_axis, second_axis in zip(first.window, second.window):
        if second_axis.pad_begin or second_axis.pad_end > 0:
            require(
                first_axis.is_identity and not first.b.any(),
                "the first Conv would make the second Conv's padding non-zero",
            )
        kernel_extent = first_axis.effective_kernel + (second_axis.effective_kernel - 1) * first_axis.stride
        window.append(
            Axis(
                first_axis.size,
                kernel_extent,
                first_axis.stride * second_axis.stride,
                1,
                first_axis.pad_begin + second_axis.pad_begin * first_axis.stride,
                second_axis.output_size,
            )
        )
    group = math.gcd(first.group, second.group)
    _require_bounded_multiply_adds([first, second], len(second.w), first.x.dim(1) // group, window)
    first_weights = expand_dilation(first.merge_groups(group).w.astype(np.float64), inner.dilations)
    second_weights = second.merge_groups(group).w.astype(np.float64)
    second_weights = second_weights.reshape(group, -1, *second_weights.shape[1:])
    w = np.zeros((len(second.w), first_weights.shape[1], *(axis.kernel for axis in window)))
    for tap in np.ndindex(*second_weights.shape[3:]):
        top, left = [
            index * second_axis.dilation * first_axis.stride
            for index, first_axis, second_axis in zip(tap, first.window, second.window)
        ]
        kernel_slice = w[..., top : top + first_weights.shape[2], left : left + first_weights.shape[3]]
        kernel_slice += (
            second_weights[(..., *tap)] @ first_weights.reshape(group, second_weights.shape[2], -1)
        ).reshape(kernel_slice.shape)
    bias = second.b + (second_weights.sum(axis=(3, 4)) @ first.b.reshape(group, -1, 1)).ravel()
    return ConvLayer(first.x, w, bias, window, group).build(op)
