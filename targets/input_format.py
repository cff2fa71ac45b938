"""The pixel format of an image input, its arithmetic, and its record in a model's metadata."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from patterns import Array, InputError

# Metadata keys, each followed by the input's name.
FORMAT_KEY_PREFIX = "npufit.input_format."  # the value of `--input-format`
PREPROCESSING_KEY_PREFIX = "npufit.preprocessing."  # JSON: the fields of its `InputFormat` and `InputStage`

DTYPES = ("uint8", "int8", "float32")
LAYOUTS = ("nchw", "nhwc", "nv12")
LUMA = np.array([[77, 150, 29]]) / 256
# Each color space as (matrix, zero), where RGB = matrix @ (pixel - zero). YUV is BT.601, with the coefficients of
# the centered_yuv2rgb operator in D-Robotics' OpenExplorer manual.
TO_RGB = {
    "rgb": (np.eye(3), np.zeros(3)),
    "bgr": (np.eye(3)[::-1], np.zeros(3)),
    "yuv": (np.array([[1.164, 0, 1.596], [1.164, -0.392, -0.812], [1.164, 2.016, 0]]), np.array([16.0, 128, 128])),
    "yuv-full": (np.array([[1, 0, 1.402], [1, -0.3441, -0.7141], [1, 1.772, 0]]), np.array([0.0, 128, 128])),
    "gray": (np.ones((3, 1)), np.zeros(1)),
}


@dataclass(frozen=True)
class InputFormat:
    """How a frame stores its pixels, and the network input `(convert_color(frame) - mean) / std`.

    Pixels range from 0 to 255, and as int8 from -128 to 127. An NV12 frame has the shape [N, H * 3 / 2, W, 1]: the Y
    plane, then interleaved U and V for each block of 2x2 pixels.
    """

    dtype: str = "float32"
    layout: str = "nchw"
    color: str = "rgb"
    model_color: str = "rgb"  # the color space that the network reads
    channel_count: int = 3  # of the network input
    mean: tuple[float, ...] = ()  # for each channel of the network input; both are empty if neither was given
    std: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        is_known = self.dtype in DTYPES and self.layout in LAYOUTS and {self.color, self.model_color} <= TO_RGB.keys()
        if not is_known or {len(self.mean), len(self.std)} not in ({0}, {self.channel_count}):
            raise ValueError(f"{self!r} is not a valid format")

    def __str__(self) -> str:
        frame = self.color.replace("yuv", "nv12") if self.is_nv12 else f"{self.dtype}:{self.layout}:{self.color}"
        return frame + ":to-bgr" * (self.model_color == "bgr")

    @property
    def is_nv12(self) -> bool:
        return self.layout == "nv12"

    @property
    def converts_color(self) -> bool:
        return self.color != self.model_color

    @property
    def frame_channel_count(self) -> int:
        return len(TO_RGB[self.color][1]) if self.converts_color else self.channel_count

    @property
    def normalization(self) -> tuple[Array, Array]:
        """The mean and the standard deviation of each channel, which default to 0 and 1."""
        return np.array(self.mean or [0.0] * self.channel_count), np.array(self.std or [1.0] * self.channel_count)

    def get_frame_shape(self, batch_size: Any, height: Any, width: Any) -> list[Any]:
        """Return the shape of a batch of frames. Except for NV12, the sizes may be symbolic."""
        if self.is_nv12:
            return [batch_size, height * 3 // 2, width, 1]
        sizes = {"n": batch_size, "c": self.frame_channel_count, "h": height, "w": width}
        return [sizes[axis] for axis in self.layout]

    def get_image_size(self, frame_shape: tuple[Any, ...]) -> tuple[int | None, int | None]:
        """Return the height and width of the images in a tensor of `frame_shape`. A symbolic size is None."""
        axes = (1, 2) if self.is_nv12 else map(self.layout.index, "hw")
        height, width = (size if isinstance(size := frame_shape[axis], int) else None for axis in axes)
        return height * 2 // 3 if height and self.is_nv12 else height, width

    def compute_affine_transform(self) -> tuple[Array, Array]:
        """Return the matrix and bias that map a pixel of the frame to a pixel of the network input."""
        (matrix, bias), (mean, std) = self._compute_color_transform(), self.normalization
        return matrix / std[:, None], (bias - mean) / std

    def encode(self, rgb: Array) -> Array:
        """Return the frame of an HxWx3 RGB image in [0, 255], without the batch axis."""
        matrix, zero = TO_RGB[self.color]
        pixels = rgb @ (LUMA if self.color == "gray" else np.linalg.inv(matrix)).T + zero
        if self.is_nv12:
            height, width, _ = pixels.shape
            chroma = pixels[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean(axis=(1, 3))
            pixels = np.concatenate([pixels[..., :1], chroma.reshape(height // 2, width, 1)])
        if self.dtype != "float32":
            pixels = np.clip(np.rint(pixels), 0, 255) - 128 * (self.dtype == "int8")
        return np.ascontiguousarray(pixels.transpose(2, 0, 1) if self.layout == "nchw" else pixels, self.dtype)

    def unpack(self, frames: Array) -> Array:
        """Return a batch of `frames` as NCHW, in the same type and color space. NV12's chroma samples are repeated."""
        if self.is_nv12:
            height, width = frames.shape[1] * 2 // 3, frames.shape[2]
            chroma = frames[:, height:].reshape(-1, height // 2, width // 2, 2).repeat(2, axis=1).repeat(2, axis=2)
            frames = np.concatenate([frames[:, :height], chroma], axis=3)
        return frames if self.layout == "nchw" else frames.transpose(0, 3, 1, 2)

    def convert_color(self, frames: Array) -> Array:
        """Return a batch of `frames` as float32 NCHW pixels in `model_color`, neither rounded nor clipped."""
        return _transform_channels(self.unpack(frames), *self._compute_color_transform())

    def preprocess(self, frames: Array) -> Array:
        """Return the float32 NCHW network input for a batch of `frames`."""
        return _transform_channels(self.unpack(frames), *self.compute_affine_transform())

    def _compute_color_transform(self) -> tuple[Array, Array]:
        matrix, zero = np.eye(self.channel_count), np.zeros(self.channel_count)
        if self.converts_color:
            matrix, zero = TO_RGB[self.color]
            matrix = (LUMA if self.model_color == "gray" else TO_RGB[self.model_color][0].T) @ matrix
        return matrix, matrix @ (128 * (self.dtype == "int8") - zero)


@dataclass(frozen=True)
class InputStage:
    """The preprocessing that a vendor config applies in place of the nodes between an input and `tensor`."""

    format: InputFormat
    tensor: str  # its value is `format.preprocess(frames)`


def record_input_format(model: ir.Model, name: str, input_format: InputFormat, stage: InputStage | None) -> None:
    """Store the format of input `name`, and its `stage` if it has one, in the metadata of `model`."""
    model.metadata_props[FORMAT_KEY_PREFIX + name] = str(input_format)
    record = {"format": asdict(input_format), "stage": stage and asdict(stage)}
    model.metadata_props[PREPROCESSING_KEY_PREFIX + name] = json.dumps(record)


def erase_input_format(model: ir.Model, name: str) -> None:
    """Remove what `record_input_format` stored for input `name`."""
    for prefix in (FORMAT_KEY_PREFIX, PREPROCESSING_KEY_PREFIX):
        model.metadata_props.pop(prefix + name, None)


def read_input_formats(model: ir.Model) -> dict[str, InputFormat]:
    """Return the recorded formats of the inputs of `model` that take pixels, by name."""
    return {name: input_format for name, (input_format, _) in _read_records(model).items()}


def read_input_stages(model: ir.Model) -> dict[str, InputStage]:
    """Return the recorded input stages of `model`, by input name."""
    return {name: stage for name, (_, stage) in _read_records(model).items() if stage}


def _read_records(model: ir.Model) -> dict[str, tuple[InputFormat, InputStage | None]]:
    records = {}
    for name in (value.name or "" for value in model.graph.inputs):
        if text := model.metadata_props.get(FORMAT_KEY_PREFIX + name):
            try:
                records[name] = _parse_record(text, model.metadata_props.get(PREPROCESSING_KEY_PREFIX + name))
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"the metadata that records the format of input {name} is damaged. Start from the exported model"
                ) from None
    return records


def _parse_record(format_text: str, json_text: str | None) -> tuple[InputFormat, InputStage | None]:
    if json_text is None:  # the JSON is optional
        dtype, layout, color, *options = format_text.split(":")
        return InputFormat(dtype, layout, color, "bgr" if "to-bgr" in options else "rgb"), None
    record = json.loads(json_text)
    stage = record["stage"] and InputStage(_parse_format(record["stage"]["format"]), str(record["stage"]["tensor"]))
    return _parse_format(record["format"]), stage


def _parse_format(fields: dict[str, Any]) -> InputFormat:
    fields = fields | {key: tuple(map(float, fields[key])) for key in ("mean", "std")}
    return InputFormat(**fields)


def _transform_channels(pixels: Array, matrix: Array, bias: Array) -> Array:
    transformed = np.moveaxis(pixels, 1, -1) @ matrix.T + bias
    return np.ascontiguousarray(np.moveaxis(transformed, -1, 1), np.float32)
