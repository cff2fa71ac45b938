"""A mock of `pulsar2 build` and `pulsar2 run`, with the arguments, files and log lines of the manual."""

import io
import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime

arguments = dict(zip(sys.argv[2::2], map(Path, sys.argv[3::2])))
if sys.argv[1] == "build":
    config = json.loads(arguments["--config"].read_text())
    session = onnxruntime.InferenceSession(arguments["--input"])
    for entry in config["quant"]["input_configs"]:
        with tarfile.open(entry["calibration_dataset"]) as archive:  # relative to the working directory
            samples = [np.load(io.BytesIO(archive.extractfile(member).read())) for member in archive]
        assert len(samples) == entry["calibration_size"]
        session.run(None, {entry["tensor_name"]: samples[0]})
    arguments["--output_dir"].mkdir()
    shutil.copy(arguments["--input"], arguments["--output_dir"] / "compiled.axmodel")
    print("12:00:00.000 | INFO     | build:1 - subgraph [0], group: 0, type: GraphType.NPU")
    print("12:00:00.000 | INFO     | schedule:2 - max_cycle = 12,345")
else:
    session = onnxruntime.InferenceSession(arguments["--model"].read_bytes())
    for sample in arguments["--list"].read_text().split():
        feeds = {}
        for value in session.get_inputs():
            stored, declared = ("int32", "int64") if "int64" in value.type else ("float32", "float32")
            path = arguments["--input_dir"] / sample / (re.sub(r"[^\w-]", "_", value.name) + ".bin")
            feeds[value.name] = np.fromfile(path, stored).astype(declared).reshape(value.shape)
        (directory := arguments["--output_dir"] / sample).mkdir(parents=True)
        for value, array in zip(session.get_outputs(), session.run(None, feeds)):
            array.tofile(directory / (re.sub(r"[^\w-]", "_", value.name) + ".bin"))
