"""Lowerings of Resize, for every mode, scale and coordinate transformation."""
