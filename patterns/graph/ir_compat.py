"""The only module that uses private fields of onnx-ir.

The public properties each cost a Python call on the hottest paths, and the public editing methods are quadratic on a
value with many uses or a node with many inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import onnx_ir as ir

get_domain: Callable[[ir.Node], str] = attrgetter("_domain")
get_op_type: Callable[[ir.Node], str] = attrgetter("_op_type")
get_inputs: Callable[[ir.Node], Sequence[ir.Value | None]] = attrgetter("_inputs")
get_outputs: Callable[[ir.Node], Sequence[ir.Value]] = attrgetter("_outputs")
get_attributes: Callable[[ir.Node], Mapping[str, ir.Attr]] = attrgetter("_attributes.data")
get_producer: Callable[[ir.Value], ir.Node | None] = attrgetter("_producer")
get_type: Callable[[ir.Value], ir.TypeProtocol | None] = attrgetter("_type")
get_shape: Callable[[ir.Value], ir.Shape | None] = attrgetter("_shape")
get_const_value: Callable[[ir.Value], ir.TensorProtocol | None] = attrgetter("_const_value")
is_graph_input: Callable[[ir.Value], bool] = attrgetter("_is_graph_input")
get_dims: Callable[[ir.Shape], Sequence[Any]] = attrgetter("_dims")

MANY_INPUTS = 32


def count_uses(value: ir.Value) -> int:
    """Return the number of uses of `value`, without the copy that `uses()` makes."""
    return len(value._uses)


def detach_node(node: ir.Node) -> None:
    """Remove all inputs of the dead `node`. `resize_inputs` would rebuild all inputs for each one that it removes."""
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = ()


def replace_uses(old: ir.Value, new: ir.Value) -> None:
    """Replace every use of `old` by `new`. `replace_input_with` alone would iterate over each node's other inputs."""
    for node, index in old.uses():
        if len(node.inputs) < MANY_INPUTS:
            node.replace_input_with(index, new)
        else:
            inputs = list(node.inputs)
            inputs[index] = new
            node._inputs = tuple(inputs)
            old._remove_usage(node, index)
            new._add_usage(node, index)
