"""Alternatives: equivalent subgraphs, among which the target's cost model selects."""
