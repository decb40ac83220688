"""Genetic programming over the formula language."""
