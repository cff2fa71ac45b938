"""Lowerings of matrix products, and of operators that decompose into them."""
