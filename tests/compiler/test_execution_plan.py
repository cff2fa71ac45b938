"""Every output of a compilation reads the same execution plan."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import yaml

from benchmarks.fuzzing.graphs import generate_case
from npufit import CompileError, HostReason, compile_model, find_target, run_model, simulate
from tests.small_models import build_model_from_text

TARGETS = ["tidl", "bayes-e", "bernoulli2", "ax620", "ax650"]
SEEDS_PER_TARGET = 14


def create_outlier_model(factor=1000):
    """Return a model whose first Conv has one output channel `factor` times larger than the others."""
    generator = np.random.default_rng(0)
    first, second = generator.standard_normal((2, 8, 8, 3, 3), np.float32)
    first[0] *= factor
    second[:, 0] = 0
    body = "a = Conv(x, v); b = Softplus(a); c = Conv(b, w); d = Relu(c); y = Conv(d, u)"
    model = build_model_from_text(body, "float[1,8,16,16] x", v=first, w=second, u=(8, 8, 1, 1))
    return model, generator.standard_normal((4, 8, 16, 16), np.float32)


def write_outputs(result, directory):
    """Return the JSON report, the manifest, and the text of the vendor config of `result`."""
    result.save(directory / "model.onnx")
    result.split(directory / "parts")
    result.save_vendor_config(directory / "config", directory / "model.onnx")
    configs = [path for path in directory.glob("config*") if re.fullmatch(r"config(\.\d+\.\w+)?", path.name)]
    manifest = json.loads((directory / "parts/manifest.json").read_text())
    return json.loads(json.dumps(result.report.to_dict())), manifest, [path.read_text() for path in configs]


def check_vendor_config(target, configs, model, host_nodes, int16_nodes):
    """Compare the vendor's own keys with `host_nodes`, the report's entries, and the names in `int16_nodes`."""
    forced = {node["name"] for node in host_nodes if HostReason(node["cause"]).is_forced}
    outputs = {node.name: node.output[0] for node in model.graph.node}
    if target == "tidl":
        options = json.loads(configs[0])
        assert set(filter(None, options.get("deny_list:layer_name", "").split(","))) == {n["name"] for n in host_nodes}
        listed = set(filter(None, options.get("advanced_options:output_feature_16bit_names_list", "").split(",")))
        assert bool(listed & {outputs[name] for name in int16_nodes}) == bool(listed) == bool(int16_nodes)
    elif target == "bayes-e":
        info = yaml.safe_load(configs[0])["model_parameters"].get("node_info", {})
        assert {name for name, entry in info.items() if entry["ON"] == "CPU"} == forced
        assert {name for name, entry in info.items() if entry.get("InputType") == "int16"} == int16_nodes
    elif target == "bernoulli2":
        on_cpu = yaml.safe_load(configs[0])["calibration_parameters"].get("run_on_cpu", "")
        assert (set(filter(None, on_cpu.split(";"))), int16_nodes) == (forced, set())
    elif target == "ax650":
        layers = [layer for config in configs for layer in json.loads(config)["quant"]["layer_configs"]]
        assert {layer["layer_name"] for layer in layers} == int16_nodes
    else:
        listed = re.findall(r'operator_conf_items \{ selector \{ op_name: "(.*?)"', "".join(configs))
        assert set(listed) == {outputs[name] for name in int16_nodes}


def check_consistency(result, target, directory):
    report, manifest, configs = write_outputs(result, directory)
    host_nodes, int16_nodes = report["after"]["host_nodes"], set(report["precision"]["wide_nodes"])
    host_names = {node["name"] for node in host_nodes}
    assert (set(manifest["host_nodes"]), set(manifest["int16_nodes"])) == (host_names, int16_nodes)
    assert set(report["precision"]["host_nodes"]) <= host_names
    offloaded = {
        node.name
        for part in manifest["parts"]
        if part["device"] == "accelerator"
        for node in onnx.load(directory / "parts" / part["file"]).graph.node
    }
    assert int16_nodes <= offloaded
    assert offloaded.isdisjoint(host_names)
    assert {node["name"] for node in report["after"]["graph"] if node["on_accelerator"]} <= offloaded
    check_vendor_config(target, configs, result.to_proto(), host_nodes, int16_nodes)


@pytest.mark.parametrize("target", TARGETS)
def test_report_manifest_and_vendor_config_agree_on_random_graphs(target, tmp_path):
    covered_cases = set()
    for seed in range(TARGETS.index(target), len(TARGETS) * SEEDS_PER_TARGET, len(TARGETS)):
        (model, runs, _), generator = generate_case(seed), random.Random(seed)
        options = {"verify": False}
        if generator.random() < 0.7:
            options |= {"calibrate": [runs[0][0]], "accuracy": generator.choice([0.99, 0.999999])}
        if generator.random() < 0.3:
            options["keep_on_host"] = [model.graph.node[-1].output[0]]
        try:
            result = compile_model(model, target, **options)
        except CompileError:  # a kept node that is constant, or samples that are not finite
            continue
        if result.plan.accelerator_groups:
            check_consistency(result, target, tmp_path / str(seed))
            covered_cases |= {"host"} if result.plan.host_fallbacks else set()
            covered_cases |= {"promoted"} if result.precision.wide_nodes or result.precision.host_nodes else set()
    # Promotion to the host is rare on such small graphs. The next test covers it.
    assert covered_cases >= ({"host"} if target == "bernoulli2" else {"host", "promoted"})


def test_nodes_moved_to_the_host_for_accuracy_are_in_every_output(tmp_path):
    model, samples = create_outlier_model()
    result = compile_model(model, "bernoulli2", calibrate=samples)
    assert result.precision.host_nodes
    assert result.report.after.estimate.microseconds > 5 * result.report.before.estimate.microseconds
    check_consistency(result, "bernoulli2", tmp_path)


def test_require_offload_moves_no_node_to_the_host_for_accuracy(tmp_path):
    model, samples = create_outlier_model()
    result = compile_model(model, "bernoulli2", calibrate=samples, require_offload=True)
    assert "run_on_cpu" not in write_outputs(result, tmp_path)[2][0]
    assert "--accuracy 0.99 is not reached" in result.report.failures[0]


def test_int16_nodes_increase_the_estimated_latency():
    model, samples = create_outlier_model(factor=3)
    plain, promoted = compile_model(model, "bayes-e"), compile_model(model, "bayes-e", calibrate=samples, accuracy=1)
    assert promoted.precision.wide_nodes and not plain.precision.wide_nodes
    assert promoted.report.after.estimate.microseconds > plain.report.after.estimate.microseconds


def test_given_ranges_change_the_prediction_only_where_the_toolchain_receives_them(tmp_path):
    model, samples = (
        build_model_from_text("y = Conv(x, w)", "float[1,8,16,16] x", w=(8, 8, 3, 3)),
        create_outlier_model()[1],
    )
    np.savez(tmp_path / "ranges.npz", **{"x:min": -0.1, "x:max": 0.1})

    def predict_cosine(target, ranges):
        return compile_model(model, target, calibrate=samples, ranges=ranges).precision.accuracy.cosine

    assert predict_cosine("bayes-e", tmp_path / "ranges.npz") == predict_cosine("bayes-e", None)
    assert predict_cosine(replace(find_target("bayes-e"), toolchain=None), tmp_path / "ranges.npz") < 0.95


def test_require_offload_fails_on_a_subgraph_limit():
    inputs = ", ".join(f"float[1,4,8,8] x{index}" for index in range(33))
    body = "; ".join(f"s{index} = Add({f's{index - 1}' if index > 1 else 'x0'}, x{index})" for index in range(1, 33))
    with pytest.raises(CompileError, match="33 inputs"):
        compile_model(build_model_from_text(f"{body}; y = Relu(s32)", inputs), "tidl", require_offload=True)


def test_require_offload_accepts_a_final_reshape_but_no_other_data_movement():
    def compile_with_output_nodes(output_nodes):
        model = build_model_from_text(f"a = Conv(x, w); y = {output_nodes}", "float[1,8,4,4] x", w=(8, 8, 4, 4))
        return compile_model(model, "rdk-x5", require_offload=True, keep_on_host=["y"] * ("Concat" in output_nodes))

    (node,) = compile_with_output_nodes("Flatten(a)").report.after.host_nodes
    assert node.cause is HostReason.OUTPUT_RESHAPE
    with pytest.raises(CompileError, match="first Concat"):
        compile_with_output_nodes("Concat<axis=1>(a, a)")


@pytest.mark.parametrize("symmetric", [True, False])
def test_simulation_equals_integer_arithmetic_in_numpy(symmetric):
    generator = np.random.default_rng(0)
    x, weight = generator.standard_normal((1, 8, 4, 4), np.float32), generator.standard_normal((6, 8, 1, 1), np.float32)
    target = find_target("bayes-e" if symmetric else "ax650")
    result = compile_model(
        build_model_from_text("y = Conv(x, w)", "float[1,8,4,4] x", w=weight), target, calibrate=x, accuracy=0.5
    )

    def get_scale_and_bounds(array):
        if symmetric:
            return np.abs(array).max() / 127, -128, 127
        scale = (array.max() - array.min()) / 255
        return scale, np.rint(array.min() / scale), np.rint(array.min() / scale) + 255

    x_scale, *x_bounds = get_scale_and_bounds(x)
    y_scale, *y_bounds = get_scale_and_bounds(np.einsum("oc,nchw->nohw", weight[..., 0, 0], x))
    weight_scale = np.abs(weight).max((1, 2, 3), keepdims=True) / 127
    sums = np.einsum("oc,nchw->nohw", np.rint(weight / weight_scale)[..., 0, 0], np.rint(x / x_scale).clip(*x_bounds))
    expected = sums * x_scale * weight_scale.reshape(-1, 1, 1)
    if not target.quantization.int32_outputs:
        expected = np.rint(expected / y_scale).clip(*y_bounds) * y_scale
    np.testing.assert_allclose(run_model(simulate(result), {"x": x}).outputs["y"], expected, atol=1e-5)
