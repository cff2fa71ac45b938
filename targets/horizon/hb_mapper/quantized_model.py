"""Reads the scales of integer outputs from the quantized ONNX model that `hb_mapper makertbin` writes."""

from collections.abc import Collection

import onnx
import onnx_ir as ir

from targets.quantization import TensorQuantization

_DEFAULT_CHANNEL_AXIS = 1


def read_output_quantization(model_bytes: bytes, removed_nodes: Collection[str]) -> dict[str, TensorQuantization]:
    """Return the integers that the `.bin` gives for each output whose Dequantize is one of `removed_nodes`.

    The ONNX model keeps these nodes. Their zero point is always 0.
    """
    graph, outputs = ir.from_proto(onnx.load_from_string(model_bytes)).graph, {}
    for output in graph.outputs:
        node = output.producer()
        if node is None or node.op_type != "HzDequantize" or node.name not in removed_nodes:
            continue
        integers, scale = node.inputs[:2]
        if integers is not None and integers.dtype and scale is not None and scale.const_value is not None:
            scales = scale.const_value.numpy().ravel().tolist()
            outputs[output.name or ""] = TensorQuantization(
                dtype=integers.dtype.name.lower(),
                scale=scales,
                zero_point=[0] * len(scales),
                axis=node.attributes.get_int("axis", _DEFAULT_CHANNEL_AXIS) if len(scales) > 1 else None,
                source="hb_mapper",
            )
    return outputs
