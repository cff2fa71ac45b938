"""The stages of a build, in order: compile, write the config, run the vendor's tool, and evaluate its model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from compiler.build.errors import BuildError, create_build_error, map_source_nodes
from compiler.build.read_back import (
    create_build_report,
    describe_built_outputs,
    find_accuracy_failure,
    find_offload_failure,
)
from compiler.build.result import Build, MeasuredAccuracy
from compiler.build.session import DEFAULT_TIMEOUT_SECONDS, PathLike, ToolSession
from compiler.build.vendor_config import generate_config, require_toolchain, resolve_optimize_level
from compiler.driver import compile_model
from compiler.files.config_files import ConfigFile
from compiler.files.reading import ModelLike
from compiler.options import Options
from compiler.preparing.cutting import extract_subgraph
from compiler.quantization.calibration.samples import Feeds, read_samples
from compiler.quantization.metrics import FloatReference
from compiler.reporting.report import Report
from compiler.result import Result
from compiler.suggestions import format_list
from passes.base import copy_model
from patterns import InputError
from targets import BuildResult, Target
from targets.process import ToolError
from targets.toolchain import CONFIG_NAME, MODEL_FILE, ConfigRequest


def build_model(
    model: ModelLike,
    target: str | Target = "tidl",
    *,
    toolchain: PathLike | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    cache: PathLike | bool = True,
    evaluate: Any = None,
    **options: Any,
) -> Build:
    """Compile `model`, build it with the vendor's tool, and measure the accuracy of the tool's quantized model.

    The tool is in the directory `toolchain`, or else on `PATH`, and each of its runs has `timeout` seconds. `cache` is
    a directory, True for the default one, or False. `evaluate` has the evaluation samples, in any form that
    `calibrate` takes; by default, some of `calibrate` are held out. The other keyword arguments are the fields of
    `Options`. Raises `BuildError` if the tool fails.
    """
    parsed_options = Options(**options)
    resolved_target = parsed_options.resolve_target(target)
    resolve_optimize_level(resolved_target, parsed_options.optimize_level)
    session = ToolSession.create(resolved_target, toolchain, timeout, cache, parsed_options.progress)
    is_timing_only = parsed_options.timing_only
    if parsed_options.calibrate is None and not is_timing_only:
        raise InputError(
            f"{session.tool.name} needs samples to quantize the model. Add --calibrate DATA, "
            "or --timing-only for a build that computes wrong values and only measures latency"
        )
    if is_timing_only and (evaluate is not None or parsed_options.require_accuracy):
        raise InputError("a --timing-only build computes wrong values. Omit it, or --evaluate and --require-accuracy")
    compiled = compile_model(model, target, **options | {"hold_out": evaluate is None and not is_timing_only})
    samples = [] if is_timing_only else _read_evaluation_samples(compiled, evaluate)
    build, notes = _measure_accuracy(_build_compiled_model(compiled, session), samples)
    return _complete_report(build, notes)


def build_unmodified_model(path: Path, target: Target, session: ToolSession) -> BuildResult:
    """Return the placement and latency that the vendor's tool gives the file at `path`. Raises `BuildError`."""
    toolchain, model = require_toolchain(target), ir.load(path)
    config = session.tool.generate_check_config(model, Path(MODEL_FILE))
    files: dict[Path, ConfigFile] = {Path(MODEL_FILE): model, Path(CONFIG_NAME + toolchain.config_suffix): config}
    try:
        return session.run_build(files, Path(MODEL_FILE)).result
    except ToolError as error:
        raise create_build_error(session.tool.name, error, map_source_nodes(model)) from None


def _read_evaluation_samples(compiled: Result, evaluate: Any) -> Sequence[Feeds]:
    """Return the samples that calibration did not use: those of `evaluate`, or else the held-out ones."""
    data = compiled.options.calibrate if evaluate is None else evaluate
    samples = read_samples(compiled.model, replace(compiled.options, calibrate=data, hold_out=False))
    assert samples is not None
    if evaluate is None:
        return samples.split_held_out()[1]
    calibrated = set(map(_hash_sample, read_samples(compiled.model, compiled.options) or ()))
    if not (unseen := [feeds for feeds in samples if _hash_sample(feeds) not in calibrated]):
        raise InputError("every sample of --evaluate is also in --calibrate. Give other samples, or omit --evaluate")
    return unseen


def _hash_sample(feeds: Feeds) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in feeds.values())).digest()


def _build_compiled_model(compiled: Result, session: ToolSession) -> Build:
    config_path = Path(CONFIG_NAME + require_toolchain(compiled.target).config_suffix)
    request, config_files = generate_config(compiled, config_path, Path(MODEL_FILE))
    if not session.tool.loads_host_nodes:
        request = _remove_input_stages(request, session.tool.name)
    build_files = {Path(name): content for name, content in session.tool.generate_build_files(request).items()}
    try:
        result, is_cached = session.run_build(
            {request.model_path: request.model, **config_files, **build_files}, request.model_path
        )
    except ToolError as error:
        source_nodes = map_source_nodes(request.model, compiled.report.after.graph)
        raise _attach_report(create_build_error(session.tool.name, error, source_nodes), compiled.report) from None
    return Build(**vars(result), compiled=compiled, is_cached=is_cached, session=session, request=request)


def _remove_input_stages(request: ConfigRequest, tool_name: str) -> ConfigRequest:
    """Return `request` with only the accelerator's nodes. Raise `InputError` if the model needs other host nodes."""
    if host_nodes := list(request.plan.host_fallbacks):
        raise InputError(
            f"{tool_name} cannot load the model's host nodes: {format_list(host_nodes)}. Remove them with --inputs, "
            "--outputs or --cut-head, or build the accelerator parts of `compile --split --vendor-config` separately"
        )
    if not (stage_inputs := {stage.tensor: name for name, stage in request.plan.input_stages.items()}):
        return request
    model = copy_model(request.model)
    extract_subgraph(model, model.graph, list(stage_inputs), ())
    names = [value.name or "" for value in model.graph.inputs]
    return replace(request, model=model, input_names={name: stage_inputs.get(name, name) for name in names})


def _measure_accuracy(build: Build, samples: Sequence[Feeds]) -> tuple[Build, list[str]]:
    """Return `build` with its accuracy on `samples`, or else with a note on why that was not measured."""
    if build.compiled.options.timing_only:
        return build, ["This build is for --timing-only: it computes wrong values, and is valid only for timing."]
    if not samples:
        return build, ["Accuracy was not measured: calibration used the only sample. Add --evaluate DATA."]
    try:
        outputs = build.run_samples(samples)
    except BuildError as error:
        return build, [f"Accuracy was not measured: {error}"]
    float_model = build.compiled.precision.exact_model or build.compiled.model
    found = FloatReference(float_model, samples, build.compiled.options.metric_function).compare_outputs(outputs)
    return replace(build, accuracy=MeasuredAccuracy(found.cosine, len(samples), found.score)), []


def _complete_report(build: Build, notes: list[str]) -> Build:
    """Return `build` with its results in its report. Raise `BuildError` if they do not meet a `require_` option."""
    options, accuracy_failure = build.compiled.options, find_accuracy_failure(build)
    report = replace(build.report, build=create_build_report(build, notes), outputs=describe_built_outputs(build))
    if build.accuracy:  # a measurement supersedes the prediction
        report.accuracy_failure = accuracy_failure
    offload_failure = options.require_offload and find_offload_failure(build)
    if failure := offload_failure or (options.require_accuracy and accuracy_failure):
        raise _attach_report(BuildError(failure, build.log), report)
    return replace(build, compiled=replace(build.compiled, report=report))


def _attach_report(error: BuildError, report: Report) -> BuildError:
    error.report = replace(report, error=str(error))
    return error
