"""Lowerings of normalizations to each other, or to reductions and arithmetic."""
