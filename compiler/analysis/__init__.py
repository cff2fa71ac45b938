"""Suggestions for a compiled model: how to offload its host nodes, and what retraining would save."""
