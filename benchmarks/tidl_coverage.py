"""Compiles models for every TIDL device and SDK, and prints the host node counts as Markdown.

python benchmarks/tidl_coverage.py MODEL.onnx... [--only am68a:9.2] [--verify]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import onnx_ir as ir

from compiler import Report, compile_model
from passes import normalise
from patterns import Op
from targets.cost import count_multiply_adds
from targets.tidl.devices import DEVICES
from targets.tidl.sdks import SDKS


def count_model_multiply_adds(model: ir.Model) -> int:
    ops = map(Op, normalise(model).model.graph)
    return sum(count_multiply_adds(op) for op in ops if op.output.is_static and not op.output.is_constant)


def compile_and_report(path: Path, device: str, sdk: str, verify: bool) -> Report:
    """Compile `path` and return the report. Prints a summary with the change in multiply-adds to stderr."""
    result = compile_model(path, "tidl", device=device, sdk=sdk, verify=verify)
    after = result.report.after
    growth = count_model_multiply_adds(result.model) / max(count_model_multiply_adds(ir.load(path)), 1) - 1
    host_op_counts = Counter(node.op for node in after.host_nodes)
    status = result.report.verification.status
    print(
        device,
        sdk,
        path.stem,
        status,
        f"{after.subgraphs} subgraphs",
        f"{growth:+.1%}",
        dict(host_op_counts),
        file=sys.stderr,
    )
    return result.report


def list_variants() -> list[tuple[str, list[str]]]:
    """Return (SDK, devices) groups that compile a float model identically: only the matrix unit's size matters."""
    groups = (
        (sdk, [name for name, device in DEVICES.items() if sdk in device.sdks and device.has_small_mma == is_small])
        for sdk in SDKS
        for is_small in (False, True)
    )
    return [(sdk, names) for sdk, names in groups if names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--only", action="append", metavar="DEVICE:SDK")
    parser.add_argument("--verify", action="store_true")
    arguments = parser.parse_args()
    print("| SDK | Devices | Fully offloaded as exported | Fully offloaded when compiled | Others (host nodes) |")
    print("|---|---|---|---|---|")
    for sdk, devices in list_variants():
        if arguments.only and not any(f"{device}:{sdk}" in arguments.only for device in devices):
            continue
        reports = {path.stem: compile_and_report(path, devices[0], sdk, arguments.verify) for path in arguments.models}
        partially_offloaded = [
            f"{name} ({len(report.after.host_nodes)})" for name, report in reports.items() if report.after.host_nodes
        ]
        offloaded_before = sum(not report.before.host_nodes for report in reports.values())
        cells = [
            sdk,
            ", ".join(map(str.upper, devices)),
            f"{offloaded_before} of {len(reports)}",
            f"{len(reports) - len(partially_offloaded)} of {len(reports)}",
            ", ".join(partially_offloaded) or "none",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
