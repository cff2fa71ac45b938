"""Arithmetic on shapes, sizes and permutations."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from patterns import Builder, Tensor


def collapse_around_axis(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """Return the product of the sizes in `shape` before `axis`, the size of `axis`, and the product after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def replace_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    """Return `shape` with the entry at the non-negative `axis` set to `size`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def pad_to_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return `shape` with ones prepended up to `rank`, as in broadcasting."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def invert_permutation(perm: Sequence[int]) -> list[int]:
    """Return the inverse of the permutation `perm`."""
    return sorted(range(len(perm)), key=perm.__getitem__)


def get_part_bounds(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """Return the start and end offsets of consecutive segments that have the given `sizes`."""
    return list(pairwise(accumulate(sizes, initial=0)))


def find_smallest_factor(number: int) -> int:
    """Return the smallest prime factor of `number`, or `number` if it is below 2."""
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)


def build_axis_size(op: Builder, x: Tensor, axis: int) -> Tensor:
    """Return the size of `x` along `axis` as an int64 scalar, which is constant if the size is static."""
    size = x.dims[axis]
    return op.constant(np.int64(size)) if isinstance(size, int) else op.Gather(op.Shape(x), axis)


def can_broadcast_to(shape: tuple[int, ...], x: Tensor) -> bool:
    """Return whether broadcasting `x` against `shape` leaves the shape of `x` unchanged."""
    return not shape or (len(shape) <= x.rank and all(size in (1, dim) for size, dim in zip(shape[::-1], x.dims[::-1])))
