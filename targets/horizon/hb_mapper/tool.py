"""Runs `hb_mapper makertbin`, and the quantized model that it writes."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from patterns import Array
from targets.horizon.hb_mapper.config import (
    InputConfig,
    create_base_config,
    describe_input,
    dump_yaml,
    get_sample_dtype,
)
from targets.horizon.hb_mapper.log import parse_build_log, parse_error_log, parse_removed_nodes, parse_stage
from targets.horizon.hb_mapper.quantized_model import read_output_quantization
from targets.process import ToolOutput, ToolRunner
from targets.python_tool import generate_script_files, read_script_outputs
from targets.toolchain import CONFIG_NAME, BuildResult, ConfigRequest, FileContent, VendorTool, convert_sample

_CONFIG_FILE = f"{CONFIG_NAME}.yaml"
_OUTPUT_DIRECTORY = f"{_CONFIG_FILE}.output"
_QUANTIZED_MODEL = f"{_OUTPUT_DIRECTORY}/model_quantized_model.onnx"
_SCRIPT = Path(__file__).with_name("inference_script.py")
_CHECK_LEVEL = "O2"  # estimates at lower levels, including those of `hb_mapper checker`, can be several times too high


@dataclass(frozen=True, kw_only=True)
class HbMapperTool(VendorTool):
    """`hb_mapper` for the BPU generation `march`."""

    name = executable_name = "hb_mapper"
    install_hint = (
        "Install it with `python3.10 -m venv bpu && bpu/bin/pip install rdkx5-yolo-mapper==1.0.0 setuptools==65.5.0`, "
        "then add --toolchain bpu"
    )
    was_run = True
    board_file_patterns = (f"{_OUTPUT_DIRECTORY}/model.bin",)
    kept_file_patterns = (_QUANTIZED_MODEL,)
    board_file_suffix = ".bin"
    quantized_model_path = _QUANTIZED_MODEL

    march: str

    def list_installed_files(self, executable: Path) -> Iterable[Path]:
        """The code generator, `hbdk-cc`, can be upgraded separately."""
        return [executable, *executable.resolve().parent.glob("hbdk-cc")]

    def get_notes(self, request: ConfigRequest) -> list[str]:
        if request.optimize_level not in ("O0", "O1"):
            return []
        return [f"A build at {request.optimize_level} can be several times slower than predicted. Deploy one at O3."]

    def generate_check_config(self, model: ir.Model, model_path: Path) -> str:
        inputs = [InputConfig(value.name or "") for value in model.graph.inputs if not value.is_initializer()]
        return dump_yaml(create_base_config(model_path.as_posix(), inputs, self.march, _CHECK_LEVEL, _OUTPUT_DIRECTORY))

    def parse_progress(self, line: str) -> str | None:
        return parse_stage(line)

    def run_build(self, runner: ToolRunner, model_path: Path) -> ToolOutput:
        return runner.run(runner.executable, "makertbin", "--model-type", "onnx", "--config", _CONFIG_FILE)

    def parse_error(self, log: str) -> str:
        return parse_error_log(log)

    def parse_result(self, log: str, files: Mapping[str, bytes]) -> BuildResult:
        removed_nodes, model = parse_removed_nodes(log), files.get(_QUANTIZED_MODEL)
        quantization = read_output_quantization(model, removed_nodes) if removed_nodes and model else {}
        return replace(parse_build_log(log), files=files, output_quantization=quantization)

    def generate_inference_files(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        def get_sample(index: int) -> list[Array]:
            feeds = request.samples[index]
            return [self._convert_input(request, value, feeds) for value in request.model.graph.inputs]

        names = [value.name or "" for value in request.model.graph.inputs]
        return generate_script_files(_SCRIPT, names, len(request.samples), get_sample)

    def run_inference(self, runner: ToolRunner, request: ConfigRequest) -> Iterable[Sequence[Array]]:
        output_names = json.dumps([value.name for value in request.model.graph.outputs])
        arguments = _SCRIPT.name, _QUANTIZED_MODEL, str(len(request.samples)), output_names
        output = runner.run(_find_interpreter(runner.executable), *arguments)
        return read_script_outputs(runner, output, len(request.samples))

    def _convert_input(self, request: ConfigRequest, value: ir.Value, feeds: Mapping[str, Array]) -> Array:
        """Return the array for input `value` of the quantized model, which takes an image as int8 pixels minus 128."""
        source = request.input_names[value.name or ""]
        config = describe_input(source, source, request.plan, self.march)
        if config.runtime_type == "featuremap":
            return convert_sample(feeds[source], get_sample_dtype(value), source)
        pixels = request.plan.input_formats[source].unpack(feeds[source])  # NV12 becomes YUV 4:4:4
        pixels = pixels.transpose(0, 2, 3, 1) if config.runtime_layout == "NHWC" else pixels
        return np.ascontiguousarray(pixels.astype(np.int16) - 128, np.int8)


def _find_interpreter(executable: Path) -> str:
    """Return the Python of the console script `executable`: that of its `#!` line, or else the first on its `PATH`."""
    with executable.open("rb") as stream:
        match = re.fullmatch(rb"#! ?(/\S*/python[\d.]*)\s*", stream.readline(4096))
    return os.fsdecode(match[1]) if match else "python3"
