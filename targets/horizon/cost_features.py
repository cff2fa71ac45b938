"""Extracts the features of the BPU's linear cost model from a node.

The BPU stores tensors as NHWC. Its compiler treats most rank-4 operators as NCHW and converts the layout around them.
Reshape, Transpose and MatMul use the ONNX axis order as the memory order, and a Transpose can cancel a conversion.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from patterns import Op, Tensor
from patterns.semantics.schemas import BROADCASTING, POINTWISE, REDUCTIONS, RESHAPES
from targets.limits import is_weight

CostFeatures: TypeAlias = Counter[str]

_NCHW_TO_NHWC, _NHWC_TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_ONNX_ORDER_OPS = RESHAPES | {"MatMul", "Gemm", "Transpose"}
_ELEMENTWISE = POINTWISE | BROADCASTING
_MAX_LOOKBACK_NODES = 6
_WEIGHT_PREFETCH_PIXELS = 320
_MAX_FAST_REPACK_CHANNELS = 512
_MAX_BATCH_SIZE = 16  # above it, the vendor's compiler takes minutes for each layer


def extract_node_features(op: Op) -> CostFeatures:
    """Return the cost features of `op` and its input layout conversions. A node fused into its producer has none."""
    if op.type == "Transpose":
        return _extract_transpose_features(op)
    if _is_fused_into_producer(op):
        return Counter()
    features = _extract_operator_features(op)
    features["layers"] += 1
    if op.output.rank == 4 and op.output.shape[0] > _MAX_BATCH_SIZE:
        features["slow-to-compile elements"] += op.output.size
    if op.type not in _ELEMENTWISE:
        for tensor in op.inputs:
            features += _extract_layout_conversion_features(op, tensor)
    return features


def extract_pattern_features(members: Sequence[Op]) -> CostFeatures:
    """Return the cost features of the vendor fusion pattern `members`, which has the root node first.

    The pattern is a Gemm on a flattened tensor, a channel or pixel shuffle, or one lookup table.
    """
    root = members[0]
    if root.type == "Gemm":
        return extract_node_features(root)
    feature = "shuffled elements" if root.type == "Reshape" else "table elements"
    shape = _get_memory_shape(root.output, in_onnx_order=False if root.type == "Reshape" else None)
    return Counter({"layers": 1, feature: _count_padded_elements(shape)})


def _extract_layout_conversion_features(op: Op, tensor: Tensor) -> CostFeatures:
    """Return the cost features of converting the input `tensor` to the memory layout that `op` needs."""
    if tensor.value.is_graph_input() or is_weight(tensor) or tensor.rank != 4:
        return Counter()  # a graph input can be supplied in either layout
    is_nhwc = _is_stored_as_nhwc(tensor)
    if is_nhwc != (op.type in _ONNX_ORDER_OPS):
        return Counter()
    return _extract_permutation_features(_get_memory_shape(tensor), _NHWC_TO_NCHW if is_nhwc else _NCHW_TO_NHWC)


def _is_fused_into_producer(op: Op) -> bool:
    """Return whether `op` is fused into a convolution: its Relu or Clip, a residual Add, or a MatMul's bias."""
    producers = [tensor.producer for tensor in op.inputs if tensor.has_one_consumer and tensor.producer]
    if op.type == "Clip" and any(
        each.type in ("Add", "GlobalAveragePool", "MatMul", "Mul", "Sub") for each in producers
    ):
        bounds = [bound.array for bound in op.inputs[1:] if bound.is_constant]
        if len(bounds) == 2 and bounds[0] == -bounds[1]:  # the producer saturates there
            return True
    if op.type in ("Relu", "Clip"):
        return any(
            producer.type in ("Conv", "Gemm") or (producer.type == "Add" and _is_fused_into_producer(producer))
            for producer in producers
        )
    if op.type != "Add":
        return False
    is_residual = all(tensor.size == op.output.size and not tensor.is_constant for tensor in op.inputs)
    return any(
        (source.type == "Conv" and is_residual) or (source.type == "MatMul" and source.inputs[1].is_constant)
        for source in producers
    )


def _extract_operator_features(op: Op) -> CostFeatures:
    """Return the cost features of `op`, without the per-layer overhead and layout conversions."""
    output_shape = _get_memory_shape(op.output)
    if op.type in ("Conv", "ConvTranspose") and op.output.rank == 4:
        return _extract_convolution_features(op)
    if op.type in ("MatMul", "Gemm"):
        return _extract_matmul_features(op, output_shape)
    input_shape = _get_memory_shape(op.input, in_onnx_order=op.type in RESHAPES)
    if op.type in RESHAPES:
        return _extract_reshape_features(input_shape, output_shape)
    if op.type in REDUCTIONS or op.type in ("ArgMax", "ArgMin"):
        axes = op.axes if op.type in REDUCTIONS else (op.axis,)
        along_channels = axes == (1 if _is_stored_as_nhwc(op.input) else op.input.rank - 1,)
        elements = _count_padded_elements(input_shape)
        if not along_channels and len(axes) == 1 and op.type != "ReduceMean":
            return Counter({"pooled elements": elements, "slow-to-compile elements": elements})
        return Counter({"reduced elements" if along_channels else "pooled elements": elements})
    if op.type == "SpaceToDepth":
        if op.blocksize == 2:
            return Counter({"repacked pixels": 4 * math.prod(input_shape[:3])})
        return Counter({"high-rank elements": op.output.size})  # it runs as a Transpose of rank 6
    if op.type == "Gather":
        along_channels = op.axis == (1 if _is_stored_as_nhwc(op.input) else op.input.rank - 1)
        return Counter({"shuffled elements" if along_channels else "gathered elements": op.output.size})
    feature = (
        "table elements" if op.type in POINTWISE or op.type == "Pow"
        else "arithmetic elements" if op.type in BROADCASTING
        else "pooled elements" if op.type.endswith("Pool") or op.type == "Resize"
        else "copied elements"
    )  # fmt: skip
    constant_elements = sum(tensor.size for tensor in op.inputs if tensor.is_constant and tensor.is_float)
    elements = (
        max(_count_padded_elements(input_shape), _count_padded_elements(output_shape))
        if feature == "pooled elements"
        else sum(_count_padded_elements(_get_memory_shape(output)) for output in op.outputs)
    )
    return Counter({feature: elements, "weight bytes": constant_elements})


def _extract_matmul_features(op: Op, output_shape: tuple[int, ...]) -> CostFeatures:
    """Return the cost features of the MatMul or Gemm `op`, whose output has the memory shape `output_shape`."""
    batch, height, width, channels = output_shape
    right = op.inputs[1]
    if right.rank > 2 and right.shape[-3] > 1:  # each row is multiplied by a different matrix
        batch, height = batch * height, 1
    pixels = _count_tiled_pixels(batch, height, width)
    if is_weight(right):
        features = _extract_weight_load_features(right, pixels)
    else:
        features = Counter({"operand bytes": right.size})
    features["macs"] = pixels * _round_up(channels, 8) * _round_up(op.input.shape[-1], 8)
    return features + Counter({"written elements": pixels * _round_up(channels, 8)})


def _extract_weight_load_features(weights: Tensor, pixels: int) -> CostFeatures:
    """Return the bytes of `weights` whose load latency is not hidden.

    Weights are prefetched while the previous layer computes, so the latency shrinks as `pixels` grows.
    """
    return Counter({"weight bytes": weights.size * max(_WEIGHT_PREFETCH_PIXELS - pixels, 0) // _WEIGHT_PREFETCH_PIXELS})


def _extract_reshape_features(input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> CostFeatures:
    """Return the cost features of a reshape between two NHWC memory shapes."""
    pixels = max(math.prod(input_shape[:3]), math.prod(output_shape[:3]))
    if input_shape == output_shape:
        return Counter()
    if input_shape[3] == output_shape[3]:
        slowdown = 5 if output_shape[2] == 1 < pixels else 1
        return Counter({"moved pixels": pixels * _count_channel_blocks(output_shape[3]) * slowdown})
    if max(input_shape) == max(output_shape) == math.prod(output_shape):  # a vector
        return Counter()
    has_many_channels = max(input_shape[3], output_shape[3]) > _MAX_FAST_REPACK_CHANNELS
    feature = "many-channel repacked elements" if has_many_channels else "repacked elements"
    return Counter({"repacked pixels": pixels, feature: math.prod(output_shape)})


def _extract_convolution_features(op: Op) -> CostFeatures:
    """Return the cost features of the 2-D Conv or ConvTranspose `op`."""
    batch, filters, height, width = op.output.shape
    weights = op.inputs[1]
    taps = math.prod(op.kernel_shape)
    if op.type == "ConvTranspose":
        taps = math.ceil(taps / math.prod(op.strides))
    else:  # a larger stride is computed at stride 2, then subsampled
        height, width = (
            (size - 1) * stride // 2 + 1 if stride > 2 else size for size, stride in zip((height, width), op.strides)
        )
    dilation_y, dilation_x = op.dilations  # each dilation phase is a separate batch item
    pixels = _count_tiled_pixels(batch * dilation_y * dilation_x, -(-height // dilation_y), -(-width // dilation_x))
    inputs_per_group = op.input.shape[1] // op.group
    features = _extract_weight_load_features(weights, pixels) + Counter(
        {"written elements": pixels * _round_up(filters, 8)}
    )
    features["read elements"] = _count_padded_elements(_get_memory_shape(op.input, in_onnx_order=False))
    if inputs_per_group == 1 and op.group == filters:
        features["depthwise macs"] = pixels * _round_up(filters, 8) * taps
    else:
        features["macs"] = pixels * op.group * _round_up(filters // op.group, 8) * _round_up(inputs_per_group, 8) * taps
    return features


def _extract_transpose_features(op: Op) -> CostFeatures:
    """Return the cost features of the Transpose `op`, after cancelling it against layout conversions."""
    if op.input.rank > 4:
        return Counter({"layers": 1, "high-rank elements": op.output.size})
    if op.input.rank < 4:
        keeps_last_axis = op.perm[-1] == op.input.rank - 1
        return _extract_permutation_features(
            _get_memory_shape(op.input), (0, 2, 1, 3) if keeps_last_axis else (0, 1, 3, 2)
        )
    if _is_stored_as_nhwc(op.input):
        perm = tuple(_NHWC_TO_NCHW[axis] for axis in op.perm)
    else:
        perm = (0, 1, 2, 3) if op.perm == _NHWC_TO_NCHW else op.perm
    return _extract_permutation_features(_get_memory_shape(op.input), perm)


def _extract_permutation_features(shape: tuple[int, ...], perm: tuple[int, ...]) -> CostFeatures:
    """Return the cost features of permuting the memory shape `shape` by `perm`."""
    non_unit_axes = [axis for axis in perm if shape[axis] > 1]
    if perm == (0, 1, 2, 3) or (non_unit_axes == sorted(non_unit_axes) and shape[perm[3]] == shape[3]):
        return Counter()
    if perm[3] == 3:
        return Counter({"layers": 1, "moved pixels": math.prod(shape[:3]) * _count_channel_blocks(shape[3])})
    feature = "swapped elements" if perm == (0, 1, 3, 2) else "transposed elements"
    permuted = tuple(shape[axis] for axis in perm)
    return Counter({"layers": 1, feature: max(_count_padded_elements(shape), _count_padded_elements(permuted))})


def _is_stored_as_nhwc(tensor: Tensor) -> bool:
    """Return whether `tensor` is NCHW in the graph, and therefore NHWC in memory."""
    for _ in range(_MAX_LOOKBACK_NODES):
        producer = tensor.producer
        if tensor.rank != 4 or producer is None:
            return tensor.rank == 4
        if producer.type not in _ELEMENTWISE:
            return producer.type not in _ONNX_ORDER_OPS or (
                producer.type == "Transpose" and producer.perm == _NHWC_TO_NCHW
            )
        tensor = max(producer.inputs, key=lambda operand: (not operand.is_constant, operand.size))
    return True


def _get_memory_shape(tensor: Tensor, *, in_onnx_order: bool | None = None) -> tuple[int, ...]:
    """Return the (N, H, W, C) shape of `tensor` in memory. `in_onnx_order` overrides the inferred layout."""
    shape = tensor.shape
    if len(shape) == 4 and (_is_stored_as_nhwc(tensor) if in_onnx_order is None else not in_onnx_order):
        return tuple(shape[axis] for axis in _NCHW_TO_NHWC)
    return (math.prod(shape[:-3]), *(1, 1, 1, *shape)[-3:])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _count_channel_blocks(channels: int) -> int:
    return -(-channels // 128)


def _count_tiled_pixels(batch: int, height: int, width: int) -> int:
    """Return the pixel count after padding to the 4x8 compute tile."""
    return batch * _round_up(height, 4) * _round_up(width, 8)


def _count_padded_elements(shape: tuple[int, ...]) -> int:
    """Return the element count of the NHWC `shape` after padding H to a multiple of 2, and W and C to 8."""
    return shape[0] * _round_up(shape[1], 2) * _round_up(shape[2], 8) * _round_up(shape[3], 8)
