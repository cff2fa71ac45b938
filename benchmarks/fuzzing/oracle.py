"""The test oracle: a model's outputs in ONNX Runtime, and their sensitivity to rounding errors."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

Feeds: TypeAlias = dict[str, Any]

TOLERANCE = 1e-4  # as a fraction of a result's largest magnitude, or of 0.1 if that is smaller
_MAX_ORDINARY_MAGNITUDE = 1e3
_JITTER = 1e-6
_JITTERED_RUNS = 12


class NotRunnable(Exception):
    """ONNX Runtime does not load the model."""


def run_model(model: onnx.ModelProto, feeds: Iterable[Feeds]) -> list[list[Any] | None]:
    """Return the outputs of `model` for each of `feeds`, or None for a failed run. Graph optimization is disabled."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False  # its memory plan assumes that dimensions of one name are equal
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        raise NotRunnable(str(error)) from None

    def run_session(inputs: Feeds) -> list[Any] | None:
        try:
            return list(session.run(None, inputs))
        except Exception:
            return None

    return [run_session(inputs) for inputs in feeds]


def compute_output_errors(expected: Sequence[Any], actual: Sequence[Any] | None) -> list[float]:
    """Return for each output the largest difference of `actual` from `expected`, in the unit of `TOLERANCE`."""
    if actual is None or [(x.shape, x.dtype) for x in expected] != [(x.shape, x.dtype) for x in actual]:
        return [np.inf] * len(expected)
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(expected, actual))
    return [float(np.nan_to_num(np.abs(a - b).max(), nan=np.inf)) / max(np.abs(a).max(), 0.1) for a, b in pairs]


def estimate_rounding_errors(model: onnx.ModelProto, feeds: Feeds, expected: Sequence[Any]) -> list[float]:
    """Return how much each output deviates from `expected` when every computed float is perturbed by a few ULPs.

    This is large where `model` amplifies rounding errors: at a tie before ArgMax or Floor, or by cancellation.
    """
    jittered = onnx.shape_inference.infer_shapes(model)
    _insert_noise(jittered.graph, model.opset_import[0].version)
    errors = [compute_output_errors(expected, results) for results in run_model(jittered, [feeds] * _JITTERED_RUNS)]
    return [max((value for value in column if value < 1e30), default=0.0) for column in zip(*errors)]


def count_wrong_elements(
    model: onnx.ModelProto, feeds: Feeds, expected: Sequence[Any], actual: Sequence[Any]
) -> tuple[int, int]:
    """Return how many finite elements of `expected` differ in `actual`, and how many of those rounding cannot explain.

    Each element has its own tolerance, so that a masked value does not hide errors in the rest of its tensor.
    """

    def compute_errors(results: Sequence[Any]) -> Any:
        return np.concatenate([_compute_element_errors(a, b).ravel() for a, b in zip(expected, results)])

    errors = compute_errors(actual)
    if not (errors > TOLERANCE).any():
        return 0, 0
    jittered, generator = onnx.shape_inference.infer_shapes(model), np.random.default_rng(0)
    _insert_noise(jittered.graph, model.opset_import[0].version, keep_zeros=True)

    def perturb(array: Any) -> Any:
        factors = generator.uniform(1 - _JITTER, 1 + _JITTER, array.shape)
        return np.asarray(array * factors, array.dtype) if array.dtype == np.float32 else array

    with np.errstate(over="ignore"):
        perturbed = [{name: perturb(array) for name, array in feeds.items()} for _ in range(4 * _JITTERED_RUNS)]
    noise = np.max(
        [compute_errors(results) for results in run_model(jittered, perturbed) if results], axis=0, initial=0
    )
    return int((errors > TOLERANCE).sum()), int((errors > TOLERANCE + 2 * noise).sum())


def _compute_element_errors(expected: Any, actual: Any) -> Any:
    """Return the difference of each element relative to its scale, and 0 where `expected` is not finite.

    The scale is the largest of the element's own magnitude, its tensor's largest ordinary magnitude, and 0.1.
    """
    is_finite = np.isfinite(expected)
    reference = np.where(is_finite, expected, 0).astype(float)
    magnitudes = np.abs(reference)
    scale = np.maximum(magnitudes, magnitudes.max(where=magnitudes < _MAX_ORDINARY_MAGNITUDE, initial=0.1))
    differences = np.abs(reference - np.where(is_finite, actual, 0))
    return np.where(np.isnan(differences), np.inf, differences / scale)


def _insert_noise(graph: onnx.GraphProto, opset: int, *, keep_zeros: bool = False) -> None:
    """Add relative and absolute noise to every computed float.

    With `keep_zeros`, a zero stays zero, and an interpolation's noise is relative to its largest finite operand,
    because its weights are rounded too.
    """
    floats = {x.name for x in (*graph.value_info, *graph.output) if x.type.tensor_type.elem_type == TensorProto.FLOAT}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _insert_noise(attribute.g, opset, keep_zeros=keep_zeros)
        for index, name in enumerate(node.output):
            if name in floats and node.op_type != "Constant":
                exact, factor, scaled, shift, weight, weighted = (f"{name}/{step}" for step in range(6))
                node.output[index] = exact
                if keep_zeros and is_interpolation(node):
                    nodes += _make_finite_maximum(node.input[0], weight)
                else:
                    nodes.append(helper.make_node("Sign", [exact], [weight]))
                nodes += [
                    *_make_noise(exact, factor, around=1, seed=len(nodes), opset=opset),
                    *_make_noise(exact, shift, around=0, seed=len(nodes) + 1, opset=opset),
                    helper.make_node("Mul", [exact, factor], [scaled]),
                    helper.make_node("Mul", [shift, weight], [weighted]),
                    helper.make_node("Add", [scaled, weighted if keep_zeros else shift], [name]),
                ]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))


def is_interpolation(node: onnx.NodeProto) -> bool:
    """Return whether `node` is a linear or cubic Resize."""
    is_resize = node.op_type in ("Resize", "Upsample")
    return is_resize and any(attribute.name == "mode" and attribute.s != b"nearest" for attribute in node.attribute)


def _make_constant(name: str, data: Any) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(data)))


def _make_finite_maximum(operand: str, name: str) -> list[onnx.NodeProto]:
    """Return nodes that compute the largest finite magnitude in `operand` as `name`."""
    zero, infinity, magnitude, is_finite, finite = (f"{name}/{step}" for step in range(5))
    return [
        _make_constant(zero, np.float32(0)),
        _make_constant(infinity, np.float32(np.inf)),
        helper.make_node("Abs", [operand], [magnitude]),
        helper.make_node("Less", [magnitude, infinity], [is_finite]),
        helper.make_node("Where", [is_finite, magnitude, zero], [finite]),
        helper.make_node("ReduceMax", [finite], [name], keepdims=0),
    ]


def _make_noise(like: str, name: str, around: float, seed: int, opset: int) -> list[onnx.NodeProto]:
    """Return nodes that compute `name`: random values within `_JITTER` of `around`, in the shape of `like`."""
    low, high = around - _JITTER, around + _JITTER
    if opset < 22:
        return [helper.make_node("RandomUniformLike", [like], [name], seed=float(seed), low=low, high=high)]
    # ONNX Runtime has no RandomUniformLike from opset 22. Dropout gives 0 or twice its input.
    shape, step, ratio, training, steps, offsets, base = (f"{name}/{step}" for step in range(7))
    return [
        *map(_make_constant, (step, ratio, base), np.float32([_JITTER, 0.5, low])),
        _make_constant(training, True),
        helper.make_node("Shape", [like], [shape]),
        helper.make_node("Expand", [step, shape], [steps]),
        helper.make_node("Dropout", [steps, ratio, training], [offsets], seed=seed),
        helper.make_node("Add", [offsets, base], [name]),
    ]
