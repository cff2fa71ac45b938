import numpy as np
import onnx
import pytest

import passes
from compiler.testing import assert_same_function, rewrite
from tests.near_misses import get_match_failure, parametrize_near_misses
from tests.small_models import build_one_node_model


def generate_weights(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("rule", [passes.gemm_as_matmul, passes.gemm_as_linear_layer], ids=repr)
@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    "bias", [None, generate_weights(), generate_weights(5), generate_weights(3, 1), (3, 5)], ids=range(5)
)
def test_gemm_lowering_preserves_values(rule, transpose_a, transpose_b, bias):
    operands = [(4, 3) if transpose_a else (3, 4), generate_weights(5, 4) if transpose_b else generate_weights(4, 5)]
    assert rewrite(
        build_one_node_model("Gemm", [*operands, bias], alpha=0.5, beta=-2.0, transA=transpose_a, transB=transpose_b),
        rule,
    ).changed


def test_linear_layer_is_unchanged():
    assert not rewrite(
        build_one_node_model("Gemm", [(3, 4), generate_weights(5, 4), generate_weights(5)], transB=1),
        passes.gemm_as_linear_layer,
    ).changed


@pytest.mark.parametrize(
    ("name", "left", "right", "fires"),
    [
        ("vectors_as_matrices", (4,), (2, 4, 3), True),
        ("vectors_as_matrices", (2, 3, 4), generate_weights(4), True),
        ("vectors_as_matrices", (4,), (4,), True),
        ("vectors_as_matrices", (3, 4), (4, 2), False),
        ("matmul_in_four_axes", (2, 1, 2, 3, 4), (3, 1, 4, 5), True),
        ("matmul_in_four_axes", (2, 3, 2, 3, 4), generate_weights(4, 5), True),
        ("matmul_in_four_axes", (3, 4), (2, 4, 5), True),
        ("matmul_in_four_axes", (1, 2, 3, 4), (1, 2, 4, 5), False),
        ("matmul_with_whole_batches", (3, 4), (2, 4, 5), True),
        ("matmul_with_whole_batches", (2, 3, 4), generate_weights(4, 5), False),
        ("matmul_per_head", (2, 3, 3, 4), (3, 4, 5), True),
        ("matmul_per_head", (3, 4), (1, 2, 4, 5), True),
        ("matmul_per_head", (2, 3, 4), (4, 5), False),
        ("matmul_transposed", generate_weights(3, 4), (2, 4, 5), True),
        ("matmul_transposed", (3, 4), (4, 5), False),
        ("matmul_as_gemm", (2, 3, 4), generate_weights(4, 5), True),
        ("matmul_as_gemm", (2, 3, 4), generate_weights(2, 4, 5), False),
        *[("matmul_as_conv", shape, generate_weights(4, 5), True) for shape in [(4,), (1, 4), (2, 3, 4), (2, 3, 2, 4)]],
        ("matmul_as_conv", (3, 4), (4, 5), False),
        ("left_matmul_as_conv", generate_weights(3, 4), (2, 2, 4, 5), True),
        ("left_matmul_as_conv", generate_weights(3, 4), (4,), False),
        ("matmul_in_halves", (2, 2049), generate_weights(2049, 3), True),
        ("matmul_in_halves", (2049, 2), (2, 3), True),
        ("matmul_in_halves", (2, 3), (2, 3, 2049), True),
        ("matmul_in_halves", (2, 3), (3, 4), False),
    ],
)
def test_matmul_lowering_fires_only_on_matching_shapes(name, left, right, fires):
    assert rewrite(build_one_node_model("MatMul", [left, right]), getattr(passes, name)).changed == fires


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bnc, bchw -> bnhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ii->i", [(3, 3)]),
        ("ii", [(3, 3)]),
        ("ba", [(2, 3)]),
        ("i,j->ij", [(3,), (4,)]),
        ("i,i", [(3,), (3,)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("oc,bchw->bohw", [generate_weights(5, 3), (2, 3, 4, 4)]),
        ("bij,bjk->bik", [("n", "rows", 3), ("n", 3, "rows")]),
    ],
)
def test_einsum_is_lowered(equation, shapes):
    assert (
        "Einsum" not in rewrite(build_one_node_model("Einsum", shapes, equation=equation), passes.einsum_as_matmuls).ops
    )


@pytest.mark.parametrize("seed", range(15))
def test_random_einsum_is_lowered(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcde", rng.integers(1, 4, 5).tolist()))
    terms = ["".join(rng.permutation(list(sizes))[: rng.integers(1, 5)]) for _ in range(rng.integers(2, 4))]
    result = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.6)
    source = build_one_node_model(
        "Einsum", [tuple(map(sizes.get, term)) for term in terms], equation=f"{','.join(terms)}->{result}"
    )
    assert rewrite(source, passes.einsum_as_matmuls).changed


QKV_SHAPES = [(2, 4, 3, 8), (2, 4, 5, 8), (2, 4, 5, 6)]
MASK_WITH_EMPTY_ROW = np.array([[0] * 5, [1, 0, 1, 0, 1], [1] * 5], bool)


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        (QKV_SHAPES, 1, {}),
        (QKV_SHAPES, 1, {"is_causal": 1, "scale": 0.3}),
        ([*QKV_SHAPES, (3, 5)], 1, {"softcap": 1.5}),
        ([*QKV_SHAPES, MASK_WITH_EMPTY_ROW], 1, {}),
        ([*QKV_SHAPES, np.where(MASK_WITH_EMPTY_ROW, generate_weights(3, 5), -np.inf)], 1, {}),
        ([(2, 3, 32), (2, 5, 16), (2, 5, 12)], 1, {"q_num_heads": 4, "kv_num_heads": 2}),
        ([(1, 4, 3, 8), (1, 2, 3, 8), (1, 2, 3, 8), None, (1, 2, 2, 8), (1, 2, 2, 8)], 3, {"is_causal": 1}),
    ],
)
def test_attention_is_decomposed(inputs, outputs, attributes):
    assert rewrite(
        build_one_node_model("Attention", inputs, outputs, **attributes), passes.attention_as_matmuls
    ).changed


def test_attention_with_padded_keys_is_inlined_from_its_definition():
    source = build_one_node_model("Attention", [*QKV_SHAPES, None, None, None, np.array([4, 5])])
    assert not rewrite(source, passes.attention_as_matmuls).changed
    assert rewrite(source, passes.inline_definition).changed


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([(2, 3, 4, 8), (2, 4, 4), (2, 4, 4)], {}),
        (
            [(1, 4, 24), generate_weights(9, 2), generate_weights(9, 2), np.array([[3, 0, 8, 1]])],
            {"num_heads": 3, "rotary_embedding_dim": 4},
        ),
    ],
)
def test_rotary_embedding_is_decomposed(inputs, attributes, interleaved):
    source = build_one_node_model("RotaryEmbedding", inputs, interleaved=interleaved, **attributes)
    assert rewrite(source, passes.rotary_embedding_as_products).changed


def build_recurrent_model(op_type, steps=3, direction="forward", extra_inputs=(), **attributes):
    direction_count, gates_size = 1 + (direction == "bidirectional"), 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    inputs = [
        (steps, 2, 4),
        generate_weights(direction_count, gates_size, 4),
        generate_weights(direction_count, gates_size, 3),
        generate_weights(direction_count, 2 * gates_size),
        *extra_inputs,
    ]
    return build_one_node_model(
        op_type, inputs, 2 + (op_type == "LSTM"), hidden_size=3, direction=direction, **attributes
    )


@pytest.mark.parametrize("op_type", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrence_is_unrolled(op_type, direction):
    assert op_type not in rewrite(build_recurrent_model(op_type, direction=direction), passes.unroll_recurrence).ops


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("GRU", {"linear_before_reset": 1, "extra_inputs": [None, (1, 2, 3)]}),
        ("GRU", {"clip": 0.4}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"extra_inputs": [np.array([3, 3], np.int32), (1, 2, 3), (1, 2, 3), generate_weights(1, 9)]}),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("RNN", {"activations": ["Relu"], "steps": 1}),
    ],
)
def test_recurrence_with_options_is_unrolled(op_type, options):
    assert rewrite(build_recurrent_model(op_type, **options), passes.unroll_recurrence).changed


def test_batch_first_recurrence_equals_the_transposed_one():
    source = build_recurrent_model("LSTM", direction="bidirectional")
    batch_first = onnx.ModelProto.FromString(source.SerializeToString())
    (cell,), perms = batch_first.graph.node, [(1, 2, 0, 3), (1, 0, 2), (1, 0, 2)]
    cell.attribute.append(onnx.helper.make_attribute("layout", 1))
    output_transposes = [
        onnx.helper.make_node("Transpose", [f"{name}'"], [name], perm=p) for name, p in zip(cell.output, perms)
    ]
    cell.input[0], cell.output[:] = "in0'", [node.input[0] for node in output_transposes]
    batch_first.graph.node.insert(0, onnx.helper.make_node("Transpose", ["in0"], ["in0'"], perm=(1, 0, 2)))
    batch_first.graph.node.extend(output_transposes)
    assert_same_function(source, passes.Rewrites([passes.unroll_recurrence])(batch_first).model)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"steps": 129}, "128 steps"), ({"extra_inputs": [np.array([3, 2], np.int32)]}, "sequence_lens")],
)
def test_long_or_ragged_sequence_is_not_unrolled(options, reason):
    assert reason in rewrite(build_recurrent_model("GRU", **options), passes.unroll_recurrence).why_not(
        passes.unroll_recurrence
    )


@parametrize_near_misses(
    [
        ("gemm_as_matmul", build_one_node_model("Gemm", [(3, 4), (4, 5)], dtype="int32", alpha=0.5), "integers"),
        ("einsum_as_matmuls", build_one_node_model("Einsum", [("n", "n")], equation="ii->i"), "static"),
        (
            "rotary_embedding_as_products",
            build_one_node_model("RotaryEmbedding", [(2, 3, 4, "n"), (2, 4, 4), (2, 4, 4)]),
            "static",
        ),
        ("attention_as_matmuls", build_one_node_model("Attention", [*QKV_SHAPES, (3, 4)]), "shorter than the keys"),
    ]
)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model)
