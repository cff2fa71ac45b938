"""Converts outputs to the channels-last layout."""

import onnx_ir as ir

from compiler.options import PerInput
from compiler.preparing.cutting import index_tensors
from compiler.preparing.images import TO_NCHW, TO_NHWC, NodeChain, is_image, resolve_per_tensor_option
from compiler.suggestions import create_unknown_name_error
from passes import normalise
from patterns import Editor, Tensor


def set_output_layout(model: ir.Model, head: ir.Model | None, formats: PerInput[str]) -> None:
    """Transpose the outputs that `formats` requests as NHWC, and the matching inputs of `head`."""
    typed = index_tensors(normalise(model).model.graph)
    outputs = {value.name or "": value for value in model.graph.outputs if value.producer()}
    for name, value in outputs.items():
        value.shape = value.shape or typed[name].shape
    images = [name for name, value in outputs.items() if is_image(value)]
    for name, layout in resolve_per_tensor_option("output_format", formats, outputs, images, "output").items():
        if layout.lower() not in ("nchw", "nhwc"):
            raise create_unknown_name_error("output format", layout, ["nchw", "nhwc"])
        if layout.lower() == "nhwc":
            transposed = _transpose_output(model, outputs[name])
            if head is not None:
                _transpose_input(head, transposed)


def _transpose_output(model: ir.Model, value: ir.Value) -> ir.Value:
    name, chain = value.name, NodeChain(Editor(model), value.name or "", value, None)
    chain.append("Transpose", perm=TO_NHWC)
    value.name = chain.editor.create_unique_name(f"{name}/nchw")
    transposed = chain.output
    transposed.name, transposed.type, transposed.shape = (
        name,
        value.type,
        ir.Shape([Tensor(value).dims[i] for i in TO_NHWC]),
    )
    model.graph.outputs[:] = [transposed if output is value else output for output in model.graph.outputs]
    return transposed


def _transpose_input(head: ir.Model, transposed: ir.Value) -> None:
    for index, value in enumerate(head.graph.inputs):
        if value.name == transposed.name:
            new_input = ir.Value(name=transposed.name, type=transposed.type, shape=transposed.shape)
            chain = NodeChain(Editor(head), value.name or "", new_input, next(iter(head.graph), None))
            chain.append("Transpose", perm=TO_NCHW)
            for consumer, input_index in value.uses():
                consumer.replace_input_with(input_index, chain.output)
            head.graph.inputs[index] = new_input
            head.graph.outputs[:] = [new_input if output is value else output for output in head.graph.outputs]
