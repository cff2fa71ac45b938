import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from compiler import compile_model
from compiler.testing import assert_same_function
from compiler.verification.comparison import compare_models
from passes import AssignLayout, Spell
from passes.layout.builder import LayoutBuilder
from passes.layout.pixels import rearrange_pixels, transpose_to_nchw, transpose_to_nhwc
from passes.layout.rewriter import RegionRewriter
from patterns import Builder, Editor, MatchFailure, Tensor
from patterns.graph.annotations import ORIGIN
from patterns.graph.constants import Constants
from targets import find_target


class ModelBuilder:
    """Builds a test model with one input `x` of `shape` and seeded random weights."""

    def __init__(self, *shape, seed=0):
        self.op, self.random = Builder(Constants()), np.random.default_rng(seed)
        self.x = Tensor(ir.Value(name="x", shape=ir.Shape(shape), type=ir.TensorType(ir.DataType.FLOAT)), self.op)

    def make_weights(self, *shape):
        return self.random.standard_normal(shape) / math.sqrt(shape[0] if len(shape) == 2 else 2)

    def add_linear(self, x, width):
        return x @ self.make_weights(x.shape[-1], width) + self.make_weights(width)

    def add_norm(self, x):
        return self.op.LayerNormalization(x, 1 + self.make_weights(x.shape[-1]), self.make_weights(x.shape[-1]))

    def add_token_embedding(self, width=24):
        nchw = self.op.Conv(self.x, self.make_weights(width, self.x.shape[1], 3, 3) / 3, pads=[1] * 4)
        return self.op.transpose(nchw, (0, 2, 3, 1))

    def add_attention(self, x, context=None, heads=3, fused=False, bias=False):
        op, (batch, count, width) = self.op, x.shape
        if fused:
            packed = op.transpose(
                op.reshape(self.add_linear(x, 3 * width), (batch, count, 3, heads, -1)), (2, 0, 3, 1, 4)
            )
            q, k, v = (op.Gather(packed, np.array(index), axis=0) for index in range(3))
        else:
            sources = x, context or x, context or x
            q, k, v = (
                op.transpose(
                    op.reshape(self.add_linear(graph_builder, width), (*graph_builder.shape[:2], heads, -1)),
                    (0, 2, 1, 3),
                )
                for graph_builder in sources
            )
        scores = q @ op.transpose(k, (0, 1, 3, 2)) * 0.3
        scores = scores + self.make_weights(*scores.shape) if bias else scores
        return self.add_linear(op.reshape(op.transpose(op.Softmax(scores) @ v, (0, 2, 1, 3)), x.shape), width)

    def build_model(self, *outputs):
        self.op.keep_only(output.value for output in outputs)
        graph = ir.Graph(
            [self.x.value], [o.value for o in outputs], nodes=self.op.nodes, opset_imports={"": 24}, name="g"
        )
        model = ir.Model(graph, ir_version=11)
        Editor(model).flush()
        return model


def build_class_token_attention(graph_builder, fused):
    x = graph_builder.op.reshape(graph_builder.add_token_embedding(), (1, -1, 24))
    x = graph_builder.op.Concat(graph_builder.make_weights(1, 1, 24), x, axis=1) + graph_builder.make_weights(
        1, x.shape[1] + 1, 24
    )
    for _ in range(2):
        x = x + graph_builder.add_attention(graph_builder.add_norm(x), fused=fused)
        x = x + graph_builder.add_linear(
            graph_builder.op.Gelu(graph_builder.add_linear(graph_builder.add_norm(x), 48)), 24
        )
    return graph_builder.add_linear(graph_builder.op.Gather(graph_builder.add_norm(x), np.array(0), axis=1), 10)


def roll_spatial_axes(op, x, offset):
    for axis in 1, 2:
        x = op.concat([op.slice(x, axis, offset, 6), op.slice(x, axis, 0, offset)], axis)
    return x


def build_window_attention(graph_builder, shifted):
    op, x = graph_builder.op, graph_builder.add_token_embedding()
    x = x + graph_builder.add_linear(x, 24)
    for _ in range(2):
        y = roll_spatial_axes(op, graph_builder.add_norm(x), 1) if shifted else graph_builder.add_norm(x)
        y = op.reshape(op.transpose(op.reshape(y, (2, 3, 2, 3, 24)), (0, 2, 1, 3, 4)), (4, 9, 24))
        y = graph_builder.add_attention(y, fused=True, bias=True)
        y = op.reshape(op.transpose(op.reshape(y, (2, 2, 3, 3, 24)), (0, 2, 1, 3, 4)), x.shape)
        x = x + (roll_spatial_axes(op, y, 5) if shifted else y)
    merged = op.reshape(op.transpose(op.reshape(x, (3, 2, 6, 24)), (0, 2, 1, 3)), (1, 3, 3, 96))
    return op.ReduceMean(graph_builder.add_linear(graph_builder.add_norm(merged), 16), [1, 2], keepdims=0)


def build_talking_heads_attention(graph_builder, _):
    op, x = graph_builder.op, graph_builder.op.reshape(graph_builder.add_token_embedding(), (1, -1, 24))
    q, k, v = (op.transpose(op.reshape(graph_builder.add_linear(x, 24), (1, -1, 3, 8)), (0, 2, 1, 3)) for _ in range(3))
    scores = op.Conv(
        q @ op.transpose(k, (0, 1, 3, 2)), graph_builder.make_weights(3, 3, 1, 1), graph_builder.make_weights(3)
    )
    mixed = op.Conv(op.Softmax(scores), graph_builder.make_weights(3, 3, 1, 1)) @ v
    return op.reshape(op.transpose(mixed, (0, 1, 3, 2)), (1, 24, 14, 14))


def build_spatial_reduction_attention(graph_builder, _):
    op, x = graph_builder.op, graph_builder.add_norm(graph_builder.add_token_embedding())
    pooled = op.Conv(op.transpose(x, (0, 3, 1, 2)), graph_builder.make_weights(24, 24, 2, 2) / 4, strides=(2, 2))
    context = graph_builder.add_norm(op.transpose(op.reshape(pooled, (1, 24, -1)), (0, 2, 1)))
    return op.transpose(
        op.reshape(graph_builder.add_attention(op.reshape(x, (1, -1, 24)), context), x.shape), (0, 3, 1, 2)
    )


def build_channel_attention(graph_builder, _):
    op, x = graph_builder.op, graph_builder.op.reshape(graph_builder.add_token_embedding(), (1, -1, 24))
    q, k, v = (
        op.transpose(op.reshape(graph_builder.add_linear(x, 24), (1, -1, 2, 12)), (0, 2, 3, 1)) for _ in range(3)
    )
    q = q / op.Max(op.ReduceL2(q, [3]), 1e-6)
    mixed = op.Softmax(q @ op.transpose(k, (0, 1, 3, 2))) @ v
    return op.reshape(mixed, (1, 24, 14, 14))


@pytest.mark.parametrize(
    ("build", "variant"),
    [(build_class_token_attention, False), (build_class_token_attention, True),
     (build_window_attention, False), (build_window_attention, True),
     (build_spatial_reduction_attention, None), (build_talking_heads_attention, None), (build_channel_attention, None)],
)  # fmt: skip
def test_attention_compiles_to_one_subgraph_of_rank_4(build, variant):
    size = 14 if build in (build_class_token_attention, build_talking_heads_attention, build_channel_attention) else 6
    graph_builder = ModelBuilder(1, 3, size, size)
    result = compile_model(graph_builder.build_model(build(graph_builder, variant)), "bayes-e")
    assert result.report.verification.status == "verified"
    assert result.report.count_rewrites()["assign-layout"]
    assert result.report.after.subgraphs == 1
    assert result.report.verification.tensors > 1
    assert {node.op for node in result.report.after.host_nodes} <= {"Reshape"}
    assert max(len(value.shape) for node in result.model.graph for value in node.outputs) == 4


def compile_and_list_op_types(graph_builder, output):
    """Compile `output`, assert one verified subgraph of rank 4 or less, and return its operator types."""
    compiled = compile_model(graph_builder.build_model(output), "bayes-e")
    assert compiled.report.verification.status == "verified"
    assert compiled.report.after.subgraphs == 1
    assert max(len(value.shape) for node in compiled.model.graph for value in node.outputs) <= 4
    return [node.op_type for node in compiled.model.graph]


def test_softmax_and_sum_over_two_branches_become_elementwise():
    graph_builder = ModelBuilder(1, 64, 16, 16)
    op = graph_builder.op
    branches = graph_builder.op.reshape(graph_builder.op.Relu(graph_builder.x), (1, 2, 32, 16, 16))
    logits = op.Conv(
        op.ReduceMean(op.ReduceSum(branches, [1], keepdims=0), [2, 3]), graph_builder.make_weights(64, 32, 1, 1)
    )
    branch_weights = op.Softmax(op.reshape(logits, (1, 2, 32, 1, 1)), axis=1)
    ops = compile_and_list_op_types(graph_builder, op.Tanh(op.ReduceSum(branches * branch_weights, [1], keepdims=0)))
    assert ops.count("Sigmoid") == 2
    assert not {"Reshape", "Transpose", "ReduceSum"} & set(ops)


@pytest.mark.parametrize(("target", "is_banded"), [("bernoulli2", True), ("bayes-e", False)])
def test_vector_conv_becomes_banded_matrix_when_cost_is_lower(target, is_banded):
    graph_builder = ModelBuilder(1, 1024, 4, 4)
    op, x = graph_builder.op, graph_builder.op.Tanh(graph_builder.x)
    pooled = op.reshape(op.ReduceMean(x, [2, 3], keepdims=0), (1, 1, -1))
    row = op.Conv(pooled, graph_builder.make_weights(1, 1, 5), graph_builder.make_weights(1), pads=[2, 2])
    result = compile_model(graph_builder.build_model(op.Tanh(x * op.reshape(op.Sigmoid(row), (1, -1, 1, 1)))), target)
    assert result.report.verification.status == "verified"
    assert not result.report.after.host_nodes
    assert (
        any(
            len(value.shape) > 1 and value.shape[:2] == (1024, 1024)
            for value in result.model.graph.initializers.values()
        )
        == is_banded
    )


def test_spatial_map_times_channel_vector_is_not_unrolled():
    graph_builder = ModelBuilder(1, 3, 12, 12)
    op = graph_builder.op
    x = graph_builder.op.transpose(graph_builder.add_norm(graph_builder.add_token_embedding()), (0, 3, 1, 2))
    gated = op.Tanh(op.slice(x, 1, 0, 1)) * op.Tanh(op.ReduceMean(x, [2, 3]))
    ops = compile_and_list_op_types(
        graph_builder, op.Tanh(op.transpose(graph_builder.add_norm(op.transpose(gated, (0, 2, 3, 1))), (0, 3, 1, 2)))
    )
    assert len(ops) < 30


def test_cosine_attention_normalizes_heads_without_gather():
    graph_builder = ModelBuilder(1, 3, 12, 12)
    op, x = graph_builder.op, graph_builder.op.reshape(graph_builder.add_token_embedding(), (1, -1, 24))
    q, k, v = (op.transpose(op.reshape(graph_builder.add_linear(x, 24), (1, -1, 3, 8)), (0, 2, 1, 3)) for _ in range(3))
    q, k = (y / op.Max(op.ReduceL2(y, [3]), 1e-6) for y in (q, k))
    mixed = op.Softmax(q @ op.transpose(k, (0, 1, 3, 2))) @ v
    assert "Gather" not in compile_and_list_op_types(
        graph_builder, op.Tanh(op.reshape(op.transpose(mixed, (0, 1, 3, 2)), (1, 24, 12, 12)))
    )


def test_1d_convolutions_stay_nchw_between_layers():
    graph_builder = ModelBuilder(1, 8, 64)
    x = graph_builder.x
    for _ in range(3):
        x = graph_builder.op.Gelu(graph_builder.op.Conv(x, graph_builder.make_weights(8, 8, 3) / 3, pads=[1, 1]))
    assert compile_and_list_op_types(graph_builder, x).count("Reshape") == 2


def test_rank_5_transpose_is_decomposed_to_rank_4():
    graph_builder = ModelBuilder(4, 6, 8, 10, 12)
    graph = compile_model(
        graph_builder.build_model(
            graph_builder.op.Tanh(graph_builder.op.transpose(graph_builder.op.Tanh(graph_builder.x), (0, 3, 1, 4, 2)))
        ),
        "bayes-e",
    ).model.graph
    assert {len(node.outputs[0].shape) for node in graph if node.op_type == "Transpose"} == {4}


def test_rotated_residual_stream_has_no_mean_subtraction_or_scale():
    graph_builder = ModelBuilder(1, 3, 6, 6)
    graph = AssignLayout("bayes-e")(
        graph_builder.build_model(build_class_token_attention(graph_builder, True))
    ).model.graph
    softmax_count = 2  # the small heads of a block are stacked
    assert [node.op_type for node in graph].count("Sub") == softmax_count
    assert "Mul" not in [node.op_type for node in graph]


def test_attention_heads_are_scheduled_sequentially():
    graph_builder = ModelBuilder(1, 3, 12, 12)
    graph = AssignLayout("bayes-e")(
        graph_builder.build_model(build_spatial_reduction_attention(graph_builder, None))
    ).model.graph
    assert [node.op_type for node in graph if node.op_type in ("MatMul", "Exp")] == ["MatMul", "Exp", "MatMul"] * 3


def test_mismatch_inside_region_is_detected_when_outputs_match():
    graph_builder = ModelBuilder(1, 3, 6, 6)
    model = graph_builder.build_model(build_class_token_attention(graph_builder, True) * 1e-9 + 1.0)
    result = compile_model(model, "bayes-e").model
    weights = next(node for node in result.graph if node.op_type == "Conv" and node.outputs[0].shape[1] == 48).inputs[1]
    weights.const_value = ir.tensor(weights.const_value.numpy() * 2)
    assert compare_models(model, result, inner=False).status == "verified"
    assert compare_models(model, result).status == "mismatch"


@pytest.mark.parametrize(("cost_multiplier", "is_rewritten"), [(1.0, False), (3.0, True)])
def test_attention_cost_multiplier_enables_rewrite(cost_multiplier, is_rewritten):
    graph_builder = ModelBuilder(1, 16, 384)
    target = find_target("bayes-e")
    target = replace(target, cost=replace(target.cost, attention_cost_multiplier=cost_multiplier))
    assert (
        AssignLayout(target)(
            graph_builder.build_model(graph_builder.add_attention(graph_builder.op.Tanh(graph_builder.x), heads=8))
        ).modified
        == is_rewritten
    )


@pytest.mark.parametrize(("is_last", "is_rewritten"), [(True, False), (False, True)])
def test_final_reshape_on_host_is_not_rewritten(is_last, is_rewritten):
    graph_builder = ModelBuilder(1, 32, 32, 32)
    y = graph_builder.op.reshape(
        graph_builder.op.Conv(graph_builder.x, graph_builder.make_weights(32, 32, 3, 3), pads=[1] * 4), (1, 32, 16, 64)
    )
    y = y if is_last else graph_builder.op.Conv(y, graph_builder.make_weights(32, 32, 3, 3))
    assert (
        bool(
            compile_model(graph_builder.build_model(y), "bayes-e", verify=False).report.count_rewrites()[
                "assign-layout"
            ]
        )
        == is_rewritten
    )


@pytest.mark.parametrize("target", ["onnx", "tidl"])
def test_layout_is_unchanged_when_cost_does_not_improve(target):
    graph_builder = ModelBuilder(1, 3, 6, 6)
    assert not compile_model(
        graph_builder.build_model(build_class_token_attention(graph_builder, True)), target
    ).report.count_rewrites()["assign-layout"]


@pytest.mark.parametrize("seed", range(12))
def test_rearrange_pixels_matches_gather(seed):
    graph_builder = ModelBuilder(2, 3, 4, 6, seed=seed)
    random, order = graph_builder.random, np.arange(48)
    pixels = [
        order.reshape(2, 2, 2, 3, 2).transpose(random.permutation(5)),
        random.permutation(order)[:24],
        np.roll(order.reshape(2, 4, 6), seed, (1, 2)),
        order.reshape(2, 4, 6)[:, ::2, 1::2],
    ][seed % 4]
    pixels = pixels if pixels.ndim == 3 else pixels.reshape(1, 4, -1)
    actual = graph_builder.build_model(
        graph_builder.op.Neg(rearrange_pixels(graph_builder.op, graph_builder.x, pixels))
    )
    reference = ModelBuilder(2, 3, 4, 6)
    rows = reference.op.reshape(reference.op.transpose(reference.x, (0, 2, 3, 1)), (48, 3))
    expected = reference.build_model(
        reference.op.Neg(reference.op.transpose(reference.op.Gather(rows, pixels), (0, 3, 1, 2)))
    )
    for model in actual, expected:
        for index, value in enumerate(node.outputs[0] for node in reversed(model.graph)):
            value.name = f"{id(model)}_{index}" if index else "y"
    assert_same_function(expected, actual)


def test_nhwc_parts_are_concatenated_at_rank_3():
    graph_builder = ModelBuilder(1, 1, 6, 4)
    rows = [transpose_to_nchw(graph_builder.op, graph_builder.op.Tanh(graph_builder.x) * scale) for scale in (2, 3)]
    concatenated = transpose_to_nhwc(graph_builder.op, graph_builder.op.concat(rows, 3))
    assert concatenated.shape == (1, 1, 12, 4)
    graph = graph_builder.build_model(concatenated).graph
    assert [len(node.outputs[0].shape) for node in graph if node.op_type in ("Concat", "Transpose")] == [3]


class ForcedAssignLayout(AssignLayout):
    """Rewrites every region, regardless of cost."""

    def _select_candidate(self, planner, region):
        rewriter = RegionRewriter(LayoutBuilder(planner), set(region), adopt_window_order=len(region) % 2)
        candidate = self._build_candidate(rewriter, region)
        return candidate and (candidate, rewriter)


def add_random_operator(graph_builder, tensors):
    op, random, x = graph_builder.op, graph_builder.random, tensors[-1]
    axis, width = int(random.integers(x.rank)), int(random.choice([1, 4, 6]))
    size = x.shape[axis]

    def choose_tensor(predicate):
        matches = [y for y in tensors if predicate(y)]
        return matches[random.integers(len(matches))]

    def build_random_reshape():
        factors = [p for p in (2, 3, 5, 7) for n in range(1, 12) if x.size % p**n == 0]
        sizes = np.ones(random.integers(2, 6), int)
        np.multiply.at(sizes, random.integers(len(sizes), size=len(factors)), factors)
        sizes[0] *= x.size // sizes.prod()
        return op.reshape(x, sizes.tolist())

    def build_matmul():
        y = choose_tensor(lambda y: y.shape == x.shape)
        swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return (x @ op.transpose(y, swap) if random.integers(2) else op.transpose(x, swap) @ y) * 0.2

    def choose_broadcast_shape():
        return [n if random.integers(2) else 1 for n in x.shape]

    operator_builders = [
        lambda: op.transpose(x, random.permutation(x.rank).tolist()),
        lambda: op.reshape(x, (*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])) if size % 2 == 0 else x,
        lambda: op.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :])) if x.rank > 2 else x,
        build_random_reshape,
        lambda: op.slice(x, axis, int(random.integers(size)), size, int(random.integers(1, 3))),
        lambda: op.Gather(x, random.integers(-size, size, width), axis=axis),
        lambda: op.split(x, axis, [1, size - 1])[random.integers(2)] if size > 1 else x,
        lambda: op.concat([x, choose_tensor(lambda y: y.shape == x.shape)], axis),
        lambda: op.Concat(graph_builder.make_weights(*x.shape), x, axis=axis),
        lambda: op.Pad(x, random.integers(0, 2, 2 * x.rank)),
        lambda: op.Expand(x, [2 if n == 1 else n for n in x.shape]),
        lambda: op.Tile(x, [1 + (a == axis) for a in range(x.rank)]),
        lambda: graph_builder.add_linear(x, width),
        lambda: x + graph_builder.add_linear(graph_builder.add_norm(x), x.shape[-1]) if x.shape[-1] > 3 else x,
        lambda: graph_builder.make_weights(width, x.shape[-2]) @ x,
        lambda: op.Conv(x, graph_builder.make_weights(width, x.shape[1], *[1] * (x.rank - 2))) if 2 < x.rank < 5 else x,
        lambda: op.Conv(x, graph_builder.make_weights(width, x.shape[1], 3, 3), pads=[1] * 4) if x.rank == 4 else x,
        build_matmul,
        build_matmul,
        lambda: op.Softmax(x, axis=axis),
        lambda: op.LayerNormalization(x, graph_builder.make_weights(*x.shape[axis:]), axis=axis, epsilon=0.1),
        lambda: op.RMSNormalization(x, graph_builder.make_weights(x.shape[-1]), epsilon=0.1),
        lambda: (
            op.InstanceNormalization(x, *graph_builder.make_weights(2, x.shape[1]), epsilon=0.1) if x.rank > 2 else x
        ),
        lambda: x * op.emit(random.choice(["ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2"]), [x, [axis]], {})[0],
        lambda: op.ReduceMean(x, sorted({axis, int(random.integers(x.rank))})),
        lambda: x * graph_builder.make_weights(*choose_broadcast_shape()),
        lambda: graph_builder.make_weights(*choose_broadcast_shape()) - x,
        lambda: op.Max(x, graph_builder.make_weights(*choose_broadcast_shape())),
        lambda: op.Tanh(x),
        lambda: (
            x
            + choose_tensor(
                lambda y: y.rank <= x.rank and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1]))
            )
        ),
    ]
    return operator_builders[random.integers(len(operator_builders))]()


def build_random_model(seed):
    graph_builder = ModelBuilder(*[(1, 6, 4, 4), (2, 4, 2, 6), (1, 10, 8), (6, 4)][seed % 4], seed=seed)
    tensors = [graph_builder.op.Tanh(graph_builder.x)]
    while len(tensors) < 10:
        try:
            result = add_random_operator(graph_builder, tensors)
        except MatchFailure:
            continue
        if result not in tensors and result.size < 4000 and result.rank <= 6:
            tensors.append(result)
    return graph_builder.build_model(tensors[-1], tensors[5])


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_values(seed):
    model = build_random_model(seed)
    assert_same_function(model, Spell("onnx")(ForcedAssignLayout("bayes-e")(model).model).model)


def test_most_random_graphs_are_rewritten():
    def is_rewritten(model):
        return any(ORIGIN.get(node) is not None for node in ForcedAssignLayout("bayes-e")(model).model.graph)

    assert sum(is_rewritten(build_random_model(seed)) for seed in range(10)) >= 9
