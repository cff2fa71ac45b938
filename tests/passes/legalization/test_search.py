import math

from passes.legalization.search import Step, search_plans


def run_search(get_steps, root="root"):
    """Return the plans and the expanded goals. `get_steps` returns a goal's steps as (name, cost, subgoals)."""
    expanded = []

    def expand_goal(goal):
        expanded.append(goal)
        return [Step(name, cost, [(subgoal, 1.0) for subgoal in goals]) for name, cost, goals in get_steps(goal)]

    return search_plans(root, expand_goal), expanded


def test_step_is_replaced_when_its_subgoal_exceeds_the_estimate():
    plans, _ = run_search({"root": [("indirect", 1, "a"), ("direct", 5, "")], "a": [("expensive", 9, "")]}.get)
    assert (plans["root"].step.lowering, plans["root"].cost) == ("direct", 5)


def test_repeated_subgoal_is_costed_twice_and_expanded_once():
    plans, expanded = run_search({"root": [("split", 1, "aa")], "a": [("leaf", 3, "")]}.get)
    assert (plans["root"].cost, expanded) == (7, ["root", "a"])


def test_expensive_step_is_not_expanded():
    _, expanded = run_search({"root": [("expensive", 9, "a"), ("cheap", 2, "")]}.get)
    assert expanded == ["root"]


def test_zero_cost_cycle_has_no_plan():
    plans, _ = run_search({"root": [("there", 0, "a")], "a": [("back", 0, ["root"])]}.get)
    assert plans["root"].cost == math.inf


def test_infinite_chain_stops_at_the_expansion_limit():
    plans, _ = run_search(lambda goal: [("next", 1, [goal + 1])], root=0)
    assert plans[0].cost == math.inf
