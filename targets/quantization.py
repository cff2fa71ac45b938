"""A target's integer arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import onnx_ir as ir

from patterns import Array, Builder, Op, Tensor
from targets.plan import ExecutionPlan

Range: TypeAlias = tuple[Array, Array]  # a tensor's minimum and maximum, for each index of its axis 1


@dataclass(frozen=True, kw_only=True)
class TensorQuantization:
    """The integers of an input or output, whose real values are `(integer - zero_point) * scale`."""

    dtype: str
    scale: list[float]  # one number, or one for each index of `axis`
    zero_point: list[int]
    axis: int | None
    source: str  # where the parameters were read: "model", or the name of the vendor's tool


class KernelArithmetic(Protocol):
    """The exact arithmetic of kernels that take float tensors and quantize internally."""

    def adjust_range(self, measured: Range) -> Range:
        """Return the range to give the kernel for a tensor whose calibrated range is `measured`."""

    def find_quantized_ops(self, model: ir.Model, plan: ExecutionPlan) -> list[Op]:
        """Return the nodes that compute in integers. Each needs the range of its first input."""

    def build_quantized_op(self, op: Builder, node: Op, x: Tensor, ranges: Mapping[str, Range]) -> Tensor:
        """Build the kernel's arithmetic for `node` on the input `x`, and return its float result."""


@dataclass(frozen=True, kw_only=True)
class QuantizationSpec:
    """Activations have one scale per tensor, from the calibrated minimum and maximum. Weights are symmetric."""

    symmetric: bool = True  # otherwise, activations have a zero point
    supports_int16: bool = True
    per_channel_weights: bool = True
    int16_weights: bool = False  # an int16 layer has int16 weights too
    int16_matmul: bool = True  # a MatMul of two activations can read int16
    int16_strided_depthwise: bool = True  # a depthwise Conv with a stride can read int16
    int16_global_pool: bool = True  # otherwise, a tensor that a global pool reads is int8 for all its consumers
    int16_after_clip: bool = True  # otherwise, int16 after one Clip spreads to the model's other Clip nodes
    int16_residual_add: bool = False  # an Add that is fused into a Conv can be int16 while the Conv is int8
    int16_conv_widens_range: bool = False  # the output range is at least the int16 input's times the largest weight
    int8_division: bool = False  # a Div is an int8 look-up table and a Mul, whatever bit width is requested
    int32_outputs: bool = False  # a convolution that ends a subgraph returns its accumulator, not requantized
    saturates_gates: bool = False  # the range of a Sigmoid's or HardSigmoid's input ends where the function saturates
    clip_sets_scale: bool = False  # Clip(x, -a, a) after arithmetic limits the range of x, and is not executed
    kernel: KernelArithmetic | None = None  # replaces all the above: only the kernels quantize
