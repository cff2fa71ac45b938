"""Builds small test models from ONNX text or from one node, with inferred outputs and generated weights."""

import numpy as np
import onnx
from onnx import helper

from compiler.testing import parse


def build_model_from_text(body, inputs="float[1,4,12,12] x", outputs="y", opset=17, **constants):
    """Return a model from the ONNX text `body`. A tuple in `constants` is the shape of random weights."""
    results = ", ".join(f"float {name}" for name in outputs.split())
    model = parse(f"g ({inputs}) => ({results}) {{ {body.replace(';', ' ')} }}", opset)
    rng = np.random.default_rng(0)
    for name, data in constants.items():
        array = rng.uniform(-1, 1, data) if isinstance(data, tuple) else np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = node.output[0]
    for output in model.graph.output:
        output.ClearField("type")
    return onnx.shape_inference.infer_shapes(model)


def build_one_node_model(op_type, inputs, outputs=1, opset=24, strict=False, dtype="float32", **attributes):
    """Return a model of one node. Each of `inputs` is a shape tuple, None for an omitted input, or a constant."""
    names = ["" if operand is None else f"in{index}" for index, operand in enumerate(inputs)]
    results = [f"out{index}" for index in range(outputs)]
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph([helper.make_node(op_type, names, results, **attributes)], "g", [], [])
    graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    for name, operand in zip(names, inputs):
        if isinstance(operand, tuple):
            graph.input.append(helper.make_tensor_value_info(name, element_type, operand))
        elif operand is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), name))
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    return onnx.shape_inference.infer_shapes(model, strict_mode=strict)
