"""Patterns, the matcher, the builder, rules, and the worklist that applies them."""

from patterns.analysis.conditions import FINITE, NOT_NAN, RangeCondition, limit_magnitude
from patterns.analysis.value_range import ValueRange
from patterns.errors import CompileError, InputError, MatchFailure, require
from patterns.expression import Pattern, any_of, const, near, product, scaled, var, x, y
from patterns.graph.builder import Builder
from patterns.graph.editor import Editor
from patterns.graph.views import Array, Op, Tensor
from patterns.rules import Rule, RuleSet, alternative, lowering, rule
from patterns.worklist import RewriteCycle, apply_rules

__all__ = [
    "FINITE",
    "NOT_NAN",
    "Array",
    "Builder",
    "CompileError",
    "Editor",
    "InputError",
    "MatchFailure",
    "Op",
    "Pattern",
    "RangeCondition",
    "RewriteCycle",
    "Rule",
    "RuleSet",
    "Tensor",
    "ValueRange",
    "alternative",
    "any_of",
    "apply_rules",
    "const",
    "limit_magnitude",
    "lowering",
    "near",
    "product",
    "require",
    "rule",
    "scaled",
    "var",
    "x",
    "y",
]
