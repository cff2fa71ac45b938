import numpy as np
import pytest

import passes
from compiler import compile_model
from compiler.files.writing import serialize_model
from compiler.testing import parse, rewrite
from patterns.semantics.runtime import Session
from tests.near_misses import get_match_failure, parametrize_near_misses


def compile_verified(text, opset=18, target="tidl"):
    """Compile `text`, assert that it verifies, and return the result and the operator types on the host."""
    result = compile_model(parse(text, opset), target)
    assert result.report.verification.status == "verified"
    return result, [node.op for node in result.report.after.host_nodes]


FLOAT16_GRAPH = """g (float16[1, 2, 16, 16] x) => (float16[1, 2, 16, 16] y) {
    a = Sigmoid(x) f32 = Cast<to=1>(a) b = Mul(f32, f32) f16 = Cast<to=10>(b) y = Add(f16, x) }"""


def test_float16_is_cast_only_at_graph_inputs_and_outputs():
    result, _ = compile_verified(FLOAT16_GRAPH)
    assert "widen_half_floats" in result.report.count_rewrites()
    assert [node.op_type for node in result.model.graph] == ["Cast", "Sigmoid", "Mul", "Add", "Cast"]
    assert {value.dtype.name for value in (*result.model.graph.inputs, *result.model.graph.outputs)} == {"FLOAT16"}


def test_float16_is_unchanged_without_accelerator():
    assert "widen_half_floats" not in compile_verified(FLOAT16_GRAPH, target="onnx")[0].report.count_rewrites()


@pytest.mark.parametrize(
    ("name", "body"), [("reduce_to_vector", "s = ReduceMean<keepdims=0>(x)"), ("gather_to_vector", "s = Gather(x, i)")]
)
def test_scalars_are_computed_as_vectors(name, body):
    text = f"g (float[8] x) => (float[8] y) <int64 i = {{2}}> {{ {body} e = Exp(s) y = Mul(x, e) }}"
    result = rewrite(text, getattr(passes, name), passes.compute_scalars_as_vectors)
    assert all(len(node.outputs[0].shape) for node in result.model.graph)
    assert not rewrite(text.replace("<keepdims=0>", "").replace("int64 i", "int64[1] i"), getattr(passes, name)).changed


def test_float16_scalar_causes_no_rewrite_cycle():
    compile_verified("g (float16 x) => (float16 y) { a = Add(x, x) w = Cast<to=1>(a) e = Exp(w) y = Cast<to=10>(e) }")


GUARDED_SOFTMAX = "m = Where(mask, zero, fill) s = Add(x, m) p = Softmax(s) bad = IsNaN(p) y = Where(bad, zero, p)"


def format_attention_graph(body, fill="-inf"):
    return f"""g (float[1, 2, 8, 8] x, int64[1, 8] tokens) => (float[1, 2, 8, 8] y)
    <float fill = {{{fill}}}, float zero = {{0}}, int64 pad = {{0}}, int64[4] shape = {{1, 2, 8, 8}}>
    {{ is_pad = Equal(tokens, pad) is_token = Not(is_pad) mask = Expand(is_token, shape) {body} }}"""


def run_attention(model, tokens, scale=1):
    x = np.random.default_rng(0).standard_normal((1, 2, 8, 8), np.float32) * scale
    return Session(model if isinstance(model, bytes) else serialize_model(model)).run(
        {"x": x, "tokens": np.array([tokens])}
    )["y"]


@pytest.mark.parametrize("fill", ["-inf", "-3.4e38", "-10000"])
def test_masked_softmax_is_offloaded_with_clamped_mask_value(fill):
    text = format_attention_graph("m = Where(mask, x, fill) y = Softmax(m)", fill)
    result, host_ops = compile_verified(text)
    assert "fill_just_below_scores" in result.report.count_rewrites()
    assert not host_ops
    assert np.isfinite(run_attention(result.model, [0] * 8)).all()
    tokens = [5, 0, -3, 0, 0, 1, 1, 0]
    expected = run_attention(parse(text).SerializeToString(), tokens, 300)
    np.testing.assert_allclose(run_attention(result.model, tokens, 300), expected, atol=1e-6)


def test_gathered_boolean_mask_is_offloaded():
    order = "order = Constant<value_ints = [7, 6, 5, 4, 3, 2, 1, 0]>()"
    _, host_ops = compile_verified(
        format_attention_graph(
            f"{order} kept = Gather<axis=1>(is_token, order) m = Where(kept, x, fill) y = Softmax(m)"
        )
    )
    assert not host_ops


def test_small_mask_value_is_preserved():
    result, host_ops = compile_verified(
        format_attention_graph("s = Tanh(x) m = Where(mask, s, fill) y = Softmax(m)", "-2")
    )
    assert "where_with_indicator" in result.report.count_rewrites()
    assert not host_ops


def test_fully_masked_row_is_zero():
    result, host_ops = compile_verified(format_attention_graph(GUARDED_SOFTMAX))
    assert "zero_hidden_weights" in result.report.count_rewrites()
    assert not host_ops
    assert not run_attention(result.model, [0] * 8).any()


def test_attention_with_variable_mask_is_offloaded():
    result, host_ops = compile_verified(format_attention_graph("y = Attention(x, x, x, mask)"), 23)
    assert "attend_with_indicator" in result.report.count_rewrites()
    assert not host_ops
    assert not run_attention(result.model, [0] * 8).any()


@parametrize_near_misses(
    [
        ("widen_half_floats", "g (float16[4] x) => (float[4] y) { y = Cast<to=1>(x) }", "neither a constant nor"),
        ("compute_scalars_as_vectors", "g (int64 x) => (int64 y) { y = Neg(x) }", "condition"),
        ("where_with_indicator", format_attention_graph("y = Where(mask, x, fill)"), "may not be finite"),
    ]
)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model, opset=23)
