"""CPU time and peak memory of npufit against onnxsim and onnxslim, in interleaved runs of fresh processes.

    python benchmarks/compile_time.py ZOO/*.onnx            the command, the library and the three peers
    python benchmarks/compile_time.py --targets ZOO/*.onnx  every target too, and the cost of verification

The peers come from `pip install onnxsim onnxslim`.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from processes import NPUFIT, Usage, measure_process, print_header, print_row, write_bytecode

LIBRARY_SCRIPT = """import sys
from compiler import compile_model
compile_model(sys.argv[1], "tidl", verify=False).save(sys.argv[2])"""
ONNXSIM_SCRIPT = """import sys, onnx, onnxsim
onnx.save(onnxsim.simplify(onnx.load(sys.argv[1]))[0], sys.argv[2])"""
PEER_COMMANDS = ["onnxsim", "onnxslim"]


def build_commands(model: Path, output: Path, include_all_targets: bool) -> dict[str, list[object]]:
    """Return the commands to compare on `model`, by column name."""
    compile_prefix = [*NPUFIT, "compile", model, "-o", output, "-t"]
    commands = {
        "compile": [*compile_prefix, "tidl", "--no-verify"],
        "library": [sys.executable, "-c", LIBRARY_SCRIPT, model, output],
        **{name: [Path(sys.executable).with_name(name), model, output] for name in PEER_COMMANDS},
        "onnxsim.simplify": [sys.executable, "-c", ONNXSIM_SCRIPT, model, output],
    }
    if include_all_targets:
        from targets import get_families

        others = [family.name for family in get_families() if family.name != "tidl"]
        commands["tidl, verified"] = [*compile_prefix, "tidl"]
        commands |= {name: [*compile_prefix, name, "--no-verify"] for name in others}
    return commands


def measure_fastest_runs(commands: dict[str, list[object]], run_count: int) -> dict[str, Usage]:
    """Return the fastest of `run_count` runs of each command. Other load on the machine can only add time."""
    rounds = [{name: measure_process(*command) for name, command in commands.items()} for _ in range(run_count)]
    return {name: min(results[name] for results in rounds) for name in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--targets", action="store_true")
    arguments = parser.parse_args()
    write_bytecode()
    table = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as directory:
            row = measure_fastest_runs(
                build_commands(model, Path(directory, "out.onnx"), arguments.targets), arguments.runs
            )
        if not table:
            print_header("Model", *row)
        table.append(row)
        print_row(model.stem, *(f"{usage.seconds:.2f} s, {usage.megabytes:.0f} MB" for usage in row.values()))
    means = (statistics.geometric_mean(row[name].seconds for row in table) for name in table[0])
    print_row("Geometric mean", *(f"{seconds:.2f} s" for seconds in means))
    print()
    for npufit_column, peers in ("compile", PEER_COMMANDS), ("library", ["onnxsim.simplify"]):
        for quantity in "seconds", "megabytes":
            ratios = [
                min(getattr(row[p], quantity) for p in peers) / getattr(row[npufit_column], quantity) for row in table
            ]
            print(
                f"{' or '.join(peers)} over {npufit_column}, {quantity}: {statistics.geometric_mean(ratios):.2f}x "
                f"(from {min(ratios):.2f}x to {max(ratios):.2f}x)"
            )


if __name__ == "__main__":
    main()
