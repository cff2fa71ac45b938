"""Finds the parts of a model with data-dependent shapes that can be compiled on their own."""

import shlex
from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

from passes.partitioning.dynamic_shapes import find_dynamic_origins
from patterns import Op, Tensor
from patterns.analysis.assumptions import LINEAR_LAYERS
from patterns.graph.views import get_used_values, is_constant
from targets.limits import is_weight

_DATA_DEPENDENT_OPS = frozenset(["Compress", "NonMaxSuppression", "NonZero", "Range", "Unique"])
_WEIGHTED_OPS = LINEAR_LAYERS | {"GRU", "LSTM", "RNN"}


def describe_static_stages(graph: ir.Graph, source_names: Collection[str | None]) -> list[str]:
    """Return notes with the options that compile each static stage of the canonical `graph`, if it is not static.

    The first stage ends at the last layers with weights before the shapes become unknown. The second starts at the
    first such layers after the last data-dependent size, and is static once the user fixes its input shapes. Options
    can refer only to tensors in `source_names`.
    """
    origins = find_dynamic_origins(graph)
    if not origins:
        return []
    nodes = [node for node in graph if not all(map(is_constant, node.outputs))]
    dependent = _find_descendants(nodes, origins.values())
    first_stage = _find_ancestors(nodes, (node for node in nodes if node not in dependent and _has_weights(node)))
    before_last_origin = _find_ancestors(nodes, [*origins.values(), *_find_data_dependent_nodes(nodes)])
    second_stage = _find_descendants(nodes, filter(_has_weights, dependent - before_last_origin))
    notes = []
    boundary = {value for node in nodes if node not in first_stage for value in _get_data_inputs(node)}
    boundary.update(graph.outputs)
    outputs = [value for node in nodes if node in first_stage for value in node.outputs if value in boundary]
    if outputs and all(value.name in source_names for value in outputs):
        notes.append(f"To compile the static stage before it, add: {_format_names('--outputs', outputs)}")
    inputs = _find_stage_inputs([node for node in nodes if node in second_stage])
    if inputs and all(value.name in source_names for value in inputs):
        shapes = "".join(f" --input-shape {_format_shape(value)}" for value in inputs if not Tensor(value).is_static)
        notes.append(
            "To compile the stage after it for padded inputs, add, with a number for each SIZE: "
            f"{_format_names('--inputs', inputs)}{shapes}"
        )
    origin = Op(next(iter(origins.values())))
    return [f"Shapes are not static from {origin.type} {origin.origin} on.", *notes] if notes else []


def _has_weights(node: ir.Node) -> bool:
    return node.op_type in _WEIGHTED_OPS and is_weight(Op(node).inputs[1])


def _find_descendants(nodes: list[ir.Node], roots: Iterable[ir.Node]) -> set[ir.Node]:
    """Return `roots`, and those of the topologically sorted `nodes` that depend on them."""
    found = set(roots)
    for node in nodes:
        if any(value.producer() in found for value in get_used_values(node)):
            found.add(node)
    return found


def _find_ancestors(nodes: list[ir.Node], roots: Iterable[ir.Node]) -> set[ir.Node]:
    """Return `roots`, and those of the topologically sorted `nodes` that they depend on."""
    found = set(roots)
    for node in reversed(nodes):
        if node in found:
            found.update(filter(None, (value.producer() for value in get_used_values(node) if not is_constant(value))))
    return found


def _get_data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the variable tensors whose elements, not only whose shapes, `node` reads."""
    return [] if node.op_type in ("Shape", "Size") else [v for v in get_used_values(node) if not is_constant(v)]


def _find_data_dependent_nodes(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """Yield the `nodes` whose output size depends on the elements of a model input, not only on shapes."""
    shape_arithmetic: set[ir.Node | None] = set()
    for node in nodes:
        if all(value.producer() in shape_arithmetic for value in _get_data_inputs(node)):
            shape_arithmetic.add(node)
        elif node.op_type in _DATA_DEPENDENT_OPS:
            yield node


def _find_stage_inputs(stage: list[ir.Node]) -> list[ir.Value]:
    """Return the computed tensors that `stage` reads. It takes over shape arithmetic, which then becomes constant."""
    inputs, included = dict[ir.Value, None](), set(stage)
    pending = [value for node in reversed(stage) for value in get_used_values(node)]
    while pending:
        value = pending.pop()
        if (producer := value.producer()) is None or producer in included or is_constant(value):
            continue
        if value.dtype == ir.DataType.INT64 and Tensor(value).is_static:
            included.add(producer)
            pending += get_used_values(producer)
        else:
            inputs[value] = None
    return list(inputs)


def _format_names(option: str, values: list[ir.Value]) -> str:
    names = [value.name or "" for value in values]
    arguments = names if any("," in name for name in names) else [",".join(names)]
    return " ".join(f"{option} {shlex.quote(argument)}" for argument in arguments)


def _format_shape(value: ir.Value) -> str:
    sizes = "x".join(str(dim) if isinstance(dim, int) else "SIZE" for dim in value.shape or ())
    return shlex.quote(f"{value.name}={sizes or 'SHAPE'}")
