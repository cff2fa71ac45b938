"""`Tensor` and `Op`: the views of values and nodes that rules and targets use.

Reading an unknown property, such as the shape of a dynamic tensor or the data of a variable one, raises
`MatchFailure`. A rule therefore needs no guard for such graphs.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from patterns.analysis.value_range import ValueRange, compute_value_range
from patterns.errors import MatchFailure, UnknownShapeError
from patterns.graph import ir_compat
from patterns.graph.annotations import FREEZE_REASON, ORIGIN
from patterns.semantics.schemas import CONTROL_FLOW, find_signature

if TYPE_CHECKING:
    from patterns.graph.builder import Builder, Operand

Array: TypeAlias = NDArray[Any]
FLOATS = frozenset([ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE])


def get_qualified_op_type(node: ir.Node) -> str:
    """Return the operator type of `node`, prefixed with its domain unless that is the standard one."""
    return (
        f"{ir_compat.get_domain(node)}.{ir_compat.get_op_type(node)}"
        if ir_compat.get_domain(node)
        else ir_compat.get_op_type(node)
    )


def is_constant(value: ir.Value) -> bool:
    """Return whether `value` has constant data. A graph input with a default does not: the caller may override it."""
    return ir_compat.get_const_value(value) is not None and not ir_compat.is_graph_input(value)


def get_array(value: ir.Value) -> Array:
    """Return the data of the constant `value`."""
    tensor = value.const_value
    assert tensor is not None
    array = tensor.numpy()
    if type(tensor) is not ir.Tensor and array.dtype.kind not in "OS":
        value.const_value = ir.Tensor(array, tensor.dtype)  # protobuf copies the bytes on every read
    return array


def get_known_bytes(value: ir.Value) -> int:
    """Return the size of `value` in bytes, or 0 if its type or shape is unknown."""
    try:
        return Tensor(value).nbytes
    except MatchFailure:
        return 0


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs in the attributes of `node`."""
    graphs: list[ir.Graph] = []
    if not ir_compat.get_domain(node) and ir_compat.get_op_type(node) not in CONTROL_FLOW:
        return graphs
    for attribute in node.attributes.data.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graphs.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            graphs.extend(attribute.value)
    return graphs


def get_used_values(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, and the outer values that its subgraphs capture."""
    values = [value for value in ir_compat.get_inputs(node) if value is not None]
    for body in get_subgraphs(node):
        values += [value for inner in body for value in get_used_values(inner) if value.graph is not body]
    return values


class Tensor:
    """A value in the graph. Inside a rule, `+ - * / @` on it build nodes."""

    __slots__ = ("_builder", "value")
    __array_ufunc__ = None  # so that `array * tensor` calls `__rmul__` instead of a NumPy ufunc

    def __init__(self, value: ir.Value, builder: Builder | None = None) -> None:
        self.value = value
        self._builder = builder

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.value.type}, {self.value.shape})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def dtype(self) -> ir.DataType:
        if type(type_ := ir_compat.get_type(self.value)) is not ir.TensorType:
            raise UnknownShapeError(f"{self.name} is not a tensor of a known type")
        return type_.dtype

    @property
    def is_float(self) -> bool:
        return self.value.dtype in FLOATS

    @property
    def dims(self) -> tuple[Any, ...]:
        """The shape, with an `ir.SymbolicDim` wherever a size is not known."""
        shape = ir_compat.get_shape(self.value)
        if shape is None or type(ir_compat.get_type(self.value)) is not ir.TensorType:
            raise UnknownShapeError(f"{self.name} has no known rank")
        return tuple(ir_compat.get_dims(shape))

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_static(self) -> bool:
        shape = self.value.shape
        return shape is not None and type(self.value.type) is ir.TensorType and shape.is_static()

    @property
    def shape(self) -> tuple[int, ...]:
        dims = self.dims
        for dim in dims:
            if type(dim) is not int:
                raise UnknownShapeError(f"{self.name} has no static shape")
        return dims

    def dim(self, axis: int) -> int:
        """Return the static size of `axis`. The other axes may be dynamic."""
        size = self.dims[axis]
        if not isinstance(size, int):
            raise UnknownShapeError(f"axis {axis} of {self.name} has no static size")
        return size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * (8 if self.dtype == ir.DataType.STRING else math.ceil(self.dtype.itemsize))

    @property
    def is_constant(self) -> bool:
        return is_constant(self.value)

    @property
    def array(self) -> Array:
        if not is_constant(self.value):
            raise MatchFailure(f"{self.name} is not constant")
        return get_array(self.value)

    @property
    def value_range(self) -> ValueRange:
        """The bounds of its elements, and whether one may be NaN or infinite."""
        return compute_value_range(self.value)

    @property
    def producer(self) -> Op | None:
        node = ir_compat.get_producer(self.value)
        return None if node is None else Op(node, self._builder)

    def match_producer(self, *types: str) -> Op | None:
        """Return the producer if its operator is one of `types` and it is not frozen, else None."""
        producer = self.producer
        return producer if producer and producer.type in types and not producer.is_frozen else None

    @property
    def consumers(self) -> list[Op]:
        return [Op(node, self._builder) for node in self.value.consumers()]

    @property
    def is_output(self) -> bool:
        return self.value.is_graph_output()

    @property
    def has_one_consumer(self) -> bool:
        return ir_compat.count_uses(self.value) == 1 and not self.value.is_graph_output()

    def _emit_binary(self, op_type: str, left: Operand, right: Operand) -> Tensor:
        assert self._builder is not None, "only a rule can build nodes"
        return self._builder.emit(op_type, [left, right], {})[0]

    def __add__(self, other: Operand) -> Tensor:
        return self._emit_binary("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self._emit_binary("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self._emit_binary("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self._emit_binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._emit_binary("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._emit_binary("Div", other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self._emit_binary("MatMul", self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._emit_binary("MatMul", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


class Op:
    """A node. Attributes and constant inputs both read as fields: `conv.strides`, `pad.pads`.

    A list is returned as a tuple, and an absent parameter as None.
    """

    __slots__ = ("_builder", "node", "type")

    def __init__(self, node: ir.Node, builder: Builder | None = None) -> None:
        self.node = node
        self.type = get_qualified_op_type(node)
        self._builder = builder

    def __repr__(self) -> str:
        return f"{self.type} {self.name}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and other.node is self.node

    def __hash__(self) -> int:
        return id(self.node)

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def origin(self) -> str:
        """The name of the source node that this node was created from."""
        origin: str = ORIGIN.get(self.node) or self.name
        return origin

    @property
    def is_frozen(self) -> bool:
        """Whether rules must not rewrite this node. `FreezeReason` lists the causes."""
        return FREEZE_REASON.get(self.node) is not None

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs that are present."""
        return [Tensor(value, self._builder) for value in ir_compat.get_inputs(self.node) if value is not None]

    @property
    def slots(self) -> list[Tensor | None]:
        """The inputs by position, with None where one is absent."""
        return [None if value is None else Tensor(value, self._builder) for value in self.node.inputs]

    @property
    def input(self) -> Tensor:
        first = ir_compat.get_inputs(self.node)[0]
        return self.inputs[0] if first is None else Tensor(first, self._builder)

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(value, self._builder) for value in ir_compat.get_outputs(self.node)]

    @property
    def output(self) -> Tensor:
        return Tensor(ir_compat.get_outputs(self.node)[0], self._builder)

    @property
    def attrs(self) -> dict[str, Any]:
        return {name: attribute.value for name, attribute in self.node.attributes.data.items()}

    def operand(self, name: str) -> Tensor | None:
        """Return the input that the operator's schema calls `name`, or None if it is absent."""
        schema = find_signature(self.type)
        if schema is None or name not in schema.positions:
            raise AttributeError(f"{self.type} has no parameter {name}")
        index, inputs = schema.positions[name], self.node.inputs
        value = inputs[index] if index < len(inputs) else None
        return None if value is None else Tensor(value, self._builder)

    def __getattr__(self, name: str) -> Any:
        data = self._get_parameter(name)
        # `__getattr__` runs only after a failed lookup, which dominates its cost, so later reads use a property.
        setattr(Op, name, property(lambda op: Op._get_parameter(op, name)))
        return data

    def _get_parameter(self, name: str) -> Any:
        """Return the attribute or constant input `name`, its schema default, or None."""
        attribute = ir_compat.get_attributes(self.node).get(name)
        if attribute is not None:
            return attribute.value
        schema = find_signature(self.type)
        if schema is not None and name in schema.attribute_types:
            if name == "pads" and self.node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
                raise MatchFailure(f"the pads of {self} are not explicit")
            return schema.defaults[name].value if name in schema.defaults else None
        operand = self.operand(name)
        if operand is None:
            return None
        array = operand.array
        return array.item() if array.ndim == 0 else tuple(np.ravel(array).tolist())
