"""Antialiased bicubic resize of 1x3x1080x1920 to 224x224: each compiled model against ONNX Runtime's own Resize.

Run `python benchmarks/resize.py`. Times are CPU time on one thread, the median of interleaved runs.
"""

import statistics
import time

import numpy as np
import onnx_ir as ir

from compiler import compile_model
from compiler.testing import parse
from patterns import Tensor
from patterns.semantics.runtime import Session

SHAPE = (1, 3, 1080, 1920)
RUN_COUNT = 31
RESIZE = """
resize (float[1, 3, 1080, 1920] x) => (float[1, 3, 224, 224] y) <int64[4] sizes = {1, 3, 224, 224}> {
    y = Resize <mode = "cubic", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1> (x, , , sizes)
}"""
VARIANTS = {
    "`-t tidl`": {"target": "tidl"},
    "`-t tidl --skip resize_by_periods`": {"target": "tidl", "skip": ["resize_by_periods"]},
    "`-t bayes-e`": {"target": "bayes-e"},
    "`-t ax620`": {"target": "ax620"},
    "`-t onnx --opset 11`": {"target": "onnx", "opset": 11},
}


def measure_median_seconds(sessions: dict[str, Session], image: np.ndarray) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(RUN_COUNT):
        for name, session in sessions.items():
            start_time = time.process_time()
            session.run({"x": image})
            times[name].append(time.process_time() - start_time)
    return {name: statistics.median(durations) for name, durations in times.items()}


def main() -> None:
    source = parse(RESIZE)
    models = {"Resize": ir.from_proto(source)}
    models |= {name: compile_model(source, verify=False, **options).model for name, options in VARIANTS.items()}
    sessions = {name: Session(ir.to_proto(model).SerializeToString(), threads=1) for name, model in models.items()}
    image = np.random.default_rng(0).random(SHAPE, np.float32)
    image_with_nan = image.copy()
    image_with_nan[0, 0, 500, 900] = np.nan
    expected, seconds = sessions["Resize"].run({"x": image})["y"], measure_median_seconds(sessions, image)
    print("| Options | Nodes | Speed-up | Largest error | Largest tensor | NaN outputs |\n|---|---|---|---|---|---|")
    for name, model in models.items():
        error = np.abs(sessions[name].run({"x": image})["y"] - expected).max()
        max_mib = max(Tensor(value).nbytes for node in model.graph for value in node.outputs) / 2**20
        nan_count = np.isnan(sessions[name].run({"x": image_with_nan})["y"]).sum()
        speed_up = seconds["Resize"] / seconds[name]
        print(f"| {name} | {len(model.graph)} | {speed_up:.2f} | {error:.1e} | {max_mib:.1f} MiB | {nan_count} |")


if __name__ == "__main__":
    main()
