import itertools

import numpy as np
import onnx_ir as ir
import pytest

from compiler import VerificationError, compile_model
from compiler.files.reading import read_model
from compiler.testing import parse
from compiler.verification.comparison import compare_models
from passes import normalise
from patterns import Editor, rule, x
from patterns.graph.tensor_mapping import IndexMap, TensorMapping
from patterns.ops import Relu

# The output is too small to show an error in `a` or `b`.
CHAIN = """g (float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] y)
<float[2, 1, 1] first = {1, 2}, float[2, 1, 1] second = {1e-9, 1e-9}> {
    a = Mul(x, first) b = Relu(a) y = Mul(b, second) }"""
SCALE = np.array([4.0, 0.5], np.float32).reshape(2, 1, 1)


@pytest.mark.parametrize("permutation", list(itertools.permutations(range(3))))
def test_permutation_index_map_equals_transpose(permutation):
    source = np.arange(24).reshape(2, 3, 4)
    mapping = TensorMapping("source", IndexMap.from_permutation(source.shape, permutation))
    np.testing.assert_array_equal(mapping.apply(source), source.transpose(permutation))


def compare_rescaled(applied_scale, recorded_scales):
    source = read_model(parse(CHAIN))
    editor = Editor(normalise(source).model)
    for name, factor in (("first", applied_scale), ("second", 1 / applied_scale)):
        weight = editor.model.graph.initializers[name]
        weight.const_value = ir.tensor(weight.const_value.numpy() * factor)
    for node, scale in itertools.product(list(editor.model.graph)[:2], recorded_scales):
        editor.remap_tensor(node.outputs[0], scale=scale)
    return compare_models(source, editor.model)


def test_rescaled_tensor_is_compared_through_its_mapping():
    result = compare_rescaled(SCALE, [SCALE])
    assert (result.status, result.tensors) == ("verified", 3)
    assert compare_rescaled(SCALE, [SCALE * 1.01]).status == "mismatch"


def test_mappings_compose():
    result = compare_rescaled(SCALE * SCALE, [SCALE, SCALE])
    assert (result.status, result.tensors) == ("verified", 3)


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_rule_records_a_permuted_tensor(factor):
    @rule(Relu(x) * 1e-9)
    def transpose_relu(op, x):
        rectified = op.Max(op.Transpose(x) * factor, 0.0)
        op.record_mapping(rectified, TensorMapping("b", IndexMap.from_permutation(x.shape, (1, 0))))
        return op.Transpose(rectified * 1e-9)

    model = parse("g (float[2, 3] x) => (float[2, 3] y) <float k = {1e-9}> { b = Relu(x) y = Mul(b, k) }")
    options = {"rules": [transpose_relu], "skip": ["cancel_transposes_around_chain"]}
    if factor == 1:
        assert compile_model(model, "onnx", **options).report.verification.tensors == 2
    else:
        with pytest.raises(VerificationError, match=r"b differs .* comes from transpose_relu"):
            compile_model(model, "onnx", **options)
