"""The operator tables of the AX620E family and the AX650, from AXERA-TECH/pulsar2-docs-en (2d08c3c), appendix/."""

from dataclasses import replace

from onnx_ir import DataType

from patterns import Op
from targets import limits as L
from targets.axera.common import AXERA, explicit_pads, no_dilation, spatial_resize
from targets.axera.cost import PULSAR2_COSTS
from targets.axera.toolchain import Pulsar2
from targets.limits import at_least, attr, constant, last_axis, measure, needs, one_of, when
from targets.target import Target

_CAST_TYPES = [DataType[name] for name in ["UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "FLOAT"]]


def _has_output_padding_within_pads(op: Op) -> bool:
    return all(output_pad <= pad for output_pad, pad in zip(op.output_padding or (), op.pads[len(op.pads) // 2 :]))


def _has_default_gates(op: Op) -> bool:
    """Return whether the LSTM `op` has default activations, and no clip, coupled gates, lengths or peepholes."""
    has_default_activations = not op.activations or op.activations == ("Sigmoid", "Tanh", "Tanh") * (
        len(op.activations) // 3
    )
    return has_default_activations and not (
        op.clip or op.input_forget or op.operand("sequence_lens") or op.operand("P")
    )


reduction = [constant("axes"), attr("noop_with_empty_axes", one_of(0))]
per_channel_slope = needs("a slope of shape (1, C, 1, 1)", lambda op: op.inputs[1].shape == (1, op.input.dim(1), 1, 1))

# Sin is listed too, but failed to build for this family with Pulsar2 3.3 (reported at AXERA-TECH/pulsar2-docs).
AX620E_OPS = {
    **{name: [] for name in ["Add", "Sub", "Mul", "Div", "Max", "Min", "MatMul", "Where"]},
    **{name: [] for name in ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]},
    **{name: [] for name in ["Abs", "Ceil", "Erf", "Exp", "Sqrt", "Clip", "Relu", "LeakyRelu", "Elu", "Gelu"]},
    **{name: [] for name in ["HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Softplus", "Swish", "Tanh", "Softmax"]},
    **{name: [] for name in ["GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization", "GridSample", "TopK"]},
    **{name: [] for name in ["Concat", "ConstantOfShape", "Expand", "Flatten", "Identity", "Reshape"]},
    **{name: [] for name in ["SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"]},
    "ArgMax": [attr("select_last_index", one_of(0))],
    "ArgMin": [attr("select_last_index", one_of(0))],
    "AveragePool": [explicit_pads, attr("count_include_pad", one_of(1))],
    "BatchNormalization": [attr("training_mode", one_of(0))],
    "Cast": [measure("to", lambda op: DataType(op.to).name, one_of(*(dtype.name for dtype in _CAST_TYPES)))],
    "Conv": [constant("W", "B"), explicit_pads],
    "ConvTranspose": [
        constant("W", "B"),
        explicit_pads,
        no_dilation,
        needs("no output_shape", lambda op: not op.output_shape),
        needs("output_padding of at most the bottom and right pads", _has_output_padding_within_pads),
    ],
    "DepthToSpace": [attr("mode", one_of("DCR"))],
    "Gather": [measure("rank of indices", lambda op: op.inputs[1].rank, one_of(1))],
    "Gemm": [attr("alpha", one_of(1)), attr("beta", one_of(1))],
    "LayerNormalization": [last_axis, L.one_output],
    "LpNormalization": [last_axis, attr("p", one_of(1, 2))],
    "LSTM": [attr("layout", one_of(0)), needs("default gates: no clip, lengths or peepholes", _has_default_gates)],
    "MaxPool": [explicit_pads, no_dilation, attr("storage_order", one_of(0)), L.one_output],
    "Pad": [attr("mode", one_of("constant")), constant("pads"), needs("no axes", lambda op: not op.operand("axes"))],
    "Pow": [constant("Y"), needs("a scalar exponent", lambda op: op.inputs[1].shape in ((), (1,)))],
    "PRelu": [when("at rank 4", lambda op: op.input.rank == 4, per_channel_slope)],
    **dict.fromkeys(["ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"], reduction),
    "Resize": [*spatial_resize, attr("nearest_mode", one_of("round_prefer_ceil"))],
    "Slice": [constant("starts", "ends", "axes", "steps")],
}

AX650_OPS = {
    **AX620E_OPS,
    **{name: [] for name in ["And", "Not", "Xor", "Cos", "Sin", "Floor", "Round", "LogSoftmax", "Tile"]},
    **{name: [] for name in ["GatherElements", "GatherND", "ScatterElements", "ScatterND"]},
    **{name: [] for name in ["GroupNormalization", "RMSNormalization", "RotaryEmbedding"]},
    "ReduceMin": reduction,
    "RoiAlign": [attr("sampling_ratio", at_least(1))],
}

# The manual lists these attributes as not supported.
_OMITTED_ATTRIBUTES = {
    "BatchNormalization": ["momentum", "training_mode"],
    "Gemm": ["alpha", "beta"],
    "LSTM": ["input_forget"],
    **{f"Reduce{name}": ["noop_with_empty_axes"] for name in ["L2", "Max", "Mean", "Min", "Sum"]},
}

_PULSAR2 = replace(
    AXERA,
    opset=17,
    newest_opset=24,
    evidence="Axera's Pulsar2 manual and published board timings; Pulsar2 has not been run",
)


def create_ax630c_target(device: str) -> Target:
    """Return the target for the full NPU of `device`, which is "ax630c" or "ax620q"."""
    toolchain = Pulsar2(omitted_attributes=_OMITTED_ATTRIBUTES, hardware="AX620E", npu_mode="NPU2")
    return replace(
        _PULSAR2, name="ax630c", variant=device.upper(), ops=AX620E_OPS, cost=PULSAR2_COSTS[device], toolchain=toolchain
    )


def create_ax650_target(mode: str) -> Target:
    """Return the AX650 target. `mode` is "npu3" for all three cores, or "npu1" for one."""
    toolchain = Pulsar2(omitted_attributes=_OMITTED_ATTRIBUTES, hardware="AX650", npu_mode=mode.upper())
    return replace(
        _PULSAR2, name="ax650", variant=mode.upper(), ops=AX650_OPS, cost=PULSAR2_COSTS[mode], toolchain=toolchain
    )
