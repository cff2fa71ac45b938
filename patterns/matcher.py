"""Enumerates the matches of a pattern at a node, and records why the closest attempt failed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from patterns.errors import MatchFailure
from patterns.expression import Call, Capture, Either, Near, Pattern, get_alternatives
from patterns.graph.ir_compat import count_uses
from patterns.graph.views import Op, get_array, get_qualified_op_type, is_constant
from patterns.semantics.schemas import COMMUTATIVE

# A capture's name maps to its value, and a `Call` to its node.
Bindings: TypeAlias = dict[Any, Any]
# The operator types of a node and of its inputs' producers, which rule out most patterns without matching.
DispatchKey: TypeAlias = tuple[str, ...]

_CONSTANT = "constant"


def get_dispatch_key(node: ir.Node) -> DispatchKey:
    return get_qualified_op_type(node), *[_get_producer_type(value) for value in node.inputs[:3]]


def _get_producer_type(value: ir.Value | None) -> str:
    """Return the operator type that produces `value`, `_CONSTANT` for a constant, or "" if there is no producer."""
    if value is None:
        return ""
    if is_constant(value):
        return _CONSTANT
    producer = value.producer()
    return "" if producer is None else get_qualified_op_type(producer)


def can_match(pattern: Pattern, key: DispatchKey) -> bool:
    """Return whether `pattern` can match a node with the dispatch key `key`."""
    op_type, *producer_types = key
    orders = (
        [producer_types, producer_types[::-1]]
        if op_type in COMMUTATIVE and len(producer_types) == 2
        else [producer_types]
    )
    return any(
        isinstance(call, Call) and op_type in call.types and all(map(_can_match_operand, call.operands, order))
        for call in get_alternatives(pattern)
        for order in orders
    )


def _can_match_operand(pattern: Pattern, producer_type: str) -> bool:
    """Return whether `pattern` can match an input whose dispatch key entry is `producer_type`."""
    if isinstance(pattern, Either):
        return any(_can_match_operand(option, producer_type) for option in pattern.options)
    if isinstance(pattern, Call):
        return producer_type in pattern.types
    return producer_type == _CONSTANT or (isinstance(pattern, Capture) and (pattern.optional or not pattern.constant))


def get_matched_nodes(bindings: Bindings) -> list[ir.Node]:
    return list(dict.fromkeys(node for key, node in bindings.items() if isinstance(key, Call)))


def match_pattern(pattern: Pattern, node: ir.Node) -> list[ir.Node]:
    """Return the nodes of the first match of `pattern` at `node`, root first, or an empty list.

    Frozen nodes match too.
    """
    match = next(Matcher(node, match_frozen=True).iterate_matches(pattern), None)
    return get_matched_nodes(match[0]) if match else []


class Matcher:
    """Matches patterns at `root`, trying every alternative and both orders of commutative operands."""

    def __init__(self, root: ir.Node, *, match_frozen: bool = False) -> None:
        self.root = root
        self.progress = -1
        self._reason: Callable[[], str] = lambda: "no match was attempted"
        self._match_frozen = match_frozen

    @property
    def reason(self) -> str:
        """The failure reason of the attempt that matched the most."""
        return self._reason()

    def record_failure(self, bindings: Bindings, reason: Callable[[], str], *, bonus: int = 0) -> None:
        """Keep `reason` if this attempt, scored as the number of `bindings` plus `bonus`, is the closest so far."""
        if len(bindings) + bonus > self.progress:
            self.progress, self._reason = len(bindings) + bonus, reason

    def iterate_matches(self, pattern: Pattern, *others: Pattern) -> Iterator[tuple[Bindings, list[ir.Node]]]:
        """Yield the bindings and root nodes of each match of `pattern`.

        The roots of `others` are searched among the consumers of the values that `pattern` captured.
        """
        for option in get_alternatives(pattern):
            assert isinstance(option, Call), "a pattern's root is an operator"
            for first in self._match_node(option, self.root, {}):
                for bindings, roots in self._match_other_roots(others, first, [self.root]):
                    if self._is_self_contained(bindings, roots):
                        yield bindings, roots

    def _match_other_roots(
        self, patterns: Sequence[Pattern], bindings: Bindings, roots: list[ir.Node]
    ) -> Iterator[tuple[Bindings, list[ir.Node]]]:
        """Yield `bindings` and `roots` extended by one further root for each of `patterns`."""
        if not patterns:
            yield bindings, roots
            return
        variables = _get_captured_variables(bindings)
        for consumer in _collect_consumers(variables, _compute_pattern_depth(patterns[0])):
            if consumer not in roots:
                for standalone in self._match_value(patterns[0], consumer.outputs[0], {}):
                    # Roots that read the same variables cannot depend on each other, so merging them makes no cycle.
                    if _get_captured_variables(standalone).keys() == variables.keys():
                        for extended in self._match_value(patterns[0], consumer.outputs[0], bindings):
                            yield from self._match_other_roots(patterns[1:], extended, [*roots, consumer])
                        break
        self.record_failure(bindings, lambda: "no other consumer of the same inputs matches the pattern")

    def _is_self_contained(self, bindings: Bindings, roots: list[ir.Node]) -> bool:
        """Return whether only matched nodes use the intermediate values in `bindings`, except those marked as
        shared.
        """
        for call, node in bindings.items():
            if isinstance(call, Call) and not call.is_shared and node not in roots:
                for value in node.outputs:
                    internal_use_count = sum(member.inputs.count(value) for member in get_matched_nodes(bindings))
                    if value.is_graph_output() or count_uses(value) > internal_use_count:
                        self.record_failure(bindings, f"{value.name} is also used outside the pattern".__str__, bonus=1)
                        return False
        return True

    def _match_value(self, pattern: Pattern, value: ir.Value | None, bindings: Bindings) -> Iterator[Bindings]:
        """Yield `bindings` extended by each match of `pattern` at `value`, which is None for an absent input."""
        if isinstance(pattern, Either):
            for option in pattern.options:
                yield from self._match_value(option, value, bindings)
        elif value is None:
            if isinstance(pattern, Capture) and pattern.optional:
                yield bindings
            else:
                self.record_failure(bindings, lambda: "an input is absent")
        elif isinstance(pattern, Call):
            producer = value.producer()
            if producer is not None and value.index() == 0 and self._is_in_scope(producer):
                yield from self._match_node(pattern, producer, bindings)
            else:
                self.record_failure(bindings, lambda: f"{value.name} is not produced by {_format_op_types(pattern)}")
        elif not is_constant(value) and (isinstance(pattern, Near) or getattr(pattern, "constant", False)):
            self.record_failure(bindings, lambda: f"{value.name} is not constant")
        elif isinstance(pattern, Near):
            if _is_near(value, pattern):
                yield bindings
            else:
                self.record_failure(
                    bindings, lambda: f"{_format_constant(value)} is not near {pattern.value:.6g}", bonus=1
                )
        elif isinstance(pattern, Capture):
            if bindings.get(pattern.name, value) is value:
                yield {**bindings, pattern.name: value}
            else:
                self.record_failure(bindings, lambda: f"{value.name} is not {bindings[pattern.name].name}")

    def _is_in_scope(self, node: ir.Node) -> bool:
        """Return whether `node` may be part of a match.

        A match lies within one graph, but a target constraint also sees the producers of an uncommitted root.
        """
        return node.graph is self.root.graph or (self._match_frozen and self.root.graph is None)

    def _match_node(self, call: Call, node: ir.Node, bindings: Bindings) -> Iterator[Bindings]:
        """Yield `bindings` extended by each match of `call` at `node`."""
        if call in bindings:
            if bindings[call] is node:
                yield bindings
            return
        if get_qualified_op_type(node) not in call.types:
            self.record_failure(
                bindings, lambda: f"{node.name} is {get_qualified_op_type(node)}, not {_format_op_types(call)}"
            )
            return
        bindings = {**bindings, call: node}
        if mismatch := self._find_mismatch(call, node):
            self.record_failure(bindings, mismatch.__str__)
            return
        inputs = [*node.inputs, *[None] * (len(call.operands) - len(node.inputs))]
        yield from self._match_operands(call.operands, inputs, bindings)
        if node.op_type in COMMUTATIVE and len(inputs) == 2 and inputs[0] is not inputs[1]:
            yield from self._match_operands(call.operands, inputs[::-1], bindings)

    def _find_mismatch(self, call: Call, node: ir.Node) -> str | None:
        """Return why `node` is frozen or fails the input count, guards or condition of `call`, or None."""
        op = Op(node)
        if not self._match_frozen and op.is_frozen:
            return f"{op} is frozen"
        if not call.more_operands and any(node.inputs[len(call.operands) :]):
            return f"{op} has more inputs than the pattern"
        try:
            for name, guard in call.guards.items():
                actual = getattr(op, name)
                if not (guard(actual) if callable(guard) else actual == guard):
                    return f"{name} of {op} is {actual}"
            return None if call.condition is None or call.condition(op) else f"{op} does not meet the condition"
        except MatchFailure as failure:
            return str(failure)

    def _match_operands(
        self, patterns: Sequence[Pattern], values: Sequence[ir.Value | None], bindings: Bindings
    ) -> Iterator[Bindings]:
        """Yield `bindings` extended by each match of `patterns` against `values`, position by position."""
        if not patterns:
            yield bindings
            return
        for extended in self._match_value(patterns[0], values[0], bindings):
            yield from self._match_operands(patterns[1:], values[1:], extended)


def _is_near(value: ir.Value, expected: Near) -> bool:
    """Return whether the constant `value` has one element, which is within the tolerance of `expected`."""
    array = get_array(value)
    if array.size != 1 or array.dtype.kind in "OSU":
        return False
    # In a low-precision float type, an exporter can only store the nearest representable number.
    exact = expected.value if array.dtype.kind in "biu" else float(array.dtype.type(expected.value))
    actual = float(array.flat[0])
    return actual == exact or abs(actual - expected.value) <= expected.tolerance * abs(expected.value)


def _format_constant(value: ir.Value) -> str:
    array = get_array(value)
    return f"{float(array.flat[0]):.6g}" if array.size == 1 else str(value.name)


def _format_op_types(call: Call) -> str:
    return " or ".join(sorted(call.types))


def _get_captured_variables(bindings: Bindings) -> dict[ir.Value, None]:
    """Return the non-constant values in `bindings`, as an ordered set."""
    return {value: None for value in bindings.values() if isinstance(value, ir.Value) and not is_constant(value)}


def _compute_pattern_depth(pattern: Pattern) -> int:
    calls = [call for call in get_alternatives(pattern) if isinstance(call, Call)]
    return max((1 + max(map(_compute_pattern_depth, call.operands), default=0) for call in calls), default=0)


_MAX_SEARCHED_CONSUMERS = 64  # bounds the search below a tensor with thousands of consumers


def _collect_consumers(values: dict[ir.Value, None], depth: int) -> list[ir.Node]:
    """Return the nodes that are at most `depth` edges downstream of `values`."""
    found: dict[ir.Node, None] = {}
    frontier = list(values)
    for _ in range(depth):
        consumers = [
            node for value in frontier if count_uses(value) <= _MAX_SEARCHED_CONSUMERS for node in value.consumers()
        ]
        found |= dict.fromkeys(consumers)
        frontier = [node.outputs[0] for node in consumers]
    return list(found)
