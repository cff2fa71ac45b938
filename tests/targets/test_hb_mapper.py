from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

from compiler import InputError, compile_model
from compiler.cli.dispatch import run_command
from compiler.testing import parse
from targets.horizon.hb_mapper.log import parse_build_log, parse_error_log
from tests.small_models import build_model_from_text

RECORDED = Path(__file__).with_name("recorded")
CONV = build_model_from_text("y = Conv(x, w)", "float[1,3,8,8] x", w=(8, 3, 3, 3))


def write_config(directory, model, target="bayes-e", **options):
    result = compile_model(model, target, **options)
    result.save(directory / "m.onnx")
    result.save_vendor_config(directory / "c.yaml", directory / "m.onnx")
    return yaml.safe_load((directory / "c.yaml").read_text())


def test_vendor_model_has_used_float_inputs_with_plain_names(tmp_path):
    model = parse("""g (float[1,3,4,4] "a;b", float[1,3,4,4] z, float[1] unused) => (float[1,3,4,4] y) {
        y = Mul("a;b", z)
    }""")
    feeds = {"a;b": np.full((1, 3, 4, 4), 7, np.uint8), "z": np.ones((1, 3, 4, 4)), "unused": np.ones(1)}
    config = write_config(tmp_path, model, input_format={"a;b": "uint8:bgr:to-bgr"}, calibrate=[feeds])
    vendor_model = onnx.load(tmp_path / config["model_parameters"]["onnx_model"])
    onnx.checker.check_model(vendor_model, full_check=True)
    assert [node.op_type for node in vendor_model.graph.node] == ["Mul"]
    assert config["input_parameters"]["input_name"].split(";") == [value.name for value in vendor_model.graph.input]
    assert config["input_parameters"]["input_type_rt"] == "bgr;featuremap"
    assert np.fromfile(tmp_path / "c.yaml.calibration/0_f32/0.bin", np.float32).tolist() == [7] * 48
    assert [value.name for value in onnx.load(tmp_path / "m.onnx").graph.input] == ["a;b", "z", "unused"]


def test_config_refers_to_the_compiled_model_when_the_tool_can_load_it(tmp_path):
    assert write_config(tmp_path, CONV)["model_parameters"]["onnx_model"] == "m.onnx"
    assert not (tmp_path / "c.yaml.onnx").exists()


@pytest.mark.parametrize("name", ["#1", "on:{x}"])
def test_node_names_are_escaped_in_the_keys_of_each_generation(tmp_path, name):
    model = build_model_from_text("a = Conv(x, w); y = Sigmoid(a)", "float[1,3,8,8] x", w=(8, 3, 3, 3))
    model.graph.node[1].name = name
    config = write_config(tmp_path, model, keep_on_host=[name])
    assert config["model_parameters"]["node_info"][name] == {"ON": "CPU"}
    config = write_config(tmp_path, model, "bernoulli2", keep_on_host=[name])
    assert name in config["calibration_parameters"]["run_on_cpu"].split(";")


def test_config_without_samples_still_calibrates(tmp_path):
    calibration = write_config(tmp_path, CONV)["calibration_parameters"]
    assert calibration["calibration_type"] != "skip"
    assert not (tmp_path / calibration["cal_data_dir"]).exists()


def test_timing_only_skips_calibration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CONV, "m.onnx")
    assert (
        run_command(["compile", "m.onnx", "-t", "x5", "-o", "o.onnx", "--vendor-config", "c.yaml", "--timing-only"])
        == 0
    )
    assert yaml.safe_load(Path("c.yaml").read_text())["calibration_parameters"] == {"calibration_type": "skip"}


def test_recorded_build_log_gives_placement_and_latency():
    build = parse_build_log((RECORDED / "hb_mapper_build.log").read_text())
    assert [(node.op_type, node.on_accelerator, node.dtype) for node in build.nodes] == [
        ("HzSQuantizedConv", True, "int8"),
        ("Neg", False, "float"),
        ("HzSQuantizedConv", True, "int8"),
    ]
    assert (build.subgraph_count, build.latency_us) == pytest.approx((2, 6.3))


def test_recorded_failure_log_gives_the_error_message():
    error = parse_error_log((RECORDED / "hb_mapper_failure.log").read_text())
    assert error == "The opset version of the model is 13, the maximum supported version is 11."


def test_cause_after_a_generic_error_is_kept():
    log = "2025-01-01 00:00:00,000 ERROR parse failed\n2025-01-01 00:00:00,001 ERROR cal_data_type invalid\n"
    assert parse_error_log(log) == "parse failed; cal_data_type invalid"


def test_model_path_resolves_from_a_linked_config_directory(tmp_path):
    (tmp_path / "real/nested").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real/nested")
    result = compile_model(CONV, "bayes-e")
    result.save(tmp_path / "m.onnx")
    result.save_vendor_config(tmp_path / "link/c.yaml", tmp_path / "m.onnx")
    config = yaml.safe_load((tmp_path / "link/c.yaml").read_text())
    assert (tmp_path / "link" / config["model_parameters"]["onnx_model"]).samefile(tmp_path / "m.onnx")


def test_inaccessible_calibration_path_is_an_input_error():
    with pytest.raises(InputError, match="cannot read"):
        compile_model(CONV, "bayes-e", calibrate="x" * 5000)
