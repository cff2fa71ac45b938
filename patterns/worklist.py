"""The greedy rewrite driver: applies rules to a fixed point, revisiting only the nodes that a rewrite affects."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from patterns.errors import CompileError
from patterns.graph.editor import Editor, RewriteCandidate
from patterns.graph.ir_compat import MANY_INPUTS
from patterns.matcher import Matcher
from patterns.rules import RuleSet

# True accepts a candidate immediately. A number is its benefit, and the largest positive benefit at a node wins.
BenefitFunction: TypeAlias = Callable[[RewriteCandidate], bool | float]

_MAX_REWRITES_PER_NODE = 30
_MAX_EXTRA_REWRITES = 300


class RewriteCycle(CompileError):
    """The rules do not reach a fixed point."""


def apply_rules(editor: Editor, rules: RuleSet, accept: BenefitFunction | None = None) -> None:
    """Apply `rules` to the model of `editor` until none matches.

    At each node the first matching rule is applied, or the one that `accept` selects.
    """
    queue = deque(editor.list_nodes())
    queued = set(queue)
    max_log_length = len(editor.rewrite_log) + _MAX_EXTRA_REWRITES + _MAX_REWRITES_PER_NODE * len(queue)
    while queue:
        node = queue.popleft()
        queued.discard(node)
        if not editor.is_live(node):
            continue
        if candidate := _select_candidate(editor, rules, node, accept):
            affected = [other for other in dict.fromkeys(editor.commit(candidate)) if other not in queued]
            # A node with many inputs is queued last, so that it is not matched again after each input changes.
            queue.extend(other for other in affected if len(other.inputs) >= MANY_INPUTS)
            queue.extendleft(other for other in reversed(affected) if len(other.inputs) < MANY_INPUTS)
            queued.update(affected)
        if len(editor.rewrite_log) > max_log_length:
            names = ", ".join(sorted({rewrite.rule for rewrite in editor.rewrite_log[-_MAX_EXTRA_REWRITES // 3 :]}))
            raise RewriteCycle(f"these rules rewrite each other's results without end: {names}. Skip one with --skip")
    editor.flush_commits()


def _select_candidate(
    editor: Editor, rules: RuleSet, node: ir.Node, accept: BenefitFunction | None
) -> RewriteCandidate | None:
    """Return the first candidate at `node` for which `accept` returns True, else the most beneficial one, or None."""
    best_rule_name, max_benefit = None, 0.0
    for candidate in rules.propose_candidates(editor, node):
        benefit = True if accept is None else accept(candidate)
        if benefit is True or (benefit > max_benefit and candidate.rule == rules.find_applicable_rules(node)[-1].name):
            return candidate
        candidate.discard()  # until then, its nodes count as consumers
        if benefit > max_benefit:
            best_rule_name, max_benefit = candidate.rule, benefit
    best_rule = (
        next((rule for rule in rules.find_applicable_rules(node) if rule.name == best_rule_name), None)
        if best_rule_name
        else None
    )
    return best_rule.propose(editor, Matcher(node)) if best_rule else None
