"""Compiles models for a BPU, and prints the vendor compiler's latency estimate for each.

    python benchmarks/bpu_latency.py [-t bayes-e] [--baseline FILE.json | --peer DIR] MODEL.onnx...

Needs `hb_mapper` on PATH, and minutes for each model. The baseline comes from a JSON file with `bpu_us` for each
model's name, or from the vendor's compiler on the opset-11 model of that name in DIR, after onnxsim.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import onnx
import onnxsim

from compiler import BuildError, compile_model
from compiler.build.builder import build_unmodified_model
from compiler.build.session import ToolSession
from targets import find_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("-t", "--target", default="bayes-e")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    target = find_target(arguments.target)
    session = ToolSession.create(target)
    baseline = json.loads(arguments.baseline.read_text()) if arguments.baseline else {}
    print("| Model | Before, us | After, us | Speed-up | Subgraphs | On the CPU |\n|---|---|---|---|---|---|")
    speedups = []
    for model in arguments.models:
        baseline_us = baseline.get(model.stem, {}).get("bpu_us")
        with tempfile.TemporaryDirectory() as directory:
            if arguments.peer:
                onnx.save(onnxsim.simplify(onnx.load(arguments.peer / model.name))[0], Path(directory, "peer.onnx"))
                baseline_us = build_unmodified_model(Path(directory, "peer.onnx"), target, session).latency_us
            compile_model(model, target).save(Path(directory, "model.onnx"))
            try:
                build = build_unmodified_model(Path(directory, "model.onnx"), target, session)
            except BuildError as error:
                print(f"| {model.stem} | {baseline_us or ''} | | | | {error} |", flush=True)
                continue
        host_ops = ", ".join(sorted({node.op_type for node in build.host_nodes})) or "none"
        compiled_us = build.latency_us or float("nan")
        speedups += [baseline_us / compiled_us] if baseline_us else []
        cells = model.stem, baseline_us or "", f"{compiled_us:.0f}", f"{speedups[-1]:.1f}x" if baseline_us else ""
        print(
            "|",
            " | ".join(map(str, (*cells, build.subgraph_count, host_ops))),
            "|",
            flush=True,
        )
    if speedups:
        print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}x")


if __name__ == "__main__":
    main()
