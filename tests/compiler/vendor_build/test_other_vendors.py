import json
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from compiler import BuildError, InputError, build_model, compile_model
from compiler.testing import parse

TOKENS = """g (int64[1, 4] "in:0") => (float[1, 4, 2] "/out") <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
    rows = Gather(table, "in:0")
    "/out" = Tanh(rows)
}"""
IDS = np.random.default_rng(0).integers(0, 3, (5, 4))


@pytest.fixture
def tidl_tools(monkeypatch):
    monkeypatch.setenv("TIDL_TOOLS_PATH", "sdk")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("mocks") / "ti"))


def test_tidl_build_archives_the_model_with_its_artifacts(tidl_tools):
    build = build_model("m.onnx", "tda4vm", calibrate="x.npy")
    assert (build.subgraph_count, build.host_node_count, build.accuracy.cosine) == pytest.approx((1, 1, 1))
    assert "not with the real tool" in build.report.build.notes[0]
    build.save("net.tar")
    with tarfile.open("net.tar") as archive:
        artifacts = json.load(archive.extractfile("config.json"))["artifacts_folder"]
        assert {"model.onnx", f"{artifacts}/subgraph_0_tidl_net.bin"} < set(archive.getnames())
        assert len(archive.getnames()) == 5


@pytest.mark.parametrize("variable", ["TIDL_TOOLS_PATH", "PYTHONPATH"])
def test_missing_tidl_tools_or_provider_gets_the_install_command(tidl_tools, monkeypatch, variable):
    monkeypatch.delenv(variable)
    with pytest.raises(InputError, match="git clone"):
        build_model("m.onnx", "tda4vm", timing_only=True)


def test_tidl_snippet_of_the_docs_runs_twice(tidl_tools):
    result = compile_model("m.onnx", "tda4vm")
    result.save("net.onnx")
    result.save_vendor_config("net.json", "net.onnx")
    page = (Path(__file__).parents[3] / "docs/tidl.md").read_text(encoding="utf-8")
    snippet = next(block for block in page.split("```python\n")[1:] if "TIDLCompilationProvider" in block)
    script = "import numpy; samples = numpy.load('x.npy')[:, None]\n" + snippet.partition("```")[0]
    for _ in range(2):
        subprocess.run(["env", "LD_LIBRARY_PATH=sdk", "python3", "-c", script], check=True)
        assert Path("net_artifacts/subgraph_0_tidl_net.bin").exists()


def test_pulsar2_builds_and_runs_int64_tokens():
    build = build_model(parse(TOKENS), "ax650", calibrate=IDS)
    assert (build.subgraph_count, build.host_node_count, build.cycle_count) == (1, 0, 12345)
    assert build.accuracy.cosine == pytest.approx(1)
    assert "in:0 as int32" in build.report.build.notes[0]
    assert "not with the real tool" in build.report.build.notes[1]


def test_require_offload_fails_on_a_pulsar2_cpu_subgraph(install_tool):
    build_model("m.onnx", "ax650", timing_only=True, require_offload=True, cache=False)
    log = "subgraph [0], type: GraphType.NPU\nsubgraph [1], type: GraphType.ONNX"
    install_tool("pulsar2", f"mkdir output; touch output/compiled.axmodel; echo '{log}'")
    with pytest.raises(BuildError, match="did not report that every node runs on the accelerator"):
        build_model("m.onnx", "ax650", timing_only=True, require_offload=True, cache=False)


def test_pulsar2_config_has_src_dtype_and_resolves_from_the_working_directory():
    result = compile_model(parse(TOKENS), "ax650", calibrate=IDS)
    result.save("out/net.onnx")
    result.save_vendor_config("out/net.json", "out/net.onnx")
    assert json.loads(Path("out/net.json").read_text())["input_processors"][0]["src_dtype"] == "S32"
    subprocess.run(
        ["pulsar2", "build", "--input", "out/net.onnx", "--output_dir", "built", "--config", "out/net.json"], check=True
    )


def test_pulsar2_gets_the_model_after_its_nv12_input_stage():
    build = build_model("m.onnx", "ax650", timing_only=True, input_format="nv12", std=255)
    build.save("m.axmodel")  # the mock copies the model that it was given
    assert [node.op_type for node in onnx.load("m.axmodel", "protobuf").graph.node] == ["Conv", "Sigmoid"]


def test_pulsar2_timing_only_calibrates_on_a_random_sample():
    assert build_model("m.onnx", "ax650", timing_only=True).accuracy is None


def test_pulsar2_rejects_host_nodes_and_reports_errors(install_tool):
    with pytest.raises(InputError, match="cannot load the model's host nodes"):
        build_model("m.onnx", "ax650", timing_only=True, keep_on_host="negate")
    install_tool("pulsar2", "echo Traceback; echo \"OpBuildException: op: 'negate' is not supported\"; exit 1")
    with pytest.raises(BuildError, match="at source node negate: OpBuildException"):
        build_model("m.onnx", "ax650", timing_only=True)
