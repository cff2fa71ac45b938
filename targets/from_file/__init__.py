"""Targets that users define in TOML files."""
