import numpy as np
import onnx
import onnxruntime
import pytest

from compiler import compile_model
from compiler.files.writing import serialize_model
from compiler.quantization.simulation import simulate
from compiler.testing import parse
from patterns.semantics.runtime import Session


@pytest.mark.parametrize("movement", ["Reshape(e, shape)", "Transpose(e)"])
def test_simulation_with_int64_inputs_runs_in_a_default_session(movement, tmp_path):
    """The Softmax is in int16 by default, which needs opset 21. A host node moves an int8 result."""
    source = parse(
        f"""g (int64[1, 16, 32, 32] tokens) => (float[?, ?, ?, ?] y) <int64[4] shape = {{1, 1, 16, 1024}}> {{
            x = Cast<to=1>(tokens) c = Conv(x, w) p = Softmax<axis=1>(c) e = Conv(p, w) [move] y = {movement} }}"""
    )
    random = np.random.default_rng(0)
    weights = random.standard_normal((16, 16, 1, 1), np.float32)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    feeds = {"tokens": random.integers(0, 2, (1, 16, 32, 32))}
    ranges = compile_model(source, "bayes-e", calibrate=[feeds], keep_on_host=["move"]).precision.ranges
    arrays = {f"{name}:{end}": array for name, pair in ranges.items() for end, array in zip(("min", "max"), pair)}
    np.savez(tmp_path / "ranges.npz", **arrays)
    result = compile_model(source, "bayes-e", ranges=tmp_path / "ranges.npz", keep_on_host=["move"])
    simulated = serialize_model(simulate(result))
    actual = onnxruntime.InferenceSession(simulated, providers=["CPUExecutionProvider"]).run(None, feeds)[0]
    expected = Session(simulated).run(feeds)["y"]
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)  # fused kernels round the biases
