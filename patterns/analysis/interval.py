"""`ValueRange`, and interval arithmetic on it with the IEEE 754 rules for infinities and NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

_MAX_EXACT_INTEGER = 2.0**53  # of the float64 bounds
_ROUNDED_FLOATS = frozenset([ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE])


@dataclass(frozen=True, slots=True)
class ValueRange:
    """The values that a tensor can hold. Every element other than NaN is in `[lower, upper]`.

    An infinite bound means that the tensor may hold that infinity. Booleans count as 0 and 1.
    """

    lower: float
    upper: float
    may_be_nan: bool = False

    @property
    def may_be_infinite(self) -> bool:
        return self.lower == -math.inf or self.upper == math.inf

    @property
    def is_finite(self) -> bool:
        """Whether every element is neither infinite nor NaN."""
        return not (self.may_be_nan or self.may_be_infinite)

    @property
    def magnitude(self) -> float:
        """The upper bound of the absolute values."""
        return max(-self.lower, self.upper)

    def __contains__(self, number: float) -> bool:
        return self.may_be_nan if math.isnan(number) else self.lower <= number <= self.upper

    def __neg__(self) -> ValueRange:
        return ValueRange(-self.upper, -self.lower, self.may_be_nan)

    def __abs__(self) -> ValueRange:
        return ValueRange(max(self.lower, -self.upper, 0.0), self.magnitude, self.may_be_nan)

    def __add__(self, other: ValueRange) -> ValueRange:
        cancels = (math.inf in self and -math.inf in other) or (-math.inf in self and math.inf in other)
        lower, upper = self.lower + other.lower, self.upper + other.upper
        return ValueRange(
            -math.inf if math.isnan(lower) else lower,
            math.inf if math.isnan(upper) else upper,
            self.may_be_nan or other.may_be_nan or cancels,
        )

    def __sub__(self, other: ValueRange) -> ValueRange:
        return self + -other

    def __mul__(self, other: ValueRange) -> ValueRange:
        undefined = (0 in self and other.may_be_infinite) or (0 in other and self.may_be_infinite)
        corners = [a * b if a and b else 0.0 for a in (self.lower, self.upper) for b in (other.lower, other.upper)]
        return ValueRange(min(corners), max(corners), self.may_be_nan or other.may_be_nan or undefined)

    def __truediv__(self, other: ValueRange) -> ValueRange:
        undefined = (0 in self and 0 in other) or (self.may_be_infinite and other.may_be_infinite)
        may_be_nan = self.may_be_nan or other.may_be_nan or undefined
        if 0 in other or undefined:  # a zero divisor may have either sign
            return ValueRange(-math.inf, math.inf, may_be_nan)
        corners = [a / b for a in (self.lower, self.upper) for b in (other.lower, other.upper)]
        return ValueRange(min(corners), max(corners), may_be_nan)

    def add_relative_error(self, relative_error: float) -> ValueRange:
        """Return the range with each bound moved outward by `relative_error` times its magnitude."""
        lower = self.lower * (1 + relative_error if self.lower < 0 else max(1 - relative_error, math.ulp(0)))
        upper = self.upper * (1 + relative_error if self.upper > 0 else max(1 - relative_error, math.ulp(0)))
        return ValueRange(lower, upper, self.may_be_nan)

    def round_to(self, dtype: ir.DataType | None) -> ValueRange:
        """Return the range of these real values once stored as `dtype`: floats overflow, and integers wrap around."""
        if dtype in _ROUNDED_FLOATS:
            with np.errstate(over="ignore"):
                lower, upper = np.array([self.lower, self.upper]).astype(dtype.numpy()).tolist()
            return ValueRange(lower, upper, self.may_be_nan)
        limits = get_type_range(dtype)
        fits = limits.lower <= self.lower and self.upper <= limits.upper and self.magnitude < _MAX_EXACT_INTEGER
        if limits.may_be_nan or self.may_be_nan or not fits:
            return limits
        return ValueRange(float(math.trunc(self.lower)), float(math.trunc(self.upper)))


UNKNOWN = ValueRange(-math.inf, math.inf, may_be_nan=True)


@cache
def get_type_range(dtype: ir.DataType | None) -> ValueRange:
    """Return the range of every value of `dtype`."""
    if dtype == ir.DataType.BOOL:
        return ValueRange(0.0, 1.0)
    return ValueRange(float(dtype.min), float(dtype.max)) if dtype and dtype.is_integer() else UNKNOWN


def create_singleton_range(number: float) -> ValueRange:
    """Return the range that holds only `number`."""
    return UNKNOWN if math.isnan(number) else ValueRange(float(number), float(number))


def measure_array(array: NDArray[Any]) -> ValueRange:
    """Return the tightest range of the elements of `array`."""
    if array.dtype.kind in "OSUc":
        return UNKNOWN
    if not array.size:
        return create_singleton_range(0)
    numbers = array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
    lower, upper = float(numbers.min()), float(numbers.max())
    if not math.isnan(lower):
        return ValueRange(lower, upper)
    others = measure_array(numbers[~np.isnan(numbers)])
    return ValueRange(others.lower, others.upper, may_be_nan=True)


def join_ranges(ranges: Iterable[ValueRange]) -> ValueRange:
    """Return the smallest range that contains all of `ranges`."""
    lowers, uppers, nans = zip(
        *((value_range.lower, value_range.upper, value_range.may_be_nan) for value_range in ranges)
    )
    return ValueRange(min(lowers), max(uppers), any(nans))
