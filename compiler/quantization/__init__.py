"""Calibration, simulation of integer arithmetic, and mixed-precision selection."""
