"""Best-first search for the lowest-cost plan for a goal, where a step may leave several subgoals (AO*)."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from patterns import Rule

_MAX_EXPANDED_GOALS = 400


class Step(NamedTuple):
    """A lowering, the cost of the legal nodes that it builds, and a goal with a cost estimate per unsupported node."""

    lowering: Rule | None
    cost: float
    goals: list[tuple[Hashable, float]]


class Plan(NamedTuple):
    """The total cost of reaching a goal, and the first step."""

    cost: float
    step: Step


NO_PLAN = Plan(math.inf, Step(None, math.inf, []))


def search_plans(root: Hashable, expand_goal: Callable[[Hashable], list[Step]]) -> dict[Hashable, Plan]:
    """Return the plans for `root` and the subgoals that its plan uses. `expand_goal` returns the steps for a goal.

    Only goals of the currently best plan are expanded, each at most once.
    """
    steps = {root: expand_goal(root)}
    while True:
        may_expand = len(steps) < _MAX_EXPANDED_GOALS
        plans = _compute_best_plans(steps, use_estimates=may_expand)
        if root not in plans:
            return {goal: NO_PLAN for goal in (steps if may_expand else [root]) if goal not in plans}
        plan_goals = [root]
        for goal in plan_goals:
            plan_goals += {subgoal: None for subgoal, _ in plans[goal].step.goals if subgoal not in plan_goals}
        unexpanded = [goal for goal in plan_goals if goal not in steps]
        if not unexpanded:
            return {goal: plans[goal] for goal in plan_goals}
        for goal in unexpanded:
            steps[goal] = expand_goal(goal)
            if not steps[goal]:
                break


def _compute_best_plans(steps: Mapping[Hashable, list[Step]], *, use_estimates: bool) -> dict[Hashable, Plan]:
    """Return the lowest-cost plan of each goal that `steps` can reach.

    With `use_estimates`, an unexpanded goal costs its estimate. This is Knuth's generalization of Dijkstra's algorithm:
    goals are resolved in order of cost, so no plan has a cycle.
    """
    options = [(goal, step) for goal, goal_steps in steps.items() for step in goal_steps]
    if use_estimates:
        estimates = {goal: estimate for _, step in options for goal, estimate in step.goals if goal not in steps}
        options += [(goal, Step(None, estimate, [])) for goal, estimate in estimates.items()]
    dependents: dict[Hashable, list[int]] = defaultdict(list)
    for index, (_, step) in enumerate(options):
        for goal, _ in step.goals:
            dependents[goal].append(index)
    costs, unresolved_counts = [step.cost for _, step in options], [len(step.goals) for _, step in options]
    ready = sorted((cost, index) for index, cost in enumerate(costs) if not unresolved_counts[index])
    plans: dict[Hashable, Plan] = {}
    while ready:
        cost, index = heapq.heappop(ready)
        goal, step = options[index]
        if goal not in plans:
            plans[goal] = Plan(cost, step)
            for parent in dependents[goal]:
                costs[parent] += cost
                unresolved_counts[parent] -= 1
                if not unresolved_counts[parent]:
                    heapq.heappush(ready, (costs[parent], parent))
    return plans
