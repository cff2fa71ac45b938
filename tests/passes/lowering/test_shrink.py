import pytest

from compiler.testing import rewrite
from passes import soft_shrink_as_clip
from tests.small_models import build_one_node_model


@pytest.mark.parametrize(("bias", "ops"), [(0.5, ["Clip", "Sub"]), (0.4, ["Shrink"])])
def test_only_continuous_shrink_lowers_to_clip(bias, ops):
    assert rewrite(build_one_node_model("Shrink", [(4, 16)], lambd=0.5, bias=bias), soft_shrink_as_clip).ops == ops
