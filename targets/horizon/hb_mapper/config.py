"""The yaml of `hb_mapper makertbin`, with the keys of D-Robotics' `ptq_process.md` (rdk_doc)."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from patterns import InputError
from targets.horizon.fusion_patterns import COMPARISONS
from targets.input_format import InputFormat
from targets.plan import ExecutionPlan
from targets.toolchain import ConfigRequest, FileContent, convert_sample

_OPT_IN_LAYERS = frozenset([*COMPARISONS, "TopK"])  # they run on the CPU unless `node_info` lists them
_IMAGE_TYPES = {"rgb": "rgb", "bgr": "bgr", "gray": "gray", "yuv": "yuv444", "yuv-full": "yuv444"}


class InputConfig(NamedTuple):
    """One input as the yaml describes it. The `.bin` takes the runtime format, and the ONNX model the training one."""

    name: str
    runtime_type: str = "featuremap"
    runtime_layout: str = "NCHW"
    training_type: str = "featuremap"
    training_layout: str = "NCHW"
    is_studio_range: bool = False
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()


def supports_uint8_input(input_format: InputFormat, march: str) -> bool:
    """Return whether the BPU generation `march` can read frames of `input_format` as bytes."""
    is_unsupported = (march, _IMAGE_TYPES[input_format.color], input_format.layout) == ("bernoulli2", "yuv444", "nchw")
    is_image = input_format.frame_channel_count in (1, 3)
    return input_format.dtype == "uint8" and is_image and not is_unsupported


def can_convert_color(input_format: InputFormat) -> bool:
    """Return whether the yaml can request the color conversion of `input_format`. Only NV12 may be in studio range."""
    is_source_supported = input_format.is_nv12 or input_format.color in ("rgb", "bgr", "yuv-full")
    return not input_format.converts_color or (is_source_supported and input_format.model_color in ("rgb", "bgr"))


def describe_input(name: str, source_name: str, plan: ExecutionPlan, march: str) -> InputConfig:
    """Return the yaml's description of input `name` of the vendor model, which is `source_name` in `plan`."""
    if stage := plan.input_stages.get(source_name):
        pixels, (mean, std) = stage.format, stage.format.normalization
        return InputConfig(
            name,
            runtime_type="nv12" if pixels.is_nv12 else _IMAGE_TYPES[pixels.color],
            runtime_layout="NCHW" if pixels.layout == "nchw" else "NHWC",
            training_type=_IMAGE_TYPES[pixels.model_color],
            is_studio_range=pixels.color == "yuv" and pixels.converts_color,
            mean=mean.tolist(),
            scale=(1 / std).tolist(),
        )
    frames = plan.input_formats.get(source_name)
    if frames and not frames.is_nv12 and supports_uint8_input(frames, march):  # the model preprocesses them itself
        image_type, layout = _IMAGE_TYPES[frames.color], frames.layout.upper()
        return InputConfig(name, image_type, layout, image_type, layout)
    return InputConfig(name)


def _create_input_parameters(inputs: Sequence[InputConfig]) -> dict[str, str]:
    columns = {
        "input_name": [each.name for each in inputs] if len(inputs) > 1 else [],
        "input_type_train": [each.training_type for each in inputs],
        "input_type_rt": [each.runtime_type for each in inputs],
        "input_layout_train": [each.training_layout for each in inputs],
        "input_layout_rt": [each.runtime_layout for each in inputs],
        "norm_type": ["data_mean_and_scale" if each.scale else "no_preprocess" for each in inputs],
        "mean_value": [" ".join(f"{number:.9g}" for number in each.mean) for each in inputs],
        "scale_value": [" ".join(f"{number:.9g}" for number in each.scale) for each in inputs],
    }
    if any(each.runtime_type == "nv12" for each in inputs):
        columns["input_space_and_range"] = ["bt601_video" if each.is_studio_range else "regular" for each in inputs]
    return {key: _join_list(values) for key, values in columns.items() if any(values)}


def create_base_config(
    model_path: str, inputs: Sequence[InputConfig], march: str, level: str, output_directory: str
) -> dict[str, Any]:
    """Return the smallest config that hb_mapper builds from. It skips calibration."""
    return {
        "model_parameters": {
            "onnx_model": model_path,
            "march": march,
            "working_dir": output_directory,
            "output_model_file_prefix": "model",
        },
        "input_parameters": _create_input_parameters(inputs),
        "calibration_parameters": {"calibration_type": "skip"},
        "compiler_parameters": {"compile_mode": "latency", "optimize_level": level},
    }


def dump_yaml(config: dict[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(config, sort_keys=False, width=1 << 20)


def generate_files(request: ConfigRequest, march: str) -> dict[str, FileContent]:
    """Return the yaml and the calibration samples, by the suffix of their names."""
    inputs = [describe_input(name, source, request.plan, march) for name, source in request.input_names.items()]
    level = request.optimize_level or "O3"
    config = create_base_config(request.model_path.as_posix(), inputs, march, level, f"{request.config_name}.output")
    dtypes = {request.input_names[value.name or ""]: get_sample_dtype(value) for value in request.model.graph.inputs}
    directories = {
        source: f".calibration/{index}_{dtype.replace('float', 'f')}"
        for index, (source, dtype) in enumerate(dtypes.items())
    }
    files: dict[str, FileContent] = {}
    comment = ""
    if request.timing_only:
        comment = "# Calibration is skipped. The .bin computes wrong values, and is valid only for timing.\n"
    else:
        config["calibration_parameters"] = {
            "calibration_type": "max",  # as simulated. Percentiles clip outliers that transformers need
            "cal_data_dir": _join_list(request.config_name + directory for directory in directories.values()),
            "cal_data_type": _join_list(dtypes.values()),
        }
        for index in range(len(request.samples)):
            for source, directory in directories.items():
                files[f"{directory}/{index}.bin"] = partial(_encode_sample, request, index, source, dtypes[source])
        if not request.samples:
            comment = (
                "# hb_mapper stops until each cal_data_dir holds samples: raw cal_data_type in the shape of the input\n"
                "# of onnx_model, as input_type_train, and without mean_value and scale_value applied.\n"
                "# `compile --calibrate` writes them.\n"
            )
    if request.quantized_outputs:
        config["model_parameters"]["remove_node_type"] = "Dequantize"
    _add_placement(config, request.plan, march)
    return {**files, "": comment + dump_yaml(config)}


def get_sample_dtype(value: ir.Value) -> str:
    """Return the `cal_data_type` of an input of the vendor model. The tool does not convert samples to its type."""
    return "int32" if value.dtype == ir.DataType.INT32 else "float32"


def _encode_sample(request: ConfigRequest, index: int, input_name: str, dtype: str) -> bytes:
    """Return a calibration file. The tool applies the mean and scale of an input stage, but expects its colors."""
    sample, stage = request.samples[index][input_name], request.plan.input_stages.get(input_name)
    return (stage.format.convert_color(sample) if stage else convert_sample(sample, dtype, input_name)).tobytes()


def _add_placement(config: dict[str, Any], plan: ExecutionPlan, march: str) -> None:
    """Add the forced host nodes, the opt-in nodes and the int16 nodes of `plan` to `config`."""
    if march == "bernoulli2":  # it has no node_info
        if plan.forced_host_nodes:
            config["calibration_parameters"]["run_on_cpu"] = _join_list(plan.forced_host_nodes)
        return
    opt_in_nodes = [group.nodes[0] for group in plan.accelerator_groups if group.kind in _OPT_IN_LAYERS]
    if plan.forced_host_nodes or plan.int16_nodes or opt_in_nodes:
        config["model_parameters"]["node_info"] = {
            **{node: {"ON": "BPU"} for node in opt_in_nodes},
            **{node: {"ON": "BPU", "InputType": "int16"} for node in plan.int16_nodes},
            **{node: {"ON": "CPU"} for node in plan.forced_host_nodes},
        }


def _join_list(items: Iterable[str]) -> str:
    """Return `items` as one semicolon-separated yaml value."""
    values = list(items)
    for value in values:
        if re.search(r"""[;'"]|^\s|\s$""", value):
            raise InputError(
                f"hb_mapper cannot read {value!r} in a list. Rename it without quotes, semicolons or spaces"
            )
    return ";".join(values)
