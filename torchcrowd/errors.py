"""The error that bad input raises, and help for wording it."""

from collections.abc import Iterable


class InputError(ValueError):
    """Something is wrong with the user's files or flags. The message names the place and the remedy."""


def listing(names: Iterable[object], most: int = 10) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
