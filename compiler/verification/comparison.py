"""Compares the outputs and the corresponding intermediate tensors of two models."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from compiler.verification.cases import Case, has_nan, run_source_cases
from compiler.verification.correspondence import Correspondence, find_intermediate_correspondences
from compiler.verification.inputs import Distribution
from compiler.verification.integer_kernels import find_requantized_tensors
from compiler.verification.memory import estimate_live_bytes, require_memory
from compiler.verification.sessions import OverridingSession
from compiler.verification.tolerances import (
    APPROXIMATE_TOLERANCE,
    Tolerance,
    accumulate_over_paths,
    compute_tolerances,
)
from patterns.graph.views import get_used_values
from patterns.semantics.runtime import NotRunnable

_MIN_MAGNITUDE = 1e-2  # a smaller tensor is mostly the rounding error of a cancellation
_PERTURBATION = 1e-6  # the relative error of a few float32 operations
_EDGE_CASE_TOLERANCE = 1e-3
_MAX_CONDITIONED_ERROR = 1e-2  # on nominal inputs, however ill-conditioned a float32 path is
_MAX_EXACT_INTEGER = 8  # masks and thresholds, which carry no rounding error
# On very large inputs, attention scores exceed any finite mask, and the running sum in ONNX Runtime's LRN cancels.
_RANGE_LIMITED_OPS = ("Attention", "LogSoftmax", "LRN", "Softmax")
_CHUNK_SIZE = 1 << 16  # elements; a chunk stays in the cache from one reduction to the next


@dataclass(frozen=True)
class Verification:
    """The result of a comparison. Errors are fractions of a tensor's largest magnitude, on the nominal inputs."""

    status: Literal["verified", "mismatch", "unverified", "skipped"]
    detail: str = ""
    output_error: float = 0.0
    inner_error: float = 0.0
    tensors: int = 0


def compute_relative_error(expected: Any, actual: Any) -> float:
    """Return the largest difference as a fraction of the largest finite magnitude in `expected`.

    It is infinite if shapes, types, integers or the positions of NaNs and infinities differ.
    """
    if isinstance(expected, list):
        is_same_length = isinstance(actual, list) and len(expected) == len(actual)
        return max(map(compute_relative_error, expected, actual), default=0.0) if is_same_length else math.inf
    expected, actual = np.asarray(expected), np.asarray(actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf
    if expected.dtype.kind != "f" or not expected.size:
        return 0.0 if np.array_equal(expected, actual) else math.inf
    expected, actual = expected.ravel(), actual.ravel()
    magnitude, max_difference = _MIN_MAGNITUDE, 0.0
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _CHUNK_SIZE):
            left, right = expected[start : start + _CHUNK_SIZE], actual[start : start + _CHUNK_SIZE]
            if not math.isfinite(peak := float(np.abs(left).max())):
                finite = np.isfinite(left)
                if not np.array_equal(left[~finite], right[~finite], equal_nan=True):
                    return math.inf
                left, right = left[finite], right[finite]
                peak = float(np.abs(left).max(initial=0))
            if math.isnan(difference := float(np.abs(left - right).max(initial=0))):
                return math.inf
            magnitude, max_difference = max(magnitude, peak), max(max_difference, difference)
    return max_difference / magnitude


def compare_models(
    source: ir.Model,
    compiled: ir.Model,
    *,
    samples: Iterable[dict[str, Any]] | None = None,
    approximate: bool = False,
    approximated_nodes: Collection[str] = (),
    inner: bool = True,
    source_bytes: int = 0,
) -> Verification:
    """Run both models on `samples` or seeded random inputs, and on edge cases, and compare their tensors.

    The tolerance of approximate rules applies to the paths through `approximated_nodes`, or with `approximate` to all.
    Without `inner`, only the outputs are compared. `source_bytes` is the peak activation memory of `source`, for a
    caller that knows more of its shapes than it declares.
    """
    outputs = [value.name or "" for value in source.graph.outputs]
    if outputs != [value.name for value in compiled.graph.outputs]:
        return Verification("mismatch", "the models have different outputs")
    intermediates = find_intermediate_correspondences(source, compiled) if inner else {}
    tensors = intermediates | {name: Correspondence(v, name) for name, v in zip(outputs, compiled.graph.outputs)}
    source_names = {name: tensor.source_name for name, tensor in tensors.items()}
    try:
        require_memory(max(estimate_live_bytes(compiled), source_bytes or estimate_live_bytes(source)))
        cases = run_source_cases(source, compiled, set(source_names.values()), samples)
    except NotRunnable as error:
        return Verification("unverified", f"the source does not run. {error}")
    tolerances = compute_tolerances(source, compiled, source_names, approximated_nodes)
    if approximate:
        tolerances = {
            name: Tolerance(max(tolerance.relative_error, APPROXIMATE_TOLERANCE), is_approximate=True)
            for name, tolerance in tolerances.items()
        }
    try:
        return _Comparison(source, compiled, tensors, list(intermediates), tolerances).run(cases)
    except NotRunnable as error:
        return Verification("mismatch", f"the source runs, but the result does not. {error}")


@dataclass
class _CaseResult:
    """The state of one case. `failures` has the error of each tensor that no stage has accepted yet."""

    case: Case
    limits: dict[str, float]
    end_to_end_errors: dict[str, float] = field(default_factory=dict)
    path_errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, float] = field(default_factory=dict)
    padding_values: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Comparison:
    """Three stages, each on the cases that the one before did not accept. One session is loaded at a time."""

    source: ir.Model
    compiled: ir.Model
    tensors: dict[str, Correspondence]
    intermediates: list[str]
    tolerances: dict[str, Tolerance]

    def __post_init__(self) -> None:
        self.random_tensors = {name for name in self.intermediates if self.tensors[name].is_random}
        self.requantized_tensors = find_requantized_tensors(self.source)

    def run(self, cases: list[Case]) -> Verification:
        results = [_CaseResult(case, self._get_limits(case)) for case in cases]
        self._compare_end_to_end(results)
        if self.intermediates and (failed := [result for result in results if result.failures]):
            self._compare_paths(failed)
        for result in results:
            self._accept_undefined(result)
        if failed := [result for result in results if result.failures]:
            with suppress(NotRunnable):
                self._accept_ill_conditioned(failed)
        return self._summarize(results)

    def _get_limits(self, case: Case) -> dict[str, float]:
        """Return the largest allowed error of each tensor. An approximation need not hold on an edge case."""
        return {
            name: max(tolerance.relative_error, _EDGE_CASE_TOLERANCE * case.is_edge_case)
            for name, tolerance in self.tolerances.items()
            if not (name in self.random_tensors or (case.is_edge_case and tolerance.is_approximate))
        }

    def _compare_end_to_end(self, results: list[_CaseResult]) -> None:
        """Run the compiled model from its inputs, with only its random tensors taken from the source."""
        for result, errors in self._measure_errors(results, self.random_tensors):
            result.end_to_end_errors = errors

    def _compare_paths(self, results: list[_CaseResult]) -> None:
        """Run each path on the source's values, so that an error from before it is not amplified or carried along."""
        for result, errors in self._measure_errors(results, self.intermediates):
            result.path_errors = errors

    def _measure_errors(
        self, results: list[_CaseResult], overridden: Collection[str]
    ) -> Iterator[tuple[_CaseResult, dict[str, float]]]:
        """Yield the errors of each case with the `overridden` tensors taken from the source, and set its failures."""
        session = OverridingSession(self.compiled, self.tensors)
        for result in results:
            source_values = result.case.source_values
            overrides = {
                name: self.tensors[name].compute_expected(source_values, result.padding_values.get(name, 0))
                for name in overridden
            }
            actual = session.run(result.case.feeds, overrides)
            errors = {name: self._compute_error(name, source_values, actual[name]) for name in result.limits}
            result.failures = {name: error for name, error in errors.items() if error > result.limits[name]}
            needs_padding = result.failures and not result.end_to_end_errors
            result.padding_values = {
                name: actual[name] for name, tensor in self.tensors.items() if needs_padding and tensor.has_padding
            }
            del actual, overrides  # the next run reuses their memory
            yield result, errors

    def _compute_error(self, name: str, source_values: dict[str, Any], actual: Any) -> float:
        """Return the relative error of tensor `name`. One quantization step counts as none after a QLinear operator."""
        expected = self.tensors[name].compute_expected(source_values, actual)
        is_requantized = self.tensors[name].source_name in self.requantized_tensors and expected.dtype.kind in "iu"
        if is_requantized and expected.shape == actual.shape:
            actual = np.where(np.abs(actual.astype(np.int32) - expected) <= 1, expected, actual)
        return compute_relative_error(expected, actual)

    def _accept_undefined(self, result: _CaseResult) -> None:
        """On an edge case, accept each tensor that is not finite in the source, or whose path consumes NaN.

        On very large inputs also accept the paths through `_RANGE_LIMITED_OPS`.
        """
        if not (result.case.is_edge_case and result.failures):
            return
        values = result.case.source_values
        with_nan = {name for name, array in values.items() if has_nan(array)}
        exempt_ops = _RANGE_LIMITED_OPS if result.case.distribution is Distribution.VERY_LARGE else ()

        def is_undefined(node: ir.Node) -> bool:
            return node.op_type in exempt_ops or any(value.name in with_nan for value in get_used_values(node))

        undefined = accumulate_over_paths(self.source.graph, values, is_undefined)
        for name in list(result.failures):
            source_name = self.tensors[name].source_name
            if undefined.get(source_name) or not _is_finite(values[source_name]):
                del result.failures[name]

    def _accept_ill_conditioned(self, results: list[_CaseResult]) -> None:
        """Accept the errors that the source reproduces when the inputs of the path are perturbed slightly."""
        overridden = {self.tensors[name].source_name: None for name in self.intermediates}
        session = OverridingSession(self.source, {tensor.source_name for tensor in self.tensors.values()})
        for result in results:
            case, generator = result.case, np.random.default_rng(0)
            feeds = {name: _perturb(array, generator) for name, array in case.feeds.items()}
            overrides = {name: _perturb(case.source_values[name], generator) for name in overridden}
            perturbed = session.run(feeds, overrides)
            for name, error in list(result.failures.items()):
                tensor = self.tensors[name]
                noise = compute_relative_error(
                    tensor.compute_expected(case.source_values), tensor.compute_expected(perturbed)
                )
                if case.is_edge_case:
                    is_explained = error <= 10 * noise
                else:
                    max_error = max(_MAX_CONDITIONED_ERROR, 10 * result.limits[name])
                    is_explained = error <= min(2 * noise, max_error) and noise < math.inf
                if is_explained:
                    del result.failures[name]

    def _summarize(self, results: list[_CaseResult]) -> Verification:
        outputs = {value.name for value in self.compiled.graph.outputs}
        tensor_count = len(results[0].limits)
        for result in results:
            for name, error in result.failures.items():
                detail = (
                    f"{self.tensors[name].source_name} differs by {error:.2g} of its range on "
                    f"{result.case.description}, where {result.limits[name]:.2g} is allowed"
                )
                output_error = max((e for key, e in result.end_to_end_errors.items() if key in outputs), default=0.0)
                return Verification("mismatch", detail, output_error, error, tensor_count)
        nominal = [result for result in results if not result.case.is_edge_case]
        errors = [
            (name, error if error < math.inf else result.path_errors[name], result.limits[name])
            for result in nominal
            for name, error in result.end_to_end_errors.items()
        ]
        is_amplified = any(error > limit for _, error, limit in errors)
        return Verification(
            "verified",
            "each step agrees on the source's own inputs; differences accumulate between steps" * is_amplified,
            max((error for name, error, _ in errors if name in outputs), default=0.0),
            max((error for _, error, _ in errors), default=0.0),
            tensor_count,
        )


def _is_finite(array: Any) -> bool:
    if isinstance(array, list):
        return all(map(_is_finite, array))
    return not (isinstance(array, np.ndarray) and array.dtype.kind == "f") or bool(np.isfinite(array).all())


def _perturb(array: Any, generator: "np.random.Generator") -> Any:
    """Return a float `array` with a random relative error of the size of its rounding. Small integers stay exact."""
    if array.dtype.kind != "f":
        return array
    amplitude = max(_PERTURBATION, float(np.finfo(array.dtype).eps) / 2)
    factors = 1 + (generator.random(array.shape, np.float32) * 2 - 1) * amplitude
    with np.errstate(over="ignore"):
        perturbed = np.asarray(array * factors, array.dtype)
    is_small_integer = (array == np.rint(array)) & (np.abs(array) <= _MAX_EXACT_INTEGER)
    return np.where(is_small_integer | np.isinf(perturbed), array, perturbed)
