"""Wherever the source's result is finite, the compiled model agrees with it, also on masked and infinite values."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest

import passes
from benchmarks.fuzzing.oracle import run_model
from benchmarks.fuzzing.trial import VARIANTS
from compiler import compile_model
from compiler.testing import rewrite
from tests.small_models import build_model_from_text

HARD_INPUTS = Path(__file__).parents[4] / "shared" / "hard-inputs"
NCHW_INPUT, TWO_NCHW_INPUTS = "float[1,4,6,6] x", "float[1,4,6,6] x, float[1,4,6,6] z"
EXTREME_VALUES = [-np.inf, np.inf, -3.4e38, -1e9, 0.0]
CHECKERBOARD = (np.indices((6, 6)).sum(0) % 2 == 0).tolist()

MODELS = {
    "max": build_model_from_text("y = Max(x, z)", TWO_NCHW_INPUTS),
    "min": build_model_from_text("y = Min(x, z)", TWO_NCHW_INPUTS),
    "max of three": build_model_from_text("n = Neg(x); y = Max(x, z, n)", TWO_NCHW_INPUTS),
    "max of vectors": build_model_from_text("y = Max(x, z)", "float[3,20] x, float[20] z"),
    "max with low constants": build_model_from_text(
        "y = Max(x, k)", NCHW_INPUT, k=[[[-1e9]], [[-100.0]], [[0.0]], [[-np.inf]]]
    ),
    "clip below zero": build_model_from_text("y = Clip(x, low, high)", NCHW_INPUT, low=-300.0, high=-0.5),
    "channel max": build_model_from_text("y = ReduceMax<axes = [1]>(x)", NCHW_INPUT),
    "row min": build_model_from_text("y = ReduceMin<axes = [3]>(x)", NCHW_INPUT),
    "dilated max pool": build_model_from_text("y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", NCHW_INPUT),
    "average pool": build_model_from_text("y = AveragePool<kernel_shape = [4, 2], strides = [1, 3]>(x)", NCHW_INPUT),
    "constant mask": build_model_from_text("y = Where(mask, x, z)", TWO_NCHW_INPUTS, mask=CHECKERBOARD),
    "guarded reciprocal": build_model_from_text(
        "r = Reciprocal(x); m = Greater(x, k); y = Where(m, r, k)", NCHW_INPUT, k=0.0
    ),
    "guarded layers": build_model_from_text(
        "r = Reciprocal(x); a = Conv(r, v); b = Relu(a); c = Conv<dilations = [3, 1], pads = [3, 0, 3, 0]>(b, w);"
        "s = Abs(x); m = Greater(s, k); y = Where(m, c, k)",
        "float[1,1,6,6] x",
        k=0.0,
        v=(4, 1, 1, 1),
        w=(4, 4, 3, 1),
    ),
    "guarded logarithm": build_model_from_text("r = Log(x); m = Greater(x, k); y = Where(m, r, k)", NCHW_INPUT, k=0.0),
    "channel gather": build_model_from_text("y = Gather<axis = 1>(x, k)", NCHW_INPUT, k=[3, 0, 2, 0, 1]),
    "column gather": build_model_from_text("y = Gather<axis = 3>(x, k)", NCHW_INPUT, k=[5, 0, 3, 3, 1, 4, 2]),
    "reflect pad": build_model_from_text('y = Pad<mode = "reflect">(x, k)', NCHW_INPUT, k=[0, 0, 2, 2, 0, 0, 2, 2]),
    "depth to space": build_model_from_text("y = DepthToSpace<blocksize = 2>(x)", NCHW_INPUT),
    "space to depth": build_model_from_text("y = SpaceToDepth<blocksize = 3>(x)", NCHW_INPUT),
    "nearest resize": build_model_from_text('y = Resize(x, "", k)', NCHW_INPUT, k=[1, 1, 3, 1.5]),
    "masked linear resize": build_model_from_text(
        'm = Greater(x, k); w = Where(m, fill, x); y = Resize<mode = "linear">(w, "", scales)',
        NCHW_INPUT,
        k=1.5,
        fill=-np.inf,
        scales=[1, 1, 1.5, 1.5],
    ),
    "cumsum": build_model_from_text("a = Abs(x); y = CumSum(a, k)", NCHW_INPUT, k=3),
    "lrn": build_model_from_text("y = LRN<size = 3>(x)", NCHW_INPUT),
    "rms norm": build_model_from_text("y = RMSNormalization(x, k)", NCHW_INPUT, opset=23, k=(6,)),
    "computed prelu slope": build_model_from_text("y = PRelu(x, z)", TWO_NCHW_INPUTS),
}


def assert_finite_results_agree(source, compiled, feeds):
    for expected, actual in zip(run_model(source, feeds), run_model(compiled, feeds), strict=True):
        is_finite = np.isfinite(expected[0])
        assert is_finite.any()
        np.testing.assert_allclose(actual[0][is_finite], expected[0][is_finite], rtol=1e-4, atol=1e-5)


def generate_feeds(model, extreme_value):
    generator, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        is_extreme = generator.random(shape) < 0.15
        feeds[value.name] = np.where(is_extreme, extreme_value, generator.standard_normal(shape)).astype(np.float32)
    return feeds


@pytest.mark.parametrize("name", MODELS)
def test_finite_results_agree_on_every_target(name):
    model = MODELS[name]
    feeds = [generate_feeds(model, value) for value in EXTREME_VALUES]
    for variant in VARIANTS:
        assert_finite_results_agree(model, compile_model(model, **variant, verify=False).to_proto(), feeds)


@pytest.mark.skipif(not HARD_INPUTS.is_dir(), reason="needs ../shared/hard-inputs")
@pytest.mark.parametrize(
    "name",
    [
        *("attention-with-empty-rows", "channel-maximum", "guarded-reciprocal"),
        *("maximum-with-masked-values", "maximum-with-minus-infinity"),
    ],
)
def test_hard_inputs_agree_on_every_target(name):
    model, feeds = onnx.load(HARD_INPUTS / f"{name}.onnx"), dict(np.load(HARD_INPUTS / f"{name}.npz"))
    for variant in VARIANTS:
        assert_finite_results_agree(model, compile_model(model, **variant).to_proto(), [feeds])


@pytest.mark.parametrize("name", ["max", "min", "max of three", "channel max", "row min"])
@pytest.mark.parametrize(
    "variant",
    [{"target": "tidl"}, {"target": "tidl", "sdk": "9.2"}, {"target": "bayes-e"}, {"target": "ax620"}],
    ids=str,
)
def test_extrema_between_layers_stay_fully_offloaded(name, variant):
    model = onnx.ModelProto.FromString(MODELS[name].SerializeToString())
    model.graph.node[-1].output[0] = "extremum"
    model.graph.node.append(onnx.helper.make_node("Sigmoid", ["extremum"], ["y"]))
    assert not compile_model(model, **variant).report.after.host_nodes


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("lower_max_to_row_pool", "max"),
        ("lower_max_to_row_pool", "max of vectors"),
        ("lower_max_to_block_pool", "max"),
        ("lower_max_to_block_pool", "max with low constants"),
        ("lower_lrn_to_shifted_sum", "lrn"),
        ("lower_average_pool_to_shifted_sums", "average pool"),
        ("lower_cumsum_to_shifted_sums", "cumsum"),
        ("saturate_linear_operand", "column gather"),
        ("saturate_where_branches", "guarded reciprocal"),
    ],
)
def test_lowering_is_exact_on_extreme_values(rule, name):
    model = MODELS[name]
    result = rewrite(model, getattr(passes, rule), finite_inputs=False)
    assert result.fired == [rule]
    compiled = onnx_ir.to_proto(passes.Spell("onnx")(result.model).model)
    assert_finite_results_agree(model, compiled, [generate_feeds(model, value) for value in EXTREME_VALUES])


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_shifted_sums_implement_every_cumsum_mode(exclusive, reverse):
    model = build_model_from_text(
        f"y = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x, k)", "float[2,5,3] x", k=-2
    )
    assert rewrite(model, passes.lower_cumsum_to_shifted_sums).changed


def test_saturation_restores_infinities_and_keeps_the_lowest_finite_value():
    model = build_model_from_text("y = Gather(x, k)", "float[4] x", k=[3, 2, 1, 0])
    result = rewrite(model, passes.saturate_linear_operand, finite_inputs=False)
    values = np.float32([-np.inf, np.finfo(np.float32).min, 0.1, np.inf])
    ((actual,),) = run_model(onnx_ir.to_proto(passes.Spell("onnx")(result.model).model), [{"x": values}])
    assert actual.tolist() == values[::-1].tolist()


def test_resize_of_values_near_overflow_is_scaled():
    body = 'w = Where(mask, x, k); y = Resize<mode = "cubic">(w, "", scales)'
    constants = {"mask": CHECKERBOARD, "scales": [1, 1, 2.0, 2.0]}
    assert rewrite(build_model_from_text(body, NCHW_INPUT, k=-1e38, **constants), passes.scale_resize_operand).changed
    assert not rewrite(
        build_model_from_text(body, NCHW_INPUT, k=-1e9, **constants), passes.scale_resize_operand
    ).changed


@pytest.mark.parametrize(
    ("rule", "model", "reason"),
    [
        ("max_as_relu", MODELS["max"], "at least -64"),
        ("gather_as_conv", MODELS["channel gather"], "x is not known to be finite"),
        ("where_as_arithmetic", MODELS["constant mask"], "may not be finite"),
        ("lower_max_to_block_pool", MODELS["max of vectors"], "NCHW"),
        ("lower_max_to_row_pool", build_model_from_text("y = Max(x, z)", "int32[4] x, int32[4] z"), "float"),
        ("lower_cumsum_to_shifted_sums", build_model_from_text("y = CumSum(x, k)", "int32[4] x", k=0), "float"),
        ("lower_lrn_to_shifted_sum", build_model_from_text("y = LRN<size = 3>(x)", "float[1,C,2,2] x"), "static"),
        (
            "lower_average_pool_to_shifted_sums",
            build_model_from_text("y = AveragePool<kernel_shape = [1, 80]>(x)", "float[1,1,2,90] x"),
            "taps",
        ),
        ("saturate_where_branches", MODELS["guarded logarithm"], "free of NaN"),
        (
            "saturate_linear_operand",
            build_model_from_text("t = Tanh(x); y = Gather(t, k)", NCHW_INPUT, k=[0, 0]),
            "is finite",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_near_miss_is_not_rewritten(rule, model, reason):
    lowering = getattr(passes, rule)
    assert reason in rewrite(model, lowering, finite_inputs=False).why_not(lowering)


def test_tidl_gets_no_clip_to_the_float32_range():
    """TIDL would take those bounds as the quantization range."""
    assert "Clip" not in [node.op_type for node in compile_model(MODELS["constant mask"], "tidl").model.graph]


def test_nodes_share_a_search_only_if_they_meet_the_same_preconditions():
    body = "a = Tanh(x); b = Sigmoid(x); p = Max(a, b); c = Erf(z); q = Max(c, a); r = Max(x, z); y = Sum(p, q, r)"
    counts = compile_model(build_model_from_text(body, TWO_NCHW_INPUTS), "ax620").report.count_rewrites()
    assert counts["max_as_relu"] == 2
    assert counts["lower_max_to_row_pool"] + counts["lower_max_to_block_pool"] == 1


def test_mask_rule_rewrites_a_softmax_of_a_graph_input_once():
    body = "m = Equal(ids, one); w = Where(m, fill, zero); a = Add(x, w); s = Mul(k, a); y = Softmax<axis = 2>(s)"
    model = build_model_from_text(body, "float[2,3,7,1] x, int64[3,1,1] ids", one=1, fill=-np.inf, zero=0.0, k=1.1)
    assert compile_model(model, "bayes-e", verify=False).report.count_rewrites()["fill_just_below_scores"] == 1


@pytest.mark.parametrize("target", ["tidl", "bayes-e", "synet"])
def test_gelu_of_the_largest_values_does_not_overflow(target):
    source = build_model_from_text("y = Gelu(x)", NCHW_INPUT, opset=20)
    feeds = [{"x": np.linspace(-3e38, 3e38, 144).astype(np.float32).reshape(1, 4, 6, 6)}]
    assert_finite_results_agree(source, compile_model(source, target).to_proto(), feeds)
