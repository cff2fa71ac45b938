"""Where the accelerator quantizes: the activation and weight quantizers of each layer of an execution plan."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from passes.partitioning.planning import assign_bit_widths
from passes.quantization.clipping import is_saturating_clip
from patterns import Op, Tensor
from patterns.semantics.schemas import QUANTIZERS, RESHAPES
from targets import ExecutionPlan, QuantizationSpec
from targets.limits import is_weight

# These copy quantized values, so that the output has the scale of the input.
_SCALE_PRESERVING_OPS = RESHAPES | {
    *("DepthToSpace", "Expand", "Gather", "GlobalMaxPool", "Identity", "MaxPool", "ReduceMax", "ReduceMin", "Slice"),
    *("SpaceToDepth", "Split", "Tile", "Transpose"),
}
_NO_ARITHMETIC_OPS = _SCALE_PRESERVING_OPS | {"Concat", "Pad"}
_ACCUMULATING_OPS = frozenset(["Conv", "ConvTranspose", "Gemm"])


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    """A quantize-dequantize point: on an input of a layer, or on an output of the accelerator."""

    tensor: Tensor
    range_name: str  # the tensor whose range sets the scale
    consumers: list[Op]
    is_output: bool = False
    supports_int16: bool = True


@dataclass(frozen=True, eq=False)
class WeightQuantizer:
    """The quantizer of a constant operand."""

    tensor: Tensor
    consumer: Op
    axis: int | None  # the output channel axis, if each channel has its own scale
    supports_int16: bool


Quantizer: TypeAlias = ActivationQuantizer | WeightQuantizer


@dataclass(eq=False)
class QuantizedLayer:
    """A fusion group, or the part of one that has its own bit width."""

    kind: str
    ops: list[Op]
    fused_producers: Sequence[Op] = ()  # the earlier part of its group, whose output it reads unquantized
    activations: list[ActivationQuantizer] = field(default_factory=list)
    weights: list[WeightQuantizer] = field(default_factory=list)
    is_saturation: bool = False  # a Clip that the vendor replaces by the saturation of the quantizer

    @property
    def name(self) -> str:
        return self.ops[0].name

    @property
    def is_data_movement(self) -> bool:
        return self.is_saturation or all(op.type in _NO_ARITHMETIC_OPS for op in self.ops)

    @property
    def inputs(self) -> list[Tensor]:
        """The float activations that it reads from other layers."""
        inner = {tensor for op in (*self.fused_producers, *self.ops) for tensor in op.outputs}
        return list(
            dict.fromkeys(t for op in self.ops for t in op.inputs if t not in inner and _is_float_activation(t))
        )


class QuantizerAnnotation:
    """The offloaded layers in execution order.

    A promoted layer computes in int16, or on the host if the accelerator has no int16.
    """

    def __init__(self, model: ir.Model, plan: ExecutionPlan, spec: QuantizationSpec) -> None:
        ops = {op.name: op for op in map(Op, model.graph)}
        self.spec = spec
        self.layers = [
            layer
            for group in plan.accelerator_groups
            if group.kind not in QUANTIZERS
            for layer in _split_group(group.kind, [ops[name] for name in group.nodes], spec)
        ]
        self.producers = {tensor: layer for layer in self.layers for op in layer.ops for tensor in op.outputs}
        self._range_names: dict[Tensor, str] = {}
        self._int8_range_names: set[str] = set()
        self._clipped_names: set[str] = set()  # no consumer of these may request int16
        for layer in self.layers:
            layer.is_saturation = spec.clip_sets_scale and layer.kind == "Clip" and is_saturating_clip(layer.ops[0])
            if not spec.int16_after_clip and layer.ops[-1].type == "Clip" and not layer.is_saturation:
                self._clipped_names.update(each.name for each in (*layer.ops[-1].outputs, layer.ops[-1].input))
                self._clipped_names.update(map(self.get_range_name, layer.inputs if layer.fused_producers else ()))
            self._annotate_inputs(layer)
            self._annotate_outputs(layer, model.graph)
            layer.weights += (weight for op in layer.ops for weight in _find_weights(op, spec))

    @property
    def range_names(self) -> list[str]:
        """The tensors whose ranges the quantizers need."""
        return list(dict.fromkeys(each.range_name for layer in self.layers for each in layer.activations))

    def find_layers(self, node_names: Iterable[str]) -> set[QuantizedLayer]:
        """Return the layers that contain any of `node_names`."""
        names = set(node_names)
        return {layer for layer in self.layers if any(op.name in names for op in layer.ops)}

    def can_promote(self, layer: QuantizedLayer) -> bool:
        if not self.spec.supports_int16:
            return True
        return all(each.supports_int16 and each.range_name not in self._clipped_names for each in layer.activations)

    def can_use_int16(self, quantizer: ActivationQuantizer) -> bool:
        return quantizer.supports_int16 and quantizer.range_name not in self._int8_range_names

    def expand_promotion(self, selected: Iterable[QuantizedLayer]) -> set[QuantizedLayer]:
        """Return `selected` with the producers that must be promoted too, so that no input passes through int8."""
        promoted = set(filter(self.can_promote, selected))
        worklist = list(promoted)
        while worklist:
            for producer in map(self.producers.get, worklist.pop().inputs):
                if (
                    producer
                    and producer not in promoted
                    and (producer.is_data_movement or not self.spec.supports_int16)
                ):
                    promoted.add(producer)
                    worklist += [producer] * producer.is_data_movement
        return promoted

    def assign_bit_widths(self, promoted: Collection[QuantizedLayer]) -> dict[Quantizer, int]:
        """Return 8 or 16 for each quantizer. For a layer on the host, 16 stands for float.

        A tensor has one bit width: all its consumers read int16 if a `promoted` one does.
        """
        requested = {quantizer.tensor for layer in promoted for quantizer in layer.activations}
        is_int16: dict[Quantizer, bool] = {}
        for layer in self.layers:
            for quantizer in layer.activations:
                if self.spec.supports_int16:
                    is_int16[quantizer] = quantizer.tensor in requested and self.can_use_int16(quantizer)
                else:
                    is_int16[quantizer] = layer in promoted and self.producers.get(quantizer.tensor, layer) in promoted
            for weight in layer.weights:
                is_int16[weight] = layer in promoted and (weight.supports_int16 or not self.spec.supports_int16)
        return {quantizer: 16 if wide else 8 for quantizer, wide in is_int16.items()}

    def get_range_name(self, tensor: Tensor) -> str:
        """Return the name of the tensor whose range sets the scale of `tensor`."""
        return self._range_names.get(tensor, tensor.name)

    def _annotate_inputs(self, layer: QuantizedLayer) -> None:
        if layer.is_data_movement:
            for op in layer.ops:
                # The rows gathered from an embedding table get their own calibrated range.
                if op.type in _SCALE_PRESERVING_OPS and not is_weight(op.input):
                    self._range_names |= dict.fromkeys(op.outputs, self.get_range_name(op.input))
            return
        if layer.fused_producers and len(layer.ops) > 1:
            # Around Conv+Add+ReLU, int16 makes hb_mapper run the Add and the ReLU as separate layers.
            self._int8_range_names.update(map(self.get_range_name, (*layer.inputs, layer.ops[-1].output)))
        for tensor in layer.inputs:
            consumers = [op for op in layer.ops if tensor in op.inputs]
            supports_int16 = all(_can_read_int16(op, self.spec) for op in consumers)
            if not self.spec.int16_global_pool and any(map(_is_global_pool, consumers)):
                self._int8_range_names.add(self.get_range_name(tensor))
            quantizer = ActivationQuantizer(tensor, self.get_range_name(tensor), consumers, False, supports_int16)
            layer.activations.append(quantizer)

    def _annotate_outputs(self, layer: QuantizedLayer, graph: ir.Graph) -> None:
        for tensor in (tensor for op in layer.ops for tensor in op.outputs if _is_float_activation(tensor)):
            host_consumers = [
                op
                for op in tensor.consumers
                if op.node.graph is graph and op.output not in self.producers and op.type not in QUANTIZERS
            ]
            is_accumulator = self.spec.int32_outputs and self._is_accumulator(layer, tensor)
            if (host_consumers or tensor.is_output) and not is_accumulator:
                quantizer = ActivationQuantizer(tensor, self.get_range_name(tensor), host_consumers, tensor.is_output)
                layer.activations.append(quantizer)

    def _is_accumulator(self, layer: QuantizedLayer, tensor: Tensor) -> bool:
        """Return whether `tensor` is the output of a convolution that no other layer reads."""
        first = (*layer.fused_producers, *layer.ops)[0]
        return first.type in _ACCUMULATING_OPS and not any(op.output in self.producers for op in tensor.consumers)


def assign_int16_layers(plan: ExecutionPlan, layers: Iterable[QuantizedLayer]) -> ExecutionPlan:
    """Return `plan` with exactly `layers` in int16."""
    nodes = {op.name: [each.tensor.name for each in layer.activations] for layer in layers for op in layer.ops}
    return assign_bit_widths(plan, nodes)


def _split_group(kind: str, ops: list[Op], spec: QuantizationSpec) -> list[QuantizedLayer]:
    """Return the parts of a fusion group that can be promoted separately."""
    if spec.int16_residual_add and [op.type for op in ops[:2]] == ["Conv", "Add"]:
        return [QuantizedLayer("Conv", ops[:1]), QuantizedLayer("Add", ops[1:], fused_producers=ops[:1])]
    return [QuantizedLayer(kind, ops)]


def _is_float_activation(tensor: Tensor) -> bool:
    """Return whether `tensor` is variable float data that the model does not quantize itself."""
    is_quantized = (producer := tensor.producer) and producer.type in QUANTIZERS
    return tensor.value.dtype == ir.DataType.FLOAT and not is_quantized and not is_weight(tensor)


def _can_read_int16(op: Op, spec: QuantizationSpec) -> bool:
    if op.type == "MatMul" and not is_weight(op.inputs[1]):
        return spec.int16_matmul
    if (
        op.type == "Conv"
        and op.input.is_static
        and op.group == op.input.shape[1] != 1
        and max(op.attrs.get("strides", (1,))) > 1
    ):
        return spec.int16_strided_depthwise
    return spec.int16_global_pool or not _is_global_pool(op)


def _is_global_pool(op: Op) -> bool:
    return op.type == "GlobalAveragePool" or (op.type == "ReduceMean" and op.axes == (2, 3))


def _find_weights(op: Op, spec: QuantizationSpec) -> Iterator[WeightQuantizer]:
    for index, tensor in enumerate(op.inputs[:2]):
        if tensor.is_constant and tensor.dtype == ir.DataType.FLOAT and tensor.rank > 1 and tensor.size:
            match op.type, index:
                case "Conv", 1:
                    axis = 0
                case "ConvTranspose", 1:
                    axis = 1
                case "MatMul", _:
                    axis = tensor.rank - 2 + index
                case "Gemm", _:
                    axis = index ^ (op.transB if index else op.transA)
                case "Add" | "Sub" | "Mul", _ if tensor.size > max(tensor.shape):  # a table, not a bias or a scale
                    yield WeightQuantizer(tensor, op, None, supports_int16=True)
                    continue
                case _:
                    continue
            yield WeightQuantizer(tensor, op, axis if spec.per_channel_weights else None, spec.int16_weights)
