"""Runs the passes one at a time, and yields the diff of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from compiler.files.reading import ModelLike
from compiler.options import Options
from compiler.pass_manager import PassManager
from compiler.preparing.prepare import prepare_initial_model
from compiler.reporting.formatting import escape_unprintable
from compiler.reporting.html import markup, page
from passes.base import copy_model
from patterns import Op
from patterns.graph.views import is_constant
from targets import Target


@dataclass(frozen=True, repr=False)
class Step:
    """One pass and the model after it. `str` and notebooks display the diff."""

    name: str
    model: ir.Model
    rules: dict[str, int]  # the number of rewrites by rule name
    removed: list[str]  # one line per node; a modified node is in both lists
    added: list[str]

    def __repr__(self) -> str:
        rewrites = ", ".join(f"{name} x{count}" for name, count in self.rules.items())
        return f"{self.name}: -{len(self.removed)} +{len(self.added)} nodes" + f" ({rewrites})" * bool(rewrites)

    def __str__(self) -> str:
        lines = [repr(self), *(f"- {line}" for line in self.removed), *(f"+ {line}" for line in self.added)]
        return "\n".join(map(escape_unprintable, lines))

    def _repr_html_(self) -> str:
        return markup.render_fragment(page.render_diff(repr(self), self.removed, self.added))


def step_through(model: ModelLike, target: str | Target = "tidl", **options: Any) -> Iterator[Step]:
    """Yield a `Step` with a copy of the model after each pass of `compile_model`, without verification."""
    parsed_options = Options(**options)
    resolved_target = parsed_options.resolve_target(target)
    prepared = prepare_initial_model(model, resolved_target, parsed_options).model
    previous_lines = _format_nodes(prepared)
    for record in PassManager(prepared, parsed_options.build_pipeline(resolved_target), parsed_options):
        current_lines = _format_nodes(prepared)
        rules = {rule.name: rule.count for rule in record.rules if rule.count and rule.name != record.name}
        removed, added = (
            [line for line in previous_lines if line not in current_lines],
            [line for line in current_lines if line not in previous_lines],
        )
        yield Step(record.name, copy_model(prepared), rules, removed, added)
        previous_lines = current_lines


def _format_nodes(model: ir.Model) -> dict[str, None]:
    """Return one line per node of `model`, as an ordered set."""
    return dict.fromkeys(
        f"{', '.join(tensor.name for tensor in op.outputs)} = {op.type}("
        f"{', '.join('const' if is_constant(tensor.value) else tensor.name for tensor in op.inputs)})"
        for op in map(Op, model.graph)
    )
