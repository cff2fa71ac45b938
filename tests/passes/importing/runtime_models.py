"""Builds models of single ONNX Runtime operators."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from compiler import compile_model


class Input:
    """A graph input with this shape and element type."""

    def __init__(self, *shape, dtype=TensorProto.FLOAT, name=None):
        self.shape, self.dtype, self.name = shape, dtype, name


def draw_weights(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def build_model(op_type, operands, outputs=("y",), domain="com.microsoft", **attributes):
    """Return a model of one node. Each operand is an `Input`, an array or None."""
    names = ["" if operand is None else getattr(operand, "name", None) or f"x{i}" for i, operand in enumerate(operands)]
    pairs = [(name, operand) for name, operand in zip(names, operands) if name]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(name, each.dtype, each.shape)
            for name, each in pairs
            if isinstance(each, Input)
        ],
        [
            helper.make_tensor_value_info(name, TensorProto.INT32 if name == "lengths" else TensorProto.FLOAT, None)
            for name in outputs
            if name
        ],
        [numpy_helper.from_array(np.asarray(each), name) for name, each in pairs if not isinstance(each, Input)],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def compile_verified(model, target="ax650", **options):
    """Compile `model`, require that it agrees with ONNX Runtime's kernels, and return the operator types."""
    result = compile_model(model, target, **options)
    assert result.report.verification.status == "verified", result.report.verification.detail
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in result.model.graph}


def assert_expanded(model, **options):
    assert [name for name in compile_verified(model, **options) if "." in name or "Simplified" in name] == []
