"""Legalization: selects lowerings and alternatives for a target by cost."""
