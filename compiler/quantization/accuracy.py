"""The predicted accuracy of a compiled model. The field names are those of the JSON report."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerSensitivity:
    """The output error when one layer alone computes in int8."""

    name: str
    op: str
    tensors: list[str]  # the activations that it quantizes
    error: float  # an estimate of 1 - cosine
    measured_alone: bool  # otherwise, `error` includes a quantizer that it shares with other layers
    widened: bool  # promoted to int16, or moved to the host


@dataclass(frozen=True)
class SearchStep:
    """A point of the accuracy-latency curve: the accepted steps before it, and this one."""

    name: str  # of a pass, or of a precision
    count: int  # the tensors or layers that it changes
    changes_values: bool  # of the float model
    accepted: bool
    microseconds: float  # estimated
    cosine: float
    error: float  # the squared error, relative to the variance of the outputs across samples
    score: float

    @property
    def is_pass(self) -> bool:
        return self.name not in ("int8", "int16", "host")


@dataclass(frozen=True)
class Accuracy:
    """The similarity of the simulated model to the float one: the mean over samples, for the worst output."""

    samples: int
    wanted: float | None  # the target for `score`; None if the target has no choice of precision
    cosine_at_8_bits: float  # before any step of the search
    cosine: float  # of the compiled model, at the bit widths of the execution plan
    layers: list[LayerSensitivity]  # the most sensitive first
    metric: str
    score: float  # of `metric`
    held_out: bool  # the samples took no part in calibration
    steps: Sequence[SearchStep] = ()
    max_microseconds: float | None = None  # the latency limit of the search
