"""Ratings, manifests, tables, audio and annotations: all parsing and file formats."""
