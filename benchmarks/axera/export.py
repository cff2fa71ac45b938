"""Rebuilds the models with published board latencies, and stores their graphs without weights in skeletons.zip.

python benchmarks/axera/export.py   # needs torch, torchvision and timm; takes minutes
"""

import io
import zipfile
from pathlib import Path

import onnx
import timm
import torch
import torchvision
from detectors import SmallYolo

HERE = Path(__file__).parent


def create_model(source):
    """Return the torch module that `source` names as "library/name", and its input size."""
    library, _, name = source.partition("/")
    if library == "torchvision":
        return torchvision.models.get_model(name), 224
    if library == "timm":
        return timm.utils.reparameterize_model(timm.create_model(name).eval()), 224
    return SmallYolo(int(name)), 640


def export_without_weights(module, size):
    """Return `module` as a serialized ONNX model, without weight data or node names."""
    file = io.BytesIO()
    torch.onnx.export(module.eval(), (torch.zeros(1, 3, size, size),), file, opset_version=13, dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.raw_data) > 16:
            tensor.ClearField("raw_data")
    for node in model.graph.node:
        node.ClearField("name")
    return model.SerializeToString()


if __name__ == "__main__":
    import csv

    with zipfile.ZipFile(HERE / "skeletons.zip", "a", zipfile.ZIP_LZMA) as archive:
        for row in csv.DictReader((HERE / "published.csv").read_text().splitlines()):
            if row["model"] not in archive.namelist():
                archive.writestr(
                    zipfile.ZipInfo(row["model"]),
                    export_without_weights(*create_model(row["source"])),
                    zipfile.ZIP_LZMA,
                )
                print(row["model"], flush=True)
