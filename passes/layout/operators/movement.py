"""Layout handlers for data movement. They only edit views, except to add constants or merge a few extra tokens."""

import numpy as np

from passes.layout.rewriter import RegionRewriter
from passes.layout.view import View, concatenate_views
from passes.shared.selection import get_slice_ranges
from passes.shared.shapes import get_part_bounds, invert_permutation, replace_size
from patterns import Op, Tensor, require

_MIN_SEPARATE_PART_FRACTION = 1 / 32  # a smaller Concat input does not justify separate layers


def rewrite_reshape(rewriter: RegionRewriter, node: Op) -> View:
    return rewriter.get_view(node.input).reshape(node.output.shape)


def rewrite_transpose(rewriter: RegionRewriter, node: Op) -> View:
    return rewriter.get_view(node.input).transpose(node.perm)


def rewrite_slice(rewriter: RegionRewriter, node: Op) -> View:
    view, indices_by_axis = rewriter.get_view(node.input), get_slice_ranges(node)
    for axis in node.axes:
        view = view.take(axis, np.array(indices_by_axis[axis]))
    return view


def rewrite_split(rewriter: RegionRewriter, node: Op) -> list[View]:
    view = rewriter.get_view(node.input)
    return [view.take(node.axis, np.arange(start, end)) for start, end in get_part_bounds(node.split)]


def rewrite_gather(rewriter: RegionRewriter, node: Op) -> View:
    indices = node.inputs[1].array.ravel().astype(np.int64) % node.input.dim(node.axis)
    return rewriter.get_view(node.input).take(node.axis, indices).reshape(node.output.shape)


def rewrite_expand(rewriter: RegionRewriter, node: Op) -> View:
    """Return the broadcast input view of `node`. An input without a view is imported first, while it is small."""
    x = node.input
    return (
        rewriter.get_view(x) if x in rewriter.views or x.rank <= 4 else rewriter.import_tensor(x, [x.rank - 1])
    ).broadcast(node.output.shape)


def rewrite_tile(rewriter: RegionRewriter, node: Op) -> View:
    view = rewriter.get_view(node.input)
    for axis, count in enumerate(node.repeats):
        view = view.repeat(axis, count)
    return view


def rewrite_concat(rewriter: RegionRewriter, node: Op) -> View:
    """Return the concatenated input views of `node`. Inputs without a view take the largest input's channel axes."""
    axes = rewriter.get_view(
        max((part for part in node.inputs if not part.is_constant), key=lambda part: part.size)
    ).channel_axes

    def get_input_view(part: Tensor) -> View:
        return (
            rewriter.get_view(part)
            if part in rewriter.views or (part.rank == 4 and not part.is_constant)
            else rewriter.import_tensor(part, axes)
        )

    has_small_part = any(
        part.is_constant or part.size < _MIN_SEPARATE_PART_FRACTION * node.output.size for part in node.inputs
    )
    return _concatenate_and_merge(
        rewriter, [get_input_view(part) for part in node.inputs], node.axis, axes, has_small_part
    )


def _concatenate_and_merge(
    rewriter: RegionRewriter, parts: list[View], axis: int, channel_axes: tuple[int, ...], has_small_part: bool
) -> View:
    """Concatenate `parts` along `axis`, and merge them into one storage if `has_small_part` and `axis` indexes rows.

    A class token is thus stored with the patches. Parts of similar size, such as a detector's scales, stay separate.
    """
    concatenated = concatenate_views(parts, axis)
    has_single_storage = len({tile.storage for tile in concatenated.tiles}) == 1
    return (
        rewriter.merge_tiles(concatenated, channel_axes)
        if has_small_part and axis not in channel_axes and not has_single_storage
        else concatenated
    )


def rewrite_pad(rewriter: RegionRewriter, node: Op) -> View:
    """Return the output view of the Pad `node`: an NCHW Pad where the view allows, else a Concat with constants."""
    view, amounts = rewriter.get_view(node.input), np.reshape(node.pads, (2, -1))
    axes = view.channel_axes
    require(view.axes_with_channels <= set(axes), "an axis is stored along both pixels and channels")
    if len(view.shape) == 4 and len(axes) == 1 and not amounts[:, axes[0]].any():
        order = [axis for axis in range(4) if axis not in axes]
        order.insert(1, axes[0])
        padded = rewriter.op.like(
            node, rewriter.build_source_layout(view.transpose(order)), pads=amounts[:, order].ravel()
        )
        return rewriter.build_view(padded, [1]).transpose(invert_permutation(order))
    require(node.mode == "constant" and amounts.min() >= 0, "mode must be constant and pads must not be negative")
    for axis in np.flatnonzero(amounts.any(0)).tolist():
        shapes = [replace_size(view.shape, axis, amount) for amount in amounts[:, axis].tolist()]
        fills = [rewriter.op.constant(np.full(shape, node.constant_value or 0), node.input.dtype) for shape in shapes]
        before, after = ([rewriter.build_view(fill, axes)] if fill.size else [] for fill in fills)
        view = _concatenate_and_merge(rewriter, [*before, view, *after], axis, axes, has_small_part=True)
    return view
