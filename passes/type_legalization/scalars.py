"""Represents rank-0 tensors as vectors of one element."""

import onnx_ir as ir

from passes.shared.elementwise import ELEMENTWISE, get_data_operands
from patterns import Builder, Op, Tensor, any_of, const, require, rule, var, x
from patterns.ops import Clip, Gather
from patterns.semantics.schemas import REDUCTIONS, RESHAPES


def _is_variable_scalar(x: Tensor) -> bool:
    """Return whether `x` is a non-constant float32 tensor of rank 0."""
    return not x.is_constant and x.dtype == ir.DataType.FLOAT and x.dims == ()


def _reshape_to_vector(op: Builder, x: Tensor) -> Tensor:
    """Return the scalar `x` with shape [1], bypassing a reshaping operator that produces it."""
    squeeze = x.match_producer(*RESHAPES)
    return op.reshape(squeeze.input if squeeze else x, [1])


def _has_scalar_output(node: Op) -> bool:
    return _is_variable_scalar(node.output)


@rule(any_of(*REDUCTIONS)(x, ..., keepdims=0).where(_has_scalar_output).named("node"))
def reduce_to_vector(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Set keepdims=1 on a reduction to a scalar, and append a Reshape that rewritten consumers bypass."""
    require(x.rank, "the input is a scalar")
    return op.reshape(op.like(node, keepdims=1), ())


@rule(Gather(x, const.index).where(_has_scalar_output).named("node"))
def gather_to_vector(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Rewrite a Gather of a scalar to gather a one-element vector, followed by a Reshape."""
    return op.reshape(op.like(node, x, [node.indices]), ())


@rule(
    any_of(*ELEMENTWISE)(x, ...)
    .where(lambda node: any(map(_is_variable_scalar, get_data_operands(node))))
    .named("node")
)
def compute_scalars_as_vectors(op: Builder, node: Op) -> Tensor:
    """Reshape the scalar operands of an elementwise operator to one-element vectors."""
    operands = [
        _reshape_to_vector(op, operand) if _is_variable_scalar(operand) else operand
        for operand in get_data_operands(node)
    ]
    return op.reshape(op.like(node, *operands), node.output.shape)


@rule(Clip(x, var.low.default(None), var.high.default(None)))
def lower_computed_clip_bounds(op: Builder, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """Replace a Clip with a computed bound, which must be a scalar, by Max and Min with one-element tensors."""
    require(x.rank and any(bound and _is_variable_scalar(bound) for bound in (low, high)), "no bound is computed")
    require((low and high) or not x.value_range.may_be_infinite, "the Clip replaces infinities by finite values")
    for extremum, bound in ((op.Max, low), (op.Min, high)):
        if bound:
            x = extremum(x, bound if bound.is_constant else op.reshape(_reshape_to_vector(op, bound), [1] * x.rank))
    return x
