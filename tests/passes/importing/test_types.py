"""float64 regions, integer indices, masks and one-hot encodings take types that accelerators have."""

import numpy as np
import pytest

import passes
from compiler import compile_model
from compiler.testing import parse, rewrite
from compiler.verification.sessions import create_session

SMALL_SUBGRAPH = """g (float[2, 4] x) => (float[2, 4] y)
<double mean = {0.1}, double spread = {0.3}, double large = {100000.01}, double tiny = {1e-5}, double huge = {1e30}> {
    t = Tanh(x) d = Cast<to = 11>(t) %s y = Cast<to = 1>(r) }"""
ONE_HOT = """g (int32[6] ids) => (float[6, 2] y) <float[3, 2] table = {1, 2, 3, 4, 5, 6}, int64[1] last = {1},
    int32[3] classes = {%s}, int64 depth = {3}, float[2] values = {0, 1}> { %s y = MatMul(hot, table) }"""
COMPARISON = "column = Unsqueeze(ids, last) equal = Equal(column, classes) hot = Cast<to = 1>(equal)"
OPERATOR = "wide = Cast<to = 7>(ids) hot = OneHot(wide, depth, values)"


def has_doubles(result):
    return any(value.dtype.name == "DOUBLE" for node in result.model.graph for value in node.outputs)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Sub(d, mean) r = Div(s, spread)",
        "s = Mul(d, d) a = Add(s, mean) q = Sqrt(a) r = Div(d, q)",
        "s = Mul(d, spread) r = Mul(s, s)",
    ],
)
def test_well_conditioned_doubles_become_floats(nodes):
    assert not has_doubles(rewrite(SMALL_SUBGRAPH % nodes, passes.narrow_doubles))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Add(d, large) r = Sub(s, large)",
        "s = Sub(d, mean) r = Div(s, tiny)",
        "s = Mul(d, huge) a = Mul(s, huge) b = Div(a, huge) r = Div(b, huge)",
        "s = Div(d, spread) r = Floor(s)",
    ],
)
def test_ill_conditioned_doubles_stay(nodes):
    assert has_doubles(rewrite(SMALL_SUBGRAPH % nodes, passes.narrow_doubles))


def test_other_doubles_need_approximate():
    model = parse(SMALL_SUBGRAPH % "s = Mul(d, spread) r = Sub(s, d)")
    assert any("--approximate allows" in node.remedy for node in compile_model(model, "tidl").report.after.host_nodes)
    result = rewrite(SMALL_SUBGRAPH % "s = Mul(d, spread) r = Softmax(s)", passes.narrow_ill_conditioned_doubles)
    assert not has_doubles(result)


@pytest.mark.parametrize(("dtype", "expected"), [("int64", ["Cast", "Unsqueeze"]), ("double", ["Unsqueeze", "Cast"])])
def test_integer_mask_is_cast_before_it_moves(dtype, expected):
    text = f"""g ({dtype}[4] mask) => (float[1, 4] y) <int64[1] first = {{0}}> {{
        u = Unsqueeze(mask, first) y = Cast<to = 1>(u) }}"""
    assert rewrite(text, passes.cast_before_movement).ops == expected


@pytest.mark.parametrize(
    ("dtype", "factor", "is_folded"), [("int64", 0, True), ("int64", 2, False), ("float", 0, False)]
)
def test_product_with_zero_is_folded_if_the_operand_is_finite(dtype, factor, is_folded):
    text = f"""g (float[4] x, {dtype} rate) => (float[4] y) <{dtype} k = {{{factor}}}> {{
        p = Mul(rate, k) f = Cast<to = 1>(p) y = Add(x, f) }}"""
    assert rewrite(text, passes.fold_product_with_zero, finite_inputs=False).changed == is_folded


@pytest.mark.parametrize(("dtype", "is_narrowed"), [("int32", True), ("uint8", True), ("int64", False)])
def test_indices_that_start_narrow_stay_int32(dtype, is_narrowed):
    text = f"""g (float[260, 2] x, {dtype}[3] ids) => (float[1, 3, 2] y) <int64 one = {{1}}, int64[1] first = {{0}}> {{
        wide = Cast<to = 7>(ids) next = Add(wide, one) row = Unsqueeze(next, first) y = Gather(x, row) }}"""
    graph = rewrite(text, passes.narrow_indices).model.graph
    assert (graph[-1].inputs[1].dtype.name == "INT32") == is_narrowed


@pytest.mark.parametrize(
    ("nodes", "rule"), [(COMPARISON, passes.gather_one_hot_rows), (OPERATOR, passes.gather_one_hot_operator_rows)]
)
def test_one_hot_product_becomes_a_gather_for_every_index(nodes, rule):
    source, result = (rewrite(ONE_HOT % ("0, 1, 2", nodes), *rules) for rules in ([], [rule]))
    assert result.ops[-1] == "Gather"
    feeds = {"ids": np.int32([-900, -3, -1, 2, 3, 900])}
    expected, actual = (create_session(each.model).run(feeds)["y"] for each in (source, result))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("nodes", [COMPARISON, OPERATOR])
def test_unchecked_gather_is_approximate(nodes):
    report = compile_model(parse(ONE_HOT % ("0, 1, 2", nodes)), "bayes-e", approximate=True).report
    assert not report.after.host_nodes
    assert any("_unchecked" in note for note in report.notes)


def test_comparison_with_other_classes_is_no_one_hot_encoding():
    assert not rewrite(ONE_HOT % ("0, 2, 1", COMPARISON), passes.gather_one_hot_rows).changed
