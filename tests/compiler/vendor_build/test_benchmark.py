import json
import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "vendor_builds.py"


def test_benchmark_retries_failed_models_and_skips_built_ones(monkeypatch):
    Path("damaged.onnx").write_text("not a model")
    monkeypatch.setattr("sys.argv", ["vendor_builds.py", ".", "--results", "results.jsonl"])
    main = runpy.run_path(str(SCRIPT))["main"]
    assert [main(), main()] == [1, 1]
    records = map(json.loads, Path("results.jsonl").read_text().splitlines())
    assert [(record["model"], record["built"]) for record in records] == [
        ("damaged.onnx", False),
        ("m.onnx", True),
        ("damaged.onnx", False),
    ]
