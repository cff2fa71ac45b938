"""The operator table of Bernoulli2.

From D-Robotics' `supported_op_list.md` (rdk_doc), corrected wherever hb_mapper 1.24.3 decides otherwise.
"""

import math

from patterns import Op, Pattern, Tensor, any_of, const, x
from patterns.ops import Gemm
from patterns.semantics.schemas import BROADCASTING, POINTWISE, RESHAPES
from targets import limits as L
from targets.horizon import common as C
from targets.horizon.common import rank_4_input, undilated
from targets.horizon.cost import BERNOULLI2_COST
from targets.horizon.fusion_patterns import ACTIVATIONS, LAYERS, SHUFFLES
from targets.horizon.hb_mapper.toolchain import HbMapper
from targets.horizon.host_fallbacks import find_bernoulli2_host_fallbacks
from targets.limits import Constraint, at_most, attr, between, measure, needs, one_of, when
from targets.placement import PlacementModel
from targets.quantization import QuantizationSpec
from targets.target import Target

_MAX_LOOKBACK_NODES = 8  # elementwise producers to skip when inferring a tensor's layout


def _compute_padded_kernel_volume(op: Op) -> int:
    """Return the kernel volume of the Conv `op`, with sizes rounded up to odd and channels to a multiple of 4."""
    return math.prod(size | 1 for size in op.kernel_shape) * math.ceil(op.inputs[1].dim(1) / 4) * 4


def _expand_to_nchw(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return [N, C] as [N, C, 1, 1], which is how hb_mapper stores a matrix. Other shapes are unchanged."""
    return (*shape, 1, 1) if len(shape) == 2 else shape


def _get_operand_shapes(op: Op) -> list[tuple[int, ...]]:
    """Return the input shapes of `op`, padded to the output rank and expanded to NCHW."""
    return [_expand_to_nchw((1,) * (op.output.rank - tensor.rank) + tensor.shape) for tensor in op.inputs]


def _has_supported_add_broadcast(op: Op) -> bool:
    """Return whether one input of `op` has the output shape, and each other has it too or is per-channel."""
    batch, channels, *_ = output_shape = _expand_to_nchw(op.output.shape)
    shapes = _get_operand_shapes(op)
    allowed = (output_shape, (batch, channels, 1, 1), (1, channels, 1, 1))
    return output_shape in shapes and all(shape in allowed for shape in shapes)


def _has_supported_mul_broadcast(op: Op) -> bool:
    """Return whether one input of `op` has the output shape, and the other a broadcast that Mul supports."""
    output_shape, shapes = _expand_to_nchw(op.output.shape), _get_operand_shapes(op)
    batch, channels, height, width = output_shape
    allowed = {(n, *rest) for n in (1, batch) for rest in (output_shape[1:], (channels, 1, 1), (1, height, width))}
    if any(map(L.is_weight, op.inputs)):
        allowed.add((1, 1, 1, 1))
    elif height * width == 1:  # a 1x1 spatial operand is a scalar, which must be constant
        return set(shapes) == {output_shape}
    return output_shape in shapes and set(shapes) <= allowed


def _is_channels_last(tensor: Tensor) -> bool:
    """Return whether `tensor` reaches a MatMul without a layout conversion.

    MatMul uses its operands in their ONNX axis order, so after an NCHW layer hb_mapper inserts Transposes on the CPU.
    """
    for _ in range(_MAX_LOOKBACK_NODES):
        if (producer := tensor.producer) is None or producer.type not in POINTWISE | BROADCASTING:
            break
        tensor = next((operand for operand in producer.inputs if not L.is_weight(operand)), producer.input)
    return producer is None or producer.type in ("MatMul", "Transpose", *RESHAPES)


def _has_shared_right_matrix(op: Op) -> bool:
    """Return whether every batch of the MatMul `op` is multiplied by the same matrix."""
    a, b = op.inputs
    return C.has_constant_matrix(op) or (a.rank == b.rank == 4 and a.dim(0) == 1 and b.shape[:2] == (1, 1))


def _is_rank_4_conversion(op: Op) -> bool:
    """Return whether `op` reshapes between [N, C] and [N, C, 1, 1], or between [N, C, L] and [N, C, 1, L]."""
    lower, higher = sorted((op.input.shape, op.output.shape), key=len)
    return len(lower) in (2, 3) and higher == (*lower[:2], 1, math.prod(lower[2:]))


def _is_boundary_layout_conversion(op: Op) -> bool:
    """Return whether the Transpose `op` converts an NHWC graph input, or produces an NHWC graph output.

    The BPU reads and writes NHWC, so such a Transpose cancels the one that hb_mapper inserts.
    """
    cast = op.input.match_producer("Cast")
    if op.perm == (0, 3, 1, 2):
        return (cast.input if cast else op.input).value.is_graph_input()
    return op.perm == (0, 2, 3, 1) and op.output.is_output and not op.output.consumers


def _has_pads_below_half_kernel(op: Op) -> bool:
    return all(pad <= (kernel - 1) // 2 for pad, kernel in zip(op.pads, op.kernel_shape * 2))


def _is_small_flatten(op: Op) -> bool:
    """Return whether `op` flattens an NCHW tensor that is small enough for the following Gemm to become a Conv."""
    batch, channels, height, width = op.input.shape if op.input.rank == 4 else (0, 0, 0, 0)
    return op.output.shape == (batch, channels * height * width) and (
        max(height, width) <= 7 and channels <= 2048 and (height | 1) * (width | 1) * channels <= 32768
    )


_FUSED: dict[str, Pattern] = {
    **ACTIVATIONS,
    **SHUFFLES,
    "Flatten+Gemm": Gemm(any_of(*RESHAPES)(x, ...).where(_is_small_flatten), const.w, const.b.default(0), transA=0),
}

_CHANNEL_COUNT = C.constrain_channels(at_most(2048))
_ADD = [
    L.input_count(L.at_least(2)),
    needs("equal shapes, or one value per channel", _has_supported_add_broadcast),
    _CHANNEL_COUNT,
]
_MUL = [
    needs(
        "one operand of the output shape, and one [C,H,W], [1,H,W], [C,1,1] or a constant scalar",
        _has_supported_mul_broadcast,
    ),
    _CHANNEL_COUNT,
]

_RANK_4_OPS: dict[str, list[Constraint[Op]]] = {
    "Conv": [
        L.constant("W", "B"),
        attr("kernel_shape", at_most(7)),
        when("grouped", lambda op: op.group > 1, _CHANNEL_COUNT),
        C.constrain_channels(at_most(4096)),
        measure("padded kernel volume", _compute_padded_kernel_volume, at_most(32768)),
        when(
            "dilated",
            C.is_dilated,
            attr("dilations", one_of(1, 2, 4)),
            needs("no more dilation in height than in width", lambda op: op.dilations[0] <= op.dilations[1]),
            needs("strides that divide the dilations", lambda op: not any(map(int.__mod__, op.dilations, op.strides))),
        ),
    ],
    "ConvTranspose": [
        *C.CONV_TRANSPOSE,
        attr("kernel_shape", between(2, 14)),
        attr("strides", one_of(2, 4, 8)),
        needs("no more stride in height than in width", lambda op: op.strides[0] <= op.strides[1]),
        needs("pads of less than half the kernel", _has_pads_below_half_kernel),
    ],
    "MatMul": [
        needs("constant weights, or [1,B,M,K] x [1,1,K,N]", _has_shared_right_matrix),
        needs("operands that no NCHW layer produces", lambda op: all(map(_is_channels_last, op.inputs))),
        C.constrain_input_features(at_most(4096)),
    ],
    "AveragePool": [
        undilated,
        attr("kernel_shape", at_most(7)),
        attr("strides", at_most(185)),
        *C.AVERAGE_POOL_DIVISOR,
    ],
    "MaxPool": [undilated, attr("kernel_shape", at_most(64)), attr("strides", at_most(185)), L.one_output],
    "GlobalAveragePool": [],
    "GlobalMaxPool": [C.constrain_spatial_size(at_most(1024))],
    "BatchNormalization": C.BATCH_NORM,
    "PRelu": C.PRELU,
    "ArgMax": [*C.ARG_REDUCTION, attr("keepdims", one_of(1)), C.constrain_channels(at_most(64))],
    "ReduceMean": [needs("the height and width", lambda op: op.axes == (2, 3))],
    "Pad": [*C.PAD, needs("unpadded batch and channels", lambda op: not any(op.pads[:2] + op.pads[4:6]))],
    "Resize": C.create_resize_constraints(
        C.constrain_resize_factors(one_of(1, 2, 4, 8, 16, 32, 64)),
        needs(
            "no larger a factor in height than in width",
            lambda op: C.get_resize_factors(op)[2] <= C.get_resize_factors(op)[3],
        ),
    ),
    "DepthToSpace": [
        attr("blocksize", one_of(2)),
        needs("output channels in multiples of 4", lambda op: op.output.dim(1) % 4 == 0),
    ],
    "SpaceToDepth": [attr("blocksize", one_of(2))],
    "Transpose": [needs("to read a channels-last input, or to write such an output", _is_boundary_layout_conversion)],
}

_RANK_2_OR_4_OPS: dict[str, list[Constraint[Op]]] = {
    "Gemm": [*C.GEMM, C.constrain_input_features(at_most(4096))],
    "Add": _ADD,
    "Sum": _ADD,
    "Mul": _MUL,
    "Div": _MUL,
    "Pow": C.POW,
    **{name: [] for name in (*C.LOOKUP_TABLE_OPS, "Identity", "Dropout", "Split")},
    "Clip": C.CLIP,
    "Concat": [_CHANNEL_COUNT],
    "Slice": [*C.SLICE, attr("axes", L.at_least(1))],
}

# A Reshape between [N,C] and [N,C,1,1] is free. One between [N,C,L] and [N,C,1,L] is listed so that 1-D layers can be
# lowered to 2-D: it cancels between such layers, and `host_fallbacks` assigns the remaining ones to the CPU.
_RANK_4_CONVERSION = needs("to be between [N,C] and [N,C,1,1], or [N,C,L] and [N,C,1,L]", _is_rank_4_conversion)
_RANK_2_OR_4 = measure("rank", lambda op: op.output.rank, one_of(2, 4))

BERNOULLI2 = Target(
    name="bernoulli2",
    opset=11,
    every_tensor=[
        L.static_shape,
        L.rank(L.at_least(1)),
        L.each_tensor("a batch of at most 128", lambda tensor: tensor.rank not in (2, 4) or tensor.dim(0) <= 128),
    ],
    every_node=[C.float_data],
    ops={
        **{name: [rank_4_input, *constraints] for name, constraints in _RANK_4_OPS.items()},
        **{name: [_RANK_2_OR_4, *constraints] for name, constraints in _RANK_2_OR_4_OPS.items()},
        **{name: [_RANK_4_CONVERSION] for name in sorted(RESHAPES)},
    },
    fused=_FUSED,
    layers=LAYERS,
    placement=PlacementModel(
        host_ops=C.CPU_KERNELS,
        folds_constants=True,
        splits_components=True,
        find_host_fallbacks=find_bernoulli2_host_fallbacks,
    ),
    quantization=QuantizationSpec(symmetric=True, supports_int16=False),
    toolchain=HbMapper(march="bernoulli2", omitted_attributes=C.OMITTED_ATTRIBUTES),
    cost=BERNOULLI2_COST,
    evidence="D-Robotics' operator list, checked against its compiler (hb_mapper 1.24.3); no board has been run",
)
