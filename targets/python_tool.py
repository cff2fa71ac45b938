"""Runs a script of npufit in a vendor's Python environment, and exchanges arrays with it through files.

The script reads `inputs/names.json` and `inputs/N.npz`, and writes `outputs/N.npz`. Arrays are stored by position.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from patterns import Array
from targets.process import ToolOutput, ToolRunner
from targets.toolchain import FileContent


def generate_script_files(
    script: Path, input_names: Sequence[str], sample_count: int, get_sample: Callable[[int], Sequence[Array]]
) -> Mapping[str, FileContent]:
    """Return a copy of `script` and its input files. `get_sample` returns arrays in the order of `input_names`."""

    def encode_sample(index: int) -> bytes:
        np.savez(buffer := io.BytesIO(), *get_sample(index))
        return buffer.getvalue()

    return {
        script.name: script.read_bytes(),
        "inputs/names.json": json.dumps(list(input_names)),
        **{f"inputs/{index}.npz": partial(encode_sample, index) for index in range(sample_count)},
    }


def read_script_outputs(runner: ToolRunner, output: ToolOutput, sample_count: int) -> Iterator[list[Array]]:
    """Yield the output arrays of each sample. Raise `ToolError` if the run that gave `output` failed."""
    paths = [runner.directory / f"outputs/{index}.npz" for index in range(sample_count)]
    if output.exit_status or not all(path.is_file() for path in paths):
        raise output.create_error()
    for path in paths:
        with np.load(path) as arrays:
            yield list(arrays.values())
