"""Collects the parts of a `Report` while a compilation runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from compiler.analysis.ports import describe_inputs, describe_outputs
from compiler.analysis.retraining import suggest_retraining
from compiler.analysis.static_stages import describe_static_stages
from compiler.analysis.suggested_fixes import suggest_fixes
from compiler.files.manifest import Port
from compiler.files.reading import ModelLike, get_weight_files
from compiler.options import Options
from compiler.pass_manager import PassManager
from compiler.quantization.precision import Precision
from compiler.reporting.notes import collect_notes, explain_unmatched_rules
from compiler.reporting.provenance import Provenance, strip_directories
from compiler.reporting.report import Report
from compiler.reporting.survey import Survey
from compiler.requirements import find_accuracy_failure
from compiler.verification.comparison import Verification
from compiler.verification.verifier import VerificationError
from passes.legalization.legalize import get_output_opset
from passes.partitioning.dynamic_shapes import find_dynamic_origins
from passes.partitioning.source_plan import create_source_plan
from patterns import CompileError
from targets import ExecutionPlan, Target


class ReportBuilder:
    """Each `describe_` method reads the manager's model in its current state, so the driver calls them in order."""

    def __init__(
        self, source: ModelLike, manager: PassManager, target: Target, options: Options, notes: list[str]
    ) -> None:
        self._manager, self._target, self._options, self._notes = manager, target, options, notes
        self._model = manager.editor.model
        self._source_node_count = len(self._model.graph)
        self._source_names = {value.name for node in self._model.graph for value in node.outputs}
        self._provenance = Provenance.capture(source, options, get_weight_files(self._model))
        self._after: Survey | None = None
        self._stage_notes: list[str] = []

    def describe_source(self) -> None:
        """Record the interface and placement of the canonicalized source model."""
        self._inputs, self._outputs = describe_inputs(self._model), describe_outputs(self._model)
        plan = create_source_plan(self._model, self._target)
        self.before = Survey.from_plan(plan, self._model.graph, self._target, self._source_node_count)

    def describe_static_stages(self) -> None:
        """Record how to compile the static stages of the model. Call it while tensors have their source names."""
        if self._target.is_accelerator:
            self._stage_notes = describe_static_stages(self._model.graph, self._source_names)

    def describe_user_rules(self) -> None:
        """Record why any of the user's rules did not fire."""
        self._notes += explain_unmatched_rules(self._manager.editor, self._options.rules)

    def describe_plan(self, plan: ExecutionPlan) -> None:
        """Record the final `plan`, before opset conversion: cost models read the canonical form."""
        graph, fixes = self._model.graph, suggest_fixes(self._model, plan, self._target, self._options)
        self._after = Survey.from_plan(plan, graph, self._target, len(graph), fixes)
        if self._stage_notes and find_dynamic_origins(graph):  # a later pass may have made the shapes static
            self._notes += self._stage_notes
        self._suggestions = suggest_retraining(graph, plan, self._target) if self._target.is_accelerator else []

    def build_report(self, verification: Verification, precision: Precision) -> Report:
        """Return the report of a successful compilation. The model is at its final opset."""
        notes = collect_notes(self._manager.editor, precision, self._target, self._options)
        return self._create_report(verification, precision, notes, self._model.opset_imports[""])

    @contextmanager
    def attach_on_failure(self, precision: Precision) -> Iterator[None]:
        """Set the `report` attribute of a `CompileError` from the block to the report of the stages that ran."""
        try:
            yield
        except CompileError as error:
            if self._after is None:
                self.describe_plan(precision.plan)
            is_mismatch = isinstance(error, VerificationError)
            verification = Verification("mismatch" if is_mismatch else "skipped", "the compilation failed")
            notes, opset = list(precision.plan.limit_violations), get_output_opset(self._target, self._model)
            report = self._create_report(verification, precision, notes, opset)
            vars(error)["report"] = replace(report, error=str(error))
            raise

    def _create_report(self, verification: Verification, precision: Precision, notes: list[str], opset: int) -> Report:
        assert self._after is not None
        return Report(
            target=self._target.name,
            variant=self._target.variant,
            evidence=self._target.evidence,
            opset=opset,
            before=self.before,
            after=self._after,
            passes=self._manager.records,
            verification=verification,
            notes=[strip_directories(note, self._provenance.paths) for note in (*self._notes, *notes)],
            advice=self._suggestions,
            precision=precision,
            provenance=self._provenance,
            inputs=self._inputs,
            outputs=[
                Port.from_value(value).copy_description(port)
                for value, port in zip(self._model.graph.outputs, self._outputs)
            ],
            accuracy_failure=find_accuracy_failure(precision, self._target, self._options),
        )


def get_failure_report(error: CompileError) -> Report | None:
    """Return the report that `ReportBuilder.attach_on_failure` attached to `error`, if any."""
    return vars(error).get("report")
