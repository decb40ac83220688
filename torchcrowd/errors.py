"""The errors and warnings that users meet, and help for wording them."""

from collections.abc import Callable, Iterable

Say = Callable[[str], None]
"""Takes a note or a warning for the user."""


class Finding(str):
    """A note that is part of a run's result, and is shown with it."""


class Detail(str):
    """A note for the report, which the terminal shows only if the run fails."""


class InputError(ValueError):
    """Something is wrong with the user's files or flags.

    The message names the place and the remedy.
    """


class DeviceWarning(UserWarning):
    """Work went to a slower device or kernel than it could have. The message says why."""


def plain_notes(notes: Iterable[str]) -> list[str]:
    """Those that a user should read, beside the result."""
    return [note for note in notes if not isinstance(note, Finding | Detail)]


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def listing(names: Iterable[object], most: int = 10) -> str:
    """The first few names, and a count of the rest if there are several."""
    names = list(names)
    if len(names) > most + 1:
        names[most - 1 :] = [f"{names[most - 1]} and {len(names) - most} more"]
    return ", ".join(map(str, names))


def length_of(seconds: float) -> str:
    """`2.5 seconds` or `12.0 minutes`."""
    return f"{seconds:.1f} seconds" if seconds < 60 else f"{seconds / 60:,.1f} minutes"


def number_of(count: float, many: str, one: str = "") -> str:
    """`3 items` or `1 item`. Give the words for `one` unless they only lack the last letter."""
    return f"1 {one or many[:-1]}" if count == 1 else f"{count:,} {many}"
