"""Rewrite rules: a pattern, and a function that builds an equivalent subgraph."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from types import ModuleType
from typing import Any, Literal, TypeAlias

import onnx_ir as ir

from patterns.analysis.conditions import RangeCondition
from patterns.analysis.zero_weights import mark_derived_layers, may_spread_nan
from patterns.errors import MatchFailure, require
from patterns.expression import Call, Capture, Pattern, get_alternatives, get_root_types
from patterns.graph.builder import Builder
from patterns.graph.editor import Editor, RewriteCandidate, can_replace_output
from patterns.graph.ir_compat import count_uses
from patterns.graph.views import Op, Tensor, get_array, get_qualified_op_type, is_constant
from patterns.matcher import Bindings, DispatchKey, Matcher, can_match, get_dispatch_key

Purpose: TypeAlias = Literal["rule", "lowering", "alternative"]
Preconditions: TypeAlias = Mapping[str, RangeCondition]


@dataclass(frozen=True, eq=False)
class Rule:
    """A rewrite rule. `function` receives the builder, then the captures that its parameters name.

    It returns the replacement of the root's output: a tensor or an array; a list for several outputs or roots; or a
    dict from old tensors to new ones, to replace tensors outside the match. `requires` maps capture names to the
    conditions that their value ranges must satisfy.
    """

    patterns: tuple[Pattern, ...]
    function: Callable[..., Any]
    purpose: Purpose = "rule"
    approximate: bool = False
    last_resort: bool = False
    spreads_nan: bool = False
    requires: Preconditions = field(default_factory=dict)
    offload_only: bool = False

    def __post_init__(self) -> None:
        self._parameters  # noqa: B018  (a misspelled parameter fails where the rule is defined)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def summary(self) -> str:
        return " ".join((self.function.__doc__ or "").partition("\n\n")[0].split())

    @property
    def roots(self) -> list[str]:
        """The operator types at which the rule can match."""
        return sorted(get_root_types(self.patterns[0]))

    def __repr__(self) -> str:
        return f"<{self.purpose} {self.name}>"

    def is_enabled(self, editor: Editor) -> bool:
        """Return whether the `skip` and `approximate` settings of `editor` allow this rule."""
        return self.name not in editor.skip and (editor.approximate or not self.approximate)

    def propose(self, editor: Editor, matcher: Matcher) -> RewriteCandidate | None:
        """Return a candidate for the first match of `matcher` that the rule's function accepts, or None."""
        started = perf_counter()
        try:
            for bindings, roots in matcher.iterate_matches(*self.patterns):
                builder = editor.create_builder()
                try:
                    result = self.function(builder, **self._bind_arguments(bindings, builder))
                    replacements = _map_replacements(result, roots, builder)
                    require(
                        not may_spread_nan(matcher.root, builder.nodes),
                        "a zero weight may be multiplied by an infinity",
                    )
                except MatchFailure as failure:
                    builder.keep_only(())
                    # Keep only the message: the exception's traceback would keep the weights alive.
                    matcher.record_failure(bindings, str(failure).__str__, bonus=2)
                    continue
                builder.keep_only(replacements.values())
                if self.purpose == "lowering":
                    mark_derived_layers(matcher.root, builder.nodes)
                return RewriteCandidate(self.name, matcher.root, builder, replacements, self.approximate)
            return None
        finally:
            editor.seconds[self.name] += perf_counter() - started

    def build(self, op: Builder, node: Op) -> Tensor:
        """Apply this rule to `node` with the builder `op` of another rule, and return the result.

        If this rule does not match, the `MatchFailure` fails the calling rule too.
        """
        matcher = Matcher(node.node)
        for bindings, _ in matcher.iterate_matches(*self.patterns):
            result: Tensor = self.function(op, **self._bind_arguments(bindings, op))
            return result
        raise MatchFailure(matcher.reason)

    def why_not(self, editor: Editor, nodes: Iterable[ir.Node] | None = None) -> str:
        """Return why the closest match among `nodes`, or among all nodes of `editor`, failed."""
        nearest: Matcher | None = None
        for node in editor.list_nodes() if nodes is None else nodes:
            if Op(node).type in self.roots:
                matcher = Matcher(node)
                if candidate := self.propose(editor, matcher):
                    candidate.discard()
                    return f"it does match, at {Op(node)}"
                if nearest is None or matcher.progress > nearest.progress:
                    nearest = matcher
        return f"at {Op(nearest.root)}: {nearest.reason}" if nearest else f"there is no {' or '.join(self.roots)}"

    @cached_property
    def _parameters(self) -> dict[str, Capture | None]:
        """The capture for each parameter after the builder, or None for a parameter that names a node."""
        declared: dict[str, Capture | None] = {}
        pending, seen = list(self.patterns), set()
        while pending:
            for part in get_alternatives(pending.pop()):
                if isinstance(part, Capture):
                    declared[part.name] = part
                elif isinstance(part, Call) and part not in seen:
                    seen.add(part)
                    declared |= {part.name: None} if part.name else {}
                    pending += part.operands
        code = self.function.__code__
        parameter_names = code.co_varnames[1 : code.co_argcount]
        unknown = [name for name in parameter_names if name not in declared]
        unknown += [name for name in self.requires if declared.get(name) is None]
        if unknown:
            raise TypeError(f"the pattern of {self.name} has no capture named {unknown[0]}")
        return {name: declared[name] for name in parameter_names}

    def _bind_arguments(self, bindings: Bindings, builder: Builder) -> dict[str, Any]:
        """Return the keyword arguments of the rule's function for `bindings`, after checking `requires`."""
        for name, condition in self.requires.items():
            if name in bindings and not condition.holds(Tensor(bindings[name]).value_range):
                raise MatchFailure(f"{bindings[name].name or name} is not known to be {condition.description}")
        nodes = {key.name: Op(node, builder) for key, node in bindings.items() if isinstance(key, Call) and key.name}
        arguments: dict[str, Any] = {}
        for name, capture in self._parameters.items():
            if capture is None:
                arguments[name] = nodes.get(name)
            elif name not in bindings:
                arguments[name] = capture.fallback
            else:
                arguments[name] = get_array(bindings[name]) if capture.constant else Tensor(bindings[name], builder)
        return arguments


def _map_replacements(result: Any, roots: list[ir.Node], builder: Builder) -> dict[ir.Value, ir.Value]:
    """Return the new value for each replaced output of `roots`, given the `result` of a rule's function."""
    if isinstance(result, Mapping):
        pairs = [(old.value, new) for old, new in result.items()]
    else:
        results = result if isinstance(result, list | tuple) else [result]
        old_values = roots[0].outputs if len(roots) == 1 else [root.outputs[0] for root in roots]
        used = [old for old in old_values if count_uses(old) or old.is_graph_output()] or old_values[:1]
        results_by_output = dict(zip(old_values, results))
        for old in used:
            require(results_by_output.get(old) is not None, f"{old.name} is used too")
        is_uncommitted = roots[0].graph is None  # its consumers do not exist yet
        pairs = [
            (old, new) for old, new in results_by_output.items() if new is not None and (is_uncommitted or old in used)
        ]
    replacements = {}
    for old, new in pairs:
        value = (new if isinstance(new, Tensor) else builder.constant(new, old.dtype)).value
        _require_interchangeable(old, value)
        replacements[old] = value
    return replacements


def _require_interchangeable(old: ir.Value, new: ir.Value) -> None:
    """Raise `MatchFailure` unless `new` has the type and shape of `old`, and replacing `old` changes the graph."""
    require(old is not new, "nothing would change")
    if old.type is not None and new.type is not None and old.type != new.type:
        raise MatchFailure(f"the replacement is {new.type}, not {old.type}")
    if old.shape is not None and new.shape is not None:
        before, after = old.shape.dims, new.shape.dims
        mismatches = (a != b and isinstance(a, int) and isinstance(b, int) for a, b in zip(before, after))
        if before != after and (len(before) != len(after) or any(mismatches)):
            raise MatchFailure(f"the replacement has the shape {new.shape}, not {old.shape}")
    if old.is_graph_output() and not can_replace_output(new, old):
        producer = old.producer()
        is_copy = producer is not None and producer.op_type in ("Identity", "Reshape") and producer.inputs[0] is new
        is_subgraph_constant = is_constant(new) and producer is not None and producer.op_type == "Identity"
        require(not (is_copy or is_subgraph_constant), "an output needs a node of its own")


def rule(
    *patterns: Pattern, approximate: bool = False, requires: Preconditions | None = None
) -> Callable[[Callable[..., Any]], Rule]:
    """Return a decorator for a rewrite that is applied wherever it matches. Several `patterns` match several roots."""
    return lambda function: Rule(patterns, function, "rule", approximate, requires=requires or {})


def lowering(
    pattern: Pattern,
    *,
    approximate: bool = False,
    last_resort: bool = False,
    spreads_nan: bool = False,
    requires: Preconditions | None = None,
) -> Callable[[Callable[..., Any]], Rule]:
    """Return a decorator for a rewrite of one unsupported node. It must not inspect the node's neighbors.

    A `last_resort` lowering is exact, but inaccurate in int8 or unknown to importers, so its cost is tripled. With
    `spreads_nan`, it multiplies by zeros, so a NaN or an infinity reaches results that did not depend on it. Such a
    lowering is used only for accelerators, and unless it lowers a learned layer it also needs `requires={"x": FINITE}`.
    """
    return lambda function: Rule(
        (pattern,), function, "lowering", approximate, last_resort, spreads_nan, requires or {}
    )


def alternative(
    *patterns: Pattern, approximate: bool = False, offload_only: bool = False, requires: Preconditions | None = None
) -> Callable[[Callable[..., Any]], Rule]:
    """Return a decorator for an equivalent subgraph, which is selected where the target's cost model prefers it.

    With `offload_only`, it is selected only if none of its nodes would run on the host.
    """
    return lambda function: Rule(
        patterns, function, "alternative", approximate, requires=requires or {}, offload_only=offload_only
    )


class RuleSet:
    """Rules in priority order, indexed by dispatch key."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules = list(rules)
        self._index: dict[DispatchKey, list[Rule]] = {}
        self._by_root: dict[str, list[Rule]] = {}
        for member in self._rules:
            for root in member.roots:
                self._by_root.setdefault(root, []).append(member)

    @classmethod
    def from_modules(cls, *modules: ModuleType) -> RuleSet:
        """Return the rules that `modules` define, in definition order."""
        found = ((module, item) for module in modules for item in vars(module).values() if isinstance(item, Rule))
        return cls(item for module, item in found if item.function.__module__ == module.__name__)

    @classmethod
    def from_package(cls, name: str) -> RuleSet:
        """Return the rules of every module below the package `name`, with the modules in alphabetical order."""
        found = pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}.")
        return cls.from_modules(*(importlib.import_module(module.name) for module in found))

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __add__(self, other: Iterable[Rule]) -> RuleSet:
        return RuleSet([*self, *other])

    def find_applicable_rules(self, node: ir.Node) -> list[Rule]:
        """Return the rules that can match the dispatch key of `node`."""
        if get_qualified_op_type(node) not in self._by_root:
            return []
        key = get_dispatch_key(node)
        if key not in self._index:
            self._index[key] = [member for member in self._by_root[key[0]] if can_match(member.patterns[0], key)]
        return self._index[key]

    def propose_candidates(self, editor: Editor, node: ir.Node) -> Iterator[RewriteCandidate]:
        """Yield the candidate of each enabled rule that matches at `node`. Commit or discard each before the next."""
        for member in self.find_applicable_rules(node):
            if member.is_enabled(editor) and (candidate := member.propose(editor, Matcher(node))):
                yield candidate
