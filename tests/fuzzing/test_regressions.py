"""Regression tests for bugs found with random graphs and pretrained models, each reduced to a few nodes."""

import numpy as np
import onnx
import pytest

from benchmarks.fuzzing.oracle import TOLERANCE, compute_output_errors, run_model
from compiler import compile_model
from compiler.testing import parse
from tests.small_models import build_model_from_text


def compile_and_check(model, target, feeds=None, **options):
    """Compile `model` for `target`, assert that the result is valid and matches the source, and return it."""
    result = compile_model(model, target, verify=False, **options).to_proto()
    onnx.checker.check_model(result, full_check=True)
    shapes = {
        value.name: [dim.dim_value or 3 for dim in value.type.tensor_type.shape.dim] for value in model.graph.input
    }
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | (feeds or {})
    assert max(compute_output_errors(*run_model(model, [feeds]), *run_model(result, [feeds]))) < TOLERANCE
    return result


def test_input_that_is_also_an_output_keeps_its_declared_shape():
    model = parse("g (float[2, n] x) => (float[?, ?] x, float[?, ?] y) { y = Relu(x) }")
    assert compile_and_check(model, "onnx").graph.input == model.graph.input


@pytest.mark.parametrize("target", ["onnx", "tidl", "bayes-e"])
def test_slice_with_variable_bounds_and_no_steps_compiles(target):
    model = build_model_from_text(
        "y = Slice(x, start, end, axes)", "float[1,4,6,6] x, int64[1] start", end=[5], axes=[2]
    )
    compile_and_check(model, target, {"start": np.array([2])})


def _build_masked_softmax(mask):
    return build_model_from_text(
        "m = Add(x, mask); y = Softmax<axis = 1>(m)", "float[1,4,1,4] x", mask=mask.reshape(1, 4, 1, 4)
    )


@pytest.mark.usefixtures("without_backtracking")
def test_lowered_softmax_handles_infinite_mask():
    result = compile_and_check(_build_masked_softmax(np.where(np.tri(4), 0, -np.inf)), "bernoulli2")
    assert "Softmax" not in [node.op_type for node in result.graph.node]


@pytest.mark.parametrize("target", ["synet", "tidl", "bayes-e"])
def test_vendor_fusion_pattern_with_dynamic_shape_compiles(target):
    body = "kept = Compress<axis = 1>(x, keep); g = Gelu(kept); y = LayerNormalization(g, scale)"
    model = build_model_from_text(body, "float[1,3,4] x, bool[3] keep", opset=20, scale=(4,))
    compile_and_check(model, target, {"keep": np.array([True, False, True])})


@pytest.mark.parametrize("target", ["synet", "tidl", "bayes-e", "bernoulli2", "ax620", "ax650"])
@pytest.mark.parametrize(
    "unknown", ["u = Compress<axis = 2>(x, keep)", "u = com.microsoft.QuickGelu(x)"], ids=["size", "rank and type"]
)
def test_auto_pad_with_dynamic_shape_compiles(target, unknown):
    body = """
        a = Conv<auto_pad = "SAME_LOWER">(u, mix); b = Conv<auto_pad = "SAME_UPPER", group = 4>(a, blur); c = Relu(b)
        d = Conv(c, mix); e = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 3]>(d)
        f = ConvTranspose<auto_pad = "SAME_UPPER">(e, mix); y = GlobalAveragePool(f)"""
    weights = build_model_from_text("y = Relu(x)", mix=(4, 4, 1, 1), blur=(4, 1, 3, 3)).graph.initializer
    header = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
    interface = "(float[1,4,3,3] x, bool[3] keep) => (float[1,4,1,1] y)"
    model = parse(f"{header} g {interface} {{ {unknown} {body.replace(';', '')} }}")
    model.graph.initializer.extend(weights)
    compile_and_check(model, target, {"keep": np.array([True, False, True])})


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2"])
def test_output_side_nodes_of_unknown_rank_compile(target):
    header = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
    body = "u = com.microsoft.QuickGelu(x) m = Mul(u, k) t = Transpose(m) y = Flatten(t)"
    compile_and_check(parse(f"{header} g (float[2, 4] x) => (float[4, 2] y) <float k = {{0.5}}> {{ {body} }}"), target)


def test_no_constant_operand_is_built_for_an_untyped_tensor():
    header = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
    body = "u = com.microsoft.QuickGelu(x) c = Clip(u, , top) r = Relu(c) y = Cos(r)"
    compile_and_check(parse(f"{header} g (float[8] x) => (float[8] y) <float top = {{0.5}}> {{ {body} }}"), "onnx")
