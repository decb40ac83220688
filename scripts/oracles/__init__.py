"""Slow, independent implementations that both the tests and the benchmarks compare with."""
