"""Measures how the quantization of each tensor affects the outputs of a model."""
