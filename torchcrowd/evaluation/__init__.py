"""Folds and metrics."""
