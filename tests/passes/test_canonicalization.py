import pytest

from compiler import InputError
from compiler.testing import assert_same_function, parse
from passes import Spell, fold_constants, fuse, merge_duplicates, simplify
from targets import find_target


def list_ops_after(compiler_pass, text):
    """Return the operator types after constant folding and `compiler_pass` on the model `text`, and check its
    values.
    """
    source = parse(text)
    model = compiler_pass(fold_constants(source)).model
    assert_same_function(source, Spell(find_target("onnx", opset=18))(model).model)
    return [node.op_type for node in model.graph.all_nodes()]


def test_shape_arithmetic_is_folded_and_dead_nodes_are_removed():
    text = """g (float[2, 6] x) => (float[?, ?] y) <int64[2] by = {2, 3}, int64[2] times = {4, 1}> {
        s = Shape(x) d = Div(s, by) m = Mul(d, times) dead = Relu(x) y = Expand(x, s) unused = Expand(x, s) }"""
    assert list_ops_after(fold_constants, text) == ["Expand"]


def test_static_part_of_dynamic_shape_is_folded():
    text = """g (float[n, 6] x) => (float[?, 2, 3] y) <int64[1] first = {0}, int64[2] rest = {2, 3}> {
        s = Shape(x) n = Gather(s, first) t = Concat<axis=0>(n, rest) y = Reshape(x, t) }"""
    assert list_ops_after(fold_constants, text) == ["Reshape"]


@pytest.mark.parametrize(("side", "expected_ops"), [(16, ["Add"]), (1024, ["Tile", "Add"])])
def test_folding_limits_model_growth(side, expected_ops):
    text = f"""g (float[1] x) => (float[?, ?] y) <float[1, 1] k = {{3}}, int64[2] n = {{{side}, {side}}}>
        {{ t = Tile(k, n) y = Add(x, t) }}"""
    assert list_ops_after(fold_constants, text) == expected_ops


def test_terabyte_constant_is_not_allocated():
    text = """g (float[1] x) => (float[?, ?] y) <int64[2] n = {1000000, 1000000}>
        { c = ConstantOfShape(n) e = Exp(c) y = Add(x, e) }"""
    assert len(fold_constants(parse(text)).model.graph) == 3


def test_duplicates_are_merged_except_random_operators():
    text = """g (float[4] x, float[4] z) => (float[4] y) {
        a = Add(x, z) b = Add(z, x) c = Sub(x, z) d = Sub(z, x) r = RandomNormalLike(x) s = RandomNormalLike(x)
        y = Sum(a, b, c, d, r, s) }"""
    assert list_ops_after(merge_duplicates, text) == [
        "Add",
        "Sub",
        "Sub",
        "RandomNormalLike",
        "RandomNormalLike",
        "Sum",
    ]


BRANCHES = """g (float[4] x, bool given) => (float[4] y) <float one = {1}, bool fixed = {1}> {
    outer = Neg(x)
    y = If(%s) <then_branch = t () => (float[4] a) {
        two = Add(one, one) s = Sigmoid(outer) m = Mul(outer, s) a = Mul(m, two) },
                else_branch = e () => (float[4] b) { b = Mul(outer, one) }> }"""


def test_rules_and_folding_apply_in_if_branches():
    assert sorted(list_ops_after(fuse, BRANCHES % "given")) == ["Identity", "If", "Mul", "Neg", "Swish"]


def test_if_with_constant_condition_is_inlined():
    assert list_ops_after(simplify, BRANCHES % "fixed") == ["Neg", "Sigmoid", "Mul", "Mul"]


def test_rules_apply_in_loop_body():
    text = """g (float[3] x) => (float[3] y) <int64 n = {3}, bool go = {1}, float zero = {0}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
            d = Identity(c) same = Add(s, zero) t = Mul(same, x) }> }"""
    assert list_ops_after(simplify, text) == ["Loop", "Identity", "Mul"]


def test_error_names_the_ill_typed_node():
    with pytest.raises(InputError, match="MatMul_y does not fit"):
        fold_constants(parse("g (float[2, 3] x) => (float[2, 3] y) { y = MatMul(x, x) }"))
