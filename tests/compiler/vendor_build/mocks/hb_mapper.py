"""A mock of `hb_mapper makertbin`. It checks the config's files, and records its working directory."""

import os
import shutil
import sys
from pathlib import Path

import yaml

assert sys.argv[1:5] == ["makertbin", "--model-type", "onnx", "--config"]
config = yaml.safe_load(Path(sys.argv[5]).read_text())
record = Path(os.environ["MOCK_RUNS"])
shutil.copytree(".", record / str(len(list(record.iterdir()))))
print("2025-01-01 00:00:00,000 \x1b[92mINFO\x1b[0m Start to calibrate the model.")
output = Path(config["model_parameters"]["working_dir"])
output.mkdir()
shutil.copy(config["model_parameters"]["onnx_model"], output / "model_quantized_model.onnx")
(output / "model.bin").write_text(f"board file at {config['compiler_parameters']['optimize_level']}")
print(Path(os.environ["MOCK_LOG"]).read_text())
