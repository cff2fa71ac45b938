"""One version of the model that the search considers, with its measurements."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from compiler.options import Options
from compiler.quantization.analysis.sensitivity import Sensitivity
from compiler.quantization.annotation import QuantizedLayer, QuantizerAnnotation, assign_int16_layers
from compiler.quantization.calibration.ranges import RangeMeter, merge_ranges
from compiler.quantization.calibration.samples import Samples
from compiler.quantization.metrics import FloatReference, Measurement
from compiler.quantization.parameters import compute_activation_params
from compiler.quantization.simulator import QuantizationSimulator
from compiler.verification.sessions import create_calibration_session
from passes import Pass
from passes.base import copy_model
from passes.context import PassContext
from passes.partitioning.partition import partition_model
from passes.quantization.clipping import can_clip
from patterns import Editor, Tensor
from patterns.semantics.runtime import Session
from targets import ExecutionPlan, QuantizationSpec, Target
from targets.quantization import Range

_MAX_GRADIENT_SAMPLE_COUNT = 24
_MIN_GRADIENT_SAMPLE_COUNT = 4
_GRADIENT_TENSOR_BYTES = 2 << 30  # the activations of all samples, which bounds the time for a large model


@dataclass(frozen=True)
class SearchContext:
    """What all candidates share. The `samples` calibrate, and those of `reference` evaluate."""

    target: Target
    spec: QuantizationSpec
    options: Options
    samples: Samples
    held_out: Samples  # the other samples that the vendor's tool receives
    reference: FloatReference


class Candidate:
    """The model of `editor`, which `passes` make from the search's input. It is never modified."""

    def __init__(
        self,
        context: SearchContext,
        editor: Editor,
        plan: ExecutionPlan,
        passes: Sequence[Pass] = (),
        ranges: Mapping[str, Range] | None = None,
    ) -> None:
        self.context, self.editor, self.plan, self.passes = context, editor, plan, passes
        self.annotation = QuantizerAnnotation(editor.model, plan, context.spec)
        self._measurements: dict[frozenset[str], Measurement] = {}
        if ranges is not None:
            self.ranges = ranges

    @property
    def model(self) -> ir.Model:
        return self.editor.model

    @cached_property
    def meter(self) -> RangeMeter:
        return RangeMeter(self.model)

    @cached_property
    def half_ranges(self) -> list[dict[str, Range]]:
        """The ranges over the even and the odd calibration samples, which show how far unseen inputs differ."""
        samples, progress = self.context.samples, self.context.options.progress
        return [self.meter.measure_ranges(samples[start::2], progress) for start in (0, 1)]

    @cached_property
    def ranges(self) -> Mapping[str, Range]:
        """The ranges that the vendor's tool measures: over the calibration samples and the held-out ones."""
        held_out = self.meter.measure_ranges(self.context.held_out, self.context.options.progress)
        return merge_ranges(merge_ranges(*self.half_ranges), held_out)

    @cached_property
    def clippable_tensors(self) -> dict[str, Tensor]:
        """The tensors whose threshold a Clip can set, by name. A Concat would override it."""
        if not self.context.spec.clip_sets_scale:
            return {}
        annotation = self.annotation
        blocked = {q.range_name for layer in annotation.layers for q in layer.activations if q.is_output}
        for layer in annotation.layers:
            if layer.is_saturation or layer.kind in ("Concat", "Pad"):
                blocked.update(map(annotation.get_range_name, (*layer.inputs, *layer.ops[0].outputs)))
        lookup_nodes = {name for group in self.plan.groups if group.is_vendor_pattern for name in group.nodes}
        names = set(annotation.range_names) - blocked
        return {
            tensor.name: tensor
            for tensor, layer in annotation.producers.items()
            if tensor.name in names and layer.name not in lookup_nodes and can_clip(tensor)
            if all(op.output in annotation.producers for op in tensor.consumers)
        }

    @cached_property
    def sensitivity(self) -> Sensitivity:
        """The error of each quantizer in int8."""
        context, annotation, segments = self.context, self.annotation, self.meter.segments
        params = compute_activation_params(annotation, self.ranges, annotation.assign_bit_widths(()))
        maxima = {name: float(self.ranges[name][1].max()) for name in self.clippable_tensors}
        sensitivity = Sensitivity(self.model, annotation, params, maxima)
        count = max(_GRADIENT_TENSOR_BYTES // (segments.tensor_bytes or 1), _MIN_GRADIENT_SAMPLE_COUNT)
        samples = context.samples.select_evenly(min(count, _MAX_GRADIENT_SAMPLE_COUNT))
        sensitivity.measure_samples(segments, samples, context.reference.output_norms, context.options.progress)
        return sensitivity

    @cached_property
    def node_latencies(self) -> dict[str, float]:
        """The estimated latency of each node in int8, by name."""
        return self._estimate_nodes(self.plan)

    @cached_property
    def int8_us(self) -> float:
        """The estimated latency with no promoted layer."""
        return self.context.target.cost.estimate_plan(self.plan, self.model.graph).microseconds

    @cached_property
    def promotion_costs(self) -> dict[QuantizedLayer, float]:
        """The latency that promoting each layer adds."""
        cost, layers = self.context.target.cost, self.annotation.layers
        if self.context.spec.supports_int16:
            int8, int16 = self.node_latencies, self._estimate_nodes(assign_int16_layers(self.plan, layers))
            return {each: sum(int16.get(op.name, 0) - int8.get(op.name, 0) for op in each.ops) for each in layers}
        return {
            layer: cost.estimate_group(layer.ops, on_host=True, unknown=math.inf)
            + cost.estimate_transfer(layer.inputs)
            - cost.estimate_group(layer.ops)
            for layer in layers
        }

    def _estimate_nodes(self, plan: ExecutionPlan) -> dict[str, float]:
        return {
            node.name: node.microseconds
            for node in self.context.target.cost.estimate_plan(plan, self.model.graph).layers
        }

    @cached_property
    def _simulation(self) -> tuple[QuantizationSimulator, Session]:
        simulator = QuantizationSimulator(self.model, self.annotation, self.ranges)
        return simulator, create_calibration_session(simulator.model)

    def measure_accuracy(self, promoted_nodes: Collection[str] = ()) -> Measurement:
        """Return the simulated accuracy with the layers of `promoted_nodes` in int16 or on the host."""
        if (key := frozenset(promoted_nodes)) not in self._measurements:
            self.context.options.progress(f"measuring accuracy with {len(key)} promoted nodes")
            simulator, session = self._simulation
            feeds = simulator.create_feeds(
                self.ranges, self.annotation.expand_promotion(self.annotation.find_layers(key))
            )
            self._measurements[key] = self.context.reference.measure_accuracy(session, feeds)
        return self._measurements[key]

    def apply_passes(self, passes: Sequence[Pass], ranges: Mapping[str, Range] | None = None) -> "Candidate":
        """Return the candidate that `passes` make from this one. Without `ranges`, it measures its own."""
        editor = self.editor.fork(copy_model(self.model))
        for each in passes:
            each.run(PassContext(editor))
        plan = partition_model(editor, self.context.target)
        return Candidate(self.context, editor, plan, [*self.passes, *passes], ranges)

    def release_sessions(self) -> None:
        """Free the sessions, each of which holds a copy of the weights."""
        for name in "meter", "_simulation":
            vars(self).pop(name, None)
