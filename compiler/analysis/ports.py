"""Describes the inputs and outputs of a model for the application that runs it."""

from dataclasses import replace

import onnx_ir as ir

from compiler.files.manifest import PixelDescription, Port
from compiler.preparing.image_inputs.fit import read_image_fit
from compiler.preparing.image_inputs.preprocessing import read_network_size
from compiler.preparing.images import TO_NCHW, TO_NHWC
from compiler.preparing.outputs.roles import ROLE_KEY_PREFIX
from compiler.verification.domains import infer_input_domains
from patterns import Op, Tensor
from patterns.semantics.schemas import BROADCASTING, POINTWISE
from targets.input_format import InputFormat, read_input_formats
from targets.quantization import TensorQuantization

_NCHW_OPS = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool"),
    *("GlobalMaxPool", "GridSample", "InstanceNormalization", "MaxPool", "SpaceToDepth"),
}
_LAYOUT_PRESERVING_OPS = {
    *POINTWISE,
    *BROADCASTING,
    *("Cast", "Concat", "DequantizeLinear", "Identity", "LogSoftmax", "Pad", "QuantizeLinear", "Resize", "Softmax"),
}
_INPUT_ROLES = {"pixels": "image", "mask": "mask", "indices": "indices"}


def describe_inputs(model: ir.Model) -> list[Port]:
    """Return the inputs of the canonicalized `model` that have no default value."""
    formats, domains = read_input_formats(model), infer_input_domains(model, model)
    ports = []
    for tensor in (Tensor(value) for value in model.graph.inputs if not value.is_initializer()):
        pixels, consumers = formats.get(tensor.name), tensor.consumers
        is_quantized = len(consumers) == 1 and consumers[0].type == "DequantizeLinear"
        port = replace(
            Port.from_value(tensor.value),
            role=_INPUT_ROLES.get(domains[tensor.name].kind),
            layout=pixels.layout if pixels else _infer_input_layout(tensor),
            pixels=_describe_pixels(model, tensor.name, pixels) if pixels else None,
            quantization=_read_quantization(consumers[0], tensor) if is_quantized else None,
        )
        ports.append(port)
    return ports


def describe_outputs(model: ir.Model) -> list[Port]:
    """Return the outputs of the canonicalized `model`."""
    image_size, ports = _find_image_size(model), []
    for tensor in map(Tensor, model.graph.outputs):
        layout, producer = _infer_output_layout(tensor), tensor.producer
        size = InputFormat(layout=layout).get_image_size(tensor.dims) if layout else None
        port = replace(
            Port.from_value(tensor.value),
            role=model.metadata_props.get(ROLE_KEY_PREFIX + tensor.name),
            layout=layout,
            stride=_compute_stride(image_size, size) if image_size and size else None,
            quantization=_read_quantization(producer, tensor)
            if producer and producer.type == "QuantizeLinear"
            else None,
        )
        ports.append(port)
    return ports


def _describe_pixels(model: ir.Model, name: str, pixels: InputFormat) -> PixelDescription:
    image_fit = str(read_image_fit(model, name))
    return PixelDescription(str(pixels), list(pixels.mean) or None, list(pixels.std) or None, image_fit)


def _is_4d(tensor: Tensor) -> bool:
    return tensor.value.shape is not None and len(tensor.value.shape) == 4


def _infer_input_layout(tensor: Tensor) -> str | None:
    """Return the layout in which the first layers read `tensor`, or None if they do not tell."""
    while _is_4d(tensor) and tensor.consumers:
        op = tensor.consumers[0]
        if op.type in _NCHW_OPS and op.input == tensor:
            return "nchw"
        if op.type == "Transpose" and op.perm == TO_NCHW:
            return "nhwc" if any(consumer.type in _NCHW_OPS for consumer in op.output.consumers) else None
        if op.type not in _LAYOUT_PRESERVING_OPS:
            break
        tensor = op.output
    return None


def _infer_output_layout(tensor: Tensor) -> str | None:
    """Return the layout of `tensor` if it is a feature map, or None."""
    layout = "nchw"
    while _is_4d(tensor) and (op := tensor.producer):
        if op.type in _NCHW_OPS:
            return layout
        if op.type == "Transpose" and op.perm == TO_NHWC and layout == "nchw":
            layout = "nhwc"
        elif op.type not in _LAYOUT_PRESERVING_OPS:
            break
        tensor = next((operand for operand in op.inputs if _is_4d(operand) and not operand.is_constant), op.input)
    return None


def _find_image_size(model: ir.Model) -> tuple[int | None, ...] | None:
    """Return the height and width at which the network reads its images, if they all have one size."""
    formats, sizes = read_input_formats(model), set[tuple[int | None, ...]]()
    for tensor in map(Tensor, model.graph.inputs):
        if layout := formats[tensor.name].layout if tensor.name in formats else _infer_input_layout(tensor):
            sizes.add(read_network_size(model, tensor.name) or InputFormat(layout=layout).get_image_size(tensor.dims))
    return sizes.pop() if len(sizes) == 1 else None


def _compute_stride(image_size: tuple[int | None, ...], map_size: tuple[int | None, ...]) -> int | None:
    """Return the pixels per cell of a feature map: a power of two if the sizes round up to it, or their ratio."""
    pairs = [(pixels, cells) for pixels, cells in zip(image_size, map_size) if pixels and cells]
    if len(pairs) < 2 or all(cells == 1 for _, cells in pairs):
        return None
    for stride in (1 << exponent for exponent in range(8)):
        if all(-(-pixels // stride) == cells for pixels, cells in pairs):
            return stride
    ratio = pairs[0][0] // pairs[0][1]
    return ratio if all(pixels == cells * ratio for pixels, cells in pairs) else None


def _read_quantization(op: Op, integers: Tensor) -> TensorQuantization | None:
    """Return the constant parameters of the QuantizeLinear or DequantizeLinear `op` at the tensor `integers`."""
    scale, *zero_point = op.inputs[1:]
    if not all(tensor.is_constant and tensor.rank <= 1 for tensor in (scale, *zero_point)) or op.block_size:
        return None
    return TensorQuantization(
        dtype=integers.dtype.name.lower(),
        scale=scale.array.astype(float).ravel().tolist(),
        zero_point=zero_point[0].array.astype(int).ravel().tolist() if zero_point else [0] * scale.size,
        axis=op.axis if scale.size > 1 else None,
        source="model",
    )
