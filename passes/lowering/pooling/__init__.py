"""Lowerings of pooling operators to other windows or other operators."""
