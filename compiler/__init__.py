"""The driver: reading and writing, the pass manager, verification, reports and the command line."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compiler.build.builder import build_model
    from compiler.build.errors import BuildError
    from compiler.build.result import Build
    from compiler.driver import compile_model
    from compiler.files.rules import load_rules
    from compiler.inspection.check import Check, Comparison, check_model, compare_targets
    from compiler.inspection.explain import explain_node
    from compiler.inspection.steps import Step, step_through
    from compiler.options import Options
    from compiler.reporting.report import Report
    from compiler.reporting.survey import Survey
    from compiler.result import Result
    from compiler.run import Run, run_model
    from compiler.verification.verifier import VerificationError
    from patterns import CompileError, InputError

__all__ = [
    "Build",
    "BuildError",
    "Check",
    "Comparison",
    "CompileError",
    "InputError",
    "Options",
    "Report",
    "Result",
    "Run",
    "Step",
    "Survey",
    "VerificationError",
    "build_model",
    "check_model",
    "compare_targets",
    "compile_model",
    "explain_node",
    "load_rules",
    "run_model",
    "step_through",
]

# Imported on first use, so that the command line can configure the interpreter before onnx-ir is imported.
_DEFINING_MODULES = {
    "build_model": "compiler.build.builder",
    "BuildError": "compiler.build.errors",
    "Build": "compiler.build.result",
    "compile_model": "compiler.driver",
    "load_rules": "compiler.files.rules",
    "Check": "compiler.inspection.check",
    "Comparison": "compiler.inspection.check",
    "check_model": "compiler.inspection.check",
    "compare_targets": "compiler.inspection.check",
    "explain_node": "compiler.inspection.explain",
    "Step": "compiler.inspection.steps",
    "step_through": "compiler.inspection.steps",
    "Options": "compiler.options",
    "Report": "compiler.reporting.report",
    "Survey": "compiler.reporting.survey",
    "Result": "compiler.result",
    "Run": "compiler.run",
    "run_model": "compiler.run",
    "VerificationError": "compiler.verification.verifier",
    "CompileError": "patterns",
    "InputError": "patterns",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would otherwise accept any name

    def __getattr__(name: str) -> object:
        if name not in _DEFINING_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)
