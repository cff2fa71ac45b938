"""Removes integer and boolean tensors, or narrows them to the types that accelerators take."""

import numpy as np
import onnx_ir as ir

from patterns import FINITE, Array, Builder, Op, Tensor, any_of, const, require, rule, var, x
from patterns.ops import Cast, Equal, OneHot
from patterns.semantics.schemas import RESHAPES

_MOVEMENT_OPS = RESHAPES | {"Expand", "Slice", "Tile", "Transpose"}
_MODULAR_OPS = ("Add", "Mul", "Sub")  # their low 32 bits depend only on the low 32 bits of their operands
_MAX_INDEX_NODE_COUNT = 16


@rule(Cast(any_of(*_MOVEMENT_OPS)(x, ...).named("movement").shared(), to=ir.DataType.FLOAT))
def cast_before_movement(op: Builder, x: Tensor, movement: Op) -> Tensor:
    """Cast an integer or boolean tensor to float before it is reshaped, sliced or repeated."""
    require(x.dtype.is_integer() or x.dtype == ir.DataType.BOOL, "the operand is neither integer nor boolean")
    return op.like(movement, op.cast(x, ir.DataType.FLOAT))


def _has_zero_factor(product: Op) -> bool:
    return any(operand.is_constant and not operand.array.any() for operand in product.inputs)


@rule((x * const.zeros).where(_has_zero_factor), requires={"x": FINITE})
def fold_product_with_zero(op: Builder, x: Tensor, zeros: Array) -> Array:
    """x * 0 is constant. Exporters add such a term to keep an unused input in the model."""
    require(not zeros.any(), "the factor is not zero")
    return np.zeros(np.broadcast_shapes(x.shape, zeros.shape), zeros.dtype)


def _build_int32_indices(op: Builder, indices: Tensor) -> Tensor:
    """Return the low 32 bits of the int64 `indices`, computed in int32."""
    require(len(op.nodes) < _MAX_INDEX_NODE_COUNT, "the index computation is too long")
    if indices.is_constant:
        return op.constant(indices.array.astype(np.int32))
    if indices.value.is_graph_input() or indices.match_producer("TopK"):
        return op.cast(indices, ir.DataType.INT32)  # a vendor's tool may write these as int32 directly
    if cast := indices.match_producer("Cast"):
        require(not cast.input.is_float and cast.input.dtype.bitwidth <= 32, "the indices do not start as int32")
        return op.cast(cast.input, ir.DataType.INT32)
    producer = indices.match_producer(*_MOVEMENT_OPS, *_MODULAR_OPS)
    require(producer, f"{indices.name} is only available as int64")
    assert producer is not None
    return op.like(producer, *(_build_int32_indices(op, operand) for operand in _get_index_operands(producer)))


def _get_index_operands(node: Op) -> list[Tensor]:
    return node.inputs if node.type in _MODULAR_OPS else [node.input]


def _is_short_chain(indices: Tensor) -> bool:
    """Return whether `indices` is at most `_MAX_INDEX_NODE_COUNT` nodes away from a tensor of another kind."""
    frontier = {indices}
    for _ in range(_MAX_INDEX_NODE_COUNT):
        producers = filter(None, (tensor.match_producer(*_MOVEMENT_OPS, *_MODULAR_OPS) for tensor in frontier))
        frontier = {operand for producer in producers for operand in _get_index_operands(producer)}
    return not frontier


def _has_variable_indices(gather: Op) -> bool:
    return not gather.inputs[1].is_constant


@rule(any_of("Gather", "GatherElements")(x, var.indices).where(_has_variable_indices).named("gather"))
def narrow_indices(op: Builder, x: Tensor, indices: Tensor, gather: Op) -> Tensor:
    """Compute int64 indices in int32 if they start as an input, a TopK or a narrower type. Every valid index fits."""
    require(indices.dtype == ir.DataType.INT64 and x.dim(gather.axis) < 1 << 31, "the indices are not int64")
    require(_is_short_chain(indices), "the index computation is too long")
    return op.like(gather, x, _build_int32_indices(op, indices))


def _get_one_hot_indices(op: Builder, indices: Tensor, classes: Array, table: Array) -> Tensor:
    """Return `indices` without their last axis, if comparing them with `classes` selects a row of `table`."""
    require(indices.dtype in (ir.DataType.INT32, ir.DataType.INT64), "the indices are not int32 or int64")
    require(table.ndim == 2 and np.isfinite(table).all(), "the table is not a finite matrix")
    is_range = classes.shape[-1:] == (len(table),) and np.array_equal(classes.ravel(), np.arange(len(table)))
    require(is_range and classes.ndim <= indices.rank and indices.shape[-1] == 1, "it is not a one-hot encoding")
    reshape = indices.match_producer(*RESHAPES)
    return op.reshape(reshape.input if reshape else indices, indices.shape[:-1])


def _append_zero_row(table: Array) -> Array:
    """Return `table` with a row of zeros, which the indices -1 and `len(table)` both select."""
    return np.concatenate([table, np.zeros_like(table[:1])])


_comparison_product = Cast(Equal(var.indices, const.classes)) @ const.table


@rule(_comparison_product, approximate=True)
def gather_one_hot_rows_unchecked(op: Builder, indices: Tensor, classes: Array, table: Array) -> Tensor:
    """Replace a one-hot encoding and a MatMul by a Gather, which is undefined below -1 and above the class count."""
    return op.Gather(op.constant(_append_zero_row(table)), _get_one_hot_indices(op, indices, classes, table))


@rule(_comparison_product)
def gather_one_hot_rows(op: Builder, indices: Tensor, classes: Array, table: Array) -> Tensor:
    """Replace a one-hot encoding and a MatMul by a Gather. An index that is out of range selects zeros."""
    rows, bounds = _get_one_hot_indices(op, indices, classes, table), indices.value_range
    if bounds.lower < -1 or bounds.upper > len(table):
        rows = op.Clip(rows, -1, len(table))
    return op.Gather(op.constant(_append_zero_row(table)), rows)


_one_hot_product = OneHot(var.indices, const.depth, const.values).named("one_hot") @ const.table


def _skip_widening(indices: Tensor) -> Tensor:
    cast = indices.match_producer("Cast")
    return cast.input if cast and cast.input.dtype == ir.DataType.INT32 else indices


def _require_row_selection(indices: Tensor, values: Array, table: Array, one_hot: Op) -> None:
    require(indices.dtype in (ir.DataType.INT32, ir.DataType.INT64), "the indices are not int32 or int64")
    require(one_hot.axis in (-1, indices.rank) and values.tolist() == [0, 1], "it is not a one-hot encoding of rows")
    require(table.ndim == 2 and np.isfinite(table).all(), "the table is not a finite matrix")


@rule(_one_hot_product, approximate=True)
def gather_one_hot_operator_rows_unchecked(
    op: Builder, indices: Tensor, values: Array, table: Array, one_hot: Op
) -> Tensor:
    """Replace a OneHot and a MatMul by a Gather, which is undefined for an index that is out of range."""
    _require_row_selection(indices, values, table, one_hot)
    return op.Gather(op.constant(table), _skip_widening(indices))


@rule(_one_hot_product)
def gather_one_hot_operator_rows(op: Builder, indices: Tensor, values: Array, table: Array, one_hot: Op) -> Tensor:
    """Replace a OneHot and a MatMul by a Gather. A negative index counts from the end, and others select zeros."""
    _require_row_selection(indices, values, table, one_hot)
    rows = op.Clip(_skip_widening(indices), -len(table) - 1, len(table))
    return op.Gather(op.constant(np.concatenate([_append_zero_row(table), table])), rows)
