"""The columns of a table that say which part of a recording a row is: its span, channel and
frequency box.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from torchcrowd.data.cells import Table
from torchcrowd.data.paths import RECORDING_SUFFIXES
from torchcrowd.errors import InputError, listing

BOX_COLUMNS = ["low_hz", "high_hz"]
_LOW_NAMES = (BOX_COLUMNS[0], "lowfreq", "lowfreq(hz)", "lowfreqhz", "lowfrequency", "freqlow")
_HIGH_NAMES = (
    BOX_COLUMNS[1],
    "highfreq",
    "highfreq(hz)",
    "highfreqhz",
    "highfrequency",
    "freqhigh",
)
_CHANNEL_NAMES = (
    "channel",
    "chan",
    "channelnumber",
    "channelno",
    "channelindex",
    "channelid",
    "audiochannel",
)
_CHANNEL_FROM_0 = "channel_from_0"
_MIXES = ("", "na", "nan", "mix", "both", "-1", "-1.0")
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}

_ROLES = {
    "start": ("start", "begin", "onset", "beg", "tmin", "xmin"),
    "end": ("end", "stop", "finish", "tmax", "xmax"),
    "offset": ("offset",),  # the end beside an onset, but the start beside a duration
    "duration": ("duration", "dur", "length"),
}
_UNITS = {
    "s": ("", "s", "sec", "secs", "second", "seconds"),
    "samples": ("sample", "samples", "samp"),
    "ms": ("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"),
    "us": ("us", "microseconds"),
    "min": ("min", "mins", "minute", "minutes"),
}
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "min": 1 / 60}
_HEADING = re.compile(
    "(?P<prefix>segment|seg|span|event|call|time|t|sample)??"
    f"(?P<word>{'|'.join(word for words in _ROLES.values() for word in words)})"
    "(?:time|timestamp)?(?:in)?(?P<unit>[a-z]*)"
)
# 1:02.5, 00:01:02,500 as in subtitles, and pandas' "0 days 00:01:02.5".
_CLOCK = r"(?:([0-9]+) days? ?)?(?:(?:([0-9]+):)?([0-9]+):([0-9]+(?:[.,][0-9]*)?))?"
_DURATION_TOLERANCE = 0.02  # seconds


@dataclass(frozen=True)
class Times:
    """Seconds: both NaN for a whole file, the end NaN for "to the end". `roles` says what each
    column gave.
    """

    starts: np.ndarray
    ends: np.ndarray
    roles: dict[str, str]


@dataclass(frozen=True)
class _TimeColumn:
    name: str
    unit: str
    stated: bool


def read_times(
    table: Table,
    rates: Callable[[], np.ndarray] | None = None,
    *,
    points: bool = False,
) -> Times:
    """`rates` gives each row's sample rate, and is called only for times in samples.

    With `points`, a span may end where it starts.
    """
    columns = _span_columns(table)
    if not columns:
        return Times(np.full(len(table), np.nan), np.full(len(table), np.nan), {})
    refuse_thousands(table, [c.name for c in columns.values() if c.unit not in ("s", "min")])
    seconds = {role: _seconds(table, column, rates) for role, column in columns.items()}
    starts = seconds["start"]
    ends = seconds["end"] if "end" in seconds else np.nan_to_num(starts) + seconds["duration"]
    if (
        len(seconds) == 3
        and (np.abs(ends - starts - seconds["duration"]) > _DURATION_TOLERANCE).any()
    ):
        start, offset, duration = (columns[role].name for role in ("start", "end", "duration"))
        raise InputError(
            f"{table}: {offset} is not {start} plus {duration}, so either could place the span. "
            f"Pass --rename '{{{offset}: end}}', or set the wrong one aside, as in --rename "
            f"'{{{start}: other}}'."
        )
    if "end" not in seconds:  # NeMo leaves out an offset of 0
        starts = np.where(np.isnan(starts) & ~np.isnan(ends), 0.0, starts)
    backward = ends < starts if points else ends <= starts
    if len(wrong := np.flatnonzero((starts < 0) | backward | (np.isnan(starts) & (ends > 0)))):
        raise InputError(
            f"{table.place(wrong[0])}: the span from {starts[wrong[0]]:g} to {ends[wrong[0]]:g} s "
            f"is impossible. Give 0 <= start < end in rows {listing(table.rows[wrong])}."
        )
    return Times(
        starts, ends, {column.name: f"{role} in {column.unit}" for role, column in columns.items()}
    )


def names_times(headings: Iterable[str]) -> bool:
    return len(_time_columns(headings)) > 1


def refuse_headerless(table: Table) -> None:
    """For a table whose columns were not found: a time or a recording is no heading."""
    for heading in table.columns:
        if re.search(r"^[0-9]+$|[0-9][.,:][0-9]", heading) or heading.endswith(RECORDING_SUFFIXES):
            raise InputError(
                f"{table}: the first row ({listing(table.columns)}) is data, and this format is "
                "not read without a header. Save it as a table whose first row names the columns, "
                "such as start, end (or duration) and label."
            )


def read_channels(table: Table) -> tuple[list[int | None], dict[str, str]]:
    """Each row's channel from 0, or None for the mix; and the column's role.

    Words like `phone` are not read.
    """
    column = table.find([_CHANNEL_FROM_0, *_CHANNEL_NAMES])
    first = 0 if table.find([_CHANNEL_FROM_0]) else 1
    cells = [] if column is None else table.text(column).str.lower().tolist()
    channels = {cell: _channel(cell, first) for cell in cells if cell not in _MIXES}
    if column is None or set(channels.values()) <= {None}:
        return [None] * len(table), {}
    if odd := [cell for cell, channel in channels.items() if channel in (None, -1)]:
        raise InputError(
            f"{table.place(cells.index(odd[0]), column)}: '{odd[0]}' is not a channel. Write 1, 2 "
            "and so on, or leave it blank for the mix. If the column counts from 0, change its "
            f"heading to {_CHANNEL_FROM_0}; if all tables of this run do, pass "
            f"--rename '{{{column}: {_CHANNEL_FROM_0}}}'. If it is no channel, rename it to other."
        )
    return list(map(channels.get, cells)), {column: f"channel from {first}"}


def read_boxes(table: Table) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
    """Each row's lowest and highest frequency in Hz, NaN for no limit; and the columns' roles."""
    columns = [table.find(_LOW_NAMES), table.find(_HIGH_NAMES)]
    roles = {column: role for column, role in zip(columns, BOX_COLUMNS, strict=True) if column}
    refuse_thousands(table, roles, digits=2)  # Raven writes 250.125 Hz
    lows, highs = map(table.numbers_or_nan, columns)
    if len(wrong := np.flatnonzero((lows < 0) | (highs <= np.nan_to_num(lows)))):
        raise InputError(
            f"{table.place(wrong[0])}: the band from {lows[wrong[0]]:g} to {highs[wrong[0]]:g} Hz "
            f"is impossible. Give 0 <= low < high in rows {listing(table.rows[wrong])}."
        )
    return np.where(lows > 0, lows, np.nan), highs, roles


def refuse_thousands(table: Table, columns: Iterable[str], digits: int = 3) -> None:
    """In a small unit, 1.050 may well be 1050, as much of Europe writes it. A float is clear."""
    floats = [field.name for field in table.cells.schema if field.type in ("f4", "f8")]
    texts = [table.text(name) for name in columns if name not in floats]
    dotted = [cell for cells in texts for cell in cells if "." in cell]
    grouped = re.compile(rf"(?!0)[0-9]{{1,{digits}}}(\.[0-9]{{3}})+(,[0-9]*)?")
    unclear = dotted and all(map(grouped.fullmatch, dotted))
    if unclear and table.options.decimal == "auto":
        raise InputError(
            f"{table}: the point in {dotted[0]} may separate decimals or thousands. "
            "Pass --decimal point for decimals, or --decimal comma for thousands."
        )


def _span_columns(table: Table) -> dict[str, _TimeColumn]:
    """A start with an end or a duration, or nothing.

    An `offset` that serves as the end brings a duration to check.
    """
    found = _time_columns(table.columns)
    if "start" in found and "end" in found:
        columns = {"start": found["start"], "end": found["end"]}
    elif "offset" in found and "start" in found:
        columns = {role.replace("offset", "end"): column for role, column in found.items()}
    elif start := found.get("start") or found.get("offset"):
        columns = {"start": start} | {
            role: found[role] for role in ("end", "duration") if role in found
        }
        if "end" in columns:
            columns.pop("duration", None)
    else:
        # A lone duration is the file's length.
        columns = {role: found[role] for role in ["end"] if role in found}
    if len(columns) == 1:
        (lone,) = columns.values()
        raise InputError(
            f"{table}: there is a column {lone.name}, but spans need both start and end, or a "
            "duration. Name the other, as in --rename '{its_name: end}', or pass --rename "
            f"'{{{lone.name}: other}}' for whole files."
        )
    bare = [column for column in columns.values() if not column.stated]
    if bare and (odd := [column for column in columns.values() if column.unit != "s"]):
        raise InputError(
            f"{table}: {odd[0].name} is in {odd[0].unit}, but {bare[0].name} has no unit. Give it "
            f"one, as in --rename '{{{bare[0].name}: {bare[0].name}_{odd[0].unit}}}' or _s."
        )
    return columns


def _time_columns(headings: Iterable[str]) -> dict[str, _TimeColumn]:
    """For each role, the column with the plainest name and unit."""
    ranked = []
    for name in headings:
        if not (match := _HEADING.fullmatch(re.sub(r"[\W_]", "", name.casefold()))):
            continue
        spelled = match["unit"] or ("samples" if match["prefix"] == "sample" else "")
        role = next(role for role, words in _ROLES.items() if match["word"] in words)
        for unit_rank, (unit, spellings) in enumerate(_UNITS.items()):
            if spelled in spellings:
                rank = (
                    unit_rank,
                    bool(match["prefix"]),
                    _ROLES[role].index(match["word"]),
                    len(name),
                )
                ranked.append((rank, role, _TimeColumn(name, unit, bool(spelled))))
    return {
        role: column for _, role, column in sorted(ranked, key=lambda entry: entry[0], reverse=True)
    }


def _seconds(
    table: Table, column: _TimeColumn, rates: Callable[[], np.ndarray] | None
) -> np.ndarray:
    try:
        values = table.numbers_or_nan(column.name)
    except InputError as error:
        cells = table.text(column.name).replace("NaT", "")
        if not cells.str.fullmatch(_CLOCK).all():
            raise InputError(
                f"{error} If it is no time in the file, pass --rename '{{{column.name}: other}}'."
            ) from None
        parts = (
            cells.str.replace(",", ".").str.extract(f"^{_CLOCK}$").replace("", None).astype(float)
        )
        return np.where(cells == "", np.nan, parts.fillna(0).to_numpy() @ [86_400, 3600, 60, 1])
    if column.unit != "samples":
        return values / _PER_SECOND[column.unit]
    if rates is None:
        raise InputError(
            f"{table}: {column.name} counts samples, and the table names no recording. Give "
            "seconds."
        )
    return np.asarray(values / rates())


def _channel(cell: str, first: int) -> int | None:
    match = re.fullmatch(r"(?:ch(?:an(?:nel)?)?[ _]?)?([0-9]+)(?:[.,]0*)?", cell)
    return int(match[1]) - first if match else _SIDES.get(cell)
