"""Builds small NCHW models from ONNX text with inline constants."""

import ast
import re

import numpy as np
import onnx

from compiler.testing import parse


def build_image_model(shape, body, outputs="y"):
    """Return a model that computes `outputs` from an input x of `shape`.

    In the ONNX text `body`, `W(8,4,3,3)` is a random constant, `P(8)` a positive one, and `I(1,2)` a list of integers.
    """
    rng, constants = np.random.default_rng(0), []

    def add_constant(match):
        numbers = ast.literal_eval(f"({match[2]},)")
        if match[1] == "I":
            array = np.array(numbers, np.int64)
        else:
            array = (rng.uniform(0.5, 1.5, numbers) if match[1] == "P" else rng.normal(0, 0.3, numbers)).astype("f")
        constants.append(onnx.numpy_helper.from_array(array, f"k{len(constants)}"))
        return constants[-1].name

    nodes = re.sub(r"\b([WPI])\(([-\d, ]+)\)", add_constant, body).replace(";", "\n")
    results = ", ".join(f"float[?,?,?,?] {name}" for name in outputs.split())
    model = parse(f"g (float{list(shape)} x) => ({results}) {{ {nodes} }}")
    model.graph.initializer.extend(constants)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def format_window(kernel, stride=1, pad=None, **extra_attributes):
    """Return the ONNX attribute text of a square window. `pad` defaults to half the `kernel`."""
    pads = [kernel // 2 if pad is None else pad] * 4
    attributes = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": pads, **extra_attributes}
    return "<" + ", ".join(f"{name}={value}" for name, value in attributes.items()) + ">"
