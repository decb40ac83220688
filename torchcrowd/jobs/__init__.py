"""One module per command: read, compute, write the run folder."""
