"""The base class of reports, which selects the file format."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from compiler.files.writing import write_file
from patterns import InputError


class ReportDocument(ABC):
    """A report that can be written as JSON or HTML."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON report."""

    @abstractmethod
    def to_html(self, title: str = "Model") -> str:
        """Return the HTML report: one page without scripts or external resources."""

    def save(self, path: str | os.PathLike[str], title: str = "Model") -> None:
        """Write the report to `path`, as JSON or HTML according to its extension."""
        write_file(path, json.dumps(self.to_dict(), indent=1) + "\n" if is_json_path(path) else self.to_html(title))


def is_json_path(path: str | os.PathLike[str]) -> bool:
    """Return whether the report `path` is JSON rather than HTML. Raise `InputError` for any other extension."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".html", ".htm"):
        raise InputError(f"unknown report format: the extension of {path} must be .json or .html")
    return suffix == ".json"
