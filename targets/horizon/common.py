"""Operator lists and constraints that all BPU generations share, including known miscompilations."""

import math

import onnx_ir as ir

from patterns import Op, Tensor
from targets import limits as L
from targets.limits import Constraint, ValueConstraint, attr, measure, needs, one_of

# Each runs as one lookup table of 256 entries.
LOOKUP_TABLE_OPS = [
    *("Abs", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "HardSigmoid", "LeakyRelu", "Log", "Reciprocal"),
    *("Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Tan", "Tanh"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"),
]

# The build fails if a CPU kernel has one of these attributes.
OMITTED_ATTRIBUTES = {"Resize": ["extrapolation_value", "exclude_outside"], "MaxPool": ["storage_order"]}

# The float kernels of the board's runtime. The build fails on any other operator that the BPU does not support.
CPU_KERNELS = frozenset(
    [
        *LOOKUP_TABLE_OPS,
        *"""
        Add And ArgMax ArgMin AveragePool BatchNormalization Cast Concat Conv ConvTranspose CumSum DepthToSpace
        DequantizeLinear Div Dropout Equal Expand EyeLike Flatten GRU Gather GatherElements GatherND Gemm
        GlobalAveragePool GlobalLpPool GlobalMaxPool Greater Identity InstanceNormalization LRN LSTM Less LogSoftmax
        LpNormalization LpPool MatMul Max MaxPool MaxRoiPool Min Mod Mul Neg NonZero Not OneHot Or PRelu Pad Pow
        QuantizeLinear RNN RandomUniform RandomUniformLike Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
        ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape Resize ReverseSequence RoiAlign
        ScatterElements ScatterND Slice Softmax SpaceToDepth Split Squeeze Sub Sum ThresholdedRelu Tile TopK Transpose
        Unsqueeze Where
        """.split(),  # noqa: SIM905
    ]
)


def constrain_channels(allowed: ValueConstraint) -> Constraint[Op]:
    """Constrain the larger of the input and output channel counts."""
    return measure("number of channels", lambda op: max(op.input.shape[1:2] + op.output.shape[1:2], default=1), allowed)


def constrain_group_inputs(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("input channels per group", lambda op: op.input.dim(1) // op.group, allowed)


def constrain_group_outputs(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("output channels per group", lambda op: op.output.dim(1) // op.group, allowed)


def constrain_window_area(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("window area", lambda op: math.prod(op.kernel_shape), allowed)


def constrain_spatial_size(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("height and width", lambda op: op.input.shape[2:], allowed)


def constrain_input_features(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("input features", lambda op: op.input.dim(-1), allowed)


def is_dilated(op: Op) -> bool:
    return bool(max(op.dilations) > 1)


def is_per_channel(tensor: Tensor, op: Op) -> bool:
    """Return whether the operand `tensor` has one element, or one for each output channel of `op`."""
    shape = (1,) * (op.output.rank - tensor.rank) + tensor.shape
    return (tensor.size,) in ((1,), shape[1:2])


def has_constant_matrix(op: Op) -> bool:
    """Return whether the MatMul `op` has a constant right operand of rank at most 2, and so becomes a Conv."""
    return L.is_weight(op.inputs[1]) and op.inputs[1].rank <= 2


rank_4_input = L.input_rank(one_of(4))
undilated = attr("dilations", one_of(1))
float_data = needs("float32 data", lambda op: op.input.dtype == ir.DataType.FLOAT)

GEMM = [L.constant("B", "C"), attr("transA", one_of(0))]
POW = [needs("a constant scalar exponent", lambda op: op.inputs[1].array.ndim == 0)]
CLIP = [L.constant("min", "max")]
SLICE = [L.constant("starts", "ends", "axes"), attr("steps", L.at_least(1))]
PAD = [rank_4_input, attr("mode", one_of("constant", "edge")), L.constant("pads", "constant_value")]
PRELU = [
    rank_4_input,
    L.constant("slope"),
    needs("one slope, or one per channel", lambda op: is_per_channel(op.inputs[1], op)),
]
CONV_TRANSPOSE = [
    rank_4_input,
    L.constant("W", "B"),
    undilated,
    constrain_channels(L.at_most(2048)),
    attr("output_padding", L.at_most(1)),
    needs("a kernel no smaller than its stride", lambda op: all(map(int.__ge__, op.kernel_shape, op.strides))),
]
BATCH_NORM = [L.constant("scale", "B", "input_mean", "input_var"), L.one_output]
ARG_REDUCTION = [rank_4_input, attr("axis", one_of(1))]

# The BPU divides every window by its full area, regardless of count_include_pad and ceil_mode.
AVERAGE_POOL_DIVISOR = [
    needs("count_include_pad = 1, or no padding", lambda op: op.count_include_pad or not any(op.pads)),
    attr("ceil_mode", one_of(0)),
]


def get_resize_factors(op: Op) -> tuple[float, ...]:
    """Return the scale factor of the Resize `op` for each axis."""
    if op.scales and not op.axes:
        return tuple(op.scales)
    return tuple(output_size / input_size for input_size, output_size in zip(op.input.shape, op.output.shape))


def _is_pixel_replication(op: Op) -> bool:
    """Return whether the nearest Resize `op` replicates each pixel, as the BPU does regardless of the attributes."""
    if op.coordinate_transformation_mode == "asymmetric":
        return bool(op.nearest_mode == "floor")
    is_half_pixel = op.coordinate_transformation_mode in ("half_pixel", "pytorch_half_pixel")
    return is_half_pixel and op.nearest_mode.startswith("round")


def create_resize_constraints(*nearest_constraints: Constraint[Op]) -> list[Constraint[Op]]:
    """Return the constraints of Resize, with one generation's `nearest_constraints` for nearest mode."""
    return [
        rank_4_input,
        L.constant("scales", "sizes"),
        needs("unchanged batch and channels", lambda op: op.input.shape[:2] == op.output.shape[:2]),
        attr("mode", one_of("nearest", "linear")),
        L.when(
            "nearest",
            lambda op: op.mode == "nearest",
            needs("coordinates that repeat each pixel", _is_pixel_replication),
            *nearest_constraints,
        ),
        L.when(
            "linear",
            lambda op: op.mode == "linear",
            attr(
                "coordinate_transformation_mode",
                one_of("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
            ),
        ),
    ]


def constrain_resize_factors(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("factor", lambda op: get_resize_factors(op)[2:], allowed)
