"""The input pixels and weights of each output of a resize along one axis.

Pixel j covers the interval from j to j + 1. The order of operations matches ONNX Runtime and PyTorch, because uint8
results depend on the last bit.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from passes.lowering.resize.arithmetic import NUMPY, Backend, Operand
from patterns import Array

TAP_GROUP_COUNT = 8


class Filter(NamedTuple):
    """An interpolation filter: triangular if `cubic_coeff_a` is None, and otherwise Keys' cubic."""

    cubic_coeff_a: float | None

    @property
    def radius(self) -> int:
        return 1 if self.cubic_coeff_a is None else 2

    def evaluate(self, op: Backend, offset: Operand) -> Operand:
        """Return the filter weight at `offset` pixels from its center."""
        t, a = op.Abs(offset), self.cubic_coeff_a
        if a is None:
            return op.Max(1 - t, 0)
        outer = op.Where(op.Less(t, 2), (((t - 5) * t + 8) * t - 4) * a, 0)
        return op.Where(op.Less(t, 1), (t * (a + 2) - (a + 3)) * t * t + 1, outer)


class Taps(NamedTuple):
    """One row of taps per output, not clamped to the input. Positions from `end` on are padding with weight 0."""

    positions: Operand
    weights: Operand
    end: Operand


class Windows(NamedTuple):
    """One row of input pixels per output. Padding taps have weight 0 and repeat the first or last pixel of the row."""

    pixels: Operand
    weights: Operand

    def to_matrix(self, input_size: int) -> Array:
        """Return the weights as a dense matrix [outputs, input_size]."""
        matrix = np.zeros((len(self.pixels), input_size), self.weights.dtype)
        np.add.at(matrix, (np.arange(len(matrix))[:, None], self.pixels.astype(np.int64)), self.weights)
        return matrix

    def distribute_padding_weights(self, op: Backend) -> Windows:
        """Return windows in which repeats of a pixel divide its weight equally, so that inf * 0 cannot give NaN."""
        weights = self.weights
        for end in (0, -1):
            is_repeated = op.Equal(self.pixels, op.Gather(self.pixels, [end], axis=1))
            count = sum_rows(op, op.Where(is_repeated, 1, self.pixels * 0))
            weights = op.Where(is_repeated, sum_rows(op, op.Where(is_repeated, weights, 0)) / count, weights)
        return self._replace(weights=weights)

    def to_fixed_point(self, op: Backend, unit: Operand) -> Windows:
        """Return windows with the weights multiplied by `unit` and rounded, with ties away from zero."""
        scaled = op.Abs(self.weights * unit)
        floor = op.Floor(scaled)
        return self._replace(weights=op.Sign(self.weights) * op.Where(op.Less(scaled - floor, 0.5), floor, floor + 1))


def sum_rows(op: Backend, table: Operand) -> Operand:
    """Return the sum of each row of `table`, added from left to right, which ReduceSum does not guarantee."""
    return op.Gather(op.CumSum(table, 1), [-1], axis=1)


def build_index_column(op: Backend, output_size: Operand) -> Operand:
    """Return the column vector 0, 1, ..., `output_size - 1`."""
    return op.Unsqueeze(op.Range(0, output_size, 1), [1])


def compute_filter_taps(op: Backend, kernel: Filter, centers: Operand, stretch: Operand, support: Operand) -> Taps:
    """Return the taps of `kernel`, widened by `stretch`, at the pixels within `support` of each of `centers`."""
    start, end = op.Floor(centers - support + 0.5), op.Floor(centers + support + 0.5)
    tap_count = op.ReduceMax(end - start, keepdims=0)
    positions = start + op.Range(0, tap_count if op is NUMPY else op.Max(tap_count, TAP_GROUP_COUNT), 1)
    weights = kernel.evaluate(op, (positions - centers + 0.5) * (1 / stretch))
    return Taps(positions, op.Where(op.Less(positions, end), weights, 0), end)


def clamp_taps(op: Backend, taps: Taps, input_size: Operand, *, exclude_outside: bool) -> tuple[Windows, Operand]:
    """Return `taps` restricted to `input_size` pixels, and the divisor that normalizes each row.

    Taps outside the input are dropped if `exclude_outside`, and otherwise added to the edge pixel.
    """
    positions, weights, end = taps
    pixels = op.Max(op.Min(positions, op.Min(end, input_size) - 1), 0)
    clamped_weights = op.Where(op.Equal(pixels, positions), weights, 0)
    total = sum_rows(op, clamped_weights if exclude_outside else weights)
    if not exclude_outside:
        for edge, is_outside in ((0, op.Less(positions, 0)), (input_size - 1, op.Less(input_size - 1, positions))):
            at_edge = op.Equal(positions, edge)
            edge_weights = op.Concat(op.Where(at_edge, clamped_weights, 0), op.Where(is_outside, weights, 0), axis=1)
            clamped_weights = op.Where(at_edge, sum_rows(op, edge_weights), clamped_weights)
    return Windows(pixels, clamped_weights), op.Where(op.Equal(total, 0), 1, total)
