"""TIDL's operator table for SDK 11.2, from the importer that TI publishes with tools 11_02_04_00.

Source: `c7x-mma-tidl/ti_dl/utils/tidlModelImport` in github.com/TexasInstruments/ProcessorSDK.
"""

import math
from typing import TypeAlias

from onnx_ir import DataType

from patterns import Op
from targets import limits as L
from targets.limits import Constraint, at_least, at_most, attr, axis_from_end, between, needs, one_of, stored, when
from targets.tidl import indexing, miscompilations, windows
from targets.tidl.shapes import (
    BATCH,
    CHANNEL,
    HEIGHT,
    WIDTH,
    effective_rank_at_most_4,
    get_6d_shape,
    get_effective_rank,
    is_per_channel,
)
from targets.tidl.windows import ONE_DIMENSIONAL_KERNELS, SQUARE_KERNELS, allow_kernels

OperatorTable: TypeAlias = dict[str, list[Constraint[Op]]]

_DATA_TYPES = DataType.FLOAT, DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16
_INDEX_TYPES = DataType.INT32, DataType.UINT32, DataType.INT64, DataType.UINT64
_CONSTANT_TYPES = DataType.FLOAT, DataType.INT64, DataType.INT32, DataType.INT8, DataType.UINT8
_QUANTIZERS = "QuantizeLinear", "DequantizeLinear"


def _require_int64_constants(*names: str) -> list[Constraint[Op]]:
    """Require that the inputs `names` are stored int64 constants. The importer reads them as int64 unchecked."""

    def has_int64_inputs(op: Op) -> bool:
        return all(operand is None or operand.dtype == DataType.INT64 for operand in map(op.operand, names))

    return [stored(*names), needs(f"int64 {', '.join(names)}", has_int64_inputs)]


def _has_supported_matmul_shapes(matmul: Op) -> bool:
    variable, other = sorted(matmul.inputs, key=L.is_weight)
    channels = {get_6d_shape(operand)[CHANNEL] for operand in matmul.inputs}
    return get_effective_rank(variable) <= 4 and other.rank >= 2 and len(channels - {1}) <= 1


def _has_row_bias(gemm: Op) -> bool:
    bias, columns = gemm.operand("C"), gemm.output.shape[1]
    return bias is None or bias.shape in ((columns,), (1, columns))


def _require_vector_parameters(axis: int) -> Constraint[Op]:
    """Require that every input after the first is a vector with the size of the first input's `axis`."""
    return needs(
        f"parameters that are vectors along axis {axis}",
        lambda op: all(parameter.shape == (op.input.shape[axis],) for parameter in op.inputs[1:]),
    )


def _has_zero_in_clip_range(clip: Op) -> bool:
    low, high = (bound.array.item() if (bound := clip.operand(name)) else None for name in ("min", "max"))
    return (low is None or low <= 0) and (high is None or high > 0)


float_data = needs("float32 data", lambda op: op.input.dtype == DataType.FLOAT)
rank_4_input = L.input_rank(one_of(4))
_non_batch_axis = between(BATCH + 1, WIDTH)
_keeps_axis = attr("keepdims", one_of(1))
_elementwise = [float_data, L.input_count(one_of(2))]
_pool = [float_data, rank_4_input, windows.undilated, windows.explicit_pads, L.one_output]
_reduction = [float_data, *_require_int64_constants("axes"), L.one_axis]
_extremum = [*_reduction, axis_from_end(one_of(HEIGHT), "axes"), _keeps_axis, effective_rank_at_most_4]
_arg_reduction = [float_data, axis_from_end(one_of(CHANNEL)), _keeps_axis, effective_rank_at_most_4]
_POINTWISE = (
    "Abs Acos Asin Asinh Atan Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish LeakyRelu Log Mish Neg Relu Sigmoid "
    "Sin Sinh Sqrt Tan Tanh"
)

EVERY_TENSOR = [
    L.static_shape,
    L.rank(between(1, 6)),
    L.each_tensor("float32 or integers", lambda tensor: tensor.dtype in _DATA_TYPES + _INDEX_TYPES),
]
EVERY_NODE = [
    needs("a variable input", lambda op: op.type in _QUANTIZERS or not all(map(L.is_weight, op.inputs))),
    needs(
        "constants of type float32, int64, int32, int8 or uint8",
        lambda op: all(operand.dtype in _CONSTANT_TYPES for operand in op.inputs if operand.is_constant),
    ),
]

OPS: OperatorTable = {
    "Conv": [
        float_data,
        rank_4_input,
        stored("W", "B"),
        windows.explicit_pads,
        windows.allow_kernels_or_patch_embedding(
            {1: f"{SQUARE_KERNELS} {ONE_DIMENSIONAL_KERNELS}", 2: SQUARE_KERNELS, 3: "3x3"}, min_patch_size=3
        ),
        windows.dilated_only_at_stride_1,
        when("depthwise", windows.is_depthwise, allow_kernels({1: "1x1 1x3 3x3 5x5 7x7", 2: "3x3 5x5 7x7"})),
        windows.constrain_depthwise_side_pads(64),
        when("patch embedding", windows.is_patch_embedding, L.given("B")),
        miscompilations.larger_leading_pad,
        miscompilations.uneven_pads,
        miscompilations.quantized_patch_embedding,
    ],
    "ConvTranspose": [
        float_data,
        rank_4_input,
        stored("W", "B"),
        windows.explicit_pads,
        windows.undilated,
        allow_kernels({2: "2x2 3x3 4x4", 4: "5x5"}),
        windows.transposed_pads,
    ],
    "DeformConv": [float_data, stored("W", "B"), allow_kernels({1: "3x3"})],
    "MaxPool": [*_pool, windows.max_pool_kernels],
    "AveragePool": [*_pool, windows.average_pool_kernels, miscompilations.padded_average],
    "GlobalAveragePool": [
        float_data,
        L.input_rank(one_of(3, 4)),
        L.measure("height x width", lambda op: math.prod(op.input.shape[2:]), at_most(windows.MAX_GLOBAL_POOL_PIXELS)),
    ],
    "Add": [*_elementwise, miscompilations.false_gelu],
    "Sub": [*_elementwise, miscompilations.constant_minuend, miscompilations.false_gelu],
    "Mul": [*_elementwise, miscompilations.shared_sigmoid, miscompilations.false_gelu],
    "Div": [
        *_elementwise,
        miscompilations.constant_dividend,
        miscompilations.false_layer_norm,
        miscompilations.false_gelu,
    ],
    "Sum": _elementwise,
    "Max": _elementwise,
    "Min": _elementwise,
    "MatMul": [
        float_data,
        needs(
            "a variable operand of rank at most 4 without leading ones, the other a matrix, and axis -3 equal or 1",
            _has_supported_matmul_shapes,
        ),
        miscompilations.unsigned_product,
    ],
    "Gemm": [
        float_data,
        stored("B", "C"),
        attr("transA", one_of(0)),
        attr("alpha", one_of(1)),
        attr("beta", one_of(1)),
        needs("a bias of shape [N] or [1, N], or none", _has_row_bias),
    ],
    "Softmax": [float_data, axis_from_end(one_of(WIDTH, HEIGHT))],
    "LayerNormalization": [
        float_data,
        L.last_axis,
        stored("Scale", "B"),
        L.given("B"),
        _require_vector_parameters(-1),
        L.one_output,
        miscompilations.zero_epsilon,
    ],
    "BatchNormalization": [
        float_data,
        L.input_rank(at_least(2)),
        attr("training_mode", one_of(0)),
        stored("scale", "B", "input_mean", "input_var"),
        _require_vector_parameters(1),
        miscompilations.false_gelu,
    ],
    "InstanceNormalization": [
        float_data,
        L.input_rank(at_least(3)),
        stored("scale", "B"),
        _require_vector_parameters(1),
    ],
    "ReduceMean": _reduction,
    "ReduceSum": _reduction,
    "ReduceMax": _extremum,
    "ReduceMin": _extremum,
    "ArgMax": _arg_reduction,
    "ArgMin": _arg_reduction,
    "TopK": [float_data, stored("K"), attr("sorted", one_of(1)), axis_from_end(one_of(WIDTH, HEIGHT))],
    "Concat": [
        axis_from_end(between(CHANNEL, WIDTH)),
        L.input_count(at_most(24)),
        miscompilations.batched_channel_concat,
        L.measure("number of constant inputs", lambda op: sum(map(L.is_weight, op.inputs)), at_most(1)),
        needs("float32 or integers of 8 or 16 bits", lambda op: op.input.dtype in _DATA_TYPES),
    ],
    "Slice": [
        *_require_int64_constants("starts", "ends", "axes", "steps"),
        L.one_axis,
        attr("steps", one_of(1)),
        axis_from_end(_non_batch_axis, "axes"),
    ],
    "Split": [
        *_require_int64_constants("split"),
        axis_from_end(_non_batch_axis),
        L.measure("number of outputs", lambda op: len(op.outputs), at_most(16)),
    ],
    "Reshape": [stored("shape")],
    "Flatten": [],
    "Squeeze": [L.given("axes"), stored("axes")],
    "Unsqueeze": [stored("axes")],
    "Transpose": [indexing.last_axis_destination],
    "Gather": indexing.GATHER,
    "ScatterElements": [float_data, effective_rank_at_most_4, L.last_axis, attr("reduction", one_of("none"))],
    "ScatterND": [float_data, effective_rank_at_most_4, *indexing.SCATTER_ND],
    "Resize": [float_data, effective_rank_at_most_4, stored("scales", "sizes"), *indexing.RESIZE],
    "Pad": [stored("pads", "constant_value"), *indexing.PAD],
    "DepthToSpace": [rank_4_input],
    "SpaceToDepth": [rank_4_input],
    "Expand": [float_data, stored("shape")],
    "GridSample": [
        float_data,
        rank_4_input,
        attr("padding_mode", one_of("zeros")),
        attr("mode", one_of("linear", "nearest")),
    ],
    "Clip": [
        float_data,
        stored("min", "max"),
        needs("min <= 0 < max", _has_zero_in_clip_range),
        miscompilations.saturating_clip,
    ],
    "PRelu": [
        float_data,
        stored("slope"),
        needs("one slope, or one for each of axis -3", lambda op: is_per_channel(op.inputs[1])),
    ],
    "Pow": [
        float_data,
        stored("Y"),
        needs(
            "a float32 exponent of shape [] or [1]",
            lambda op: op.inputs[1].dtype == DataType.FLOAT and op.inputs[1].shape in ((), (1,)),
        ),
    ],
    **{name: [float_data] for name in _POINTWISE.split()},
    "Cast": [
        needs(
            "to read an input of the model or write an output",
            lambda op: op.input.value.is_graph_input() or op.output.is_output,
        )
    ],
    "QuantizeLinear": [when("of a variable", lambda op: not L.is_weight(op.input), attr("axis", one_of(1)))],
    "DequantizeLinear": [],
}

# The importer has no default for these parameters.
REQUIRED_PARAMETERS = {"Slice": ["axes"], "ConvTranspose": ["kernel_shape"]}
