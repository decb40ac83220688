"""The multi-annotator Gaussian process."""
