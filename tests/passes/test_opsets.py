"""Upgrading old opsets, and converting newer operators to opset 11."""

import numpy as np
import onnx
import pytest

from compiler import compile_model
from compiler.files.writing import serialize_model
from compiler.testing import assert_same_function, parse
from patterns.semantics.runtime import Session
from tests.near_misses import get_match_failure, parametrize_near_misses
from tests.small_models import build_one_node_model

NCHW_GRAPH = "g (float[1, 4, 4, 6] x) => (float[?, ?, ?, ?] y) <%s> { %s }"
SCALES = "float[4] k = {1, 1, 2, 1.5}"
SCAN = """g (float[2, 3] first, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] y) {
    last, y = Scan("", first, x) <num_scan_inputs=1, directions=[1], body=b (float[3] s, float[3] e) =>
        (float[3] t, float[3] o) { t = Add(s, e) o = Neg(t) }> }"""
LOOP = """g (float[3] x) => (float[3] y, float[?, 1, 3] all) <int64 n = {3}, bool go = {1}> {
    y, all = Loop(n, go, x) <body=b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[1, 3] o) {
        d = Identity(c) t = Add(s, x) o = Unsqueeze<axes=[0]>(t) }> }"""

OLD_OPSET_CASES = [
    (7, NCHW_GRAPH % (SCALES, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)")),
    (9, NCHW_GRAPH % (SCALES, 'y = Upsample<mode="linear">(x, k)')),
    (10, NCHW_GRAPH % ("float[4] k = {1, 1, 0.6, 1.5}", "y = Resize(x, k)")),
    (7, NCHW_GRAPH % (SCALES, "c = Clip<min=-0.5>(x) y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(c)")),
    (9, NCHW_GRAPH % (SCALES, "s = Slice<starts=[1], ends=[3], axes=[2]>(x) y, i = TopK<k=2>(s)")),
    (8, NCHW_GRAPH % (SCALES, "y = BatchNormalization<spatial=1>(x, k, k, k, k)")),
    (11, NCHW_GRAPH % (SCALES, "s = Softmax(x) y = LogSoftmax<axis=2>(s)")),
    (12, NCHW_GRAPH % (SCALES, "a, b = Split<axis=1>(x) y = ReduceSum<axes=[-1]>(b)")),
    (18, NCHW_GRAPH % ("float[2] k = {2, -3}", "y = GroupNormalization<num_groups=2>(x, k, k)")),
    (8, SCAN),
    (11, LOOP),
]


@pytest.mark.parametrize("output_opset", [11, 13, 18, 24])
@pytest.mark.parametrize(("opset", "text"), OLD_OPSET_CASES, ids=range(len(OLD_OPSET_CASES)))
def test_old_opset_model_converts_with_same_values(opset, text, output_opset):
    result = compile_model(parse(text, opset), "onnx", opset=output_opset)
    assert (result.report.opset, result.report.verification.status) == (output_opset, "verified")
    onnx.checker.check_model(serialize_model(result.model))


def format_unary_graph(body, dtype="float", result=None, constants=None):
    constants = constants or f"{dtype} k = {{3}}"
    return f"g ({dtype}[n, 4] x) => ({result or dtype}[?, ?] y) <{constants}> {{ {body} }}"


NEW_OPERATOR_CASES = [
    (
        "or_equal_as_two_comparisons",
        16,
        format_unary_graph("r = Round(x) y = GreaterOrEqual(r, k)", result="bool", constants="float k = {0}"),
    ),
    (
        "partial_shape_as_slice",
        15,
        format_unary_graph("s = Shape<start=-2, end=-1>(x) e = Concat<axis=0>(s, s) y = Expand(k, e)"),
    ),
    ("trilu_as_where", 14, format_unary_graph("y = Trilu<upper=0>(x, k)", constants="int64 k = {-1}")),
    ("trilu_as_where", 14, format_unary_graph("y = Trilu(x)", "bool", constants="int64 k = {0}")),
    ("narrow_integers_in_int32", 14, format_unary_graph("y = Mul(x, k)", "uint8")),
    ("narrow_integers_in_int32", 14, format_unary_graph("y = Relu(x)", "int8")),
    ("integer_power_in_doubles", 15, format_unary_graph("a = Add(x, k) y = Pow(k, a)", "int64")),
    ("floored_mod_from_truncated", 28, format_unary_graph("y = Mod(x, k)", constants="float k = {-0.7}")),
    ("inline_definition", 18, format_unary_graph("y = CenterCropPad(x, k)", constants="int64[2] k = {3, 2}")),
]


@pytest.mark.parametrize(("name", "opset", "text"), NEW_OPERATOR_CASES, ids=[case[0] for case in NEW_OPERATOR_CASES])
def test_newer_operator_is_lowered_for_opset_11(name, opset, text):
    report = compile_model(parse(text, opset), "onnx", opset=11).report
    assert (report.opset, report.verification.status) == (11, "verified")
    assert name in report.count_rewrites()
    assert name not in compile_model(parse(text, opset), "onnx", verify=False).report.count_rewrites()


@parametrize_near_misses(
    [
        ("partial_shape_as_slice", build_one_node_model("Shape", [("n", 4)]), "whole shape"),
        ("reshape_without_allowzero", build_one_node_model("Reshape", [("n", 4), [0, 2, 2]]), "allowzero"),
        ("narrow_integers_in_int32", build_one_node_model("Mul", [(4,), (4,)], dtype="int64"), "at most 16 bits"),
        ("narrow_integers_in_int32", build_one_node_model("ReduceMax", [(0,)], dtype="int8"), "empty tensor"),
        ("floored_mod_from_truncated", build_one_node_model("Mod", [(4,), (4,)], fmod=1), "fmod"),
        ("integer_power_in_doubles", build_one_node_model("Pow", [(4,), np.int64(2)]), "integer base"),
    ]
)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model)


@pytest.mark.parametrize(
    "model",
    [
        build_one_node_model("Gemm", [(3, 4), (4, 5)]),
        build_one_node_model("DepthToSpace", [(1, 4, 2, 2)], blocksize=2),
        build_one_node_model("SpaceToDepth", [(1, 4, 2, 2)], blocksize=2),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_function_body_of_later_opset_is_not_inlined(model):
    assert "only at another opset" in get_match_failure("inline_definition", model)


@pytest.mark.parametrize("rows", [0, 3])
def test_allowzero_is_preserved_for_empty_tensor(rows):
    text = """g (float[n, m] x) => (float[m, n] y) {
        n = Shape<end=1>(x) m = Shape<start=1>(x) t = Concat<axis=0>(m, n) y = Reshape<allowzero=1>(x, t) }"""
    compiled = compile_model(parse(text), "onnx", opset=11)
    assert "reshape_without_allowzero" in compiled.report.count_rewrites()
    assert Session(serialize_model(compiled.model)).run({"x": np.ones((rows, 4), np.float32)})["y"].shape == (4, rows)


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (28, NCHW_GRAPH % (SCALES, 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)')),
        (22, NCHW_GRAPH % (SCALES, 'y = AveragePool<auto_pad="SAME_UPPER", dilations=[1, 2], kernel_shape=[1, 3]>(x)')),
        (
            22,
            NCHW_GRAPH
            % ("float[4, 1, 1, 1] k = {1, 2, 3, 4}", "y = ConvTranspose<strides=[2, 2], output_shape=[8, 12]>(x, k)"),
        ),
        (25, NCHW_GRAPH % (SCALES, "s = Sigmoid(x) y = Mul(x, s)")),
        (17, "g (int32 x) => (float[?] y) <int32 k = {8}> { n = Add(x, k) y = HammingWindow(n) }"),
        (11, "g (int64[1] x) => (int64[?] y) <int64[1] k = {3}> { n = Add(x, k) y = Range(x, n, k) }"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("target", ["onnx", "bayes-e"])
def test_nodes_with_version_dependent_semantics_verify(opset, text, target):
    assert compile_model(parse(text, opset), target).report.verification.status == "verified"


def test_operator_without_lowering_increases_output_opset():
    source = parse(format_unary_graph("y = BitwiseNot(x)", "int32"))
    result = compile_model(source, "onnx", opset=11)
    assert result.report.opset == 18
    assert_same_function(source, result.model)


def test_host_node_is_lowered_for_output_opset():
    source = parse("g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { r = Sigmoid(x) y = Gelu(r) }", 20)
    report = compile_model(source, "tidl", keep_on_host=["y"]).report
    assert report.opset == 17
    assert {node.op for node in report.after.host_nodes} >= {"Erf", "Mul", "Add"}


@pytest.mark.parametrize("target", ["onnx", "tidl", "bayes-e"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("op_type", ["ReduceLogSum", "ReduceLogSumExp"])
def test_integer_reduction_that_a_later_opset_dropped_keeps_its_values(op_type, dtype, target):
    source = parse(f"g ({dtype}[2, 4] x) => ({dtype}[2, 1] y) <int64[1] axes = {{1}}> {{ y = {op_type}(x, axes) }}", 18)
    # ONNX Runtime truncates each exponential, so a float ReduceLogSumExp of the first row would differ.
    feeds = {"x": np.array([[5, 5, 4, 4], [1, 2, 30, 4]], dtype)}
    compiled = compile_model(source, target).to_proto()
    onnx.checker.check_model(compiled, full_check=True)
    actual, expected = (Session(model.SerializeToString()).run(feeds) for model in (compiled, source))
    np.testing.assert_equal(actual, expected)


def test_integer_erf_is_upgraded_to_float():
    compiled = compile_model(parse("g (int32[3] x) => (int32[3] y) { y = Erf(x) }", 11), "onnx", verify=False)
    assert Session(serialize_model(compiled.model)).run({"x": np.int32([-9, 0, 9])})["y"].tolist() == [-1, 0, 1]
