"""Predictors, their solvers, and the estimators over them."""
