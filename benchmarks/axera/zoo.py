"""Compiles models for Axera's NPUs, and prints their estimated latencies as a Markdown table.

python benchmarks/axera/zoo.py MODEL.onnx...
"""

import sys
from pathlib import Path

from compiler import compile_model

TARGETS = ["ax620", "ax650"]


def generate_cells(path, target):
    """Yield the host node counts and the estimated latencies of the model at `path`, before and after compiling."""
    report = compile_model(path, target, verify=False).report
    placements = report.before, report.after
    yield " → ".join(str(len(placement.host_nodes)) for placement in placements)
    yield " → ".join(f"{placement.estimate.microseconds / 1000:.2f}" for placement in placements)


if __name__ == "__main__":
    print("| Model |", *(f"{target} host nodes | {target} estimated ms |" for target in TARGETS))
    print("|---|" + "--:|--:|" * len(TARGETS))
    for path in map(Path, sys.argv[1:]):
        print(
            f"| {path.stem} |",
            *(f"{cell} |" for target in TARGETS for cell in generate_cells(path, target)),
            flush=True,
        )
