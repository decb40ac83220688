"""Report sections of search and discovery.

Spans are tables with item, path, start, end and channel.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.report.page import Block, Card, Section, Shading, Tabular
from torchcrowd.report.spans import close_ups, event_section

QUERIES_PLAYED, EXAMPLES_PLAYED, HITS_PLAYED = 20, 2, 5
TERMS_PLAYED, OCCURRENCES_PLAYED = 12, 4
PAIRS_DRAWN = 3
# Each picture is decoded on its own, so only the first cards have them.
CARDS_DRAWN, SPANS_DRAWN = 6, 4


class PairPicture(NamedTuple):
    """Frame distances around a pair, its path [cells, 2], each axis's first and last second, and
    its two spans.
    """

    distances: np.ndarray
    path: np.ndarray
    seconds: Sequence[np.ndarray]
    spans: pd.DataFrame


def hit_sections(
    summary: pd.DataFrame, examples: pd.DataFrame, hits: pd.DataFrame
) -> list[Section]:
    cards = []
    for number, (query, count) in enumerate(
        summary[["query", "hits"]].head(QUERIES_PLAYED).itertuples(index=False)
    ):
        best = hits[(hits["query"] == query) & ~hits.own & (hits.verdict == "")].head(HITS_PLAYED)
        given = examples[examples["query"] == query].head(EXAMPLES_PLAYED)
        drawn = pd.concat([given.head(1).assign(label="example"), best.assign(label="hit")])
        heard: list[Block] = [*_pictures(drawn, number), *_clips(given)]
        heard.append(
            Tabular(_playable(best).assign(cost=best.cost)) if len(best) else "No new hit."
        )
        cards.append(Card(str(query), heard, badge=f"{count:,} hits"))
    advice = (
        "Each query is followed by its best hits, leaving out its own place and those that you "
        "have judged. A lower cost is a better match. To improve the search, write yes or no in "
        "the verdict column of hits.csv, or judge the hits with `listen`, and pass this run as "
        "--queries."
    )
    return [Section("Hits", [advice, *cards]), Section("Queries", [Tabular(summary)])]


def labelled_section(events: pd.DataFrame, figures: Mapping[str, float]) -> Section:
    advice = "Each sound has the label whose examples match it best. events.csv lists them all."
    return Section(
        "Events", [Tabular(pd.DataFrame([figures])), advice, *event_section(events).blocks]
    )


def term_sections(
    terms: pd.DataFrame,
    listed: pd.DataFrame,
    figures: Mapping[str, float],
    best_pairs: Sequence[Section],
) -> list[Section]:
    """`listed` has a row for each term, with its number of occurrences."""
    by_term = terms.groupby("label", sort=False)
    cards = []
    for number, (term, count) in enumerate(listed.occurrences.head(TERMS_PLAYED).items()):
        typical = by_term.get_group(term).head(OCCURRENCES_PLAYED)
        cards.append(
            Card(
                str(term),
                [*_pictures(typical, number), Tabular(_playable(typical))],
                badge=f"{count} times",
            )
        )
    advice = (
        "The most frequent terms, each from its most typical occurrence. terms.csv lists them "
        "all, as a manifest."
    )
    return [
        Section("Terms", [Tabular(pd.DataFrame([figures])), advice, *cards]),
        *best_pairs,
        Section("Terms by frequency", [Tabular(listed.reset_index(names="term"))]),
    ]


def pair_section(pairs: Sequence[PairPicture], thresholds: tuple[float, float] | None) -> Section:
    """Three pictures for each pair: distances, thresholded distances and the path."""
    cards = []
    for number, pair in enumerate(pairs, 1):
        levels = np.digitize(pair.distances, thresholds or (), right=True)
        path = np.ones(levels.shape)
        path[pair.path[:, 0], pair.path[:, 1]] = 0
        spread = pair.distances - pair.distances.min()
        pictures = [
            Shading(spread / (spread.max() or 1), "Distances"),
            Shading(levels / 2, "Close enough to start (black) or go on (grey)"),
            Shading(path, "Path"),
        ]
        upwards, across = (
            f"{item}, {first:.2f}–{last:.2f} s"
            for item, (first, last) in zip(pair.spans["item"], pair.seconds, strict=True)
        )
        axes = f"Upwards: {upwards}. Across: {across}."
        cards.append(Card(f"Pair {number}", [*pictures, axes, Tabular(_playable(pair.spans))]))
    return Section("Best pairs", ["A repeat is a dark diagonal line.", *cards])


def _pictures(spans: pd.DataFrame, card: int) -> Sequence[Block]:
    return close_ups(spans.head(SPANS_DRAWN), colour=card) if card < CARDS_DRAWN else []


def _clips(spans: pd.DataFrame) -> list[Clip]:
    columns = spans[["item", "path", "start", "end", "channel"]].itertuples(index=False)
    return [
        Clip(item, Path(path), start, end, channel) for item, path, start, end, channel in columns
    ]


def _playable(spans: pd.DataFrame) -> pd.DataFrame:
    decimals = 3 if (spans.end - spans.start).min() < 0.1 else 2
    times = [
        f"{start:.{decimals}f}–{end:.{decimals}f}"
        for start, end in zip(spans.start, spans.end, strict=True)
    ]
    return spans[["item"]].assign(
        seconds=times, listen=pd.Series(_clips(spans), spans.index, object)
    )
