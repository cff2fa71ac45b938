"""Files that a released npufit stored still open."""

import json

import numpy as np
import onnx
import pytest

from npufit import compile_model, run_model


@pytest.fixture
def release(shared):
    return shared / "released" / "b5f7c63"


def collect_key_paths(data, prefix=""):
    if isinstance(data, list):
        return {path for item in data for path in collect_key_paths(item, prefix)}
    if not isinstance(data, dict) or all(isinstance(count, int) for count in data.values()):  # counts by name
        return {prefix}
    return {prefix} | {path for key, item in data.items() for path in collect_key_paths(item, f"{prefix}/{key}")}


@pytest.mark.parametrize("name", ["compiled.onnx", "parts"])
def test_stored_model_gives_the_stored_outputs(release, name):
    arrays = dict(np.load(release / "io.npz"))
    feeds = {value.name: arrays.pop(value.name) for value in onnx.load(release / "model.onnx").graph.input}
    outputs = run_model(release / name, feeds).outputs
    assert outputs.keys() == arrays.keys()
    for output, expected in arrays.items():
        np.testing.assert_allclose(outputs[output], expected, rtol=1e-4, atol=1e-5)


def test_stored_partition_record_is_replaced(release):
    model = compile_model(release / "compiled.onnx", "tidl").to_proto()
    assert all(node.doc_string.count("partition") == 1 for node in model.graph.node)


def test_stored_ranges_and_target_file_are_read(release):
    result = compile_model(release / "model.onnx", release / "my_chip.toml", ranges=release / "ranges.npz")
    stored = np.load(release / "ranges.npz")
    assert result.precision.ranges
    assert all(np.array_equal(high, stored[f"{name}:max"]) for name, (_, high) in result.precision.ranges.items())


def test_report_has_every_key_of_the_stored_report(release):
    stored = json.loads((release / "report.json").read_text())
    current = compile_model(release / "model.onnx", stored["target"]).report.to_dict()
    assert current["version"] == stored["version"]
    assert collect_key_paths(stored) <= collect_key_paths(current)
