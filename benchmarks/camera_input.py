"""Compares BPU builds that take camera frames with the build of the same model that takes a plain tensor.

    python benchmarks/camera_input.py latency MODEL.onnx ... [--toolchain DIR]
    python benchmarks/camera_input.py accuracy CLASSIFIER.onnx CALIBRATION_PHOTOS EVALUATION_PHOTOS [--toolchain DIR]

`latency` prints the vendor's estimate at O2, and fails if a format costs over 10% more than the plain tensor.
`accuracy` runs the vendor's quantized model on photos that are named by their class index, such as 025.jpg, and fails
if a format's top-1 count differs from the plain build's by more than 1% of the photos.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

from compiler import Options, build_model, compile_model, run_model
from compiler.quantization.calibration.samples import read_samples

IMAGENET_NORMALIZATION = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
MAX_LATENCY_RATIO = 1.1
MAX_TOP1_DIFFERENCE = 0.01  # as a fraction of the photos


def get_format_options(input_format: str) -> dict[str, Any]:
    return {} if input_format == "plain" else {"input_format": input_format, **IMAGENET_NORMALIZATION}


def measure_latency(arguments: argparse.Namespace) -> bool:
    """Print a row for each model and format, and return whether all are within `MAX_LATENCY_RATIO`."""
    print("| Model | Input | Vendor's estimate, µs | Ratio | Predicted, µs | Host nodes |\n|---|---|" + "---:|" * 4)
    ratios = []
    for model in arguments.models:
        latencies = {}
        for input_format in ("plain", *arguments.formats):
            options = get_format_options(input_format) | {"timing_only": True, "optimize_level": "O2"}
            build = build_model(model, arguments.target, toolchain=arguments.toolchain, **options)
            latencies[input_format] = build.latency_us
            ratios.append(build.latency_us / latencies["plain"])
            cells = f"{build.latency_us:.0f} | {ratios[-1]:.3f} | {build.report.after.estimate.microseconds:.0f}"
            print(f"| {model.stem} | `{input_format}` | {cells} | {build.host_node_count} |", flush=True)
    return max(ratios) <= MAX_LATENCY_RATIO


def read_normalized_photos(model: Path, directory: Path) -> np.ndarray:
    """Return the photos in `directory` as a stack of the plain input tensors of `model`."""
    result = compile_model(model, "onnx", verify=False, **IMAGENET_NORMALIZATION)
    ((name, input_format),) = result.plan.input_formats.items()
    samples = read_samples(result.model, Options(calibrate=directory))
    return np.concatenate([input_format.preprocess(feeds[name]) for feeds in samples])


def stack_logits(outputs: list[dict[str, np.ndarray]]) -> np.ndarray:
    return np.stack([next(iter(arrays.values())).ravel() for arrays in outputs])


def measure_accuracy(arguments: argparse.Namespace) -> bool:
    """Print a row for each format, and return whether all are within `MAX_TOP1_DIFFERENCE` of the plain build."""
    directories = arguments.calibration_photos, arguments.evaluation_photos
    labels = np.array([int(path.stem) for path in sorted(arguments.evaluation_photos.iterdir())])
    tensors = [read_normalized_photos(arguments.model, directory) for directory in directories]
    reference = stack_logits([run_model(arguments.model, tensor[None]).outputs for tensor in tensors[1]])
    print(f"| Input | Top-1 of {len(labels)} | Same class as float | Cosine | int16 nodes |\n|---|" + "---:|" * 4)
    print(f"| float model | {(reference.argmax(1) == labels).sum()} | | | |", flush=True)
    top1_counts = []
    for input_format in ("plain", *arguments.formats):
        calibration, evaluation = tensors if input_format == "plain" else directories
        # With `evaluate`, no calibration photo is held out. Accuracy does not depend on the optimization level.
        options = {"calibrate": calibration, "evaluate": evaluation, "optimize_level": "O0"}
        options |= get_format_options(input_format) | {"accuracy": arguments.accuracy}
        build = build_model(arguments.model, arguments.target, toolchain=arguments.toolchain, **options)
        logits = stack_logits(build.run(evaluation))  # from the cache
        top1_counts.append(int((logits.argmax(1) == labels).sum()))
        cosines = (logits * reference).sum(1) / np.linalg.norm(logits, axis=1) / np.linalg.norm(reference, axis=1)
        cells = f"{top1_counts[-1]} | {(logits.argmax(1) == reference.argmax(1)).sum()} | {cosines.mean():.4f}"
        print(f"| `{input_format}` | {cells} | {len(build.compiled.plan.int16_nodes)} |", flush=True)
    return all(abs(count - top1_counts[0]) <= MAX_TOP1_DIFFERENCE * len(labels) for count in top1_counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    latency = commands.add_parser("latency")
    latency.add_argument("models", type=Path, nargs="+")
    latency.set_defaults(measure=measure_latency)
    accuracy = commands.add_parser("accuracy")
    for name in ("model", "calibration_photos", "evaluation_photos"):
        accuracy.add_argument(name, type=Path)
    accuracy.add_argument("--accuracy", type=float, default=Options.accuracy, help="as for `npufit build`")
    accuracy.set_defaults(measure=measure_accuracy)
    for command in (latency, accuracy):
        command.add_argument("--formats", nargs="+", default=["nv12", "uint8:nhwc:bgr"], metavar="FORMAT")
        command.add_argument("-t", "--target", default="bayes-e")
        command.add_argument("--toolchain", type=Path)
    arguments = parser.parse_args()
    return 0 if arguments.measure(arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
