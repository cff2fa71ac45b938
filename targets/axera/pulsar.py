"""The AX620's operator table, from AXERA-TECH/pulsar-docs-en (bd6ec17): op_support_list.rst and Conv_OP.csv."""

import math
from dataclasses import replace

import onnx_ir as ir

from patterns import Op
from targets import limits as L
from targets.axera.common import AXERA, explicit_pads, no_dilation, spatial_resize
from targets.axera.cost import AX620_COSTS
from targets.axera.toolchain import Pulsar
from targets.limits import at_least, at_most, attr, constant, follows, input_rank, measure, needs, one_of
from targets.target import Target


def _has_supported_strides(op: Op) -> bool:
    if op.strides in [(1, 1), (1, 2), (2, 1), (2, 2), (3, 3)]:
        return True
    height, width = op.strides
    is_listed: bool = height == width or (min(op.strides) == 1 and max(op.strides) > 3)
    return is_listed and op.strides == op.kernel_shape


def _get_effective_kernel(op: Op) -> tuple[int, ...]:
    """Return the kernel shape of `op` including dilation."""
    return tuple((kernel - 1) * dilation + 1 for kernel, dilation in zip(op.kernel_shape, op.dilations))


def _has_power_of_two_scales(op: Op) -> bool:
    factors = [output_size / input_size for input_size, output_size in zip(op.input.shape, op.output.shape)]
    return all(math.log2(factor).is_integer() for factor in (*factors, *(op.scales or ())))


def _has_only_linear_consumers(op: Op) -> bool:
    return {consumer.type for consumer in op.output.consumers} in ({"Gemm"}, {"MatMul"})


rank_4_input = input_rank(one_of(4))
symmetric_pads = needs("symmetric pads", lambda op: op.pads[:2] == op.pads[2:])

CONV = [
    rank_4_input,
    constant("W", "B"),
    explicit_pads,
    measure("dilated kernel", _get_effective_kernel, at_most(18)),
    needs("strides of 1 or 2, of 3x3, or equal to a square or one-dimensional kernel", _has_supported_strides),
    measure("input width", lambda op: op.input.shape[3], at_most(8191)),
    attr("pads", at_most(16384)),
    measure(
        "kernel area times input channels", lambda op: math.prod(op.kernel_shape) * op.input.dim(1), at_most(65535)
    ),
    # Not in the manual: such layers failed to convert in tpoisonooo/deploee-benchmark.
    L.when("strided 1x1", lambda op: op.kernel_shape == (1, 1) != op.strides, attr("pads", one_of(0))),
]

OPS = {
    **{name: [] for name in ["Abs", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "Add", "Sub", "Mul", "Div"]},
    **{name: [] for name in ["Concat", "DepthToSpace", "SpaceToDepth", "Identity", "Gemm", "MatMul"]},
    **{name: [] for name in ["GlobalAveragePool", "GlobalMaxPool", "MaxRoiPool"]},
    "ArgMax": [rank_4_input, follows("Conv")],
    "ArgMin": [rank_4_input, follows("Conv")],
    "AveragePool": [rank_4_input, explicit_pads, attr("count_include_pad", one_of(0)), symmetric_pads],
    "BatchNormalization": [follows("Conv"), constant("scale", "B", "input_mean", "input_var")],
    "Clip": [constant("min", "max")],
    "Conv": CONV,
    "ConvTranspose": [rank_4_input, constant("W", "B"), explicit_pads, symmetric_pads, no_dilation],
    "Flatten": [needs("to feed a linear layer", _has_only_linear_consumers)],
    "HardSigmoid": [follows("Conv")],
    "MaxPool": [rank_4_input, attr("storage_order", one_of(0)), no_dilation, L.one_output],
    "Pad": [attr("mode", one_of("constant")), attr("constant_value", one_of(0, -math.inf)), attr("pads", at_least(0))],
    "PRelu": [constant("slope")],
    "ReduceL2": [rank_4_input, constant("axes")],
    "Reshape": [input_rank(one_of(3, 4)), constant("shape")],
    "Slice": [constant("starts", "ends"), attr("steps", one_of(1))],
    # Pulsar puts each of these on the NPU or the CPU, by a rule that it does not publish. GRU and LRN are CPU only.
    **{name: [] for name in ["LSTM", "Shape", "Softmax", "Transpose"]},
    **{name: [rank_4_input, constant("axes")] for name in ["ReduceMax", "ReduceMean", "ReduceSum"]},
    "Resize": [*spatial_resize, needs("scales that are powers of two", _has_power_of_two_scales)],
    "Softplus": [follows("Conv")],
    "Tile": [constant("repeats")],
    "Unsqueeze": [constant("axes")],
}

# The manual says that these attributes cannot be set.
_OMITTED_ATTRIBUTES = {
    "AveragePool": ["auto_pad", "count_include_pad"],
    "ConvTranspose": ["auto_pad"],
    "MaxPool": ["storage_order"],
}

float_data = needs(
    "float32 data", lambda op: all(L.is_weight(tensor) or tensor.dtype == ir.DataType.FLOAT for tensor in op.inputs)
)

_VIRTUAL_NPU = {"half": "111", "whole": "0"}


def create_ax620_target(device: str) -> Target:
    """Return the AX620 target. `device` is "half", the part of the NPU that the AI-ISP leaves free, or "whole"."""
    return replace(
        AXERA,
        name="ax620",
        variant=f"{device} NPU",
        opset=13,
        ops=OPS,
        every_node=[*AXERA.every_node, float_data],
        cost=AX620_COSTS[device],
        evidence="Axera's Pulsar manual and published board timings; Pulsar has not been run",
        toolchain=Pulsar(virtual_npu=_VIRTUAL_NPU[device], omitted_attributes=_OMITTED_ATTRIBUTES),
    )
