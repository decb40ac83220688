"""Folds, predictions and metrics."""
