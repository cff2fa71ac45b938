import pytest

from compiler.testing import rewrite
from passes import softmax_of_one_plane


@pytest.mark.parametrize(
    ("shape", "axis", "fires"), [([1, 8, 2, 5], -1, True), ([1, 8, 2, 5], 2, False), ([1, 2, 8, 5], -1, False)]
)
def test_channels_merge_into_height_if_they_outnumber_rows(shape, axis, fires):
    text = f"g (float{shape} x) => (float{shape} y) {{ y = Softmax<axis={axis}>(x) }}"
    assert rewrite(text, softmax_of_one_plane).changed == fires
