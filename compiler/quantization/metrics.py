"""Compares the outputs of a simulation with those of the float model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.quantization.calibration.samples import Feeds
from compiler.task_metrics import Metric
from compiler.verification.sessions import create_calibration_session
from patterns import Array, InputError
from patterns.semantics.runtime import NotRunnable, Session

_MAX_CACHED_SAMPLE_COUNT = 64
_MIN_VARIANCE_FRACTION = 1e-3  # of the power of an output that hardly depends on the input
_MAX_SAMPLE_ERROR = 1e3


@dataclass(frozen=True)
class Measurement:
    """Means over the evaluation samples."""

    cosine: float  # for the output where it is lowest
    error: float  # the squared error relative to the output's variance across samples, averaged over outputs
    score: float  # of the user's metric, or else `cosine`


class FloatReference:
    """The outputs of the float `model` on the evaluation `samples`."""

    def __init__(self, model: ir.Model, samples: Sequence[Feeds], metric: Metric | None = None) -> None:
        self.samples, self._metric = samples, metric
        self._session = create_calibration_session(model)
        self._cached = [self._run(index) for index in range(min(len(samples), _MAX_CACHED_SAMPLE_COUNT))]
        self.output_norms = {
            name: _compute_deviation([outputs[name] for outputs in self._cached])
            for name in _select_outputs(self._cached[0])
        }

    def measure_accuracy(self, session: Session, extra_feeds: Mapping[str, Array] | None = None) -> Measurement:
        """Return how closely `session` reproduces the float outputs."""
        return self.compare_outputs(session.run({**feeds, **(extra_feeds or {})}) for feeds in self.samples)

    def compare_outputs(self, outputs: Iterable[Mapping[str, Array]]) -> Measurement:
        """Return how close `outputs`, one entry for each sample, are to the float outputs."""
        cosines, errors, scores = [], [], []
        for index, actual in enumerate(outputs):
            expected = self._cached[index] if index < len(self._cached) else self._run(index)
            cosines.append([_compute_similarity(expected[name], actual[name]) for name in self.output_norms])
            errors += [_compute_error(expected[name], actual[name], norm) for name, norm in self.output_norms.items()]
            scores += [float(self._metric(expected, actual))] if self._metric else []
        cosine = float(np.mean(cosines, 0).min(initial=1))
        return Measurement(cosine, float(np.mean(errors or 0)), float(np.mean(scores or cosine)))

    def _run(self, index: int) -> dict[str, Any]:
        try:
            return self._session.run(self.samples[index])
        except NotRunnable as error:
            raise InputError(f"the model does not run on an evaluation sample. {error}") from None


def _select_outputs(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """Return the float outputs, or all if there is none. Indices beside float outputs change with any noise."""
    arrays = {name: output for name, output in outputs.items() if isinstance(output, np.ndarray)}
    return {name: array for name, array in arrays.items() if array.dtype.kind == "f"} or arrays


def _compute_deviation(arrays: Sequence[Array]) -> float:
    """Return the RMS distance of `arrays` from their mean, or their RMS norm if they have no mean."""
    if arrays[0].dtype.kind != "f":
        return 1.0
    finite = [np.where(np.isfinite(array), array, 0) for array in arrays]
    power = float(np.mean([np.square(array, dtype=np.float64).sum() for array in finite]))
    if len(finite) > 1 and len({array.shape for array in finite}) == 1:
        variance = (power - np.square(np.mean(finite, 0, np.float64)).sum()) * len(finite) / (len(finite) - 1)
        power = max(variance, power * _MIN_VARIANCE_FRACTION)
    return float(np.sqrt(power)) or 1.0


def _compute_error(expected: Array, actual: Array, norm: float) -> float:
    """Return the squared distance of float arrays relative to `norm`, or the fraction of unequal elements of others."""
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return 1 - _compute_similarity(expected, actual)
    finite = np.isfinite(expected)
    return float(
        np.fmin(np.square((expected[finite].astype(np.float64) - actual[finite]) / norm).sum(), _MAX_SAMPLE_ERROR)
    )


def _compute_similarity(expected: Array, actual: Array) -> float:
    """Return the cosine similarity of float arrays, or the fraction of equal elements of other arrays."""
    if expected.shape != actual.shape:
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(expected == actual)) if expected.size else 1.0
    finite = np.isfinite(expected)
    a, b = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    norm_product = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / norm_product) if 0 < norm_product < np.inf else float(np.array_equal(a, b))
