"""Masked assignments, comparisons, scatters and other selections."""

import numpy as np
import onnx
import pytest
import yaml

import passes
from compiler import compile_model
from compiler.testing import parse, rewrite
from tests.near_misses import get_match_failure, parametrize_near_misses


def create_graph(body, shape="1, 4, 6, 6", output=None):
    """Return a graph of the activations `a` and `b`, and the constants `zero`, `one` and `slope`."""
    return f"""g (float[{shape}] x, float[{shape}] z) => ({output or f"float[{shape}]"} y)
        <float zero = {{0}}, float one = {{1}}, float slope = {{0.25}}> {{ a = Tanh(x) b = Erf(z) {body} }}"""


def format_integers(values):
    return f"Constant<value = int64{list(np.shape(values))} {{{', '.join(map(str, np.ravel(values)))}}}>()"


SELECT = "m = Less(a, zero) n = NonZero(m) i = Transpose<perm = [1, 0]>(n) v = GatherND(a, i)"
TORCH_ASSIGNMENT = f"""{SELECT} u = Mul(v, slope) flat = {format_integers([-1])} first = {format_integers([0])}
    r = Reshape(u, flat) s = Shape(i) count = Gather(s, first) t = Slice(r, first, count, first)
    y = ScatterND(a, i, t)"""
ROW_ASSIGNMENT = f"""axes = {format_integers([2])} top = ReduceMax<keepdims = 0>(b, axes) m = Greater(top, slope)
    n = NonZero(m) i = Transpose<perm = [1, 0]>(n) v = GatherND(b, i) u = Exp(v) y = ScatterND(a, i, u)"""
GUARDED_DIVISION = "d = Round(b) q = Div(a, d) m = Equal(d, zero) y = Where(m, zero, q)"
GUARDED_LOGARITHM = "l = Log(a) m = LessOrEqual(a, zero) y = Where(m, b, l)"
SHARED_COMPARISON = """m = Greater(a, b) n = GreaterOrEqual(a, slope) k = Xor(m, n) c = Cast<to = 1>(k)
    w = Where(m, a, slope) y = Add(w, c)"""
UNPOOL = """r = Round(a) p, i = MaxPool<kernel_shape = [%d, 2], strides = [2, 2], pads = [0, 0, %d, 0]>(r)
    q = Cos(p) u = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(q, i) y = Tanh(u)"""
TOP_K_ROWS = f"""axes = {format_integers([0, 2, 3])} k = {format_integers([4])} s = ReduceMax<keepdims = 0>(b, axes)
    v, i = TopK(s, k) picked = Gather<axis = 1>(a, i) y = Tanh(picked)"""
COMPUTED_CLIP = "top = ReduceMax<keepdims = 0>(a) low = Sub(top, one) c = Clip(a, low, slope) y = Tanh(c)"
ARGMAX = "s = Softmax<axis = %d>(a) t = Transpose<perm = [0, 2, 3, 1]>(s) y = ArgMax<axis = 3, keepdims = 0>(t)"


def create_scatter(reduction, indices, op_type="ScatterElements", axis=1):
    attributes = f'reduction = "{reduction}"' + f", axis = {axis}" * (op_type == "ScatterElements")
    return create_graph(f"i = {format_integers(indices)} y = {op_type}<{attributes}>(a, i, b)", "3, 4")


def create_reversal(lengths, time_axis):
    attributes = f"time_axis = {time_axis}, batch_axis = {1 - time_axis}"
    return create_graph(f"n = {format_integers(lengths)} y = ReverseSequence<{attributes}>(a, n)", "3, 4, 2")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("fuse_masked_assignment", create_graph(f"{SELECT} u = Mul(v, v) y = ScatterND(b, i, u)")),
        ("fuse_masked_assignment", create_graph(TORCH_ASSIGNMENT)),
        ("fuse_masked_assignment", create_graph(ROW_ASSIGNMENT, "3, 4, 2")),
        ("fuse_selected_extremum", create_graph("m = Less(a, b) y = Where(m, a, b)")),
        ("fuse_selected_extremum", create_graph("m = GreaterOrEqual(a, zero) y = Where(m, a, zero)")),
        ("fuse_selected_leaky_relu", create_graph("m = Less(zero, a) p = Mul(slope, a) y = Where(m, a, p)")),
        ("remove_softmax_before_argmax", create_graph(ARGMAX % 1, output="int64[1, 6, 6]")),
        ("lower_arg_search_to_channel_axis", create_graph(ARGMAX % 2, output="int64[1, 6, 6]")),
        ("select_by_comparison_arithmetic", create_graph(GUARDED_DIVISION)),
        ("select_by_comparison_arithmetic", create_graph(GUARDED_LOGARITHM)),
        ("cast_each_comparison", create_graph(SHARED_COMPARISON)),
        ("unpool_by_comparison", create_graph(UNPOOL % (2, 0))),
        ("lower_computed_clip_bounds", create_graph(COMPUTED_CLIP)),
        ("lower_reverse_sequence", create_reversal([3, 3, 3, 3], 0)),
        ("lower_reverse_sequence", create_reversal([3, 1, 2, 3], 0)),
        ("lower_reverse_sequence", create_reversal([4, 2, 3], 1)),
        ("lower_scatter_add_to_matmul", create_scatter("add", [[0, -1, 0, 2]] * 3)),
        ("lower_scatter_add_to_matmul", create_scatter("add", [[2], [0], [2]], "ScatterND")),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_rule_fires_and_keeps_the_values(name, model):
    assert name in rewrite(model, getattr(passes, name)).fired


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("seed", range(4))
def test_scatter_with_repeated_indices_becomes_gathers(reduction, seed):
    indices = np.random.default_rng(seed).integers(-3, 3, (3, 4))
    model = create_scatter(reduction, indices if seed > 1 else indices[[0, 0, 0]], axis=seed % 2)
    assert "ScatterElements" not in rewrite(model, passes.lower_scatter_reduction_to_gathers).ops


@parametrize_near_misses(
    [
        ("fuse_masked_assignment", create_graph(f"{SELECT} u = Softmax(v) y = ScatterND(a, i, u)"), "elementwise"),
        ("fuse_selected_extremum", create_graph("m = Less(a, zero) y = Where(m, one, a)"), "not compared"),
        (
            "fuse_selected_leaky_relu",
            create_graph("m = Less(a, one) p = Mul(a, slope) y = Where(m, p, a)"),
            "compared with 0",
        ),
        ("remove_softmax_before_argmax", create_graph(ARGMAX % 2, output="int64[1, 6, 6]"), "axes differ"),
        (
            "lower_arg_search_to_channel_axis",
            create_graph("y = ArgMax<axis = 1, keepdims = 0>(a)", output="int64[1, 6, 6]"),
            "another axis",
        ),
        (
            "select_by_comparison_arithmetic",
            create_graph("l = Log(a) s = Neg(l) m = Less(a, zero) y = Where(m, b, s)"),
            "may not be finite",
        ),
        ("cast_each_comparison", create_graph("m = Less(a, b) y = Cast<to = 1>(m)"), "only consumer"),
        ("unpool_by_comparison", create_graph(UNPOOL % (3, 1)), "do not tile"),
        ("remove_unused_pool_indices", create_graph(UNPOOL % (2, 0)), "is used too"),
        ("lower_computed_clip_bounds", create_graph("y = Clip(a, zero, one)"), "no bound is computed"),
        ("lower_reverse_sequence", create_reversal([3, 0, 2, 3], 0), "a length is 0"),
        ("lower_scatter_add_to_matmul", create_scatter("max", [[0, 1, 0, 2]] * 3), "needs a sum"),
        ("lower_scatter_reduction_to_gathers", create_scatter("none", [[0, 1, 3, 2]] * 3), "needs a reduction"),
    ]
)
def test_near_miss_is_left_alone(name, model, reason):
    assert reason in get_match_failure(name, model)


@pytest.mark.parametrize("body", [TOP_K_ROWS, GUARDED_DIVISION, GUARDED_LOGARITHM, SHARED_COMPARISON, UNPOOL % (2, 0)])
def test_bayes_config_lists_every_opt_in_node(body, tmp_path):
    result = compile_model(parse(create_graph(body)), "bayes-e", require_offload=True, timing_only=True)
    result.save(tmp_path / "model.onnx")
    result.save_vendor_config(tmp_path / "model.yaml", tmp_path / "model.onnx")
    node_info = yaml.safe_load((tmp_path / "model.yaml").read_text())["model_parameters"]["node_info"]
    comparisons = [node.name for node in result.model.graph if node.op_type in ("Equal", "Greater", "Less", "TopK")]
    assert comparisons
    assert node_info == {name: {"ON": "BPU"} for name in comparisons}


@pytest.mark.parametrize("target", ["tidl", "bernoulli2"])
def test_comparison_is_not_repeated_on_the_host(target):
    result = compile_model(parse(create_graph(SHARED_COMPARISON)), target)
    fired = {rule.name for record in result.report.passes for rule in record.rules if rule.count}
    assert not fired & {"cast_each_comparison", "select_by_comparison_arithmetic"}


def test_int64_inputs_need_no_host_node_on_bayes(tmp_path):
    model = parse(
        """g (int64[1, 2] ids, int64[1, 2, 1] mask) => (float[1, 2, 2] y) <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
            rows = Gather(table, ids) kept = Cast<to = 1>(mask) masked = Mul(rows, kept) y = Tanh(masked) }"""
    )
    result = compile_model(model, "bayes-e", require_offload=True, timing_only=True)
    result.save(tmp_path / "model.onnx")
    result.save_vendor_config(tmp_path / "model.yaml", tmp_path / "model.onnx")
    vendor_graph = onnx.load(tmp_path / "model.yaml.onnx").graph
    input_types = [value.type.tensor_type.elem_type for value in vendor_graph.input]
    assert input_types == [onnx.TensorProto.INT32, onnx.TensorProto.FLOAT]
    assert "Cast" not in [node.op_type for node in vendor_graph.node]


def test_offloaded_max_pool_declares_no_indices():
    result = compile_model(parse(create_graph(UNPOOL % (2, 0))), "bayes-e")
    assert [len(node.outputs) for node in result.model.graph if node.op_type == "MaxPool"] == [1, 1]
