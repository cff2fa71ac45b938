"""Decodes image files into upright pixel arrays at their full bit depth."""

from __future__ import annotations

import os
import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from patterns import Array, InputError

if TYPE_CHECKING:
    from PIL import Image, ImageFile

IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM"]
_EXIF_ORIENTATION = 0x0112
_16_BIT_COLOR_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")


class ImageStatistics(NamedTuple):
    """The value range of an image. It is only measured for images of more than 8 bits."""

    dtype: str  # "uint8", "integer" or "float"
    minimum: float = 0
    maximum: float = 255
    is_expanded_uint8: bool = False  # every value is an 8-bit value times 257


def inspect_image(path: Path) -> ImageStatistics | None:
    """Return the statistics of the image at `path`, or None if the file is not a decodable image."""
    if not os.path.isfile(path):
        return None
    status = path.stat()
    return _inspect_version(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(1 << 16)  # one compilation opens its samples several times
def _inspect_version(path: Path, version: tuple[int, ...]) -> ImageStatistics | None:
    pixels = _decode_image(path, is_preview=True)
    if pixels is None:
        return None
    if pixels.dtype == np.uint8:
        return ImageStatistics("uint8")
    if pixels.dtype.kind == "f":
        return ImageStatistics("float", float(pixels.min()), float(pixels.max()))
    return ImageStatistics("integer", float(pixels.min()), float(pixels.max()), not (pixels % 257).any())


def read_image(path: Path) -> Array:
    """Return the upright pixels of the image at `path`, which `inspect_image` accepted, in their stored value range."""
    pixels = _decode_image(path)
    if pixels is None:
        raise InputError(f"the image {path} changed while it was in use. Run the command again")
    return pixels


def resize_image(pixels: Array, region: tuple[float, float, float, float], height: int, width: int) -> Array:
    """Return `region` (left, top, right, bottom) of the result of `read_image` as `height` x `width` x 3 RGB."""
    from PIL import Image

    def resize_array(array: Array) -> Array:
        return np.asarray(Image.fromarray(array).resize((width, height), Image.Resampling.BILINEAR, region))

    if pixels.dtype == np.uint8:
        return resize_array(pixels)
    channels = [resize_array(channel.astype(np.float32)) for channel in np.moveaxis(np.atleast_3d(pixels), 2, 0)]
    return np.broadcast_to(np.dstack(channels), (height, width, 3)).astype(np.float64)


def _decode_image(path: Path, *, is_preview: bool = False) -> Array | None:
    """Return upright HxWx3 pixels, HxW for grayscale of more than 8 bits, or None. A JPEG preview is downscaled."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=IMAGE_FORMATS) as image:
            if is_preview:
                image.draft(None, (1, 1))
            has_low_bytes = _get_16_bit_raw_mode(image) is not None
            image.load()
            if image.mode == "F" or image.mode.startswith("I"):
                pixels = np.asarray(image)
            else:
                pixels = np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))
            if has_low_bytes:
                pixels = pixels.astype(np.uint16) << 8 | _decode_low_bytes(path)
            return _apply_orientation(pixels, _read_orientation(image))
    except MemoryError:
        raise
    except Exception:  # Pillow's decoders raise many types on damaged data
        return None


def _get_16_bit_raw_mode(image: ImageFile.ImageFile) -> re.Match[str] | None:
    """Match the raw mode of a color image with 16 bits per channel, of which Pillow keeps only the high bytes."""
    arguments = image.tile[0].args if image.tile else None
    return _16_BIT_COLOR_MODE.fullmatch(str(arguments[0] if isinstance(arguments, tuple) else arguments))


def _decode_low_bytes(path: Path) -> Array:
    """Return the low bytes of a 16-bit color image, by decoding it with the opposite byte order."""
    from PIL import Image

    with Image.open(path, formats=IMAGE_FORMATS) as image:
        match = _get_16_bit_raw_mode(image)
        assert match is not None
        is_big_endian = match[2] == "B" or (match[2] == "N" and not np.little_endian)
        swapped = match[1] + ("L" if is_big_endian else "B")
        image.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in image.tile
        ]
        return np.asarray(image)[..., :3]


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. `ImageOps.exif_transpose` would fail on any malformed EXIF field."""
    try:
        orientation = int(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # the pixels are valid whatever the metadata holds
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def _apply_orientation(pixels: Array, orientation: int) -> Array:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
