import itertools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from compiler import CompileError, compile_model, run_model
from patterns import x
from patterns.ops import Conv, Relu
from targets import CostModel, HostReason, PlacementModel, Target
from targets.placement import FusionMatch
from tests.small_models import build_model_from_text

_SUPPORTED_OPS = "Add Conv DequantizeLinear GlobalAveragePool QuantizeLinear Relu Resize Sin Tanh"
TARGET = Target(
    name="example",
    opset=13,
    ops={name: [] for name in _SUPPORTED_OPS.split()},
    layers={"Conv+ReLU": Relu(Conv(x, ...))},
)
FREE_TRANSFERS = replace(TARGET, cost=CostModel(crossing_us=0, crossing_bytes_per_us=1e9))
NO_REWRITES = {"skip": ["simplify", "merge-duplicates", "fuse", "fold-weights", "choose-forms", "legalize", "tidy"]}
INPUT, WEIGHTS = "float[1,8,32,32] x", (8, 8, 3, 3)


def list_partitions(model, target=TARGET, **options):
    result = compile_model(model, target, **NO_REWRITES, **options)
    return [(part.name, " ".join(part.nodes)) for part in result.partitions]


def generate_random_graph(seed):
    """Return a model and its minimum subgraph count: the largest number of accelerator segments on any path."""
    rng, lines, used_names = np.random.default_rng(seed), [], set()
    partition_counts, is_offloaded = {"x": 0}, {"x": False}
    for index in range(rng.integers(3, 30)):
        op = rng.choice(["Add", "Add", "Sin", "Tanh", "GlobalAveragePool", "Atan", "Max"])
        operands = list(rng.choice(list(partition_counts)[-6:], 2 if op in ("Add", "Max") else 1))
        name = f"t{index}"
        is_offloaded[name] = op in TARGET.ops
        partition_counts[name] = max(
            partition_counts[operand] + (is_offloaded[name] and not is_offloaded[operand]) for operand in operands
        )
        lines.append(f"{name} = {op}({', '.join(operands)})")
        used_names.update(operands)
    outputs = [name for name in list(partition_counts)[1:] if name not in used_names or rng.random() < 0.1]
    return build_model_from_text("; ".join(lines), INPUT, " ".join(outputs), 13), max(partition_counts.values())


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_split_into_minimal_ordered_partitions(seed, tmp_path):
    model, min_subgraphs = generate_random_graph(seed)
    target = [FREE_TRANSFERS, TARGET, replace(TARGET, placement=PlacementModel(host_tail_only=True))][seed % 3]
    result = compile_model(model, target, verify=False, **NO_REWRITES)
    partition_indices = {name: index for index, part in enumerate(result.partitions) for name in part.nodes}
    assert list(partition_indices) == [node.name for node in result.model.graph]
    for node in result.model.graph:
        assert all(partition_indices[producer.name] <= partition_indices[node.name] for producer in node.predecessors())
        assert node.op_type in TARGET.ops or not result.partitions[partition_indices[node.name]].on_accelerator
    assert all(a.on_accelerator != b.on_accelerator for a, b in itertools.pairwise(result.partitions))
    assert (
        result.report.after.subgraphs == min_subgraphs
        if target is FREE_TRANSFERS
        else result.report.after.subgraphs <= min_subgraphs
    )
    result.split(tmp_path)
    np.testing.assert_equal(run_model(tmp_path).outputs, run_model(model).outputs)


def test_unconstrained_branch_is_split_at_its_smallest_tensor():
    body = """a = Conv<pads=[1,1,1,1]>(x, w); h = Atan(a); b = Conv<pads=[1,1,1,1]>(h, w)
              big = Sin(a); small = GlobalAveragePool(big); grown = Resize(small, , s); y = Add(b, grown)"""
    model = build_model_from_text(body, INPUT, w=WEIGHTS, s=[1.0, 1, 32, 32])
    size_cost_target = replace(TARGET, cost=CostModel(crossing_us=0))
    assert list_partitions(model, size_cost_target) == [
        ("0_npu", "a big small"),
        ("1_host", "h"),
        ("2_npu", "b grown y"),
    ]


def test_independent_host_node_moves_to_the_last_partition():
    model = build_model_from_text("h = Atan(x); a = Conv<pads=[1,1,1,1]>(x, w); y = Max(a, h)", INPUT, w=WEIGHTS)
    assert list_partitions(model) == [("0_npu", "a"), ("1_host", "h y")]


@pytest.mark.parametrize(("middle", "subgraphs"), [("Relu(h)", 1), ("Conv(h, w)", 2)])
def test_component_is_offloaded_only_if_it_outweighs_its_transfers(middle, subgraphs):
    model = build_model_from_text(f"a = Conv(x, w); h = Atan(a); i = {middle}; y = Atan(i)", INPUT, w=WEIGHTS)
    after = compile_model(model, TARGET, **NO_REWRITES).report.after
    assert after.subgraphs == subgraphs
    assert [node.name for node in after.host_nodes if node.cause is HostReason.TRANSFER_COST] == ["i"] * (
        subgraphs == 1
    )


def test_fully_supported_model_is_fully_offloaded():
    assert list_partitions(build_model_from_text("y = Relu(x)", "float[2] x")) == [("0_npu", "y")]


@pytest.mark.parametrize(("last", "subgraphs"), [("Sin(h)", 1), ("Conv(h, w)", 2)])
def test_host_tail_only_applies_unless_the_host_nodes_are_expensive(last, subgraphs):
    model = build_model_from_text(f"a = Conv(x, w); h = Atan(a); y = {last}", INPUT, w=WEIGHTS)
    after = compile_model(
        model, replace(FREE_TRANSFERS, placement=PlacementModel(host_tail_only=True)), **NO_REWRITES
    ).report.after
    assert (after.subgraphs, after.host_nodes[-1].cause is HostReason.HOST_TAIL) == (subgraphs, subgraphs == 1)


def test_each_kernel_call_is_a_partition():
    class ConvLibrary:
        def find_calls(self, nodes):
            return [FusionMatch("conv", [node]) for node in nodes if node.op_type == "Conv"]

    library = replace(TARGET, placement=PlacementModel(kernel_library=ConvLibrary()))
    model = build_model_from_text("a = Conv(x, w); b = Conv(a, w); y = Sin(b)", INPUT, w=WEIGHTS)
    assert list_partitions(model, library) == [("0_npu", "a"), ("1_npu", "b"), ("2_host", "y")]


def test_quantizers_stay_with_their_operator():
    body = """w = DequantizeLinear(stored, s); a = Conv<pads=[1,1,1,1]>(x, w); aq = QuantizeLinear(a, s)
              ad = DequantizeLinear(aq, s); h = Atan(ad); hq = QuantizeLinear(h, s); hd = DequantizeLinear(hq, s)
              b = Conv<pads=[1,1,1,1]>(hd, w); y = Add(b, ad)"""
    model = build_model_from_text(body, INPUT, opset=13, stored=np.ones(WEIGHTS, np.int8), s=0.1)
    assert list_partitions(model) == [("0_npu", "w a aq"), ("1_host", "ad h hq"), ("2_npu", "w_2 ad_2 hd b y")]


def test_node_kept_on_the_host_fails_require_offload():
    model = build_model_from_text("a = Conv(x, w); y = Relu(a)", INPUT, w=WEIGHTS)
    assert list_partitions(model, keep_on_host=["y"]) == [("0_npu", "a"), ("1_host", "y")]
    with pytest.raises(CompileError, match="require-offload"):
        compile_model(model, TARGET, keep_on_host=["y"], require_offload=True)


def test_recompiling_replaces_the_partition_record():
    model = build_model_from_text("a = Conv(x, w); y = Atan(a)", INPUT, opset=11, w=WEIGHTS)
    model.graph.node[0].doc_string = "the stem"
    opset_11_target = replace(TARGET, opset=11)
    recompiled = compile_model(compile_model(model, opset_11_target).model, opset_11_target).to_proto()
    assert recompiled.ir_version == 6
    assert [node.doc_string for node in recompiled.graph.node] == ["partition 0_npu\nthe stem", "partition 1_host"]
    record = json.loads({entry.key: entry.value for entry in recompiled.metadata_props}["npufit.partitions"])
    assert (record["version"], [part["device"] for part in record["partitions"]]) == (1, ["accelerator", "host"])
    assert [node.doc_string for node in compile_model(recompiled, "onnx").to_proto().graph.node] == ["the stem", ""]


def test_networkx_is_not_imported_without_a_min_cut_problem(tmp_path):
    onnx.save(build_model_from_text("a = Conv(x, w); y = Sign(a)", INPUT, w=WEIGHTS), tmp_path / "m.onnx")
    code = "import sys, compiler; compiler.compile_model(sys.argv[1], verify=False); print('networkx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.onnx"], text=True) == "False\n"
