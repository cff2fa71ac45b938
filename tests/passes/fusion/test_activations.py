import pytest

import passes
from compiler.testing import rewrite

CONSTANTS = {
    "root": 1.4142135,
    "inverse": 0.70710678,
    "one": 1,
    "half": 0.5,
    "zero": 0,
    "three": 3,
    "six": 6,
    "cubic": 0.044715,
    "tanh_scale": 0.7978845608,
    "quick": 1.702,
}


def format_graph(body, dtype="float", **overrides):
    constants = ", ".join(f"{dtype} {name} = {{{value}}}" for name, value in (CONSTANTS | overrides).items())
    return f"g ({dtype}[2, 8] x) => ({dtype}[2, 8] y) <{constants}> {{ {body} }}"


ERF = "s = Div(x, root) e = Erf(s) g = Add(one, e)"
TANH = "c = Pow(x, three) d = Mul(c, cubic) p = Add(x, d) s = Mul(p, tanh_scale) t = Tanh(s) g = Add(t, one)"
RELU6 = "s = Add(x, three) c = Clip(s, zero, six)"

# Rule name, decomposition, expected operator, and the constant to change for a near miss.
DECOMPOSITIONS = [
    ("fuse_gelu", f"{ERF} m = Mul(g, x) y = Mul(m, half)", "Gelu", "root"),
    ("fuse_gelu", f"{ERF} h = Mul(x, half) y = Mul(h, g)", "Gelu", "half"),
    ("fuse_gelu", "s = Mul(x, inverse) e = Erf(s) g = Add(e, one) h = Mul(half, g) y = Mul(x, h)", "Gelu", "one"),
    ("fuse_tanh_gelu", f"{TANH} h = Mul(half, x) y = Mul(h, g)", "Gelu", "cubic"),
    ("fuse_swish", "n = Neg(x) e = Exp(n) d = Add(e, one) y = Div(x, d)", "Swish", "one"),
    ("fuse_hard_swish", f"{RELU6} m = Mul(x, c) y = Div(m, six)", "HardSwish", "three"),
    ("fuse_hard_sigmoid", f"{RELU6} y = Div(c, six)", "HardSigmoid", "zero"),
    ("fuse_mish", "e = Exp(x) p = Add(e, one) l = Log(p) t = Tanh(l) y = Mul(t, x)", "Mish", "one"),
]


@pytest.mark.parametrize(("name", "body", "fused", "constant"), DECOMPOSITIONS)
def test_decomposition_fuses_only_with_matching_constants(name, body, fused, constant):
    rule = getattr(passes, name)
    assert rewrite(format_graph(body), rule).ops == [fused]
    near_miss = rewrite(format_graph(body, **{constant: 1.5}), rule)
    assert not near_miss.changed
    assert "1.5 is not near" in near_miss.why_not(rule)


def test_quick_gelu_fuses_to_swish():
    assert rewrite(format_graph("q = Mul(x, quick) s = Sigmoid(q) y = Mul(x, s)"), passes.fuse_swish).ops == ["Swish"]


def test_float64_is_not_fused():
    assert not rewrite(format_graph("s = Sigmoid(x) y = Mul(x, s)", "double"), passes.fuse_swish).changed


def test_min_max_fuse_to_clip_only_with_ordered_bounds():
    assert rewrite(format_graph("m = Max(x, zero) y = Min(m, half)"), passes.fuse_clip).ops == ["Clip"]
    assert not rewrite(format_graph("m = Min(x, zero) y = Max(m, half)"), passes.fuse_clip).changed
