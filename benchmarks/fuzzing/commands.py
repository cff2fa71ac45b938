"""Runs the command line on a damaged file, and checks that it succeeds or prints exactly one error message."""

import io
import random
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.fuzzing import damage
from benchmarks.fuzzing.trial import FuzzFailure, generate_case_for_seed, limit_cpu_time, select_target_options
from compiler import compile_model
from compiler.cli import main
from compiler.testing import parse

_Corruption = Callable[[bytes, random.Random], bytes]

_EXAMPLES = Path(__file__).parents[2] / "examples"
_NETWORK = """
network (float[1, 2, 6, 6] x) => (float[1, 2, 3, 3] y)
<float[2, 2, 1, 1] mix = {1, -2, 3, 0.5}, float[2, 1, 3, 3] blur = {1,2,1,2,4,2,1,2,1, 0,1,0,1,4,1,0,1,0}> {
    mixed = Conv(x, mix)
    active = Relu(mixed)
    blurred = Conv<group = 2, pads = [1, 1, 1, 1]>(active, blur)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(blurred)
    chosen = Hardmax(pooled)
    y = Softmax(chosen)
}"""


@cache
def _create_valid_files() -> dict[str, bytes]:
    """Return the contents of a valid model, split and ranges file, by file name."""
    with TemporaryDirectory() as name:
        directory, model = Path(name), parse(_NETWORK)
        samples = np.random.default_rng(0).standard_normal((2, 2, 6, 6), np.float32)
        result = compile_model(model, "tidl", calibrate=samples)
        result.split(directory)
        result.save_ranges(directory / "ranges.npz")
        return {path.name: path.read_bytes() for path in directory.iterdir()} | {
            "model.onnx": model.SerializeToString()
        }


def _create_model_scenario(seed: int) -> tuple[str, bytes, str]:
    """Return the file name, the random model of `seed`, and a compile, check or run command for it."""
    options = " ".join(f"--{key} {value}" for key, value in select_target_options(seed).items())
    compile_command = f"compile @model.onnx -o @out.onnx {options}"
    others = [f"check @model.onnx {options.partition(' --opset')[0]}", "run @model.onnx"]
    commands = [
        compile_command,
        f"{compile_command} --no-verify",
        f"{compile_command} --no-verify --split @parts --report @report.html",
    ]
    return "model.onnx", generate_case_for_seed(seed).model.SerializeToString(), (commands * 2 + others)[seed % 8]


def _create_manifest_scenario(seed: int) -> tuple[str, bytes, str]:
    return "manifest.json", _create_valid_files()["manifest.json"], "run @"


def _create_ranges_scenario(seed: int) -> tuple[str, bytes, str]:
    options = f"-t {('tidl', 'synet')[seed % 2]} --no-verify --ranges @ranges.npz --simulate @simulated.onnx"
    return "ranges.npz", _create_valid_files()["ranges.npz"], "compile @model.onnx -o @out.onnx " + options


def _create_target_scenario(seed: int) -> tuple[str, bytes, str]:
    text = (_EXAMPLES / ("my_board.toml" if seed % 4 == 0 else "my_chip.toml")).read_bytes()
    return "custom.toml", text, "compile @model.onnx -o @out.onnx -t @custom.toml --no-verify"


# For each file type: a function from a seed to the file's name, its valid content and a command in which @ is the
# directory; and the function that corrupts one field.
FILE_TYPES: dict[str, tuple[Callable[[int], tuple[str, bytes, str]], _Corruption]] = {
    "model": (_create_model_scenario, damage.corrupt_model),
    "manifest": (_create_manifest_scenario, damage.corrupt_json),
    "ranges": (_create_ranges_scenario, damage.corrupt_npz),
    "target": (_create_target_scenario, damage.corrupt_toml),
}


def prepare_damaged_command(
    file_type: str, seed: int, directory: Path, corrupt: _Corruption | None = None
) -> list[str]:
    """Write the input files to `directory`, and return the command-line arguments that read them.

    The file of `file_type` is damaged by `corrupt`, or else by a corruption that `seed` selects.
    """
    (create_scenario, corrupt_field), rng = FILE_TYPES[file_type], random.Random(seed)
    name, valid, command = create_scenario(seed)
    with warnings.catch_warnings(action="ignore"):
        damaged = (corrupt or rng.choice([corrupt_field, corrupt_field, damage.corrupt_bytes]))(valid, rng)
    for file, content in (_create_valid_files() | {name: damaged}).items():
        (directory / file).write_bytes(content)
    return [word.replace("@", f"{directory}/") for word in command.split()]


def run_damaged_command(file_type: str, seed: int, corrupt: _Corruption | None = None) -> bool:
    """Return True if the command succeeds on a damaged file, and False if it prints one error. Raise otherwise."""
    with TemporaryDirectory() as directory:
        arguments = prepare_damaged_command(file_type, seed, Path(directory), corrupt)
        with limit_cpu_time(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            status = main(arguments)
    message = "".join(line for line in errors.getvalue().splitlines(True) if line[0] != "[")  # omit progress
    if status and not (message.startswith("error: ") and message.count("\n") == 1):
        raise FuzzFailure(f"expected one error message, got: {message}")
    return status == 0
