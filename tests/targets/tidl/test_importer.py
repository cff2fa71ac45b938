"""The behavior of TI's importer on several nodes: fusion patterns, false matches and subgraph grouping."""

import json

import numpy as np
import pytest

from compiler import check_model, compile_model
from compiler.testing import rewrite
from passes import (
    break_false_gelu,
    channels_last_patches_as_product,
    gate_with_own_sigmoid,
    gather_from_front,
    slice_with_int64_bounds,
)
from tests.small_models import build_model_from_text


def check_placement(model, **options):
    return check_model(model, "tidl", **options).survey


def build_gelu(root=2**0.5, half=0.5):
    body = "a = Div(x, root); b = Erf(a); c = Add(one, b); d = Mul(c, x); y = Mul(d, half)"
    return build_model_from_text(body, root=root, one=1.0, half=half)


def build_layer_norm(axis=-1, exponent=2.0, opset=17):
    mean = f"ReduceMean<axes=[{axis}]>(%s)" if opset < 18 else "ReduceMean(%s, axes)"
    body = f"""m = {mean % "x"}; d = Sub(x, m); p = Pow(d, two); v = {mean % "p"}
               a = Add(v, eps); s = Sqrt(a); y = Div(d, s)"""
    return build_model_from_text(body, opset=opset, two=exponent, eps=1e-5, axes=[axis])


SHARED_SIGMOID = build_model_from_text("s = Sigmoid(x); y = Mul(x, s); z = Relu(s)", outputs="y z")


@pytest.mark.parametrize(("model", "name"), [(build_gelu(), "GELU"), (build_layer_norm(), "LayerNorm")])
def test_vendor_fusion_patterns_are_exempt_from_the_table(model, name):
    placement = check_placement(model, sdk="9.2")
    assert (placement.layers, placement.host_nodes) == ({name: 1}, [])


def test_layer_norm_pattern_does_not_match_when_axes_are_an_input():
    assert check_placement(build_layer_norm(opset=18), sdk="9.2").layers == {}


def test_layer_norm_is_lowered_to_the_fusion_pattern_on_sdk_9_2():
    result = compile_model(build_model_from_text("y = LayerNormalization(x, s, s)", s=(12,)), "tidl", sdk="9.2")
    assert (result.report.after.layers, result.report.after.host_nodes) == ({"LayerNorm": 1}, [])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (build_gelu(root=1.5), "mistakes for GELU"),
        (build_gelu(half=0.6), "mistakes for GELU"),
        (build_layer_norm(axis=1), "mistakes for LayerNorm"),
        (build_layer_norm(exponent=4.0), "mistakes for LayerNorm"),
        (SHARED_SIGMOID, "another consumer"),
        (build_model_from_text("y = Div(k, x)", k=2.0), "swaps"),
        (build_model_from_text("y = Sub(k, x)", k=(12, 12)), "swaps"),
    ],
)
def test_known_miscompilation_is_rejected_and_lowered(model, reason):
    (node,) = check_placement(model).host_nodes
    assert reason in node.reason
    result = compile_model(model, "tidl", require_offload=True)
    assert result.report.verification.status == "verified"
    assert check_placement(result.model).host_nodes == []


def build_slice(dtype):
    return build_model_from_text("y = Slice(x, a, b, a)", a=np.array([1], dtype), b=np.array([3], dtype))


@pytest.mark.parametrize(
    ("rule", "model", "near_miss"),
    [
        (break_false_gelu, build_gelu(half=0.6), build_model_from_text("d = Mul(x, x); y = Mul(d, k)", k=0.6)),
        (gate_with_own_sigmoid, SHARED_SIGMOID, build_model_from_text("s = Sigmoid(x); y = Mul(x, s)")),
        (slice_with_int64_bounds, build_slice(np.int32), build_slice(np.int64)),
        (
            gather_from_front,
            build_model_from_text("y = Gather<axis=1>(x, i)", i=[-1, 0]),
            build_model_from_text("y = Gather(x, i)", i=[0]),
        ),
    ],
)
def test_importer_workarounds_match_only_affected_nodes(rule, model, near_miss):
    assert rewrite(model, rule).changed
    assert not rewrite(near_miss, rule).changed


def build_unary_chain(*ops):
    names = ["x", *(f"t{index}" for index in range(len(ops) - 1)), "y"]
    return build_model_from_text("; ".join(f"{b} = {op}({a})" for op, a, b in zip(ops, names, names[1:])), "float[4] x")


@pytest.mark.parametrize(("nodes", "subgraphs"), [(864, 1), (865, 2)])
def test_subgraph_above_the_node_limit_is_split(nodes, subgraphs):
    assert check_placement(build_unary_chain(*["Sin"] * nodes)).subgraphs == subgraphs


def test_only_the_sixteen_largest_subgraphs_are_kept():
    placement = check_placement(build_unary_chain("Tanh", "Sign", *["Sin", "Sin", "Sign"] * 16))
    assert placement.subgraphs == 16
    assert [node.op for node in placement.host_nodes if node.op != "Sign"] == ["Tanh"]


def test_unsupported_node_on_a_side_branch_ends_a_run():
    body = "a = Sin(x); h = Sign(a); b = Cos(a); y = Add(b, %s)"
    inputs = "float[4] x, float[4] other"
    assert (
        check_placement(build_model_from_text(body % "a", inputs, "y h")).subgraphs == 1
    )  # the second run reads only the first
    placement = check_placement(build_model_from_text(body % "other", inputs, "y h"))
    assert (placement.subgraphs, sum(part.on_accelerator for part in placement.partitions)) == (2, 1)


def test_deny_list_has_sanitized_host_node_names(tmp_path):
    model = build_model_from_text("c = Conv(x, w); s = Sin(c); y = Cos(s)", w=(4, 4, 3, 3))
    for node, name in zip(model.graph.node, ["é" * 400 + "/duplicated", "a, b", "a,\tb"]):
        node.name = name
    result = compile_model(model, "tda4vm", keep_on_host=["a, b", "a,\tb"])
    result.save_vendor_config(tmp_path / "options.json", tmp_path / "net.onnx")
    options = json.loads((tmp_path / "options.json").read_text())
    first, *denied = (node.name for node in result.model.graph)
    assert options["deny_list:layer_name"].split(",") == denied == ["a__b", "a__b_1"]
    assert options["advanced_options:quantization_scale_type"] == 0
    assert len(first.encode()) < 512 and "/duplicated" not in first
    assert any("ORT_DISABLE_ALL" in note for note in result.report.notes)


def test_int16_list_names_fusion_group_outputs_from_a_layer_that_can_change_precision(tmp_path):
    body = "a = Conv(x, w); b = Relu(a); c = Conv(b, w); s = Sigmoid(c); m = Mul(c, s); y = Softmax(m)"
    compile_model(build_model_from_text(body, w=(4, 4, 3, 3))).save_vendor_config(tmp_path / "options.json", "net.onnx")
    options = json.loads((tmp_path / "options.json").read_text())
    assert options["advanced_options:output_feature_16bit_names_list"] == "c,m,y"


@pytest.mark.parametrize("model", [build_gelu(half=0.6), build_layer_norm(exponent=4.0)])
def test_false_match_is_prevented_by_more_than_a_reshape(model):
    model.graph.input[0].type.tensor_type.shape.dim.pop(0)
    model.graph.output[0].type.tensor_type.shape.dim.pop(0)
    model.graph.ClearField("value_info")
    ops = [node.op_type for node in compile_model(model, require_offload=True).model.graph]
    assert "BatchNormalization" not in ops
    assert ops[-3:] not in (["Reshape", "Div", "Reshape"], ["Reshape", "Mul", "Reshape"])


def build_channels_last_conv(stride):
    body = f"""a = Transpose<perm=[0,3,1,2]>(x); c = Conv<strides=[{stride},{stride}]>(a, w, b)
               y = Transpose<perm=[0,2,3,1]>(c)"""
    return build_model_from_text(body, "float[2,16,24,32] x", w=(48, 32, 4, 4), b=(48,))


def test_a_patch_conv_between_transposes_becomes_a_product():
    result = compile_model(build_channels_last_conv(4), require_offload=True)
    assert result.report.count_rewrites()[channels_last_patches_as_product.name] == 1
    assert result.report.verification.status == "verified"
    assert not rewrite(build_channels_last_conv(2), channels_last_patches_as_product).changed


def build_many_inputs(count):
    names = [f"x{index}" for index in range(count)]
    return build_model_from_text(f"y = Sum({', '.join(names)})", ", ".join(f"float[4] {name}" for name in names))


def build_many_outputs(count):
    names = [f"y{index}" for index in range(count)]
    body = "; ".join(f"{name} = LeakyRelu<alpha={index + 2}.0>(x)" for index, name in enumerate(names))
    return build_model_from_text(body, "float[4] x", " ".join(names))


def build_div_chain(count):
    steps = "; ".join(f"t{index + 1} = Div(t{index}, x)" for index in range(count))
    return build_model_from_text(f"t0 = Sin(x); {steps}; y = Cos(t{count})", "float[4] x")


@pytest.mark.parametrize(
    ("build", "max_count", "warning"),
    [(build_many_inputs, 32, "33 inputs"), (build_many_outputs, 128, "129 outputs"), (build_div_chain, 767, "layers")],
)
@pytest.mark.usefixtures("without_backtracking")
def test_subgraph_above_a_limit_gets_a_warning(build, max_count, warning):
    for count in (max_count, max_count + 1):
        notes = compile_model(build(count), verify=False).report.notes
        assert any(warning in note for note in notes) == (count > max_count)


def test_host_nodes_add_a_deny_list_note():
    assert any("deny list" in note for note in compile_model(build_unary_chain("Sin", "IsNaN")).report.notes)
    assert not any("deny list" in note for note in compile_model(build_unary_chain("Sin", "Cos")).report.notes)
