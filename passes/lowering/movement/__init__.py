"""Lowerings of data movement operators: slicing, concatenation, tiling, padding and transposition."""
