"""The BPU tables. Each expected placement is what hb_mapper 1.24.3 did with the same pattern."""

import runpy
from pathlib import Path

import pytest

from compiler import check_model, compile_model
from compiler.testing import parse, rewrite
from passes.lowering.elementwise.row_layout import elementwise_over_one_row
from passes.lowering.resize.phases import resize_by_phases
from targets import find_target

OPERATORS = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "horizon_operators.py"))
build_sample_model = OPERATORS["build_sample_model"]
POOL = "MaxPool<kernel_shape=[2,2]>"


def get_host_op_types(model, target):
    return [node.op for node in check_model(model, target)[0].host_nodes]


@pytest.mark.parametrize(("name", "target"), [("RDK-X5", "bayes-e"), ("j5", "bayes"), ("rdk_x3", "bernoulli2")])
def test_board_name_resolves_to_its_target(name, target):
    assert find_target(name).name == target


@pytest.mark.parametrize(
    ("target", "body", "expected"),
    [
        ("bayes-e", f"y = {POOL}(ca)", []),  # the Conv's output also has a consumer on the BPU
        ("bayes-e", f"c = Conv(a, W(8,8,1,1)); y = {POOL}(c)", ["MaxPool"]),
        ("bayes-e", f"y = {POOL}(a)", []),
        ("bayes-e", "y = Concat<axis=1>(a, z)", []),
        ("bernoulli2", "y = Concat<axis=1>(a, z)", ["Concat"]),
        ("bernoulli2", "y = Mul(a, z)", ["Mul"]),
        ("bernoulli2", "y = Mul(cz, z)", []),
        ("bernoulli2", "c = Conv(a, W(8,8,1,1)); y = Relu(c)", ["Relu"]),
        ("bernoulli2", "b = Add(a, W(1,1,4,4))", ["Add"]),
        ("bernoulli2", "b = Mul(a, W(1,1,4,4))", []),
        ("bernoulli2", "p = GlobalAveragePool(a); s = Conv(p, W(1,8,1,1)); b = Mul(p, s)", ["Mul"]),
    ],
)
def test_placement_depends_on_adjacent_nodes_and_shapes(target, body, expected):
    assert get_host_op_types(build_sample_model(body), target) == expected


@pytest.mark.parametrize(
    "body",
    [
        "b = Min(a, z)",
        "m = Max(a, z); b = Max(m, ca)",
        "b = Max(a, z, ca)",
        "y = Max(a, z)",
        "b = Pow(a, W(1))",
        "r = Reshape(a, I(8,16)); p = Pad(r, I(0,0,0,4)); b = Reshape(p, I(1,8,5,4))",
        "r = Reshape(a, I(1,1,1,128)); s = Add(r, W(1,8,2,1)); b = Tanh(s)",
        'p = Pad<mode="edge">(a, I(1,0,0,0,0,0,0,0)); b = Tanh(p)',
        "r = Reshape(a, I(1,2,4,4,4)); c = Conv<pads=[1,1,1,0,1,1]>(r, W(8,2,3,3,3)); b = Reshape(c, I(1,8,12,4))",
        "m = MatMul(a, W(4)); b = Reshape(m, I(1,8,4,1))",
        "r = Reshape(a, I(8,1,16)); b = Expand(r, I(1,8,2,16))",
    ],
)
def test_nodes_that_bayes_does_not_support_are_lowered(body):
    assert get_host_op_types(build_sample_model(body), "bayes-e")
    assert not compile_model(build_sample_model(body), "bayes-e", verify=False).report.after.host_nodes


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2"])
@pytest.mark.parametrize(
    "body",
    [
        "b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
        "b = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)",
        'b = Resize<nearest_mode="floor">(a, , , I(1,8,8,8))',
    ],
)
def test_known_miscompilations_are_lowered(target, body):
    assert get_host_op_types(build_sample_model(body), target)
    assert not compile_model(build_sample_model(body), target).report.after.host_nodes


@pytest.mark.parametrize(("second", "subgraphs"), [("a", 2), ("b", 3)])
def test_connected_components_are_separate_subgraphs(second, subgraphs):
    text = f"""g (float[1,2,4,4] x) => (float[1,2,4,4] y, float[1,2,4,4] z) {{
        t = Tanh(x) a = Softmax(t) b = LogSoftmax(t) y = Sigmoid(a) z = Exp({second}) }}"""
    assert check_model(parse(text), "bayes-e")[0].subgraphs == subgraphs


def test_a_resize_has_no_attribute_that_the_cpu_kernel_rejects():
    model = compile_model(build_sample_model('y = Resize<mode="linear">(a, , , I(1,8,8,8))'), "bernoulli2").model
    (resize,) = [node for node in model.graph if node.op_type == "Resize"]
    assert "extrapolation_value" not in resize.attributes


def test_grid_sample_is_verified_in_the_vendors_domain():
    result = compile_model(build_sample_model(OPERATORS["SAMPLES"]["F.grid_sample"]), "bayes-e")
    assert result.model.opset_imports == {"": 11, "horizon": 1}
    assert result.report.verification.status == "verified"


@pytest.mark.parametrize("options", ['mode="linear"', 'mode="cubic", antialias=1, exclude_outside=1'])
@pytest.mark.parametrize("size", [(8, 9), (7, 11), (30, 5)])
def test_resize_by_phases(options, size):
    text = "g (float[1,2,20,15] x) => (float[1,2,%d,%d] y) <int64[4] s = {1,2,%d,%d}> { y = Resize<%s>(x, , , s) }"
    assert set(rewrite(text % (*size, *size, options), resize_by_phases).ops) >= {"Conv", "Concat"}


def test_resize_by_phases_does_not_match_channel_resize():
    text = "g (float[1,2,4,4] x) => (float[1,4,4,4] y) <int64[4] s = {1,4,4,4}> { y = Resize(x, , , s) }"
    assert not rewrite(text, resize_by_phases).changed


@pytest.mark.parametrize(("shape", "fires"), [("1,4,6", True), ("4,6", False)])
def test_elementwise_over_one_row(shape, fires):
    text = f"g (float[{shape}] x, float[4,1] z) => (float[{shape}] y) {{ y = Mul(x, z) }}"
    assert rewrite(text, elementwise_over_one_row).changed == fires


def test_the_operator_page_is_current():
    assert OPERATORS["PAGE"].read_text() == OPERATORS["generate_page"](), "run python docs/horizon_operators.py"
