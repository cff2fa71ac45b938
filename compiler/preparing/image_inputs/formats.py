"""Parses the options that describe an image input: `--input-format`, `--mean` and `--std`."""

import re
from typing import Any

import numpy as np

from compiler.suggestions import create_unknown_name_error
from patterns import InputError
from targets.input_format import DTYPES, TO_RGB, InputFormat

# The fields of `InputFormat` that each token sets.
_TOKENS = {
    **{token: {"dtype": token} for token in DTYPES},
    **{token: {"layout": token} for token in ("nchw", "nhwc")},
    **{token: {"color": token} for token in TO_RGB},
    **{f"to-{token}": {"model_color": token} for token in ("rgb", "bgr")},
    "nv12": {"layout": "nv12", "dtype": "uint8", "color": "yuv"},
    "nv12-full": {"layout": "nv12", "dtype": "uint8", "color": "yuv-full"},
}
_SYNONYMS = {
    "u8": "uint8",
    "float": "float32",
    "grey": "gray",
    "yuv444": "yuv",
    "hwc": "nhwc",
    "chw": "nchw",
    "yuv420sp": "nv12",
    "nv12-studio": "nv12",
}


def parse_input_format(text: str, mean: Any, std: Any, model_layout: str, channel_count: int) -> InputFormat:
    """Return the format that the options describe, for a network input of `model_layout` and `channel_count`."""
    fields = _parse_tokens(text)
    if channel_count not in (1, 3) and "color" in fields:
        raise InputError(
            f"--input-format {text} has a color space, which needs an input of 1 or 3 channels, not {channel_count}"
        )
    model_color = "gray" if channel_count == 1 else fields.get("model_color", "rgb")
    is_normalized = mean is not None or std is not None
    return InputFormat(
        dtype=fields.get("dtype", "float32"),
        layout=fields.get("layout", model_layout),
        color=fields.get("color", model_color),
        model_color=model_color,
        channel_count=channel_count,
        mean=_parse_per_channel("mean", 0 if mean is None else mean, channel_count) if is_normalized else (),
        std=_parse_per_channel("std", 1 if std is None else std, channel_count) if is_normalized else (),
    )


def _parse_tokens(text: str) -> dict[str, str]:
    """Return the fields that a text such as `uint8:nhwc:bgr` sets. Order and letter case do not matter."""
    tokens_by_field: dict[str, str] = {}
    for raw_token in re.findall(r"[^:,\s]+", text.lower().replace("_", "-")):
        if (token := _SYNONYMS.get(raw_token, raw_token)) not in _TOKENS:
            raise create_unknown_name_error("input format", token, _TOKENS)
        for name, value in _TOKENS[token].items():
            if _TOKENS[earlier := tokens_by_field.setdefault(name, token)][name] != value:
                raise InputError(f"the input format {text} has both {earlier} and {token}: give only one")
    return {name: _TOKENS[token][name] for name, token in tokens_by_field.items()}


def _parse_per_channel(option: str, argument: Any, channel_count: int) -> tuple[float, ...]:
    try:
        numbers = np.ravel(np.asarray(argument, np.float64))
    except ValueError:
        raise InputError(f"{option} is {argument!r}: give a number, or a list of numbers") from None
    if len(numbers) not in (1, channel_count):
        raise InputError(
            f"--{option} has {len(numbers)} numbers: give one, or one for each of the {channel_count} channels"
        )
    if not np.isfinite(numbers).all() or (option == "std" and not numbers.all()):
        raise InputError(f"--{option} must be finite" + " and not zero" * (option == "std"))
    return tuple(np.broadcast_to(numbers, channel_count).tolist())
