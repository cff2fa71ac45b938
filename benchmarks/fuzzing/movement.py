"""Blocks of data movement: reshapes, slices, concatenations, shuffles, pads and resizes."""

import itertools

import numpy as np
from onnx import TensorProto, helper

from benchmarks.fuzzing.graph_builder import GraphBuilder, Value, register_block, require

_MAX_INT64 = 2**63 - 1


@register_block(6, range(2, 7))
def add_transpose(builder: GraphBuilder, x: Value) -> Value:
    common_permutations = {3: [[0, 2, 1]], 4: [[0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3]]}.get(x.rank, [None])
    return builder.Transpose(x, perm=builder.choose(*common_permutations, builder.shuffle(range(x.rank))))


@register_block(7)
def add_reshape(builder: GraphBuilder, x: Value) -> Value:
    """Change the shape of `x` by Squeeze, Unsqueeze, Flatten, or a Reshape with a constant or computed shape."""
    shape, axis = list(x.shape), builder.random.randrange(x.rank or 1)
    match builder.choose("split", "split", "merge", "merge", "any", "squeeze", "unsqueeze", "flatten"):
        case "squeeze":
            ones = [
                builder.choose_axis(x, axis) for axis, size in enumerate(shape) if size == 1 and builder.draw_bool(0.7)
            ]
            return builder.Squeeze(x, axes=ones or None)
        case "unsqueeze":
            return builder.Unsqueeze(x, axes=[builder.choose(axis, x.rank, -1 if builder.opset >= 11 else 0)])
        case "flatten":
            return builder.Flatten(x, axis=builder.choose_axis(x))
        case "split" if shape:
            part = builder.choose_divisor(shape[axis])
            shape[axis : axis + 1] = part, shape[axis] // part
        case "merge" if x.rank > axis + 1:
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        case _:
            shape = [x.size]
            for _ in range(builder.choose(0, 1, 2, 3, 3)):
                part = builder.choose_divisor(shape[-1])
                shape[-1:] = part, shape[-1] // part
    shape_operand = [
        0 if x.shape[axis : axis + 1] == (size,) and builder.draw_bool(0.3) else size for axis, size in enumerate(shape)
    ]
    if builder.draw_bool(0.4):
        shape_operand[builder.random.randrange(len(shape))] = -1
    if x.shape[:1] != tuple(shape[:1]) or len(shape) < 2 or builder.draw_bool(0.7):
        return builder.Reshape(x, shape=shape_operand)
    batch = builder.Unsqueeze(builder.Gather(builder.Shape(x), indices=0), axes=[0])
    sizes = builder.Concat(batch, builder.add_constant(shape_operand[1:]), axis=0)
    return builder.add_node(
        helper.make_node("Reshape", [x.name, sizes.name], [builder.create_name("t")]), [(x.dtype, tuple(shape))]
    )[0]


@register_block(4)
def add_reshape_transpose_chain(builder: GraphBuilder, x: Value) -> Value:
    for _ in range(builder.choose(2, 3, 4, 5)):
        x = builder.apply_block(x, add_reshape, add_transpose)
    return x


def _emit_slice(
    builder: GraphBuilder, x: Value, axes: list[int], starts: list[int], ends: list[int], steps: list[int]
) -> Value:
    return builder.Slice(x, starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


@register_block(5, range(1, 7))
def add_slice(builder: GraphBuilder, x: Value) -> Value:
    """Apply one or two Slices to `x`, with bounds that may be negative, out of range or reversed."""
    axes = builder.choose_axes(x)
    for _ in range(builder.choose(1, 1, 2)):
        bounds = []
        for size in (x.shape[axis] for axis in axes):
            start, end = (
                builder.choose(0, 0, 1, size // 2, -2, -size - 3),
                builder.choose(_MAX_INT64, size, -1, size // 2 + 1),
            )
            backward = (
                builder.choose(-1, size, size // 2),
                builder.choose(-_MAX_INT64, -size - 1, 0),
                builder.choose(-1, -1, -2),
            )
            bounds.append(backward if builder.draw_bool(0.2) else (start, end, builder.choose(1, 1, 1, 2, 3)))
        x = _emit_slice(builder, x, axes, *map(list, zip(*bounds)))
    return x


@register_block(4, range(1, 6))
def add_split_concat(builder: GraphBuilder, x: Value) -> Value:
    """Split `x` along an axis, optionally transform the parts, and concatenate them."""
    axis = builder.choose_axis(x, builder.choose(1, None))
    size = x.shape[axis]
    edges = sorted({0, size, builder.choose(size // 2, 1), builder.choose(0, builder.random.randrange(size))})
    if builder.draw_bool(0.7):
        parts = builder.emit("Split", [x], {"axis": axis, "split": np.diff(edges).tolist()}, len(edges) - 1)
    else:
        parts = [_emit_slice(builder, x, [axis], [start], [end], [1]) for start, end in itertools.pairwise(edges)]
    parts = [
        builder.apply_block(part) if builder.draw_bool(0.3) else part
        for part in builder.perturb(parts, parts[::-1], parts[:1])
    ]
    return builder.Concat(*parts, axis=builder.perturb(axis, builder.choose_axis(x)))


@register_block(4, range(1, 6))
def add_concat(builder: GraphBuilder, x: Value) -> Value:
    """Concatenate `x` with one or two other tensors."""
    others = [
        builder.choose(
            builder.choose_similar_value,
            builder.choose_similar_value,
            builder.apply_block,
            lambda y: builder.add_weight(*y.shape),
        )(x)
        for _ in range(builder.choose(1, 1, 2))
    ]
    return builder.Concat(*builder.shuffle([x, *others]), axis=builder.choose_axis(x, builder.choose(1, None)))


@register_block(4, range(1, 6))
def add_gather_or_scatter(builder: GraphBuilder, x: Value) -> Value:
    """Apply a Gather, GatherElements, GatherND or ScatterND with constant indices to `x`."""
    axis = builder.choose_axis(x, builder.choose(1, -1, None))
    size = x.shape[axis]
    lowest = -size if builder.opset >= 11 else 0
    match builder.choose("order", "any", "any", "range", "elements", "scatter", "points"):
        case "order":
            return builder.Gather(x, indices=builder.numpy_rng.permutation(size), axis=axis)
        case "range":
            return builder.Gather(x, indices=np.arange(size // 3, size, builder.choose(1, 2)), axis=axis)
        case "elements":
            return builder.GatherElements(x, indices=builder.numpy_rng.integers(lowest, size, x.shape), axis=axis)
        case "points":
            return builder.GatherND(
                x, indices=np.stack([builder.numpy_rng.integers(0, n, 3) for n in x.shape[: builder.choose(1, 2)]], -1)
            )
        case "scatter":
            leading = x.shape[: builder.choose(1, 2, 3)]
            indices = np.moveaxis(np.indices(leading), 0, -1)[
                ..., builder.choose(0, leading[-1] // 2) :: builder.choose(1, 2), :
            ]
            updates = builder.add_input(indices.shape[:-1] + x.shape[len(leading) :])
            return builder.ScatterND(x, indices=indices, updates=updates)
    return builder.Gather(
        x, indices=builder.numpy_rng.integers(lowest, size, builder.choose((), (), (1,), (3,), (2, 2))), axis=axis
    )


@register_block(2, range(1, 6))
def add_tile_or_expand(builder: GraphBuilder, x: Value) -> Value:
    if builder.draw_bool(0.5):
        return builder.Tile(x, repeats=[builder.choose(1, 1, 2, 3) for _ in x.shape])
    return builder.Expand(
        x, shape=[*builder.choose([], [], [1], [2]), *(builder.choose(1, size if size > 1 else 3) for size in x.shape)]
    )


@register_block(4, range(1, 6))
def add_pad(builder: GraphBuilder, x: Value) -> Value:
    """Pad `x` in a random mode."""
    mode = builder.choose(
        "constant", "constant", "constant", "reflect", "edge", "wrap" if builder.opset >= 19 else "edge"
    )
    first = builder.perturb(min(2, x.rank - 1), 0, 1)
    amounts = [min(builder.choose(0, 1, 1, 2), size - 1) * (axis >= first) for axis, size in [*enumerate(x.shape)] * 2]
    if mode != "constant":
        return builder.Pad(x, pads=amounts, mode=mode)
    amounts[-1] = builder.perturb(amounts[-1], -1)
    return builder.Pad(
        x, pads=amounts, **{"constant_value" if builder.opset >= 11 else "value": builder.choose(None, None, 0.0, 1.5)}
    )


@register_block(3, [4])
def add_patch_merging(builder: GraphBuilder, x: Value) -> Value:
    """Concatenate the four stride-2 phases of `x`, as Swin's patch merging and YOLO's Focus layer do."""
    axes, channels = builder.choose(((2, 3), 1), ((1, 2), 3))
    phases = builder.shuffle([(0, 0), (1, 0), (0, 1), builder.perturb((1, 1), (0, 0))])
    if builder.draw_bool(0.5):
        parts = [_emit_slice(builder, x, list(axes), list(phase), [_MAX_INT64] * 2, [2, 2]) for phase in phases]
    else:
        rows = [_emit_slice(builder, x, [axes[0]], [start], [_MAX_INT64], [2]) for start in (0, 1)]
        parts = [_emit_slice(builder, rows[row], [axes[1]], [column], [_MAX_INT64], [2]) for row, column in phases]
    return builder.Concat(*parts, axis=builder.choose_axis(x, builder.perturb(channels, 0, 2)))


@register_block(4, [4])
def add_shuffle(builder: GraphBuilder, x: Value) -> Value:
    """Apply a pixel shuffle, channel shuffle or window partition to `x`, as one operator or decomposed."""
    (n, c, h, w), b = x.shape, builder.choose(2, 2, 3)
    larger, smaller = (n, c // b**2, h * b, w * b), (n, c * b**2, h // b, w // b)
    if builder.draw_bool(0.2):
        require(c % b**2 == 0)
        return builder.DepthToSpace(x, blocksize=b, mode=builder.choose(None, "CRD"))
    if builder.draw_bool(0.2):
        require(h % b == w % b == 0)
        return builder.SpaceToDepth(x, blocksize=b)
    factors, perm, shape = builder.choose(
        ((n, c // b**2, b, b, h, w), [0, 1, 4, 2, 5, 3], larger),
        ((n, b, b, c // b**2, h, w), [0, 3, 4, 1, 5, 2], larger),
        ((n, c, h // b, b, w // b, b), builder.choose([0, 1, 3, 5, 2, 4], [0, 3, 5, 1, 2, 4]), smaller),
        ((n, b, c // b, h, w), [0, 2, 1, 3, 4], x.shape),
        ((n, c // b, b, h // b, b, w), [0, 1, 3, 2, 4, 5], (-1, b * b, w)),
    )
    require(np.prod(factors) == x.size)
    return builder.Reshape(
        builder.Transpose(builder.Reshape(x, shape=factors), perm=builder.perturb(perm, builder.shuffle(perm))),
        shape=shape,
    )


@register_block(4, [3, 4])
def add_resize(builder: GraphBuilder, x: Value) -> Value:
    """Resize the spatial axes of `x` with the Upsample or Resize operator of the graph's opset."""
    factors = [builder.choose(2, 2, 2, 3, 4, 0.5, 1.5, 1)] * (x.rank - 2)
    scales = [1.0, 1.0, *factors[:-1], builder.perturb(factors[-1], 1, 2, 0.75)]
    mode = builder.choose(
        "nearest", "nearest", "linear", "linear", "cubic" if x.rank == 4 and builder.opset >= 11 else "linear"
    )
    if builder.opset < 11:
        require(builder.opset == 10 or min(scales) >= 1)
        return builder.emit("Upsample" if builder.opset == 9 else "Resize", [x], {"scales": scales, "mode": mode})[0]
    unused = np.zeros(0, np.float32) if builder.opset < 13 else None
    sizes = [int(size * scale) for size, scale in zip(x.shape, scales)]
    return builder.Resize(
        x,
        roi=unused,
        **builder.choose({"scales": scales}, {"scales": unused, "sizes": sizes}),
        mode=mode,
        coordinate_transformation_mode=builder.choose(None, "asymmetric", "align_corners", "pytorch_half_pixel"),
        nearest_mode=builder.choose(None, "floor", "floor", "ceil", "round_prefer_ceil"),
    )


@register_block(2, range(1, 5))
def add_if(builder: GraphBuilder, x: Value) -> Value:
    """Add an If whose branches use outer values."""
    condition = (
        builder.add_input((), TensorProto.BOOL)
        if builder.draw_bool(0.7)
        else builder.add_constant(builder.draw_bool(0.5))
    )
    nodes, visible_values, bodies = builder.nodes, builder.visible_values, {}
    for name in ("then_branch", "else_branch"):
        builder.nodes, builder.visible_values = [], visible_values[:]
        y = builder.apply_block(builder.apply_block(x))
        y = builder.Identity(y) if y.shape == x.shape else x + builder.ReduceMean(y, keepdims=0)
        bodies[name] = helper.make_graph(
            builder.nodes, name, [], [helper.make_tensor_value_info(y.name, y.dtype, None)]
        )
    builder.nodes, builder.visible_values = nodes, visible_values
    return builder.add_node(
        helper.make_node("If", [condition.name], [builder.create_name("t")], **bodies), [(x.dtype, x.shape)]
    )[0]
