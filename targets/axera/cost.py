"""Cost models of Axera's NPUs.

The AX620's arithmetic follows the vendor's efficiency guide (AXERA-TECH/pulsar-docs-en, bd6ec17,
efficient_op_design_guides.rst). Its four rates, and those of the other devices, come from benchmarks/axera/fit.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from patterns import Op, require
from patterns.semantics.schemas import RESHAPES
from targets.cost import CostModel, count_moved_elements, count_multiply_adds
from targets.limits import is_weight

# The guide ranks these but gives no figures. Each is assumed, as a multiple of one elementwise pass over the data.
_ACTIVATION_PASSES = {
    **dict.fromkeys(["Relu", "Clip", "Identity"], 0.0),
    **dict.fromkeys(["LeakyRelu", "HardSigmoid", "Sigmoid", "Tanh", "Softplus"], 0.1),
    **dict.fromkeys(["Gelu", "HardSwish", "Mish", "Swish"], 0.1),
    "PRelu": 1.0,
}
_REORDERING_PASSES = {"Transpose": 8.0, "Softmax": 12.0, **dict.fromkeys(RESHAPES, 4.0)}

_ARITHMETIC = frozenset(["Add", "Sub", "Mul", "Div"])
_FAST_UPSAMPLING = {(2, 2, 0), (4, 2, 1), (4, 4, 0)}  # kernel, stride and pad of a ConvTranspose
_POINTWISE_EFFICIENCY = 8 / 9
_OTHER_KERNEL_EFFICIENCY = 0.5
_CPU_MACS_PER_US = 745.0  # one Cortex-A7 core in float32 (tpoisonooo/deploee-benchmark)
_CPU_ELEMENTS_PER_US = 100.0  # assumed


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True, kw_only=True)
class _FusedActivationCost(CostModel):
    """A cost model in which activations are fused into their producers, and a BatchNorm into its Conv."""

    def compute_latency(self, op: Op) -> float:
        if op.type in _ACTIVATION_PASSES:
            return self._compute_activation_latency(op.type, op)
        if op.type == "BatchNormalization" and (producer := op.input.producer) and producer.type == "Conv":
            return 0.0
        return self.layer_us + self._compute_layer_latency(op)

    def compute_pattern_latency(self, pattern: str, ops: Sequence[Op]) -> float:
        return self._compute_activation_latency(pattern, ops[0])

    def _compute_activation_latency(self, name: str, op: Op) -> float:
        return _ACTIVATION_PASSES[name] * 2 * op.output.size / self.bytes_per_us

    def _compute_layer_latency(self, op: Op) -> float:
        """Return the latency of the unfused node `op`, without the per-layer overhead."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Ax620Cost(_FusedActivationCost):
    """Latency as the sum of the guide's compute time, weight loading, and activation traffic at `bytes_per_us`."""

    FITTED_RATES: ClassVar = ("pointwise_macs_per_us", "weight_bytes_per_us", "bytes_per_us", "broadcasts_per_us")

    pointwise_macs_per_us: float  # the sustained rate of 1x1 Convs and matrix products
    weight_bytes_per_us: float
    broadcasts_per_us: float  # output elements of arithmetic between variables of different shapes

    def compute_host_latency(self, op: Op) -> float:
        return (
            self.layer_us + count_multiply_adds(op) / _CPU_MACS_PER_US + count_moved_elements(op) / _CPU_ELEMENTS_PER_US
        )

    def _compute_layer_latency(self, op: Op) -> float:
        require(op.output.size and op.input.size, "the input or output is empty")
        return (
            self._compute_arithmetic_latency(op)
            + _estimate_memory_passes(op) * _count_activation_elements(op) / self.bytes_per_us
        )

    def _compute_arithmetic_latency(self, op: Op) -> float:
        """Return the compute and weight loading latency of `op`, without activation traffic."""
        if op.type == "Conv":
            return self._compute_conv_latency(op)
        if op.type == "ConvTranspose":
            return self._compute_conv_transpose_latency(op)
        if op.type in ("Gemm", "MatMul"):
            depth, width = count_multiply_adds(op) // op.output.size, (op.output.shape or (1,))[-1]
            padded_macs = op.output.size // width * _round_up(depth, 16) * _round_up(width, 16)
            return self._compute_pointwise_latency(padded_macs) + self._compute_weight_load_latency(
                min(op.inputs[:2], key=lambda t: not is_weight(t)).size
            )
        if (op.type == "BatchNormalization" and op.output.rank > 1) or _is_per_channel_arithmetic(op):
            # Pulsar's own count of multiply-adds for DenseNets matches a dense 1x1 Conv for each unfused BatchNorm.
            channels = op.output.shape[1]
            padded_macs = op.output.size // channels * _round_up(channels, 32) * _round_up(channels, 8)
            return self._compute_pointwise_latency(padded_macs) + self._compute_weight_load_latency(channels**2)
        if op.type in _ARITHMETIC and any(not is_weight(x) and x.size < op.output.size for x in op.inputs):
            return op.output.size / self.broadcasts_per_us
        return sum(
            self._compute_weight_load_latency(tensor.size)
            for tensor in op.inputs
            if is_weight(tensor) and tensor.is_float
        )

    def _compute_conv_latency(self, op: Op) -> float:
        weights, width, output_channels = op.inputs[1], op.output.shape[-1], op.output.shape[1]
        pixels, input_channels, weight_bytes = op.output.size // output_channels, weights.shape[1], weights.size
        effective_kernel = [(kernel - 1) * dilation + 1 for kernel, dilation in zip(op.kernel_shape, op.dilations)]
        is_pointwise = max(effective_kernel) == 1
        if op.group > 1 and input_channels == 1:
            channel_pairs = 16 * _round_up(output_channels, 8)  # depthwise
        else:
            channel_pairs = (
                _round_up(input_channels, 32 if is_pointwise else 16)
                * _round_up(output_channels // op.group, 8)
                * op.group
            )
            if op.group > 1 and (input_channels % 16 or op.input.shape[-1] % 32):
                pixels = pixels // width * _round_up(width, 32)
                weight_bytes *= op.group  # ResNeXts take as long as if their weights were dense
        macs_per_tap = pixels * channel_pairs / _compute_stride_efficiency(op)
        compute_us = (
            self._compute_pointwise_latency(macs_per_tap)
            if is_pointwise
            else macs_per_tap * _count_equivalent_taps(effective_kernel) / self.macs_per_us
        )
        return compute_us + self._compute_weight_load_latency(weight_bytes)

    def _compute_conv_transpose_latency(self, op: Op) -> float:
        """Return the latency of the ConvTranspose `op`.

        Outside `_FAST_UPSAMPLING`, it runs as a Conv over the input with zeros inserted.
        """
        input_channels, output_channels = op.input.shape[1], op.output.shape[1]
        channel_pairs = _round_up(input_channels // op.group, 16) * _round_up(output_channels, 8)
        axis_configs = set(zip(op.kernel_shape * 2, op.strides * 2, op.pads or ()))
        if len(axis_configs) == 1 and axis_configs <= _FAST_UPSAMPLING and not any(op.output_padding or ()):
            taps = op.input.size // input_channels * math.prod(op.kernel_shape) / _POINTWISE_EFFICIENCY
        else:
            taps = op.output.size // output_channels * _count_equivalent_taps(op.kernel_shape)
        return taps * channel_pairs / self.macs_per_us + self._compute_weight_load_latency(op.inputs[1].size)

    def _compute_pointwise_latency(self, padded_macs: float) -> float:
        return padded_macs / _POINTWISE_EFFICIENCY / self.pointwise_macs_per_us

    def _compute_weight_load_latency(self, weight_bytes: int) -> float:
        return weight_bytes / self.weight_bytes_per_us


def _count_equivalent_taps(effective_kernel: Sequence[int]) -> float:
    """Return the cost of `effective_kernel` in taps of a 3x3 kernel. The zeros of a dilated kernel count too.

    The guide gives only "below 50%" for other kernels, so size 2 costs the same as 3, and 4 the same as 5.
    """
    return (
        9
        if max(effective_kernel) <= 3
        else math.prod(5 if size == 4 else size for size in effective_kernel) / _OTHER_KERNEL_EFFICIENCY
    )


def _compute_stride_efficiency(conv: Op) -> float:
    """Return the fraction of the unstrided multiply-add rate that `conv` reaches."""
    if conv.strides in ((1, 1), (1, 2)):
        return 1.0
    output_channels = conv.output.shape[1]
    # The guide's formula for 2x2 strides, extended to the others.
    efficiency: float = output_channels / (output_channels + 2 * math.prod(conv.strides))
    return efficiency / 2 if conv.strides == conv.kernel_shape == (3, 3) else efficiency


def _is_per_channel_arithmetic(op: Op) -> bool:
    if op.type not in _ARITHMETIC or op.output.rank != 4:
        return False
    return any(is_weight(x) and x.size > 1 and x.shape[-3:] == (x.size, 1, 1) for x in op.inputs)


def _count_activation_elements(op: Op) -> int:
    """Return the number of variable elements that `op` reads and writes."""
    if op.type == "Slice":
        return 2 * op.output.size
    return sum(tensor.size for tensor in (*op.inputs, *op.outputs) if not is_weight(tensor))


def _estimate_memory_passes(op: Op) -> float:
    """Return the memory traffic of `op` as a multiple of one pass over its activations."""
    if op.type in ("MaxPool", "AveragePool"):
        return _estimate_pool_memory_passes(op)
    if op.type == "Resize":
        factor = max(max(a / b, b / a) for a, b in zip(op.input.shape, op.output.shape))
        return (1 if op.mode == "nearest" else 2) * (1 if factor <= 16 else 2)
    return _REORDERING_PASSES.get(op.type, 1.0)


def _estimate_pool_memory_passes(pool: Op) -> float:
    kernel = pool.kernel_shape
    if pool.type == "MaxPool":
        is_fast = max(kernel) <= 2 and kernel == pool.strides
    else:
        is_fast = set(kernel) <= {1, 2, 4, 8, 16, 32}
    reads_per_element: float = math.prod(kernel) / math.prod(pool.strides)
    return (1 + max(reads_per_element - 1, 0) / 8) * (1 if is_fast else 1.5 if max(kernel) <= 3 else 4)


@dataclass(frozen=True, kw_only=True)
class Pulsar2Cost(_FusedActivationCost):
    """A plain roofline: the AX620's guide does not apply to its successors."""

    FITTED_RATES: ClassVar = ("sustained_macs_per_us", "bytes_per_us")

    sustained_macs_per_us: float

    def _compute_layer_latency(self, op: Op) -> float:
        moved = 0 if op.type in RESHAPES else count_moved_elements(op)
        return count_multiply_adds(op) / self.sustained_macs_per_us + moved / self.bytes_per_us


_HALF_NPU_COST = Ax620Cost(
    macs_per_us=921_600,
    pointwise_macs_per_us=464_000,
    weight_bytes_per_us=6_810,
    bytes_per_us=11_900,
    broadcasts_per_us=195,
    basis="the vendor's efficiency guide, with four rates fitted to 22 published board latencies",
)
_FULL_NPU_SPEEDUP = 4 / 2.14  # MobileNetV2 on half and on the whole NPU, in Sipeed's wiki
_FULL_NPU_COST = replace(
    _HALF_NPU_COST,
    macs_per_us=2 * _HALF_NPU_COST.macs_per_us,
    **{rate: getattr(_HALF_NPU_COST, rate) * _FULL_NPU_SPEEDUP for rate in Ax620Cost.FITTED_RATES},
    basis="the half NPU's fitted model, scaled by the one published latency of the whole NPU",
)
AX620_COSTS = {"half": _HALF_NPU_COST, "whole": _FULL_NPU_COST}


def _create_pulsar2_cost(peak_tops: float, sustained_macs_per_us: float, bytes_per_us: float) -> Pulsar2Cost:
    return Pulsar2Cost(
        macs_per_us=peak_tops * 1e6 / 2,
        sustained_macs_per_us=sustained_macs_per_us,
        bytes_per_us=bytes_per_us,
        layer_us=1.0,
        basis="a roofline, with two rates fitted to five published board latencies",
    )


PULSAR2_COSTS = {
    "ax620q": _create_pulsar2_cost(2.4, 800_000, 22_600),
    "ax630c": _create_pulsar2_cost(3.2, 1_030_000, 31_500),
    "npu1": _create_pulsar2_cost(6, 2_080_000, 49_800),
    "npu3": _create_pulsar2_cost(18, 5_820_000, 107_000),
}
