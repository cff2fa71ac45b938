"""Reverse-mode differentiation of ONNX operators, on arrays.

The gradients only rank quantization errors. Those of Resize and of operators without a rule here are approximate.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import onnx

from patterns import Array, Op
from patterns.semantics.runtime import Session
from patterns.semantics.schemas import POINTWISE, RESHAPES, WORKING_OPSET

Gradients: TypeAlias = Sequence[Array | None]  # by input position; trailing positions may be omitted
_COPY_OPS = {"DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "SpaceToDepth", "Pad", "Tile"}
_DIFFERENCE_STEP = 1e-2  # relative
_IR_VERSION = 10


def backpropagate(op: Op, inputs: Sequence[Any], outputs: Sequence[Any], gradients: Gradients) -> Gradients:
    """Return the gradients of the inputs of `op`, given the values of its tensors and the `gradients` of `outputs`."""
    x, y, g = inputs[0], outputs[0], gradients[0]
    if op.type == "Split":
        parts = [np.zeros_like(part) if each is None else each for part, each in zip(outputs, gradients)]
        return [np.concatenate(parts, op.axis)]
    if g is not None and y.dtype == np.float32 and y.size:
        if op.type in RESHAPES or op.type == "Identity":
            return [g.reshape(x.shape)]
        if rule := _RULES.get(op.type):
            return rule(op, inputs, y, g)
        if (op.type in POINTWISE or op.type == "PRelu") and x.dtype == np.float32:
            return [g * _compute_slope(op, inputs, y)]
        if op.type in _COPY_OPS:
            return [_scatter_gradient(op, inputs, g)]
    return _preserve_relative_error(inputs, outputs, gradients)


def _compute_slope(op: Op, inputs: Sequence[Any], y: Array) -> Any:
    """Return the derivative of a pointwise `op`."""
    x = inputs[0]
    match op.type:
        case "Relu":
            return x > 0
        case "Clip":
            return x == y
        case "Exp":
            return y
        case "Sigmoid":
            return y * (1 - y)
        case "HardSigmoid":
            return ((y > 0) & (y < 1)) * np.float32(op.alpha)
        case "Erf":
            return np.exp(-np.minimum(x * x, 30)) * np.float32(2 / math.sqrt(math.pi))
        case "Sqrt":
            return 0.5 / y
        case "Reciprocal":
            return -y * y
        case "Log":
            return 1 / x
        case "Cast" | "Ceil" | "Floor" | "Round":
            return np.float32(1)
    step = np.maximum(np.abs(x), 0.1) * np.float32(_DIFFERENCE_STEP)
    return (_run_operator(op.type, [x + step, *inputs[1:]], op.attrs)[0] - y) / step


def _run_operator(op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], output_count: int = 1) -> list[Any]:
    dtypes = tuple(None if array is None else array.dtype for array in inputs)
    items = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in attributes.items())
    feeds = {f"x{index}": np.asarray(array, order="C") for index, array in enumerate(inputs) if array is not None}
    return list(_create_operator_session(op_type, dtypes, items, output_count).run(feeds).values())


@lru_cache(maxsize=256)
def _create_operator_session(op_type: str, dtypes: Sequence[Any], attributes: Any, output_count: int) -> Session:
    helper, names = onnx.helper, ["" if dtype is None else f"x{index}" for index, dtype in enumerate(dtypes)]
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(output_count)], **dict(attributes))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(names, dtypes)
        if name
    ]
    graph = helper.make_graph([node], op_type, inputs, list(map(helper.make_empty_tensor_value_info, node.output)))
    opset = helper.make_opsetid("", WORKING_OPSET)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)
    return Session(model.SerializeToString(), threads=1, retain_memory=False)


def _scatter_gradient(op: Op, inputs: Sequence[Any], g: Array) -> Array:
    """Return the input gradient of an `op` that copies elements, by running it on their indices."""
    x, parameters = inputs[0], list(inputs[1:])
    if op.type == "Pad":  # index 0 stands for the fill value
        parameters[1:2] = [None] * (len(parameters) > 1)
    indices = _run_operator(op.type, [np.arange(1.0, x.size + 1).reshape(x.shape), *parameters], op.attrs)[0]
    return np.bincount(indices.ravel().astype(np.intp), g.ravel(), x.size + 1)[1:].reshape(x.shape).astype(np.float32)


def _preserve_relative_error(inputs: Sequence[Any], outputs: Sequence[Any], gradients: Gradients) -> Gradients:
    """Return random gradients under which a relative error costs as much in each input as in `outputs`."""
    power = sum(
        np.square(g).sum() * np.square(y).mean() for y, g in zip(outputs, gradients) if g is not None and g.size
    )
    return [
        create_random_signs(x.shape, 0) * np.float32(np.sqrt(power / (np.square(x).sum() or 1)))
        if isinstance(x, np.ndarray) and x.dtype == np.float32
        else None
        for x in inputs
    ]


def create_random_signs(shape: Sequence[int], seed: int) -> Array:
    """Return float32 values of -1 and 1."""
    return np.asarray(np.random.default_rng(seed).integers(2, size=shape, dtype=np.int8) * 2 - 1, np.float32)


def _sum_to_shape(g: Array, x: Array) -> Array:
    """Return `g` summed over the axes along which `x` was broadcast."""
    shape = (1,) * (g.ndim - x.ndim) + x.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size != g.shape[axis])
    return np.reshape(g.sum(axes) if axes else g, x.shape)


def _backpropagate_arithmetic(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    def compute_gradient(index: int) -> Any:
        match op.type, index:
            case ("Add" | "Sum", _) | ("Sub", 0):
                return g
            case "Sub", _:
                return -g
            case "Mul", _:
                return g * inputs[1 - index]
            case "Div", _:
                return (-g * y if index else g) / inputs[1]
            case "Pow", 0:
                exponent = inputs[1].astype(np.float32)
                return g * exponent * (inputs[0] if (exponent == 2).all() else inputs[0] ** (exponent - 1))
            case "Pow", _:
                return g * y * np.log(inputs[0])
        return g * (inputs[index] == y)  # Max, Min and Where

    return [
        None if tensor.is_constant or x.dtype != np.float32 else _sum_to_shape(np.asarray(compute_gradient(index)), x)
        for index, (tensor, x) in enumerate(zip(op.inputs, inputs))
    ]


def _backpropagate_product(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    a, b = inputs[:2]
    if min(a.ndim, b.ndim) < 2:
        return _preserve_relative_error(inputs, [y], [g])
    flags = (op.transA, op.transB) if op.type == "Gemm" else (0, 0)
    left, right = (x if is_transposed else x.swapaxes(-1, -2) for x, is_transposed in zip((a, b), flags))
    g = g * np.float32(op.alpha) if op.type == "Gemm" else g
    return [
        None if tensor.is_constant else _sum_to_shape(np.matmul(*pair).T if flag else np.matmul(*pair), x)
        for tensor, pair, flag, x in zip(op.inputs, [(g, right), (left, g)], flags, inputs)
    ]


def _get_window_attributes(op: Op, rank: int) -> dict[str, Any]:
    return {name: op.attrs.get(name, (1,) * (rank - 2)) for name in ("strides", "dilations")}


def _transpose_convolution(op: Op, x: Array, weight: Array, g: Array, group: int) -> Array:
    """Return the input gradient of a convolution by `weight` with the window of `op`."""
    if weight.size == weight.shape[0] * x.shape[1] and group == 1 and g.shape[2:] == x.shape[2:]:
        return np.reshape(weight.reshape(weight.shape[:2]).T @ g.reshape(*g.shape[:2], -1), x.shape)
    padded = _run_operator("ConvTranspose", [g, weight], _get_window_attributes(op, x.ndim) | {"group": group})[0]
    starts = op.attrs.get("pads", (0,) * x.ndim)
    cropped = padded[(..., *(slice(start, start + size) for start, size in zip(starts, x.shape[2:])))]
    return np.pad(cropped, [(0, size - actual) for size, actual in zip(x.shape, cropped.shape)])


def _backpropagate_conv_transpose(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    x, attributes = inputs[0], _get_window_attributes(op, y.ndim) | {"group": op.group}
    pads = op.attrs.get("pads", (0,) * 2 * (y.ndim - 2))
    result = _run_operator("Conv", [g, inputs[1]], attributes | {"pads": pads})[0][tuple(map(slice, x.shape))]
    return [result] if result.shape == x.shape else _preserve_relative_error([x], [y], [g])


def _backpropagate_average_pool(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    weight = np.full((y.shape[1], 1, *op.kernel_shape), 1 / math.prod(op.kernel_shape), np.float32)
    return [_transpose_convolution(op, inputs[0], weight, g, y.shape[1])]


def _backpropagate_max_pool(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    x, indices = inputs[0], _run_operator("MaxPool", inputs, op.attrs | {"storage_order": 0}, 2)[1]
    return [np.bincount(indices.ravel().clip(0, x.size - 1), g.ravel(), x.size).reshape(x.shape).astype(np.float32)]


def _backpropagate_reduction(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    x = inputs[0]
    if not op.type.startswith("Global") and not op.keepdims:
        axes = tuple(inputs[1]) if len(inputs) > 1 and inputs[1].size else tuple(range(x.ndim))
        y, g = (np.expand_dims(array, axes) if y.ndim < x.ndim else array for array in (y, g))
    if "Max" in op.type or "Min" in op.type:
        return [g * (x == y)]
    return [np.broadcast_to(g if op.type == "ReduceSum" else g * np.float32(y.size / x.size), x.shape)]


def _backpropagate_slice(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    x, starts, ends, *optional = inputs
    axes, steps = (*optional, None, None)[:2]
    index, result = [slice(None)] * x.ndim, np.zeros_like(x)
    for position, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[position], ends[position], 1 if steps is None else steps[position])
    result[tuple(index)] = g
    return [result]


def _backpropagate_resize(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    """Return the gradient of a nearest-neighbor Resize between the same shapes."""
    for axis, (size, resized) in enumerate(zip(inputs[0].shape, y.shape)):
        if size != resized:
            selection = np.eye(size, dtype=np.float32)[np.arange(resized) * size // resized]
            g = np.moveaxis(np.moveaxis(g, axis, -1) @ selection, -1, axis)
    return [g]


def _backpropagate_normalization(op: Op, inputs: Sequence[Any], y: Array, g: Array) -> Gradients:
    x, scale = inputs[:2]
    if op.type == "LayerNormalization":
        axes = tuple(range(op.axis % x.ndim, x.ndim))
    else:
        axes, scale = tuple(range(2, x.ndim)), scale.reshape(-1, *[1] * (x.ndim - 2))
    if op.type == "BatchNormalization":
        return [g * scale / np.sqrt(inputs[4] + np.float32(op.epsilon)).reshape(scale.shape)]
    deviation = np.sqrt(x.var(axes, keepdims=True) + np.float32(op.epsilon))
    normalized, g = (x - x.mean(axes, keepdims=True)) / deviation, g * scale
    return [(g - g.mean(axes, keepdims=True) - normalized * (g * normalized).mean(axes, keepdims=True)) / deviation]


_RULES: dict[str, Callable[[Op, Sequence[Any], Array, Array], Gradients]] = {
    **dict.fromkeys(["Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Sum", "Where"], _backpropagate_arithmetic),
    **dict.fromkeys(["Gemm", "MatMul"], _backpropagate_product),
    **dict.fromkeys(["ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"], _backpropagate_reduction),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], _backpropagate_reduction),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], _backpropagate_normalization),
    "LayerNormalization": _backpropagate_normalization,
    "AveragePool": _backpropagate_average_pool,
    "Concat": lambda op, xs, y, g: np.split(g, np.cumsum([x.shape[op.axis] for x in xs[:-1]], dtype=int), op.axis),
    "Conv": lambda op, xs, y, g: [_transpose_convolution(op, xs[0], xs[1], g, op.group)],
    "ConvTranspose": _backpropagate_conv_transpose,
    "MaxPool": _backpropagate_max_pool,
    "Resize": _backpropagate_resize,
    "Slice": _backpropagate_slice,
    "Softmax": lambda op, xs, y, g: [y * (g - (g * y).sum(op.axis, keepdims=True))],
    "Transpose": lambda op, xs, y, g: [g.transpose(np.argsort(op.perm or range(y.ndim)[::-1]))],
}
