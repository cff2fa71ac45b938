import numpy as np
import onnx
import onnxruntime
import pytest

from compiler import InputError, compile_model
from compiler.cli import main
from compiler.testing import parse

TOKENS = """
g (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 2] y, int64[batch, length] total)
<float[3, 2] table = {1, 2, 3, 4, 5, 6}, int64[1] last = {2}> {
    flat = Identity(ids)
    [embed] rows = Gather(table, flat)
    column = Unsqueeze(mask, last)
    weights = Cast<to = 1>(column)
    y = Mul(rows, weights)
    total = Add(ids, mask)
}"""


def get_interface(values):
    return [(value.dtype.name, list(value.shape)) for value in values]


@pytest.mark.parametrize("target", ["onnx", "bayes-e"])
def test_dim_sets_a_named_dimension_in_every_input_and_output(target):
    graph = compile_model(parse(TOKENS), target, dims={"length": 4, "batch": 2}).model.graph
    assert get_interface(graph.inputs) == [("INT64", [2, 4])] * 2
    assert get_interface(graph.outputs) == [("FLOAT", [2, 4, 2]), ("INT64", [2, 4])]


def test_input_type_keeps_the_values_and_the_output_types():
    result = compile_model(parse(TOKENS), "onnx", input_type="int32")
    onnx.checker.check_model(result.to_proto(), full_check=True)
    feeds = {"ids": np.array([[2, 0, 1]]), "mask": np.array([[1, 1, 0]])}
    expected = onnxruntime.InferenceSession(parse(TOKENS).SerializeToString()).run(None, feeds)
    session = onnxruntime.InferenceSession(result.to_proto().SerializeToString())
    for actual, reference in zip(session.run(None, {name: x.astype("int32") for name, x in feeds.items()}), expected):
        np.testing.assert_array_equal(actual, reference, strict=True)


def test_input_indices_of_either_type_offload_the_gather(tmp_path):
    text = """g (int64[1, n] ids) => (float[1, n, 2] y) <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
        rows = Gather(table, ids)
        y = Tanh(rows)
    }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    command = ["compile", str(tmp_path / "m.onnx"), "-t", "x5", "-o", str(tmp_path / "o.onnx"), "--require-offload"]
    assert main([*command, "--dim", "n=4"]) == 0
    assert main([*command, "--dim", "n=4", "--input-type", "ids=int32"]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--dim length=SIZE"),
        ({"dims": {"lenght": 4}}, "Did you mean length"),
        ({"dims": {"length": 0}}, "at least 1, got 0"),
        ({"dims": {"length": 4}, "input_shapes": {"ids": (1, 5)}}, "sets it to 5 in ids"),
        ({"dims": {"length": 4}, "input_type": {"id": "int32"}}, "Did you mean ids"),
        ({"dims": {"length": 4}, "input_type": "int31"}, "Did you mean int32"),
        ({"dims": {"length": 4}, "input_type": {"ids": "float32"}}, "does not apply to ids"),
    ],
)
def test_invalid_dimensions_and_types_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        compile_model(parse(TOKENS), "bayes-e", **options)
