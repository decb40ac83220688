"""Praat TextGrids, long and short."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from praatio import textgrid
from praatio.utilities.errors import PraatioException
from praatio.utilities.textgrid_io import parseTextgridStr

from torchcrowd.data.annotations.span import Span, choose_tiers, spread_over_tiers
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.text import read_text
from torchcrowd.errors import InputError

_DECIMALS = 4  # Any finer and a time near 0 is written with an exponent, which praatio cannot read.


def read_textgrid(path: Path, options: AudioOptions) -> list[Span]:
    """The labelled intervals of one tier."""
    text = read_text(path, options.encoding).rstrip() + "\n"
    if re.search(r"^\s*xmin ?= ?-[0.]*[1-9]", text, re.MULTILINE):  # praatio would drop the sign
        raise InputError(f"{path}: some times are negative. Shift the TextGrid in Praat to start at 0.")
    try:
        tiers = [tier for tier in parseTextgridStr(text, True)["tiers"] if tier["class"] == "IntervalTier"]
        intervals = [[Span(float(start), float(end), label) for start, end, label in tier["entries"]] for tier in tiers]
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{path}: not a complete TextGrid. Open it in Praat and save it as a text file.") from error
    chosen = choose_tiers(path, [tier["name"] for tier in tiers], options.tier)
    spans = []
    for tier, found in zip(tiers, intervals, strict=True):
        if tier["name"] not in chosen:
            continue
        # Praat fills a tier with blank intervals up to its end; praatio reads a cut file without complaint.
        if any(not span.label for span in found) and found[-1].end < tier["xmax"] - 0.01 and tier is tiers[-1]:
            raise InputError(f"{path}: the tier {tier['name']} breaks off at {found[-1].end:g} s. Restore the file.")
        spans += [span for span in found if span.label]
    return sorted(spans)


def write_textgrid(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    spans = [replace(span, start=round(span.start, _DECIMALS), end=round(span.end, _DECIMALS)) for span in spans]
    seconds = max(seconds, *(span.end for span in spans))
    grid = textgrid.Textgrid()
    for name, tier in spread_over_tiers(spans).items():
        grid.addTier(textgrid.IntervalTier(name, [(span.start, span.end, span.label) for span in tier], 0, seconds))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)
