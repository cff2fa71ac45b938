"""Explains the placement of one node."""

from collections.abc import Iterator, Sequence
from typing import Any

from compiler.driver import compile_model
from compiler.files.reading import ModelLike
from compiler.inspection.check import canonicalize_source
from compiler.options import Options
from compiler.preparing.cutting import find_nodes
from compiler.reporting.report import Report
from compiler.reporting.survey import format_shape
from compiler.suggestions import format_list
from passes import Legalize
from passes.context import PassContext
from passes.legalization.planner import Planner
from passes.partitioning.source_plan import create_source_plan
from patterns import Op, RuleSet
from patterns.graph.editor import Editor
from patterns.matcher import Matcher
from targets import ExecutionPlan, Target


def explain_node(model: ModelLike, name: str, target: str | Target = "tidl", **options: Any) -> list[str]:
    """Return lines on the placement, constraints, lowerings and compiled form of the node `name`.

    `name` may also be that of one of the node's outputs, or several names separated by commas.
    """
    return explain_nodes(model, [name], target, **options)


def explain_nodes(model: ModelLike, names: Sequence[str], target: str | Target, **options: Any) -> list[str]:
    """Return the lines of `explain_node` for each of `names`. The model is compiled once."""
    parsed_options = Options(**options)
    variant = parsed_options.resolve_target(target)
    prepared = canonicalize_source(model, variant, parsed_options)[0]
    nodes, legalize = dict.fromkeys(find_nodes(prepared.graph, names)), Legalize(variant, parsed_options.rules)
    planner, plan = (
        legalize.get_planner(PassContext(Editor(prepared, approximate=True))),
        create_source_plan(prepared, variant),
    )
    report = compile_model(model, variant, **options | {"verify": False, "require_offload": False}).report
    lines = []
    for op in map(Op, nodes):
        shapes = [", ".join(format_shape(tensor.value) for tensor in tensors) for tensors in (op.inputs, op.outputs)]
        lines += [
            f"{op}: {shapes[0]} -> {shapes[1]}",
            f"Before compilation, on {variant.name}: {_describe_placement(op, plan)}.",
            *_describe_constraints(op, variant),
            *(_describe_lowerings(op, legalize.rules, planner) if planner.find_rejection_reason(op) else ()),
            *_describe_compiled_nodes(op.name, report),
        ]
    return lines


def _describe_placement(op: Op, plan: ExecutionPlan) -> str:
    group = next((group for group in plan.groups if op.name in group.nodes), None)
    if group is None:
        return "a constant, which the vendor's tool folds" if op.output.is_constant else "supported"
    if group.host_fallback:
        return f"on the host: {group.host_fallback.detail}"
    return f"supported, in a {group.kind} fusion group" if len(group.nodes) > 1 else "supported"


def _describe_constraints(op: Op, target: Target) -> Iterator[str]:
    """Yield whether `op` meets each constraint of `target`.

    A constraint may assume the preceding ones, such as the rank. After a failure, one that raises is omitted.
    """
    has_failed = False
    for constraint in (target.ops or {}).get(op.type, ()):
        try:
            rejection_reason = constraint.find_rejection_reason(op)
        except (ValueError, IndexError, TypeError):
            if has_failed:
                continue
            raise
        has_failed = has_failed or bool(rejection_reason)
        yield f"  fails  {rejection_reason}" if rejection_reason else f"  meets  {constraint.text}"


def _describe_lowerings(op: Op, lowerings: RuleSet, planner: Planner) -> Iterator[str]:
    """Yield the outcome of each of `lowerings` whose root operator is that of `op`."""
    rules = [rule for rule in lowerings if op.type in rule.roots]
    yield "Lowerings:" if rules else f"There is no lowering for {op.type}."
    for rule in rules:
        matcher = Matcher(op.node)
        if candidate := rule.propose(planner.editor, matcher):
            unsupported = next(
                (new for new in candidate.builder.nodes if planner.estimate_cost([new]) == float("inf")), None
            )
            is_legal = planner.estimate_cost(candidate.builder.nodes) < float("inf")
            failure = (
                f"its {unsupported.op_type} is unsupported: {planner.find_rejection_reason(Op(unsupported))}"
                if unsupported
                else "the result is unsupported"
            )
            candidate.discard()
            success = "the result is supported" + ", with --approximate" * rule.approximate
            yield f"  {rule.name}: {success if is_legal else failure}"
        else:
            yield f"  {rule.name}: does not apply: {matcher.reason}"


def _describe_compiled_nodes(name: str, report: Report) -> Iterator[str]:
    """Yield the rules that rewrote the source node `name`, and the placement of the nodes derived from it."""
    rules = [rule.name for record in report.passes for rule in record.rules if name in rule.sources]
    derived_nodes = {node.name: node for node in report.after.graph if name in (node.name, node.origin)}
    host_nodes = [node for node in report.after.host_nodes if node.name in derived_nodes]
    if rules:
        yield f"Rewritten by {', '.join(dict.fromkeys(rules))}."
    for node in host_nodes:
        yield f"After compilation, {node.op} {node.name} is on the host: {node.reason}. {node.remedy}"
    if derived_nodes and not host_nodes:
        op_types = [node.op for node in derived_nodes.values()]
        yield f"After compilation, it is supported as {format_list(op_types, 8)}."
    elif not derived_nodes:
        yield "After compilation, it is removed or fused into another node."
