"""Finds the lowest-cost chain of lowerings that makes a node legal. Nodes with equal cache keys share a search."""

import math
import zlib
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from passes.legalization.search import NO_PLAN, Plan, Step, search_plans
from passes.opset.compatibility import find_opset_incompatibility
from patterns import FINITE, NOT_NAN, Editor, Op, RangeCondition, Rule, RuleSet, Tensor
from patterns.graph.editor import RewriteCandidate
from patterns.graph.views import get_subgraphs
from patterns.matcher import Matcher
from patterns.semantics.inference import get_attribute_key
from targets import Target

_FALLBACK_PENALTY = 3  # multiplies the cost of a `last_resort` lowering
_MAX_SIZE_GROWTH = 16  # of a tensor to lower further: two lowerings could double each other's tensors forever
_MAX_PARAMETER_SIZE = 64  # a larger float constant is a weight, whose values are not part of the cache key
_UNKNOWN_US = 1e3  # for a node whose shapes are not static


class Planner:
    """Estimates the latency that nodes will have after legalization for a target and an opset."""

    def __init__(self, editor: Editor, target: Target, opset: int, lowerings: RuleSet) -> None:
        self.editor, self.target, self._opset, self._lowerings = editor, target, opset, lowerings
        self._plans: dict[Hashable, Plan] = {}
        self.selection_cache: dict[Hashable, int] = {}  # for callers that select among equivalent subgraphs by cost

    def find_rejection_reason(self, op: Op) -> str | None:
        return self.target.find_rejection_reason(op) or find_opset_incompatibility(op, self._opset)

    def estimate_cost(
        self, nodes: Sequence[ir.Node], *, host_allowed: bool = False, limit_us: float = math.inf
    ) -> float:
        """Return the latency in microseconds of the topologically sorted `nodes`.

        It is infinite if a node cannot be made legal, unless `host_allowed`. Summation stops at `limit_us`.
        """
        total, unsupported = self._split_by_support(nodes)
        for op in unsupported:
            cost = self._find_plan(op).cost
            total += self.estimate_host_cost(op) if host_allowed and cost == math.inf else cost
            if total >= limit_us:
                break
        return total

    def lower(self, node: ir.Node) -> RewriteCandidate | None:
        """Return the first step of the lowest-cost plan for the unsupported `node`, or None if it has no plan."""
        op = Op(node)
        for _ in range(2):
            lowering = self._find_plan(op).step.lowering
            if lowering is None:
                break
            if candidate := lowering.propose(self.editor, Matcher(node)):
                return candidate
            del self._plans[self._compute_cache_key(op)]  # the cached plan was found for other weights
        return None

    def _split_by_support(self, nodes: Sequence[ir.Node]) -> tuple[float, list[Op]]:
        """Return the total cost of the supported `nodes`, and the unsupported ones."""
        total, fused, unsupported = 0.0, set(), []
        for name, members in self.target.match_vendor_patterns(nodes):
            fused.update(members)
            total += self.target.cost.estimate_group([Op(member) for member in members], name, unknown=_UNKNOWN_US)
        for op in (Op(node) for node in nodes if node not in fused):
            if self.find_rejection_reason(op):
                unsupported.append(op)
            else:
                total += self.estimate_node_cost(op)
        return total, unsupported

    def estimate_node_cost(self, op: Op) -> float:
        return self.target.cost.estimate_group([op], unknown=_UNKNOWN_US)

    def estimate_host_cost(self, op: Op) -> float:
        cost = self.target.cost
        latency = cost.estimate_group([op], on_host=True, unknown=_UNKNOWN_US * cost.host_slowdown)
        return latency + cost.estimate_transfer(op.inputs) + cost.estimate_transfer(op.outputs)

    def _is_lowerable(self, op: Op) -> bool:
        return bool(self._lowerings.find_applicable_rules(op.node)) and not op.is_frozen and not get_subgraphs(op.node)

    def _find_plan(self, op: Op) -> Plan:
        """Return the lowest-cost plan for `op`, or `NO_PLAN`. The search runs once per cache key."""
        if not self._is_lowerable(op):
            return NO_PLAN
        key = self._compute_cache_key(op)
        if key not in self._plans:
            examples, built = {key: op}, list[RewriteCandidate]()
            self._plans |= search_plans(key, lambda goal: self._expand_goal(goal, examples, built))
            for candidate in reversed(built):
                candidate.discard()
        return self._plans[key]

    def _expand_goal(self, goal: Hashable, examples: dict[Hashable, Op], built: list[RewriteCandidate]) -> list[Step]:
        """Return one step per lowering that applies to the example node of `goal`.

        The candidates are appended to `built`, and their unsupported nodes become the `examples` of further goals.
        """
        if known := self._plans.get(goal):
            return [Step(known.step.lowering, known.cost, [])] if known.step.lowering else []
        node, steps = examples[goal].node, []
        root = next(iter(examples.values()))
        size_limit = _MAX_SIZE_GROWTH * max(_get_max_tensor_size(root), _MAX_PARAMETER_SIZE)
        for lowering in self._lowerings.find_applicable_rules(node):
            if self._is_applicable(lowering) and (candidate := lowering.propose(self.editor, Matcher(node))):
                built.append(candidate)
                cost, unsupported = self._split_by_support(candidate.builder.nodes)
                if all(self._is_lowerable(op) and _get_max_tensor_size(op) <= size_limit for op in unsupported):
                    overhead_us = self.target.cost.layer_us
                    goals = [
                        (self._compute_cache_key(op), self.estimate_node_cost(op) + overhead_us) for op in unsupported
                    ]
                    examples |= {key: op for (key, _), op in zip(goals, unsupported) if key not in examples}
                    if lowering.last_resort:
                        cost += (_FALLBACK_PENALTY - 1) * (cost + sum(estimate for _, estimate in goals))
                    steps.append(Step(lowering, cost, goals))
        return steps

    def _is_applicable(self, lowering: Rule) -> bool:
        return lowering.is_enabled(self.editor) and (self.target.is_accelerator or not lowering.spreads_nan)

    def _compute_cache_key(self, op: Op) -> Hashable:
        """Return what a plan for `op` can depend on.

        A value range enters only through the preconditions that it satisfies, so nodes with different bounds still
        share a search. Finiteness always enters, because later steps of a plan may require it.
        """
        stated = (
            condition for rule in self._lowerings.find_applicable_rules(op.node) for condition in rule.requires.values()
        )
        conditions = list(dict.fromkeys([FINITE, NOT_NAN, *stated]))
        inputs = tuple(value and _describe_input(Tensor(value), conditions) for value in op.node.inputs)
        repeated = tuple(op.node.inputs.index(value) for value in op.node.inputs[:3])
        used = tuple(op.node.graph is None or bool(tensor.consumers) or tensor.is_output for tensor in op.outputs[1:])
        return op.type, get_attribute_key(op.node), inputs, repeated, used


def _get_max_tensor_size(op: Op) -> int:
    return max((tensor.size for tensor in (*op.inputs, *op.outputs) if tensor.is_static), default=0)


def _describe_input(tensor: Tensor, conditions: Sequence[RangeCondition]) -> Hashable:
    """Return the part of a cache key for the input `tensor`, with the truth value of each of `conditions`."""
    value = tensor.value
    type_and_shape = str(value.type), None if value.shape is None else value.shape.dims
    if not tensor.is_constant:
        follows_conv = tensor.producer and tensor.producer.type == "Conv"  # some targets support more after a Conv
        value_range = tensor.value_range
        return type_and_shape, follows_conv, tuple(condition.holds(value_range) for condition in conditions)
    if tensor.dtype == ir.DataType.STRING or (tensor.is_float and tensor.size > _MAX_PARAMETER_SIZE):
        return type_and_shape, "weight"
    return type_and_shape, "parameter", zlib.crc32(tensor.array.tobytes())
