"""Dataflow analyses that rules query."""
