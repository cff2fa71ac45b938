"""Fuzzers for random graphs and damaged files. Graph generation and the oracle do not use the compiler."""
