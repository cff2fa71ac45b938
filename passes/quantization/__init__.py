"""Rewrites that keep the float function and reduce the quantization error."""
