import numpy as np
import pytest

from benchmarks.fuzzing.oracle import TOLERANCE, compute_output_errors, estimate_rounding_errors, run_model
from benchmarks.fuzzing.trial import VARIANTS, FuzzFailure, generate_case_for_seed, run_trial
from compiler import compile_model
from patterns import rule, x
from patterns.ops import Relu
from tests.small_models import build_model_from_text

GRAPH_COUNT = 208


@pytest.mark.parametrize(
    "first", range(len(VARIANTS)), ids=[" ".join(map(str, variant.values())) for variant in VARIANTS]
)
def test_compiled_random_graphs_match_their_source(first):
    trials = [run_trial(seed) for seed in range(first, GRAPH_COUNT, len(VARIANTS))]
    assert len(set().union(*(result.rules for result in trials))) > 8


def test_seed_determines_the_graph():
    assert generate_case_for_seed(5).model == generate_case_for_seed(5).model != generate_case_for_seed(6).model


def test_slightly_wrong_rule_is_detected(monkeypatch):
    @rule(Relu(x))
    def relu_as_leaky_relu(op, x):
        return op.LeakyRelu(x, alpha=0.001)

    monkeypatch.setattr(
        "benchmarks.fuzzing.trial.compile_model", lambda *a, **k: compile_model(*a, rules=[relu_as_leaky_relu], **k)
    )
    with pytest.raises(FuzzFailure, match="is wrong"):
        for seed in range(GRAPH_COUNT):
            run_trial(seed)


@pytest.mark.parametrize(("last", "is_ill_conditioned"), [("Floor", True), ("Tanh", False)])
def test_only_a_model_that_amplifies_rounding_is_ill_conditioned(last, is_ill_conditioned):
    model, feeds = (
        build_model_from_text(f"half = Mul(x, k); y = {last}(half)", "float[4] x", k=0.5),
        {"x": np.full(4, 2, "f")},
    )
    (expected,) = run_model(model, [feeds])
    assert compute_output_errors(expected, expected) == [0]
    assert (estimate_rounding_errors(model, feeds, expected)[0] > TOLERANCE) == is_ill_conditioned


def test_layer_in_a_branch_does_not_make_an_input_finite():
    """The graph of seed 1058 pads an input that holds -inf, and a layer reads that input in an untaken If branch."""
    assert not run_trial(1058).ill_conditioned
