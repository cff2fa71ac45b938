import inspect
from types import SimpleNamespace

import networkx
import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import CheckerPass, RemoveUnusedNodesPass

import compiler
import passes
from compiler import InputError, check_model, compare_targets, compile_model, step_through
from compiler.testing import assert_same_function, parse

SILU = "g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { [gate] s = Sigmoid(x) [product] m = Mul(x, s) y = Relu(m) }"


def test_every_model_type_is_accepted_and_not_modified():
    proto = parse(SILU)
    model = ir.from_proto(proto)
    expected = compile_model(proto, "onnx").to_proto()
    for source in (model, SimpleNamespace(model=model)):  # a stand-in for an ONNXProgram
        assert compile_model(source, "onnx").to_proto() == expected
    assert ir.to_proto(model) == ir.to_proto(ir.from_proto(parse(SILU)))
    assert proto == parse(SILU)
    with pytest.raises(InputError, match="cannot compile a list"):
        compile_model([], "onnx")


def test_a_result_writes_every_file_that_the_command_does(tmp_path):
    model = parse("g (float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) <float[1, 1, 1, 1] w = {2}> { y = Conv(x, w) }")
    samples = np.random.default_rng(0).normal(size=(2, 1, 4, 4)).astype(np.float32)
    result = compile_model(model, "tidl", calibrate=samples)
    result.save(tmp_path / "model.onnx")
    result.save_report(tmp_path / "report.html")
    result.save_vendor_config(tmp_path / "config.json", tmp_path / "model.onnx")
    result.save_ranges(tmp_path / "ranges.npz")
    result.save_simulation(tmp_path / "simulated.onnx")
    result.split(tmp_path / "parts")
    assert np.load(tmp_path / "ranges.npz")["x:max"] == samples.max()
    for name, error in {"model.onnx": 0, "parts": 0, "simulated.onnx": 0.1}.items():
        y = compiler.run_model(tmp_path / name, {"x": samples[:1]}).outputs["y"]
        np.testing.assert_allclose(y, 2 * samples[:1], atol=error)
    assert all((tmp_path / name).stat().st_size for name in ("report.html", "config.json"))


def test_source_survey_equals_check_result():
    model = parse("g (float[1, 2, 4, 4] x) => (float[4, 4, 2, 1] y) { t = Transpose(x) y = Relu(t) }", 13)
    report = compile_model(model, "tidl").report
    assert report.before == check_model(model, "tidl").survey
    assert not report.after.host_nodes


def test_each_step_has_its_diff_and_model():
    steps = {step.name: step for step in step_through(parse(SILU), "onnx")}
    assert list(steps) == [step.name for step in passes.pipeline(compiler.Options().resolve_target("onnx"))]
    assert (steps["fuse"].removed, steps["fuse"].added) == (["s = Sigmoid(x)", "m = Mul(x, s)"], ["m = Swish(x)"])
    assert [len(steps[name].model.graph) for name in ("simplify", "fuse", "spell")] == [3, 2, 3]
    assert "+ m = Swish(x)" in str(steps["fuse"])


def test_graph_converts_to_networkx():
    graph = compile_model(parse(SILU), "tidl").to_networkx()
    assert [graph.nodes[name]["op"] for name in networkx.topological_sort(graph)] == ["Sigmoid", "Mul", "Relu"]
    assert all(is_offloaded for _, is_offloaded in graph.nodes(data="on_accelerator"))


def test_passes_compose_with_those_of_onnx_ir():
    both = ir.passes.Sequential(passes.fuse, RemoveUnusedNodesPass(), CheckerPass())
    result = both(ir.from_proto(parse(SILU))).model
    assert [node.op_type for node in result.graph] == ["Swish", "Relu"]
    assert_same_function(parse(SILU), result)


def test_result_types_have_an_html_representation():
    model = parse(SILU)
    result = compile_model(model, "tidl")
    for displayed, expected_text in [
        (result, "Verified"),
        (result.report.after, "<svg"),
        (check_model(model, "tidl"), "subgraphs"),
        (compare_targets(model, ["tda4vm", "am62a"]), "AM62A"),
        (next(step_through(model)), "normalise"),
    ]:
        assert expected_text in displayed._repr_html_()
        assert len(repr(displayed)) < 500


def test_public_names_have_docstrings():
    for name in compiler.__all__:
        item = getattr(compiler, name)
        methods = [
            method
            for key, method in vars(item).items()
            if key[0] != "_" and inspect.isfunction(method) and key == method.__name__
        ]
        assert all(member.__doc__ for member in (item, *methods)), name


def test_options_accept_shorthand_values():
    source = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }")
    result = compile_model(source, "tidl", input_shapes=(3, 2), sdk=9.2, skip=None)
    assert result.report.variant.endswith("SDK 9.2")
    assert compiler.run_model(result.model, np.full((3, 2), -1.0)).outputs["y"].tolist() == [[0, 0]] * 3
    with pytest.raises(InputError, match="load_rules"):
        compile_model(source, rules=["my_rules.py"])


@pytest.mark.parametrize("target", ["tidl", "ax620", "bernoulli2"])
@pytest.mark.parametrize("node", ["Conv(x, w)", "AveragePool<kernel_shape = [2]>(x)"])
def test_node_that_fails_rank_constraint_is_explained(target, node):
    source = parse(f"g (float[1, 1, 8] x) => (float[1, 1, 7] y) <float[1, 1, 2] w = {{1, 2}}> {{ y = {node} }}")
    assert any(line.startswith("  fails") and "rank" in line for line in compiler.explain_node(source, "y", target))
