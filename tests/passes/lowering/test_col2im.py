"""Lowerings of Col2Im."""

from random import Random

import pytest

from compiler import compile_model
from compiler.testing import rewrite
from passes import col2im_as_conv_transpose, col2im_as_gather
from tests.near_misses import get_match_failure
from tests.random_nodes import generate_col2im
from tests.small_models import build_model_from_text, build_one_node_model

each_rule = pytest.mark.parametrize("rule", [col2im_as_conv_transpose, col2im_as_gather], ids=lambda rule: rule.name)


@each_rule
@pytest.mark.parametrize("seed", range(18))
def test_random_col2im_is_lowered(rule, seed):
    model = generate_col2im(Random(seed))
    assert rewrite(model, rule).fired == [rule.name]


@each_rule
def test_near_miss_is_unchanged(rule):
    assert "dilated" in get_match_failure(
        rule.name, build_one_node_model("Col2Im", [(1, 4, 6), [8], [2]], dilations=[2])
    )
    assert "do not fit" in get_match_failure(rule.name, build_one_node_model("Col2Im", [(1, 4, 6), [8], [2]]))


def build_overlapping_col2im(batch):
    body = "image = Col2Im<strides=[2,2], pads=[1,1,1,1]>(x, size, block); y = Tanh(image)"
    return build_model_from_text(body, f"float[{batch},36,16] x", opset=18, size=[8, 8], block=[3, 3])


@pytest.mark.parametrize("target", ["tidl", "bayes-e"])
def test_overlapping_blocks_are_fully_offloaded(target):
    assert (
        compile_model(build_overlapping_col2im(1), target, require_offload=True).report.verification.status
        == "verified"
    )


def test_dynamic_batch_converts_to_opset_11():
    report = compile_model(build_overlapping_col2im("n"), "onnx", opset=11).report
    assert (report.opset, report.verification.status) == (11, "verified")
