"""Runs `pulsar2 build` and `pulsar2 run`, as the Pulsar2 manual (AXERA-TECH/pulsar2-docs-en) describes them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from patterns import Array, InputError, Tensor
from targets.process import ToolOutput, ToolRunner
from targets.toolchain import CONFIG_NAME, BuildResult, ConfigRequest, FileContent, VendorTool, convert_sample

_BOARD_FILE = "output/compiled.axmodel"
_STAGES = {"Calibration Progress": "calibrating", "compiler transformation": "compiling"}
_SUBGRAPH = re.compile(r"subgraph \[(\d+)\].*type: GraphType\.(\w+)")
_ERROR_LINE = re.compile(r"^(?:[\w.]*(?:Error|Exception): |.*\| ERROR +\| ).*$", re.MULTILINE)
_MAX_ERROR_LINES = 3


def get_runtime_dtype(dtype: ir.DataType) -> ir.DataType:
    """Return the type in which an `.axmodel` takes an input of `dtype`. The manual declares int64 tokens as `S32`."""
    return {ir.DataType.INT64: ir.DataType.INT32, ir.DataType.UINT64: ir.DataType.UINT32}.get(dtype, dtype)


@dataclass(frozen=True, kw_only=True)
class Pulsar2Tool(VendorTool):
    """The `pulsar2` command, which Axera distributes in a Docker image."""

    name = executable_name = "pulsar2"
    install_hint = (
        "Get Axera's image as https://pulsar2-docs.readthedocs.io describes, run "
        "`docker load -i ax_pulsar2_VERSION.tar.gz`, and run npufit in that container"
    )
    board_file_patterns = (_BOARD_FILE,)
    board_file_suffix = ".axmodel"
    loads_host_nodes = False

    def parse_progress(self, line: str) -> str | None:
        return next((stage for marker, stage in _STAGES.items() if marker in line), None)

    def run_build(self, runner: ToolRunner, model_path: Path) -> ToolOutput:
        arguments = "--input", model_path, "--output_dir", "output", "--config", f"{CONFIG_NAME}.json"
        return runner.run(runner.executable, "build", *arguments)

    def parse_error(self, log: str) -> str:
        return "; ".join(list(dict.fromkeys(_ERROR_LINE.findall(log)))[:_MAX_ERROR_LINES])

    def parse_result(self, log: str, files: Mapping[str, bytes]) -> BuildResult:
        devices = list(dict(_SUBGRAPH.findall(log)).values())
        cycles = [int(text.replace(",", "")) for text in re.findall(r"max_cycle = (\d[\d,]*)", log)]
        return BuildResult(
            files=files,
            subgraph_count=devices.count("NPU") if devices else None,
            host_node_count=0 if set(devices) == {"NPU"} else None,
            cycle_count=sum(cycles) if cycles else None,
            log=log,
        )

    def generate_inference_files(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        def encode_input(index: int, value: ir.Value) -> bytes:
            source = request.input_names[value.name or ""]
            dtype = np.uint8 if source in request.plan.input_stages else get_runtime_dtype(Tensor(value).dtype).numpy()
            return convert_sample(request.samples[index][source], dtype, source).tobytes()

        for values in (request.model.graph.inputs, request.model.graph.outputs):
            if len(set(map(_get_file_name, values))) < len(values):
                raise InputError("pulsar2 run would store two tensors in one file. Give them more distinct names")
        indices = range(len(request.samples))
        return {"list.txt": "".join(f"{index}\n" for index in indices)} | {
            f"inputs/{index}/{_get_file_name(value)}": partial(encode_input, index, value)
            for index in indices
            for value in request.model.graph.inputs
        }

    def run_inference(self, runner: ToolRunner, request: ConfigRequest) -> Iterable[Sequence[Array]]:
        arguments = "--model", _BOARD_FILE, "--input_dir", "inputs", "--output_dir", "outputs", "--list", "list.txt"
        output = runner.run(runner.executable, "run", *arguments)
        if output.exit_status:
            raise output.create_error(self.parse_error(output.log))
        directories = (runner.directory / f"outputs/{index}" for index in range(len(request.samples)))
        return [list(_read_outputs(directory, request.model, output)) for directory in directories]


def _get_file_name(value: ir.Value) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", value.name or "") + ".bin"


def _read_outputs(directory: Path, model: ir.Model, output: ToolOutput) -> Iterator[Array]:
    """Yield the raw output files in `directory` as arrays. Their sizes tell whether int64 was narrowed to int32."""
    for tensor in map(Tensor, model.graph.outputs):
        path = directory / _get_file_name(tensor.value)
        dtypes = {tensor.size * dtype.itemsize: dtype for dtype in (get_runtime_dtype(tensor.dtype), tensor.dtype)}
        if not path.is_file() or path.stat().st_size not in dtypes:
            raise output.create_error(f"it wrote no {path.name} with {tensor.size} elements of {tensor.dtype.numpy()}")
        yield np.fromfile(path, dtypes[path.stat().st_size].numpy()).reshape(tensor.shape)
