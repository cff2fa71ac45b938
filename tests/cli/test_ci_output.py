import hashlib
import json
import threading
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from compiler import CompileError, compile_model
from compiler.cli.commands import compile as compile_command
from compiler.reporting import progress

COMPILE = "compile model.onnx -t custom.toml -o out.onnx"
REPORTS = "--report r.json --report r.html"
UNREACHABLE_ACCURACY = "compile model.onnx -t tidl -o out.onnx --outputs first --calibrate samples.npy --accuracy 1"
WRONG_RULE = """
from patterns import rule, x
from patterns.ops import Sin

@rule(Sin(x))
def replace_sine(op, x):
    return op.Cos(x)
"""


@pytest.fixture
def samples(npufit):
    np.save("samples.npy", np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32))


def read_report():
    return json.loads(Path("r.json").read_text())


def test_json_is_the_only_output_and_hashes_the_replaced_source(npufit):
    digest = hashlib.sha256(Path("model.onnx").read_bytes()).hexdigest()
    status, out, err = npufit("compile model.onnx -t custom.toml -o model.onnx --json --timings")
    report = json.loads(out)
    assert (status, err, report["status"], report["tool_version"]) == (0, "", "succeeded", version("npufit"))
    assert report["source_files"] == [{"name": "model.onnx", "sha256": digest}]


def test_source_that_changed_after_compilation_gets_no_hash(npufit):
    result = compile_model("model.onnx", "onnx")
    result.save("model.onnx")
    assert result.report.to_dict()["source_files"][0]["sha256"] is None


@pytest.mark.parametrize("line", ["compile model.onnx --json", "check absent.onnx -t tidl --json"])
def test_json_reports_invalid_input(npufit, line):
    status, out, err = npufit(line)
    assert (status, json.loads(out)["status"], f"error: {json.loads(out)['error']}\n") == (2, "failed", err)


def test_quiet_prints_only_errors(npufit):
    assert npufit(f"{COMPILE} --quiet") == (0, "", "")
    status, out, err = npufit(f"{COMPILE} -q --keep-on-host odd --require-offload")
    assert (status, out, err.count("\n")) == (1, "", 1)


def test_report_has_no_absolute_path(npufit, samples, tmp_path):
    Path("wrong.py").write_text(WRONG_RULE)
    paths = f"{tmp_path}/model.onnx -t {tmp_path}/custom.toml -o {tmp_path}/o.onnx --calibrate {tmp_path}/samples.npy"
    assert npufit(f"compile {paths} --rules {tmp_path}/wrong.py --skip replace_sine {REPORTS}").status == 0
    assert str(tmp_path) not in Path("r.json").read_text() + Path("r.html").read_text()
    assert (read_report()["options"]["calibrate"], read_report()["options"]["rules"]) == (
        "samples.npy",
        ["replace_sine"],
    )


@pytest.mark.parametrize(
    ("line", "cause", "verification_status"),
    [
        (f"{COMPILE} --keep-on-host odd --require-offload", "--require-offload is not met", "skipped"),
        (f"{UNREACHABLE_ACCURACY} --require-accuracy", "--accuracy 1 is not reached", "skipped"),
        (f"{COMPILE} --rules wrong.py", "--skip replace_sine", "mismatch"),
    ],
)
def test_failure_replaces_the_report_and_keeps_the_model(npufit, samples, line, cause, verification_status):
    Path("wrong.py").write_text(WRONG_RULE)
    npufit(f"{COMPILE} {REPORTS}")
    old_model = Path("out.onnx").read_bytes()
    status, out, _ = npufit(f"{line} {REPORTS} --json")
    report = read_report()
    assert (status, Path("out.onnx").read_bytes(), json.loads(out)) == (1, old_model, report)
    assert (report["status"], report["failures"]) == ("failed", [report["error"]])
    assert (cause in report["error"], report["verification"]["status"]) == (True, verification_status)
    assert report["after"]["graph"]
    assert "No model was written" in Path("r.html").read_text()


def test_failure_before_partitioning_writes_a_report_without_placement(npufit, monkeypatch, tmp_path):
    npufit(f"{COMPILE} {REPORTS}")
    keys = read_report().keys()

    def raise_error(model, *arguments, **options):
        raise CompileError(f"out of memory in {model}")

    monkeypatch.setattr(compile_command, "compile_model", raise_error)
    assert npufit(f"compile {tmp_path}/model.onnx -t tidl -o out.onnx {REPORTS}").status == 1
    report = read_report()
    assert (report["status"], report["error"], report["after"]) == ("failed", "out of memory in model.onnx", None)
    assert report.keys() <= keys
    assert "No model was written" in Path("r.html").read_text()


def test_invalid_input_keeps_the_report(npufit, assert_rejected):
    npufit(f"{COMPILE} {REPORTS}")
    assert_rejected(f"{COMPILE} {REPORTS} --keep-on-host absent", "unknown node")


def test_unreached_accuracy_is_reported_before_the_verification(npufit, samples):
    status, out, _ = npufit(f"{UNREACHABLE_ACCURACY} {REPORTS}")
    assert (status, read_report()["status"], len(read_report()["failures"])) == (0, "succeeded", 1)
    for text in (out, Path("r.html").read_text()):
        assert text.index("Failed: ") < text.index("--accuracy 1 is not reached") < text.index("Verified in float")
    assert npufit(f"{UNREACHABLE_ACCURACY} --quiet").err.startswith("Failed: --accuracy 1")


def test_require_accuracy_passes_when_reached(npufit, samples):
    status, out, _ = npufit(f"{UNREACHABLE_ACCURACY} --accuracy 0.9 --require-accuracy")
    assert (status, "Failed" in out) == (0, False)


def test_require_accuracy_needs_a_measurement(assert_rejected, samples):
    assert_rejected(f"{COMPILE} --require-accuracy", "Add --calibrate")
    assert_rejected(f"{COMPILE} -t onnx --calibrate samples.npy --require-accuracy", "no quantization model")


def test_check_requires_offload_of_the_unmodified_model(npufit):
    assert npufit(f"check model.onnx -t custom.toml --require-offload {REPORTS}").status == 1
    report = read_report()
    assert (report["command"], report["status"], report["before"]["host_nodes"][0]["name"]) == (
        "check",
        "failed",
        "odd",
    )
    assert "Hardmax is not supported" in Path("r.html").read_text()
    assert npufit(f"check model.onnx -t custom.toml {REPORTS}").status == 0
    assert read_report()["status"] == "succeeded"


def test_check_passes_for_an_offloaded_model_and_fails_if_its_opset_is_too_new(npufit):
    npufit("compile model.onnx -t tidl -o out.onnx --outputs first")
    assert npufit("check out.onnx -t tidl --require-offload").status == 0
    npufit("compile out.onnx -t onnx -o out.onnx --opset 24")
    assert "loads at most" in npufit("check out.onnx -t tidl --require-offload").err


def test_check_reports_each_of_several_targets(npufit):
    comparison = json.loads(npufit("check model.onnx -t custom.toml,tidl --json --report r.html").out)
    assert [report["target"] for report in comparison["reports"]] == ["custom", "tidl"]
    assert all(report["before"] and report["after"] for report in comparison["reports"])
    assert Path("r.html").read_text().count("<h1>") == 2


def test_why_explains_every_listed_node(npufit):
    out = npufit("check model.onnx -t custom.toml --why odd,wave --why last").out
    assert [line.split(":")[0] for line in out.splitlines() if "1x3x8x8 ->" in line] == [
        "Hardmax odd",
        "Sin wave",
        "Add last",
    ]


def test_piped_progress_prints_a_line_during_a_long_step(monkeypatch):
    printed = threading.Event()
    stderr = SimpleNamespace(write=lambda text: text.endswith(" s] calibrating \\x1b") and printed.set())
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0.001)
    monkeypatch.setattr("sys.stderr", stderr)
    with progress.print_progress_lines() as set_step:
        set_step("calibrating \x1b")
        assert printed.wait(timeout=60)
