"""Selects the rewrites and bit widths that give the most accuracy for their latency."""
