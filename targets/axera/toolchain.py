"""The configs of `pulsar build` and `pulsar2 build`, one for each accelerator partition.

Pulsar2 converts and normalizes NV12 frames. All other inputs keep the model's own values and layout.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from google.protobuf.text_encoding import CEscape

from patterns import Array, InputError, Tensor
from patterns.graph.views import is_constant
from targets.axera.tool import Pulsar2Tool, get_runtime_dtype
from targets.input_format import InputFormat
from targets.plan import ExecutionPlan
from targets.toolchain import ConfigRequest, FileContent, Toolchain

_DEFAULT_SAMPLE_COUNT = 32
_MAX_LISTED_FILES = 5


class _PartitionConfig(NamedTuple):
    datasets: dict[ir.Value, str]  # for each input, the path of its calibration archive
    sample_count: int
    int16_nodes: list[ir.Node]
    stage_formats: Mapping[str, InputFormat]  # by the name of an input stage's result


@dataclass(frozen=True, kw_only=True)
class _AxeraToolchain(Toolchain):
    """Both tools build each accelerator partition alone, and cannot load a host operator."""

    def can_absorb_cast(self, dtype: ir.DataType, input_format: InputFormat | None) -> bool:
        return dtype == ir.DataType.UINT8 and input_format is not None

    def get_notes(self, plan: ExecutionPlan) -> list[str]:
        files = [f"{partition.name}.onnx" for partition in plan.accelerator_partitions]
        if len(files) in (0, len(plan.partitions)):
            return []
        listed = ", ".join(files) if len(files) <= _MAX_LISTED_FILES else "the accelerator parts"
        return [
            f"The vendor's tool cannot load host operators. Give it only {listed} of --split; run the rest yourself."
        ]


@dataclass(frozen=True, kw_only=True)
class Pulsar(_AxeraToolchain):
    """`pulsar build`, which reads a prototxt."""

    config_suffix = ".prototxt"

    virtual_npu: str

    def generate_config(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        return _generate_files(request, "prototxt", lambda part: _format_prototxt(part, self.virtual_npu), "bin")


@dataclass(frozen=True, kw_only=True)
class Pulsar2(_AxeraToolchain):
    """`pulsar2 build`, which reads JSON."""

    hardware: str
    npu_mode: str

    def supports_input_stage(self, input_format: InputFormat) -> bool:
        """Other formats need none: the NPU runs their Cast, and the rest folds into the first layer."""
        return input_format.is_nv12 and input_format.model_color in ("rgb", "bgr")

    def create_tool(self) -> Pulsar2Tool:
        return Pulsar2Tool()

    def get_input_dtype(self, dtype: ir.DataType) -> ir.DataType:
        return get_runtime_dtype(dtype)

    def generate_config(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        header = {"model_type": "ONNX", "target_hardware": self.hardware, "npu_mode": self.npu_mode}
        return _generate_files(
            request, "json", lambda part: json.dumps(header | _create_pulsar2_config(part), indent=2) + "\n", "npy"
        )


def _generate_files(
    request: ConfigRequest, extension: str, format_config: Callable[[_PartitionConfig], str], sample_format: str
) -> dict[str, FileContent]:
    """Return the config of each partition, and its calibration archives if it consumes only model inputs."""
    if not request.plan.accelerator_partitions:
        raise InputError("no node runs on the NPU, so there is nothing to configure. Omit --vendor-config")
    by_name, int16_names = {node.name: node for node in request.model.graph}, set(request.plan.int16_nodes)
    stage_formats = {stage.tensor: stage.format for stage in request.plan.input_stages.values()}
    files: dict[str, FileContent] = {}
    for number, partition in enumerate(request.plan.accelerator_partitions):
        nodes = dict.fromkeys(by_name[name] for name in partition.nodes)
        operands = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
        inputs = [value for value in operands if value.producer() not in nodes and not is_constant(value)]
        archives = {value: f".calibration_{number}_{index}.tar" for index, value in enumerate(inputs)}
        has_samples = bool(request.samples) and all(
            value.name in stage_formats or _find_sample_source(value).is_graph_input() for value in inputs
        )
        for value, suffix in archives.items() if has_samples else ():
            files[suffix] = partial(_iterate_archive, request, value, sample_format)
        # Both tools resolve a path from the working directory, and not from the directory of the config.
        datasets = {value: request.config_path.as_posix() + suffix for value, suffix in archives.items()}
        count = len(request.samples) if has_samples else _DEFAULT_SAMPLE_COUNT
        part = _PartitionConfig(datasets, count, [node for node in nodes if node.name in int16_names], stage_formats)
        files[f".{number}.{extension}" if number else ""] = format_config(part)
    return files


def _find_sample_source(value: ir.Value) -> ir.Value:
    """Return the input of the Cast that produces `value`, or else `value`."""
    cast = Tensor(value).producer
    return cast.input.value if cast and cast.type == "Cast" else value


def _compute_sample(feeds: Mapping[str, Array], value: ir.Value, plan: ExecutionPlan) -> Array:
    """Return the array of `value` for the model inputs `feeds`. The tools do not preprocess calibration arrays."""
    for name, stage in plan.input_stages.items():
        if stage.tensor == value.name:
            return stage.format.preprocess(feeds[name])
    return feeds[_find_sample_source(value).name or ""].astype(Tensor(value).dtype.numpy())


def _iterate_archive(request: ConfigRequest, value: ir.Value, sample_format: str) -> Iterator[bytes]:
    """Yield a tar archive of the samples of `value`, one member at a time."""
    import tarfile

    for index, feeds in enumerate(request.samples):
        sample = _compute_sample(feeds, value, request.plan)
        content = io.BytesIO()
        if sample_format == "npy":
            np.save(content, sample)
        else:
            content.write(sample.tobytes())
        member = tarfile.TarInfo(f"{index}.{sample_format}")
        member.size = content.tell()
        yield member.tobuf() + content.getvalue() + bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _format_prototxt(part: _PartitionConfig, virtual_npu: str) -> str:
    def format_selector(value: ir.Value) -> str:
        return f"selector {{ op_name: {_quote_string(value.name)} }}"

    images = [value for value in part.datasets if len(value.shape or ()) == 4]
    floats = [value for value in part.datasets if not _is_uint8_image(value)]  # Pulsar's default input is uint8
    int16_attributes = "attributes { input_feature_type: UINT16 weight_type: INT8 }"
    lines = [
        "# Each calibration archive holds one raw .bin file a sample, in the shape and type of its input.",
        "input_type: INPUT_TYPE_ONNX",
        "output_type: OUTPUT_TYPE_JOINT",
        "target_hardware: TARGET_HARDWARE_AX620",
        "cpu_backend_settings {",
        "  onnx_setting { mode: DISABLED }",
        "  axe_setting { mode: ENABLED }",
        "}",
        *(f"dst_input_tensors {{ tensor_name: {_quote_string(value.name)} tensor_layout: NCHW }}" for value in images),
        "neuwizard_conf {",
        "  operator_conf {",
        *(f"    input_conf_items {{ {format_selector(value)} attributes {{ type: FLOAT32 }} }}" for value in floats),
        # The manual's examples select a layer by the name of its output.
        *(
            f"    operator_conf_items {{ {format_selector(node.outputs[0])} {int16_attributes} }}"
            for node in part.int16_nodes
        ),
        "  }",
        "  dataset_conf_calibration {",
        *(
            f"    dataset_conf_items {{ {format_selector(value)} path: {_quote_string(path)} }}"
            if len(part.datasets) > 1
            else f"    path: {_quote_string(path)}"
            for value, path in part.datasets.items()
        ),
        "    type: DATASET_TYPE_TAR",
        f"    size: {part.sample_count}",
        "    batch_size: 1",
        "  }",
        "}",
        f"pulsar_conf {{ ax620_virtual_npu: AX620_VIRTUAL_NPU_MODE_{virtual_npu} batch_size: 1 }}",
    ]
    return "\n".join(lines) + "\n"


def _is_uint8_image(value: ir.Value) -> bool:
    cast = Tensor(value).producer
    return cast is not None and cast.type == "Cast" and cast.input.dtype == ir.DataType.UINT8


def _quote_string(text: str | None) -> str:
    return f'"{CEscape((text or "").encode(), as_utf8=False)}"'


def _create_pulsar2_config(part: _PartitionConfig) -> dict[str, Any]:
    samples = {"calibration_format": "Numpy", "calibration_size": part.sample_count}
    return {
        "quant": {
            "input_configs": [
                {"tensor_name": value.name, "calibration_dataset": path, **samples}
                for value, path in part.datasets.items()
            ],
            "layer_configs": [{"layer_name": node.name, "data_type": "U16"} for node in part.int16_nodes],
            "calibration_method": "MinMax",
        },
        "input_processors": [_describe_input(value, part.stage_formats) for value in part.datasets],
        "compiler": {"check": 0},
    }


def _describe_input(value: ir.Value, stage_formats: Mapping[str, InputFormat]) -> dict[str, Any]:
    """Return the entry of Pulsar2's `input_processors` for `value`."""
    if (pixels := stage_formats.get(value.name or "")) is None:
        return {"tensor_name": value.name} | _describe_runtime_type(value)
    mean, std = pixels.normalization
    return {
        "tensor_name": value.name,
        "tensor_format": pixels.model_color.upper(),
        "tensor_layout": "NCHW",
        "src_format": "YUV420SP",
        "src_layout": "NHWC",
        "src_dtype": "U8",
        "csc_mode": "LimitedRange" if pixels.color == "yuv" else "FullRange",
        "mean": mean.tolist(),
        "std": std.tolist(),
    }


def _describe_runtime_type(value: ir.Value) -> dict[str, str]:
    names = {"FLOAT": "FP32", "FLOAT16": "FP16", "UINT8": "U8", "INT8": "S8", "UINT16": "U16", "INT16": "S16"}
    name = (names | {"UINT32": "U32", "INT32": "S32"}).get(get_runtime_dtype(Tensor(value).dtype).name)
    return {"src_dtype": name} if name else {}
