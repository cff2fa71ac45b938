"""Each lowering of a convolution, pool, reduction or norm in isolation, compared with ONNX Runtime."""

from functools import cache
from itertools import islice, product
from random import Random

import numpy as np
import pytest

from compiler import compile_model
from compiler.files.reading import read_model
from compiler.testing import rewrite
from passes import normalise
from passes.context import PassContext
from passes.lowering.pooling.maximum import factor_window
from passes.shared.window import Axis
from patterns import Editor, RuleSet
from patterns.analysis.assumptions import FINITE_INPUTS
from targets import Target
from tests import random_nodes as nodes
from tests.near_misses import get_match_failure, parametrize_near_misses
from tests.random_nodes import build_single_node_model
from tests.small_models import build_one_node_model

FAMILIES = "convolution", "pooling", "reduction", "normalization"
RULES = {rule.name: rule for family in FAMILIES for rule in RuleSet.from_package(f"passes.lowering.{family}")}
GENERATORS = {
    nodes.generate_conv: "Conv",
    nodes.generate_many_channel_conv: "Conv",
    nodes.generate_dynamic_weight_conv: "Conv",
    nodes.generate_quantized_conv: "Conv",
    nodes.generate_conv_transpose: "ConvTranspose",
    nodes.generate_col2im: "Col2Im",
    nodes.generate_max_pool: "MaxPool",
    nodes.generate_single_row_max_pool: "MaxPool",
    nodes.generate_average_pool: "AveragePool",
    nodes.generate_lp_pool: "LpPool",
    nodes.generate_global_pool: "GlobalAveragePool GlobalLpPool",
    nodes.generate_lrn: "LRN",
    nodes.generate_reduction: "ReduceMean ReduceSum ReduceMax ReduceMin",
    nodes.generate_composite_reduction: "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp ReduceProd",
    nodes.generate_cumsum: "CumSum",
    nodes.generate_arg_reduction: "ArgMax ArgMin",
    nodes.generate_softmax: "Softmax LogSoftmax",
    nodes.generate_layer_norm: "LayerNormalization RMSNormalization",
    nodes.generate_channel_norm: "BatchNormalization InstanceNormalization GroupNormalization",
    nodes.generate_unscaled_norm: "LpNormalization MeanVarianceNormalization",
}
SAMPLE_COUNT = 5


@cache
def generate_sample(generator, seed):
    model = generator(Random(seed))
    editor = Editor(read_model(model), approximate=True)
    FINITE_INPUTS.set(editor.model.graph, True)
    normalise.run(PassContext(editor))
    return model, editor


def iter_matching_models(rule):
    generators = [generator for generator, types in GENERATORS.items() if set(types.split()) & set(rule.roots)]
    for model, editor in (generate_sample(generator, seed) for seed in range(500) for generator in generators):
        if candidate := next(RuleSet([rule]).propose_candidates(editor, editor.list_nodes()[-1]), None):
            candidate.discard()
            yield model


@pytest.mark.parametrize("name", RULES)
def test_lowering_preserves_values_of_random_nodes(name):
    fired = [rewrite(model, RULES[name]).fired for model in islice(iter_matching_models(RULES[name]), SAMPLE_COUNT)]
    assert len(fired) >= 2
    assert all(names == [name] for names in fired)


def build_conv(kernel, channels=(4, 4), size=12, op_type="Conv", **attributes):
    weights = np.ones((*channels, *kernel), np.float32)
    inputs = channels[1] * attributes.get("group", 1) if op_type == "Conv" else channels[0]
    return build_single_node_model(
        op_type, [1, inputs, *[size] * len(kernel)], weights, create_ones(channels[0]), **attributes
    )


def build_pool(op_type, kernel, size=12, **attributes):
    return build_single_node_model(op_type, [1, 2, *[size] * len(kernel)], kernel_shape=kernel, **attributes)


def build_reduction(suffix, axes, shape=(1, 2, 3, 4), **attributes):
    return build_single_node_model(f"Reduce{suffix}", list(shape), np.array(axes), **attributes)


def create_ones(*shape):
    return np.ones(shape, np.float32)


def format_typed_graph(op, element_type, operands=""):
    return f"g ({element_type}[2, 4] x) => ({element_type}[2, ?] y) <{operands}> {{ y = {op} }}"


NCHW_SHAPE = [1, 2, 3, 4]
VECTORS = [create_ones(2), create_ones(2)]
FLOAT16_NORM_INPUTS = [(2, 4), np.ones(4, np.float16)]
CONV_3X3 = build_conv([3, 3])
RMS_NORM_OVER_TWO_AXES = build_single_node_model("RMSNormalization", NCHW_SHAPE, create_ones(3, 4), axis=2, opset=23)
NEAR_MISSES = [
    ("window_over_one_row", CONV_3X3, "not 1-D"),
    ("conv3d_with_depth_in_channels", build_conv([3, 3, 3]), "too deep"),
    ("conv3d_with_depth_in_batch", CONV_3X3, "not 3-D"),
    ("pool3d_as_plane_then_depth", build_pool("MaxPool", [2, 2]), "not 3-D"),
    ("conv_after_pad", CONV_3X3, "with pads"),
    ("conv_without_idle_taps", build_conv([7, 7], size=4, pads=[3] * 4), "every tap"),
    ("conv_with_odd_kernel", build_conv([8, 8]), "large"),
    ("conv_with_square_kernel", build_conv([1, 1]), "square"),
    ("conv_without_dilation", build_conv([3, 3], dilations=[4, 4]), "large"),
    ("conv_in_tiles_of_7", build_conv([7, 7]), "fits"),
    ("conv_in_tiles_of_5", build_conv([5, 1]), "fits"),
    ("conv_in_tiles_of_3", build_conv([40, 40], size=40), "too many tiles"),
    ("dilated_conv_tap_by_tap", CONV_3X3, "not dilated"),
    ("conv_with_equal_strides", build_conv([3, 3], strides=[1, 2]), "has a different stride"),
    ("whole_plane_conv_as_pointwise", build_conv([12, 12], pads=[1] * 4, strides=[3, 3]), "does not cover"),
    ("conv_of_subsampled_input", build_conv([3, 3], strides=[2, 2], dilations=[3, 3]), "every pixel"),
    ("conv_after_space_to_depth", build_conv([3, 3], strides=[2, 2], dilations=[3, 3]), "dilated"),
    ("conv_with_half_the_stride", build_conv([3, 3], strides=[4, 3]), "odd"),
    ("conv_then_subsample", build_conv([7, 7], strides=[4, 4]), "too many multiply-adds"),
    ("conv_over_halves_of_inputs", build_conv([1, 1], (4, 99), group=2), "groups"),
    ("conv_for_halves_of_outputs", build_conv([1, 1], (100, 2), group=2), "groups"),
    ("conv_group_by_group", build_conv([9, 9], group=2), "lowered first"),
    ("conv_without_groups", build_conv([3, 3], (96, 1), group=96), "many channels"),
    ("pointwise_depthwise_conv_as_arithmetic", build_conv([1, 1], (4, 1), group=4, pads=[1] * 4), "not 1x1"),
    ("conv_by_computed_weights_as_matmul", CONV_3X3, "constant"),
    ("unstrided_conv_transpose_as_conv", build_conv([3, 3], op_type="ConvTranspose", strides=[1, 2]), "stride"),
    ("conv_transpose_as_conv_and_shuffle", build_conv([3, 3], op_type="ConvTranspose"), "no stride"),
    (
        "conv_transpose_as_aligned_conv_and_shuffle",
        build_conv([2, 2], op_type="ConvTranspose", strides=[2, 2]),
        "aligned",
    ),
    ("conv_transpose_then_crop", build_conv([3, 3], op_type="ConvTranspose"), "no pads"),
    ("max_pool_rounding_down", build_pool("MaxPool", [3, 3], strides=[2, 2]), "ceil_mode"),
    ("max_pool_without_idle_taps", build_pool("MaxPool", [5, 5], size=3, pads=[2] * 4), "every tap"),
    ("max_pool_with_square_kernel", build_pool("MaxPool", [1, 3]), "input size 1"),
    ("max_pool_with_equal_strides", build_pool("MaxPool", [3, 3], strides=[1, 2]), "has a different stride"),
    ("max_pool_as_cascade", build_pool("MaxPool", [5, 5], dilations=[2, 2]), "dilated"),
    ("max_pool_axis_by_axis", build_pool("MaxPool", [1, 5]), "one axis"),
    ("max_pool_then_subsample", build_pool("MaxPool", [3, 3]), "strides are 1"),
    ("max_pool_tap_by_tap", build_pool("MaxPool", [3, 3]), "exactly one pooled axis"),
    (
        "average_pool_counting_pads",
        build_pool("AveragePool", [3, 3], count_include_pad=1),
        "count_include_pad is already",
    ),
    ("average_pool_after_pad", build_pool("AveragePool", [3, 3]), "no padding"),
    ("average_pool_in_two_steps", build_pool("AveragePool", [4, 4], strides=[4, 4], pads=[1] * 4), "padded"),
    ("average_pool_as_conv", build_pool("AveragePool", [3]), "not 2-D"),
    ("average_pool_as_matmuls", build_pool("AveragePool", [3]), "not 2-D"),
    ("whole_plane_pool_as_global", build_pool("AveragePool", [12, 12], pads=[1] * 4, strides=[3, 3]), "pool is padded"),
    (
        "global_average_pool_of_halved_plane",
        build_single_node_model("GlobalAveragePool", NCHW_SHAPE),
        "height and width above",
    ),
    ("reduction_along_height", build_reduction("Max", [2]), "height"),
    ("reduction_in_rank_4", build_reduction("Max", [1]), "is 4 with keepdims=1"),
    ("reduction_axis_by_axis", build_reduction("Sum", [1]), "needs several axes"),
    ("reduction_as_pool", build_reduction("Mean", [1, 2]), "spatial axes"),
    ("sum_as_mean", format_typed_graph("ReduceSum(x, axes)", "int32", "int64[1] axes = {1}"), "floats"),
    ("sum_as_matmul", format_typed_graph("ReduceMean(x, axes)", "int32", "int64[1] axes = {1}"), "floats"),
    ("minimum_as_negated_maximum", format_typed_graph("ReduceMin(x, axes)", "int32", "int64[1] axes = {1}"), "floats"),
    ("sum_as_matmul_from_the_left", build_reduction("Sum", [3]), "last"),
    ("sum_as_conv", build_reduction("Sum", [2]), "leading"),
    ("cumsum_as_matmul", build_single_node_model("CumSum", [3000], np.array(0)), "1 to 2048"),
    ("arg_search_along_channels", build_single_node_model("ArgMax", NCHW_SHAPE, axis=1), "channels"),
    ("arg_search_in_one_image", build_single_node_model("ArgMax", NCHW_SHAPE, axis=1), "have size 1"),
    ("arg_search_after_conv", build_single_node_model("ArgMax", [2, 3], axis=1), "not an NCHW float"),
    ("last_index_from_reversed_data", build_single_node_model("ArgMax", NCHW_SHAPE), "select_last_index"),
    ("softmax_on_last_axis", build_single_node_model("Softmax", NCHW_SHAPE), "already the last"),
    ("softmax_in_rank_4", build_single_node_model("Softmax", NCHW_SHAPE), "spatial axis"),
    ("softmax_on_channel_axis", build_single_node_model("Softmax", NCHW_SHAPE, axis=1), "channel axis"),
    (
        "layer_norm_as_chain",
        build_single_node_model("LayerNormalization", NCHW_SHAPE, create_ones(3, 4), axis=2),
        "last axis",
    ),
    ("norm_over_one_axis", build_single_node_model("LayerNormalization", NCHW_SHAPE, create_ones(4)), "one axis"),
    ("norm_in_rank_4", build_single_node_model("LayerNormalization", NCHW_SHAPE, create_ones(4)), "already has rank 4"),
    ("rms_norm_as_layer_norm", RMS_NORM_OVER_TWO_AXES, "several axes"),
    ("rms_norm_by_l2_norm", RMS_NORM_OVER_TWO_AXES, "several axes"),
    (
        "batch_norm_in_rank_4",
        build_single_node_model("BatchNormalization", NCHW_SHAPE, *[create_ones(2)] * 4),
        "already has rank 4",
    ),
    (
        "group_norm_by_pooling",
        build_single_node_model("InstanceNormalization", [1, 2, 5], create_ones(2), create_ones(2)),
        "needs an NCHW",
    ),
    ("l2_normalization_as_rms_norm", build_single_node_model("LpNormalization", NCHW_SHAPE, p=1), "is 1"),
    ("l2_normalization_as_rms_norm", build_single_node_model("LpNormalization", [2, 0]), "empty"),
    ("conv_with_bias", CONV_3X3, "more inputs"),
    (
        "batch_norm_as_arithmetic",
        build_one_node_model("BatchNormalization", [(3, 2), *VECTORS * 2], 3, training_mode=1),
        "training",
    ),
    (
        "group_norm_as_instance_norm",
        build_one_node_model("GroupNormalization", [(1, 2, 0), *VECTORS], num_groups=1),
        "empty",
    ),
    ("group_norm_as_layer_norm", build_one_node_model("InstanceNormalization", [(1, 2, "n"), *VECTORS]), "no static"),
    ("layer_norm_with_bias", build_one_node_model("LayerNormalization", [(2, 4), create_ones(4)], 3), "statistics"),
    (
        "layer_norm_as_rms_norm",
        build_one_node_model("LayerNormalization", FLOAT16_NORM_INPUTS, dtype="float16"),
        "16 bits",
    ),
    ("lp_pool_as_average_pool", build_one_node_model("LpPool", [(1, 2, "n", 4)], kernel_shape=[2, 2]), "no static"),
    ("global_lp_pool_as_average", build_one_node_model("GlobalLpPool", [(1, 2, "n", 4)], opset=18), "no static"),
    ("global_pool_as_reduction", build_one_node_model("GlobalAveragePool", [(2, 4)]), "no spatial axes"),
    ("lrn_as_conv", build_one_node_model("LRN", [(1, "n", 3, 4)], size=3), "no static"),
    ("argmin_as_argmax", build_one_node_model("ArgMin", [(2, 4)], dtype="uint8"), "floats"),
    ("maximum_by_halves", build_reduction("Max", [1], (2, 0)), "no reduced axes, or the input is empty"),
    ("product_by_halves", build_reduction("Prod", [1], (2, 0)), "no reduced axes, or the input is empty"),
    (
        "l1_norm_as_sum",
        build_one_node_model("ReduceL1", [(2, 4)], noop_with_empty_axes=1),
        "no reduced axes, or the input is empty",
    ),
    (
        "sum_of_squares_as_sum",
        build_one_node_model("ReduceSumSquare", [(2, 4)], noop_with_empty_axes=1),
        "no reduced axes, or the input is empty",
    ),
    ("l2_norm_as_sum", build_one_node_model("ReduceL2", [(2, 4)], dtype="int32"), "floats"),
    ("log_sum_as_sum", build_one_node_model("ReduceLogSum", [(2, 0)]), "no reduced axes, or the input is empty"),
    ("log_sum_exp_as_sum", build_one_node_model("ReduceLogSumExp", [(2, 0)]), "no reduced axes, or the input is empty"),
]


@parametrize_near_misses(NEAR_MISSES)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model)


def test_cascaded_pools_cover_same_inputs_as_original_window():
    def compute_input_mask(axis):
        return (axis.taps[..., None] == np.arange(axis.size)).any(axis=1)

    for kernel, stride, size in product(range(4, 10), range(1, 7), (9, 10, 11)):
        for pad_begin, pad_end in product(range(kernel), repeat=2):
            axis = Axis(size, kernel, stride, 1, pad_begin, (size + pad_begin + pad_end - kernel) // stride + 1)
            first, second = factor_window(axis)
            assert np.array_equal(compute_input_mask(second) @ compute_input_mask(first), compute_input_mask(axis)), (
                axis
            )


def test_max_pool_with_used_indices_is_unchanged():
    text = """g (float[1, 1, 8, 8] x) => (float[1, 1, 4, 4] y, int64[1, 1, 4, 4] at) {
        y, at = MaxPool<kernel_shape = [5, 5]>(x)
    }"""
    assert not rewrite(text, *RULES.values()).changed


@pytest.mark.parametrize("name", ["lp_normalization_as_division", "l2_normalization_as_rms_norm"])
def test_zero_vector_is_normalized_to_zeros(name):
    text = """g (float[2, 4] x) => (float[2, 4] y) <float[2, 1] mask = {0, 1}> {
        masked = Mul(x, mask)
        y = LpNormalization(masked)
    }"""
    assert rewrite(text, RULES[name]).fired == [name]


@pytest.mark.parametrize("name", ["softmax_written_out", "log_softmax_written_out", "log_sum_exp_as_sum"])
def test_exponentials_do_not_overflow_on_large_inputs(name):
    text = f"""g (float[2, 4] x) => (float[?, ?] y) <float scale = {{300}}> {{
        large = Mul(x, scale)
        y = {RULES[name].roots[0]}(large)
    }}"""
    assert rewrite(text, RULES[name]).fired == [name]


@pytest.mark.parametrize(
    ("name", "op_type", "other_inputs", "attributes"),
    [
        ("lp_pool_as_average_pool", "LpPool", [], {"kernel_shape": [2, 2]}),
        ("global_lp_pool_as_average", "GlobalLpPool", [], {"opset": 18}),
        ("lrn_as_conv", "LRN", [], {"size": 3}),
        ("l2_norm_as_sum", "ReduceL2", [], {}),
        ("log_sum_as_sum", "ReduceLogSum", [], {}),
        ("rms_norm_as_chain", "RMSNormalization", [np.ones(4, np.float16)], {}),
        ("lp_normalization_as_division", "LpNormalization", [], {}),
        ("mean_variance_normalization_written_out", "MeanVarianceNormalization", [], {}),
    ],
)
def test_float16_is_promoted_before_squaring_or_summing(name, op_type, other_inputs, attributes):
    model = build_one_node_model(op_type, [tuple(NCHW_SHAPE), *other_inputs], dtype="float16", **attributes)
    first = rewrite(model, RULES[name]).model.graph[0]
    assert (first.op_type, first.outputs[0].dtype.name) == ("Cast", "FLOAT")


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pool_lowers_with_dynamic_spatial_shape(op_type):
    assert rewrite(build_one_node_model(op_type, [(1, 2, "h", "w")]), RULES["global_pool_as_reduction"]).changed


def test_softmax_without_maximum_requires_approximate_option():
    model = build_single_node_model("Softmax", NCHW_SHAPE)
    target = Target(name="no maximum", opset=17, ops={"Exp": [], "ReduceSum": [], "Div": []})
    assert not compile_model(model, target).report.count_rewrites().get("softmax_without_maximum")
    assert compile_model(model, target, approximate=True).report.count_rewrites()["softmax_without_maximum"] == 1
