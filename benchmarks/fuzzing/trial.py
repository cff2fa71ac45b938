"""Compiles a random graph with verification off, and checks the result against the oracle."""

import random
import resource
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks.fuzzing.graphs import Case, generate_case
from benchmarks.fuzzing.oracle import (
    TOLERANCE,
    NotRunnable,
    compute_output_errors,
    count_wrong_elements,
    estimate_rounding_errors,
    run_model,
)
from compiler import Result, VerificationError, compile_model
from compiler.preparing.quantized_source import QuantizedModelError
from passes import get_all_rules

VARIANTS: list[dict[str, Any]] = [
    {"target": "onnx"},
    {"target": "tidl"},
    {"target": "bayes-e"},
    {"target": "ax620"},
    {"target": "onnx", "opset": 11},
    {"target": "tidl", "sdk": "9.2"},
    {"target": "bernoulli2"},
    {"target": "ax650"},
    {"target": "synet"},
    {"target": "tidl", "device": "am62a", "sdk": "10.1"},
    {"target": "bayes"},
    {"target": "ax630c"},
    {"target": "tidl", "device": "am67a", "sdk": "11.0"},
]
RULES = sorted(get_all_rules())
_RECOMPILE_PERIOD = 20
_SKIP_PERIOD, _SKIPPED_FRACTION = 4, 0.3
_MAX_CPU_SECONDS, _MAX_MEMORY_BYTES = 20, 6 << 30


class FuzzFailure(Exception):
    """The compiler violated a property that the fuzzer checks."""


class CpuTimeout(BaseException):
    """The CPU time limit expired. It is not an `Exception`, so no handler in the compiler catches it."""


class TrialResult(NamedTuple):
    ill_conditioned: bool  # an error exceeds the tolerance, but not the source model's own rounding error
    rules: set[str]


@contextmanager
def limit_cpu_time() -> Iterator[None]:
    """Raise `CpuTimeout` in the managed block after `_MAX_CPU_SECONDS`."""

    def raise_timeout(*_: object) -> None:
        raise CpuTimeout(f"no result after {_MAX_CPU_SECONDS} CPU seconds")

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def limit_memory() -> None:
    """Limit the address space of this process, so that a runaway allocation fails instead of exhausting memory."""
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))


def select_target_options(seed: int) -> dict[str, Any]:
    return VARIANTS[seed % len(VARIANTS)]


def generate_case_for_seed(seed: int) -> Case:
    return generate_case(
        seed, dynamic=select_target_options(seed)["target"] == "onnx", masked=seed // _SKIP_PERIOD % 2 == 1
    )


def select_skipped_rules(seed: int) -> list[str]:
    """Return the rules to skip for `seed`.

    Some seeds skip a random subset, so that costlier lowerings are tested too.
    """
    rng = random.Random(seed)
    return [name for name in RULES if rng.random() < _SKIPPED_FRACTION] if seed % _SKIP_PERIOD == 1 else []


def run_trial(seed: int) -> TrialResult:
    """Compile and check the case of `seed`.

    Raise `FuzzFailure`, `CpuTimeout` or the compiler's exception on failure.
    """
    case, options = (
        generate_case_for_seed(seed),
        select_target_options(seed) | {"verify": False, "skip": select_skipped_rules(seed)},
    )
    with limit_cpu_time(), warnings.catch_warnings(action="error"):
        try:
            result = compile_model(case.model, **options)
        except QuantizedModelError:
            return _run_dequantized_trial(case, options)
        compiled = result.to_proto()
        ill_conditioned = _check_compiled_model(case, compiled)
        if seed % _RECOMPILE_PERIOD == 0:
            if compile_model(case.model, **options).to_proto().SerializeToString() != compiled.SerializeToString():
                raise FuzzFailure("two compilations of the same input differ")
            recompiled = compile_model(compiled, **options)
            _check_compiled_model(case, recompiled.to_proto())
            if _is_worse(recompiled, result):
                raise FuzzFailure("recompiling the result increased both host nodes and latency")
    return TrialResult(ill_conditioned, set(result.report.count_rewrites()))


def _run_dequantized_trial(case: Case, options: dict[str, Any]) -> TrialResult:
    """Compile `case` with `--dequantize`. That changes its values, so only the compiler's own verification applies."""
    try:
        result = compile_model(case.model, **options | {"dequantize": True, "verify": True, "skip": ()})
    except VerificationError as error:
        raise FuzzFailure(f"a dequantized result is wrong: {error}") from None
    onnx.checker.check_model(result.to_proto(), full_check=True)
    return TrialResult(False, set(result.report.count_rewrites()))


def _is_worse(recompiled: Result, first: Result) -> bool:
    """Return whether `recompiled` has both more host nodes and a higher latency than `first`."""
    new, old = recompiled.report.after, first.report.after
    if new.estimate is None or old.estimate is None:
        return False
    return len(new.host_nodes) > len(old.host_nodes) and new.estimate.microseconds > old.estimate.microseconds


def _check_compiled_model(case: Case, compiled: onnx.ModelProto) -> bool:
    """Raise `FuzzFailure` unless `compiled` is valid and matches `case`. Return whether the case is ill-conditioned."""
    onnx.checker.check_model(compiled, full_check=True)
    source, graph = case.model.graph, compiled.graph
    inputs_by_name = {
        value.name: value for value in source.input
    }  # an input that is also an output has one declaration
    declared = [inputs_by_name.get(value.name, value) for value in (*source.input, *source.output)]
    if list(map(_describe_value, declared)) != list(map(_describe_value, [*graph.input, *graph.output])):
        raise FuzzFailure("the interface changed")
    try:
        results = run_model(compiled, [feeds for feeds, _ in case.runs + case.extreme_runs])
    except NotRunnable as error:
        raise FuzzFailure(f"the result does not load: {error}") from None
    ill_conditioned = False
    for (feeds, expected), actual in zip(case.runs, results):
        errors = np.array(compute_output_errors(expected, actual))
        if errors.max() > TOLERANCE:
            ill_conditioned = True
            if (errors > TOLERANCE + 2 * np.array(estimate_rounding_errors(case.model, feeds, expected))).any():
                raise FuzzFailure(f"a result is wrong by {errors.max():.2g} of its range")
    for (feeds, expected), actual in zip(case.extreme_runs, results[len(case.runs) :]):
        if actual is None or [(x.shape, x.dtype) for x in expected] != [(x.shape, x.dtype) for x in actual]:
            raise FuzzFailure("on extreme values, the result fails to run or has another shape or type")
        differing_count, wrong_count = count_wrong_elements(case.model, feeds, expected, actual)
        ill_conditioned |= differing_count > 0
        if wrong_count:
            raise FuzzFailure(f"a result is wrong in {wrong_count} finite elements, on extreme values")
    return ill_conditioned


def _describe_value(value: onnx.ValueInfoProto) -> tuple[str, int, list[int | str]]:
    tensor = value.type.tensor_type
    return value.name, tensor.elem_type, [dim.dim_value or dim.dim_param for dim in tensor.shape.dim]
