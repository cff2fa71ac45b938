import pytest

import passes
from compiler.testing import rewrite
from patterns import rule, var
from patterns.ops import Identity
from tests.near_misses import get_match_failure


def format_graph(body):
    return f"""g (float[2, 3] x, float[1, 3] row, float[n, 3] any) => (int64[?] size, float[?] y)
    <float zero = {{0}}, float one = {{1}}, float tiny = {{1e-9}}, float minus = {{-1}}, float[2, 1, 1] ones = {{1, 1}},
     int64[1] i0 = {{0}}, int64[1] i1 = {{1}}, int64[1] i2 = {{2}}, int64[1] i3 = {{3}}, int64[1] back = {{-1}},
     int64[1] far = {{-9}}, int64[2] same = {{2, 3}}, int64[2] other = {{3, 2}}, int64[2] copy = {{0, -1}},
     int64[2] parts = {{1, 2}}, int64[4] none = {{0, 0, 0, 0}}, int64[4] some = {{0, 1, 0, 0}}, bool yes = {{1}},
     bool[3] mixed = {{1, 0, 1}}, float[3] mask = {{0, -inf, 0}}, float[2, 1] row_mask = {{0, -inf}}>
    {{ {body} n = Neg(r) size = Shape(n) y = Reshape(n, back) }}"""


GUARD = "t = Tanh(x) s = Add(t, {}) p = Softmax(s) bad = IsNaN(p) r = Where(bad, zero, p)"
FILLED = """d = Shape(any) m = ConstantOfShape<value=float[1] {{{}}}>(d) t = Tanh(any) s = Add(t, m)
    p = Softmax(s) bad = IsNaN(p) r = Where(bad, zero, p)"""
BRANCHED = """top = ReduceMax<keepdims=0>(x) c = Equal(top, top) m = If(c) <
    then_branch = t () => (float[2, 1] a) { a = Identity(row_mask) },
    else_branch = e () => (float[2, 1] b) { b = Neg(row_mask) }> """

# The rule, a graph in which it fires, and a near miss.
CASES = [
    ("drop_copy", "r = Sum(x)", "r = Sum(x, x)"),
    ("drop_dropout", "r = Dropout(x)", "r = Dropout(x, zero, yes)"),
    ("drop_cast", "r = Cast<to=1>(x)", "h = Cast<to=10>(x) r = Cast<to=1>(h)"),
    ("resolve_cast_like", "r = CastLike(x, row)", "r = Cast<to=1>(x)"),
    ("skip_lossless_cast", "d = Cast<to=11>(x) r = Cast<to=1>(d)", "h = Cast<to=10>(x) r = Cast<to=1>(h)"),
    ("drop_neutral_arithmetic", "r = Add(zero, x)", "r = Add(x, tiny)"),
    ("drop_neutral_arithmetic", "r = Div(x, one)", "r = Div(one, x)"),
    ("drop_neutral_arithmetic", "r = Mul(one, x)", "r = Mul(x, ones)"),
    ("drop_reshape", "r = Expand(x, same)", "r = Expand(row, same)"),
    ("drop_whole_slice", "r = Slice(x, i0, i3, i1)", "r = Slice(x, back, far, i1, back)"),
    ("drop_pad", "r = Pad(x, none)", "r = Pad(x, some)"),
    ("drop_empty_parts", "e = Slice(x, i0, i0, i0) r = Concat<axis=0>(x, e)", "r = Concat<axis=0>(x, row)"),
    ("drop_decided_where", "r = Where(yes, x, row)", "r = Where(yes, row, x)"),
    ("drop_decided_where", "r = Where(yes, x, zero)", "r = Where(mixed, x, zero)"),
    ("drop_expand_before_broadcast", "e = Expand(row, same) r = Sub(e, x)", "e = Expand(row, same) r = Sub(e, row)"),
    ("drop_clip", "r = Clip(x)", "r = Clip(x, , one)"),
    ("merge_relu_and_clip", "c = Clip(x, minus, one) r = Relu(c)", "c = Clip(x, , minus) r = Relu(c)"),
    ("drop_empty_row_guard", GUARD.format("mask"), GUARD.format("row_mask")),
    ("drop_empty_row_guard", FILLED.format("-9"), FILLED.format("-inf")),
    ("drop_empty_row_guard", "m = Tanh(row) " + GUARD.format("m"), BRANCHED + GUARD.format("m")),
    ("merge_reshapes", "a = Reshape(x, other) r = Reshape(a, copy)", "a = Unsqueeze(any, i0) r = Reshape(a, copy)"),
    ("spell_as_reshape", "r = Unsqueeze(x, i0)", "r = Unsqueeze(any, i0)"),
    ("merge_transposes", "t = Transpose(x) r = Transpose(t)", "t = Transpose(x) a = Abs(t) r = Transpose(a)"),
    ("transpose_as_reshape", "r = Transpose(row)", "r = Transpose(x)"),
    (
        "merge_transposes_across_reshape",
        "t = Transpose(x) u = Unsqueeze(t, i0) s = Shape(u) a = Reshape(t, s) r = Transpose<perm=[0, 2, 1]>(a)",
        "t = Transpose(x) a = Reshape(t, same) r = Transpose(a)",
    ),
    (
        "merge_slices",
        "a = Slice(x, back, far, i1, back) r = Slice(a, i1, i3, back)",
        "a = Slice(x, i1, i2, i0) r = Slice(a, i1, i3, i1)",
    ),
    (
        "slice_one_part",
        "c = Concat<axis=0>(row, x) r = Slice(c, i2, i3, i0)",
        "c = Concat<axis=0>(row, x) r = Slice(c, i0, i2, i0)",
    ),
    (
        "drop_split_and_concat",
        "a, b = Split<axis=1>(x, parts) r = Concat<axis=1>(a, b)",
        "a, b = Split<axis=1>(x, parts) r = Concat<axis=1>(b, a)",
    ),
    ("drop_single_split", "r = Split(x, i2)", "r, b = Split<axis=1>(x, parts)"),
]


@pytest.mark.parametrize(("name", "match", "near_miss"), CASES, ids=[case[0] for case in CASES])
def test_rule_fires_on_match_and_not_on_near_miss(name, match, near_miss):
    assert rewrite(format_graph(match), getattr(passes, name)).changed
    assert not rewrite(format_graph(near_miss), getattr(passes, name)).changed


def test_cast_like_with_unknown_type_is_unchanged():
    header = '<ir_version: 8, opset_import: ["" : 18, "custom" : 1]>'
    text = header + "g (float[2] x) => (float[2] y) { u = custom.Unknown(x) y = CastLike(x, u) }"
    assert "known type" in get_match_failure("resolve_cast_like", text)


def test_node_that_becomes_constant_is_folded():
    text = format_graph("k = Abs(row) u = Squeeze(k, i0) r = Where(yes, mask, u)")
    assert not rewrite(text, passes.fold_new_constants).changed
    assert "Neg" not in rewrite(text, passes.drop_decided_where, passes.fold_new_constants).ops


def test_shape_that_becomes_static_is_folded():
    @rule(Identity(var.data))
    def copy_with_static_shape(op, data):
        return op.Reshape(data, [2, 3])

    text = """g (float[2, n] x) => (int64[2] size) <int64[2] zeros = {0, 0}, int64[2] ends = {2, 3}>
    { c = Slice(x, zeros, ends) i = Identity(c) size = Shape(i) }"""
    assert not rewrite(text, passes.fold_static_shape).changed
    assert "fold_static_shape" in rewrite(text, copy_with_static_shape, passes.fold_static_shape).fired


RESIZE = """g (float[1,2,5,5] x) => (float[1,2,5,5] y) <float[4] scales = {1,1,1,%s}> {
    resized = Resize<mode="cubic">(x, , scales)
    y = Relu(resized)
}"""


def test_resize_with_scale_1_is_removed():
    assert rewrite(RESIZE % 1, passes.drop_resize).ops == ["Relu"]


def test_resize_whose_scale_only_rounds_to_same_size_is_unchanged():
    assert not rewrite(RESIZE % 1.1, passes.drop_resize).changed
