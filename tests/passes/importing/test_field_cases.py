"""The reference models of the imported and lowered kinds are fully offloaded and verified."""

import json
import shlex

import pytest

from compiler import compile_model
from compiler.cli import main

# Options beyond those in cases.json. Without --approximate, an index that is out of range must select zeros.
CASES = {
    **{name: [] for name in ("branch-on-a-score", "branch-on-an-input", "counted-loop", "sequence-operators")},
    **{name: [] for name in ("int4-weights", "qdq-for-a-float-toolchain", "qlinear-operators")},
    **{name: [] for name in ("float64-island", "input-times-zero", "mask-cast-after-unsqueeze")},
    **{name: [] for name in ("masked-assignment", "reverse-sequence", "fixed-scatter-add", "cumulative-sum")},
    **{name: [] for name in ("topk-then-gather", "comparisons", "divide-or-zero", "scalar-clip-bound")},
    **{name: [] for name in ("channels-last-argmax", "constant-grid-sample", "transformers-5-mask")},
    **{name: [] for name in ("deformable-conv", "modulated-conv", "transposed-conv-3d")},
    **{name: [] for name in ("dilation-by-space-to-batch", "long-bidirectional-gru")},
    "runtime-fused-transformer": [],
    "one-hot-embedding": ["--approximate"],
}


def compile_fully_offloaded(path, target, options, directory, capsys):
    arguments = [str(path), "-t", target, "-o", str(directory / "out.onnx"), "--require-offload", "--json", *options]
    assert main(["compile", *arguments]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["verification"]["status"], report["after"]["subgraphs"]) == ("verified", 1)


@pytest.mark.parametrize("name", CASES)
def test_case_is_fully_offloaded(shared, name, tmp_path, capsys):
    case = json.loads((shared / "field" / "cases.json").read_text())[name]
    assert case["whole_on"]
    for target in case["whole_on"]:
        options = case["options"] + CASES[name]
        compile_fully_offloaded(shared / "field" / f"{name}.onnx", target, options, tmp_path, capsys)


def test_printed_options_compile_the_static_stages(shared, tmp_path, capsys):
    path = shared / "field" / "predicted-length.onnx"
    first, second = (note.split(": ")[1] for note in compile_model(path, "tidl").report.notes if "To compile" in note)
    compile_fully_offloaded(path, "tidl", shlex.split(first), tmp_path, capsys)
    compile_fully_offloaded(path, "tidl", shlex.split(second.replace("SIZE", "48")), tmp_path, capsys)


def test_source_count_includes_a_reshape_with_a_computed_shape(shared):
    report = compile_model(shared / "field" / "computed-reshape-head.onnx", "bayes-e").report
    assert (
        [node.op for node in report.before.host_nodes] == [node.op for node in report.after.host_nodes] == ["Reshape"]
    )
