"""Alternative that applies a Softmax to the same rows in another shape."""

from patterns import Builder, Op, Tensor, alternative, require, x
from patterns.ops import Softmax


@alternative(Softmax(x).named("softmax"))
def softmax_of_one_plane(op: Builder, x: Tensor, softmax: Op) -> Tensor:
    """Merge the leading axes of a Softmax into the height, for accelerators that have a fixed cost per channel."""
    require(x.rank > 2 and softmax.axis == x.rank - 1, "needs the last axis of a tensor of rank 3 or more")
    require(x.size and x.dim(-3) > x.dim(-2), "the channel count does not exceed the height")
    return op.reshape(op.Softmax(op.reshape(x, (1, 1, x.size // x.dim(-1), x.dim(-1))), axis=3), x.shape)
