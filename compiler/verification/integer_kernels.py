"""Makes ONNX Runtime's integer layers a reliable reference.

On x86 processors without VNNI, its kernels for int8 weights add pairs of products in 16 bits, and those sums saturate.
The kernels for uint8 weights do not. Adding 128 to a tensor and to its zero point leaves the function unchanged.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.base import copy_model
from passes.importing.detection import is_quantized_op


class _Operands(NamedTuple):
    zero_points: dict[int, int]  # the input index of each quantized operand's zero point, by its own input index
    output_zero_point: int | None = None


_LAYERS = {
    "DynamicQuantizeMatMul": _Operands({1: 3}),
    "MatMulInteger": _Operands({0: 2, 1: 3}),
    "MatMulIntegerToFloat": _Operands({0: 4, 1: 5}),
    "QGemm": _Operands({0: 2, 3: 5}, 8),
    "QLinearConv": _Operands({0: 2, 3: 5}, 7),
    "QLinearMatMul": _Operands({0: 2, 3: 5}, 7),
}


def find_requantized_tensors(model: ir.Model) -> set[str | None]:
    """Return the results of the QLinear operators of `model`. Float arithmetic may round them one step off."""
    nodes = (node for node in model.graph if node.op_type.startswith(("QLinear", "QGemm")) and is_quantized_op(node))
    return {node.outputs[0].name for node in nodes}


def convert_layers_to_uint8(model: ir.Model) -> ir.Model:
    """Return `model`, or a copy in which each integer layer with constant int8 zero points computes on uint8."""
    if not any(node.op_type in _LAYERS for node in model.graph):
        return model
    model = copy_model(model)
    for node in [node for node in model.graph if node.op_type in _LAYERS and is_quantized_op(node)]:
        zero_points, output_zero_point = _LAYERS[node.op_type]
        dtypes = {index: _get_constant_type(node, index) for index in range(len(node.inputs))}
        signed = [i for pair in zero_points.items() if dtypes.get(pair[1]) == ir.DataType.INT8 for i in pair]
        if output_zero_point and any(node.inputs[output_zero_point:]):
            if not (dtypes[output_zero_point] and dtypes[zero_points[0]]):
                continue  # the input and the output must have one type
            if dtypes[output_zero_point] == ir.DataType.INT8:
                signed.append(output_zero_point)
                _restore_signed_result(node)
        for index in signed:
            nodes = _build_shift(node.inputs[index], ir.DataType.UINT8, f"{node.outputs[0].name} (input {index})")
            node.prepend(nodes)
            node.replace_input_with(index, nodes[-1].outputs[0])
    return model


def _get_constant_type(node: ir.Node, index: int) -> ir.DataType | None:
    value = node.inputs[index]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.dtype


def _restore_signed_result(node: ir.Node) -> None:
    result, name = node.outputs[0], node.outputs[0].name
    nodes = _build_shift(None, ir.DataType.INT8, f"{name} (output)")
    restored = nodes[-1].outputs[0]
    restored.type, restored.shape = result.type, result.shape
    node.append(nodes)
    result.replace_all_uses_with(restored, replace_graph_outputs=True)
    nodes[0].replace_input_with(0, result)
    result.name, result.type, restored.name = f"{name} (uint8)", None, name


def _build_shift(value: ir.Value | None, dtype: ir.DataType, prefix: str) -> list[ir.Node]:
    """Return nodes that map `value` to the 8-bit type `dtype`, from the one of the other signedness."""
    widen = ir.node("Cast", [value], {"to": int(ir.DataType.INT32)})
    offset = ir.node("Constant", [], {"value": ir.tensor(np.array(-128 if dtype.is_signed() else 128, np.int32))})
    add = ir.node("Add", [*widen.outputs, *offset.outputs])
    nodes = [widen, offset, add, ir.node("Cast", add.outputs, {"to": int(dtype)})]
    for index, node in enumerate(nodes):
        node.name = node.outputs[0].name = f"{prefix} {index}"
    return nodes
