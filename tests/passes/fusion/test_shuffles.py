import pytest

import passes
from compiler.testing import rewrite

SWIN, ROW_MAJOR = ("00", "10", "01", "11"), ("00", "01", "10", "11")


def format_patch_merging(phases, channel_axis, shares_rows):
    input_shape, output_shape = ("1, 3, 4, 6", "1, 12, 2, 3") if channel_axis == 1 else ("1, 4, 6, 3", "1, 2, 3, 12")
    row_axis = 2 if channel_axis == 1 else 1
    lines = {}
    for index, (row, column) in enumerate(phases):
        row_slice = f"r{row}" if shares_rows else f"r{index}"
        lines[row_slice] = f"{row_slice} = Slice(x, from{row}, end, rows, two)"
        lines[index] = f"p{index} = Slice({row_slice}, from{column}, end, columns, two)"
    return f"""g (float[{input_shape}] x) => (float[{output_shape}] y)
    <int64[1] from0 = {{0}}, int64[1] from1 = {{1}}, int64[1] end = {{99}}, int64[1] two = {{2}},
     int64[1] rows = {{{row_axis}}}, int64[1] columns = {{{row_axis + 1}}}>
    {{ {" ".join(lines.values())} y = Concat<axis={channel_axis}>(p0, p1, p2, p3) }}"""


@pytest.mark.parametrize("phases", [SWIN, ROW_MAJOR, ("11", "00", "01", "10")])
@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize("shares_rows", [False, True])
def test_patch_merging_is_fused_from_six_or_eight_slices(phases, channel_axis, shares_rows):
    assert not {"Slice", "Concat"} & set(
        rewrite(format_patch_merging(phases, channel_axis, shares_rows), passes.fuse_patch_merging).ops
    )


def test_repeated_phase_is_not_fused():
    result = rewrite(format_patch_merging(("00", "10", "01", "01"), 1, False), passes.fuse_patch_merging)
    assert "missing or repeated" in result.why_not(passes.fuse_patch_merging)


def format_reshape_transpose(input_shape, split_shape, perm, output_shape):
    return f"""g (float{input_shape} x) => (float{output_shape} y)
    <int64[{len(split_shape)}] split = {{{str(split_shape)[1:-1]}}},
     int64[{len(output_shape)}] output_shape = {{{str(output_shape)[1:-1]}}}>
    {{ s = Reshape(x, split) t = Transpose<perm={perm}>(s) y = Reshape(t, output_shape) }}"""


@pytest.mark.parametrize(
    ("arguments", "expected_op"),
    [
        (([1, 12, 2, 3], [1, 3, 2, 2, 2, 3], [0, 1, 4, 2, 5, 3], [1, 3, 4, 6]), "DepthToSpace"),
        (([1, 12, 2, 3], [1, 2, 2, 3, 2, 3], [0, 3, 4, 1, 5, 2], [1, 3, 4, 6]), "DepthToSpace"),
        (([1, 3, 4, 6], [1, 3, 2, 2, 3, 2], [0, 1, 3, 5, 2, 4], [1, 12, 2, 3]), "SpaceToDepth"),
        (([1, 6, 2, 3], [1, 2, 3, 2, 3], [0, 2, 1, 3, 4], [1, 6, 2, 3]), "Gather"),
        (([1, 12, 2, 3], [1, 3, 2, 2, 2, 3], [0, 1, 4, 3, 5, 2], [1, 3, 4, 6]), "Reshape"),
    ],
)
def test_pixel_and_channel_shuffles_are_fused(arguments, expected_op):
    assert rewrite(format_reshape_transpose(*arguments), passes.fuse_pixel_shuffle).ops[0] == expected_op


@pytest.mark.parametrize(("dtype", "fuses"), [("uint8", True), ("int32", False), ("int64", False), ("bool", False)])
@pytest.mark.parametrize(
    "text",
    [
        format_reshape_transpose([1, 12, 2, 3], [1, 3, 2, 2, 2, 3], [0, 1, 4, 2, 5, 3], [1, 3, 4, 6]),
        format_reshape_transpose([1, 3, 4, 6], [1, 3, 2, 2, 3, 2], [0, 1, 3, 5, 2, 4], [1, 12, 2, 3]),
        format_patch_merging(SWIN, 1, False),
    ],
    ids=["to space", "to depth", "slices"],
)
def test_shuffle_is_fused_only_for_runtime_supported_dtypes(text, dtype, fuses):
    ops = rewrite(text.replace("float", dtype), passes.fuse_pixel_shuffle, passes.fuse_patch_merging).ops
    assert bool({"DepthToSpace", "SpaceToDepth"} & set(ops)) == fuses


def format_window_partition(perm):
    return format_reshape_transpose([1, 4, 6, 5], [1, 2, 2, 3, 2, 5], perm, [6, 4, 5])


def test_window_partition_is_reduced_to_rank_4():
    assert (
        len(
            rewrite(format_window_partition([0, 1, 3, 2, 4, 5]), passes.lower_transpose_rank)
            .model.graph[0]
            .outputs[0]
            .shape
        )
        == 4
    )


def test_transpose_without_mergeable_axes_is_unchanged():
    text = format_reshape_transpose([4, 6, 5], [2, 2, 3, 2, 5], [4, 3, 2, 1, 0], [6, 4, 5])
    assert not rewrite(text, passes.lower_transpose_rank).changed
