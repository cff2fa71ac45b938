"""Lowerings of reductions, and of operators that decompose into them."""
