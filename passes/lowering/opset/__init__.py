"""Lowerings of operators and attributes that older opsets do not have."""
