"""Target-independent simplification rules."""
