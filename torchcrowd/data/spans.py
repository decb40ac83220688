"""The span table: reading one from a user's columns, and the join that finds which spans overlap.

A span table is a DataFrame with a row for each span of a recording. `item` names the recording and
`path` its file. `start` and `end` are seconds, and NaN stands for the file's own ends. `channel`
counts from 0, and is NA for the mix. `low_hz` and `high_hz` are a frequency box, NaN for no limit.
Other columns, such as `label`, go along. Only users' files count channels from 1.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import permutations
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.cells import Table
from torchcrowd.data.paths import RECORDING_SUFFIXES
from torchcrowd.errors import InputError, listing

BOX_COLUMNS = ["low_hz", "high_hz"]
SPAN_COLUMNS = ["item", "path", "start", "end", "channel", *BOX_COLUMNS]

# What users call these columns.
_LOW_NAMES = ("low_hz", "lowfreq", "lowfreq(hz)", "lowfreqhz", "lowfrequency", "freqlow")
_HIGH_NAMES = ("high_hz", "highfreq", "highfreq(hz)", "highfreqhz", "highfrequency", "freqhigh")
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
_CHANNEL = r"^(?:ch(?:an(?:nel)?)?[ _]?)?([0-9]+)(?:[.,]0*)?$"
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
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60}
_HEADING = re.compile(
    "(?P<prefix>segment|seg|span|event|call|time|t|sample)??"
    f"(?P<word>{'|'.join(word for words in _ROLES.values() for word in words)})"
    "(?:time|timestamp)?(?:in)?(?P<unit>[a-z]*)"
)
# 1:02.5, 00:01:02,500 as in subtitles, and pandas' "0 days 00:01:02.5".
_CLOCK = r"(?:([0-9]+) days? ?)?(?:(?:([0-9]+):)?([0-9]+):([0-9]+(?:[.,][0-9]*)?))?"
# 20240501_053000 or 2024-05-01T05-30-00. A recorder whose clock was never set counts from 1970.
_TIME_STAMP = (
    r"(?<!\d)(19[89]\d|20\d\d)-?(\d\d)-?(\d\d)[-_T$ ]?(\d\d)[-_.:]?(\d\d)[-_.:]?([0-5]\d)(?!\d)"
)
_DURATION_TOLERANCE = 0.02  # seconds


class _TimeColumn(NamedTuple):
    name: str
    unit: str
    states_unit: bool


def span_table(clips: Iterable[Clip]) -> pd.DataFrame:
    rows = map(attrgetter("item", "path", "start", "end", "channel", "low", "high"), clips)
    types = dict.fromkeys(SPAN_COLUMNS, "float64")
    types.update(item="str", path="str", channel="Int64")
    return pd.DataFrame(rows, columns=SPAN_COLUMNS).astype(types)


def span_clips(spans: pd.DataFrame) -> list[Clip]:
    columns = spans.reindex(columns=SPAN_COLUMNS).astype({"channel": "Int64"})
    as_path = cache(Path)  # a file's clips share one, which parses and hashes it once
    rows = columns.to_numpy(object, na_value=None)
    return [Clip(item, as_path(path), *rest) for item, path, *rest in rows]


def as_manifest(spans: pd.DataFrame) -> pd.DataFrame:
    """For a user's file: channels count from 1, and a channel or box that no row has is dropped."""
    if "channel" in spans:
        spans = spans.assign(channel=spans.channel.astype("Int64") + 1)
    optional = spans.filter(["channel", *BOX_COLUMNS])
    return spans.drop(columns=optional.columns[optional.isna().all()])


def with_times(spans: pd.DataFrame) -> pd.DataFrame:
    """With `recorded_at`, each span's start by its recorder's clock, if file names give that."""
    paths = spans.path.drop_duplicates()
    parts = paths.map(lambda path: Path(path).name).astype("str").str.extract(_TIME_STAMP)
    stamps = pd.to_datetime(parts.sum(axis=1).astype("str"), format="%Y%m%d%H%M%S", errors="coerce")
    if stamps.isna().all():
        return spans
    times = spans.path.map(stamps.set_axis(paths)) + pd.to_timedelta(spans.start.fillna(0), "s")
    return spans.assign(recorded_at=times.dt.floor("s"))


def overlaps(
    first: pd.DataFrame, second: pd.DataFrame, on: Sequence[str] = ("item",)
) -> pd.DataFrame:
    """A row for each pair of spans that overlap and agree `on` these columns, in order of position.

    `first` and `second` are their positions. `shared`, `shorter`, `longer` and `union` are seconds,
    from which each caller makes its own rule for a match. On `channel`, the mix agrees with all.
    """
    keys = [column for column in on if column != "channel"]
    both = pd.concat([first[keys], second[keys]]).astype("str")
    group = both.groupby(keys, dropna=False).ngroup().to_numpy()
    left = _bounds(first, group[: len(first)])
    right = _bounds(second, group[len(first) :])

    # Of two spans that overlap, one starts within the other.
    outer_left, inner_right = _starting_within(left, right, "left")
    outer_right, inner_left = _starting_within(right, left, "right")
    rows = np.r_[outer_left, inner_left]
    others = np.r_[inner_right, outer_right]

    starts, ends = np.stack([left[:, rows], right[:, others]], axis=1).imag
    pairs = pd.DataFrame({"first": rows, "second": others})
    pairs["shared"] = ends.min(0) - starts.max(0)
    pairs["shorter"], pairs["longer"] = np.sort(ends - starts, axis=0)
    pairs["union"] = ends.max(0) - starts.min(0)
    if "channel" in on:
        apart = _channels(first)[rows] - _channels(second)[others]
        pairs = pairs[np.nan_to_num(apart) == 0]
    return pairs.sort_values(["first", "second"], ignore_index=True)


def numbered_ids(recordings: pd.Series, spans: pd.Series) -> pd.Series:
    """`name#1`, `name#2` and so on. Rows with equal numbers in `spans` get one id."""
    ranks = spans.groupby(recordings.to_numpy()).rank(method="dense")
    return recordings + "#" + ranks.astype(int).astype(str)


def read_spans(
    table: Table, files: pd.Series, *, points: bool = False
) -> tuple[pd.DataFrame, dict[str, str | None]]:
    """Each row's times, channel and box; and by role, the column that gave it, if any."""
    starts, ends, roles = read_times(table, files, points=points)
    spans = pd.DataFrame({"start": starts, "end": ends, "channel": np.nan})

    if column := table.find([_CHANNEL_FROM_0, *_CHANNEL_NAMES]):
        first = 0 if _CHANNEL_FROM_0 in table else 1
        spans["channel"] = _read_channels(table, column, first)
        if spans.channel.notna().any():
            roles[f"channel from {first}"] = column

    low, high = table.find(_LOW_NAMES), table.find(_HIGH_NAMES)
    refuse_thousands(table, filter(None, [low, high]), digits=2)  # Raven writes 250.125 Hz
    lows, highs = table.numbers_or_nan(low), table.numbers_or_nan(high)
    if len(wrong := np.flatnonzero((lows < 0) | (highs <= np.nan_to_num(lows)))):
        raise InputError(
            f"{table.place(wrong[0])}: the band from {lows[wrong[0]]:g} to {highs[wrong[0]]:g} Hz "
            f"is impossible. Give 0 <= low < high in rows {listing(table.rows[wrong])}."
        )
    lows[lows == 0] = np.nan
    return spans.assign(low_hz=lows, high_hz=highs), roles | {"low_hz": low, "high_hz": high}


def read_times(
    table: Table, files: pd.Series | None = None, *, points: bool = False
) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
    """Each row's start and end in seconds; and by role, the column that gave it.

    `files` are the rows' recordings, for times in samples. With `points`, a span may end where it
    starts.
    """
    columns = _span_columns(table)
    refuse_thousands(table, [c.name for c in columns.values() if c.unit not in ("s", "min")])
    starts, ends, durations = (
        _seconds(table, columns.get(role), files) for role in ("start", "end", "duration")
    )
    if (np.abs(ends - starts - durations) > _DURATION_TOLERANCE).any():
        start, offset, duration = (column.name for column in columns.values())
        raise InputError(
            f"{table}: {offset} is not {start} plus {duration}, so either could place the span. "
            f"Pass --rename '{{{offset}: end}}', or set the wrong one aside, as in --rename "
            f"'{{{start}: other}}'."
        )
    if "end" not in columns:  # NeMo leaves out an offset of 0
        starts = np.where(np.isnan(durations), starts, np.nan_to_num(starts))
        ends = starts + durations
    backward = ends < starts if points else ends <= starts
    if len(wrong := np.flatnonzero((starts < 0) | backward | (np.isnan(starts) & (ends > 0)))):
        raise InputError(
            f"{table.place(wrong[0])}: the span from {starts[wrong[0]]:g} to {ends[wrong[0]]:g} s "
            f"is impossible. Give 0 <= start < end in rows {listing(table.rows[wrong])}."
        )
    return starts, ends, {f"{role} in {c.unit}": c.name for role, c in columns.items()}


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


def refuse_thousands(table: Table, columns: Iterable[str], digits: int = 3) -> None:
    """In a small unit, 1.050 may well be 1050, as much of Europe writes it. A float is clear."""
    floats = [field.name for field in table.cells.schema if field.type in ("f4", "f8")]
    texts = [table.text(name) for name in columns if name not in floats]
    dotted = [cell for cells in texts for cell in cells.tolist() if "." in cell]
    grouped = re.compile(rf"(?!0)[0-9]{{1,{digits}}}(\.[0-9]{{3}})+(,[0-9]*)?")
    unclear = dotted and all(map(grouped.fullmatch, dotted))
    if unclear and table.options.decimal == "auto":
        raise InputError(
            f"{table}: the point in {dotted[0]} may separate decimals or thousands. "
            "Pass --decimal point for decimals, or --decimal comma for thousands."
        )


def _bounds(spans: pd.DataFrame, group: np.ndarray) -> np.ndarray:
    """[2, spans]: starts and ends as `group + time * 1j`, which sort by group and then by time."""
    times = spans[["start", "end"]].astype(float).fillna({"start": 0, "end": np.finfo(float).max})
    return group + times.to_numpy().T * 1j


def _starting_within(
    outer: np.ndarray, inner: np.ndarray, side: Literal["left", "right"]
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each pair. With `side="left"`, equal starts count as within."""
    order = np.argsort(inner[0], kind="stable")
    starts = inner[0, order]
    stops = starts.searchsorted(outer[1])
    counts = (stops - starts.searchsorted(outer[0], side)).clip(0)
    rows = np.arange(len(counts)).repeat(counts)
    return rows, order[np.arange(len(rows)) + (stops - counts.cumsum())[rows]]


def _channels(spans: pd.DataFrame) -> np.ndarray:
    return spans.reindex(columns=["channel"]).channel.to_numpy(float, na_value=np.nan)


def _span_columns(table: Table) -> dict[str, _TimeColumn]:
    """A start with an end or a duration, in that order; or nothing.

    An `offset` that serves as the end brings a duration to check.
    """
    named = _time_columns(table.columns)
    if "end" in named or list(named) == ["duration"]:  # a lone duration is the file's length
        named.pop("duration", None)
    if "offset" in named:
        named.setdefault("end" if "start" in named else "start", named.pop("offset"))
    if len(named) == 1:
        (lone,) = named.values()
        raise InputError(
            f"{table}: there is a column {lone.name}, but spans need both start and end, or a "
            "duration. Name the other, as in --rename '{its_name: end}', or pass --rename "
            f"'{{{lone.name}: other}}' for whole files."
        )
    for bare, other in permutations(named.values(), 2):
        if not bare.states_unit and other.unit != "s":
            raise InputError(
                f"{table}: {other.name} is in {other.unit}, but {bare.name} has no unit. Give it "
                f"one, as in --rename '{{{bare.name}: {bare.name}_{other.unit}}}' or _s."
            )
    return {role: named[role] for role in _ROLES if role in named}


def _time_columns(headings: Iterable[str]) -> dict[str, _TimeColumn]:
    """For each role, the column with the plainest unit and name."""
    ranked = []
    for name in headings:
        if not (match := _HEADING.fullmatch(re.sub(r"[\W_]", "", name.casefold()))):
            continue
        prefix, word, spelled = match.groups("")
        if prefix == "sample" and not spelled:
            spelled = "samples"
        role = next(role for role, words in _ROLES.items() if word in words)
        for unit_rank, (unit, spellings) in enumerate(_UNITS.items()):
            if spelled in spellings:
                rank = unit_rank, bool(prefix), _ROLES[role].index(word), len(name)
                ranked.append((rank, role, _TimeColumn(name, unit, bool(spelled))))
    ranked.sort(key=itemgetter(0), reverse=True)
    return {role: column for _, role, column in ranked}


def _seconds(table: Table, column: _TimeColumn | None, files: pd.Series | None) -> np.ndarray:
    if column is None:
        return np.full(len(table), np.nan)
    try:
        values = table.numbers_or_nan(column.name)
    except InputError as error:
        cells = table.text(column.name).replace("NaT", "")
        if not cells.str.fullmatch(_CLOCK).all():
            raise InputError(
                f"{error} If it is no time in the file, pass --rename '{{{column.name}: other}}'."
            ) from None
        parts = cells.str.replace(",", ".").str.extract(f"^{_CLOCK}$").replace("", None)
        seconds = parts.astype(float).fillna(0).to_numpy() @ [86_400, 3600, 60, 1]
        return np.where(cells == "", np.nan, seconds)
    unit = getattr(table.cells[column.name].type, "unit", column.unit)  # a timedelta has its own
    if unit != "samples":
        return values / _PER_SECOND[unit]
    if files is None:
        raise InputError(
            f"{table}: {column.name} counts samples, and the table names no recording. Give "
            "seconds."
        )
    return values / files.map(cache(_rate)).to_numpy()


def _rate(file: str) -> int:
    try:
        return probe(Path(file)).rate
    except InputError:  # the check of the clips names a bad recording
        return 1


def _read_channels(table: Table, column: str, first: int) -> pd.Series:
    """From 0, and NaN for the mix. A column of words like `phone` gives none."""
    cells = table.text(column).str.lower()
    numbers = cells.str.extract(_CHANNEL, expand=False).astype(float)
    channels = (numbers - first).fillna(cells.map(_SIDES))
    odd = np.flatnonzero(~(channels >= 0) & ~cells.isin(_MIXES))
    if len(odd) and channels.notna().any():
        raise InputError(
            f"{table.place(odd[0], column)}: '{cells[odd[0]]}' is not a channel. Write 1, 2 "
            "and so on, or leave it blank for the mix. If the column counts from 0, change its "
            f"heading to {_CHANNEL_FROM_0}; if all tables of this run do, pass "
            f"--rename '{{{column}: {_CHANNEL_FROM_0}}}'. If it is no channel, rename it to other."
        )
    return channels
