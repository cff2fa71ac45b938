import numpy as np
import pytest

import passes
from compiler.testing import rewrite
from tests.near_misses import get_match_failure, parametrize_near_misses

POSITIVE = "a = Abs(x) p = Add(a, k)"


def format_graph(body, k="float k = {0.5}", x="float[2, 3, 4, 5]", y="float[2, 3, 4, 5]", z="float[2, 3, 4, 5]"):
    return f"g ({x} x, {z} z) => ({y} y) <{k}> {{ {body} }}"


PER_CHANNEL_CONSTANT = "float[3, 1, 1] k = {-1.5, 0.25, 2}"
CLIP_BOUNDS = "float k = {1}, float top = {1.5}"
INT32_TYPES = {"x": "int32[9]", "y": "int32[9]", "z": "int32[9]", "k": "int32 k = {3}"}
FLOAT16_TYPES = {"x": "float16[9]", "y": "float16[9]", "z": "float16[9]"}
RANK_3_TYPES = {"x": "float[2, 3, 4]", "z": "float[3, 4]", "y": "float[2, 3, 4]"}
PER_COLUMN_CONSTANT = "float[5] k = {1, 2, 3, 4, 5}"

MATCHING_CASES = [
    ("gelu_as_erf", format_graph("y = Gelu(x)")),
    ("lower_gelu_without_overflow", format_graph("y = Gelu(x)")),
    ("gelu_as_tanh", format_graph('y = Gelu<approximate="tanh">(x)')),
    ("erf_gelu_as_tanh_gelu", format_graph("y = Gelu(x)")),
    ("tanh_gelu_as_erf_gelu", format_graph('y = Gelu<approximate="tanh">(x)')),
    ("erf_as_tanh", format_graph("y = Erf(x)")),
    ("swish_as_sigmoid", format_graph("y = Swish<alpha=1.702>(x)")),
    ("hard_swish_as_hard_sigmoid", format_graph("y = HardSwish(x)")),
    ("hard_sigmoid_as_clip", format_graph("y = HardSigmoid<alpha=0.4, beta=0.3>(x)")),
    *[
        (name, format_graph(f"s = Mul(x, k) y = {op}(s)", f"float k = {{{scale}}}"))
        for scale in (1, 200)
        for name, op in [
            ("mish_as_softplus", "Mish"),
            ("mish_as_exponential", "Mish"),
            ("mish_as_sigmoid", "Mish"),
            ("tanh_as_sigmoid", "Tanh"),
            ("sigmoid_as_tanh", "Sigmoid"),
            ("softplus_as_logarithm", "Softplus"),
            ("softsign_as_division", "Softsign"),
            ("elu_as_exponential", "Elu<alpha=0.7>"),
            ("elu_as_tanh", "Elu<alpha=0.7>"),
            ("selu_as_elu", "Selu"),
            ("celu_as_elu", "Celu<alpha=2.5>"),
            ("leaky_relu_as_prelu", "LeakyRelu<alpha=0.2>"),
            ("relu_as_max", "Relu"),
            ("thresholded_relu_as_where", "ThresholdedRelu<alpha=0.5>"),
            ("neg_as_product", "Neg"),
            ("abs_as_relu", "Abs"),
            ("cos_as_sin", "Cos"),
            ("ceil_as_floor", "Ceil"),
        ]
    ],
    ("tan_as_ratio", format_graph("t = Tanh(x) y = Tan(t)")),
    ("acos_as_asin", format_graph("t = Tanh(x) y = Acos(t)")),
    ("atanh_as_logarithms", format_graph("t = Tanh(x) y = Atanh(t)")),
    ("hyperbolic_as_exponentials", format_graph("t = Sinh(x) u = Cosh(z) y = Add(t, u)")),
    ("prelu_as_leaky_relu", format_graph("y = PRelu(x, k)")),
    ("prelu_as_relus", format_graph("y = PRelu(x, k)", PER_CHANNEL_CONSTANT)),
    ("prelu_as_relus", format_graph("y = PRelu(x, z)")),
    ("prelu_slope_per_channel", format_graph("y = PRelu(x, k)", PER_CHANNEL_CONSTANT)),
    *[("sub_as_add", format_graph(f"y = Sub({pair})", PER_CHANNEL_CONSTANT)) for pair in ("x, z", "x, k", "k, x")],
    ("sub_as_add", format_graph("y = Sub(k, x)", **INT32_TYPES)),
    ("div_by_constant_as_product", format_graph("y = Div(x, k)", PER_CHANNEL_CONSTANT)),
    *[("div_as_reciprocal", format_graph(f"y = Div({pair})", "float k = {1}")) for pair in ("x, z", "k, x")],
    ("reciprocal_as_power", format_graph("y = Reciprocal(x)")),
    ("reciprocal_as_division", format_graph("y = Reciprocal(x)")),
    ("sqrt_as_power", format_graph(f"{POSITIVE} y = Sqrt(p)")),
    *[
        ("power_as_products", format_graph(f"{POSITIVE} y = Pow(p, e)", f"float k = {{0.5}}, float e = {{{power}}}"))
        for power in (2, 3, 7, 0.5, 2.5, -0.5, -1, -2)
    ],
    ("power_as_products", format_graph("y = Pow(x, k)", **INT32_TYPES)),
    ("power_of_one_type", format_graph("y = Pow(x, k)", "int64 k = {3}")),
    ("power_of_constant_as_exponential", format_graph("y = Pow(k, x)")),
    ("sum_as_adds", format_graph("y = Sum(k, x, k, z)")),
    ("mean_as_sum", format_graph("y = Mean(x, z, k)")),
    ("constant_operand_last", format_graph("y = Max(k, x)")),
    ("extreme_in_pairs", format_graph("y = Min(x, z, k)")),
    ("extreme_as_clip", format_graph("t = Max(k, x) u = Min(z, k) y = Add(t, u)")),
    ("min_as_max", format_graph("y = Min(x, z)")),
    ("max_as_relu", format_graph("r = Relu(x) y = Max(r, z)")),
    ("max_as_relu", format_graph("y = Max(k, x)", PER_CHANNEL_CONSTANT)),
    ("max_as_relu", format_graph("r = Relu(x) y = Max(r, k)", "float k = {-3e38}")),
    ("max_as_relu", format_graph("m = Max(x, k) y = Log(m)", "float k = {1e-12}")),
    ("integer_extreme_as_where", format_graph("t = Max(x, z) y = Min(t, k)", **INT32_TYPES)),
    ("clip_as_max_and_min", format_graph("y = Clip(x, k, top)", CLIP_BOUNDS)),
    ("clip_as_max_and_min", format_graph("y = Clip(x, top, k)", CLIP_BOUNDS)),
    ("clip_as_max_and_min", format_graph("y = Clip(x, , z)", z="float")),
    ("clip_from_zero", format_graph("y = Clip(x, k, top)", CLIP_BOUNDS)),
    ("elementwise_in_four_axes", format_graph("y = Clip(x, k)", x="float[7]", y="float[7]")),
    (
        "elementwise_in_four_axes",
        format_graph("y = Add(x, z)", x="float[2,3,2,1,4,2]", z="float[3,2,5,1,1]", y="float[2,3,2,5,4,2]"),
    ),
    (
        "elementwise_in_four_axes",
        format_graph("y = PRelu(x, k)", PER_CHANNEL_CONSTANT, x="float[3,2,2]", y="float[3,2,2]"),
    ),
    ("elementwise_over_one_row", format_graph("y = Sub(z, x)", **RANK_3_TYPES)),
    ("elementwise_over_one_row", format_graph("y = Concat<axis=2>(x, x)", **RANK_3_TYPES | {"y": "float[2, 3, 8]"})),
    ("expand_one_operand", format_graph("y = Mul(x, z)", x="float[2, 3, 1, 1]", z="float[4, 5]")),
    ("expand_operands", format_graph("y = Div(k, x)", PER_CHANNEL_CONSTANT, x="float[2, 1, 4, 5]")),
    ("uniform_constant_as_scalar", format_graph("y = Pow(x, k)", "float[3, 1, 1] k = {2, 2, 2}")),
    ("scalar_as_channel_vector", format_graph("y = Add(k, x)")),
    ("arithmetic_as_batch_norm", format_graph("t = Mul(x, k) y = Add(k, t)", PER_CHANNEL_CONSTANT)),
    *[
        ("affine_as_depthwise_conv", format_graph(f"y = {node}", PER_CHANNEL_CONSTANT))
        for node in ("Mul(x, k)", "Add(k, x)", "Sub(k, x)", "Div(x, k)")
    ],
    ("affine_as_depthwise_conv", format_graph("y = BatchNormalization(x, k, k, k, k)", "float[3] k = {0.5, 2, 3}")),
]

NEAR_MISSES = [
    ("gelu_as_erf", format_graph('y = Gelu<approximate="tanh">(x)'), "approximate"),
    ("lower_gelu_without_overflow", format_graph('y = Gelu<approximate="tanh">(x)'), "approximate"),
    ("celu_as_elu", format_graph("y = Celu<alpha=-1.0>(x)"), "not positive"),
    ("prelu_as_leaky_relu", format_graph("y = PRelu(x, k)", PER_CHANNEL_CONSTANT), "not uniform"),
    ("div_by_constant_as_product", format_graph("y = Div(x, k)", **INT32_TYPES), "needs floats"),
    ("div_by_constant_as_product", format_graph("y = Div(x, k)", "float k = {0}"), "zero divisor"),
    ("sub_as_add", format_graph("y = Sub(x, z)", x="uint8[4]", y="uint8[4]", z="uint8[4]"), "unsigned"),
    ("power_as_products", format_graph(f"{POSITIVE} y = Pow(p, k)", "float k = {0.3}"), "multiple of 0.5"),
    ("power_of_constant_as_exponential", format_graph("r = Round(x) y = Pow(k, r)", "float k = {-2}"), "positive base"),
    ("constant_operand_last", format_graph("y = Add(x, k)"), "constant first operand"),
    ("extreme_as_clip", format_graph("y = Max(x, k)", PER_CHANNEL_CONSTANT), "not a scalar"),
    ("max_as_relu", format_graph("y = Max(x, k)", "float[3, 1, 1] k = {-1e9, 0, 1}"), "at least -64"),
    ("clip_from_zero", format_graph("y = Clip(x, top, k)", CLIP_BOUNDS), "min must be"),
    (
        "elementwise_in_four_axes",
        format_graph("y = Add(x, z)", x="float[2,2,2,2,2]", z="float[2,1,2,1,2]", y="float[2,2,2,2,2]"),
        "too many axes",
    ),
    ("expand_one_operand", format_graph("y = Mul(x, k)"), "size of the output"),
    ("uniform_constant_as_scalar", format_graph("y = Mul(x, k)", PER_CHANNEL_CONSTANT), "not uniform"),
    ("arithmetic_as_batch_norm", format_graph("y = Mul(x, k)", PER_COLUMN_CONSTANT), "another axis"),
    ("affine_as_depthwise_conv", format_graph("y = Mul(x, k)", PER_COLUMN_CONSTANT), "another axis"),
    ("affine_as_depthwise_conv", format_graph("y = Div(k, x)", PER_CHANNEL_CONSTANT), "not constant"),
    (
        "affine_as_depthwise_conv",
        format_graph("y = Mul(x, k)", PER_CHANNEL_CONSTANT, x="float[2, 1, 4, 5]"),
        "broadcasts",
    ),
    ("affine_as_depthwise_conv", format_graph("y = Mul(x, k)", x="float[2, 3, 4, 0]", y="float[2, 3, 4, 0]"), "empty"),
    ("scalar_as_channel_vector", format_graph("y = Add(x, k)", PER_CHANNEL_CONSTANT), "scalar constant"),
    ("expand_operands", format_graph("y = Add(x, z)"), "no operand broadcasts"),
    ("elementwise_over_one_row", format_graph("y = Sub(z, x)"), "rank is not 3"),
    ("gelu_as_tanh", format_graph("y = Gelu(x)"), "approximate"),
    ("erf_gelu_as_tanh_gelu", format_graph('y = Gelu<approximate="tanh">(x)'), "approximate"),
    ("tanh_gelu_as_erf_gelu", format_graph("y = Gelu(x)"), "approximate"),
    ("prelu_slope_per_channel", format_graph("y = PRelu(x, k)", PER_COLUMN_CONSTANT), "another axis"),
    ("prelu_as_relus", format_graph("y = PRelu(x, k)", **INT32_TYPES), "needs floats"),
    ("div_as_reciprocal", format_graph("y = Div(x, z)", **INT32_TYPES), "needs floats"),
    ("div_as_reciprocal", format_graph("y = Div(x, z)", **FLOAT16_TYPES), "overflow"),
    (
        "power_as_products",
        format_graph("y = Pow(x, k)", **INT32_TYPES | {"k": "float k = {0.5}"}),
        "positive integer exponent",
    ),
    ("power_of_one_type", format_graph("y = Pow(x, k)", **INT32_TYPES | {"k": "float k = {0.5}"}), "an integer"),
    ("power_of_constant_as_exponential", format_graph("r = Relu(x) y = Pow(k, r)", "float k = {inf}"), "infinite"),
    ("abs_as_relu", format_graph("y = Abs(x)", x="int8[999]", y="int8[999]"), "overflows"),
    ("extreme_in_pairs", format_graph("y = Max(x, z)"), "absent"),
    ("extreme_as_clip", format_graph("y = Max(x, k)", "float k = {inf}"), "finite"),
    ("extreme_as_clip", format_graph("y = Min(x, k)", "float k = {-inf}"), "finite"),
    ("min_as_max", format_graph("y = Min(x, z)", **INT32_TYPES), "overflows"),
    ("integer_extreme_as_where", format_graph("y = Max(x, z)"), "int32"),
]


@pytest.mark.parametrize(("name", "text"), MATCHING_CASES, ids=[name for name, _ in MATCHING_CASES])
def test_lowering_preserves_values(name, text):
    assert name in rewrite(text, getattr(passes, name), opset=24).fired


@parametrize_near_misses(NEAR_MISSES)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model, opset=24)


def test_odd_exponent_is_not_rounded_for_float16_base():
    text = """g (float16[8] x) => (float16[8] y) <int64 k = {2049}> { s = Sign(x) y = Pow(s, k) }"""
    assert rewrite(text, passes.power_of_one_type).changed


@pytest.mark.parametrize("seed", range(10))
def test_high_rank_broadcast_preserves_values(seed):
    rng = np.random.default_rng(seed)
    output_shape = rng.integers(1, 4, 7)
    broadcast_shape = np.where(np.sort(rng.integers(0, 3, 7)) == rng.integers(3), 1, output_shape)[rng.integers(3) :]
    text = format_graph(
        "y = Sub(z, x)",
        x=f"float{output_shape.tolist()}",
        y=f"float{output_shape.tolist()}",
        z=f"float{broadcast_shape.tolist()}",
    )
    assert rewrite(text, passes.elementwise_in_four_axes).changed


WHERE = """g (float[2, 3] x, float[2, 3] z, bool[3] condition) => (float[2, 3] y)
    <bool[3] fixed = {1, 0, 1}, float k = {%s}> { %s }"""


@pytest.mark.parametrize("fill", ["0", "-3.4e38", "-inf"])
@pytest.mark.parametrize("branches", ["x, k", "k, x", "x, z"])
def test_where_with_constant_mask_is_lowered(fill, branches):
    assert "Where" not in rewrite(WHERE % (fill, f"y = Where(fixed, {branches})"), passes.where_as_arithmetic).ops


def test_where_with_variable_mask_is_lowered():
    assert "Where" not in rewrite(WHERE % ("-1e9", "y = Where(condition, k, x)"), passes.where_as_arithmetic).ops


@pytest.mark.parametrize(
    "body",
    [
        "y = Where(condition, x, k)",
        "l = Log(x) m = Add(l, z) y = Where(fixed, m, z)",
        "d = Div(x, z) y = Where(condition, x, d)",
    ],
)
def test_where_with_possibly_non_finite_branch_is_unchanged(body):
    result = rewrite(WHERE % ("-inf", body), passes.where_as_arithmetic)
    assert "may not be finite" in result.why_not(passes.where_as_arithmetic)
