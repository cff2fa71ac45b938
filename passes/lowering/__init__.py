"""Lowerings: rules that replace a node which the target does not support by an equivalent subgraph."""
