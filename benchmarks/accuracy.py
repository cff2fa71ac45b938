"""Build pretrained classifiers with hb_mapper, and print npufit's accuracy beside that of the vendor's own search.

    python -m benchmarks.accuracy DIR --calibrate PHOTOS --evaluate PHOTOS [--toolchain DIR] [--models NAME ...]

Each directory of photographs holds 224x224 JPEG files. Exporting needs torch and timm; models that DIR already holds
are kept. The vendor's row is for the same compilation without samples, in int8, with `calibration_type: default`.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import yaml
from PIL import Image

from compiler import compile_model
from compiler.build.result import Build
from compiler.build.session import ToolSession
from compiler.build.vendor_config import generate_config
from compiler.quantization.metrics import FloatReference
from compiler.result import Result
from compiler.task_metrics import compute_top1_agreement
from targets import find_target
from targets.toolchain import CONFIG_NAME, MODEL_FILE

MODELS = [
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv2_100.ra_in1k",
    "resnet18.a1_in1k",
    "deit_tiny_patch16_224.fb_in1k",
]
TARGET, SIZE = "bayes-e", 224


def export_model(name: str, path: Path) -> None:
    """Write the timm model `name` to `path`, and its input mean and standard deviation beside it."""
    import timm
    import torch

    model, example = timm.create_model(name, pretrained=True).eval(), torch.zeros(1, 3, SIZE, SIZE)
    torch.onnx.export(model, (example,), path, input_names=["input"], opset_version=17, dynamo=False)
    path.with_suffix(".json").write_text(json.dumps([model.pretrained_cfg["mean"], model.pretrained_cfg["std"]]))


def read_photographs(directory: Path, mean: list[float], std: list[float]) -> np.ndarray:
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in sorted(directory.glob("*.jpg"))])
    return np.ascontiguousarray(((pixels / 255 - mean) / std).transpose(0, 3, 1, 2), np.float32)


def build_result(session: ToolSession, result: Result, *, vendor_search: bool) -> Build:
    """Build `result` from its vendor config, or with `vendor_search`, in int8 with the vendor's default calibration."""
    path = Path(f"{CONFIG_NAME}.yaml")
    request, files = generate_config(result, path, Path(MODEL_FILE))
    if vendor_search:
        config = yaml.safe_load(files[path])
        config["calibration_parameters"]["calibration_type"] = "default"
        config["model_parameters"].pop("node_info", None)
        files = {**files, path: yaml.safe_dump(config)}
    built, is_cached = session.run_build({request.model_path: request.model, **files}, request.model_path)
    return Build(**vars(built), compiled=result, is_cached=is_cached, session=session, request=request)


def compare_with_vendor(path: Path, session: ToolSession, arguments: argparse.Namespace) -> None:
    """Print one table row for npufit's search on the model at `path`, and one for the vendor's."""
    mean, std = json.loads(path.with_suffix(".json").read_text())
    calibration = read_photographs(arguments.calibrate, mean, std)
    samples = [{"input": sample[None]} for sample in read_photographs(arguments.evaluate, mean, std)]
    reference = FloatReference(ir.load(path), samples, compute_top1_agreement)
    tuned = compile_model(path, TARGET, calibrate=calibration, optimize_level=arguments.optimize_level)
    plain = replace(compile_model(path, TARGET), options=tuned.options)
    for label, result in ("npufit", tuned), ("vendor default", plain):
        build = build_result(session, result, vendor_search=result is plain)
        found, accuracy = reference.compare_outputs(build.run_samples(samples)), result.precision.accuracy
        predicted = f"{accuracy.cosine:.4f}" if accuracy else ""
        cells = path.stem, label, f"{build.latency_us:,.0f}", predicted, f"{found.cosine:.4f}", f"{found.score:.1%}"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--evaluate", type=Path, required=True)
    parser.add_argument("--toolchain", type=Path, help="the directory of hb_mapper, if it is not on PATH")
    parser.add_argument("--optimize-level", default="O2")
    parser.add_argument("--models", nargs="+", default=MODELS, help="names in timm")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    session = ToolSession.create(find_target(TARGET), arguments.toolchain)
    print("| Model | Search | µs | Predicted cosine | Cosine | Same top-1 |\n|---|---|--:|--:|--:|--:|")
    for name in arguments.models:
        if not (path := arguments.directory / f"{name}.onnx").exists():
            export_model(name, path)
        compare_with_vendor(path, session, arguments)


if __name__ == "__main__":
    main()
