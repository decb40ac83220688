"""Clinical measures of voice quality."""
