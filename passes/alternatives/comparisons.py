"""Alternatives without boolean tensors, for accelerators that write the result of a comparison as zeros and ones."""

import numpy as np
import onnx_ir as ir

from passes.shared.masks import (
    COMPARISON_OPS,
    DATA_MOVEMENT_OPS,
    LOGICAL_OPS,
    build_broadcastable_indicator,
    build_comparison_indicator,
    build_mask_for_data,
    complement_indicator,
    expand_to_shape,
)
from patterns import FINITE, Builder, Op, Tensor, alternative, any_of, require, var, y
from patterns.ops import Cast, MaxUnpool, Where

# For each operator that is not finite everywhere, the operand that must be restricted to a domain that includes 1.
_RESTRICTED_OPERANDS = {"Div": 1, "Log": 0, "Reciprocal": 0, "Sqrt": 0}


def _require_float_comparison(op: Builder) -> None:
    """Fail to match unless `op` has built a comparison. Other rules convert masks that have none."""
    require(any(node.op_type in COMPARISON_OPS for node in op.nodes), "the condition compares no floats")


@alternative(
    Cast(any_of(*COMPARISON_OPS, *LOGICAL_OPS, *DATA_MOVEMENT_OPS)(...).shared(), to=ir.DataType.FLOAT).named("cast"),
    offload_only=True,
)
def cast_each_comparison(op: Builder, cast: Op) -> Tensor:
    """Cast each comparison of a condition to float directly, and compute the logic as arithmetic."""
    condition = cast.input
    require(condition.dtype == ir.DataType.BOOL, "the operand is not boolean")
    is_direct = condition.has_one_consumer and condition.match_producer("Equal", "Greater", "Less")
    require(not is_direct, "the Cast is the only consumer of a comparison")
    indicator = build_broadcastable_indicator(op, condition, copy_comparisons=True)
    _require_float_comparison(op)
    return expand_to_shape(op, indicator, condition.shape)


def _build_selected_branch(op: Builder, branch: Tensor, is_selected: Tensor, is_discarded: Tensor) -> Tensor:
    """Return `branch` where `is_selected` is 1, and 0 where `is_discarded` is 1.

    A guarded function, such as a quotient, reads 1 where it is discarded, so that it is finite there.
    """
    function = branch.match_producer(*_RESTRICTED_OPERANDS)
    if function and not branch.value_range.is_finite:
        operands, index = function.inputs, _RESTRICTED_OPERANDS[function.type]
        require(all(each.value_range.is_finite for each in operands), f"an operand of {function} may not be finite")
        operands[index] = operands[index] * is_selected + is_discarded
        return op.like(function, *operands) * is_selected
    require(branch.value_range.is_finite, f"{branch.name} may not be finite, and multiplying it by 0 would give NaN")
    return is_selected * branch if branch.is_constant else branch * is_selected


@alternative(Where(var.condition, var.if_true, var.if_false).named("where"), offload_only=True)
def select_by_comparison_arithmetic(
    op: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor, where: Op
) -> Tensor:
    """Replace a Where on comparisons of floats by products with their results, as in a guarded division."""
    mask = build_mask_for_data(op, condition, max(if_true, if_false, key=lambda each: each.size), copy_comparisons=True)
    _require_float_comparison(op)
    complement = complement_indicator(mask)
    terms = [
        _build_selected_branch(op, branch, is_selected, is_discarded)
        for branch, is_selected, is_discarded in ((if_true, mask, complement), (if_false, complement, mask))
        if not branch.is_constant or branch.array.any()
    ]
    require(terms, "both branches are zero")
    return expand_to_shape(op, sum(terms[1:], terms[0]), where.output.shape)


@alternative(MaxUnpool(y, var.indices, ...).named("unpool"), offload_only=True, requires={"y": FINITE})
def unpool_by_comparison(op: Builder, y: Tensor, indices: Tensor, unpool: Op) -> Tensor:
    """Replace a MaxUnpool by a product with a mask of the first maximum of each window, so that no indices are used."""
    pool = indices.match_producer("MaxPool")
    require(pool and not pool.storage_order, "the indices are not the row-major indices of a MaxPool")
    assert pool is not None
    data, kernel = pool.input, pool.kernel_shape
    require(data.dtype == y.dtype == ir.DataType.FLOAT and data.rank == 4, "needs NCHW float32 tensors")
    require(data.value_range.is_finite, f"{data.name} may not be finite")
    is_tiled = data.shape[2:] == tuple(size * extent for size, extent in zip(pool.output.shape[2:], kernel))
    is_disjoint = pool.strides == kernel and pool.dilations == (1, 1) and not any(pool.pads)
    require(is_tiled and is_disjoint, "the windows do not tile the input")
    require(unpool.output.shape == data.shape and y.shape == indices.shape, "the shapes differ from the MaxPool's")

    def repeat_in_windows(tensor: Tensor) -> Tensor:
        scales = np.array([1, 1, *kernel], np.float32)
        return op.Resize(tensor, scales=scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    priorities = np.tile(np.arange(np.prod(kernel), 0, -1).reshape(kernel), (1, 1, *pool.output.shape[2:]))
    scores = build_comparison_indicator(op, "Equal", data, repeat_in_windows(pool.output)) * priorities
    best_scores = op.MaxPool(scores, kernel_shape=kernel, strides=kernel)
    return repeat_in_windows(y) * build_comparison_indicator(op, "Equal", scores, repeat_in_windows(best_scores))
