"""Deformable, modulated and SpaceToBatch convolutions, and bidirectional recurrences."""

import numpy as np
import onnx
import pytest

import passes
from compiler import check_model, compile_model
from compiler.testing import parse, rewrite
from tests.near_misses import get_match_failure, parametrize_near_misses


def create_model(text, **constants):
    """Return the model `text` at opset 19. In `constants`, a tuple is the shape of random weights."""
    model, generator = parse(text, 19), np.random.default_rng(0)
    for name, data in constants.items():
        array = generator.normal(0, 0.3, data).astype(np.float32) if isinstance(data, tuple) else np.array(data)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def create_deformable(group=1, offset_group=1):
    return create_model(
        f"""g (float[1, 4, 6, 7] x, float[1, {12 * offset_group}, 7, 4] o, float[1, {6 * offset_group}, 7, 4] m)
            => (float[1, 6, 7, 4] y) {{
            c = DeformConv<group = {group}, offset_group = {offset_group}, pads = [1, 1, 1, 1], strides = [1, 2]>
                (x, w, o, b, m)
            y = Tanh(c) }}""",
        w=(6, 4 // group, 2, 3),
        b=(6,),
    )


def create_modulated(op_type="Conv", style_shape="2, 1, 4, 1, 1"):
    """Return StyleGAN's convolution of a batch of two, which has one group per sample."""
    perm = [0, 1, 2, 3, 4] if op_type == "Conv" else [0, 2, 1, 3, 4]
    return create_model(
        f"""g (float[1, 8, 5, 5] x, float[{style_shape}] s) => (float[1, 6, 5, 5] y) {{
            scaled = Mul(w, s) squares = Mul(scaled, scaled) sums = ReduceSum(squares, axes)
            norms = Sqrt(sums) factors = Reciprocal(norms) unit = Mul(scaled, factors)
            moved = Transpose<perm = {perm}>(unit) filters = Reshape(moved, shape)
            y = {op_type}<group = 2, pads = [1, 1, 1, 1]>(x, filters, b) }}""",
        w=(1, 3, 4, 3, 3),
        b=(6,),
        axes=[2, 3, 4],
        shape=[6, 4, 3, 3] if op_type == "Conv" else [8, 3, 3, 3],
    )


def create_space_to_batch(batch=1, mode="DCR"):
    return create_model(
        f"""g (float[{batch}, 4, 7, 7] x) => (float[{batch}, 4, 7, 7] y) {{
            t = Transpose<perm = [1, 0, 2, 3]>(x) p = Pad(t, pads) s = SpaceToDepth<blocksize = 3>(p)
            u = Transpose<perm = [1, 0, 2, 3]>(s) c = Conv(u, w) v = Transpose<perm = [1, 0, 2, 3]>(c)
            d = DepthToSpace<blocksize = 3, mode = "{mode}">(v) n = Transpose<perm = [1, 2, 3, 0]>(d)
            k = Slice(n, starts, ends, axes) a = Add(k, b) y = Transpose<perm = [0, 3, 1, 2]>(a) }}""",
        w=(4, 4, 3, 3),
        b=(4,),
        pads=[0, 0, 3, 3, 0, 0, 5, 5],
        starts=[0, 0],
        ends=[7, 7],
        axes=[1, 2],
    )


def create_recurrence(op_type, batch=2, attributes=""):
    gate_count = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    return create_model(
        f"""g (float[5, {batch}, 4] x, float[2, {batch}, 3] h) => (float[5, 2, {batch}, 3] y, float[2, {batch}, 3] z) {{
            y, z = {op_type}<hidden_size = 3, direction = "bidirectional" {attributes}>
                (x, w, r, b, , h {", h, p" * (op_type == "LSTM")}) }}""",
        w=(2, 3 * gate_count, 4),
        r=(2, 3 * gate_count, 3),
        b=(2, 6 * gate_count),
        p=(2, 9),
    )


def create_gru_stack(layer_count, step_count, tail="Tanh"):
    layers = " ".join(
        f"""s{index} = GRU<hidden_size = 4, direction = "bidirectional">(x{index}, w, r)
            x{index + 1} = Reshape(s{index}, shape)"""
        for index in range(layer_count)
    )
    return create_model(
        f"""g (float[{step_count}, 1, 8] x0) => (float[{step_count}, 1, 8] y) {{
            {layers} p = MatMul(x{layer_count}, v) y = {tail}(p) }}""",
        w=(2, 12, 8),
        r=(2, 12, 4),
        v=(8, 8),
        shape=[step_count, 1, 8],
    )


def create_volume_conv(pad_begin, pad_end):
    return create_model(
        f"""g (float[1, 2, 6, 4, 4] x) => (float[1, 2, {5 + pad_begin + pad_end}, 3, 3] y) {{
            y = Conv<pads = [{pad_begin}, 0, 0, {pad_end}, 0, 0]>(x, w) }}""",
        w=(2, 2, 2, 2, 2),
    )


def list_op_types(result):
    return [node.op_type for node in result.model.graph]


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_deform_conv_is_sampled_by_tap(group, offset_group):
    result = rewrite(create_deformable(group, offset_group), passes.lower_deform_conv_by_tap)
    assert result.ops.count("GridSample") == 6 * offset_group


@pytest.mark.parametrize("pads", [(0, 1), (1, 0)])
def test_uneven_depth_pads_become_a_slice(pads):
    assert rewrite(create_volume_conv(*pads), passes.lower_uneven_depth_pads).ops == ["Conv", "Slice"]
    assert "equal depth pads" in check_model(create_volume_conv(*pads), "bayes-e").survey.host_nodes[0].reason


def test_deform_conv_uses_the_vendor_grid_sample():
    result = compile_model(create_deformable(), "bayes-e", require_offload=True)
    assert result.report.verification.status == "verified"
    assert {node.domain for node in result.model.graph if node.op_type == "GridSample"} == {"horizon"}


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_modulated_weights_become_constant(op_type):
    rules = passes.scale_activations_instead_of_weights, passes.sum_squared_weights_by_matmul
    result = rewrite(create_modulated(op_type), *rules)
    assert set(result.fired) == {rule.name for rule in rules}
    assert next(node for node in result.model.graph if node.op_type == op_type).inputs[1].is_initializer()


@pytest.mark.parametrize("batch", [1, 2])
def test_space_to_batch_becomes_one_dilated_conv(batch):
    assert list_op_types(compile_model(create_space_to_batch(batch), "onnx")) == ["Conv"]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("op_type", "attributes"), [("RNN", ""), ("GRU", ""), ("GRU", ", linear_before_reset = 1"), ("LSTM", "")]
)
def test_directions_are_merged(op_type, attributes, batch):
    result = rewrite(create_recurrence(op_type, batch, attributes), passes.merge_recurrent_directions)
    (node,) = (node for node in result.model.graph if node.op_type == op_type)
    assert node.attributes.get_int("hidden_size") == 6


@parametrize_near_misses(
    [
        ("lower_uneven_depth_pads", create_volume_conv(1, 1), "unequal depth pads"),
        ("fuse_space_to_batch_conv", create_space_to_batch(2, "CRD"), "orders the batch differently"),
        ("scale_activations_instead_of_weights", create_modulated(style_shape="2, 1, 1, 3, 1"), "per channel"),
        (
            "sum_squared_weights_by_matmul",
            create_model("g (float[2, 3] x) => (float[1, 1] y) { s = Mul(x, x) y = ReduceSum(s) }"),
            "not a product with a constant",
        ),
        (
            "merge_recurrent_directions",
            create_recurrence("RNN", attributes=', activations = ["Tanh", "Relu"]'),
            "bounded defaults",
        ),
        (
            "cancel_transposes_around_chain",
            """g (float[2, 3, 4] x) => (float[4, 2, 3] y) {
                t = Transpose<perm = [1, 2, 0]>(x) r = Relu(t) y = Transpose<perm = [1, 2, 0]>(r) }""",
            "do not cancel",
        ),
        (
            "fold_crop_into_conv_pads",
            create_model(
                "g (float[1, 2, 6, 6] x) => (float[1, 2, 3, 4] y) { c = Conv(x, w) y = Slice(c, from, to, axes) }",
                **{"w": (2, 2, 3, 3), "from": [0], "to": [3], "axes": [2]},
            ),
            "exceeds the pads",
        ),
    ]
)
def test_near_miss_is_left_alone(name, model, reason):
    assert reason in get_match_failure(name, model)


def test_recurrence_is_unrolled_if_that_gives_one_subgraph_without_host_work():
    result = compile_model(create_gru_stack(1, 33), "tidl")
    assert (result.plan.subgraph_count, len(result.plan.host_fallbacks)) == (1, 0)


@pytest.mark.parametrize(("layer_count", "step_count", "tail"), [(2, 33, "Tanh"), (1, 12, "Round")])
def test_recurrence_stays_on_the_host_if_unrolling_is_slower(layer_count, step_count, tail):
    result = compile_model(create_gru_stack(layer_count, step_count, tail), "tidl")
    assert list_op_types(result).count("GRU") == layer_count
    assert result.report.after.estimate.microseconds <= result.report.before.estimate.microseconds
    assert "--require-offload" in result.report.after.host_nodes[0].remedy


def test_require_offload_unrolls_a_recurrence_that_gets_slower():
    assert "GRU" not in list_op_types(compile_model(create_gru_stack(2, 33), "tidl", require_offload=True))
