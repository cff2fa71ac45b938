"""Lowerings of Gemm and MatMul to other ranks, broadcasts and operators."""

import math

import numpy as np

from patterns import Array, Builder, Op, Tensor, const, lowering, require, var
from patterns.ops import Gemm

_MAX_UNROLLED_MATRICES = 32
_MAX_UNSPLIT_DIMENSION = 2048  # every accelerator supports a matrix dimension up to this size

a, b = var.a, var.b
_matmul = (a @ b).named("node")
_gemm = Gemm(a, b, var.c.default(None)).named("gemm")


def swap_last_axes(op: Builder, x: Tensor) -> Tensor:
    """Return `x` with its last two axes transposed."""
    return op.move_axis(x, -1, -2)


def _apply_scale(x: Tensor, factor: float) -> Tensor:
    """Return `x * factor`, or `x` if `factor` is 1."""
    require(x.is_float or factor == 1, "integers cannot be scaled")
    return x if factor == 1 else x * factor


@lowering(_gemm)
def gemm_as_matmul(op: Builder, a: Tensor, b: Tensor, c: Tensor | None, gemm: Op) -> Tensor:
    """Replace Gemm by `alpha * (A @ B) + beta * C`."""
    a, b = (
        op.transpose(operand, (1, 0)) if is_transposed else operand
        for operand, is_transposed in ((a, gemm.transA), (b, gemm.transB))
    )
    result = a @ _apply_scale(b, gemm.alpha) if b.is_constant else _apply_scale(a @ b, gemm.alpha)
    return result if c is None or gemm.beta == 0 else result + _apply_scale(c, gemm.beta)


@lowering(_gemm)
def gemm_as_linear_layer(op: Builder, a: Tensor, b: Tensor, c: Tensor | None, gemm: Op) -> Tensor:
    """Rewrite Gemm as exporters write a linear layer: alpha = beta = 1, [outputs, inputs] weights and a bias vector."""
    require(a.is_float and b.is_constant, "needs constant float weights")
    output_features = gemm.output.dim(1)
    has_linear_attributes = (gemm.alpha, gemm.beta, gemm.transA, gemm.transB) == (1, 1, 0, 1)
    require(
        not (has_linear_attributes and c is not None and c.is_constant and c.shape == (output_features,)),
        "the Gemm is already a linear layer",
    )
    weights = _apply_scale(b if gemm.transB else op.transpose(b, (1, 0)), gemm.alpha)
    bias, addend = np.zeros(output_features), None if c is None or gemm.beta == 0 else _apply_scale(c, gemm.beta)
    if addend is not None and addend.is_constant and math.prod(addend.shape[:-1]) == 1:
        bias, addend = bias + addend.array.ravel(), None
    result = op.Gemm(op.transpose(a, (1, 0)) if gemm.transA else a, weights, bias, transB=1)
    return result if addend is None else result + addend


@lowering(_matmul)
def vectors_as_matrices(op: Builder, a: Tensor, b: Tensor, node: Op) -> Tensor:
    """Reshape a vector operand of MatMul to a row (left operand) or a column (right operand)."""
    require(1 in (a.rank, b.rank), "neither operand is a vector")
    left = op.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = op.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    return op.reshape(left @ right, node.output.shape)


def _count_matrices(x: Tensor) -> int:
    """Return the product of the batch dimensions of the MatMul operand `x`."""
    require(x.rank >= 2, "an operand is a vector")
    return math.prod(x.shape[:-2])


@lowering(_matmul)
def matmul_in_four_axes(op: Builder, a: Tensor, b: Tensor, node: Op) -> Tensor:
    """Reshape the operands of MatMul to (1, batch, rows, columns), merging all batch axes.

    An operand that broadcasts along only some batch axes is expanded first.
    """

    def merge_batch_axes(operand: Tensor) -> Tensor:
        """Return `operand` as (1, batch, rows, columns), or as one matrix if it is the constant weight."""
        if _count_matrices(operand) not in (1, _count_matrices(node.output)):
            operand = op.Expand(operand, (*node.output.shape[:-2], *operand.shape[-2:]))
        is_weight = operand == b and b.is_constant and _count_matrices(b) == 1
        return op.reshape(
            operand, operand.shape[-2:] if is_weight else (1, _count_matrices(operand), *operand.shape[-2:])
        )

    left, right = merge_batch_axes(a), merge_batch_axes(b)
    require((left, right) != (a, b), "the operands already have these shapes")
    return op.reshape(left @ right, node.output.shape)


@lowering(_matmul)
def matmul_with_whole_batches(op: Builder, a: Tensor, b: Tensor, node: Op) -> Tensor:
    """Expand both operands of MatMul to the batch shape of the output, so that neither broadcasts."""
    require(
        _count_matrices(a) != _count_matrices(b) and not b.is_constant,
        "no operand broadcasts, or the right operand is constant",
    )
    shapes = [(*node.output.shape[:-2], *operand.shape[-2:]) for operand in (a, b)]
    return op.MatMul(
        *[operand if operand.shape == shape else op.Expand(operand, shape) for operand, shape in zip((a, b), shapes)]
    )


@lowering(_matmul)
def matmul_per_head(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    """Replace a batched MatMul by the concatenation of one MatMul per index of a batch axis."""
    require(
        _count_matrices(a) and 1 < _count_matrices(b) <= _MAX_UNROLLED_MATRICES,
        f"needs 2 to {_MAX_UNROLLED_MATRICES} matrices on the right",
    )
    axis = next(axis for axis in range(-b.rank, -2) if b.dim(axis) > 1)

    def slice_batch(operand: Tensor, index: int) -> Tensor:
        return op.slice(operand, axis, index, index + 1) if operand.rank >= -axis and operand.dim(axis) > 1 else operand

    return op.concat([slice_batch(a, index) @ slice_batch(b, index) for index in range(b.dim(axis))], axis)


@lowering(_matmul)
def matmul_transposed(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    """Replace `A @ B` with a constant `A` by `(B.T @ A.T).T`, which has the constant on the right."""
    require(a.is_constant and not b.is_constant and min(a.rank, b.rank) >= 2, "needs a constant matrix on the left")
    return swap_last_axes(op, swap_last_axes(op, b) @ swap_last_axes(op, a))


@lowering((a @ const.w).named("node"))
def matmul_as_gemm(op: Builder, a: Tensor, w: Array, node: Op) -> Tensor:
    """Replace a MatMul by a constant matrix with a Gemm over the flattened rows."""
    require(w.ndim == 2 and a.is_float, "needs a float matrix")
    rows = op.reshape(a, (math.prod(a.shape[:-1]), len(w)))
    return op.reshape(op.Gemm(rows, w.T, np.zeros(w.shape[1]), transB=1), node.output.shape)


@lowering((a @ const.w).named("node"))
def matmul_as_conv(op: Builder, a: Tensor, w: Array, node: Op) -> Tensor:
    """Replace a MatMul by a constant matrix with a 1x1 Conv, moving the feature axis to the channels."""
    require(w.ndim == 2 and a.is_float and a.size, "needs a float matrix")
    row_count, kernel = math.prod(a.shape[:-1]), w.T[:, :, None, None]
    if row_count == 1:
        return op.reshape(op.Conv(op.reshape(a, (1, len(w), 1, 1)), kernel), node.output.shape)
    nchw = a if a.rank == 4 else op.reshape(a, (1, 1, row_count, len(w)))
    return op.reshape(op.move_axis(op.Conv(op.move_axis(nchw, -1, 1), kernel), 1, -1), node.output.shape)


@lowering((const.w @ b).named("node"))
def left_matmul_as_conv(op: Builder, w: Array, b: Tensor, node: Op) -> Tensor:
    """Replace `W @ b` with a constant `W` by a 1x1 Conv whose channels are the rows of `b`, without a Transpose."""
    require(w.ndim == 2 and b.is_float and b.size, "needs a float matrix")
    nchw = op.reshape(b, (_count_matrices(b), b.dim(-2), 1, b.dim(-1)))
    return op.reshape(op.Conv(nchw, w[:, :, None, None]), node.output.shape)


@lowering(_matmul)
def matmul_in_halves(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    """Split a MatMul in two along the largest of its row, inner and column dimensions."""
    require(min(a.rank, b.rank) >= 2, "an operand is a vector")
    row_count, inner_size, column_count = a.dim(-2), a.dim(-1), b.dim(-1)
    max_size = max(row_count, inner_size, column_count)
    require(max_size > _MAX_UNSPLIT_DIMENSION, f"no matrix dimension exceeds {_MAX_UNSPLIT_DIMENSION}")
    halves = (0, max_size // 2), (max_size // 2, max_size)
    if max_size == inner_size:
        return op.Add(*[op.slice(a, -1, *half) @ op.slice(b, -2, *half) for half in halves])
    if max_size == row_count:
        return op.concat([op.slice(a, -2, *half) @ b for half in halves], -2)
    return op.concat([a @ op.slice(b, -1, *half) for half in halves], -1)
