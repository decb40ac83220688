"""The operators of the formula language, by family."""
