"""Verifies a model or a split directory against its source, outside a compilation."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from compiler.files.manifest import MANIFEST_NAME
from compiler.files.reading import read_model
from compiler.options import Options
from compiler.preparing.interface import fix_inputs
from compiler.preparing.prepare import prepare_model
from compiler.quantization.calibration.samples import read_samples
from compiler.verification.comparison import Verification, compare_models, compute_relative_error
from compiler.verification.inputs import generate_feeds
from compiler.verification.joining import join_split
from compiler.verification.memory import infer_live_bytes, require_memory
from compiler.verification.sessions import create_session
from patterns import CompileError, Tensor
from patterns.semantics.runtime import NotRunnable
from targets import find_target

_INTERFACE_HINT = "Add the interface and preprocessing options of the compilation, or its --config"


def verify_files(
    source_path: Path, result_path: Path, options: Options, tolerance: float | None, producer: str
) -> Verification:
    """Compare the model or split directory `result_path` with `source_path` as prepared by `options`.

    The inputs are `options.calibrate`, or random. With a `tolerance`, only the outputs are compared. Otherwise the
    intermediate tensors are too, if `producer` wrote the result: only there do equal names mean equal values.
    """
    source, result = _load_models(source_path, result_path, options)
    if _list_output_names(source) != _list_output_names(result):
        return Verification("mismatch", f"the models have different outputs. {_INTERFACE_HINT}")
    samples: Sequence[dict[str, Any]] | None = read_samples(result, options)
    peak_bytes = max(map(infer_live_bytes, (source, result)))
    options.progress("verifying")
    ranked_samples: Iterable[dict[str, Any]] | None = None
    if samples or tolerance is not None:
        try:
            require_memory(peak_bytes)
            errors = _measure_output_errors(source, result, samples or generate_feeds(result, source=source))
        except NotRunnable as error:
            return Verification("unverified", f"a model does not run. {error}")
        if tolerance is not None:
            return _apply_tolerance(errors, tolerance)
        # `compare_models` runs only the first samples, so those with the largest error go first.
        ranking = sorted(range(len(errors)), key=lambda index: -max(errors[index].values(), default=0))
        ranked_samples = samples and map(samples.__getitem__, ranking)
    return compare_models(
        source,
        result,
        samples=ranked_samples,
        approximate=options.approximate,
        inner=result.producer_name == producer,
        source_bytes=peak_bytes,
    )


def _load_models(source_path: Path, result_path: Path, options: Options) -> tuple[ir.Model, ir.Model]:
    """Return the prepared source and the result. Raise `CompileError` if their inputs differ."""
    directory = result_path.parent if result_path.name == MANIFEST_NAME else result_path
    source, _, head = prepare_model(source_path, find_target("onnx"), options)
    result = join_split(directory) if os.path.isdir(directory) else read_model(result_path)
    if head is not None and _list_output_names(head) == _list_output_names(result):  # the split includes the head
        source = prepare_model(
            source_path, find_target("onnx"), replace(options, cut_head=False, output_format=None)
        ).model
    if difference := _find_input_difference(source, result):
        raise CompileError(f"the models take different inputs: {difference}. {_INTERFACE_HINT}")
    dynamic_names = {value.name for value in result.graph.inputs if not Tensor(value).is_static}
    source_inputs = (Tensor(value) for value in source.graph.inputs if value.name in dynamic_names)
    fix_inputs(result, {tensor.name: tensor.shape for tensor in source_inputs if tensor.is_static}, static=False)
    return source, result


def _list_output_names(model: ir.Model) -> list[str]:
    return [value.name or "" for value in model.graph.outputs]


def _find_input_difference(source: ir.Model, result: ir.Model) -> str | None:
    """Describe the first difference between the inputs. Those with defaults are ignored: they may become constants."""
    old, new = ({v.name: v for v in model.graph.inputs if not v.is_initializer()} for model in (source, result))
    if old.keys() != new.keys():
        return f"{list(old)} and {list(new)}"
    for name, value in old.items():
        other = new[name]
        sizes = [(a, b) for a, b in zip(value.shape or (), other.shape or ()) if type(a) is type(b) is int]
        if value.dtype != other.dtype or any(a != b and min(a, b) >= 0 for a, b in sizes):
            return f"{name} is {value.type}{value.shape} and {other.type}{other.shape}"
    return None


def _measure_output_errors(
    source: ir.Model, result: ir.Model, samples: Iterable[dict[str, Any]]
) -> list[dict[str, float]]:
    """Return the relative error of each output, by name, for each of `samples`.

    Raise `NotRunnable` if the source runs on none of them, or if the result fails on one that the source accepts.
    """
    source_session, result_session, rejections = create_session(source), create_session(result), []
    errors: list[dict[str, float]] = []
    for feeds in samples:
        try:
            expected = source_session.run(feeds)
        except NotRunnable as error:  # a dynamic model may reject some input sizes
            rejections.append(error)
            errors.append({})
            continue
        actual = result_session.run(feeds)
        errors.append(
            {name: compute_relative_error(expected[name], actual[name]) for name in _list_output_names(source)}
        )
    if len(rejections) == len(errors):
        raise rejections[0]
    return errors


def _apply_tolerance(errors: Sequence[dict[str, float]], tolerance: float) -> Verification:
    """Return whether the largest of `errors`, which are by sample and output name, is within `tolerance`."""
    error, index, name = max(
        (error, index, name) for index, outputs in enumerate(errors) for name, error in outputs.items()
    )
    output_count = len(errors[index])
    if error <= tolerance:
        detail = f"outputs only, on {sum(map(bool, errors))} samples, within --tolerance {tolerance:g}"
        return Verification("verified", detail, error, error, output_count)
    detail = f"{name} differs by {error:.2g} of its range on sample {index}, where {tolerance:g} is allowed"
    return Verification("mismatch", detail, error, error, output_count)
