"""The reports of commands that produce no compiled model: `check`, and a compilation that fails early."""

from dataclasses import dataclass, field
from typing import Any

from compiler.reporting import schema
from compiler.reporting.document import ReportDocument
from compiler.reporting.formatting import format_target_label
from compiler.reporting.html import markup, page
from compiler.reporting.provenance import Provenance
from compiler.reporting.survey import Survey
from targets import Target


@dataclass(frozen=True)
class PartialReport(ReportDocument):
    """The placement on one target, as far as it is known. Its JSON has the keys of `Report`."""

    command: str
    target: Target
    provenance: Provenance
    error: str = ""
    before: Survey | None = None
    after: Survey | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The target name with its variant."""
        return format_target_label(self.target.name, self.target.variant)

    def to_dict(self) -> dict[str, Any]:
        return schema.serialize_partial_report(self)

    def to_html(self, title: str = "Model") -> str:
        return markup.render_document(f"{title} for {self.target.name}", page.render_partial_report(self, title))


@dataclass(frozen=True)
class ComparisonReport(ReportDocument):
    """The result of `check` for several targets."""

    reports: list[PartialReport]
    table: list[list[str]]  # the header, then one row per target

    def to_dict(self) -> dict[str, Any]:
        return schema.serialize_comparison_report(self)

    def to_html(self, title: str = "Model") -> str:
        header, *rows = self.table
        sections = (page.render_partial_report(report, title) for report in self.reports)
        return markup.render_document(title, [markup.render_table(header, rows), sections])
