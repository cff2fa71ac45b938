"""Finds the rewrite that broke a model, by replaying the compilation with a bounded number of rewrites."""

import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from compiler.options import Options
from compiler.pass_manager import PassManager
from passes import Pass, Spell
from patterns import Editor
from patterns.graph.editor import OutOfFuel, RewriteRecord


def find_first_failing_rewrite(
    rewrite_log: Sequence[RewriteRecord],
    load_initial_model: Callable[[], ir.Model],
    passes: Sequence[Pass],
    options: Options,
    is_mismatch: Callable[[ir.Model, Editor], bool],
) -> RewriteRecord:
    """Return the first entry of `rewrite_log` after which `is_mismatch(model, editor)` holds."""
    replay_options = replace(options, dump_passes=None, progress=lambda step: None)

    def is_mismatch_after(rewrite_count: int) -> bool:
        options.progress(f"bisecting, at rewrite {rewrite_count} of {len(rewrite_log)}")
        manager = PassManager(load_initial_model(), passes, replay_options, fuel=rewrite_count)
        with suppress(OutOfFuel):
            list(manager)
        return is_mismatch(Spell("onnx")(manager.editor.model).model, manager.editor)

    return rewrite_log[bisect.bisect_left(range(1, len(rewrite_log)), True, key=is_mismatch_after)]
