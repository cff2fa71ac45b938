"""Builds windowed_transformer.onnx: a small Swin-style classifier after an antialiased bicubic resize.

The weights are random. The graph has the patterns of PyTorch's TorchScript exporter: Constant nodes, decomposed
LayerNorm and GELU, `roll` as Slices, window partitioning as 6-D Transposes, and patch merging as strided Slices.

    python examples/windowed_transformer.py [OUTPUT]
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT_SIZE, IMAGE_SIZE, PATCH_SIZE, WINDOW_SIZE, CLASS_COUNT = (90, 160), 64, 4, 4, 10
WIDTH, HEAD_WIDTH, DEPTHS = 24, 12, (2, 6)
SLICE_END = np.iinfo(np.int64).max


class Tracer:
    """Collects nodes, named after the module that is being traced."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._module_path: list[str] = []
        self._name_counts: Counter[str] = Counter()
        self._rng = np.random.default_rng(0)

    @contextmanager
    def enter_module(self, name: str) -> Iterator[None]:
        self._module_path.append(name)
        yield
        self._module_path.pop()

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        prefix = "/".join(["", *self._module_path, op_type])
        name = f"{prefix}_{self._name_counts[prefix]}" if self._name_counts[prefix] else prefix
        self._name_counts[prefix] += 1
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output_0"], name, **attributes))
        return self.nodes[-1].output[0]

    def add_weight(self, name: str, *shape: int, mean: float = 0.0, std: float = 0.1) -> str:
        array = self._rng.normal(mean, std, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, ".".join([*self._module_path, name])))
        return self.weights[-1].name

    def _add_constant(self, data: Any) -> str:
        array = np.asarray(data)
        value = numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
        return self("Constant", value=value)


def build_linear(op: Tracer, name: str, x: str, in_features: int, out_features: int) -> str:
    with op.enter_module(name):
        product = op("MatMul", x, op.add_weight("weight", in_features, out_features, std=in_features**-0.5))
        return op("Add", op.add_weight("bias", out_features), product)


def build_layer_norm(op: Tracer, name: str, x: str, width: int) -> str:
    with op.enter_module(name):
        centered = op("Sub", x, op("ReduceMean", x, [-1]))
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Pow", centered, 2.0), [-1]), 1e-5))
        scaled = op("Mul", op("Div", centered, deviation), op.add_weight("weight", width, mean=1.0))
        return op("Add", scaled, op.add_weight("bias", width))


def build_roll(op: Tracer, x: str, shift: int) -> str:
    for axis in (1, 2) if shift else ():
        x = op(
            "Concat", op("Slice", x, [-shift], [SLICE_END], [axis]), op("Slice", x, [0], [-shift], [axis]), axis=axis
        )
    return x


def create_shift_mask(side: int, shift: int) -> np.ndarray:
    """Return an additive attention mask between tokens that share a window only because of the cyclic shift."""
    band = np.digitize(np.arange(side), [side - WINDOW_SIZE, side - shift])
    regions = (3 * band[:, None] + band).reshape(side // WINDOW_SIZE, WINDOW_SIZE, -1, WINDOW_SIZE).swapaxes(1, 2)
    regions = regions.reshape(-1, 1, WINDOW_SIZE**2, 1)
    return np.where(regions == regions.swapaxes(2, 3), 0.0, -100.0)


def build_attention(op: Tracer, x: str, side: int, width: int, shift: int) -> str:
    window_count, token_count, head_count = side // WINDOW_SIZE, WINDOW_SIZE**2, width // HEAD_WIDTH
    x = op("Reshape", build_roll(op, x, -shift), [1, window_count, WINDOW_SIZE, window_count, WINDOW_SIZE, width])
    x = op("Reshape", op("Transpose", x, perm=[0, 1, 3, 2, 4, 5]), [-1, token_count, width])
    packed = op("Reshape", build_linear(op, "qkv", x, width, 3 * width), [-1, token_count, 3, head_count, HEAD_WIDTH])
    packed = op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    query, key, value = (op("Gather", packed, index, axis=0) for index in range(3))
    scores = op("MatMul", op("Mul", query, HEAD_WIDTH**-0.5), op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = op("Add", scores, op.add_weight("position_bias", 1, head_count, token_count, token_count))
    scores = op("Add", scores, create_shift_mask(side, shift)) if shift else scores
    x = op("Transpose", op("MatMul", op("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
    x = build_linear(op, "proj", op("Reshape", x, [-1, token_count, width]), width, width)
    x = op(
        "Transpose",
        op("Reshape", x, [1, window_count, window_count, WINDOW_SIZE, WINDOW_SIZE, width]),
        perm=[0, 1, 3, 2, 4, 5],
    )
    return build_roll(op, op("Reshape", x, [1, side, side, width]), shift)


def build_block(op: Tracer, x: str, side: int, width: int, shift: int) -> str:
    normalized = build_layer_norm(op, "norm1", x, width)
    with op.enter_module("attn"):
        attended = build_attention(op, normalized, side, width, shift)
    x = op("Add", x, attended)
    hidden = build_linear(op, "fc1", build_layer_norm(op, "norm2", x, width), width, 2 * width)
    with op.enter_module("act"):
        hidden = op("Mul", op("Mul", hidden, op("Add", op("Erf", op("Div", hidden, 2**0.5)), 1.0)), 0.5)
    return op("Add", x, build_linear(op, "fc2", hidden, 2 * width, width))


def merge_patches(op: Tracer, x: str, width: int) -> str:
    corners = [
        op("Slice", op("Slice", x, [row], [SLICE_END], [1], [2]), [column], [SLICE_END], [2], [2])
        for column in (0, 1)
        for row in (0, 1)
    ]
    normalized = build_layer_norm(op, "norm", op("Concat", *corners, axis=-1), 4 * width)
    return build_linear(op, "reduction", normalized, 4 * width, 2 * width)


def build_model() -> onnx.ModelProto:
    op, side, width = Tracer(), IMAGE_SIZE // PATCH_SIZE, WIDTH
    sizes = [1, 3, IMAGE_SIZE, IMAGE_SIZE]
    x = op("Resize", "frame", "", "", sizes, mode="cubic", antialias=1, cubic_coeff_a=-0.5)
    with op.enter_module("patch_embed"):
        kernel = op.add_weight("weight", width, 3, PATCH_SIZE, PATCH_SIZE)
        x = op("Conv", x, kernel, op.add_weight("bias", width), strides=[PATCH_SIZE] * 2)
        x = op("Transpose", x, perm=[0, 2, 3, 1])
    for stage, depth in enumerate(DEPTHS):
        if stage:
            with op.enter_module(f"stages.{stage}"), op.enter_module("downsample"):
                x, side, width = merge_patches(op, x, width), side // 2, width * 2
        for index in range(depth):
            with op.enter_module(f"stages.{stage}"), op.enter_module(f"blocks.{index}"):
                x = build_block(op, x, side, width, shift=index % 2 * WINDOW_SIZE // 2)
    with op.enter_module("head"):
        pooled = op("ReduceMean", build_layer_norm(op, "norm", x, width), [1, 2], keepdims=0)
        op("Gemm", pooled, op.add_weight("weight", CLASS_COUNT, width), op.add_weight("bias", CLASS_COUNT), transB=1)
    op.nodes[-1].output[0] = "logits"
    frame = helper.make_tensor_value_info("frame", onnx.TensorProto.FLOAT, [1, 3, *INPUT_SIZE])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, CLASS_COUNT])
    graph = helper.make_graph(op.nodes, "windowed_transformer", [frame], [logits], op.weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


if __name__ == "__main__":
    model = build_model()
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, sys.argv[1] if sys.argv[1:] else Path(__file__).with_suffix(".onnx"))
