import numpy as np
import onnx
import pytest

from compiler import VerificationError, compile_model
from compiler.files.reading import read_model
from compiler.testing import parse, rewrite
from compiler.verification.comparison import compare_models, compute_relative_error
from compiler.verification.domains import has_data_dependent_cost
from patterns import const, ops, rule, var, x
from patterns.ops import Abs, Div, Gather, Greater, Mul, Neg, Relu, Softmax, Tanh


def assert_rule_is_named(text, wrong_rule, *other_rules, target="onnx", **options):
    model = parse(text) if isinstance(text, str) else text
    assert compile_model(model, target, rules=other_rules, **options).report.verification.status == "verified"
    with pytest.raises(VerificationError, match=f"comes from {wrong_rule.name} "):
        compile_model(model, target, rules=[*other_rules, wrong_rule], **options)


@rule(Relu(x))
def scale_relu(op, x):
    return op.Max(x, 0.0) * 1.004


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[64] y, float16[64] z", "y = Relu(x) z = Cast<to=10>(x)"),
        ("float16[64] z", "y = Relu(x) z = Cast<to=10>(y)"),
        ("float[64] y", "h = Cast<to=10>(x) s = Sin(h) w = Cast<to=1>(s) y = Relu(w)"),
        ("float16[64] y", "h = Cast<to=10>(x) s = Sin(h) y = Relu(s)"),
    ],
)
def test_float16_does_not_hide_a_small_error(outputs, body):
    assert_rule_is_named(f"g (float[64] x) => ({outputs}) {{ {body} }}", scale_relu)


@rule(Tanh(x), approximate=True)
def approximate_tanh(op, x):
    return op.Sigmoid(x * 2.0) * 2.0 + -1.005


@pytest.mark.parametrize("body", ["y = Relu(x) z = Tanh(x)", "z = Tanh(x) y = Relu(z)", "y = Relu(x) z = Tanh(y)"])
def test_approximate_rule_does_not_loosen_other_tensors(body):
    text = f"g (float[64] x) => (float[64] y, float[64] z) {{ {body} }}"
    assert_rule_is_named(text, scale_relu, approximate_tanh, approximate=True)


def test_approximate_rule_has_a_bounded_tolerance():
    @rule(Tanh(x), approximate=True)
    def replace_tanh_by_clip(op, x):
        return op.Clip(x, -1.0, 1.0)

    assert_rule_is_named("g (float[64] x) => (float[64] y) { y = Tanh(x) }", replace_tanh_by_clip, approximate=True)


@pytest.mark.parametrize("input_format", [None, "uint8:nhwc"])
def test_preprocessed_input_is_verified_on_pixels(input_format):
    @rule(Abs(x))
    def negate(op, x):
        return op.Neg(x)

    text = "g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Abs(x) }"
    assert_rule_is_named(text, negate, mean=[123.7, 116.3, 103.5], std=[58.4, 57.1, 57.4], input_format=input_format)


@pytest.mark.parametrize("bound", [8.0, 1000.0])
@pytest.mark.parametrize(
    ("dtype", "options"), [("float", {}), ("int32", {}), ("float", {"calibrate": np.ones((3, 1, 64), np.float32)})]
)
def test_rule_that_is_wrong_for_large_values_is_named(bound, dtype, options):
    @rule(Relu(x))
    def clip_relu(op, x):
        return op.Clip(x, 0.0, bound / 2 if dtype == "int32" else bound)

    text = f"g ({dtype}[1, 64] x) => (float[1, 64] y) {{ f = Cast<to=1>(x) y = Relu(f) }}"
    assert_rule_is_named(text, clip_relu, target="tidl" if options else "onnx", **options)


@pytest.mark.parametrize("first_wrong_row", [10, 999])
@pytest.mark.parametrize("indices", ["Identity(ids)", "Cast<to=6>(ids)", "Add(ids, two)"])
def test_token_ids_cover_the_embedding_table(first_wrong_row, indices):
    @rule(Gather(const.table, var.ids).where(lambda gather: gather.input.array[-1].any()))
    def zero_table_rows(op, table, ids):
        return op.Gather(table * (np.arange(1000) < first_wrong_row)[:, None], ids)

    model = parse(f"g (int64[1, 6] ids) => (float[1, 6, 4] y) <int64 two = {{2}}> {{ i = {indices} y = Gather(t, i) }}")
    table = np.random.default_rng(0).standard_normal((1000, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "t"))
    assert_rule_is_named(model, zero_table_rows)


def test_rule_that_is_wrong_only_at_a_threshold_is_named():
    @rule(Greater(x, var.threshold))
    def include_threshold(op, x, threshold):
        return op.GreaterOrEqual(x, threshold)

    for threshold in (0, 2):
        text = f"g (float[64] x) => (bool[64] y) <float t = {{{threshold}}}> {{ y = Greater(x, t) }}"
        assert_rule_is_named(text, include_threshold)


def test_rule_that_is_wrong_only_at_zero_is_named():
    @rule(Abs(x))
    def divide_square_by_root(op, x):
        return x * x / op.Sqrt(x * x)

    assert_rule_is_named("g (float[64] x) => (float[64] y) { y = Abs(x) }", divide_square_by_root)


def test_softmax_that_overflows_is_named():
    @rule(Softmax(x))
    def drop_maximum(op, x):
        return op.Exp(x) / op.ReduceSum(op.Exp(x), [-1])

    assert_rule_is_named("g (float[4, 64] x) => (float[4, 64] y) { y = Softmax(x) }", drop_maximum)


@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_mask_input_takes_zeros_and_ones(dtype):
    @rule(Softmax(x + Mul(var.hidden, const.fill)))
    def ignore_mask(op, x):
        return op.Softmax(x)

    text = f"""g (float[4, 16] x, {dtype}[1, 16] m) => (float[4, 16] y) <float one = {{1}}, float fill = {{-3.4e38}}> {{
        f = Cast<to=1>(m) hidden = Sub(one, f) bias = Mul(hidden, fill) s = Add(x, bias) y = Softmax(s) }}"""
    assert_rule_is_named(text, ignore_mask)


def test_nan_in_the_source_on_an_edge_case_is_not_a_mismatch():
    @rule(Div(x, x))
    def cancel_quotient(op, x):
        return x * 0.0 + 1.0

    assert rewrite("g (float[64] x) => (float[64] y) { q = Div(x, x) y = Relu(q) }", cancel_quotient).changed


def build_cancellation(difference, body):
    """Return a model that subtracts two numbers near 25, which are `difference` apart."""
    text = f"""g (float[256] x) => (float[256] y) <float d0 = {{{difference}}}, float three = {{3}}, float k0 = {{50}}>
        {{ s = Sigmoid(x) a = Mul(s, k0) b = Add(a, d0) {body} }}"""
    return read_model(onnx.shape_inference.infer_shapes(parse(text)))


SUBTRACTION = "y = Sub(b, a)"
SCALED_SUBTRACTION = "c = Div(a, three) d = Div(b, three) e = Sub(d, c) y = Mul(e, three)"


def test_rounding_error_of_an_ill_conditioned_path_is_accepted():
    result = compare_models(build_cancellation(0.01, SUBTRACTION), build_cancellation(0.01, SCALED_SUBTRACTION))
    assert result.status == "verified"
    assert result.output_error > 1e-4


@pytest.mark.parametrize(("difference", "factor"), [(0.01, 1.05), (10, 1.0005)])
def test_error_above_the_rounding_error_is_a_mismatch(difference, factor):
    wrong = f"e = Sub(b, a) k = Constant<value_float = {factor}>() y = Mul(e, k)"
    assert (
        compare_models(build_cancellation(difference, SUBTRACTION), build_cancellation(difference, wrong)).status
        == "mismatch"
    )


@pytest.mark.parametrize("index", [0, 100_000, -1])
def test_relative_error_covers_every_element(index):
    expected = np.full(200_000, 2, np.float32)
    expected[7] = -np.inf
    actual = expected.copy()
    assert compute_relative_error(expected, actual) == 0
    actual[index] = 3
    assert compute_relative_error(expected, actual) == 0.5
    actual[index] = np.nan
    assert compute_relative_error(expected, actual) == np.inf


@pytest.mark.parametrize("target", ["onnx", "tidl"])
@pytest.mark.parametrize("op_type", ["Sigmoid", "Exp", "Softmax"])
def test_small_error_in_float16_arithmetic_is_named(target, op_type):
    @rule(Neg(getattr(ops, op_type)(x).named("activation")))
    def scale_result(op, x, activation):
        return op.like(activation, x) * -1.004

    text = f"g (float16[4, 64] x) => (float16[4, 64] y) {{ a = {op_type}(x) y = Neg(a) }}"
    assert_rule_is_named(text, scale_result, target=target)


def test_float_input_that_is_also_a_condition_takes_negative_values():
    @rule(Relu(x))
    def remove_relu(op, x):
        return op.Abs(x)

    assert_rule_is_named("g (float[64] x) => (float[64] y, bool[64] z) { y = Relu(x) z = Cast<to=9>(x) }", remove_relu)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("n = Cast<to=7>(x) y = ConstantOfShape(n)", True),
        ("n = Shape(x) y = ConstantOfShape(n)", False),
        (
            """y = Loop<body = b (int64 i, bool c, float[1] v) => (bool[1] more, float[1] w)
            { w = Add(v, v) more = Less(w, one) }>(, yes, x)""",
            True,
        ),
    ],
)
def test_sizes_and_trip_counts_that_depend_on_input_values_are_detected(body, expected):
    text = f"g (float[1] x) => (float[N] y) <float one = {{1}}, bool yes = {{1}}> {{ {body} }}"
    assert has_data_dependent_cost(read_model(parse(text))) == expected
