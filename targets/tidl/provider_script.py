"""Compiles or runs a model in TI's fork of ONNX Runtime. It cannot import npufit: see `targets.python_tool`."""

import json
import os
import sys
from pathlib import Path

import numpy as np


def main() -> None:
    import onnxruntime

    provider, model_path, config_path = sys.argv[1:]
    if provider not in onnxruntime.get_available_providers():
        sys.exit(f"ERROR: the onnxruntime of {sys.executable} has no {provider}")
    input_names = json.loads(Path("inputs/names.json").read_text())
    sample_count = len(list(Path("inputs").glob("*.npz")))
    options = json.loads(Path(config_path).read_text())
    options["tidl_tools_path"] = os.environ["TIDL_TOOLS_PATH"]
    if is_compiling := provider == "TIDLCompilationProvider":
        options["advanced_options:calibration_frames"] = sample_count  # the artifacts are written after the last one
        Path(options["artifacts_folder"]).mkdir()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    print("npufit: importing")
    session = onnxruntime.InferenceSession(model_path, settings, [provider, "CPUExecutionProvider"], [options, {}])
    if not any(name.startswith("TIDL") for name in session.get_providers()):
        sys.exit(f"ERROR: ONNX Runtime could not create {provider}, and fell back to the CPU")
    print("npufit: calibrating")
    Path("outputs").mkdir()
    for index in range(sample_count):
        with np.load(f"inputs/{index}.npz") as arrays:
            outputs = session.run(None, dict(zip(input_names, arrays.values())))
        if not is_compiling:
            np.savez(f"outputs/{index}.npz", *outputs)


if __name__ == "__main__":
    main()
