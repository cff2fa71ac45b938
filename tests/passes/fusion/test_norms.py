import pytest

import passes
from compiler.testing import rewrite


def format_graph(body):
    return f"""g (float[1, 3, 4] x) => (float[1, 3, 4] y)
    <float two = {{2}}, float one = {{1}}, float inverse_root = {{-0.5}}, float eps = {{0.05}}, float four = {{4}},
     float[4] gamma = {{1, -2, 3, 0.5}}, float[4] beta = {{0.1, 0.2, -3, 4}}, float[3, 1] rows = {{1, 2, 3}},
     float[3] g3 = {{1, 2, 3}}, int64[1] flat = {{3}}, int64[2] others = {{0, 2}}> {{ {body} }}"""


def format_statistics(axes="-1", square="Pow(d, two)", variance_axes=None):
    return f"""m = ReduceMean<axes=[{axes}]>(x) d = Sub(x, m) p = {square}
    v = ReduceMean<axes=[{variance_axes or axes}]>(p) a = Add(v, eps)"""


DIVIDE = "s = Sqrt(a) y = Div(d, s)"
AFFINE = "s = Sqrt(a) n = Div(d, s) k = Mul(n, {}) y = Add(k, beta)"


@pytest.mark.parametrize("axes", ["-1", "1", "1, 2"])
@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
@pytest.mark.parametrize(
    "end", [DIVIDE, "s = Sqrt(a) r = Reciprocal(s) y = Mul(r, d)", "r = Pow(a, inverse_root) y = Mul(d, r)"]
)
def test_layer_norm_decompositions_are_fused(axes, square, end):
    result = rewrite(format_graph(f"{format_statistics(axes, square)} {end}"), passes.fuse_layer_norm, opset=17)
    assert [op for op in result.ops if op != "Transpose"] == ["LayerNormalization"]


def test_statistics_over_different_axes_are_not_fused():
    result = rewrite(format_graph(f"{format_statistics(variance_axes='1')} {DIVIDE}"), passes.fuse_layer_norm, opset=17)
    assert "different axes" in result.why_not(passes.fuse_layer_norm)


@pytest.mark.parametrize(("scale", "ops"), [("gamma", []), ("rows", ["Mul", "Add"])])
def test_affine_transform_folds_only_along_normalized_axes(scale, ops):
    text = format_graph(f"{format_statistics()} {AFFINE.format(scale)}")
    assert rewrite(text, passes.fuse_layer_norm, passes.fold_affine_into_norm, opset=17).ops[1:] == ops


@pytest.mark.parametrize(("variance_axes", "fires"), [("-1", True), ("1", False)])
def test_tensorflow_decomposition_is_fused(variance_axes, fires):
    body = f"""{format_statistics(square="Mul(d, d)", variance_axes=variance_axes)}
    s = Sqrt(a) r = Reciprocal(s) g = Mul(r, gamma)
    xg = Mul(x, g) mg = Mul(m, g) b = Sub(beta, mg) y = Add(xg, b)"""
    assert rewrite(format_graph(body), passes.fuse_distributed_layer_norm, opset=17).changed == fires


@pytest.mark.parametrize(("on_x", "on_mean", "fires"), [("r", "r", True), ("g", "r", False), ("r", "g", False)])
def test_input_and_mean_must_have_same_scale(on_x, on_mean, fires):
    body = f"""{format_statistics(square="Mul(d, d)")} s = Sqrt(a) r = Reciprocal(s) g = Mul(r, gamma)
    xg = Mul(x, {on_x}) mg = Mul(m, {on_mean}) b = Sub(beta, mg) y = Add(xg, b)"""
    assert rewrite(format_graph(body), passes.fuse_distributed_layer_norm, opset=17).changed == fires


def test_empty_normalized_axis_is_not_fused():
    text = format_graph(f"{format_statistics()} {DIVIDE}").replace("[1, 3, 4]", "[1, 3, 0]")
    assert not rewrite(text, passes.fuse_layer_norm, opset=17).changed


@pytest.mark.parametrize(("count", "fires"), [("four", True), ("two", False)])
def test_keras_decomposition_is_fused(count, fires):
    body = f"""m = ReduceMean<axes=[0, 2]>(x) d = Sub(x, m) q = ReduceSumSquare<axes=[0, 2], keepdims=0>(d)
    v = Div(q, {count}) f = Reshape(m, flat) y = BatchNormalization(x, g3, g3, f, v)"""
    assert rewrite(format_graph(body), passes.fuse_batch_statistics_layer_norm, opset=17).changed == fires


@pytest.mark.parametrize(("power", "fires"), [("two", True), ("four", False)])
def test_rms_norm_is_fused_only_with_exponent_2(power, fires):
    body = f"p = Pow(x, {power}) v = ReduceMean<axes=[-1]>(p) a = Add(v, eps) s = Sqrt(a) r = Div(one, s) y = Mul(x, r)"
    assert (rewrite(format_graph(body), passes.fuse_rms_norm, opset=17).ops == ["RMSNormalization"]) == fires
