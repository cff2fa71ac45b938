"""Value-range analysis: sound bounds for a tensor under the premises in `assumptions`.

Ranges are computed on demand and cached on the values. A rewrite replaces a value by an equal one, so cached ranges
stay valid within a pass. The editor invalidates them all between passes, so each pass visits a node at most once.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from patterns.analysis.assumptions import (
    ACTIVATION_RANGE,
    assume_input_range,
    is_learned_layer,
    is_matmul_of_activations,
    reaches_where_branch,
)
from patterns.analysis.interval import UNKNOWN, ValueRange, get_type_range, measure_array
from patterns.analysis.transfer import TRANSFER_FUNCTIONS, Transfer
from patterns.graph.annotations import Annotation

__all__ = ["ValueRange", "compute_value_range", "invalidate_value_ranges"]

_CACHE = Annotation[tuple[int, ValueRange]]("value_range")  # with the generation that computed it
_generations = itertools.count()
_generation = next(_generations)


def invalidate_value_ranges() -> None:
    """Discard every cached range, in constant time."""
    global _generation
    _generation = next(_generations)


def compute_value_range(root: ir.Value) -> ValueRange:
    """Return the range of `root`. Its producer need not be in a graph."""
    generation = _generation

    def get_cached(value: ir.Value) -> ValueRange | None:
        cached_generation, cached = _CACHE.get(value) or (None, None)
        return cached if cached_generation == generation else None

    known: dict[ir.Value | None, ValueRange] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if value in known:
            continue
        result = get_cached(value)
        if result is None:
            operands, transfer = _select_transfer(value)
            if missing := [operand for operand in operands if operand is not None and operand not in known]:
                pending += [value, *missing]
                continue
            result = transfer(*map(known.get, operands))
            _CACHE.set(value, (generation, result))
        known[value] = result
    return known[root]


def _select_transfer(value: ir.Value) -> tuple[Sequence[ir.Value | None], Transfer]:
    """Return the values on which the range of `value` depends, and the function that computes it from their ranges."""
    node, constant = value.producer(), value.const_value
    if constant is not None and not value.is_graph_input():
        return (), lambda: measure_array(constant.numpy())
    if node is None:
        return (), lambda: assume_input_range(value)
    type_range = get_type_range(value.dtype)
    if type_range.may_be_nan and is_learned_layer(node):
        operands = (
            []
            if is_matmul_of_activations(node)
            else [operand for operand in node.inputs if operand and operand.const_value is None]
        )
        return operands, partial(_transfer_learned_layer, node)
    function = None if node.domain or is_learned_layer(node) else TRANSFER_FUNCTIONS.get(node.op_type)
    if function is None or not node.inputs or (value.index() and node.op_type != "Split"):
        return (), lambda: type_range
    return node.inputs, lambda *ranges: function(node, *ranges).round_to(value.dtype)


def _transfer_learned_layer(node: ir.Node, *operands: ValueRange) -> ValueRange:
    return (
        ACTIVATION_RANGE
        if all(operand.is_finite for operand in operands) or not reaches_where_branch(node)
        else UNKNOWN
    )
