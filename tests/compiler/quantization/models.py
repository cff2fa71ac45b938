import numpy as np
import onnx

from compiler.testing import parse


def build_model(body, shape=(1, 8, 6, 6), **constants):
    """Return a model from `x` to `y` with the ONNX text `body` and float32 `constants`."""
    model = parse(f"g (float{list(shape)} x) => (float[?, ?, ?, ?] y) {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    arrays = {name: np.float32(array) for name, array in constants.items() if name in used}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model
