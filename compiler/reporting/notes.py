"""Generates the notes of the terminal summary and the report."""

from collections.abc import Sequence

import onnx_ir as ir

from compiler.options import Options
from compiler.quantization.precision import Precision
from compiler.suggestions import format_list
from passes import normalise
from passes.legalization.legalize import get_output_opset
from passes.opset.compatibility import find_opset_incompatibility
from patterns import Editor, Op, Rule
from targets import ExecutionPlan, HostReason, Target


def explain_unmatched_rules(editor: Editor, rules: Sequence[Rule]) -> list[str]:
    """Return the reason why each of the user's simplification `rules` did not fire."""
    fired = {rewrite.rule for rewrite in editor.rewrite_log}
    notes = []
    for rule in (rule for rule in rules if rule.name not in fired and rule.name not in editor.skip):
        if not rule.is_enabled(editor):
            notes.append(f"{rule.name} was not tried: it is approximate, and needs --approximate.")
        elif rule.purpose == "rule":
            notes.append(f"{rule.name} did not fire: {rule.why_not(editor)}.")
    return notes


def collect_notes(editor: Editor, precision: Precision, target: Target, options: Options) -> list[str]:
    """Return the notes on the editor's model, which is compiled and converted to its final opset."""
    plan = precision.plan
    return [
        *_describe_input_conversions(editor.model, plan),
        *(precision.merging.notes if precision.merging else ()),
        *_describe_precision(precision, target),
        *_describe_ranges(precision, target, options),
        *plan.limit_violations,
        *_describe_opset(editor.model, target),
        *_describe_approximations(editor),
        *(target.toolchain.get_notes(plan) if target.toolchain else ()),
    ]


def _describe_input_conversions(model: ir.Model, plan: ExecutionPlan) -> list[str]:
    nodes = set(plan.get_nodes_with_reason(HostReason.INPUT_CONVERSION))
    names = [v.name or "" for v in model.graph.inputs if any(node.name in nodes for node in v.consumers())]
    inputs_by_subject = {
        "preprocessing": list(plan.input_stages),
        "Cast": [name for name in names if name not in plan.input_stages],
    }
    return [
        f"Build with --vendor-config: it drops the {subject} of {format_list(inputs)}, which the accelerator does."
        for subject, inputs in inputs_by_subject.items()
        if inputs
    ]


def _describe_precision(precision: Precision, target: Target) -> list[str]:
    accuracy, count = precision.accuracy, len(precision.wide_nodes or precision.host_nodes)
    nodes = f"{count} node{'s' * (count != 1)}"
    if accuracy is None:
        default = f"--vendor-config puts {nodes} of norms, residual streams, softmaxes and box decoding in int16."
        return [f"{default} Add --calibrate to select them by measurement."] * bool(count and target.toolchain)
    supports_int16 = target.quantization is not None and target.quantization.supports_int16
    location = "in int16" if supports_int16 else "on the host"
    passes = [step for step in accuracy.steps if step.accepted and step.is_pass]
    changes = [step.name for step in passes] + [f"the {nodes} that --vendor-config puts {location}"] * bool(count)
    tuned = f" in int8, and {accuracy.cosine:.4f} with {', '.join(changes)}" if changes else ""
    score = f" The {accuracy.metric} score is {accuracy.score:.4f}." * (accuracy.metric != "cosine")
    inexact = " and ".join(step.name for step in passes if step.changes_values)
    return [
        f"Predicted output cosine: {accuracy.cosine_at_8_bits:.4f}{tuned}.{score}",
        *[f"The float values are changed for int8 by {inexact}. Verification covers all before that."] * bool(inexact),
    ]


def _describe_ranges(precision: Precision, target: Target, options: Options) -> list[str]:
    if target.toolchain is None:
        return []
    if options.ranges and not target.toolchain.accepts_ranges:
        return ["--ranges affects only --simulate and --save-ranges: the vendor's tool measures its own ranges."]
    if target.toolchain.accepts_ranges and precision.plan.accelerator_groups and not precision.ranges:
        return ["The kernel needs tensor ranges. Add --calibrate or --ranges to include them in --vendor-config."]
    return []


def _describe_opset(model: ir.Model, target: Target) -> list[str]:
    requested, written = get_output_opset(target, model), model.opset_imports[""]
    if written <= requested:
        return []
    nodes = normalise(model).model.graph.all_nodes()
    reason = next(
        (f" ({op}: {cause})" for op in map(Op, nodes) if (cause := find_opset_incompatibility(op, requested))), ""
    )
    fix = f" Give the vendor's tool the accelerator parts of --split, which are at opset {requested}."
    return [f"The model is written at opset {written}, not {requested}{reason}.{fix * target.is_accelerator}"]


def _describe_approximations(editor: Editor) -> list[str]:
    names = dict.fromkeys(rewrite.rule for rewrite in editor.rewrite_log if rewrite.approximate)
    return [f"Approximate rules changed the function: {', '.join(names)}."] if names else []
