"""Runs passes in order, and records the rewrites and duration of each."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter

import onnx_ir as ir

from compiler.files.writing import write_model
from compiler.options import Options
from compiler.preparing.cutting import find_nodes
from compiler.reporting.report import PassRecord, RuleRecord
from compiler.suggestions import create_unknown_name_error
from passes import Pass, normalise
from passes.context import PassContext
from passes.pipeline import CALIBRATED_PASSES
from patterns import Editor, InputError, Rule
from patterns.graph.annotations import FREEZE_REASON, FreezeReason


class PassManager(Iterator[PassRecord]):
    """Modifies `model` in place. Each iteration runs the next pass and returns its record."""

    def __init__(self, model: ir.Model, passes: Sequence[Pass], options: Options, fuel: int | None = None) -> None:
        if options.skip:
            _validate_skipped_names(options, [*passes, *CALIBRATED_PASSES])
        self._pending = deque(
            (index, compiler_pass)
            for index, compiler_pass in enumerate(passes)
            if compiler_pass.name not in options.skip
        )
        self._indices = {compiler_pass.name: index for index, compiler_pass in enumerate(passes)}
        self.editor = Editor(model, frozenset(options.skip), options.approximate, fuel)
        self.context = PassContext(self.editor, has_calibration_samples=options.calibrate is not None)
        self.records: list[PassRecord] = []
        self._options = options

    def __next__(self) -> PassRecord:
        if not self._pending:
            raise StopIteration
        (index, compiler_pass), editor = self._pending.popleft(), self.editor
        self._options.progress(compiler_pass.name)
        first_rewrite, start_time = len(editor.rewrite_log), perf_counter()
        editor.seconds.clear()
        compiler_pass.run(self.context)
        seconds = perf_counter() - start_time
        if compiler_pass is normalise:
            for node in editor.model.graph if self._options.unlowered_nodes else ():
                if node.name in self._options.unlowered_nodes:
                    FREEZE_REASON.set(node, FreezeReason.UNPROFITABLE)
            for node in find_nodes(editor.model.graph, self._options.keep_on_host):
                FREEZE_REASON.set(node, FreezeReason.KEPT_ON_HOST)
        if self._options.dump_passes:
            write_model(editor.model, Path(self._options.dump_passes) / f"{index:02}-{compiler_pass.name}.onnx")
        self.records.append(
            PassRecord(
                compiler_pass.name,
                seconds,
                len(editor.model.graph),
                self._create_rule_records(compiler_pass, first_rewrite),
            )
        )
        return self.records[-1]

    def run_passes_before(self, name: str) -> None:
        """Run the pending passes that precede the pass `name`."""
        while self._pending and self._pending[0][0] < self._indices[name]:
            next(self)

    def run_additional_pass(self, compiler_pass: Pass) -> None:
        """Run `compiler_pass`, which is not in the pipeline, before the pending passes."""
        self._pending.appendleft((self._pending[0][0], compiler_pass))
        next(self)

    def run_remaining_passes(self) -> None:
        while self._pending:
            next(self)

    def _create_rule_records(self, compiler_pass: Pass, first_rewrite: int) -> list[RuleRecord]:
        """Return a record for each rule that `compiler_pass` tried, from the log index `first_rewrite` on."""
        rewrites = self.editor.rewrite_log[first_rewrite:]
        counts = Counter(rewrite.rule for rewrite in rewrites)
        records = {
            name: RuleRecord(name, counts[name], self.editor.seconds[name]) for name in [*counts, *self.editor.seconds]
        }
        for rewrite in rewrites:
            records[rewrite.rule].sources += rewrite.sources
            records[rewrite.rule].approximate = rewrite.approximate
        owners: list[Pass | Rule] = [compiler_pass, *compiler_pass.rules]
        for owner in owners:
            if owner.name in records:
                records[owner.name].summary = owner.summary
        return list(records.values())


def _validate_skipped_names(options: Options, passes: Sequence[Pass]) -> None:
    known = {compiler_pass.name for compiler_pass in passes} | {
        rule.name for compiler_pass in passes for rule in compiler_pass.rules
    }
    for name in options.skip:
        if name not in known:
            raise create_unknown_name_error("pass or rule", name, sorted(known))
    if normalise.name in options.skip:
        raise InputError("normalise cannot be skipped: every other pass requires the canonical form")
