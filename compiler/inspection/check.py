"""Reports the placement of a model on one or several targets, without writing files."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from compiler.driver import compile_model
from compiler.files.reading import ModelLike, get_weight_files
from compiler.options import Options
from compiler.preparing.prepare import prepare_model
from compiler.preparing.quantized_source import QuantizedModelError
from compiler.reporting.formatting import format_metrics
from compiler.reporting.html import markup, page
from compiler.reporting.partial import PartialReport
from compiler.reporting.provenance import Provenance
from compiler.reporting.survey import Survey
from compiler.requirements import find_offload_failure
from passes import normalise
from passes.context import PassContext
from passes.partitioning.placement import mark_missing_parameters
from passes.partitioning.source_plan import create_source_plan
from patterns import Editor
from patterns.graph.annotations import SOURCE_OPSET
from targets import Target


class Check(NamedTuple):
    """The predicted placement of an unmodified model by the vendor's tool, with notes."""

    survey: Survey
    notes: list[str]

    def _repr_html_(self) -> str:
        return markup.render_fragment(page.render_check(self.survey, self.notes))


@dataclass(frozen=True)
class Comparison:
    """The placement of one model before and after compilation, by target label."""

    before: dict[str, Survey]
    after: dict[str, Survey]
    dequantized: Collection[str] = ()  # the targets that needed `--dequantize`

    def rows(self) -> list[list[str]]:
        """Return a header row, then a row of metrics for each target."""
        metrics = {name: (format_metrics(self.before[name]), format_metrics(self.after[name])) for name in self.after}
        labels = dict.fromkeys(label for _, after_metrics in metrics.values() for label in after_metrics)
        return [["target", *labels]] + [
            [
                name + " with --dequantize" * (name in self.dequantized),
                *(
                    f"{before_metrics[label]} -> {after_metrics[label]}" if label in after_metrics else ""
                    for label in labels
                ),
            ]
            for name, (before_metrics, after_metrics) in metrics.items()
        ]

    def _repr_html_(self) -> str:
        header, *rows = self.rows()
        return markup.render_fragment(markup.render_table(header, rows))


def check_model(model: ModelLike, target: str | Target = "tidl", **options: Any) -> Check:
    """Return the placement of the unmodified `model` on `target`. `options` are the fields of `Options`."""
    parsed_options = Options(**options)
    report = create_check_report(model, parsed_options.resolve_target(target), parsed_options)
    assert report.before is not None
    return Check(report.before, report.notes)


def create_check_report(model: ModelLike, target: Target, options: Options) -> PartialReport:
    """Return the report on the unmodified `model`. Its `error` is set if it does not meet `options.require_offload`."""
    prepared, notes, node_count = canonicalize_source(model, target, options)
    provenance = Provenance.capture(model, options, get_weight_files(prepared))
    opset, max_opset = SOURCE_OPSET.get(prepared) or 0, target.newest_opset or target.opset
    plan = create_source_plan(prepared, target)
    failure = find_offload_failure(plan)
    if max_opset and opset > max_opset:
        incompatibility = f"The model is at opset {opset}, and {target.name} loads at most {max_opset}"
        notes.append(f"{incompatibility}. Compiling converts it.")
        failure = failure or f"--require-offload is not met. {incompatibility}"
    survey = Survey.from_plan(plan, prepared.graph, target, node_count)
    return PartialReport("check", target, provenance, failure * options.require_offload, survey, notes=notes)


def compare_targets(model: ModelLike, targets: Iterable[str | Target], **options: Any) -> Comparison:
    """Compile `model` for each of `targets`, without verification, and return the placements."""
    options, reports, dequantized = {"verify": False} | options, [], set()
    for target in targets:
        try:
            reports.append(compile_model(model, target, **options).report)
        except QuantizedModelError:
            reports.append(compile_model(model, target, **options | {"dequantize": True}).report)
            dequantized.add(reports[-1].label)
    return Comparison(
        {report.label: report.before for report in reports},
        {report.label: report.after for report in reports},
        dequantized,
    )


def canonicalize_source(model: ModelLike, target: Target, options: Options) -> tuple[ir.Model, list[str], int]:
    """Return a canonicalized copy of `model`, the import notes, and the node count of the source."""
    prepared, notes, _ = prepare_model(model, target, options)
    node_count = len(prepared.graph)
    mark_missing_parameters(prepared.graph, target)
    normalise.run(PassContext(Editor(prepared)))
    return prepared, notes, node_count
