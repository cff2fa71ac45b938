"""Measures how the time and memory of `compile` scale with node count and weight size.

python benchmarks/scale.py nodes [--max-nodes N] [-t tidl]   a long chain and a wide graph, and a tenth of each
python benchmarks/scale.py weights [--gigabytes 2.5]         external weights; needs four times that on disk
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
from processes import NPUFIT, measure_process, print_header, print_row, write_bytecode

FEATURES = ir.Shape([1, 8, 16, 16])
FLOAT = ir.TensorType(ir.DataType.FLOAT)
BLOCK_NODES = 10
WIDTH = 4096  # of each matrix in the weights benchmark


def build_block(tape: ir.tape.Tape, x: ir.Value, index: int) -> ir.Value:
    """Append nodes to fold and to fuse, a pool that must be lowered, and a host-only node. Return the output."""
    rng = np.random.default_rng(index)

    def add_weights(name: str, *shape: int) -> ir.Value:
        return tape.initializer(ir.tensor(rng.standard_normal(shape, np.float32) / 8), f"{name}{index}")

    y = tape.op("Conv", [x, add_weights("first", 8, 8, 3, 3)], {"pads": [1, 1, 1, 1]})
    y = tape.op("Relu", [tape.op("Mul", [y, add_weights("scale", 8, 1, 1)])])
    y = tape.op("MaxPool", [y], {"kernel_shape": [5, 5], "pads": [2, 2, 2, 2]})
    y = tape.op("Conv", [y, add_weights("second", 8, 8, 1, 1)])
    y = tape.op("Mul", [y, tape.op("Sigmoid", [y])])
    y = tape.op("Add", [x, tape.op("Hardmax", [y], {"axis": 1})])
    return tape.op("Tanh", [y])


def build_long_chain(tape: ir.tape.Tape, x: ir.Value, node_count: int) -> ir.Value:
    for index in range(node_count // BLOCK_NODES):
        x = build_block(tape, x, index)
    return x


def build_wide_graph(tape: ir.tape.Tape, x: ir.Value, node_count: int) -> ir.Value:
    return tape.op("Concat", [build_block(tape, x, index) for index in range(node_count // BLOCK_NODES)], {"axis": 1})


def build_matmul_chain(tape: ir.tape.Tape, x: ir.Value, layer_count: int) -> ir.Value:
    """Append `layer_count` MatMul layers. Three in four have a scale to fold, which rewrites their weights."""
    rng, shape = np.random.default_rng(0), ir.Shape([WIDTH, WIDTH])

    def generate_weights() -> ir.TensorProtocol:
        return ir.tensor(rng.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(math.sqrt(WIDTH)))

    for index in range(layer_count):
        x = tape.op(
            "MatMul",
            [x, tape.initializer(ir.LazyTensor(generate_weights, ir.DataType.FLOAT, shape), f"weights{index}")],
        )
        if index % 4:
            x = tape.op("Mul", [x, tape.initializer(ir.tensor(np.full(WIDTH, 1.5, np.float32)), f"scale{index}")])
        x = tape.op("Tanh", [x])
    return x


def build_model(build_body, size: int, shape: ir.Shape) -> ir.Model:
    tape, x = ir.tape.Tape(), ir.Value(name="x", type=FLOAT, shape=shape)
    y = build_body(tape, x, size)
    y.name, y.type = "y", FLOAT
    graph = ir.Graph([x], [y], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 17}, name="scale")
    return ir.Model(graph, ir_version=8)


def benchmark_node_count(directory: Path, arguments: argparse.Namespace) -> None:
    source, counts = directory / "source.onnx", (arguments.max_nodes // 10, arguments.max_nodes)
    command = [*NPUFIT, "compile", source, "-t", arguments.target, "-o", directory / "out.onnx", "--no-verify"]
    print_header("Graph", *(f"{count:,} nodes" for count in counts), "Ratio", "Peak")
    for build_body in build_long_chain, build_wide_graph:
        runs = []
        for count in counts:
            ir.save(build_model(build_body, count, FEATURES), source)
            runs.append(measure_process(*command))
        small_seconds, large_seconds = (run.seconds for run in runs)
        print_row(
            build_body.__name__.removeprefix("build_"),
            f"{small_seconds:.1f} s",
            f"{large_seconds:.1f} s",
            f"{large_seconds / small_seconds:.1f}",
            f"{runs[1].megabytes:.0f} MB",
        )


def benchmark_weight_size(directory: Path, arguments: argparse.Namespace) -> None:
    source, layer_count = directory / "source.onnx", math.ceil(arguments.gigabytes * 2**30 / (4 * WIDTH**2))
    ir.save(build_model(build_matmul_chain, layer_count, ir.Shape([1, WIDTH])), source, external_data="source.data")
    megabytes = (directory / "source.data").stat().st_size / 2**20
    print_header(f"{megabytes:.0f} MB of weights", "CPU time", "Peak", "Peak over weights", "Verification")
    for label, options in {
        "`--no-verify`": ["-o", directory / "out.onnx", "--no-verify"],
        "Verified, with `-o` the input": ["-o", source],
    }.items():
        run = measure_process(*NPUFIT, "compile", source, "-t", arguments.target, *options)
        verification = next(line for line in run.output.splitlines() if "verified" in line.lower())
        print_row(
            label, f"{run.seconds:.1f} s", f"{run.megabytes:.0f} MB", f"{run.megabytes / megabytes:.2f}", verification
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=["nodes", "weights"])
    parser.add_argument("-t", "--target", default="tidl")
    parser.add_argument("--max-nodes", type=int, default=100_000)
    parser.add_argument("--gigabytes", type=float, default=2.5)
    arguments = parser.parse_args()
    write_bytecode()
    with tempfile.TemporaryDirectory() as directory:
        (benchmark_node_count if arguments.subject == "nodes" else benchmark_weight_size)(Path(directory), arguments)


if __name__ == "__main__":
    main()
