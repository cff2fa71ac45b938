"""`--image-fit`: how an image file of any size is fitted to an input of a fixed size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from compiler.options import PerInput
from compiler.suggestions import create_unknown_name_error
from patterns import InputError

IMAGE_FIT_KEY_PREFIX = "npufit.image_fit."  # in the model's metadata, followed by the input's name
_DEFAULT_PADDING_VALUE = 114  # the gray that YOLO models are trained with
_MODES = ("stretch", "letterbox", "center-crop")


class FitGeometry(NamedTuple):
    """A region of the image, and the rectangle of the input that it is resized to. The rest of the input is padding."""

    region: tuple[float, float, float, float]  # left, top, right and bottom, in pixels of the image
    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class ImageFit:
    """A parsed `--image-fit`."""

    mode: str = "stretch"
    padding_value: float = _DEFAULT_PADDING_VALUE  # of a letterbox, in each RGB channel
    crop_fraction: float = 1.0  # of the sides of the largest centered region with the input's aspect ratio

    def __str__(self) -> str:
        parameter = {"letterbox": self.padding_value, "center-crop": self.crop_fraction}.get(self.mode)
        return self.mode if parameter is None else f"{self.mode}:{parameter:g}"

    def compute_geometry(self, image_height: int, image_width: int, height: int, width: int) -> FitGeometry:
        """Return how an image of `image_height` by `image_width` fills an input of `height` by `width`."""
        scales, region = (height / image_height, width / image_width), (0.0, 0.0, image_width, image_height)
        if self.mode == "letterbox":
            new_height, new_width = (max(round(size * min(scales)), 1) for size in (image_height, image_width))
            return FitGeometry(region, (height - new_height) // 2, (width - new_width) // 2, new_height, new_width)
        if self.mode == "center-crop":
            scale = max(scales) / self.crop_fraction
            top, left = max(image_height - height / scale, 0) / 2, max(image_width - width / scale, 0) / 2
            return FitGeometry((left, top, image_width - left, image_height - top), 0, 0, height, width)
        return FitGeometry(region, 0, 0, height, width)


def parse_image_fit(text: str) -> ImageFit:
    """Return the fit that a text such as `letterbox`, `letterbox:0` or `center-crop:0.875` describes."""
    mode, separator, parameter = str(text).strip().lower().replace("_", "-").replace("centre", "center").partition(":")
    if mode not in _MODES:
        raise create_unknown_name_error("image fit", mode, _MODES)
    if not separator:
        return ImageFit(mode)
    try:
        number = float(parameter)
    except ValueError:
        number = math.nan
    if mode == "letterbox" and 0 <= number <= 255:
        return ImageFit(mode, padding_value=number)
    if mode == "center-crop" and 0 < number <= 1:
        return ImageFit(mode, crop_fraction=number)
    raise InputError(
        f"--image-fit {text} is invalid: letterbox takes a padding value in [0, 255], and center-crop a fraction "
        "in (0, 1]"
    )


def record_image_fits(model: ir.Model, requested: PerInput[str]) -> None:
    """Store `requested` in the metadata of `model`. A value without a name applies to every 4-D input."""
    texts = dict(requested) if isinstance(requested, Mapping) else {} if requested is None else {"": requested}
    names = [value.name or "" for value in model.graph.inputs if value.shape is not None and len(value.shape) == 4]
    if "" in texts:
        if not names:
            raise InputError("--image-fit needs a 4-D input, and the model has none")
        texts = dict.fromkeys(names, texts.pop("")) | texts
    for name, text in texts.items():
        if name not in names:
            raise create_unknown_name_error("image input", name, names)
        model.metadata_props[IMAGE_FIT_KEY_PREFIX + name] = str(parse_image_fit(text))


def read_image_fit(model: ir.Model, name: str) -> ImageFit:
    """Return the recorded fit of input `name`, or the default."""
    return parse_image_fit(model.metadata_props.get(IMAGE_FIT_KEY_PREFIX + name, ImageFit.mode))
