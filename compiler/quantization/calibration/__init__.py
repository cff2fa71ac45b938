"""Samples of real inputs, and the ranges that tensors take on them."""
