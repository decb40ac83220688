"""The flags and config keys of each command. Nothing here imports a numerical library."""
