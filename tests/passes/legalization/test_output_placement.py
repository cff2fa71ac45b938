import re

import pytest

from compiler import compile_model
from compiler.testing import parse

FINAL_NODE = """g (float[1,2,4,4] x) => (float[1,2,%s] y)
<float[2,2,1,1] w = {1,2,3,4}, float[4] scales = {1,1,2,2}, int64[3] flat = {1,2,16}> { c = Conv(x, w)  y = %s }"""
RESIZE = FINAL_NODE % ("8,8", 'Resize<mode="linear">(c, , scales)')


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2"])
def test_final_resize_stays_on_the_accelerator(target):
    assert compile_model(parse(RESIZE), target, skip=["anchor-tails"]).report.after.host_nodes
    assert not compile_model(parse(RESIZE), target).report.after.host_nodes


def test_final_reshape_gets_no_identity_layer():
    assert not compile_model(parse(FINAL_NODE % ("16", "Reshape(c, flat)")), "bayes-e").report.count_rewrites()[
        "anchor-tails"
    ]


TWO_SCALES = """g (float[1,2,4,4] x) => (float[1,4,32] y) <float[2,2,1,1] w = {1,2,3,4}, int64[3] flat = {1,4,16}> {
    t = Tanh(x)
    boxes = Conv(x, w) scores = Sigmoid(x) first = Concat<axis=1>(boxes, scores) a = Reshape(first, flat)
    boxes2 = Conv(t, w) scores2 = Sigmoid(t) second = Concat<axis=1>(boxes2, scores2) b = Reshape(second, flat)
    y = Concat<axis=2>(a, b) }"""


def test_boxes_and_scores_of_every_scale_are_concatenated_in_float():
    def get_host_ops(**options):
        report = compile_model(parse(TWO_SCALES), "bayes-e", **options).report
        return sorted(node.op for node in report.after.host_nodes if node.op != "Sigmoid")

    assert get_host_ops(skip=["anchor-tails", "assign-layout"]) == ["Concat", "Concat", "Reshape"]
    assert get_host_ops(skip=["assign-layout"]) == ["Concat", "Concat", "Concat", "Reshape", "Reshape"]


POSE_HEAD = """g (float[1,2,4,4] x) => (float[1,4,16] y)
<float[2,2,1,1] w = {1,2,3,4}, int64[3] flat = {1,4,16}, int64[4] interleaved = {0,2,1,3}> {
    offsets = Conv(x, w) boxes = %s scores = Sigmoid(x)
    [join] joined = Concat<axis=1>(boxes, scores) ordered = %s y = Reshape(ordered, flat) }"""


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2"])
@pytest.mark.parametrize("movement", ["Identity(joined)", "Gather<axis=1>(joined, interleaved)"])
def test_boxes_that_do_not_end_in_a_conv_are_concatenated_on_the_host(tmp_path, target, movement):
    result = compile_model(parse(POSE_HEAD % ("Exp(offsets)", movement)), target, skip=["assign-layout"])
    host_nodes = {node.name: node.op for node in result.report.after.host_nodes}
    assert "join" in host_nodes
    assert "Conv" not in host_nodes.values()
    if target == "bayes-e":
        result.save(tmp_path / "pose.onnx")
        result.save_vendor_config(tmp_path / "pose.yaml", tmp_path / "pose.onnx")
        assert re.search(r"join\W+ON\W+CPU", (tmp_path / "pose.yaml").read_text())


def test_operands_of_similar_magnitude_are_concatenated_on_the_accelerator():
    report = compile_model(parse(POSE_HEAD % ("Tanh(offsets)", "Identity(joined)")), "bayes-e").report
    assert "Concat" not in [node.op for node in report.after.host_nodes]
