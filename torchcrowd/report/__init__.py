"""From results to plots and HTML."""
