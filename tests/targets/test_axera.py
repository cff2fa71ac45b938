import io
import json
import re
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.text_format import Tokenizer

from benchmarks.axera.fit import DEVICES, RateFit
from compiler import compile_model
from compiler.testing import parse, rewrite
from passes import linear_resize_rounding_up, normalise
from patterns import Op
from targets import ExecutionPlan, FusionGroup, Partition, find_target
from targets.toolchain import ConfigRequest
from tests.image_graphs import build_image_model, format_window


def get_last_op(body, shape=(1, 32, 32, 32)):
    return Op(list(normalise(build_image_model(shape, body)).model.graph)[-1])


def format_conv(kernel, stride=1, in_channels=32, out_channels=32, **attributes):
    weights = f"W({out_channels},{in_channels // attributes.get('group', 1)},{kernel},{kernel})"
    return f"y = Conv{format_window(kernel, stride, **attributes)}(x, {weights})"


@pytest.mark.parametrize(
    ("target", "supported", "unsupported"),
    [
        ("ax620", format_conv(4, 4, pad=0), format_conv(7, 4)),
        ("ax620", format_conv(3, dilations=[8, 8]), format_conv(3, dilations=[9, 9])),
        ("ax620", format_conv(1, 2), format_conv(1, 2, pad=1)),
        ("ax620", "a = Conv(x, W(8,32,1,1)); y = HardSigmoid(a)", "y = HardSigmoid(x)"),
        ("ax620", "y = Resize(x, , , I(1,32,8,64))", "y = Resize(x, , , I(1,32,96,96))"),
        ("ax620", "y = Reshape(x, I(1,1,32,1024))", "a = Flatten(x); y = Reshape(a, I(1,1,32,1024))"),
        (
            "ax620",
            f"y = AveragePool{format_window(3)}(x)",
            f"y = AveragePool{format_window(3, count_include_pad=1)}(x)",
        ),
        (
            "ax650",
            f"y = AveragePool{format_window(3, count_include_pad=1)}(x)",
            f"y = AveragePool{format_window(3)}(x)",
        ),
        ("ax650", "y = PRelu(x, W(1,32,1,1))", "y = PRelu(x, W(32,1,1))"),
        ("ax630c", "y = DepthToSpace<blocksize=2>(x)", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    ],
)
def test_constraint_separates_supported_from_unsupported_nodes(target, supported, unsupported):
    assert find_target(target).find_rejection_reason(get_last_op(supported)) is None
    assert find_target(target).find_rejection_reason(get_last_op(unsupported))


def test_ax620_lists_the_manuals_operators_that_can_run_on_the_npu():
    assert len({*find_target("AX620A").ops, "GRU", "LRN"}) == 46


@pytest.mark.parametrize(
    ("faster", "slower"),
    [
        (format_conv(1), format_conv(3)),
        (format_conv(3), format_conv(3, pad=2, dilations=[2, 2])),
        (format_conv(3, group=2), format_conv(3, group=8)),
        (
            f"y = ConvTranspose{format_window(4, 2, 1)}(x, W(32,32,4,4))",
            f"y = ConvTranspose{format_window(3, 2)}(x, W(32,32,3,3))",
        ),
        ("y = Relu(x)", "y = LeakyRelu(x)"),
        ("y = LeakyRelu(x)", "y = PRelu(x, W(32,1,1))"),
        (f"y = MaxPool{format_window(2, 2, 0)}(x)", f"y = MaxPool{format_window(3, 2)}(x)"),
        (f"y = AveragePool{format_window(8, 8, 0)}(x)", f"y = AveragePool{format_window(7, 7, 0)}(x)"),
        ("y = Add(x, x)", "y = Transpose<perm=[0,2,3,1]>(x)"),
    ],
)
def test_costs_rank_as_the_efficiency_guide_does(faster, slower):
    cost = find_target("ax620").cost
    assert cost.compute_latency(get_last_op(faster)) < cost.compute_latency(get_last_op(slower))


def test_unaligned_channels_cost_nearly_as_much_as_the_next_multiple():
    cost = find_target("ax620").cost
    unaligned_us = cost.compute_latency(get_last_op(format_conv(3, in_channels=17, out_channels=25), (1, 17, 32, 32)))
    assert unaligned_us > 0.8 * cost.compute_latency(get_last_op(format_conv(3)))


@pytest.mark.parametrize("device", DEVICES)
def test_shipped_rates_are_the_fitted_ones_and_predict_held_out_models(device):
    fit = RateFit.from_device(device)
    np.testing.assert_allclose(list(fit.shipped_rates.values()), fit.fit_rates(), rtol=0.01)
    median, _, correlation = fit.compute_scores(fit.predict_held_out("model"))
    assert median <= 0.2
    assert correlation >= 0.9


def test_large_stem_becomes_3x3_only_where_latency_decreases():
    model = build_image_model((1, 3, 224, 224), format_conv(7, 2, in_channels=3, out_channels=64))
    kernels = {
        target: [Op(node).kernel_shape for node in compile_model(model, target).model.graph if node.op_type == "Conv"]
        for target in ("ax620", "ax650")
    }
    assert kernels == {"ax620": [(3, 3)], "ax650": [(7, 7)]}


SPECIAL_CHARACTER_NAME = 'a"} x { #\n\\é'


def generate_configs(target, device=None):
    proto = build_image_model((1, 4, 8, 8), "a = Relu(x); b = Exp(a); y = Add(a, b)")
    for node, name in zip(proto.graph.node, ["first", "host", SPECIAL_CHARACTER_NAME]):
        node.name = name
    proto.graph.input[0].name = proto.graph.node[0].input[0] = SPECIAL_CHARACTER_NAME
    onnx.checker.check_model(proto)
    groups = (
        FusionGroup("Relu", ("first",)),
        FusionGroup("Add", (SPECIAL_CHARACTER_NAME,), int16_nodes=(SPECIAL_CHARACTER_NAME,)),
    )
    partitions = Partition("0_npu", True, ("first",)), Partition("2_npu", True, (SPECIAL_CHARACTER_NAME,))
    request = ConfigRequest(
        model=normalise(proto).model,
        plan=ExecutionPlan(groups, partitions, 2, {}),
        model_path="m.onnx",
        config_path=Path("c"),
        input_names={SPECIAL_CHARACTER_NAME: SPECIAL_CHARACTER_NAME},
    )
    return list(find_target(target, device=device).toolchain.generate_config(request).values())


def parse_op_names(prototxt):
    tokens, names = Tokenizer(prototxt.splitlines()), []
    while not tokens.AtEnd():
        if tokens.TryConsume("op_name") and tokens.TryConsume(":"):
            names.append(tokens.ConsumeString())
        else:
            tokens.NextToken()
    return names


def test_each_partition_has_a_prototxt_with_escaped_names():
    first, second = generate_configs("ax620")
    assert parse_op_names(first) == [SPECIAL_CHARACTER_NAME]
    assert parse_op_names(second) == ["a", "b", "y", "a", "b"]
    assert "UINT16" in second
    assert "UINT16" not in first
    assert "NPU_MODE_111" in first
    assert "NPU_MODE_0" in generate_configs("ax620", "whole")[0]


def test_each_partition_has_a_json_config():
    first, second = map(json.loads, generate_configs("ax650n"))
    assert (first["target_hardware"], first["npu_mode"]) == ("AX650", "NPU3")
    assert [entry["tensor_name"] for entry in first["quant"]["input_configs"]] == [SPECIAL_CHARACTER_NAME]
    assert second["quant"]["layer_configs"] == [{"layer_name": SPECIAL_CHARACTER_NAME, "data_type": "U16"}]


@pytest.mark.parametrize(
    ("target", "body", "omitted"),
    [
        ("ax620", f"y = AveragePool{format_window(2, 2, 0)}(x)", {"auto_pad", "count_include_pad"}),
        ("ax620", f"y = MaxPool{format_window(2, 2, 0)}(x)", {"storage_order"}),
        ("ax620", f"y = ConvTranspose{format_window(2, 2, 0)}(x, W(8,8,2,2))", {"auto_pad"}),
        ("ax650", "y = ReduceSum(x, I(1,2))", {"noop_with_empty_axes"}),
    ],
)
def test_attributes_that_cannot_be_set_are_not_written(target, body, omitted):
    source = build_image_model((1, 8, 8, 8), body)
    *_, last = compile_model(source, target, require_offload=True).model.graph
    assert last.op_type == source.graph.node[-1].op_type
    assert omitted.isdisjoint(last.attributes)


@pytest.mark.parametrize("momentum", [0.9, 0.99])
def test_momentum_is_omitted_for_pulsar2(momentum):
    statistics = "<float[2] s = {1, 2}, float[2] b = {3, 4}>"
    body = f"y = BatchNormalization<momentum = {momentum}>(x, s, b, b, s)"
    source = parse(f"g (float[5, 2] x) => (float[5, 2] y) {statistics} {{ {body} }}")
    compiled = compile_model(source, "ax650", require_offload=True).model
    assert not any("momentum" in node.attributes for node in compiled.graph)


@pytest.mark.parametrize("target", ["ax620", "ax650"])
def test_samples_are_packed_into_the_archive_that_the_config_names(target, tmp_path):
    samples = np.random.default_rng(0).standard_normal((3, 1, 4, 8, 8), np.float32)
    result = compile_model(build_image_model((1, 4, 8, 8), "y = Relu(x)"), target, calibrate=samples)
    result.save_vendor_config(tmp_path / "net.cfg", tmp_path / "net.onnx")
    text = (tmp_path / "net.cfg").read_text()
    with tarfile.open(tmp_path / re.search(r'"([^"]*\.tar)"', text)[1]) as archive:
        files = [archive.extractfile(member).read() for member in archive]
    stored = [np.frombuffer(file, np.float32) if target == "ax620" else np.load(io.BytesIO(file)) for file in files]
    np.testing.assert_array_equal(np.ravel(stored), samples.ravel())
    assert re.search(r'[ _]size"?: 3\b', text)


def test_linear_resize_gets_the_only_supported_nearest_mode():
    source = build_image_model((1, 8, 8, 8), 'y = Resize<mode="linear", nearest_mode="floor">(x, , , I(1,8,12,12))')
    result = compile_model(source, "ax650", require_offload=True)
    assert [Op(node).nearest_mode for node in result.model.graph] == ["round_prefer_ceil"]
    assert not rewrite(result.model, linear_resize_rounding_up).changed
