"""Lowerings of pools that reduce the spatial axes entirely."""

from passes.shared.window import pad_with_zeros
from patterns import Builder, Op, Tensor, any_of, lowering, require, x
from patterns.ops import GlobalAveragePool

_REDUCTION_OPS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_MAX_UNHALVED_SIZE = 8


@lowering(any_of("AveragePool", "MaxPool")(x).named("pool"))
def whole_plane_pool_as_global(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace an unpadded pool whose kernel equals the spatial shape by a global pool."""
    require(
        pool.kernel_shape == x.shape[2:] and pool.pads and not any(pool.pads),
        "the kernel differs from the spatial shape, or the pool is padded",
    )
    return op.emit(f"Global{pool.type}", [x], {})[0]


@lowering(any_of(*_REDUCTION_OPS)(x).named("pool"))
def global_pool_as_reduction(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace a global pool by ReduceMean or ReduceMax over the spatial axes."""
    require(x.rank > 2, "the input has no spatial axes")
    return op.emit(_REDUCTION_OPS[pool.type], [x, list(range(2, x.rank))], {})[0]


@lowering(GlobalAveragePool(x))
def global_average_pool_of_halved_plane(op: Builder, x: Tensor) -> Tensor:
    """Insert a 2x2 AveragePool before a GlobalAveragePool.

    An odd size is padded with zeros, and a Mul corrects the mean.
    """
    require(
        x.rank == 4 and min(x.shape[2:]) > _MAX_UNHALVED_SIZE,
        f"needs NCHW with height and width above {_MAX_UNHALVED_SIZE}",
    )
    padded = pad_with_zeros(op, x, [0, 0], [size % 2 for size in x.shape[2:]])
    y = op.GlobalAveragePool(op.AveragePool(padded, kernel_shape=[2, 2], strides=[2, 2]))
    return y if padded == x else y * (padded.size / x.size)
