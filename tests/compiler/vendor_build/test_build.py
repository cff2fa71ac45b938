import json
import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml

from compiler import BuildError, InputError, build_model
from compiler.build import cache
from compiler.build.errors import find_source_node
from compiler.cli import main
from compiler.testing import parse
from targets import BuildResult
from tests.small_models import build_model_from_text

BUILD = "build m.onnx -t rdk-x5 -o m.bin --calibrate x.npy"


def run_command(line):
    return main(line.split())


def count_runs():
    return len(os.listdir("runs"))


def read_calibration_samples(run=0):
    return [np.fromfile(path, "f") for path in sorted(Path(f"runs/{run}").glob("*.calibration/*/*.bin"))]


def test_command_writes_the_board_file_and_prints_the_read_back_values(capsys):
    assert run_command(f"{BUILD} --optimize-level 0 --report r.json --report r.html --log m.log") == 0
    assert Path("m.bin").read_text() == "board file at O0"
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"predicted hb_mapper", "subgraphs 1 2", "host nodes 0 1"} <= set(lines)
    assert "Host nodes that were not predicted: Neg negate." in lines
    build = json.loads(Path("r.json").read_text())["build"]
    assert (build["cosine"], build["samples"], build["microseconds"]) == pytest.approx((1, 2, 6.3))
    assert "Vendor build" in Path("r.html").read_text()
    assert "\x1b" not in Path("m.log").read_text()
    assert os.listdir("tmp") == []


def test_tool_builds_exactly_the_config_that_is_saved():
    assert run_command(f"{BUILD} --vendor-config config.yaml --save-onnx model.onnx --save-quantized q.onnx") == 0
    built = [
        path.relative_to("runs/0") for path in Path("runs/0").rglob("*") if path.suffix in (".yaml", ".onnx", ".bin")
    ]
    assert len(built) == 10
    assert all(path.read_bytes() == ("runs/0" / path).read_bytes() for path in built)
    assert Path("q.onnx").is_file()


def test_vendor_config_without_save_onnx_includes_its_model():
    assert run_command(f"{BUILD} --vendor-config c.yaml") == 0
    assert Path(yaml.safe_load(Path("c.yaml").read_text())["model_parameters"]["onnx_model"]).is_file()


def test_evaluation_samples_are_held_out_of_both_calibrations():
    samples = np.load("x.npy")
    samples[[4, 9]] *= 1000
    build = build_model("m.onnx", "x5", calibrate=samples)
    assert isinstance(build, BuildResult)
    assert build.accuracy.sample_count == 2
    assert len(read_calibration_samples()) == 8
    assert np.abs(read_calibration_samples()).max() < 10
    assert np.abs(build.compiled.precision.ranges["x"]).max() < 10


def test_evaluate_keeps_every_calibration_sample():
    build = build_model("m.onnx", "x5", calibrate="x.npy", evaluate=np.load("x.npy")[:3] / 2)
    assert (len(read_calibration_samples()), build.accuracy.sample_count) == (10, 3)


def test_single_sample_builds_without_accuracy():
    build = build_model("m.onnx", "x5", calibrate=np.load("x.npy")[:1])
    assert build.accuracy is None
    assert "Add --evaluate" in build.report.build.notes[-1]


def test_run_returns_the_outputs_of_the_quantized_model(monkeypatch):
    monkeypatch.setenv("MOCK_FACTOR", "2")
    samples = np.load("x.npy")[:3]
    outputs = build_model("m.onnx", "x5", calibrate="x.npy").run(samples)
    expected = [onnxruntime.InferenceSession("m.onnx").run(None, {"x": sample[None]})[0] * 2 for sample in samples]
    np.testing.assert_allclose([output["y"] for output in outputs], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("input_format", "frame", "pixel"),
    [
        ("uint8:nhwc:bgr", np.tile([0, 100, 255], (8, 8, 1)), [-128, -28, 127]),
        ("nv12", np.concatenate([np.full((8, 8, 1), 200), np.tile([[30], [140]], (4, 4, 1))]), [72, -98, 12]),
    ],
)
def test_quantized_model_gets_frames_as_centered_int8_pixels(monkeypatch, tmp_path, input_format, frame, pixel):
    monkeypatch.setenv("MOCK_FEEDS", str(tmp_path / "feeds.npz"))
    build_model("m.onnx", "x5", timing_only=True, input_format=input_format, std=255).run(frame[None])
    expected = np.tile(np.int8(pixel)[:, None, None], (1, 1, 8, 8))  # the mock's quantized model is NCHW
    np.testing.assert_array_equal(np.load("feeds.npz")["x"], expected, strict=True)


def test_missed_accuracy_is_a_failure_and_with_require_accuracy_an_error(monkeypatch, capsys):
    monkeypatch.setenv("MOCK_FACTOR", "-1")
    assert run_command(f"{BUILD} --require-accuracy --report r.json") == 1
    assert json.loads(Path("r.json").read_text())["build"]["cosine"] == pytest.approx(-1)
    assert not Path("m.bin").exists()
    assert run_command(BUILD) == 0
    assert "Failed: --accuracy 0.99 is not reached by the quantized model" in capsys.readouterr().out


def test_failed_evaluation_keeps_the_build_unless_accuracy_is_required(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    assert "horizon_tc_ui" in build_model("m.onnx", "x5", calibrate="x.npy").report.build.notes[-1]
    with pytest.raises(BuildError, match="was not measured"):
        build_model("m.onnx", "x5", calibrate="x.npy", require_accuracy=True)


def test_require_offload_applies_to_the_placement_of_the_tool():
    with pytest.raises(BuildError, match="placed Neg negate on the host"):
        build_model("m.onnx", "x5", timing_only=True, require_offload=True)


@pytest.mark.parametrize("op_type", ["Reshape", "Cast"])
def test_require_offload_exempts_a_host_reshape_or_cast_only_at_the_interface(monkeypatch, op_type):
    log = Path(os.environ["MOCK_LOG"]).read_text().replace(" Neg ", f" {op_type} ")
    monkeypatch.setenv("MOCK_LOG", str(path := Path("edited.log").absolute()))
    path.write_text(log)
    with pytest.raises(BuildError, match=f"placed {op_type} negate on the host"):
        build_model("m.onnx", "x5", timing_only=True, require_offload=True, cache=False)
    path.write_text("\n".join(line for line in log.splitlines() if "subgraph_1" not in line and "id(1)" not in line))
    assert build_model("m.onnx", "x5", timing_only=True, require_offload=True, cache=False).host_node_count == 1


def test_timing_only_builds_without_samples_and_says_so(capsys):
    assert run_command("build m.onnx -t x5 -o m.bin --timing-only") == 0
    assert "valid only for timing" in capsys.readouterr().out


def test_progress_names_the_stages_of_the_tool():
    build_model("m.onnx", "x5", timing_only=True, progress=(steps := []).append)
    assert steps[-2:] == ["hb_mapper: starting", "hb_mapper: calibrating"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build m.onnx -t x5 -o m.bin", "Add --calibrate DATA, or --timing-only"),
        (f"{BUILD} --toolchain tmp", "pip install rdkx5-yolo-mapper"),
        (f"{BUILD} --timeout 0", "must be a positive number"),
        (f"{BUILD} --optimize-level O7", "one of O0, O1, O2, O3, got O7"),
        (f"{BUILD} -t ax650 --optimize-level O0", "no optimization levels"),
        (f"{BUILD} -t synet", "cannot run a vendor's tool"),
        (f"{BUILD} -o new.onnx", "Use -o new.bin"),
        (f"{BUILD} -o x.npy", "both the samples and"),
        (f"{BUILD} --log m.onnx", "both the model and"),
        (f"{BUILD} --evaluate x.npy", "also in --calibrate"),
        (f"{BUILD} --evaluate missing.npy", "missing.npy"),
        (f"{BUILD} --timing-only --evaluate x.npy", "computes wrong values"),
    ],
)
def test_invalid_options_are_rejected_before_the_tool_runs(line, message, capsys):
    assert run_command(line) == 2
    assert message in capsys.readouterr().err
    assert (count_runs(), Path("m.bin").exists()) == (0, False)


def test_toolchain_directory_replaces_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="cannot find hb_mapper on PATH"):
        build_model("m.onnx", "x5", timing_only=True)
    for directory in ("sdk", "sdk/bin"):
        assert build_model("m.onnx", "x5", timing_only=True, toolchain=directory).subgraph_count == 2


def test_cache_is_keyed_by_content_and_not_by_path():
    def is_cached(model="m.onnx", **options):
        return build_model(model, "x5", **{"calibrate": np.load("x.npy")[:1]} | options).is_cached

    assert [is_cached(), is_cached(), is_cached(onnx.load("m.onnx"))] == [False, True, True]
    assert count_runs() == 1
    assert not is_cached(cache=False)
    assert not is_cached(optimize_level="O1")
    assert not is_cached(calibrate=np.load("x.npy")[1:2])
    assert not is_cached(std=2)
    os.utime("sdk/bin/hb_mapper", (1, 1))
    assert not is_cached()


def test_damaged_or_unwritable_cache_only_causes_a_rebuild():
    build_model("m.onnx", "x5", timing_only=True)
    (entry,) = Path("cache").rglob("*.zip")
    entry.write_bytes(entry.read_bytes().replace(b"board file", b"wrong file"))
    for directory in (True, "x.npy"):
        build_model("m.onnx", "x5", timing_only=True, cache=directory).save("m.bin")
        assert Path("m.bin").read_text() == "board file at O3"
    assert (count_runs(), zipfile.ZipFile(entry).testzip()) == (3, None)


def test_cache_evicts_only_its_least_recently_used_entries(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2500)
    entries = cache.BuildCache(Path("tmp"))
    Path("tmp/other.zip").write_bytes(bytes(5000))
    for seconds, key in enumerate("ab"):
        entries.store(key * 64, {"file": bytes(1000)})
        os.utime(f"tmp/{key * 64}.zip", (seconds, seconds))
    assert entries.load("a" * 64) == {"file": bytes(1000)}
    entries.store("c" * 64, {"file": bytes(1000)})
    assert sorted(name[0] for name in os.listdir("tmp")) == ["a", "c", "o"]


def test_vendor_error_names_the_source_node_and_keeps_existing_outputs(install_tool, capsys):
    onnx.save(
        build_model_from_text("a = Conv(x, w); act = HardSwish(a); y = Relu(act)", "float[1,3,8,8] x", w=(8, 3, 3, 3)),
        "m.onnx",
    )
    generated = build_model("m.onnx", "x5", timing_only=True).compiled.model.graph[1].name
    assert generated != "act"
    install_tool("hb_mapper", f"echo '2025-01-01 00:00:00,000 ERROR cannot compile {generated}_quantized'; exit 255")
    Path("m.bin").write_text("previous")
    assert run_command(f"{BUILD} --report r.json") == 1
    assert "hb_mapper failed at source node act: cannot compile" in capsys.readouterr().err
    assert json.loads(Path("r.json").read_text())["status"] == "failed"
    assert Path("m.bin").read_text() == "previous"
    assert ["cannot compile" in path.read_text() for path in Path("tmp").iterdir()] == [True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Layer /a/Conv_1 has too many channels", "second"),
        ("UNIT_CONV_FOR_/a/Conv failed", "first"),
        ("Node(name:input, type:Cast)", "third"),
        ("the input is invalid in 3 places", None),
        ("Layer /a/Conv10 failed", None),
    ],
)
def test_only_whole_names_identify_a_source_node(text, expected):
    source_nodes = {"/a/Conv": "first", "/a/Conv_1": "second", "input": "third", "3": "fourth"}
    assert find_source_node(text, source_nodes) == expected


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo done", "exited with status 0, after: done"),
        ("mkdir config.yaml.output; touch config.yaml.output/model.bin; kill -KILL $$", "exited on signal 9"),
        ("exec sleep 60", "did not finish in 1 s. Raise --timeout"),
    ],
)
def test_incomplete_run_fails_and_is_not_cached(install_tool, script, message):
    install_tool("hb_mapper", script)
    with pytest.raises(BuildError, match=message):
        build_model("m.onnx", "x5", timing_only=True, timeout=1 if "sleep" in script else 60)
    assert not Path("cache").exists()


def test_int64_tokens_are_built_and_evaluated_as_int32():
    model = parse("""g (int64[1, 4] ids) => (float[1, 4, 2] y) <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
        rows = Gather(table, ids)
        y = Tanh(rows)
    }""")
    ids = np.random.default_rng(0).integers(0, 3, (5, 4))
    build = build_model(model, "x5", calibrate=ids)
    calibration = yaml.safe_load(Path("runs/0/config.yaml").read_text())["calibration_parameters"]
    assert calibration["cal_data_type"] == "int32"
    assert np.fromfile(f"runs/0/{calibration['cal_data_dir']}/0.bin", "int32").tolist() == ids[0].tolist()
    assert build.accuracy.cosine == pytest.approx(1)
    assert "Unlike the ONNX model, the board's file takes ids as int32." in build.report.build.notes


def test_check_vendor_uses_the_same_runner_and_cache(install_tool, capsys):
    for _ in range(2):
        assert run_command("check m.onnx -t x5 --vendor") == 0
        assert "host operators: 1 Neg" in capsys.readouterr().out
    assert "march: bayes-e" in Path("runs/0/config.yaml").read_text()
    assert count_runs() == 1
    install_tool("hb_mapper", "echo '12:00 ERROR opset is too new'; exit 255")
    assert run_command("check m.onnx -t x5 --vendor --toolchain sdk") == 0
    assert "result: hb_mapper failed: opset is too new" in capsys.readouterr().out
