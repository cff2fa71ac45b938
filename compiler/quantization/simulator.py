"""The fake-quantized model that the mixed-precision search measures and `--simulate` writes."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from compiler.quantization.annotation import ActivationQuantizer, QuantizedLayer, QuantizerAnnotation, WeightQuantizer
from compiler.quantization.calibration.ranges import require_ranges
from compiler.quantization.instrumentation import InstrumentedCopy
from compiler.quantization.parameters import QuantizationParams, compute_activation_params
from patterns import Array, Tensor
from targets import ExecutionPlan, QuantizationSpec
from targets.quantization import Range

# ONNX Runtime's optimizer copies a quantizer past these operators. At opset 21, its copy of an int8 one is invalid.
_PROPAGATING_OPS = frozenset(["MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"])
_MIN_FLOAT32 = float(np.finfo(np.float32).min)


class QuantizationSimulator:
    """`model` has a QuantizeLinear and a DequantizeLinear at each quantizer of an annotation.

    With `promoted`, their parameters are constants. Without, they are graph inputs, so that one session can run any
    ranges and any set of promoted layers: see `create_feeds`.
    """

    def __init__(
        self,
        model: ir.Model,
        annotation: QuantizerAnnotation,
        ranges: Mapping[str, Range],
        promoted: Collection[QuantizedLayer] | None = None,
    ) -> None:
        self._copy, self._annotation, self._is_constant = InstrumentedCopy(model), annotation, promoted is not None
        self._parameter_inputs: dict[ActivationQuantizer, list[str]] = {}
        self._weight_inputs: dict[WeightQuantizer, tuple[str, dict[int, Array]]] = {}
        self._dequantized: dict[object, Tensor] = {}
        bit_widths = annotation.assign_bit_widths(promoted or ())
        params = compute_activation_params(annotation, ranges, bit_widths)
        for layer in annotation.layers:
            if layer.is_saturation:
                self._lower_clip_bound(layer)
            for activation in layer.activations:
                result = self._quantize_activation(activation, params[activation])
                for consumer in activation.consumers:
                    self._copy.replace_input(consumer, activation.tensor, result)
                if activation.is_output:
                    self._copy.replace_output(activation.tensor, result)
            for weight in layer.weights:
                result = self._quantize_weight(weight, bit_widths[weight])
                self._copy.replace_input(weight.consumer, weight.tensor, result)
        self.model = self._copy.finalize_model()

    def create_feeds(self, ranges: Mapping[str, Range], promoted: Collection[QuantizedLayer]) -> dict[str, Array]:
        """Return the additional inputs of `model` that select `ranges` and the `promoted` layers."""
        bit_widths = self._annotation.assign_bit_widths(promoted)
        params = compute_activation_params(self._annotation, ranges, bit_widths)
        feeds = {name: arrays[bit_widths[quantizer]] for quantizer, (name, arrays) in self._weight_inputs.items()}
        for quantizer, names in self._parameter_inputs.items():
            feeds |= zip(names, [params[quantizer].scale, *params[quantizer].bounds])
        return feeds

    def _lower_clip_bound(self, layer: QuantizedLayer) -> None:
        """Extend the Clip of `layer` to the quantized value -128, at which the accelerator saturates instead."""
        low = (clip := layer.ops[0]).inputs[1]
        with self._copy.add_nodes(clip.name) as op:
            self._copy.replace_input(
                clip, low, op.constant(np.float32(max(low.array.item() * 128 / 127, _MIN_FLOAT32)))
            )

    def _quantize_activation(self, quantizer: ActivationQuantizer, params: QuantizationParams) -> Tensor:
        x, scale, zero_point = self._copy.get_mapped_tensor(quantizer.tensor), params.scale, params.zero_point
        # Consumers share a quantizer unless their bit widths can differ.
        if self._is_constant:
            key: object = quantizer.tensor, zero_point.dtype
        else:
            key = (quantizer.tensor, quantizer.supports_int16) if self._annotation.spec.supports_int16 else quantizer
        if key in self._dequantized:
            return self._dequantized[key]
        with self._copy.add_nodes(quantizer.tensor.name) as op:
            scale_operand: Tensor | Array = scale
            if not self._is_constant:  # int16 holds either bit width, and the Clip saturates as that one would
                scale_operand, low, high = inputs = [self._copy.add_input("quantizer", scale) for _ in range(3)]
                self._parameter_inputs[quantizer] = [each.name for each in inputs]
                x, zero_point = op.Clip(x, low, high), np.zeros((), np.int16)
            elif zero_point.dtype == np.int8 and any(c.type in _PROPAGATING_OPS for c in quantizer.tensor.consumers):
                zero_point = np.array(128, np.uint8)  # the same values
            quantized = op.QuantizeLinear(x, scale_operand, zero_point)
            self._dequantized[key] = op.DequantizeLinear(quantized, scale_operand, zero_point)
        return self._dequantized[key]

    def _quantize_weight(self, quantizer: WeightQuantizer, bits: int) -> Tensor:
        weight = np.ascontiguousarray(quantizer.tensor.array)
        params = QuantizationParams.for_weight(weight, quantizer.axis, bits)
        with self._copy.add_nodes(quantizer.tensor.name) as op:
            if self._is_constant:
                return op.DequantizeLinear(params.quantize(weight), params.scale, params.zero_point, axis=params.axis)
            if self._annotation.spec.supports_int16 and not quantizer.supports_int16:
                return op.constant(params.fake_quantize(weight))
        result = self._copy.add_input("quantizer", weight)
        self._weight_inputs[quantizer] = result.name, {8: params.fake_quantize(weight), 16: weight}  # float for int16
        return result


def simulate_plan(
    model: ir.Model, plan: ExecutionPlan, spec: QuantizationSpec, ranges: Mapping[str, Range]
) -> ir.Model:
    """Return `model` with the integer arithmetic of `spec` at the bit widths of `plan`, and the same interface."""
    if kernel := spec.kernel:
        ops, copy = kernel.find_quantized_ops(model, plan), InstrumentedCopy(model)
        require_ranges(ranges, [op.input.name for op in ops])
        for op in ops:
            with copy.add_nodes(op.name) as builder:
                result = kernel.build_quantized_op(builder, op, copy.get_mapped_tensor(op.input), ranges)
            copy.replace_tensor(op.output, result)
        return copy.finalize_model()
    annotation = QuantizerAnnotation(model, plan, spec)
    return QuantizationSimulator(model, annotation, ranges, annotation.find_layers(plan.int16_nodes)).model
