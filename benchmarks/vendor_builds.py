"""Checks that the vendor's tool builds the calibrated config of every model in a directory, unedited.

    python benchmarks/vendor_builds.py MODEL_DIRECTORY --results results.jsonl [--toolchain DIR] [--only NAME ...]

Appends one JSON line per model to the results, and skips the models that they already list as built, so an interrupted
run resumes. The samples are random: the cosines show a broken build, and not the accuracy on real data.
Exits with status 1 if a model does not build.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from compiler import BuildError, CompileError, Options, build_model
from compiler.preparing.prepare import prepare_model
from compiler.verification.inputs import generate_feeds
from targets import find_target


def create_samples(path: Path, target: str, sample_count: int) -> list[dict[str, np.ndarray]]:
    """Return seeded random inputs of the model at `path`, with valid indices and masks."""
    model = prepare_model(path, find_target(target), Options()).model
    return [next(generate_feeds(model, seed)) for seed in range(sample_count)]


def build_one_model(path: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the result line of the model at `path`. The vendor's log of a failure goes beside the results."""
    try:
        build = build_model(
            path,
            arguments.target,
            calibrate=create_samples(path, arguments.target, arguments.samples),
            accuracy=arguments.accuracy,
            optimize_level=arguments.optimize_level,
            toolchain=arguments.toolchain,
            timeout=arguments.timeout,
            cache=arguments.cache_dir or False,
        )
    except CompileError as error:
        if isinstance(error, BuildError):
            arguments.results.with_name(f"{arguments.results.stem}.{path.stem}.log").write_text(error.log)
        return {"built": False, "error": str(error)}
    report = build.report
    return {
        "built": True,
        "subgraphs": build.subgraph_count,
        "predicted_subgraphs": report.after.subgraphs,
        "host_ops": [node.op_type for node in build.host_nodes],
        "predicted_host_ops": [node.op for node in report.after.host_nodes],
        "requested_int16_nodes": len(build.compiled.plan.int16_nodes),
        "cosine": build.accuracy and round(build.accuracy.cosine, 4),
        "predicted_cosine": report.precision.accuracy and round(report.precision.accuracy.cosine, 4),
        "notes": report.build.notes,
    }


def read_built_models(results: Path, settings: dict[str, Any]) -> set[str]:
    """Return the names of the models that `results` lists as built with `settings`."""
    lines = results.read_text().splitlines() if results.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}")]
    return {record["model"] for record in records if record["built"] and settings.items() <= record.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--results", type=Path, required=True, metavar="FILE.jsonl")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="build the files that contain a NAME")
    parser.add_argument("-t", "--target", default="bayes-e")
    parser.add_argument("--optimize-level", default="O0")
    parser.add_argument("--samples", type=int, default=3, help="one in five, and at least one, is held out")
    parser.add_argument("--accuracy", type=float, default=Options.accuracy)
    parser.add_argument("--toolchain", type=Path)
    parser.add_argument("--cache-dir", type=Path, help="reuse a run of the tool on the same model, config and samples")
    parser.add_argument("--timeout", type=float, default=3600)
    arguments = parser.parse_args()
    paths = [path for path in arguments.directory.glob("*.onnx") if any(name in path.name for name in arguments.only)]
    if not paths:
        parser.error(f"no .onnx file in {arguments.directory} matches")
    settings = {name: getattr(arguments, name) for name in ("target", "optimize_level", "samples", "accuracy")}
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    already_built, failure_count = read_built_models(arguments.results, settings), 0
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        if path.name not in already_built:
            start_time = time.monotonic()
            record = {"model": path.name, **build_one_model(path, arguments), **settings}
            line = json.dumps(record | {"seconds": round(time.monotonic() - start_time)})
            print(line, flush=True)
            with arguments.results.open("a") as stream:
                print(line, file=stream)
            failure_count += not record["built"]
    print(f"{len(paths) - failure_count} of {len(paths)} models build", file=sys.stderr)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
