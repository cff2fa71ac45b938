"""Text formatting shared by the terminal summary and the HTML report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from compiler.verification.comparison import Verification
from targets import Target
from targets.limits import Constraint

if TYPE_CHECKING:
    from compiler.reporting.survey import HostNode, Survey


def escape_unprintable(text: object) -> str:
    """Return `text` with its control characters replaced by escape sequences."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in str(text)
    )


def format_duration(microseconds: float) -> str:
    if microseconds < 999:
        return f"{microseconds:.3g} µs"
    decimals = 2 if microseconds < 1e5 else 0
    return f"{microseconds / 1e3:,.{decimals}f} ms"


def format_target_label(name: str, variant: str) -> str:
    return name + f" ({variant})" * bool(variant)


def format_metrics(survey: Survey) -> dict[str, str]:
    """Return the node counts and the estimated latency of `survey`, by label."""
    if survey.estimate is None:
        return {"nodes": str(survey.nodes)}
    return {
        "nodes": str(survey.nodes),
        "host nodes": str(len(survey.host_nodes)),
        "subgraphs": str(survey.subgraphs),
        "estimated latency": format_duration(survey.estimate.microseconds),
    }


def format_verification(verification: Verification) -> str:
    """Return the status of `verification` with its errors or its cause, in one line."""
    if verification.status != "verified":
        return f"{'Mismatch' if verification.status == 'mismatch' else 'Not verified'}: {verification.detail}"
    errors = (
        f"output error {verification.output_error:.1e}, "
        f"worst of {verification.tensors} tensors {verification.inner_error:.1e}"
    )
    return f"Verified in float, not quantized: {errors}" + f" ({verification.detail})" * bool(verification.detail)


def group_host_nodes(nodes: Iterable[HostNode]) -> list[list[HostNode]]:
    """Return `nodes` grouped by operator type, rejection reason and suggested fix."""
    groups: dict[tuple[str, ...], list[HostNode]] = {}
    for node in nodes:
        groups.setdefault((node.op, node.reason, node.remedy), []).append(node)
    return list(groups.values())


def format_constraint_rows(target: Target) -> list[tuple[str, str]]:
    """Return the operator support table of `target` as (operator type, constraints) rows."""
    rows: dict[str, Sequence[Constraint[Any]]] = {"every tensor": target.every_tensor, "every node": target.every_node}
    rows = {name: constraints for name, constraints in rows.items() if constraints} | dict(
        sorted((target.ops or {}).items())
    )
    return [(name, "; ".join(constraint.text for constraint in constraints)) for name, constraints in rows.items()]
