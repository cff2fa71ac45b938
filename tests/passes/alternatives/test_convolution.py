import random

import pytest

import passes
from compiler.testing import rewrite
from tests.image_graphs import build_image_model, format_window

INPUT_SHAPE = (1, 8, 8, 8)
K3, K1 = format_window(3), "<group=1>"
NORM = "P(8), W(8), W(8), P(8)"
SHUFFLE = "I(0,4,1,5,2,6,3,7)"
UPSAMPLE = '<mode="linear">(x, , , I(1,8,16,16))'


def format_grouped_attributes(group_count, kernel=3):
    return format_window(kernel, group=group_count)


def format_two_convs(first_op, second_op):
    return f"a = Conv{K1}(x, W(4,8,1,1), W(4)); b = {first_op}(a); c = Conv{K3}(x, W(4,8,3,3)); d = {second_op}(c);"


# Rule name, a matching graph, the expected operator types, and a near miss.
CASES = [
    (
        "merge_concatenated_convs",
        format_two_convs("Relu", "Relu") + "y = Concat<axis=1>(x, b, d)",
        "Conv Relu Concat",
        format_two_convs("Relu", "Tanh") + "y = Concat<axis=1>(x, b, d)",
    ),
    (
        "merge_sibling_convs",
        "a = Conv(x, W(4,8,1,1)); b = Relu(a); c = Conv(x, W(4,8,1,1), W(4)); d = Relu(c); y = Mul(b, d)",
        "Conv Relu Slice Slice Mul",
        format_two_convs("Relu", "Relu") + "y = Mul(b, d)",
    ),
    (
        "merge_parallel_convs",
        f"a = Conv{K3}(x, W(8,8,3,3), W(8)); n = BatchNormalization(x, {NORM}); y = Add(n, a)",
        "Conv",
        f"a = Conv{K3}(x, W(8,8,3,3)); n = Mul(x, W(8)); y = Add(n, a)",
    ),
    (
        "merge_parallel_convs",
        f"a = Conv{format_grouped_attributes(4)}(x, W(8,2,3,3)); r = Relu(x); s = Add(a, r); y = Add(s, x)",
        "Relu Conv Add",
        f"a = Conv{format_window(8, pad=0)}(x, W(8,8,8,8)); y = Add(a, x)",
    ),
    (
        "merge_consecutive_convs",
        f"a = Conv(x, W(8,8,1,1)); y = Conv{K3}(a, W(4,8,3,3), W(4))",
        "Conv",
        f"a = Conv(x, W(8,8,1,1), W(8)); y = Conv{K3}(a, W(4,8,3,3), W(4))",
    ),
    (
        "stem_as_3x3_between_shuffles",
        f"a = Conv{format_window(7, 2)}(x, W(4,8,7,7), W(4)); y = Relu(a)",
        "SpaceToDepth Conv Relu DepthToSpace",
        f"y = Conv{format_window(7, 2, 0)}(x, W(4,8,7,7))",
    ),
    (
        "stem_after_space_to_depth",
        f"y = Conv{format_window(6, 2, 2)}(x, W(4,8,6,6), W(4))",
        "SpaceToDepth Conv",
        f"y = Conv{format_window(5)}(x, W(4,8,5,5))",
    ),
    (
        "fold_space_to_depth_into_conv",
        f"a = SpaceToDepth<blocksize=2>(x); y = Conv{K3}(a, W(4,32,3,3), W(4))",
        "Conv",
        f"a = SpaceToDepth<blocksize=2>(x); y = Conv{format_grouped_attributes(2)}(a, W(4,16,3,3))",
    ),
    (
        "drop_taps_over_padding",
        f"y = Conv{format_window(3, 1, 8, dilations=[8, 8])}(x, W(4,8,3,3))",
        "Conv",
        f"y = Conv{format_window(3, 1, 7, dilations=[7, 7])}(x, W(4,8,3,3))",
    ),
    (
        "merge_narrow_groups",
        f"a = Concat<axis=1>(x, x, x, x); y = Conv{format_grouped_attributes(8)}(a, W(16,4,3,3), W(16))",
        "Concat Conv",
        f"y = Conv{format_grouped_attributes(2)}(x, W(8,4,3,3))",
    ),
    (
        "merge_all_groups",
        f"y = Conv{format_grouped_attributes(2)}(x, W(6,4,3,3))",
        "Conv",
        f"y = Conv{format_grouped_attributes(8)}(x, W(8,1,3,3))",
    ),
    (
        "pad_hidden_channels",
        f"a = Conv(x, W(6,8,1,1)); b = Sigmoid(a); c = Conv{format_grouped_attributes(2)}(b, W(10,3,3,3), W(10));"
        "y = Conv(c, W(4,10,1,1))",
        "Conv Sigmoid Conv Conv",
        "a = Conv(x, W(16,8,1,1)); b = Relu(a); y = Conv(b, W(4,16,1,1))",
    ),
    (
        "conv_transpose_with_whole_strides",
        f"y = ConvTranspose{format_window(3, 2, output_padding=[1, 1])}(x, W(8,4,3,3), W(4))",
        "ConvTranspose",
        f"y = ConvTranspose{format_window(4, 2, 1)}(x, W(8,4,4,4))",
    ),
    (
        "upsample_by_conv_and_shuffle",
        f"y = ConvTranspose{format_window(6, 2, 2)}(x, W(8,4,6,6), W(4))",
        "Conv DepthToSpace",
        f"y = ConvTranspose{K3}(x, W(8,4,3,3))",
    ),
    (
        "fold_channel_routing",
        f"a = Gather<axis=1>(x, {SHUFFLE}); b = Conv{format_grouped_attributes(8)}(a, W(8,1,3,3), W(8)); c = Relu(b);"
        "y = Conv(c, W(4,8,1,1))",
        "Conv Relu Conv",
        f"a = Gather<axis=2>(x, {SHUFFLE}); y = Conv(a, W(4,8,1,1))",
    ),
    (
        "fold_channel_routing",
        "a, b = Split<axis=1>(x, I(4,4)); c = Relu(b); y = Concat<axis=1>(a, b, c)",
        "Slice Relu Concat",
        "a, b = Split<axis=2>(x, I(4,4)); c = Relu(b); y = Concat<axis=1>(a, b, c)",
    ),
    (
        "split_conv_at_its_cuts",
        "a = Conv(x, W(8,8,1,1), W(8)); r = Relu(a); b, c = Split<axis=1>(r, I(4,4)); y = Mul(b, c)",
        "Conv Relu Conv Relu Mul",
        "a = Conv(x, W(8,8,1,1)); b, c = Split<axis=1>(a, I(1,7)); y = Mul(b, a)",
    ),
    (
        "fold_cut_into_conv",
        f"a = Gather<axis=1>(x, I(7,0,0,1,2,-3)); y = Conv{K3}(a, W(4,6,3,3), W(4))",
        "Conv",
        "a = Slice(x, I(0), I(2), I(1)); y = Conv(a, W(4,2,1,1))",
    ),
    (
        "conv_before_upsampling",
        f"a = Resize{UPSAMPLE}; y = Conv(a, W(4,8,1,1), W(4))",
        "Conv Resize",
        f"a = Resize{UPSAMPLE}; y = Conv{K3}(a, W(4,8,3,3))",
    ),
    (
        "fold_concat_into_conv",
        f"a = Resize{UPSAMPLE}; t = Tile(x, I(1,1,2,2)); j = Concat<axis=1>(t, a); y = Conv(j, W(4,16,1,1), W(4))",
        "Tile Conv Conv Resize Add",
        f"j = Concat<axis=1>(x, x); y = Conv{format_grouped_attributes(2)}(j, W(4,8,3,3))",
    ),
    (
        "fold_affine_upstream",
        format_two_convs(f"MaxPool{K3}", f"AveragePool{K3}")
        + f"j = Concat<axis=1>(b, d); y = BatchNormalization(j, {NORM})",
        "Conv MaxPool Conv AveragePool Concat",
        f"a = Conv(x, W(8,8,1,1)); b = MaxPool{K3}(a); y = Mul(b, W(8,1,1))",
    ),
    (
        "fold_affine_upstream",
        "a = Conv(x, W(8,8,1,1)); b = Conv(x, W(8,8,1,1)); c = Add(a, b); r = Relu(c); y = Mul(r, P(8,1,1))",
        "Conv Conv Add Relu",
        "a = Conv(x, W(8,8,1,1)); r = Relu(a); y = Add(r, P(8,1,1))",
    ),
    ("convolve_lone_affine", f"y = BatchNormalization(x, {NORM})", "Conv", "y = Mul(x, W(8))"),
    (
        "max_pools_in_series",
        f"a = MaxPool{K3}(x); b = MaxPool{format_window(5)}(x); y = Concat<axis=1>(a, b)",
        "MaxPool MaxPool Concat",
        f"a = MaxPool{K3}(x); b = AveragePool{format_window(5)}(x); y = Concat<axis=1>(a, b)",
    ),
    ("cascade_max_pool", f"y = MaxPool{format_window(5)}(x)", "MaxPool MaxPool", f"y = MaxPool{K3}(x)"),
    (
        "cascade_average_pool",
        f"y = AveragePool{format_window(6, 6, 0)}(x)",
        "AveragePool AveragePool",
        f"y = AveragePool{format_window(5, 5, 0)}(x)",
    ),
]


@pytest.mark.parametrize(("name", "body", "ops", "near_miss"), CASES, ids=[case[0] for case in CASES])
def test_rule_fires_and_rejects_near_miss(name, body, ops, near_miss):
    result = rewrite(build_image_model(INPUT_SHAPE, body), getattr(passes, name))
    assert result.fired == [name]
    assert sorted(result.ops) == sorted(ops.split())
    assert not rewrite(build_image_model(INPUT_SHAPE, near_miss), getattr(passes, name)).changed


def format_random_conv(rng, source, pads):
    kernel, group = [rng.randint(1, 3), rng.randint(1, 3)], rng.choice([1, 1, 2, 8])
    strides, dilations = ([rng.choice([1, 1, 2]) for _ in range(2)] for _ in range(2))
    bias = rng.choice(["", ", W(8)"])
    attributes = f"group={group}, strides={strides}, dilations={dilations}, pads={pads}"
    return f"Conv<{attributes}>({source}, W(8,{8 // group},{kernel[0]},{kernel[1]}){bias})"


def test_merging_random_consecutive_convs_preserves_values():
    rng, fired_count = random.Random(0), 0
    for _ in range(60):
        first, second = ([rng.choice(choices) for _ in range(4)] for choices in ([0, 0, 1, 2], [0] * 9 + [1]))
        body = f"a = {format_random_conv(rng, 'x', first)}; y = {format_random_conv(rng, 'a', second)}"
        fired_count += rewrite(build_image_model((2, 8, 15, 14), body), passes.merge_consecutive_convs).changed
    assert fired_count > 10


def test_folding_random_channel_routing_preserves_values():
    rng, fired_count = random.Random(0), 0
    for _ in range(60):
        channel_counts, lines = {"x": 8}, []
        for step in range(7):
            a, b, name = rng.choice(list(channel_counts)), list(channel_counts)[-1], f"t{step}"
            order, start = rng.sample(range(channel_counts[b]), channel_counts[b]), rng.randrange(channel_counts[b])
            text, channel_counts[name] = rng.choice(
                [
                    (f"Concat<axis=1>({a}, {b})", channel_counts[a] + channel_counts[b]),
                    (f"Gather<axis=1>({b}, I({str(order)[1:-1]}))", channel_counts[b]),
                    (f"Slice({b}, I({start}), I(999), I(1))", channel_counts[b] - start),
                    (f"Conv({b}, W(6,{channel_counts[b]},1,1))", 6),
                    (f"Relu({b})", channel_counts[b]),
                ]
            )
            lines.append(f"{name} = {text}")
        model = build_image_model((1, 8, 2, 2), ";".join(lines), f"t{rng.randrange(6)} t6")
        fired_count += rewrite(model, passes.fold_channel_routing, passes.split_conv_at_its_cuts).changed
    assert fired_count > 20
