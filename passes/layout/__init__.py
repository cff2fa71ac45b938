"""Layout assignment: maps tokens to the pixels of NCHW tensors and replaces data movement by index arithmetic.

A pixel is one (N, H, W) position with all of its channels. A pixel index is its row-major position.
"""
