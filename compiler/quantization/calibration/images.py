"""Image files as the values of an input, a directory of them as its samples, and the pairing of directories."""

import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from compiler.preparing.image_inputs.fit import ImageFit
from compiler.quantization.calibration.decoding import (
    IMAGE_FORMATS,
    ImageStatistics,
    inspect_image,
    read_image,
    resize_image,
)
from patterns import Array, InputError, Tensor
from targets.input_format import InputFormat

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MAX_FLOAT_OVERSHOOT = 0.25  # fraction of the full scale; resampling and sharpening leave values outside the range
_MIN_FLOAT_PIXEL_PEAK = 16  # a lower peak, above the unit range, is HDR or depth data rather than 0 to 255


class ImageInput:
    """Encodes image files for the input `tensor`. Without an `input_format`, its shape and type must imply one."""

    def __init__(self, tensor: Tensor, input_format: InputFormat | None, fit: ImageFit) -> None:
        self._tensor, self._format, self._fit = tensor, input_format or _infer_format(tensor), fit
        self.batch_size = size if isinstance(size := tensor.dims[0], int) else 1

    def encode_batch(self, images: Sequence[tuple[Path, int]]) -> Array:
        """Return one batch of `images`, each a path and its value of white. They repeat if the batch is larger."""
        frames = itertools.islice(itertools.cycle(itertools.starmap(self._encode_image, images)), self.batch_size)
        return np.stack(list(frames)).astype(self._tensor.dtype.numpy(), copy=False)

    def _encode_image(self, path: Path, full_scale: int) -> Array:
        pixels = read_image(path)
        image_height, image_width = pixels.shape[:2]
        height, width = self._format.get_image_size(self._tensor.dims)
        height, width = height or image_height, width or image_width
        region, top, left, new_height, new_width = self._fit.compute_geometry(image_height, image_width, height, width)
        pixels = resize_image(pixels, region, new_height, new_width)
        if pixels.dtype != np.uint8:
            pixels = np.clip(pixels * 255 / full_scale, 0, 255)
        padded = np.full((height, width, 3), self._fit.padding_value, np.float64)
        padded[top : top + new_height, left : left + new_width] = pixels
        return self._format.encode(padded)


class ImageDirectory:
    """The decodable images below `directory`, in path order, encoded for `image_input`."""

    def __init__(self, directory: Path, image_input: ImageInput) -> None:
        self.directory, self._input = directory, image_input
        self.notes: list[str] = []
        inspected = {path.relative_to(directory): inspect_image(path) for path in _list_files(directory)}
        self._statistics = {path: statistics for path, statistics in inspected.items() if statistics}
        self.paths = list(self._statistics)  # relative to `directory`
        if not self.paths:
            raise InputError(
                f"{directory} holds no readable image. Use {', '.join(IMAGE_FORMATS)}, or give a .npy file"
            )
        if skipped := [path for path, statistics in inspected.items() if not statistics]:
            self.notes.append(
                f"Calibration skipped files in {directory} that are not readable images: "
                f"{len(skipped)}, first {skipped[0]}."
            )
        self._full_scales = {"uint8": 255}
        for dtype in ("integer", "float"):
            if group := [statistics for statistics in self._statistics.values() if statistics.dtype == dtype]:
                self._full_scales[dtype] = full_scale = _infer_full_scale(group, directory)
                self.notes.append(
                    f"Calibration scaled {len(group)} {dtype} images in {directory} "
                    f"from the range 0 to {full_scale} to the range 0 to 255."
                )

    def __len__(self) -> int:
        return -(-len(self.paths) // self._input.batch_size)

    def read_sample(self, index: int) -> Array:
        """Return batch number `index`. An incomplete last batch repeats its images."""
        batch_size = self._input.batch_size
        paths = self.paths[index * batch_size : (index + 1) * batch_size]
        return self._input.encode_batch(
            [(self.directory / path, self._full_scales[self._statistics[path].dtype]) for path in paths]
        )


def read_image_input(path: Path, image_input: ImageInput) -> Array:
    """Return the image file at `path` as a value of `image_input`. Every entry of a batch is that image."""
    if (statistics := inspect_image(path)) is None:
        raise InputError(f"{path} is not a readable image. Use {', '.join(IMAGE_FORMATS)}")
    full_scale = 255 if statistics.dtype == "uint8" else _infer_full_scale([statistics], path.parent)
    return image_input.encode_batch([(path, full_scale)])


def pair_images(directories: Sequence[ImageDirectory]) -> None:
    """Reduce the `paths` of each of `directories` to the images that all of them have by name, in one order."""
    key_functions: list[Callable[[list[Path]], Sequence[Hashable]]] = [_remove_suffixes, list, _remove_common_words]
    best: list[list[Path]] = []
    for get_keys in key_functions:
        indexes = [dict(zip(get_keys(directory.paths), directory.paths)) for directory in directories]
        if all(len(index) == len(directory.paths) for index, directory in zip(indexes, directories)):
            pairs = [[index[key] for index in indexes] for key in indexes[0] if all(key in index for index in indexes)]
            best = max(best, pairs, key=len)
    if not best:
        examples = " and ".join(str(directory.directory / directory.paths[0]) for directory in directories)
        raise InputError(f"cannot pair the images by name, such as {examples}. Give the images of a sample one name")
    for directory, paths in zip(directories, zip(*best)):
        if unpaired := sorted(set(directory.paths).difference(paths)):
            directory.notes.append(
                f"Calibration skipped images in {directory.directory} that another input lacks: "
                f"{len(unpaired)}, first {unpaired[0]}."
            )
        directory.paths = list(paths)


def _remove_suffixes(paths: list[Path]) -> list[Path]:
    return [path.with_suffix("") for path in paths]


def _remove_common_words(paths: list[Path]) -> list[tuple[str, ...]]:
    """Return each path's words and numbers without those that all start or end with: `left_007.png` gives `007`."""
    names = [re.findall(r"\d+|[^\W\d_]+", str(path)) for path in _remove_suffixes(paths)]
    start = _count_common_words(names)
    end = _count_common_words([words[::-1] for words in names])
    return [tuple(words[start : len(words) - end]) for words in names]


def _count_common_words(names: list[list[str]]) -> int:
    """Return the length of the prefix that all `names` share."""
    return sum(1 for _ in itertools.takewhile(lambda words: len(set(words)) == 1, zip(*names)))


def _list_files(root: Path) -> Iterator[Path]:
    """Yield the files below `root` that are not hidden, in path order. Each linked directory is entered once."""
    visited, pending = set(root.resolve().parents), [root]
    while pending:
        path = pending.pop()
        if path is not root and not os.path.isdir(path):
            yield path
        elif (real_path := path.resolve()) not in visited:
            visited.add(real_path)
            try:
                pending += sorted((child for child in path.iterdir() if not child.name.startswith(".")), reverse=True)
            except OSError as error:
                if path is root:
                    raise InputError(f"cannot read the directory {path}: {error.strerror}") from None
                yield path  # counted as skipped


def _infer_full_scale(images: Sequence[ImageStatistics], directory: Path) -> int:
    """Return the value of white in `images`: 1, or the limit of the lowest bit depth that holds them all.

    Files do not record it: 10-bit sensors store 0 to 1023 in 16 bits. One scale for the set keeps dark frames dark.
    """
    minimum, maximum = np.min([image.minimum for image in images]), np.max([image.maximum for image in images])
    if all(image.is_expanded_uint8 for image in images) and minimum >= 0 and maximum <= 65535:
        return 65535
    is_float = images[0].dtype == "float"
    overshoot = _MAX_FLOAT_OVERSHOOT if is_float else 0
    full_scales = [1] if is_float and maximum < _MIN_FLOAT_PIXEL_PEAK else [2**bits - 1 for bits in _BIT_DEPTHS]
    for full_scale in full_scales:
        if -overshoot * full_scale <= minimum and maximum <= (1 + overshoot) * full_scale:
            return int(full_scale)
    raise InputError(
        f"the {images[0].dtype} images in {directory} have values from {minimum:g} to {maximum:g}, "
        "which is no known pixel range. Give the input values as a .npy file"
    )


def _infer_format(tensor: Tensor) -> InputFormat:
    """Return the format of an input without recorded preprocessing, from the position of its channel axis."""
    for layout in ("nchw", "nhwc") if tensor.rank == 4 else ():
        if (channel_count := tensor.dims[layout.index("c")]) in (1, 3):
            dtype = "float32" if tensor.dtype.itemsize > 1 else tensor.dtype.name.lower()
            return InputFormat(dtype, layout, "rgb" if channel_count == 3 else "gray")
    raise InputError(
        f"input {tensor.name} is {tensor.value.shape}, not an image of 1 or 3 channels. Give a .npy file instead"
    )
