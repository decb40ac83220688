"""The experiments of the source papers, each a command."""
