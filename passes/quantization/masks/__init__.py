"""Rewrites attention masks into supported operators that do not enlarge the quantization range of the scores."""
