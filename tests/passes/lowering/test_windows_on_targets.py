"""Chains of lowerings fully offload convolutions, pools, reductions and norms."""

from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper

from compiler import compile_model
from compiler.testing import parse
from patterns import Op
from targets import Target
from targets.cost import count_multiply_adds
from targets.limits import at_most, attr, measure, one_of
from tests import random_nodes as nodes
from tests.random_nodes import build_single_node_model, sample_normal

_NO_OP_TYPES = {"Identity", "Reshape"}  # what remains of a node that reduces or pools single elements


def compile_offloaded(model, target, **options):
    """Compile `model`, assert that it verifies with no computation on the host, and return its nodes."""
    result = compile_model(model, target, **options)
    assert result.report.verification.status == "verified"
    assert [node for node in result.report.after.host_nodes if node.op not in _NO_OP_TYPES] == []
    return [Op(node) for node in result.model.graph]


def build_conv(shape, weight_shape, **attributes):
    return build_single_node_model(
        "Conv", shape, sample_normal(Random(0), *weight_shape), sample_normal(Random(1), weight_shape[0]), **attributes
    )


def build_layer_norm(op_type="LayerNormalization"):
    return build_single_node_model(op_type, [1, 5, 16], sample_normal(Random(0), 16), opset=23, epsilon=0.1)


def insert_input_tanh(model):
    """Put a Tanh before the node of `model`. SDK 9.2 has no RMSNorm lowering that is exact for infinities."""
    model.graph.node[0].input[0] = "bounded"
    model.graph.node.insert(0, helper.make_node("Tanh", ["x"], ["bounded"]))
    return model


def generate_bounded_layer_norm(random):
    return insert_input_tanh(nodes.generate_layer_norm(random))


@pytest.mark.parametrize("sdk", ["11.2", "9.2"])
@pytest.mark.parametrize(
    "generator",
    [
        *(nodes.generate_conv, nodes.generate_conv_transpose, nodes.generate_max_pool, nodes.generate_average_pool),
        *(nodes.generate_reduction, nodes.generate_cumsum, generate_bounded_layer_norm, nodes.generate_channel_norm),
    ],
)
def test_random_nodes_are_offloaded_on_old_and_new_tidl(generator, sdk):
    for seed in range(6):
        compile_offloaded(generator(Random(seed)), "tidl", sdk=sdk)


@pytest.mark.parametrize(
    "generator",
    [
        *(nodes.generate_dynamic_weight_conv, nodes.generate_lp_pool, nodes.generate_global_pool, nodes.generate_lrn),
        *(
            nodes.generate_composite_reduction,
            nodes.generate_arg_reduction,
            nodes.generate_softmax,
            nodes.generate_unscaled_norm,
        ),
    ],
)
def test_random_nodes_are_offloaded_on_tidl(generator):
    for seed in range(6):
        compile_offloaded(generator(Random(seed)), "tidl")


def test_strided_stem_has_bounded_multiply_adds():
    layers = compile_offloaded(build_conv([1, 3, 224, 224], (32, 3, 7, 7), strides=[4, 4], pads=[3] * 4), "tidl")
    assert sum(map(count_multiply_adds, layers)) <= 2.1 * 32 * 56 * 56 * 3 * 7 * 7


@pytest.mark.parametrize("target", ["bernoulli2", "ax620"])
def test_large_dilation_adds_no_multiply_adds(target):
    layers = compile_offloaded(build_conv([1, 8, 33, 33], (8, 8, 3, 3), dilations=[12, 12], pads=[12] * 4), target)
    assert 0 < sum(map(count_multiply_adds, layers)) <= 8 * 33 * 33 * 8 * 3 * 3


@pytest.mark.parametrize(("group", "inputs"), [(1, 300), (3, 100), (300, 1)])
def test_channels_are_halved_until_they_fit(group, inputs):
    channels = measure("channels", lambda op: (op.input.dim(1), op.output.dim(1)), at_most(80))
    target = Target(name="narrow", opset=17, ops={"Conv": [channels], "Slice": [], "Concat": [], "Add": []})
    layers = compile_offloaded(build_conv([1, 300, 16, 16], (300, inputs, 3, 3), group=group), target)
    assert sum(map(count_multiply_adds, layers)) == 300 * 14 * 14 * inputs * 3 * 3


def test_patch_embedding_is_lowered_with_block_size_2():
    ops = {"Conv": [attr("kernel_shape", at_most(2))], "SpaceToDepth": [attr("blocksize", one_of(2))]}
    layers = compile_offloaded(
        build_conv([1, 3, 64, 64], (64, 3, 16, 16), strides=[16, 16]), Target(name="small", opset=17, ops=ops)
    )
    assert [layer.type for layer in layers] == ["SpaceToDepth"] * 3 + ["Conv"]


def test_rms_norm_becomes_the_layer_norm_chain_of_old_tidl():
    assert {"Concat", "Pow"} <= {
        op.type for op in compile_offloaded(insert_input_tanh(build_layer_norm("RMSNormalization")), "tidl", sdk="9.2")
    }


@pytest.mark.parametrize(("target", "root"), [("ax620", "ReduceL2"), ("bayes-e", "Sqrt"), ("onnx", "Sqrt")])
def test_layer_norm_uses_supported_square_root_operator(target, root):
    assert {op.type for op in compile_offloaded(build_layer_norm(), target, opset=11)} & {"ReduceL2", "Sqrt"} == {root}


def test_group_norm_needs_no_reshape_on_bernoulli2():
    model = build_single_node_model(
        "GroupNormalization", [1, 32, 64, 64], *sample_normal(Random(0), 2, 32), opset=21, num_groups=4
    )
    assert "Reshape" not in {op.type for op in compile_offloaded(model, "bernoulli2")}


def test_integer_sum_is_not_lowered_to_float_matmul():
    model = build_single_node_model("ReduceSum", [2, 3, 4], np.array([0, 2]))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.INT64
    assert [node.op for node in compile_model(model, "tidl").report.after.host_nodes] == ["ReduceSum"]


@pytest.mark.parametrize(("channel_count", "expected_height"), [(4096, 4096 * 4), (64, 4)])
def test_softmax_merges_many_channels_into_height_on_tidl(channel_count, expected_height):
    layers = compile_offloaded(build_single_node_model("Softmax", [1, channel_count, 4, 16]), "tidl")
    assert [layer.input.dim(2) for layer in layers if layer.type == "Softmax"] == [expected_height]


@pytest.mark.parametrize(
    "node",
    [
        "GroupNormalization<num_groups = 2>(x, scale, scale)",
        "LayerNormalization<axis = 1>(x, scale)",
        "RMSNormalization(x, scale)",
    ],
)
def test_norms_with_symbolic_batch_convert_to_opset_11(node):
    text = f"g (float[N, 4, 4] x) => (float[N, 4, 4] y) <float[4] scale = {{1, 2, 3, 4}}> {{ y = {node} }}"
    report = compile_model(parse(text, 23), "onnx", opset=11).report
    assert (report.opset, report.verification.status) == (11, "verified")
