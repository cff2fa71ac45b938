"""Run a model, or the parts that --split wrote, in ONNX Runtime, and time each part."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.cli.destinations import PathRegistry, parse_output_path
from compiler.files.arrays import StoredArray, open_arrays, write_arrays
from compiler.quantization.calibration.decoding import inspect_image
from compiler.reporting import terminal
from compiler.run import run_model
from patterns import Array, InputError

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")  # a damaged file with such a name is reported as an image


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an ONNX file or a --split directory")
    parser.add_argument(
        "-i",
        "--input",
        type=_parse_named_path,
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npy or an image for one input, or an .npz by input name; random values by default",
    )
    parser.add_argument(
        "--image-fit", metavar="MODE", help="stretch, letterbox or center-crop; by default as the model was compiled"
    )
    parser.add_argument("-o", "--output", type=parse_output_path, metavar="FILE.npz", help="save the outputs, by name")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each part, of which the median time is shown")


def run(parsed: argparse.Namespace) -> None:
    files = PathRegistry()
    files.add_inputs("model", parsed.model)
    files.add_inputs("input", *(file for _, file in parsed.input))
    files.add_outputs("output", parsed.output)
    inputs = {name: data for argument in parsed.input for name, data in _read_inputs(*argument).items()}
    with terminal.show_progress() as progress:
        progress("running")
        result = run_model(parsed.model, inputs or None, repeat=parsed.repeat, image_fit=parsed.image_fit)
    rows = [(part.name, part.device, f"{part.seconds * 1e3:.2f}") for part in result.times]
    total = ("total", "", f"{sum(part.seconds for part in result.times) * 1e3:.2f}")
    terminal.print_table(["part", "device", "ms on this CPU"], [*rows, total] if len(rows) > 1 else rows)
    for name, data in result.outputs.items():
        description = f"{data.dtype}{list(data.shape)}" if isinstance(data, np.ndarray) else "a sequence"
        terminal.print_line(f"{name}: {description}")
    if parsed.output:
        _save_outputs(result.outputs, parsed.output)
        terminal.print_line(f"Wrote {parsed.output}")


def _parse_named_path(text: str) -> tuple[str, Path]:
    name, _, file = ("", "", text) if "=" not in text or Path(text).exists() else text.partition("=")
    return name, Path(file)


def _read_inputs(name: str, file: Path) -> Mapping[str, Array | Path]:
    """Return the arrays in `file` by input name, or `file` itself if it is an image."""
    if file.suffix.lower() in _IMAGE_SUFFIXES or inspect_image(file):
        return {name: file}
    stored = open_arrays(file)
    if isinstance(stored, StoredArray):
        return {name: stored.read_all()}
    if name and name not in stored:
        raise InputError(f"{file} holds no array called {name}, only {', '.join(stored)}")
    return {key: stored[key].read_all() for key in ([name] if name else stored)}


def _save_outputs(outputs: dict[str, Any], path: Path) -> None:
    if others := [name for name, data in outputs.items() if not isinstance(data, np.ndarray)]:
        raise InputError(f"{others[0]} is not a tensor, so an .npz cannot hold it. Omit --output")
    write_arrays(outputs, path)
