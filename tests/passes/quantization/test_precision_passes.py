import numpy as np
import onnx

from compiler import compile_model
from compiler.quantization.simulation import simulate
from compiler.testing import parse
from compiler.verification.sessions import create_session


def build_model(shape, body, result=None, **constants):
    model = parse(f"g (float{list(shape)} x) => (float{result or list(shape)} y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(a), name) for name, a in constants.items())
    return model


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def list_op_types(result):
    return [node.op_type for node in result.model.graph]


RATIO = build_model(
    (1, 8, 4, 4), "a = Conv(x, w) e = Exp(x) r = Sqrt(e) [divide] y = Div(a, r)", w=draw_normal(8, 8, 1, 1)
)


def test_div_is_decomposed_and_its_reciprocal_fuses_with_sqrt():
    result = compile_model(RATIO, "bayes-e")
    assert "Div" not in list_op_types(result)
    assert [len(layer.nodes) for layer in result.plan.groups if layer.kind == "Rsqrt"] == [2]


def test_div_is_kept_on_the_host_and_on_targets_with_a_divider():
    assert "Div" in list_op_types(compile_model(RATIO, "bayes-e", keep_on_host=["divide"]))
    assert "Div" in list_op_types(compile_model(RATIO, "ax650"))


def build_attention(height, width):
    """Two heads, over the pixels of an image and a class token."""
    projections = "".join(
        f"{n}1 = MatMul(t, w{n})  {n}2 = Reshape({n}1, heads)  {n} = Transpose<perm={order}>({n}2) "
        for n, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    body = f"""
        heads = Constant<value_ints=[1, -1, 2, 32]>()  flat = Constant<value_ints=[1, -1, 64]>()
        last = Transpose<perm=[0, 2, 3, 1]>(x)  pixels = Reshape(last, flat)  t = Concat<axis=1>(token, pixels)
        {projections}  s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, v)  b = Transpose<perm=[0, 2, 1, 3]>(a)
        c = Reshape(b, flat)  y = MatMul(c, wo)"""
    weights = {name: draw_normal(64, 64, seed=seed) / 8 for seed, name in enumerate(["wq", "wk", "wv", "wo"], 1)}
    return build_model((1, 64, height, width), body, "[?, ?, ?]", token=draw_normal(1, 1, 64), **weights)


def has_zeroed_queries(result):
    return any(rule.count for step in result.report.passes for rule in step.rules if rule.name == "zero_spare_queries")


def test_padding_query_prevents_saturation_on_a_uniform_input():
    samples = draw_normal(4, 64, 14, 14) + 0.3
    uniform = [{"x": np.full((1, 64, 14, 14), 0.3, np.float32)}]  # every query attends to every key
    extended, baseline = (
        compile_model(build_attention(14, 14), "bayes-e", calibrate=samples, skip=skip)
        for skip in ([], ["add-headroom"])
    )
    assert has_zeroed_queries(extended)
    assert extended.report.verification.status == "verified"
    expected = create_session(extended.model).run(uniform[0])["y"]
    errors = [np.abs(create_session(simulate(r)).run(uniform[0])["y"] - expected).max() for r in (extended, baseline)]
    assert errors[0] < errors[1] / 3


def test_queries_are_kept_without_samples_or_padding_positions():
    assert not has_zeroed_queries(compile_model(build_attention(14, 14), "bayes-e"))
    assert not has_zeroed_queries(
        compile_model(build_attention(15, 17), "bayes-e", calibrate=draw_normal(2, 64, 15, 17))
    )
