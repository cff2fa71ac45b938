"""Lowerings of Softmax, LogSoftmax and Hardmax to another axis, or to reductions and arithmetic."""

from passes.opset.schema_changes import FLATTENING_OPS
from passes.shared.shapes import collapse_around_axis
from patterns import Builder, Op, Tensor, any_of, lowering, require, x
from patterns.ops import LogSoftmax, Softmax


@lowering(any_of(*FLATTENING_OPS)(x).named("node"))
def softmax_on_last_axis(op: Builder, x: Tensor, node: Op) -> Tensor:
    """Transpose the axis of a Softmax, LogSoftmax or Hardmax to the last position, and the result back."""
    require(node.axis != x.rank - 1, "the axis is already the last one")
    return op.move_axis(op.like(node, op.move_axis(x, node.axis, -1), axis=-1), -1, node.axis)


@lowering(Softmax(x).named("softmax"))
def softmax_in_rank_4(op: Builder, x: Tensor, softmax: Op) -> Tensor:
    """Apply Softmax along the height of a rank-4 view, or along its width if the inner size is 1."""
    require(
        x.size and (x.rank != 4 or softmax.axis < 2),
        "the axis is already a spatial axis of an NCHW tensor, or the input is empty",
    )
    outer_size, axis_size, inner_size = collapse_around_axis(x.shape, softmax.axis)
    shape, axis = ((1, 1, outer_size, axis_size), 3) if inner_size == 1 else ((1, outer_size, axis_size, inner_size), 2)
    return op.reshape(op.Softmax(op.reshape(x, shape), axis=axis), x.shape)


@lowering(Softmax(x).named("softmax"))
def softmax_on_channel_axis(op: Builder, x: Tensor, softmax: Op) -> Tensor:
    """Transpose the axis of a rank-4 Softmax to the channel position, and the result back."""
    require(x.rank == 4 and softmax.axis != 1, "the rank is not 4, or the axis is already the channel axis")
    return op.move_axis(op.Softmax(op.move_axis(x, softmax.axis, 1), axis=1), 1, softmax.axis)


@lowering(Softmax(x).named("softmax"))
def softmax_written_out(op: Builder, x: Tensor, softmax: Op) -> Tensor:
    """Replace Softmax by `exp(x - max(x)) / sum(exp(x - max(x)))`."""
    exponentials = op.Exp(x - op.ReduceMax(x, [softmax.axis]))
    return exponentials / op.ReduceSum(exponentials, [softmax.axis])


@lowering(Softmax(x).named("softmax"), approximate=True)
def softmax_without_maximum(op: Builder, x: Tensor, softmax: Op) -> Tensor:
    """Replace Softmax by `exp(x) / sum(exp(x))`, which overflows for large inputs."""
    exponentials = op.Exp(x)
    return exponentials / op.ReduceSum(exponentials, [softmax.axis])


@lowering(LogSoftmax(x).named("softmax"))
def log_softmax_written_out(op: Builder, x: Tensor, softmax: Op) -> Tensor:
    """Replace LogSoftmax by `x - max(x) - log(sum(exp(x - max(x))))`.

    `Log(Softmax(x))` would be infinite where the Softmax underflows.
    """
    shifted = x - op.ReduceMax(x, [softmax.axis])
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), [softmax.axis]))
