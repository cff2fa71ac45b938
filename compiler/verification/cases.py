"""Runs the source model on nominal and edge-case inputs, to obtain the values that the compiled model must match."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.verification.domains import has_data_dependent_cost, infer_input_domains
from compiler.verification.inputs import Distribution, generate_feeds, redraw_feeds
from compiler.verification.sessions import create_session
from patterns.semantics.runtime import NotRunnable, Session

_MAX_NOMINAL_CASES = 2
_MAX_EDGE_CASE_BYTES = 64 << 20  # of compared tensors, over all edge cases but the first
_EDGE_DISTRIBUTIONS = (
    Distribution.LARGE,
    Distribution.ZEROS,
    Distribution.VERY_LARGE,
    Distribution.SMALL_INTEGERS,
    Distribution.SMALL,
)


@dataclass(frozen=True)
class Case:
    """One set of inputs, and the source's tensors for it by name."""

    feeds: dict[str, Any]
    source_values: dict[str, Any]
    distribution: Distribution | None  # None for a calibration sample

    @property
    def is_edge_case(self) -> bool:
        return self.distribution in _EDGE_DISTRIBUTIONS

    @property
    def description(self) -> str:
        return self.distribution.value if self.distribution else "a calibration sample"


def run_source_cases(
    source: ir.Model, compiled: ir.Model, names: Collection[str], samples: Iterable[dict[str, Any]] | None
) -> list[Case]:
    """Return nominal cases, from `samples` if given, then edge cases. Raise `NotRunnable` if no nominal case runs."""
    session = create_session(source, read={*names, *_find_float16_casts(source)})
    nominal = None if samples else Distribution.NOMINAL
    cases = _run_nominal_cases(session, samples or generate_feeds(compiled, source=source), nominal)
    domains = infer_input_domains(source, compiled)

    def run_redrawn(template: Case, distribution: Distribution) -> Case:
        feeds = redraw_feeds(template.feeds, domains, distribution)
        return Case(feeds, session.run(feeds), distribution)

    for index, case in enumerate(cases):
        if not samples and any(map(has_nan, case.source_values.values())):  # NaN would hide a wrong rule after it
            with suppress(NotRunnable):
                replacement = run_redrawn(case, Distribution.UNIT_INTERVAL)
                cases[index] = case if any(map(has_nan, replacement.source_values.values())) else replacement
    if has_data_dependent_cost(compiled):
        return cases
    case_bytes = sum(getattr(array, "nbytes", 0) for array in cases[0].source_values.values())
    for distribution in _EDGE_DISTRIBUTIONS[: 1 + _MAX_EDGE_CASE_BYTES // max(case_bytes, 1)]:
        with suppress(NotRunnable):  # the source may reject such inputs
            cases.append(run_redrawn(cases[0], distribution))
    return cases


def has_nan(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and bool(np.isnan(array.max(initial=0)))


def _find_float16_casts(model: ir.Model) -> list[str]:
    """Return the results of the Casts to float16. Unless they are outputs, ONNX Runtime may skip their rounding."""
    casts = (node for node in model.graph if node.op_type == "Cast")
    return [cast.outputs[0].name or "" for cast in casts if cast.attributes.get_int("to") == ir.DataType.FLOAT16]


def _run_nominal_cases(
    session: Session, candidates: Iterable[dict[str, Any]], distribution: Distribution | None
) -> list[Case]:
    cases, errors = [], []
    for feeds in candidates:
        try:
            cases.append(Case(feeds, session.run(feeds), distribution))
        except NotRunnable as error:
            errors.append(error)
        if len(cases) == _MAX_NOMINAL_CASES:
            break
    if not cases:
        raise errors[0]
    return cases
