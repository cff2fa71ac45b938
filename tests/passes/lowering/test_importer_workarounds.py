import numpy as np
import pytest

import passes
from compiler.testing import rewrite
from tests.small_models import build_model_from_text

GATE = "s = Sigmoid(x); m = Mul(x, s); y = Add(m, {})"
GELU = "e = {}(x); g = Add(e, k); m = Mul(g, x); y = Mul(m, k)"
SLICE, GATHER = "y = Slice(x, one, two, one)", "y = Gather<axis=1>(x, i)"
RESIZE = 'y = Resize<mode="{}">(x, , scales)'

# The rule, a graph in which it fires, and a near miss.
CASES = [
    ("gate_with_own_sigmoid", build_model_from_text(GATE.format("s")), build_model_from_text(GATE.format("x"))),
    (
        "break_false_gelu",
        build_model_from_text(GELU.format("Erf"), k=0.6),
        build_model_from_text(GELU.format("Tanh"), k=0.6),
    ),
    (
        "slice_with_int64_bounds",
        build_model_from_text(SLICE, one=np.int32([1]), two=np.int32([2])),
        build_model_from_text(SLICE, one=[1], two=[2]),
    ),
    (
        "gather_from_front",
        build_model_from_text(GATHER, i=[0, -1]),
        build_model_from_text(GATHER, "float[2, n] x", i=[0, -1]),
    ),
    (
        "linear_resize_rounding_up",
        build_model_from_text(RESIZE.format("linear"), scales=[1, 1, 0.5, 0.5]),
        build_model_from_text(RESIZE.format("nearest"), scales=[1, 1, 0.5, 0.5]),
    ),
]


@pytest.mark.parametrize(("name", "match", "near_miss"), CASES, ids=[case[0] for case in CASES])
def test_rule_fires_on_match_and_not_on_near_miss(name, match, near_miss):
    assert rewrite(match, getattr(passes, name)).changed
    assert not rewrite(near_miss, getattr(passes, name)).changed
