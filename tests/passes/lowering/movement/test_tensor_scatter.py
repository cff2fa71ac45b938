import pytest

from compiler.testing import rewrite
from passes import tensor_scatter_as_scatter_nd
from tests.small_models import build_model_from_text, build_one_node_model


@pytest.mark.parametrize(("starts", "mode"), [(None, "linear"), ([3, 1], "linear"), ([4, 12], "circular")])
@pytest.mark.parametrize(("axis", "update"), [(1, (2, 2, 5, 5)), (-2, (2, 5, 2, 5)), (3, (2, 5, 5, 2))])
def test_constant_write_indices_lower_to_scatter_nd(starts, mode, axis, update):
    model = build_one_node_model("TensorScatter", [(2, 5, 5, 5), update, starts], axis=axis, mode=mode)
    assert rewrite(model, tensor_scatter_as_scatter_nd).ops == ["ScatterND"]


def test_dynamic_write_indices_are_not_lowered():
    model = build_model_from_text(
        "y = TensorScatter(x, new, at)", "float[2,5,3] x, float[2,1,3] new, int64[2] at", opset=24
    )
    assert not rewrite(model, tensor_scatter_as_scatter_nd).changed
