"""The operator table of each SDK, as a difference from the next newer one.

Only the manuals of the older versions are public (`docs/supported_ops_rts_versions.md` in edgeai-tidl-tools), and
the 11.2 importer rejects nodes that its own manual lists. So an older SDK is assumed to accept what both allow.

A name with three fields, such as `9.2.6`, stands for the tools of that release up to that patch number.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from patterns import Op, Pattern, Tensor
from targets import limits as L
from targets.limits import at_most, attr, axis_from_end, needs, one_of, when
from targets.tidl import fusion_patterns, indexing, windows
from targets.tidl.shapes import (
    BATCH,
    CHANNEL,
    HEIGHT,
    TIDL_RANK,
    WIDTH,
    get_6d_shape,
    get_broadcast_axes,
    get_effective_rank,
    get_non_unit_axes,
    is_per_channel,
)
from targets.tidl.table import OPS, OperatorTable, rank_4_input
from targets.tidl.windows import ONE_DIMENSIONAL_KERNELS, allow_kernels


@dataclass(frozen=True)
class Sdk:
    ops: OperatorTable
    fused: Mapping[str, Pattern]
    newest_opset: int
    evidence: str


def restrict_table(table: OperatorTable, *, without: str = "", **constraints: list[L.Constraint[Op]]) -> OperatorTable:
    """Return `table` without the operators named in `without`, and with `constraints` added by operator type."""
    return {name: [*row, *constraints.get(name, ())] for name, row in table.items() if name not in without.split()}


def _is_documented_broadcast(op: Op, operand: Tensor) -> bool:
    """Return whether TI's manual lists the broadcast of `operand` to the output shape of `op`."""
    varying, broadcast = get_non_unit_axes(operand), get_broadcast_axes(op, operand)
    if (
        not broadcast
        or is_per_channel(operand)
        or (get_effective_rank(operand) <= 2 and max(broadcast) < -get_effective_rank(operand))
    ):
        return True
    return (varying, get_effective_rank(op.output)) in (({HEIGHT}, 2), ({CHANNEL, WIDTH}, 3))


def _has_documented_broadcast(op: Op) -> bool:
    has_full_operand = any(not get_broadcast_axes(op, operand) for operand in op.inputs)
    return has_full_operand and all(_is_documented_broadcast(op, operand) for operand in op.inputs)


def _has_no_width_broadcast(op: Op) -> bool:
    """Return whether no input of `op` is broadcast over width, unless `op` is imported as a BatchNorm layer."""
    becomes_batch_norm = any(L.is_weight(operand) and is_per_channel(operand) for operand in op.inputs)
    return becomes_batch_norm or all(WIDTH not in get_broadcast_axes(op, operand) for operand in op.inputs)


def _has_unstrided_conv_producer(op: Op) -> bool:
    producer = op.input.producer
    return producer is not None and producer.type == "Conv" and set(producer.strides) == {1}


def _is_channel_or_flattened_concat(op: Op) -> bool:
    axis = op.axis - op.output.rank
    is_flattened = all(operand.producer and operand.producer.type == "Flatten" for operand in op.inputs)
    return bool(axis == CHANNEL or (axis == WIDTH and is_flattened))


_equal_variable_shapes = needs(
    "variable operands of equal shape",
    lambda op: len({operand.shape for operand in op.inputs if not L.is_weight(operand)}) <= 1,
)
_constant_vector_operand = needs(
    "a second operand that is a constant scalar or vector",
    lambda op: L.is_weight(op.inputs[1]) and get_non_unit_axes(op.inputs[1]) in (set(), {CHANNEL}, {WIDTH}),
)
_no_batch_broadcast = needs(
    "no broadcast over axis -6", lambda op: all(BATCH not in get_broadcast_axes(op, operand) for operand in op.inputs)
)
_listed_broadcast = needs(
    "one operand of the output shape, and the other [W], [H, W], [H, 1], [C, 1, W] or [C, 1, 1]",
    _has_documented_broadcast,
)
_no_width_broadcast = needs("no broadcast over width, except of a constant per channel", _has_no_width_broadcast)
_last_axis_fixed = needs("the last axis to keep its position", lambda op: op.perm[-1] == op.input.rank - 1)

_OPS_11_0 = restrict_table(
    OPS,
    without="ArgMin Erf Expand Min ReduceMean ReduceSum Sum",
    Add=[_no_batch_broadcast],
    Mul=[_no_batch_broadcast],
    Sub=[_constant_vector_operand],
    ArgMax=[attr("select_last_index", one_of(0))],
    Gather=[indexing.leading_ones],
    TopK=[axis_from_end(one_of(HEIGHT))],
    ConvTranspose=[allow_kernels({2: "2x2 4x4"}), attr("group", one_of(1))],
)

_OPS_10_1 = restrict_table(
    _OPS_11_0 | {"ConvTranspose": OPS["ConvTranspose"], "TopK": OPS["TopK"]},
    without="Acos Atan Cos Cosh DeformConv InstanceNormalization Neg Sinh SpaceToDepth Tan Unsqueeze",
    Add=[_listed_broadcast],
    Mul=[_listed_broadcast],
    Div=[_constant_vector_operand],
    Softmax=[L.last_axis],
    Gather=[
        needs(
            "the rows of a matrix", lambda op: get_effective_rank(op.input) <= 2 and op.axis - op.input.rank == HEIGHT
        )
    ],
    GridSample=[attr("mode", one_of("nearest")), L.stored("grid")],
    ConvTranspose=[allow_kernels({2: "2x2 3x3 4x4"})],
    DepthToSpace=[attr("blocksize", one_of(2, 4, 8))],
)

_OPS_10_1_3 = restrict_table(
    _OPS_10_1,
    Transpose=[
        when("above rank 4", lambda op: op.input.rank > 4, _last_axis_fixed),
        when(
            "at rank 6",
            lambda op: op.input.rank == TIDL_RANK,
            needs("the first axis to keep its position", lambda op: not op.perm[0]),
        ),
    ],
)

_OPS_10_0 = restrict_table(_OPS_10_1_3, without="Abs Asin Asinh Exp Floor HardSwish Log Max Mish Pow Sin Sqrt TopK")

_OPS_9_2 = restrict_table(
    _OPS_10_0 | {name: OPS[name] for name in ("Add", "Mul", "Transpose")},
    without="Cast Div GridSample LayerNormalization ReduceMax ReduceMin ScatterElements Squeeze Sub",
    Add=[_no_width_broadcast],
    Mul=[_no_width_broadcast],
    Conv=[
        windows.allow_kernels_or_patch_embedding(
            {1: f"1x1 3x3 5x5 7x7 {ONE_DIMENSIONAL_KERNELS}", 2: "1x1 3x3 5x5 7x7"}, min_patch_size=4
        ),
        when("depthwise", windows.is_depthwise, allow_kernels({1: "3x3 5x5 7x7", 2: "3x3"})),
    ],
    ConvTranspose=[allow_kernels({2: "2x2 4x4"})],
    MatMul=[needs("no broadcast above axis -3", lambda op: len({get_6d_shape(t)[:CHANNEL] for t in op.inputs}) == 1)],
    Transpose=[L.input_rank(at_most(4))],
    Gather=[needs("a vector of indices", lambda op: op.inputs[1].rank == 1)],
    ArgMax=[attr("axis", one_of(1))],
    Resize=[L.given("scales")],
    BatchNormalization=[rank_4_input],
    ScatterND=[indexing.zero_data],
    DepthToSpace=[needs("to follow an unstrided Conv", _has_unstrided_conv_producer)],
)

_OPS_9_2_6 = restrict_table(
    _OPS_9_2,
    Add=[_equal_variable_shapes],
    Mul=[_equal_variable_shapes],
    Concat=[needs("axis -3, or the last axis of Flatten results", _is_channel_or_flattened_concat)],
)

_MANUAL_AND_IMPORTER = "TI's manual for this SDK and the source of its 11.2 importer"

SDKS = {
    "11.2": Sdk(OPS, fusion_patterns.FUSED, 19, "the source of TI's importer"),
    "11.1": Sdk(
        _OPS_11_0, fusion_patterns.DOCUMENTED, 19, "TI's manual for SDK 11.0 and the source of its 11.2 importer"
    ),
    "11.0": Sdk(_OPS_11_0, fusion_patterns.DOCUMENTED, 19, _MANUAL_AND_IMPORTER),
    "10.1": Sdk(_OPS_10_1, fusion_patterns.DOCUMENTED, 19, _MANUAL_AND_IMPORTER),
    "10.1.3": Sdk(_OPS_10_1_3, fusion_patterns.DOCUMENTED, 19, _MANUAL_AND_IMPORTER),
    "10.0": Sdk(_OPS_10_0, fusion_patterns.DOCUMENTED, 18, _MANUAL_AND_IMPORTER),
    "9.2": Sdk(_OPS_9_2, fusion_patterns.DOCUMENTED, 18, _MANUAL_AND_IMPORTER),
    "9.2.6": Sdk(_OPS_9_2_6, fusion_patterns.DOCUMENTED, 18, _MANUAL_AND_IMPORTER),
}
