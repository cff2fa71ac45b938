"""Runs a quantized model in the vendor's Python 3.10. It cannot import npufit: see `targets.python_tool`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx


def match_image_layout(image: np.ndarray, shape: list[int]) -> np.ndarray:
    """Return `image` in the layout of `shape`. The quantized model's layout does not follow `input_layout_rt`."""
    if image.dtype == np.int8 and image.ndim == 4:
        for axes in ((0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1)):
            if [image.shape[axis] for axis in axes] == shape:
                return np.ascontiguousarray(image.transpose(axes))
    return image


def main() -> None:
    from horizon_tc_ui import HB_ONNXRuntime

    model_path, sample_count, output_list = sys.argv[1:]
    output_names = json.loads(output_list)
    session = HB_ONNXRuntime(model_file=model_path)
    input_names = json.loads(Path("inputs/names.json").read_text())
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in onnx.load(model_path).graph.input
    }
    Path("outputs").mkdir()
    for index in range(int(sample_count)):
        with np.load(f"inputs/{index}.npz") as arrays:
            feeds = dict(zip(input_names, arrays.values()))
        outputs = session.run(
            output_names, {name: match_image_layout(feeds[name], shapes[name]) for name in session.input_names}
        )
        np.savez(f"outputs/{index}.npz", *outputs)


if __name__ == "__main__":
    main()
