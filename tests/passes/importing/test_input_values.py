"""`--input-value` replaces an input by a constant."""

import numpy as np
import pytest

from compiler import InputError, compile_model
from compiler.testing import parse
from compiler.verification.sessions import create_session

MODEL = "g (float[2] x, %s k) => (float[2] y) { f = Cast<to = 1>(k) y = Add(x, f) }"


@pytest.mark.parametrize(
    ("declaration", "value", "expected"),
    [
        ("int64", "16000", [16000, 16000]),
        ("bool", "True", [1, 1]),
        ("float[2]", "-0.5", [-0.5, -0.5]),
        ("int32[N]", "[3, -4]", [3, -4]),
        ("float[2]", np.array([1, 2]), [1, 2]),
    ],
)
def test_input_becomes_a_constant(declaration, value, expected):
    model = compile_model(parse(MODEL % declaration), "tidl", input_values={"k": value}).model
    assert create_session(model).run({"x": np.zeros(2, np.float32)})["y"].tolist() == expected


@pytest.mark.parametrize(
    ("declaration", "values", "message"),
    [
        ("int64", {"kk": "1"}, "kk"),
        ("int64", {"": "1"}, "needs an input name"),
        ("int64", {"k": "1.5"}, "int64 values, got '1.5'"),
        ("int64", {"k": "fast"}, "int64 values"),
        ("uint8", {"k": "256"}, "uint8 values"),
        ("bool", {"k": "2"}, "bool values"),
        ("float", {"k": "1e60"}, "float32 values"),
        ("float[2]", {"k": "1,2,3"}, "has 3 values"),
        ("float[N, M]", {"k": "1"}, "Add --input-shape"),
    ],
)
def test_invalid_value_is_rejected(declaration, values, message):
    with pytest.raises(InputError, match=message):
        compile_model(parse(MODEL % declaration), "tidl", input_values=values)
