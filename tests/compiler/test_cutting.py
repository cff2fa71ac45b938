import numpy as np
import pytest

from compiler import InputError, compile_model, run_model
from compiler.testing import parse

CHAIN = """
g (float[N, 4] x, float[1] factor) => (float[N, 4] y) {
    [one] a = Sin(x)
    size = Shape(x)
    [two] b = Cos(a)
    c = Reshape(b, size)
    [three] y = Mul(c, factor)
}"""
DETECTOR = """
g (float[1, 1, 4, 4] x) => (float[1, 2, 16] y)
<float[1, 1, 1, 1] w = {2}, float[3, 1, 1, 1] wb = {1, -1, 3}, float[1, 3, 1, 1] bins = {0, 1, 2},
 int64[3] flat = {1, 1, 16}, int64[4] binned = {1, 3, 1, 16}> {
    stem = Conv(x, w)
    features = Relu(stem)
    boxes = Conv(features, wb)
    scores = Conv(features, w)
    b1 = Reshape(boxes, binned)
    b2 = Softmax<axis = 1>(b1)
    b3 = Conv(b2, bins)
    b4 = Reshape(b3, flat)
    s1 = Reshape(scores, flat)
    s2 = Sigmoid(s1)
    y = Concat<axis = 1>(b4, s2)
}"""


def get_interface(result):
    graph = result.model.graph
    return [{value.name: list(value.shape) for value in side} for side in (graph.inputs, graph.outputs)]


@pytest.mark.parametrize("names", [{"inputs": ["a"], "outputs": ["c"]}, {"inputs": "two", "outputs": "c"}])
def test_cut_by_tensor_or_node_extracts_the_subgraph(names):
    result = compile_model(parse(CHAIN), "tidl", **names)
    assert get_interface(result) == [{"a": [1, 4]}, {"c": [1, 4]}]
    np.testing.assert_allclose(run_model(result.model, {"a": np.ones((1, 4))}).outputs["c"], np.cos(1), rtol=1e-6)


def test_outputs_come_in_the_order_given():
    assert list(get_interface(compile_model(parse(CHAIN), "tidl", outputs=["two,one"]))[1]) == ["b", "a"]


def test_input_that_is_still_used_is_kept_with_a_note():
    result = compile_model(parse(CHAIN), "tidl", inputs=["c"])
    assert list(get_interface(result)[0]) == ["c", "factor"]
    assert any("also depend on factor" in note for note in result.report.notes)


def test_shape_can_be_given_for_a_new_input():
    result = compile_model(parse(CHAIN), "tidl", inputs=["a"], outputs=["b"], input_shapes={"a": (5, 4)})
    assert get_interface(result) == [{"a": [5, 4]}, {"b": [5, 4]}]


def test_input_after_the_outputs_is_rejected():
    with pytest.raises(InputError, match="no output depends on b"):
        compile_model(parse(CHAIN), "tidl", inputs=["b"], outputs=["a"])


def assert_parts_equal_source(source, directory, **options):
    result = compile_model(source, "tidl", cut_head=True, **options)
    result.split(directory)
    expected, actual = run_model(source).outputs, run_model(directory).outputs
    assert list(actual) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-4)
    return result


@pytest.mark.parametrize(("layout", "boxes"), [(None, [1, 3, 4, 4]), ("nhwc", [1, 4, 4, 3])])
def test_head_is_cut_before_the_conv_that_averages_bins(tmp_path, layout, boxes):
    outputs = get_interface(assert_parts_equal_source(parse(DETECTOR), tmp_path, output_format=layout))[1]
    assert (list(outputs), outputs["boxes"]) == (["boxes", "scores"], boxes)


def test_output_that_needs_no_decoding_passes_through_the_head(tmp_path):
    source = parse(DETECTOR.replace("=> (", "=> (float[1, 1, 4, 4] features, "))
    assert "features" in get_interface(assert_parts_equal_source(source, tmp_path))[1]


@pytest.mark.parametrize("name", ["yolov8n.ts11", "yolo11n.ts17"])
def test_yolo_ends_at_its_six_last_convs(zoo, tmp_path, name):
    outputs = get_interface(assert_parts_equal_source(zoo(name), tmp_path, verify=False))[1]
    assert sorted(outputs.values()) == [[1, channels, side, side] for channels in (64, 80) for side in (20, 40, 80)]


@pytest.mark.parametrize(
    ("body", "cause"), [("y = Conv(x, w)", "no decoding"), ("c = Conv(x, w) y = MatMul(c, m)", "ends in MatMul")]
)
def test_model_without_decoding_is_rejected(body, cause):
    weights = "<float[1, 1, 1, 1] w = {2}, float[2, 2] m = {1, 2, 3, 4}>"
    with pytest.raises(InputError, match=cause):
        compile_model(parse(f"g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {weights} {{ {body} }}"), cut_head=True)


SEGMENTER = """
g (float[1, 1, 4, 4] x) => (%s scores, float[1, 1, 4, 4] proto)
<float[1, 1, 1, 1] w = {2}, int64[3] flat = {1, 1, 16}> {
    features = Conv(x, w) logits = Conv(features, w) %s
    p = Conv(features, w) %s
}"""


@pytest.mark.parametrize(
    "scores",
    [
        ("float[1, 1, 16]", "r = Reshape(logits, flat) scores = Sigmoid(r)"),
        ("float[1, 1, 4, 4]", "scores = Sigmoid(logits)"),
    ],
)
@pytest.mark.parametrize(
    "activation", ["s = Sigmoid(p) proto = Mul(p, s)", "a = Relu(p) proto = Transpose<perm=[0, 1, 3, 2]>(a)"]
)
def test_cut_head_leaves_a_feature_map_output_unchanged(tmp_path, scores, activation):
    source = parse(SEGMENTER % (*scores, activation))
    outputs = run_model(assert_parts_equal_source(source, tmp_path).model).outputs
    assert list(outputs) == ["logits", "proto"]
    np.testing.assert_allclose(outputs["proto"], run_model(source).outputs["proto"], atol=1e-5)


def test_cut_head_keeps_the_prototypes_of_exported_segmenters(shared, zoo):
    for path, name in (shared / "field" / "mask-prototypes.onnx", "proto"), (zoo("yolov8n_seg.ts17"), "output1"):
        assert name in get_interface(compile_model(path, "tidl", cut_head=True, verify=False))[1]
