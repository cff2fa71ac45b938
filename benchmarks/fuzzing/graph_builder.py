"""Builds a random graph with `onnx.helper`, at any opset."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_Choice = TypeVar("_Choice")
_MAX_TENSOR_ELEMENTS = 70_000


class BlockRejected(Exception):
    """The block is not valid for this tensor or this opset."""


def require(condition: object) -> None:
    """Raise `BlockRejected` unless `condition` is true."""
    if not condition:
        raise BlockRejected


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor with a concrete shape. `+ - * / @` add nodes."""

    builder: "GraphBuilder"
    name: str
    dtype: int
    shape: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value_info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.dtype, self.shape)

    def __add__(self, other: Any) -> "Value":
        return self.builder.Add(*self.builder.shuffle([self, other]))

    def __mul__(self, other: Any) -> "Value":
        return self.builder.Mul(*self.builder.shuffle([self, other]))

    def __sub__(self, other: Any) -> "Value":
        return self.builder.Sub(self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.builder.Div(self, other)

    def __matmul__(self, other: Any) -> "Value":
        return self.builder.MatMul(self, other)


Block: TypeAlias = Callable[["GraphBuilder", Value], Value]
BLOCKS: dict[Block, tuple[int, Sequence[int]]] = {}


def register_block(weight: int, ranks: Sequence[int] = range(7)) -> Callable[[Block], Block]:
    """Return a decorator that registers a block for float inputs of `ranks`, sampled in proportion to `weight`.

    A block appends a subgraph to its input tensor and returns the result.
    """

    def register(function: Block) -> Block:
        BLOCKS[function] = weight, ranks
        return function

    return register


class GraphBuilder:
    """`builder.ReduceMean(x, axes=[1])` adds a node. The opset decides if a parameter is an attribute or an input."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.numpy_rng = np.random.default_rng(self.random.getrandbits(64))
        self.opset = self.choose(*range(9, 25), 11, 11, 13, 13, 17, 17, 18, 20)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[Value] = []
        self.visible_values: list[Value] = []  # the variable tensors that a new node may read
        self.constants: dict[str, TensorProto] = {}
        self._weights: dict[tuple[int, ...], Value] = {}
        self._name_count = 0

    def choose(self, *choices: _Choice) -> _Choice:
        return self.random.choice(choices)

    def draw_bool(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.random.random() < probability

    def shuffle(self, items: Sequence[_Choice]) -> list[_Choice]:
        return self.random.sample(items, len(items))

    def perturb(self, expected: Any, *others: Any) -> Any:
        """Return `expected` with probability 0.9, else one of `others` or a nearby number, to create near misses."""
        return expected if self.draw_bool(0.9) else self.choose(*others or (expected * 1.05, -expected, expected + 1))

    def choose_axis(self, x: Value, axis: int | None = None) -> int:
        """Return `axis`, or a random axis of `x`, as a positive or negative index."""
        require(x.rank)
        axis = self.random.randrange(x.rank) if axis is None else axis % x.rank
        return axis - x.rank if self.opset >= 11 and self.draw_bool(0.4) else axis

    def choose_axes(self, x: Value) -> list[int]:
        """Return up to three distinct random axes of `x`."""
        require(x.rank)
        return [self.choose_axis(x, axis) for axis in self.shuffle(range(x.rank))[: self.choose(1, 1, 1, 2, 2, 3)]]

    def choose_divisor(self, size: int) -> int:
        return self.choose(*(part for part in range(1, size + 1) if size % part == 0))

    def choose_broadcast_shape(self, x: Value) -> tuple[int, ...]:
        """Return a shape that broadcasts with `x`: usually a scalar or one axis, and rarely one that enlarges `x`."""
        varying_axis = self.choose(-1, 1, 1, x.rank - 1, x.rank - 1, self.random.randrange(x.rank or 1))
        shape = [size if axis == varying_axis or self.draw_bool(0.1) else 1 for axis, size in enumerate(x.shape)]
        if self.draw_bool(0.06):
            return self.choose((1, *shape), tuple(2 if size == 1 else 1 for size in x.shape))
        while shape and shape[0] == 1 and self.draw_bool(0.6):
            shape.pop(0)
        return tuple(shape)

    def add_input(self, shape: Sequence[int], dtype: int = TensorProto.FLOAT) -> Value:
        self.inputs.append(Value(self, self.create_name("x"), dtype, tuple(shape)))
        self.visible_values.append(self.inputs[-1])
        return self.inputs[-1]

    def add_constant(self, data: Any, dtype: Any = None) -> Value:
        array = np.asarray(data, dtype)
        array = array.astype(np.float32) if dtype is None and array.dtype == np.float64 else array
        tensor = numpy_helper.from_array(array, self.create_name("k"))
        self.constants[tensor.name] = tensor
        return Value(self, tensor.name, tensor.data_type, array.shape)

    def add_scalar(self, expected: float) -> Value:
        """Return a one-element constant of random rank that usually equals `expected`."""
        return self.add_constant(np.full(self.perturb((), (1,), (1, 1), (1,) * 5), self.perturb(expected)), np.float32)

    def add_weight(self, *shape: int, fan_in: int = 1) -> Value:
        """Return weights of `shape`, scaled for `fan_in`. They may be shared, degenerate, or a graph input."""
        require(math.prod(shape) <= _MAX_TENSOR_ELEMENTS and 0 not in shape)
        if shape in self._weights and self.draw_bool(0.25):
            return self._weights[shape]
        if self.draw_bool(0.03):
            return self.add_input(shape)
        data = self.numpy_rng.standard_normal(shape) / math.sqrt(fan_in)
        if self.draw_bool(0.1):
            data = self.choose(data * 0, data * 0 + 1 / fan_in, data * (data > 0), np.abs(data), np.sign(data) / fan_in)
        self._weights[shape] = self.add_constant(data, np.float32)
        return self._weights[shape]

    def add_positive_constant(self, *shape: int) -> Value:
        return self.add_constant(self.numpy_rng.uniform(0.5, 2, shape), np.float32)

    def create_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *operands, **parameters: self.emit(op_type, operands, parameters)[0]

    def emit(
        self, op_type: str, operands: Sequence[Any], parameters: dict[str, Any], output_count: int = 1
    ) -> list[Value]:
        """Add an `op_type` node and return its outputs. Raise `BlockRejected` if it is invalid at this opset."""
        require(onnx.defs.has(op_type, self.opset))
        schema = onnx.defs.get_schema(op_type, self.opset)
        input_names, attributes = [formal.name for formal in schema.inputs], {}
        inputs = [x if x is None or isinstance(x, Value) else self.add_constant(x, np.float32) for x in operands]
        for name, data in parameters.items():
            if data is not None and name in input_names:
                inputs += [None] * (input_names.index(name) + 1 - len(inputs))
                inputs[input_names.index(name)] = data if isinstance(data, Value) else self.add_constant(data)
            elif data is not None:
                require(not isinstance(data, Value))
                attributes[name] = data
        names = [self.create_name("t") for _ in range(output_count)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **attributes)
        types = {x.name: helper.make_tensor_type_proto(x.dtype, x.shape) for x in inputs if x}
        constant_inputs = {name: self.constants[name] for name in types if name in self.constants}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, constant_inputs)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
            raise BlockRejected from None
        require(all(name in inferred and inferred[name].tensor_type.HasField("shape") for name in names))
        tensors = [inferred[name].tensor_type for name in names]
        return self.add_node(
            node, [(item.elem_type, tuple(dim.dim_value for dim in item.shape.dim)) for item in tensors]
        )

    def add_node(self, node: onnx.NodeProto, types: Sequence[tuple[int, tuple[int, ...]]]) -> list[Value]:
        """Append `node`, whose outputs have the dtypes and shapes in `types`, and return those outputs."""
        results = [Value(self, name, *type_) for name, type_ in zip(node.output, types)]
        require(all(min(x.shape, default=1) > 0 and x.size <= _MAX_TENSOR_ELEMENTS and x.rank <= 6 for x in results))
        self.nodes.append(node)
        self.visible_values += results
        return results

    def choose_similar_value(self, x: Value) -> Value:
        """Return another visible tensor or a new input with the type and shape of `x`."""
        candidates = [y for y in self.visible_values if (y.shape, y.dtype) == (x.shape, x.dtype) and y is not x]
        return self.choose(*candidates) if candidates and self.draw_bool(0.8) else self.add_input(x.shape, x.dtype)

    def apply_block(self, x: Value, *blocks: Block) -> Value:
        """Apply one of `blocks`, or of all blocks, to `x`. Return `x` if every attempt is rejected."""
        applicable = [item for item in blocks or BLOCKS if x.rank in BLOCKS[item][1]]
        for block in (
            self.random.choices(applicable, [BLOCKS[item][0] for item in applicable], k=6) if applicable else ()
        ):
            if (result := self.try_block(block, x)) is not None:
                return result
        return x

    def try_block(self, block: "Block", x: Value) -> Value | None:
        """Return `block` applied to `x`, or None with the graph unchanged if the block rejects it."""
        nodes, visible_values = self.nodes[:], self.visible_values[:]
        try:
            return block(self, x)
        except BlockRejected:
            self.nodes, self.visible_values = nodes, visible_values
            return None
