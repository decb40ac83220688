"""Rater models, agreement and the audit."""
