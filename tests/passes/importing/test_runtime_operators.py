"""ONNX Runtime's own operators become standard operators that agree with its kernels."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.passes.importing.runtime_models import Input, assert_expanded, build_model, compile_verified, draw_weights

TOKENS = Input(2, 3, 16)
MASKS = {
    "none": None,
    "keys": Input(2, 3, dtype=TensorProto.INT32, name="mask"),
    "queries and keys": Input(2, 3, 3, dtype=TensorProto.INT32, name="mask"),
    "ends": np.array([2, 3], np.int32),
    "ends and starts": np.array([2, 3, 0, 1], np.int32),
}


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Gelu", [TOKENS], {}),
        ("BiasGelu", [TOKENS, draw_weights(16)], {}),
        ("FastGelu", [TOKENS], {}),
        ("FastGelu", [TOKENS, draw_weights(16)], {}),
        ("QuickGelu", [TOKENS], {}),
        ("QuickGelu", [TOKENS], {"alpha": 1.0}),
        ("FusedConv", [Input(1, 2, 5, 5), draw_weights(3, 2, 3, 3)], {"activation": "Relu", "strides": [2, 2]}),
        (
            "FusedConv",
            [Input(1, 2, 5, 5), draw_weights(3, 2, 1, 1), draw_weights(3), Input(1, 3, 5, 5)],
            {"activation": "Clip", "activation_params": [-0.5, 1.0]},
        ),
        (
            "FusedConv",
            [Input(1, 2, 5, 5), draw_weights(3, 2, 1, 1)],
            {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
        ),
        (
            "FusedGemm",
            [Input(2, 4), draw_weights(3, 4), draw_weights(3)],
            {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1, "alpha": 2.0},
        ),
        ("FusedMatMul", [TOKENS, TOKENS], {"transB": 1, "alpha": 0.25}),
        ("FusedMatMul", [Input(4, 2, 3), Input(4, 2, 5)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
        ("SkipLayerNormalization", [TOKENS, Input(3, 16), draw_weights(16)], {}),
        ("RotaryEmbedding", [TOKENS, np.array([2]), draw_weights(8, 4), draw_weights(8, 4) + 1], {"interleaved": 1}),
        (
            "RotaryEmbedding",
            [Input(1, 2, 3, 8), np.array([[4, 0, 2]]), draw_weights(8, 2), draw_weights(8, 2) + 1],
            {"rotary_embedding_dim": 4, "num_heads": 2},
        ),
    ],
)
def test_fused_operator_is_expanded(op_type, operands, attributes):
    assert_expanded(build_model(op_type, operands, **attributes))


def test_simplified_layer_norm_is_expanded():
    assert_expanded(build_model("SimplifiedLayerNormalization", [TOKENS, draw_weights(16)], domain="", epsilon=0.1))


@pytest.mark.parametrize(("op_type", "count"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)])
def test_skip_layer_norm_returns_its_sum(op_type, count):
    parameters = [draw_weights(16) + index for index in range(count)]
    assert_expanded(build_model(op_type, [TOKENS, TOKENS, *parameters], ["y", "", "", "sum"], epsilon=0.01))


@pytest.mark.parametrize("mask", [MASKS["keys"], np.array([[1, 0, 1], [2, 1, 0]], np.int32), None])
def test_embed_layer_norm_is_expanded(mask):
    ids, segments = np.array([[1, 4, 2], [0, 3, 3]], np.int32), np.array([[0, 1, 1], [0, 0, 1]], np.int32)
    tables = [Input(5, 8), draw_weights(6, 8), draw_weights(2, 8), draw_weights(8), draw_weights(8) + 1]
    assert_expanded(build_model("EmbedLayerNormalization", [ids, segments, *tables, mask], ["y", "lengths", "sum"]))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_is_expanded(mask, unidirectional):
    operands = [TOKENS, draw_weights(16, 48), draw_weights(48), MASKS[mask]]
    assert_expanded(build_model("Attention", operands, num_heads=2, unidirectional=unidirectional))


def test_attention_with_a_cache_a_bias_and_unequal_sizes():
    cached = [TOKENS, draw_weights(16, 48), draw_weights(48), None, Input(2, 2, 2, 4, 8)]
    assert_expanded(build_model("Attention", cached, ["y", "present"], num_heads=2, unidirectional=1))
    biased = [TOKENS, draw_weights(16, 28), draw_weights(28), None, None, Input(1, 2, 3, 3)]
    assert_expanded(build_model("Attention", biased, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.3))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", ["none", "keys", "ends"])
def test_multi_head_attention_is_expanded(mask, unidirectional):
    operands = [TOKENS, TOKENS, TOKENS, draw_weights(48), MASKS[mask]]
    assert_expanded(build_model("MultiHeadAttention", operands, num_heads=2, unidirectional=unidirectional))


def test_multi_head_attention_with_a_cache_or_projected_keys():
    cache = Input(2, 2, 4, 8)
    cached = [TOKENS, TOKENS, TOKENS, None, None, None, cache, cache]
    assert_expanded(build_model("MultiHeadAttention", cached, ["y", "k", "v"], num_heads=2, unidirectional=1))
    assert_expanded(build_model("MultiHeadAttention", [TOKENS, cache, cache, draw_weights(48)], num_heads=2))


def build_group_query_attention(token_count, past_length, total_length, **attributes):
    cache = Input(1, 1, past_length, 16) if past_length else None
    lengths = [np.array([total_length - 1], np.int32), np.array(total_length, np.int32)]
    tables = [draw_weights(8, 8), draw_weights(8, 8) + 1] if attributes.get("do_rotary") else []
    operands = [Input(1, token_count, 32), *[Input(1, token_count, 16)] * 2, cache, cache, *lengths, *tables]
    return build_model("GroupQueryAttention", operands, ["y", "k", "v"], num_heads=2, kv_num_heads=1, **attributes)


@pytest.mark.parametrize("do_rotary", [0, 1])
@pytest.mark.parametrize(("token_count", "past_length"), [(3, 0), (1, 4)])
def test_group_query_attention_is_expanded(token_count, past_length, do_rotary):
    assert_expanded(
        build_group_query_attention(token_count, past_length, token_count + past_length, do_rotary=do_rotary)
    )


@pytest.mark.parametrize(
    "model", [build_group_query_attention(1, 6, 4), build_group_query_attention(3, 0, 3, local_window_size=1)]
)
def test_group_query_attention_with_spare_cache_or_a_window_stays(model):
    assert compile_verified(model) == {"com.microsoft.GroupQueryAttention"}


def test_runtime_operator_stays_for_the_onnx_target_and_on_request():
    model = build_model("Gelu", [TOKENS])
    assert compile_verified(model, "onnx") == compile_verified(model, keep_on_host=["y"]) == {"com.microsoft.Gelu"}


def test_operator_is_imported_although_part_of_it_stays_on_the_host():
    tables = [draw_weights(50, 32), draw_weights(16, 32), None, draw_weights(32), draw_weights(32) + 1]
    ids = Input(1, 16, dtype=TensorProto.INT32)
    assert_expanded(build_model("EmbedLayerNormalization", [ids, None, *tables], ["y", "lengths"]), target="tidl")


def draw_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("zero_points", ["none", "packed", "float"])
@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_nbits_is_expanded(bits, zero_points):
    if (bits, zero_points) == (8, "float"):
        pytest.skip("ONNX Runtime has no kernel for it")
    given = {"none": None, "packed": draw_bytes(5 * -(-3 * bits // 8)), "float": draw_weights(15)}[zero_points]
    operands = [Input(2, 40), draw_bytes(5, 3, 2 * bits), draw_weights(15), given, None, draw_weights(5)]
    assert_expanded(build_model("MatMulNBits", operands, K=40, N=5, bits=bits, block_size=16))


@pytest.mark.parametrize("zero_points", [None, draw_bytes(6, 1)])
def test_gather_block_quantized_is_expanded(zero_points):
    operands = [draw_bytes(6, 16), np.array([[5, 0, 2]]), draw_weights(6, 2), zero_points]
    assert_expanded(build_model("GatherBlockQuantized", operands, block_size=16))
