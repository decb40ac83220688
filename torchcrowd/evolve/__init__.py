"""Evolutionary search for feature subsets, ensembles and formulas."""
