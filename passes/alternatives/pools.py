"""Alternatives that replace a large pool by a sequence of small pools."""

from passes.lowering.pooling.average import average_pool_in_two_steps
from passes.lowering.pooling.maximum import max_pool_as_cascade
from passes.shared.consumers import get_rewritable_consumers
from patterns import Builder, Op, Tensor, alternative, require, x
from patterns.ops import AveragePool, MaxPool


def _get_pool_radius(pool: Op) -> int:
    """Return the kernel radius of `pool` if it is a square, centered, stride-1 MaxPool, and otherwise 0."""
    if pool.type != "MaxPool" or len(pool.outputs) > 1 or not pool.pads:
        return 0
    radius: int = pool.pads[0]
    is_centered = pool.pads == (radius,) * 4 and pool.kernel_shape == (2 * radius + 1,) * 2
    return radius if is_centered and pool.strides == pool.dilations == (1, 1) else 0


@alternative(MaxPool(x).named("pool").where(_get_pool_radius))
def max_pools_in_series(op: Builder, x: Tensor, pool: Op) -> dict[Tensor, Tensor]:
    """Compute larger MaxPools of the same tensor from the output of a smaller one, which turns SPP into SPPF."""
    extra_radii = {
        other: _get_pool_radius(other) - _get_pool_radius(pool)
        for other in get_rewritable_consumers(x, pool)
        if other != pool
    }
    replacements = {
        other.output: op.MaxPool(pool.output, kernel_shape=[2 * extra + 1] * 2, pads=[extra] * 4)
        if extra
        else pool.output
        for other, extra in extra_radii.items()
        if extra >= 0
    }
    require(replacements, "no MaxPool of equal or larger size has the same input")
    return replacements


@alternative(MaxPool(x).named("pool"))
def cascade_max_pool(op: Builder, pool: Op) -> Tensor:
    """Replace a large MaxPool by a sequence of MaxPools with kernel sizes 2 and 3."""
    return max_pool_as_cascade.build(op, pool)


@alternative(AveragePool(x).named("pool"))
def cascade_average_pool(op: Builder, pool: Op) -> Tensor:
    """Split an AveragePool into two, of which the first averages small blocks, 2x2 where possible."""
    return average_pool_in_two_steps.build(op, pool)
