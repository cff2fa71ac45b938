"""`--quantized-outputs`, with a quantized model and log lines in the form that hb_mapper 1.24.3 writes."""

import json
from pathlib import Path

import onnx
import pytest
import yaml

from compiler import InputError, build_model, compile_model
from tests.small_models import build_model_from_text

SOURCE = build_model_from_text(
    "a = Conv(x, w); b = Transpose<perm=[0,2,3,1]>(a); c = Sigmoid(a); d = Neg(a)",
    "float[1,3,4,4] x",
    "a b c d",
    w=(2, 3, 1, 1),
)
QUANTIZED_MODEL = """<ir_version: 6, opset_import: ["" : 11, "horizon" : 1]>
g (int32[1,2,4,4] sums, int32[1,4,4,2] transposed, int16[1,2,4,4] table) => (float a, float b, float c, float d)
<float[2] scales = {0.5, 0.25}, float[1] scale = {0.125}> {
    [a_HzDequantize] a = horizon.HzDequantize(sums, scales)
    [b_HzDequantize] b = horizon.HzDequantize<axis = 3>(transposed, scales)
    [c_HzDequantize] c = horizon.HzDequantize(table, scale)
    [d_HzDequantize] d = horizon.HzDequantize(sums, scales)
}"""


def test_scales_of_the_removed_nodes_reach_the_report_and_the_manifest(install_tool, tmp_path):
    onnx.save(onnx.parser.parse_model(QUANTIZED_MODEL), "quantized.onnx")
    script = f"""
        cp config.yaml "{tmp_path}"; mkdir config.yaml.output; cd config.yaml.output; touch model.bin
        cp "{tmp_path}/quantized.onnx" model_quantized_model.onnx
        for name in a b c; do echo "2025-01-01 00:00:00,000 INFO Node '${{name}}_HzDequantize' is removed"; done"""
    install_tool("hb_mapper", script)
    build = build_model(SOURCE, "rdk-x5", timing_only=True, quantized_outputs=True)
    assert yaml.safe_load(Path("config.yaml").read_text())["model_parameters"]["remove_node_type"] == "Dequantize"
    per_channel = {"dtype": "int32", "scale": [0.5, 0.25], "zero_point": [0, 0], "source": "hb_mapper"}
    ports = build.report.to_dict()["outputs"]
    assert [port["quantization"] for port in ports] == [
        per_channel | {"axis": 1},
        per_channel | {"axis": 3},
        {"dtype": "int16", "scale": [0.125], "zero_point": [0], "axis": None, "source": "hb_mapper"},
        None,
    ]
    assert any("does not apply to d:" in note for note in build.report.build.notes)
    build.compiled.split("parts")
    assert json.loads(Path("parts/manifest.json").read_text())["outputs"] == ports


def test_outputs_are_float_by_default():
    build = build_model("m.onnx", "rdk-x5", timing_only=True)
    assert "remove_node_type" not in Path("runs/0/config.yaml").read_text()
    assert build.report.outputs[0].quantization is None


@pytest.mark.parametrize("target", ["onnx", "tidl", "ax650"])
def test_target_without_integer_outputs_rejects_the_option(target):
    with pytest.raises(InputError, match="Omit --quantized-outputs"):
        compile_model(SOURCE, target, quantized_outputs=True)
