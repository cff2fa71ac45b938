"""Lowerings of the operators that sample at computed coordinates: GridSample, AffineGrid and DeformConv."""
