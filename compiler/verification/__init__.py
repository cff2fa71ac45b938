"""Checks a compiled model against its source, and finds the rule that causes a mismatch."""
