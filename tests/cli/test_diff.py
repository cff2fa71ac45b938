import json
from pathlib import Path

import pytest

RELEASED_REPORT = Path(__file__).parents[3] / "shared/released/b5f7c63/report.json"
COMPILE = "compile model.onnx -t tidl -o out.onnx --outputs first --input-shape 1x3x8x8"


@pytest.fixture
def report(npufit):
    npufit(f"{COMPILE} --report old.json")
    return json.loads(Path("old.json").read_text())


def test_equal_reports_have_no_change(npufit, report):
    npufit(f"{COMPILE} --report new.json")
    status, out, _ = npufit("diff old.json new.json --fail-on-regression")
    assert (status, "Changes" in out, "changed" in out) == (0, False, False)


def test_new_host_node_is_listed_with_the_option_that_caused_it(npufit, report):
    npufit(f"{COMPILE} --keep-on-host first --report new.json")
    diff = json.loads(npufit("diff old.json new.json --json").out)
    assert diff["options"] == {"keep_on_host": {"old": [], "new": ["first"]}}
    assert (diff["metrics"]["host_nodes"], list(diff["host_nodes"])) == ({"old": 0, "new": 1}, ["first"])
    assert "first: - -> Conv: kept on the host" in npufit("diff old.json new.json").out
    assert [npufit(f"diff old.json new.json {flag}").status for flag in ("", "--fail-on-regression")] == [0, 1]
    assert "host_nodes" not in json.loads(npufit("diff new.json old.json --json").out)["regressions"]


@pytest.mark.parametrize(
    ("latency_factor", "cosine", "expected"),
    [(1.005, 0.99, []), (1.02, 0.99, ["microseconds"]), (0.5, 0.98, ["cosine"]), (1, 0.999, [])],
)
def test_regression_thresholds_set_the_exit_status(npufit, report, latency_factor, cosine, expected):
    report["precision"]["accuracy"] = {"cosine": 0.99}
    Path("old.json").write_text(json.dumps(report))
    report["precision"]["accuracy"] = {"cosine": cosine}
    report["after"]["estimate"]["microseconds"] *= latency_factor
    Path("new.json").write_text(json.dumps(report), encoding="utf-16")  # as PowerShell redirects it
    assert json.loads(npufit("diff old.json new.json --json").out)["regressions"] == expected


def test_failed_and_check_reports_are_compared(npufit, report):
    npufit("check model.onnx -t custom.toml --require-offload --report new.json")
    status, out, _ = npufit("diff old.json new.json --fail-on-regression")
    assert (status, "regression in status, host nodes" in out) == (1, True)


@pytest.mark.skipif(not RELEASED_REPORT.exists(), reason="needs ../shared")
def test_released_report_is_compared(npufit, report):
    diff = json.loads(npufit("diff --json", str(RELEASED_REPORT), "old.json").out)
    assert diff["metrics"]["nodes"]["old"] == json.loads(RELEASED_REPORT.read_text())["after"]["nodes"]
    assert (diff["metrics"]["status"]["old"], diff["options"]) == ("succeeded", {})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"version": 2}, "has version 2"), ({"format": "x"}, "its format is 'x'"), ({"after": [1]}, "not a JSON report")],
)
def test_invalid_report_is_rejected(assert_rejected, report, changes, cause):
    Path("new.json").write_text(json.dumps(report | changes))
    assert_rejected("diff old.json new.json", cause)


def test_other_files_are_rejected(assert_rejected, report):
    assert_rejected("diff old.json model.onnx", "not a JSON report")
    assert_rejected("diff absent.json old.json", "cannot read absent.json")
