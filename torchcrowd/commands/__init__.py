"""A thin module for each command: read, call, write."""
