"""Data movement that needs several nodes or several lowerings to be supported by a target."""

import pytest

import passes
from compiler import compile_model
from compiler.testing import parse, rewrite
from patterns import Tensor

RANK_7_CHAIN = """
windows (float[2, 12, 12, 6] x) => (float[6, 12, 4, 6] y)
<int64[7] split = {2, 3, 4, 3, 4, 2, 3}, int64[4] joined = {6, 12, 4, 6}> {
    grid = Reshape(x, split)
    moved = Transpose <perm = [5, 1, 3, 6, 2, 0, 4]> (grid)
    y = Reshape(moved, joined)
}"""
TILED_GATHER_ELEMENTS = """
top_rows (float[%d, 9, 4] x, int64[%d, 3, 1] rows) => (float[%d, 3, 4] y) <int64[3] repeats = {1, 1, 4}> {
    tiled = Tile(rows, repeats)
    y = GatherElements <axis = 1> (x, tiled)
}"""
BETWEEN_RELUS = """
between (float[1, 8, 12, 12] x) => (float[n, c, h, w] y) <%s> {
    before = Relu(x)
    moved = %s
    y = Relu(moved)
}"""


def test_rank_7_chain_is_rebuilt_at_rank_4():
    result = rewrite(RANK_7_CHAIN, passes.rearrange_at_rank_4)
    assert "rearrange_at_rank_4" in result.fired
    assert max(Tensor(node.outputs[0]).rank for node in result.model.graph) == 4


def test_rank_4_chain_is_unchanged():
    text = RANK_7_CHAIN.replace("[7] split = {2, 3, 4, 3, 4, 2, 3}", "[4] split = {6, 12, 4, 6}")
    assert not rewrite(text.replace("5, 1, 3, 6, 2, 0, 4", "3, 1, 2, 0"), passes.rearrange_at_rank_4).changed


def test_tiled_indices_become_a_gather():
    assert rewrite(TILED_GATHER_ELEMENTS % (1, 1, 1), passes.gather_by_unrepeated_indices).ops == ["Reshape", "Gather"]


def test_indices_that_vary_along_batch_are_unchanged():
    result = rewrite(TILED_GATHER_ELEMENTS % (2, 2, 2), passes.gather_by_unrepeated_indices)
    assert "vary along another axis" in result.why_not(passes.gather_by_unrepeated_indices)


def test_wrap_pad_lowers_with_dynamic_shape():
    text = """
    wrap (float[n, h, w] x) => (float[n, a, b] y) <int64[6] pads = {0, 1, 2, 0, 2, 0}> {
        y = Pad <mode = "wrap"> (x, pads)
    }"""
    report = compile_model(parse(text, 19), "onnx", opset=11).report
    assert (report.opset, report.verification.status) == (11, "verified")


MOVEMENT_NODES = {
    "flip": ("int64[1] s = {-1}, int64[1] e = {-99}, int64[1] a = {2}", "Slice(before, s, e, a, s)"),
    "stride": ("int64[2] s = {1, 0}, int64[2] e = {99, 99}, int64[2] a = {2, 3}", "Slice(before, s, e, a, a)"),
    "shuffle": ("int64[8] i = {0, 4, 1, 5, 2, 6, 3, 7}", "Gather <axis = 1> (before, i)"),
    "tile": ("int64[4] r = {1, 2, 1, 3}", "Tile(before, r)"),
    "reflect": ("int64[8] p = {0, 0, 2, 1, 0, 0, -1, 3}", 'Pad <mode = "reflect"> (before, p)'),
    "fill": ("int64[8] p = {0, 1, 2, 0, 0, 2, 0, 1}, float v = {1.5}", "Pad(before, p, v)"),
    "to depth": ("float unused = {0}", "SpaceToDepth <blocksize = 4> (before)"),
    "to space": ("float unused = {0}", 'DepthToSpace <blocksize = 2, mode = "CRD"> (before)'),
    "repeat": ("float[4] s = {1, 1, 3, 6}", "Resize(before, , s)"),
}


@pytest.mark.parametrize("target", ["tidl", "bayes-e", "bernoulli2", "ax620", "ax630c"])
@pytest.mark.parametrize("movement", MOVEMENT_NODES)
@pytest.mark.usefixtures("without_backtracking")
def test_movement_is_legalized_on_every_target(movement, target):
    report = compile_model(parse(BETWEEN_RELUS % MOVEMENT_NODES[movement]), target).report
    assert report.verification.status == "verified"
    assert not [node for node in report.after.host_nodes if "must be" in node.reason or "supported" in node.reason]
