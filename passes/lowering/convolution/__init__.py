"""Lowerings that change the window, rank or channel count of a Conv or ConvTranspose."""
