"""Inserts image preprocessing nodes at the inputs of a model.

If the target's toolchain has an input stage for the format, the first nodes compute exactly that stage, and the vendor
config replaces them. The passes fold all other nodes into weights where possible.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.options import Options
from compiler.preparing.image_inputs.formats import parse_input_format
from compiler.preparing.images import TO_NCHW, TO_NHWC, NodeChain, is_image, resolve_per_tensor_option
from passes import normalise
from passes.context import PassContext
from patterns import Array, Editor, InputError, Tensor
from targets import Toolchain
from targets.input_format import InputFormat, InputStage, read_input_formats, record_input_format

NETWORK_SIZE_KEY_PREFIX = "npufit.network_size."  # in the metadata, followed by the name of a resized input
_OPTIONS = ("input_format", "mean", "std", "resize_from")
_RESIZE_OPSET = 18  # it adds the attributes `antialias` and `axes`
_MID_GRAY = 128.0
# Pillow's filters.
_FILTERS: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
}
_REPEAT_PIXELS = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def add_preprocessing(model: ir.Model, options: Options, toolchain: Toolchain | None) -> list[str]:
    """Convert each image input to the format that `options` request. Return notes on the new inputs."""
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    images = [name for name, value in inputs.items() if is_image(value)]
    images = [name for name in images if _infer_layout(inputs[name])] or images
    requested = {
        option: resolve_per_tensor_option(option, getattr(options, option), inputs, images, "input")
        for option in _OPTIONS
    }
    notes = []
    for name, value in inputs.items():
        if settings := {option: values[name] for option, values in requested.items() if name in values}:
            notes += _preprocess_input(model, value, toolchain, **settings)
    return notes


def read_network_size(model: ir.Model, name: str) -> tuple[int, ...] | None:
    """Return the height and width that input `name` is resized to, or None if it is not resized."""
    text = model.metadata_props.get(NETWORK_SIZE_KEY_PREFIX + name)
    return tuple(_parse_frame_size(text)[0]) if text else None


def _infer_layout(value: ir.Value) -> str | None:
    dims = Tensor(value).dims
    return "nchw" if dims[1] in (1, 3) else "nhwc" if dims[3] in (1, 3) else None


def _preprocess_input(
    model: ir.Model,
    value: ir.Value,
    toolchain: Toolchain | None,
    input_format: str | None = None,
    mean: Any = None,
    std: Any = None,
    resize_from: str | Sequence[int] | None = None,
) -> list[str]:
    name, dtype, model_layout = value.name or "", Tensor(value).dtype, _infer_layout(value) or "nchw"
    axes = TO_NCHW if model_layout == "nhwc" else range(4)
    batch_size, channel_count, *size = (Tensor(value).dims[axis] for axis in axes)
    if name in read_input_formats(model):
        raise InputError(f"{name} has its preprocessing already. Start from the exported model")
    if not isinstance(channel_count, int):
        raise InputError(f"{name} has no fixed number of channels. Add --input-shape")
    if value.is_graph_output():
        raise InputError(f"{name} is an output too, so it cannot change its format. Drop it with --outputs")
    pixel_format = parse_input_format(input_format or "", mean, std, model_layout, channel_count)
    frame_size, resize_filter = _parse_frame_size(resize_from) if resize_from else (size, "")
    _check_sizes(name, pixel_format, frame_size, size)
    if (resize_from or pixel_format.is_nv12) and model.opset_imports.get("", 0) < _RESIZE_OPSET:
        normalise.run(PassContext(Editor(model)))

    frame_shape = pixel_format.get_frame_shape(batch_size, *frame_size)
    frames = ir.val(name, ir.DataType.from_numpy(np.dtype(pixel_format.dtype)), frame_shape)
    chain = NodeChain(Editor(model), f"{name}/preprocess", frames, next(iter(model.graph), None))
    matrix, bias = pixel_format.compute_affine_transform()
    stage = None
    if stage_format := _select_stage_format(pixel_format, toolchain):
        stage = _append_input_stage(chain, stage_format, frame_size)
        chain.prefix = stage.tensor  # later tensors have other values without a stage, so they get other names
        matrix, bias = _compute_remaining_transform(pixel_format, stage_format)
        if dtype != ir.DataType.FLOAT:
            chain.append("Cast", to=dtype)
    else:
        _append_unpacking(chain, pixel_format, frame_size, dtype)
    if frame_size != size:  # the filter's weights sum to 1, so it commutes with an affine transform
        attributes = {"axes": (2, 3), "antialias": 1, "exclude_outside": 1, **_FILTERS[resize_filter]}
        chain.append("Resize", None, None, np.array(size, np.int64), **attributes)
        model.metadata_props[NETWORK_SIZE_KEY_PREFIX + name] = "x".join(map(str, size))
    if bias.any() or not np.array_equal(matrix, np.eye(channel_count)):
        _append_affine_transform(chain, matrix, bias, dtype)
    if model_layout == "nhwc":
        chain.append("Transpose", perm=TO_NHWC)
    value.replace_all_uses_with(chain.output)
    model.graph.inputs[model.graph.inputs.index(value)] = frames
    model.ir_version = max(model.ir_version, 4)

    shape = "x".join(map(str, frame_shape))
    if input_format is None and not pixel_format.std:
        return [f"{name} is now {shape}."]
    record_input_format(model, name, pixel_format, stage)
    return [f"{name} now takes {shape} {_describe_pixels(pixel_format)}", *_get_normalization_warnings(pixel_format)]


def _check_sizes(name: str, pixel_format: InputFormat, frame_size: list[Any], network_size: list[Any]) -> None:
    if not all(isinstance(length, int) for length in network_size):
        if frame_size != network_size:
            raise InputError(f"--resize-from needs the size to resize {name} to. Add --input-shape")
        if pixel_format.is_nv12:
            raise InputError(f"NV12 needs a fixed height and width for {name}. Add --input-shape")
    if pixel_format.is_nv12 and any(length % 2 for length in frame_size):
        raise InputError(
            f"NV12 needs an even height and width, but {name} is {frame_size[0]}x{frame_size[1]}. "
            "Give an even size with --input-shape or --resize-from"
        )


def _select_stage_format(pixel_format: InputFormat, toolchain: Toolchain | None) -> InputFormat | None:
    """Return the part of the preprocessing that the config of `toolchain` can apply, or None.

    That is all of it, or else only the subtraction of the pixel that maps to zero. What remains is then linear, and
    folds into a Conv whatever its padding.
    """
    matrix, bias = pixel_format.compute_affine_transform()
    channel_count = pixel_format.frame_channel_count
    zero_pixel = _MID_GRAY - np.linalg.lstsq(matrix, matrix.sum(axis=1) * _MID_GRAY + bias, rcond=None)[0]
    centering = replace(
        pixel_format,
        model_color=pixel_format.color,
        channel_count=channel_count,
        mean=tuple(zero_pixel.round(9).tolist()),
        std=(_MID_GRAY,) * channel_count,
    )
    return next(filter(toolchain.supports_input_stage, (pixel_format, centering)), None) if toolchain else None


def _compute_remaining_transform(pixel_format: InputFormat, stage_format: InputFormat) -> tuple[Array, Array]:
    """Return the matrix and bias that map the result of `stage_format` to that of `pixel_format`."""
    if stage_format == pixel_format:
        return np.eye(pixel_format.channel_count), np.zeros(pixel_format.channel_count)
    (matrix, bias), (mean, std) = pixel_format.compute_affine_transform(), stage_format.normalization
    remaining_bias = matrix @ mean + bias
    return matrix * std, np.where(np.abs(remaining_bias) < 1e-8 * np.abs(matrix).max(), 0, remaining_bias)


def _append_input_stage(chain: NodeChain, stage_format: InputFormat, frame_size: list[Any]) -> InputStage:
    _append_unpacking(chain, stage_format, frame_size, ir.DataType.FLOAT)
    _append_affine_transform(chain, *stage_format.compute_affine_transform(), ir.DataType.FLOAT)
    # The metadata refers to this name, so it has no character that a toolchain would replace.
    chain.output.name = name = chain.editor.create_unique_name(
        re.sub(r"[^\w/.]", "_", f"{chain.prefix}ed", flags=re.ASCII)
    )
    return InputStage(stage_format, name)


def _append_unpacking(chain: NodeChain, pixel_format: InputFormat, frame_size: list[Any], dtype: ir.DataType) -> None:
    """Append the nodes that convert frames to NCHW pixels of `dtype`."""
    if chain.output.dtype != dtype:
        chain.append("Cast", to=dtype)
    if pixel_format.layout == "nhwc":
        chain.append("Transpose", perm=TO_NCHW)
    elif pixel_format.is_nv12:
        (height, width), chroma = frame_size, replace(chain)
        chroma.append("Slice", *np.array([[height], [height * 3 // 2], [1]], np.int64))
        chroma.append("Reshape", np.array([-1, height // 2, width // 2, 2], np.int64))
        chroma.append("Transpose", perm=TO_NCHW)
        chroma.append("Resize", None, np.array([1, 1, 2, 2], np.float32), **_REPEAT_PIXELS)
        chain.append("Slice", *np.array([[0], [height], [1]], np.int64))
        chain.append("Reshape", np.array([-1, 1, height, width], np.int64))
        chain.append("Concat", chroma.output, axis=1)


def _append_affine_transform(chain: NodeChain, matrix: Array, bias: Array, dtype: ir.DataType) -> None:
    chain.append("Conv", matrix[:, :, None, None].astype(dtype.numpy()), bias.astype(dtype.numpy()))


def _parse_frame_size(argument: str | Sequence[int]) -> tuple[list[int], str]:
    text = argument if isinstance(argument, str) else "x".join(map(str, argument))
    parts = re.fullmatch(r"([1-9]\d*) *[x\u00d7*,] *([1-9]\d*)(?::(bilinear|bicubic))?", text.strip().lower())
    if parts is None:
        raise InputError(f"{text!r} is not a frame size: write --resize-from 1080x1920, or 1080x1920:bicubic")
    return [int(parts[1]), int(parts[2])], parts[3] or "bilinear"


def _describe_pixels(pixel_format: InputFormat) -> str:
    if not pixel_format.is_nv12:
        return f"pixels of {'-128 to 127' if pixel_format.dtype == 'int8' else '0 to 255'}, as {pixel_format}."
    if pixel_format.color == "yuv":
        return "NV12 frames in studio range (Y from 16 to 235). For full range, use nv12-full."
    return "NV12 frames in full range (Y from 0 to 255)."


def _get_normalization_warnings(pixel_format: InputFormat) -> list[str]:
    if pixel_format.std and max(pixel_format.std) < 1 and max(map(abs, pixel_format.mean)) <= 1:
        return ["--mean and --std are in pixel units, and these look like fractions: multiply them by 255."]
    if not pixel_format.std and pixel_format.dtype != "float32":
        return ["Without --mean and --std the network gets the pixels unscaled. If it expects 0 to 1, add --std 255."]
    return []
