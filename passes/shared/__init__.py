"""Helpers that several rule packages use. This package defines no rules."""
