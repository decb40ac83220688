"""Training a grader, scoring and explaining it, and using it on new items."""
