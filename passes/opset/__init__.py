"""Conversion of a canonicalized model to a given opset."""
