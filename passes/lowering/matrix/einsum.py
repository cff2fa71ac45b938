"""Lowering of Einsum to Transpose, Reshape and MatMul."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from patterns import Builder, Op, Tensor, lowering, require, x
from patterns.ops import Einsum


class _LabeledTensor(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[str]

    def get_size(self, label: str) -> int:
        """Return the size of the first axis that has `label`."""
        return self.tensor.dim(self.labels.index(label))


def _parse_equation(node: Op) -> tuple[list[_LabeledTensor], list[str]]:
    """Return the labeled operands of the Einsum `node`, and the labels of its output.

    The axes of an ellipsis are labeled with negative indices, so that they align from the last one.
    """
    input_text, arrow, output_text = node.equation.replace(" ", "").replace("...", ".").partition("->")

    def parse_labels(text: str, ellipsis_rank: int) -> list[str]:
        return [label for symbol in text for label in (map(str, range(-ellipsis_rank, 0)) if symbol == "." else symbol)]

    subscripts = input_text.split(",")
    ellipsis_ranks = [
        operand.rank - len(text) + 1 if "." in text else 0 for operand, text in zip(node.inputs, subscripts)
    ]
    if not arrow:
        output_text = "." + "".join(
            sorted(symbol for symbol in input_text if symbol.isalpha() and input_text.count(symbol) == 1)
        )
    terms = [
        _LabeledTensor(operand, parse_labels(text, ellipsis_rank))
        for operand, text, ellipsis_rank in zip(node.inputs, subscripts, ellipsis_ranks)
    ]
    return terms, parse_labels(output_text, max(ellipsis_ranks))


def _sum_axes(op: Builder, term: _LabeledTensor, axes: list[int]) -> _LabeledTensor:
    """Return `term` summed over `axes`, which are removed."""
    if not axes:
        return term
    are_unit_axes = all(term.tensor.dims[axis] == 1 for axis in axes)
    tensor = op.Squeeze(term.tensor, axes) if are_unit_axes else op.ReduceSum(term.tensor, axes, keepdims=0)
    return _LabeledTensor(tensor, [label for axis, label in enumerate(term.labels) if axis not in axes])


def _reduce_labels(op: Builder, term: _LabeledTensor, live_labels: Collection[str]) -> _LabeledTensor:
    """Return `term` with the diagonal taken over each repeated label, and summed over those not in `live_labels`."""
    while repeated := [axis for axis, label in enumerate(term.labels) if label in term.labels[:axis]]:
        label = term.labels[repeated[0]]
        axis_pair, size = (term.labels.index(label), repeated[0]), term.get_size(label)
        diagonal = np.eye(size).reshape([size if axis in axis_pair else 1 for axis in range(len(term.labels))])
        term = _sum_axes(op, _LabeledTensor(term.tensor * diagonal, term.labels), repeated[:1])
    return _sum_axes(op, term, [axis for axis, label in enumerate(term.labels) if label not in live_labels])


def _squeeze_broadcast_axes(op: Builder, term: _LabeledTensor, other: _LabeledTensor) -> _LabeledTensor:
    """Return `term` without the axes of size 1 that broadcast against a longer axis of `other`."""
    other_sizes = dict(zip(other.labels, other.tensor.dims))
    dims = enumerate(zip(term.labels, term.tensor.dims))
    return _sum_axes(op, term, [axis for axis, (label, size) in dims if size == 1 and other_sizes.get(label, 1) != 1])


def _reshape_to_matrices(
    op: Builder, term: _LabeledTensor, batch: list[str], rows: list[str], columns: list[str]
) -> Tensor:
    """Return the tensor of `term` with the `batch` axes, then one axis for all `rows` and one for all `columns`."""
    transposed = op.transpose(term.tensor, map(term.labels.index, batch + rows + columns))
    if len(rows) == len(columns) == 1:
        return transposed
    matrix_shape = [math.prod(map(term.get_size, labels)) for labels in (rows, columns)]
    return op.reshape(transposed, [*map(term.get_size, batch), *matrix_shape])


def _contract_pair(op: Builder, a: _LabeledTensor, b: _LabeledTensor, live_labels: Collection[str]) -> _LabeledTensor:
    """Return the product of `a` and `b`, summed over every label that is not in `live_labels`."""
    a, b = _reduce_labels(op, a, a.labels), _reduce_labels(op, b, b.labels)
    a, b = _squeeze_broadcast_axes(op, a, b), _squeeze_broadcast_axes(op, b, a)
    a, b = _reduce_labels(op, a, {*live_labels, *b.labels}), _reduce_labels(op, b, {*live_labels, *a.labels})
    if a.tensor.is_constant and not b.tensor.is_constant:
        a, b = b, a
    batch = [label for label in a.labels if label in b.labels and label in live_labels]
    contracted = [label for label in a.labels if label in b.labels and label not in live_labels]
    rows, columns = ([label for label in term.labels if label not in batch + contracted] for term in (a, b))
    left = _reshape_to_matrices(op, a, batch, rows, contracted)
    right = _reshape_to_matrices(op, b, batch, contracted, columns)
    product = left @ right if contracted else left * right
    if len(rows) != 1 or len(columns) != 1:
        product = op.reshape(product, [*map(a.get_size, batch + rows), *map(b.get_size, columns)])
    return _LabeledTensor(product, batch + rows + columns)


@lowering(Einsum(x, ...).named("node"))
def einsum_as_matmuls(op: Builder, node: Op) -> Tensor:
    """Replace Einsum by one MatMul per pair of operands, contracted from left to right."""
    (result, *remaining), output_labels = _parse_equation(node)
    require(
        all(term.tensor.rank == len(term.labels) for term in (result, *remaining)),
        "the equation does not match the operand ranks",
    )
    while remaining:
        term = remaining.pop(0)
        result = _contract_pair(
            op, result, term, {*output_labels, *(label for later in remaining for label in later.labels)}
        )
    result = _reduce_labels(op, result, output_labels)
    return op.transpose(result.tensor, map(result.labels.index, output_labels))
