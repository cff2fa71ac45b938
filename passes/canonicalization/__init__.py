"""Canonicalization: opset upgrade, shape inference, constant folding and common subexpression elimination."""
