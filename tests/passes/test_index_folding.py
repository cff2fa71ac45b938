from compiler import compile_model
from compiler.testing import parse

# `x[:, :] = tanh(x)`, as torch exports it. The folded indices take 4 MB, and the model has no weights.
ASSIGNMENT = """g (float[512, 512] x) => (float[512, 512] y)
<int64 zero = {0}, int64 one = {1}, int64 n = {512}, int64[3] down = {512, 1, 1}, int64[3] across = {1, 512, 1},
 int64[3] whole = {512, 512, 1}> {
    range = Range(zero, n, one) r = Reshape(range, down) c = Reshape(range, across)
    rows = Expand(r, whole) columns = Expand(c, whole) points = Concat<axis=2>(rows, columns)
    new = Tanh(x) y = ScatterND(x, points, new) }"""


def test_large_indices_are_folded_and_lowered_for_an_accelerator():
    assert [node.op_type for node in compile_model(parse(ASSIGNMENT), "bayes-e").model.graph] == ["Tanh"]


def test_large_indices_are_not_folded_for_the_onnx_target():
    assert "Expand" in [node.op_type for node in compile_model(parse(ASSIGNMENT), "onnx").model.graph]
