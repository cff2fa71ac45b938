"""Text, speech and quantized models, compiled with verification on.

The first three come from the Hugging Face hub, which needs `pip install huggingface_hub`. The last is the
convolutional network that you name, quantized to Q/DQ form by ONNX Runtime on random images.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

from compiler import compile_model

_TOKENS = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (1, 32))
_FROM_HUB = {
    "all-MiniLM-L6-v2": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _TOKENS),
    "all-MiniLM-L6-v2, dynamic INT8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", _TOKENS),
    "Piper voice": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", {"input": (1, 32)}),
}


class _RandomImages(CalibrationDataReader):
    def __init__(self, model: Path) -> None:
        image, random = onnx.load(model).graph.input[0], np.random.default_rng(0)
        shape = [dim.dim_value or 1 for dim in image.type.tensor_type.shape.dim]
        self._feeds = iter([{image.name: random.standard_normal(shape, np.float32)} for _ in range(4)])

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def prepare_models(cnn: Path, directory: Path) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    """Yield the name, path and input shapes of each model. The quantized copy of `cnn` is written to `directory`."""
    for name, (repository, file, shapes) in _FROM_HUB.items():
        yield name, Path(hf_hub_download(repository, file)), shapes
    quantize_static(cnn, directory / "qdq.onnx", _RandomImages(cnn), QuantFormat.QDQ, per_channel=True)
    yield f"{cnn.stem}, Q/DQ", directory / "qdq.onnx", {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cnn", type=Path, metavar="CNN.onnx", help="at opset 13 or newer")
    cnn = parser.parse_args().cnn
    print("| Model | Target | Nodes | Host nodes | Subgraphs | Status | Output error |\n|---|---|" + "---:|" * 5)
    with tempfile.TemporaryDirectory() as directory:
        for name, path, shapes in prepare_models(cnn, Path(directory)):
            for target, input_shapes in ("onnx", {}), ("tidl", shapes):
                dequantize = target == "tidl" and name.endswith("dynamic INT8")
                report = compile_model(path, target, input_shapes=input_shapes, dequantize=dequantize).report
                counts = [
                    (placement.nodes, len(placement.host_nodes), placement.subgraphs)
                    for placement in (report.before, report.after)
                ]
                changes = [f"{before} → {after}" for before, after in zip(*counts)]
                cells = changes if target == "tidl" else [changes[0], "", ""]
                verification = report.verification
                cells += [verification.status, f"{verification.output_error:.0e}"]
                print(f"| {name} | `{target}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
