"""The integer arithmetic of Simd's merged convolution, as ONNX nodes."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from patterns import Array, Builder, Op, Tensor
from targets.plan import ExecutionPlan
from targets.quantization import Range
from targets.synet.chains import find_planned_chains
from targets.synet.kernel import Quantizer, quantize_weights
from targets.synet.stages import Stage


class MergedConvolutionArithmetic:
    """The `KernelArithmetic` of the kernel's narrowed mode, with a float input and output for each chain."""

    def adjust_range(self, measured: Range) -> Range:
        """Give channels that were always zero the median range of the other channels.

        The kernel would give them a scale of 1. That folds into their weights, which then use most of the int8 levels.
        """
        (low, high), is_dead = measured, Quantizer(measured).is_dead
        if is_dead.all() or not is_dead.any():
            return measured
        return low, np.where(is_dead, np.median(np.maximum(-low, high)[~is_dead]), high)

    def find_quantized_ops(self, model: ir.Model, plan: ExecutionPlan) -> list[Op]:
        """Return the merged convolutions, except the depthwise ones, which compute in float."""
        chains = find_planned_chains(model, plan)
        return [stage.conv for chain in chains for stage in chain.stages if not stage.is_depthwise]

    def build_quantized_op(self, op: Builder, node: Op, x: Tensor, ranges: Mapping[str, Range]) -> Tensor:
        quantizer = Quantizer(ranges[node.input.name])
        weight, output_scale, bias = quantize_weights(Stage(node).to_convolution(), quantizer)
        scaled = op.Round(op.Mul(x, _reshape_per_channel(quantizer.inverse_scale)))
        quantized = op.cast(
            op.Clip(scaled + quantizer.zero_point, 0, quantizer.integer_ranges.unsigned_max), ir.DataType.UINT8
        )
        filters = np.ascontiguousarray(weight.transpose(3, 2, 0, 1))
        sums = op.ConvInteger(quantized, filters, np.uint8(quantizer.zero_point), **node.attrs)
        if quantizer.zero_point:  # ConvInteger subtracts the zero point, while the kernel folds it into the bias
            sums += _reshape_per_channel(quantizer.zero_point * weight.sum((0, 1, 2), dtype=np.int32))
        return op.cast(sums, ir.DataType.FLOAT) * _reshape_per_channel(output_scale) + _reshape_per_channel(bias)


def _reshape_per_channel(array: Array) -> Array:
    return array.reshape(-1, 1, 1)
