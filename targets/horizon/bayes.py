"""The operator table of Bayes and Bayes-e.

From D-Robotics' `supported_op_list.md` (rdk_doc), corrected wherever hb_mapper 1.24.3 decides otherwise.
"""

import itertools
import math
from dataclasses import replace

import onnx_ir as ir

from patterns import Op, Tensor
from patterns.semantics.schemas import BROADCASTING, RESHAPES
from targets import limits as L
from targets.horizon import common as C
from targets.horizon.common import rank_4_input, undilated
from targets.horizon.cost import BAYES_COST
from targets.horizon.fusion_patterns import ACTIVATIONS, COMPARISONS, LAYERS, SHUFFLES
from targets.horizon.hb_mapper.toolchain import HbMapper
from targets.horizon.host_fallbacks import find_bayes_host_fallbacks
from targets.limits import Constraint, at_most, attr, between, input_rank, measure, needs, one_of, when
from targets.placement import PlacementModel
from targets.quantization import QuantizationSpec
from targets.target import Target


def _is_within_size_limits(tensor: Tensor) -> bool:
    return tensor.size <= 2**30 and (tensor.rank != 4 or (tensor.dim(0) <= 4096 and max(tensor.shape) <= 65536))


def _count_broadcast_groups(op: Op) -> int:
    """Return the output rank of `op` after merging adjacent axes on which the same inputs are broadcast."""
    output_shape = op.output.shape
    shapes = [(1,) * (len(output_shape) - tensor.rank) + tensor.shape for tensor in op.inputs]
    broadcast_masks = [
        tuple(shape[axis] == 1 for shape in shapes) for axis, size in enumerate(output_shape) if size > 1
    ]
    return len(list(itertools.groupby(broadcast_masks)))


def _has_full_rank_input(op: Op) -> bool:
    """Return whether a variable input of `op` has the rank of the output."""
    return any(tensor.rank == op.output.rank for tensor in op.inputs if not L.is_weight(tensor))


def _has_supported_batch_broadcast(op: Op) -> bool:
    """Return whether the MatMul `op` broadcasts all or none of A's batch axes, and only trailing ones of B's."""
    batch = op.output.shape[:-2]
    a, b = ((1,) * (op.output.rank - tensor.rank) + tensor.shape[:-2] for tensor in op.inputs)
    broadcast_suffix = list(itertools.dropwhile(lambda sizes: sizes[0] == sizes[1], zip(b, batch)))
    return (a == batch or math.prod(a) == 1) and all(size == 1 for size, _ in broadcast_suffix)


def _count_expanded_axes(op: Op, operand: Tensor) -> int:
    """Return the number of axes on which the output of `op` differs in size from `operand`."""
    padded_shape = (1,) * (op.output.rank - operand.rank) + operand.shape
    return sum(old != new for old, new in zip(padded_shape, op.output.shape))


def _has_supported_transposed_pads(op: Op) -> bool:
    """Return whether each pad of the ConvTranspose `op` is at most kernel / stride, and less for an odd stride."""
    sides = zip(op.pads, op.kernel_shape * 2, op.strides * 2)
    return all(pad * stride < kernel if stride % 2 else pad * stride <= kernel for pad, kernel, stride in sides)


def _compute_phase_kernel_volume(op: Op) -> int:
    """Return the kernel volume of one stride phase of the ConvTranspose `op`."""
    taps = math.prod(math.ceil(kernel / stride) for kernel, stride in zip(op.kernel_shape, op.strides))
    return int(taps * op.input.dim(1) // op.group)


def _get_batch_sizes(op: Op) -> tuple[int, ...]:
    """Return the size of axis 0 of each variable tensor of `op`. hb_mapper treats it as the batch at any rank.

    It also removes the Reshape before an elementwise node with a constant, if another Reshape follows.
    """
    tensors = [tensor for tensor in (*op.inputs, op.output) if not L.is_weight(tensor)]
    reshape = tensors[0].match_producer("Reshape") if op.type in BROADCASTING and len(tensors) == 2 else None
    if reshape and reshape.input.rank and [consumer.type for consumer in op.output.consumers] == ["Reshape"]:
        tensors.append(reshape.input)
    return tuple(tensor.dim(0) for tensor in tensors)


def _is_multi_axis_broadcast_of_reshape(op: Op) -> bool:
    """Return whether `op` broadcasts a Reshape's output against a constant on two or more axes.

    hb_mapper's optimizer crashes on this pattern.
    """
    variable_inputs = [tensor for tensor in op.inputs if not L.is_weight(tensor)]
    return (
        len(variable_inputs) == 1
        and variable_inputs[0].match_producer("Reshape") is not None
        and _count_expanded_axes(op, variable_inputs[0]) > 1
    )


def _has_int32_or_constant_indices(op: Op) -> bool:
    return op.inputs[1].is_constant or op.inputs[1].dtype == ir.DataType.INT32


def _is_on_top_k_indices(op: Op) -> bool:
    """Return whether `op` casts the indices of a TopK to int32, or reshapes or tiles the result of that Cast."""
    if op.output.dtype != ir.DataType.INT32 or (producer := op.input.producer) is None:
        return False
    if op.type == "Cast":
        return producer.type == "TopK" and op.input.dtype == ir.DataType.INT64
    return op.type in ("Reshape", "Tile") and _is_on_top_k_indices(producer)


_CONV = [
    input_rank(one_of(4, 5)),
    L.constant("W", "B"),
    C.constrain_group_inputs(at_most(8192)),
    C.constrain_group_outputs(at_most(65536)),
    when(
        "with consumers",
        lambda op: op.output.consumers or not op.output.is_output,
        C.constrain_group_outputs(at_most(8192)),
    ),
    measure("kernel volume", lambda op: math.prod(op.inputs[1].shape[1:]), at_most(32767)),
    attr("strides", at_most(256)),
    attr("pads", at_most(256)),
    measure("kernel height and width", lambda op: op.kernel_shape[-2:], at_most(33)),
    when("dilated", C.is_dilated, attr("strides", one_of(1)), attr("dilations", at_most(18))),
    when(
        "3-D",
        lambda op: op.input.rank == 5,
        undilated,
        attr("group", one_of(1)),
        measure("batch", lambda op: op.input.dim(0), at_most(128)),
        measure("kernel depth x channels", lambda op: op.kernel_shape[0] * op.input.dim(1), at_most(8192)),
        needs("height and width strides both 1 or both 2", lambda op: op.strides[1:] in ((1, 1), (2, 2))),
        needs("depth pads of at most half the kernel", lambda op: max(op.pads[::3]) <= op.kernel_shape[0] // 2),
        needs("equal depth pads", lambda op: op.pads[0] == op.pads[3]),  # or the compiler aborts
    ),
]


def _create_grid_sample_constraints(max_input_pixels: int) -> list[Constraint[Op]]:
    return [
        rank_4_input,
        attr("mode", one_of("bilinear", "nearest")),
        attr("padding_mode", one_of("zeros", "border")),
        measure("height and width", lambda op: op.input.shape[2:] + op.output.shape[2:], at_most(1024)),
        measure("height x width", lambda op: math.prod(op.input.shape[2:]), at_most(max_input_pixels)),
    ]


_BATCH_SIZE = measure("first axis", _get_batch_sizes, at_most(4096))
_ARITHMETIC = [
    _BATCH_SIZE,
    L.input_count(L.at_least(2)),
    measure("axes after merging those with the same broadcast", _count_broadcast_groups, at_most(4)),
    needs("a variable input of the output's rank", _has_full_rank_input),
    needs(
        "no broadcast of a Reshape against a constant on two axes",
        lambda op: not _is_multi_axis_broadcast_of_reshape(op),
    ),
]
_REDUCED_AXIS_SIZE = measure("reduced size", lambda op: op.input.dim(op.axes[0]), at_most(8192))
_REDUCTION = [input_rank(between(2, 5)), _BATCH_SIZE, L.one_axis, _REDUCED_AXIS_SIZE]
_POOL = [rank_4_input, undilated, attr("kernel_shape", at_most(256)), attr("strides", at_most(256))]
_SINGLE_AXIS_EXPANSION = [
    measure("number of expanded axes", lambda op: _count_expanded_axes(op, op.input), at_most(1)),
    needs("an unchanged rank", _has_full_rank_input),
]

# Softmax and Min run on the BPU only if the yaml lists them. They are omitted, because lowerings replace them.
_OPS: dict[str, list[Constraint[Op]]] = {
    "Conv": _CONV,
    "ConvTranspose": [
        *C.CONV_TRANSPOSE,
        measure("batch", lambda op: op.input.dim(0), at_most(128)),
        attr("kernel_shape", at_most(14)),
        C.constrain_window_area(L.at_least(2)),
        attr("strides", at_most(14)),
        needs("pads of at most kernel / stride, and less for an odd stride", _has_supported_transposed_pads),
        measure("kernel volume per phase", _compute_phase_kernel_volume, at_most(32767)),
    ],
    "Gemm": [*C.GEMM, C.constrain_input_features(at_most(8192))],
    "MatMul": [
        measure("inner size", lambda op: op.input.dim(-1), at_most(8192)),
        # Accepted, but at O2 the compiler aborts on large ones ("touching ROI should not be empty").
        needs("a variable left operand", lambda op: not L.is_weight(op.input)),
        measure("rank of the right operand", lambda op: op.inputs[1].rank, L.at_least(2)),
        when(
            "without weights",
            lambda op: not C.has_constant_matrix(op),
            measure("operand rank", lambda op: tuple(tensor.rank for tensor in op.inputs), L.at_least(2)),
            measure("rows and columns", lambda op: op.output.shape[-2:], at_most(8192)),
            measure("batch", lambda op: op.output.shape[:-2], at_most(4096)),
            needs(
                "A's batch all 1 or all full, and B's broadcast only on its last axes", _has_supported_batch_broadcast
            ),
        ),
    ],
    "AveragePool": [
        *_POOL,
        attr("pads", at_most(255)),
        C.constrain_window_area(at_most(8192)),
        *C.AVERAGE_POOL_DIVISOR,
    ],
    "MaxPool": [*_POOL, attr("pads", at_most(256)), L.one_output],
    "GlobalAveragePool": [input_rank(one_of(3, 4))],
    "GlobalMaxPool": [rank_4_input, C.constrain_spatial_size(at_most(256))],
    "BatchNormalization": [rank_4_input, *C.BATCH_NORM],
    "InstanceNormalization": [input_rank(one_of(3, 4)), L.constant("scale", "B")],
    **dict.fromkeys(["Add", "Sum", "Sub", "Mul", "Div"], _ARITHMETIC),
    "Max": [
        *_ARITHMETIC,
        L.input_count(at_most(2)),
        needs(
            "inputs that no other Max produces",
            lambda op: not any(tensor.match_producer("Max") for tensor in op.inputs),
        ),
        needs("an output that is not a graph output", lambda op: not op.output.is_output),
    ],
    "Pow": C.POW,
    "PRelu": C.PRELU,
    **{name: [_BATCH_SIZE] for name in C.LOOKUP_TABLE_OPS},
    "Clip": C.CLIP,
    "ReduceMean": [
        input_rank(between(2, 5)),
        _BATCH_SIZE,
        when("over one axis", lambda op: len(op.axes) == 1, _REDUCED_AXIS_SIZE),
        L.either(
            L.one_axis, needs("axes (2, 3) of a rank-4 input", lambda op: (op.input.rank, op.axes) == (4, (2, 3)))
        ),
    ],
    **dict.fromkeys(["ReduceSum", "ReduceL1", "ReduceL2", "ReduceMax"], _REDUCTION),
    **{name: [*C.ARG_REDUCTION, C.constrain_channels(at_most(8191))] for name in ("ArgMax", "ArgMin")},
    "Cast": [needs("the indices of a TopK, and int32", _is_on_top_k_indices)],
    "TopK": [L.constant("K"), attr("sorted", one_of(1))],
    **{
        name: [measure("output size on each axis", lambda op: op.output.shape, at_most(65536))]
        for name in sorted(RESHAPES)
    },
    **{name: [] for name in ("Transpose", "Concat", "Split", "Identity", "Dropout")},
    "Slice": C.SLICE,
    "Gather": [
        measure("rank", lambda op: tuple(tensor.rank for tensor in (*op.inputs, op.output)), at_most(4)),
        needs("constant or int32 indices", _has_int32_or_constant_indices),
    ],
    "GatherElements": [needs("constant or int32 indices", _has_int32_or_constant_indices)],
    "Expand": [L.constant("shape"), *_SINGLE_AXIS_EXPANSION],
    "Tile": [L.constant("repeats"), *_SINGLE_AXIS_EXPANSION],
    "Pad": [
        *C.PAD,
        when("edge", lambda op: op.mode == "edge", needs("an unpadded batch", lambda op: not any(op.pads[::4]))),
    ],
    "Resize": C.create_resize_constraints(C.constrain_resize_factors(one_of(1, 2, 4, 8, 16, 32))),
    "DepthToSpace": [attr("blocksize", at_most(4))],
    "SpaceToDepth": [attr("blocksize", one_of(2, 4))],
    "horizon.GridSample": _create_grid_sample_constraints(max_input_pixels=512 * 512),
}

BAYES_E = Target(
    name="bayes-e",
    opset=11,
    every_tensor=[
        L.static_shape,
        L.rank(between(1, 10)),
        L.each_tensor(
            "at most 1 GB, and at rank 4 at most 4096 in the batch and 65536 on other axes", _is_within_size_limits
        ),
    ],
    every_node=[needs("float32 data", lambda op: op.input.dtype == ir.DataType.FLOAT or _is_on_top_k_indices(op))],
    ops=_OPS,
    fused=ACTIVATIONS | SHUFFLES | COMPARISONS,
    layers=LAYERS,
    placement=PlacementModel(
        host_ops=C.CPU_KERNELS,
        folds_constants=True,
        splits_components=True,
        find_host_fallbacks=find_bayes_host_fallbacks,
    ),
    quantization=QuantizationSpec(
        int16_matmul=False,
        int16_strided_depthwise=False,
        int16_global_pool=False,
        int16_after_clip=False,
        int16_residual_add=True,
        int16_conv_widens_range=True,
        int8_division=True,
        int32_outputs=True,
        saturates_gates=True,
        clip_sets_scale=True,
    ),
    toolchain=HbMapper(march="bayes-e", omitted_attributes=C.OMITTED_ATTRIBUTES),
    cost=BAYES_COST,
    evidence="D-Robotics' operator list, checked against its compiler (hb_mapper 1.24.3); no board has been run",
)

BAYES = replace(
    BAYES_E,
    name="bayes",
    toolchain=HbMapper(march="bayes", omitted_attributes=C.OMITTED_ATTRIBUTES),
    ops={
        **_OPS,
        **{name: [*C.ARG_REDUCTION, C.constrain_channels(at_most(64))] for name in ("ArgMax", "ArgMin")},
        "horizon.GridSample": _create_grid_sample_constraints(max_input_pixels=720 * 1024),
    },
)
