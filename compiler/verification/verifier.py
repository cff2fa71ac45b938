"""The verification stage of a compilation: compare with the source, and bisect on a mismatch."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from compiler.files.reading import ModelLike
from compiler.options import Options
from compiler.preparing.prepare import prepare_initial_model, prepare_model
from compiler.verification.bisection import find_first_failing_rewrite
from compiler.verification.comparison import Verification, compare_models
from compiler.verification.tolerances import find_approximated_nodes
from passes import normalise
from patterns import CompileError, Editor
from targets import Target


class VerificationError(CompileError):
    """The compiled model does not compute what its source does."""


def verify_compilation(
    model: ModelLike,
    editor: Editor,
    target: Target,
    options: Options,
    samples: Iterable[dict[str, Any]] | None,
    source_bytes: int,
) -> Verification:
    """Compare `editor.model` with its source `model`. Raise `VerificationError`, naming the rule, on a mismatch.

    `samples` are calibration inputs, if any. `source_bytes` is the peak activation memory of the source.
    """
    if not options.verify:
        return Verification("skipped", "as asked")
    options.progress("verifying")
    source = prepare_model(model, target, options).model

    def compare_with_source(compiled: ir.Model, editor: Editor) -> Verification:
        approximated = find_approximated_nodes(editor.rewrite_log)
        return compare_models(
            source, compiled, samples=samples, approximated_nodes=approximated, source_bytes=source_bytes
        )

    result = compare_with_source(editor.model, editor)
    if result.status != "mismatch":
        return result
    failing = find_first_failing_rewrite(
        editor.rewrite_log,
        lambda: prepare_initial_model(model, target, options).model,
        options.build_pipeline(target),
        options,
        lambda partial, replay_editor: compare_with_source(partial, replay_editor).status == "mismatch",
    )
    if failing.rule == normalise.name:
        suggested_fix = "Compile without --simplify" if options.simplify else "Try an export at another opset"
    else:
        suggested_fix = f"Compile with --skip {failing.rule}"
    location = f" at {failing.sources[-1]}" if failing.sources else ""
    raise VerificationError(
        f"verification failed: {result.detail}. The fault comes from {failing.rule}{location}. {suggested_fix}"
    )
