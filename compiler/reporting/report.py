"""The data of a compilation report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from compiler.analysis.retraining import RetrainingSuggestion
from compiler.files.manifest import Port
from compiler.quantization.precision import Precision
from compiler.reporting.build_report import BuildReport
from compiler.reporting.document import ReportDocument
from compiler.reporting.formatting import format_target_label
from compiler.reporting.html import markup, page
from compiler.reporting.provenance import Provenance
from compiler.reporting.schema import serialize_report
from compiler.reporting.survey import Survey
from compiler.verification.comparison import Verification


@dataclass
class RuleRecord:
    """The rewrite count, source nodes and matching time of one rule in one pass."""

    name: str
    count: int
    seconds: float
    sources: list[str] = field(default_factory=list)
    approximate: bool = False
    summary: str = ""


@dataclass
class PassRecord:
    """The duration and the rewrites of one pass."""

    name: str
    seconds: float
    nodes: int  # after the pass
    rules: list[RuleRecord]


@dataclass(repr=False)
class Report(ReportDocument):
    """The results of one compilation. A notebook displays it as the HTML report."""

    target: str
    variant: str  # the device and SDK, if the target has several
    evidence: str  # the source of the operator support data
    opset: int
    before: Survey
    after: Survey
    passes: list[PassRecord]
    verification: Verification
    notes: list[str]
    advice: list[RetrainingSuggestion]
    precision: Precision
    provenance: Provenance
    inputs: list[Port]
    outputs: list[Port]
    accuracy_failure: str = ""  # why the predicted accuracy is below the requested one
    error: str = ""  # why the compilation failed and produced no model
    build: BuildReport | None = None  # set by `build_model`

    @property
    def failures(self) -> list[str]:
        """The error, and a missed accuracy, which is an error only with `require_accuracy`."""
        return [failure for failure in dict.fromkeys([self.error, self.accuracy_failure]) if failure]

    @property
    def label(self) -> str:
        """The target name with its variant."""
        return format_target_label(self.target, self.variant)

    def count_rewrites(self, *pass_names: str) -> Counter[str]:
        """Return the number of rewrites by rule name, in the passes `pass_names` or in all passes."""
        counts: Counter[str] = Counter()
        for record in self.passes:
            if not pass_names or record.name in pass_names:
                counts.update({rule.name: rule.count for rule in record.rules if rule.count})
        return counts

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON report."""
        return serialize_report(self)

    def to_html(self, title: str = "Model") -> str:
        """Return the HTML report: one page without scripts or external resources."""
        return markup.render_document(f"{title} for {self.target}", page.render_report(self, title))

    def __repr__(self) -> str:
        return f"<Report for {self.target}: {self.before} -> {self.after}, {self.verification.status}>"

    def _repr_html_(self) -> str:
        return markup.render_fragment(page.render_report(self, "Model"))
