"""Generates the config files of the vendor's tool for a compiled model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from compiler.files.config_files import ConfigFile, write_config_files
from compiler.files.transaction import resolve_path
from compiler.quantization.calibration.samples import read_samples
from compiler.verification.inputs import generate_feeds
from compiler.verification.vendor_model import verify_vendor_model
from passes.legalization.vendor_model import extract_vendor_model
from patterns import InputError
from targets import Target, Toolchain
from targets.toolchain import MAX_CALIBRATION_SAMPLE_COUNT, ConfigRequest

if TYPE_CHECKING:
    from compiler.result import Result


class VendorConfig(NamedTuple):
    request: ConfigRequest
    files: Mapping[Path, ConfigFile]


def require_toolchain(target: Target) -> Toolchain:
    """Return the toolchain of `target`. Raise `InputError` if it has none."""
    if target.toolchain is None:
        raise InputError(f"{target.name} has no vendor tool to configure. Omit --vendor-config")
    return target.toolchain


def resolve_optimize_level(target: Target, requested: str | int | None) -> str | None:
    """Return the level `requested` in the notation of the toolchain of `target`: "2" and "o2" are both "O2"."""
    if requested is None:
        return None
    levels = target.toolchain.optimize_levels if target.toolchain else ()
    if not levels:
        raise InputError(f"the vendor's tool for {target.name} has no optimization levels. Omit --optimize-level")
    level = "O" + str(requested).upper().removeprefix("O")
    if level not in levels:
        raise InputError(f"--optimize-level must be one of {', '.join(levels)}, got {requested}")
    return level


def write_vendor_config(result: Result, path: str | os.PathLike[str], model_path: str | os.PathLike[str]) -> None:
    """Write the files of `generate_vendor_files`. `model_path` is where the compiled model is saved."""
    files = generate_vendor_files(result, Path(path), Path(model_path))
    if os.path.realpath(model_path) in map(os.path.realpath, files):
        raise InputError(f"the vendor config {path} would overwrite {model_path}. Give it another name")
    write_config_files(Path(path), files, keep=[Path(model_path)])


def generate_vendor_files(result: Result, path: Path, model_path: Path | None) -> Mapping[Path, ConfigFile]:
    """Return the contents of the config at `path` and of its auxiliary files, whose names start with its name.

    Without a `model_path`, the model is one of the auxiliary files.
    """
    return generate_config(result, path, model_path).files


def generate_config(result: Result, path: Path, model_path: Path | None) -> VendorConfig:
    """Return the files of `generate_vendor_files`, with the request that they were generated from."""
    toolchain, files = require_toolchain(result.target), dict[Path, ConfigFile]()
    vendor_model = extract_vendor_model(result.model, result.plan, toolchain)
    if vendor_model.changes and result.report.verification.status == "verified":
        verify_vendor_model(result.model, vendor_model)
    if (
        model_path is None
        or vendor_model.changes
        or (toolchain.requires_plain_interface and model_path.suffix != ".onnx")
    ):
        model_path = Path(f"{path}.onnx")
        files[model_path] = vendor_model.model
    samples = read_samples(result.model, result.options)
    # A tool that cannot skip calibration gets one random sample.
    placeholder = [next(generate_feeds(result.model))] if result.options.timing_only and not samples else []
    request = ConfigRequest(
        model=vendor_model.model,
        plan=result.plan,
        model_path=Path(os.path.relpath(resolve_path(model_path.parent) / model_path.name, resolve_path(path.parent))),
        config_path=path,
        input_names={name: each.source_input for name, each in vendor_model.inputs.items()},
        ranges=result.precision.ranges,
        samples=samples.select_evenly(MAX_CALIBRATION_SAMPLE_COUNT) if samples else placeholder,
        timing_only=result.options.timing_only,
        quantized_outputs=result.options.quantized_outputs,
        optimize_level=resolve_optimize_level(result.target, result.options.optimize_level),
    )
    files |= {Path(f"{path}{suffix}"): content for suffix, content in toolchain.generate_config(request).items()}
    return VendorConfig(request, files)
