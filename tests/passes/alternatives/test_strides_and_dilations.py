import numpy as np
import pytest
from onnx import numpy_helper

from compiler.testing import parse, rewrite
from passes import gather_patches_in_steps, undo_large_dilation


def parse_with_random_weights(text, **shapes):
    model, random = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    return model


PATCHES = "g (float[1,3,24,24] x) => (float[1,5,?,?] y) { y = Conv<strides=[%d,%d]>(x, w, b) }"


@pytest.mark.parametrize(("kernel", "stride"), [(4, 4), (8, 4), (6, 6)])
def test_even_patch_conv_is_split_with_one_hot_conv(kernel, stride):
    model = parse_with_random_weights(PATCHES % (stride, stride), w=(5, 3, kernel, kernel), b=5)
    assert rewrite(model, gather_patches_in_steps).ops == ["Conv", "Conv"]


def test_odd_patch_conv_is_unchanged():
    assert not rewrite(
        parse_with_random_weights(PATCHES % (3, 3), w=(5, 3, 3, 3), b=5), gather_patches_in_steps
    ).changed


DILATED = "g (float[1,3,16,16] x) => (float[1,5,16,16] y) { y = Conv<dilations=[%d,%d], pads=[%d,%d,%d,%d]>(x, w, b) }"


@pytest.mark.parametrize(("dilation", "conv_count"), [(6, 9), (2, 1)])
def test_only_large_dilation_becomes_pointwise_convs(dilation, conv_count):
    model = parse_with_random_weights(DILATED % ((dilation,) * 6), w=(5, 3, 3, 3), b=5)
    assert rewrite(model, undo_large_dilation).ops.count("Conv") == conv_count
