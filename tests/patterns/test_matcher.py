import numpy as np
import pytest

from compiler.testing import parse, rewrite
from passes import Rewrites
from patterns import RewriteCycle, const, near, require, rule, var, x
from patterns.ops import Abs, Clip, Cos, LeakyRelu, Neg, Relu, Sin, Split


def format_graph(body, outputs="float[4] y", constants="float two = {2}"):
    return f"g (float[4] x, float[4] z) => ({outputs}) <{constants}> {{ {body} }}"


@rule(x * near(2))
def double_by_adding(op, x):
    return x + x


@rule(Abs(Neg(x)))
def remove_negation(op, x):
    return op.Abs(x)


@pytest.mark.parametrize("operands", ["x, two", "two, x"])
def test_commutative_operands_match_in_either_order(operands):
    assert rewrite(format_graph(f"y = Mul({operands})"), double_by_adding).ops == ["Add"]


def test_non_commutative_operands_match_in_order():
    @rule(x / 2)
    def halve(op, x):
        return x * 0.5

    assert rewrite(format_graph("y = Div(x, two)"), halve).changed
    assert not rewrite(format_graph("y = Div(two, x)"), halve).changed


@pytest.mark.parametrize(("factor", "matches"), [("2.000001", True), ("2.001", False)])
def test_constants_match_within_their_tolerance(factor, matches):
    assert (
        rewrite(format_graph("y = Mul(x, k)", constants=f"float k = {{{factor}}}"), double_by_adding).changed == matches
    )


def test_constant_that_increases_the_rank_fails_to_match():
    result = rewrite(format_graph("y = Mul(x, k)", "float[1, 4] y", "float[1, 1] k = {2}"), double_by_adding)
    assert "shape" in result.why_not(double_by_adding)


def test_input_with_default_is_not_constant():
    text = "g (float[4] x, float two) => (float[4] y) <float two = {2}> { y = Mul(x, two) }"
    assert not rewrite(text, double_by_adding).changed


def test_repeated_capture_binds_one_value():
    @rule(x + x)
    def double(op, x):
        return x * 2

    assert rewrite(format_graph("y = Add(x, x)"), double).changed
    assert "z is not x" in rewrite(format_graph("y = Add(x, z)"), double).why_not(double)


def test_absent_optional_input_binds_its_default():
    @rule(Clip(x, const.low.default(-np.inf), const.high))
    def lower_clip(op, x, low, high):
        return op.Min(op.Max(x, low), high)

    assert rewrite(format_graph("y = Clip(x, , two)"), lower_clip).ops == ["Max", "Min"]


def test_attribute_guards_see_defaults():
    @rule(LeakyRelu(x, alpha=0))
    def replace_by_relu(op, x):
        return op.Relu(x)

    assert rewrite(format_graph("y = LeakyRelu<alpha=0.0>(x)"), replace_by_relu).ops == ["Relu"]
    assert "alpha of LeakyRelu" in rewrite(format_graph("y = LeakyRelu(x)"), replace_by_relu).why_not(replace_by_relu)


@pytest.mark.parametrize(
    "text",
    [
        format_graph("n = Neg(x) a = Abs(n) y = Add(a, n)"),
        format_graph("n = Neg(x) y = Abs(n)", "float[4] y, float[4] n"),
    ],
)
def test_intermediate_value_with_outside_use_blocks_the_match(text):
    assert "n is also used outside the pattern" in rewrite(text, remove_negation).why_not(remove_negation)


def test_shared_node_is_kept_for_its_other_consumers():
    @rule(Abs(Neg(x).shared()))
    def remove_shared_negation(op, x):
        return op.Abs(x)

    result = rewrite(format_graph("n = Neg(x) a = Abs(n) y = Add(a, n)"), remove_shared_negation)
    assert (result.fired, result.ops) == (["remove_shared_negation"], ["Neg", "Abs", "Add"])


@rule(Sin(x), Cos(x))
def rewrite_with_half_angle(op, x):
    tangent = op.Tan(x * 0.5)
    square = tangent * tangent
    return [tangent * 2 / (square + 1), (1 - square) / (square + 1)]


@pytest.mark.parametrize("body", ["s = Sin(x) r = Relu(s) c = Cos(x)", "c = Cos(x) r = Relu(c) s = Sin(x)"])
def test_several_roots_are_replaced_together(body):
    result = rewrite(format_graph(f"{body} y = Sum(r, s, c)"), rewrite_with_half_angle)
    assert result.ops.count("Tan") == 1
    assert not {"Sin", "Cos"} & set(result.ops)


def test_roots_must_consume_the_same_value():
    result = rewrite(format_graph("s = Sin(x) c = Cos(z) y = Add(s, c)"), rewrite_with_half_angle)
    assert "no other consumer of the same inputs" in result.why_not(rewrite_with_half_angle)


def test_every_used_output_must_be_replaced():
    @rule(Split(x, ...))
    def slice_first_half(op, x):
        return op.slice(x, 0, 0, 2)

    split = "y, rest = Split<num_outputs=2>(x)"
    assert rewrite(format_graph(split, "float[2] y"), slice_first_half).ops == ["Slice"]
    assert "rest is used too" in rewrite(format_graph(split, "float[2] y, float[2] rest"), slice_first_half).why_not(
        slice_first_half
    )


def test_rules_are_applied_to_a_fixed_point():
    assert rewrite(format_graph("a = Neg(x) b = Neg(a) c = Neg(b) y = Abs(c)"), remove_negation).ops == ["Abs"]


def test_rewrite_cycle_error_names_its_rules():
    @rule(x + x)
    def double_by_scaling(op, x):
        return x * 2

    with pytest.raises(RewriteCycle, match="double_by_adding, double_by_scaling"):
        Rewrites([double_by_adding, double_by_scaling, remove_negation])(parse(format_graph("y = Add(x, x)")))


def test_failed_match_leaves_no_uses_and_reports_its_reason():
    @rule(Relu(x))
    def require_matrix(op, x):
        require(op.Abs(x).rank == 2, "needs a matrix")

    result = rewrite(format_graph("y = Relu(x)"), require_matrix)
    assert len(result.model.graph.inputs[0].uses()) == 1
    assert result.why_not(require_matrix) == "at Relu Relu_y: needs a matrix"
    assert result.why_not(remove_negation) == "there is no Abs"


def test_unknown_shape_fails_the_match():
    @rule(Relu(x))
    def read_static_shape(op, x):
        return op.Max(x, np.zeros(x.shape))

    assert "no static shape" in rewrite("g (float[n] x) => (float[n] y) { y = Relu(x) }", read_static_shape).why_not(
        read_static_shape
    )


def test_parameter_without_capture_fails_at_rule_definition():
    with pytest.raises(TypeError, match="has no capture named other"):
        rule(Relu(var.data))(lambda op, other: other)


def test_rewrite_helper_detects_a_wrong_rule():
    @rule(Relu(x))
    def relu_as_abs(op, x):
        return op.Abs(x)

    with pytest.raises(AssertionError, match="mismatch"):
        rewrite(format_graph("y = Relu(x)"), relu_as_abs)
