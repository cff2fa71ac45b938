"""Replaces control flow, sequences, runtime-specific operators and quantized operators by standard tensor operators."""
