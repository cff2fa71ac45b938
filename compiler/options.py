"""The options of a compilation, other than the model and the target."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

from compiler.task_metrics import METRICS, Metric
from passes import Pass, pipeline
from patterns import InputError, Rule
from targets import Target, find_target

DEFAULT_ACCURACY = 0.99

_Value = TypeVar("_Value")
# One value for every image input, or values by name, where the name "" stands for all the others.
PerInput: TypeAlias = _Value | Mapping[str, _Value] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `compile_model`. Each is the command-line option of the same name."""

    device: str | None = None
    sdk: str | None = None
    opset: int | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)  # the sizes of symbolic dimensions, by name
    input_values: Mapping[str, Any] = field(default_factory=dict)  # constants that replace inputs, by name
    input_type: PerInput[str] = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    cut_head: bool = False
    input_format: PerInput[str] = None
    mean: PerInput[float | Sequence[float]] = None  # in pixel units, in the model's own channel order
    std: PerInput[float | Sequence[float]] = None
    resize_from: PerInput[str | Sequence[int]] = None
    image_fit: PerInput[str] = None  # how image files of another size are fitted to an input
    output_format: PerInput[str] = None
    rename: PerInput[str] = None  # new names by old name, or "auto"
    skip: Collection[str] = ()
    rules: Sequence[Rule] = ()
    keep_on_host: Collection[str] = ()
    approximate: bool = False
    dequantize: bool = False
    simplify: bool = False
    verify: bool = True
    require_offload: bool = False
    require_accuracy: bool = False
    calibrate: Any = None  # a path, a stacked array, or stacked arrays by input name
    ranges: str | os.PathLike[str] | None = None
    evaluate: Any = None  # held-out samples, in any form that `calibrate` takes
    metric: str | Metric = "cosine"
    accuracy: float | None = None  # the score of `metric` to reach at any latency
    max_latency: float | None = None  # in microseconds
    timing_only: bool = False
    quantized_outputs: bool = False  # in the vendor config; the compiled model keeps its float outputs
    optimize_level: str | None = None  # of the vendor's compiler
    hold_out: bool = False  # exclude the samples that evaluate a build from `calibrate`; `build_model` sets it
    unlowered_nodes: Collection[str] = ()  # source nodes that stay on the host unchanged; `compile_model` sets it
    dump_passes: str | os.PathLike[str] | None = None
    progress: Callable[[str], None] = lambda step: None

    @property
    def min_accuracy(self) -> float:
        """The score of `metric` to reach."""
        return self.accuracy or DEFAULT_ACCURACY

    @property
    def metric_function(self) -> Metric | None:
        """The function of `metric`, or None for the cosine similarity."""
        return self.metric if callable(self.metric) else METRICS[self.metric]

    @property
    def metric_label(self) -> str:
        """The name of `metric` in a message."""
        name = self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "metric")
        return "output cosine" if name == "cosine" else f"{name} score"

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        for name in ("inputs", "outputs", "skip", "keep_on_host"):
            value = getattr(self, name)
            set_field(name, [value] if isinstance(value, str) else value or ())  # a string is one name
        if not isinstance(shapes := self.input_shapes, Mapping):
            set_field("input_shapes", {} if shapes is None else {"": shapes})
        if invalid := [rule for rule in self.rules if not isinstance(rule, Rule)]:
            raise InputError(f"rules must be Rule objects, got {invalid[0]!r}. Use @rule or load_rules")
        if not callable(self.metric) and self.metric not in METRICS:
            raise InputError(f"--metric must be one of {', '.join(METRICS)}, got {self.metric!r}")
        if self.max_latency is not None and not 0 < self.max_latency < math.inf:
            raise InputError(f"--max-latency must be a positive number of microseconds, got {self.max_latency:g}")
        if self.calibrate is None and (self.evaluate is not None or self.max_latency or self.metric != "cosine"):
            raise InputError("--evaluate, --metric and --max-latency need samples to calibrate on. Add --calibrate")
        if self.accuracy is not None and not 0 < self.accuracy <= 1:
            raise InputError(f"--accuracy must be in (0, 1], got {self.accuracy:g}")

    def resolve_target(self, target: str | os.PathLike[str] | Target) -> Target:
        """Return `target` configured with the `device`, `sdk` and `opset` of these options."""
        return find_target(target, device=self.device, sdk=self.sdk, opset=self.opset)

    def build_pipeline(self, target: Target) -> list[Pass]:
        """Return the passes for `target`, including the user's `rules`."""
        return pipeline(target, self.rules)
