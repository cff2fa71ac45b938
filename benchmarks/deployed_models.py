"""Compiles models for three accelerators, and prints their subgraphs and blocking operators as Markdown.

python -m benchmarks.deployed_models "vad.onnx --input-value sr=16000" "classifier.onnx"

Each argument is a model file and its options for `compile`.
"""

import argparse
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from compiler import CompileError, compile_model
from compiler.cli.arguments import add_preparation, add_rewriting, collect_options
from targets import HostReason

TARGETS = ["tidl", "bayes-e", "ax650"]


def describe_result(path: Path, target: str, options: dict[str, Any]) -> str:
    """Return the subgraph count of the compiled model, and the operators that are the cause of its host nodes."""
    try:
        report = compile_model(path, target, **options).report
    except CompileError as error:
        return f"error: {error}"
    host_nodes = [node for node in report.after.host_nodes if node.cause.computes_on_host]
    causes = [node for node in host_nodes if node.cause is HostReason.UNSUPPORTED] or host_nodes
    counts = Counter(node.op for node in causes)
    operators = ", ".join(op_type + f" x{count}" * (count > 1) for op_type, count in counts.items())
    status = report.verification.status
    return str(report.after.subgraphs) + f"; {operators}" * bool(operators) + f" ({status})" * (status == "unverified")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="'MODEL.onnx [OPTION...]'")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    arguments = parser.parse_args()
    model_parser = argparse.ArgumentParser(prog="MODEL")
    model_parser.add_argument("path", type=Path)
    add_preparation(model_parser)
    add_rewriting(model_parser)
    print("| Model | Options |", " | ".join(TARGETS), "|\n|---|---|" + "---|" * len(TARGETS))
    for words in map(shlex.split, arguments.models):
        parsed = model_parser.parse_args(words)
        options = collect_options(parsed) | {"verify": arguments.verify}
        cells = [describe_result(parsed.path, target, options) for target in TARGETS]
        label = f"`{shlex.join(words[1:])}`" * (len(words) > 1)
        print(f"| {' | '.join([parsed.path.stem, label, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
