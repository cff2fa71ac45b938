"""The quantization stage: calibrate, select the precision of each layer, and update the execution plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from compiler.options import Options
from compiler.quantization.accuracy import Accuracy
from compiler.quantization.annotation import QuantizerAnnotation, assign_int16_layers
from compiler.quantization.calibration.ranges import measure_ranges, merge_ranges, read_ranges, require_ranges
from compiler.quantization.calibration.samples import Samples, read_samples
from compiler.quantization.heuristics import find_sensitive_nodes
from compiler.quantization.metrics import FloatReference, Measurement
from compiler.quantization.search.candidate import Candidate, SearchContext
from compiler.quantization.search.tuner import Tuner
from compiler.quantization.simulator import simulate_plan
from compiler.verification.sessions import create_calibration_session
from passes import ClipActivations, Pass, RoundWeights, Spell
from passes.base import copy_model
from passes.context import PassContext
from passes.partitioning.partition import partition_model
from patterns import Editor, InputError
from targets import ExecutionPlan, HostReason, QuantizationSpec, Target
from targets.placement import MergeSummary
from targets.quantization import Range
from targets.toolchain import MAX_CALIBRATION_SAMPLE_COUNT

_MIN_SPLIT_SAMPLE_COUNT = 10


@dataclass(frozen=True)
class Precision:
    """The result of the quantization stage. Devices and bit widths are read from `plan`."""

    plan: ExecutionPlan = field(repr=False)
    ranges: Mapping[str, Range] = field(repr=False)
    accuracy: Accuracy | None = None
    merging: MergeSummary | None = None
    exact_model: ir.Model | None = field(default=None, repr=False)  # before the passes that change values, if any ran

    @property
    def wide_nodes(self) -> list[str]:
        """The nodes that compute in int16."""
        return self.plan.int16_nodes

    @property
    def host_nodes(self) -> list[str]:
        """The nodes that run on the host for accuracy, on an accelerator without int16."""
        return self.plan.get_nodes_with_reason(HostReason.ACCURACY)


def select_precision(
    editor: Editor,
    run_pass: Callable[[Pass], None],
    plan: ExecutionPlan,
    target: Target,
    samples: Samples | None,
    options: Options,
) -> tuple[Precision, Editor]:
    """Return the plan that the search selects on `samples`, and the editor of the model to verify.

    `run_pass` applies each accepted pass to the editor's model. If any changes values, the model to verify is a copy
    from before that pass. Without samples, the bit widths come from `find_sensitive_nodes`.
    """
    model, spec = editor.model, target.quantization
    given = read_ranges(options.ranges, model) if options.ranges else {}
    if spec and samples and not spec.kernel:
        context = _create_context(editor, target, spec, samples, options)
        return _search_precision(editor, run_pass, plan, context, samples, given)
    measured = measure_ranges(model, samples, options.progress) if samples else {}
    if spec is None:
        return Precision(plan, measured | given), editor
    accuracy = None
    if spec.kernel:
        measured = {name: spec.kernel.adjust_range(tensor_range) for name, tensor_range in measured.items()}
        if ranges := _select_vendor_ranges(target, measured, given):
            require_ranges(ranges, [op.input.name for op in spec.kernel.find_quantized_ops(model, plan)])
        if samples:
            reference = _create_context(editor, target, spec, samples, options).reference
            found = reference.measure_accuracy(create_calibration_session(simulate_plan(model, plan, spec, ranges)))
            accuracy = _create_accuracy(found, reference, options, held_out=options.evaluate is not None)
    elif spec.supports_int16 and (sensitive_nodes := find_sensitive_nodes(model)):
        annotation = QuantizerAnnotation(model, plan, spec)
        plan = assign_int16_layers(plan, annotation.expand_promotion(annotation.find_layers(sensitive_nodes)))
    library = target.placement.kernel_library
    merging = library.summarize_calls(model, plan) if library else None
    return Precision(plan, measured | given, accuracy, merging), editor


def _select_vendor_ranges(
    target: Target, measured: Mapping[str, Range], given: Mapping[str, Range]
) -> Mapping[str, Range]:
    """Return the ranges that the vendor's tool uses: they include `given` only if its config can pass ranges."""
    return measured if target.toolchain and not target.toolchain.accepts_ranges else {**measured, **given}


def _create_context(
    editor: Editor, target: Target, spec: QuantizationSpec, samples: Samples, options: Options
) -> SearchContext:
    """Return a context that evaluates on `options.evaluate`, or else on some of `samples` that it holds out."""
    calibration = evaluation = vendor_samples = samples.select_evenly(MAX_CALIBRATION_SAMPLE_COUNT)
    if options.evaluate is not None:
        try:
            evaluation = (
                read_samples(editor.model, replace(options, calibrate=options.evaluate, hold_out=False)) or evaluation
            )
        except InputError as error:
            raise InputError(f"in --evaluate, {error}") from None
    elif len(samples) >= _MIN_SPLIT_SAMPLE_COUNT:
        calibration, evaluation = calibration.split_held_out()
    return SearchContext(
        target,
        spec,
        options,
        calibration,
        vendor_samples.exclude(calibration),
        FloatReference(editor.model, evaluation, options.metric_function),
    )


def _create_accuracy(found: Measurement, reference: FloatReference, options: Options, *, held_out: bool) -> Accuracy:
    metric = options.metric if isinstance(options.metric, str) else getattr(options.metric, "__name__", "custom")
    return Accuracy(len(reference.samples), None, found.cosine, found.cosine, [], metric, found.score, held_out)


def _search_precision(
    editor: Editor,
    run_pass: Callable[[Pass], None],
    plan: ExecutionPlan,
    context: SearchContext,
    samples: Samples,
    given: Mapping[str, Range],
) -> tuple[Precision, Editor]:
    target, options = context.target, context.options
    initial = Candidate(context, editor.fork(copy_model(editor.model)), plan)
    other_samples = samples.exclude(context.samples).exclude(context.held_out)
    ranges = merge_ranges(initial.ranges, initial.meter.measure_ranges(other_samples, options.progress))
    initial.ranges = _select_vendor_ranges(target, initial.ranges, given)
    tuner = Tuner(initial)
    tuner.run_search()
    best, layers = tuner.best, tuner.rank_layers()
    found = best.measure_accuracy(tuner.promoted_nodes)
    if best is not initial:  # the initial ranges stay, so that they also serve a compilation without samples
        ranges |= merge_ranges(best.ranges, best.meter.measure_ranges(other_samples, options.progress))
    best.release_sessions()

    verified = editor
    for each in best.passes:
        if verified is editor and isinstance(each, ClipActivations | RoundWeights):
            verified = Editor(copy_model(editor.model))
            Spell(target).run(PassContext(verified))
            verified.rewrite_log = list(editor.rewrite_log)
        run_pass(each)
    promoted = best.annotation.expand_promotion(best.annotation.find_layers(tuner.promoted_nodes))
    if context.spec.supports_int16:
        plan = assign_int16_layers(partition_model(editor, target) if best.passes else plan, promoted)
    elif best.passes or promoted:
        plan = partition_model(editor, target, float_nodes={op.name for layer in promoted for op in layer.ops})
        if promoted:  # partitioning can move more nodes to the host
            found = context.reference.measure_accuracy(
                create_calibration_session(simulate_plan(editor.model, plan, context.spec, best.ranges))
            )
    held_out = options.evaluate is not None or bool(context.held_out)
    accuracy = replace(
        _create_accuracy(found, context.reference, options, held_out=held_out),
        wanted=options.min_accuracy,
        cosine_at_8_bits=tuner.steps[0].cosine,
        layers=layers,
        steps=tuner.steps,
        max_microseconds=tuner.goal.max_us if tuner.goal.max_us < float("inf") else None,
    )
    exact_model = None if verified is editor else verified.model
    return Precision(plan, {**ranges, **given}, accuracy, exact_model=exact_model), verified
