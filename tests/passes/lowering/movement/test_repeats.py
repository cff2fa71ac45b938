import numpy as np
import pytest

from compiler import compile_model
from compiler.files.writing import serialize_model
from compiler.testing import rewrite
from passes import repeat_result_not_constant
from tests.small_models import build_model_from_text

REPEATS = {
    "Tile": ("k = Tile(tile, counts)", {"tile": (1, 4, 4, 4), "counts": [1, 1, 64, 256]}),
    "Expand": ("k = Expand(tile, shape)", {"tile": (4, 1, 1), "shape": [1, 4, 256, 1024]}),
    "ConstantOfShape": ("k = ConstantOfShape<value=float[1] {3}>(shape)", {"shape": [1, 4, 256, 1024]}),
}


@pytest.mark.parametrize("target", ["tidl", "ax620", "ax650", "bayes-e"])
@pytest.mark.parametrize("repeat", REPEATS)
def test_large_repeated_constant_is_offloaded_without_being_materialized(repeat, target):
    line, constants = REPEATS[repeat]
    model = build_model_from_text(
        f"{line}; m = Mul(k, x); y = ReduceMax<axes=[2]>(m)", "float[1,1,1,1024] x", **constants
    )
    result = compile_model(model, target)
    assert result.report.verification.status == "verified"
    assert result.report.after.host_nodes == []
    assert len(serialize_model(result.model)) < 20_000


@pytest.mark.parametrize("shape", ["1,4,256,1024", "256,1", "3,1,1,1", "1"])
def test_broadcast_preserves_values_and_operand_order(shape):
    line, constants = REPEATS["Tile"]
    result = compile_model(build_model_from_text(f"{line}; y = Sub(k, x)", f"float[{shape}] x", **constants), "onnx")
    assert result.report.count_rewrites()[repeat_result_not_constant.name] == 1
    assert result.report.verification.status == "verified"


def test_small_repeated_constant_is_not_rewritten():
    model = build_model_from_text(
        "k = Tile(tile, counts); y = Mul(x, k)", tile=(1, 4, 3, 3), counts=np.array([1, 1, 4, 4])
    )
    assert not rewrite(model, repeat_result_not_constant).changed
