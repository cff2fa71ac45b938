"""For each data movement lowering, a node that violates exactly one of its preconditions."""

import numpy as np

from tests.near_misses import get_match_failure, parametrize_near_misses
from tests.small_models import build_one_node_model

NCHW_SHAPE, EMPTY_SHAPE, DYNAMIC_SHAPE = (1, 8, 6, 6), (1, 0, 6, 6), (1, 8, "h", "w")
SHUFFLE_INDICES, NON_SHUFFLE_INDICES = [0, 4, 1, 5, 2, 6, 3, 7], [0, 4, 1, 5, 2, 6, 7, 3]
REVERSED_SLICE = build_one_node_model("Slice", [NCHW_SHAPE, [-1], [-99], [2], [-1]])
STRIDED_SLICE = build_one_node_model("Slice", [NCHW_SHAPE, [1, 0], [99, 99], [2, 3], [2, 3]])
TILE = build_one_node_model("Tile", [NCHW_SHAPE, [1, 2, 1, 3]])
BINARY_CONCAT = build_one_node_model("Concat", [NCHW_SHAPE, NCHW_SHAPE], axis=1)
SPATIAL_PADS = [0, 0, 1, 1, 0, 0, 1, 1]
DUPLICATE_COORDINATES = [[0, 1, 2, 3], [0, 1, 2, 3]]


def build_gather(indices, axis=1, shape=NCHW_SHAPE, **options):
    return build_one_node_model("Gather", [shape, indices], axis=axis, **options)


def build_depth_to_space(shape=NCHW_SHAPE, **options):
    return build_one_node_model("DepthToSpace", [shape], blocksize=2, **options)


def build_transpose(shape, *perm):
    return build_one_node_model("Transpose", [shape], perm=perm)


NEAR_MISSES = [
    ("slice_one_axis_at_a_time", REVERSED_SLICE, "one axis"),
    ("slice_as_phase", REVERSED_SLICE, "step is negative"),
    ("slice_as_max_pool", REVERSED_SLICE, "needs positive steps"),
    ("slice_as_strided_conv", build_one_node_model("Slice", [NCHW_SHAPE, [0], [8], [1], [2]]), "batch or channel axis"),
    ("slice_as_gather", STRIDED_SLICE, "several axes"),
    ("split_as_slices", build_one_node_model("Split", [DYNAMIC_SHAPE], 2, axis=2, num_outputs=2), "unknown"),
    ("split_in_stages", build_one_node_model("Split", [NCHW_SHAPE, [1] * 8], 8, axis=1), "at most 8 outputs"),
    ("gather_by_vector", build_gather(SHUFFLE_INDICES), "are a vector"),
    ("gather_as_slices", build_gather([[0, 1], [2, 3]]), "not a vector"),
    ("gather_as_stepped_slices", build_gather([6, 4, 2, 0]), "one of them strided"),
    ("gather_as_shuffle", build_gather(NON_SHUFFLE_INDICES), "do not interleave"),
    ("gather_as_flat_shuffle", build_gather(NON_SHUFFLE_INDICES), "do not interleave"),
    ("gather_as_conv", build_gather([1, 0], axis=2), "channel axis"),
    ("gather_as_matmul", build_gather(SHUFFLE_INDICES, dtype="int64"), "not float"),
    ("gather_whole_rows", build_gather([[0, 1], [2, 3]]), "not a vector"),
    ("gather_elements_as_gather", build_one_node_model("GatherElements", [(2, "n"), [[0], [-1]]], axis=1), "no static"),
    ("gather_nd_as_gather", build_one_node_model("GatherND", [("n", 3), [[-1, 2]]]), "no static"),
    ("gather_nd_on_one_axis", build_one_node_model("GatherND", [(2, 3), [[1], [2]]], batch_dims=1), "several axes"),
    (
        "scatter_as_concat",
        build_one_node_model("ScatterND", [NCHW_SHAPE, DUPLICATE_COORDINATES, (2,)], reduction="add"),
        "written twice",
    ),
    ("concat_in_stages", BINARY_CONCAT, "two inputs"),
    (
        "concat_one_constant_at_a_time",
        build_one_node_model("Concat", [(2,), np.ones(2, np.float32)], axis=0),
        "one constant",
    ),
    ("concat_as_pad_and_add", BINARY_CONCAT, "exactly one variable input"),
    ("repeat_one_axis_at_a_time", build_one_node_model("Tile", [NCHW_SHAPE, [1, 2, 1, 1]]), "one axis"),
    ("repeat_as_concat", build_one_node_model("Tile", [NCHW_SHAPE, [1, 0, 1, 1]]), "empty"),
    ("repeat_as_broadcast", TILE, "size above 1"),
    ("tile_as_expand", TILE, "several axes"),
    ("negative_pad_as_slice", build_one_node_model("Pad", [(4,), [-4, 1]]), "entire axis"),
    ("pad_leading_axes_apart", build_one_node_model("Pad", [NCHW_SHAPE, SPATIAL_PADS]), "only the last two axes"),
    ("pad_as_gather", build_one_node_model("Pad", [NCHW_SHAPE, SPATIAL_PADS]), "mode is constant"),
    ("pad_as_concat", build_one_node_model("Pad", [NCHW_SHAPE, SPATIAL_PADS], mode="edge"), "mode is not constant"),
    (
        "pad_with_zeros_and_add",
        build_one_node_model("Pad", [NCHW_SHAPE, SPATIAL_PADS, np.float32(2)], mode="edge"),
        "mode is not constant",
    ),
    ("move_along_height", build_one_node_model("Slice", [(4, 6, 6), [1, 0], [3, 3], [1, 2]]), "several axes"),
    ("move_along_channels", build_gather(2, shape=(4, 6, 6)), "the rank changes"),
    ("reshape_from_rank_4", build_one_node_model("Reshape", [NCHW_SHAPE, [8, 36]]), "has rank 4"),
    ("identity_as_reshape", build_one_node_model("Identity", [EMPTY_SHAPE]), "empty"),
    ("shuffle_as_transpose", build_depth_to_space(DYNAMIC_SHAPE), "no static"),
    ("shuffle_at_rank_4", build_depth_to_space(EMPTY_SHAPE), "empty"),
    ("shuffle_by_smaller_blocks", build_depth_to_space(), "prime"),
    ("shuffle_as_conv", build_depth_to_space(dtype="uint8"), "needs a float"),
    ("depth_to_space_in_other_mode", build_depth_to_space(EMPTY_SHAPE), "empty"),
    ("depth_to_space_with_spare_channels", build_depth_to_space((1, 16, 2, 2)), "multiple of 4"),
    ("space_to_depth_as_slices", build_one_node_model("SpaceToDepth", [NCHW_SHAPE], blocksize=6), "too many Slices"),
    ("transpose_at_rank_4", build_transpose(NCHW_SHAPE, 3, 2, 1, 0), "has rank 4"),
    ("transpose_as_swaps", build_transpose(NCHW_SHAPE, 0, 2, 1, 3), "perm is already"),
    ("transpose_as_slices", build_transpose(NCHW_SHAPE, 0, 1, 3, 2), "perm"),
    ("transpose_as_slices", build_transpose(EMPTY_SHAPE, 0, 2, 1, 3), "empty"),
]


@parametrize_near_misses(NEAR_MISSES)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model)
