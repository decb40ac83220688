"""Report sections of search and discovery."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from torchcrowd.data.spans import span_clips
from torchcrowd.report.page import Block, Card, Section, Shading, Tabular
from torchcrowd.report.spans import close_ups, event_section
from torchcrowd.retrieval.discovery import DiscoveryResults

QUERIES_PLAYED, EXAMPLES_PLAYED, HITS_PLAYED = 20, 2, 5
TERMS_PLAYED, OCCURRENCES_PLAYED = 12, 4
# Each picture is decoded on its own, so only the first cards have them.
CARDS_DRAWN, SPANS_DRAWN = 6, 4


def hit_sections(
    summary: pd.DataFrame, examples: pd.DataFrame, hits: pd.DataFrame
) -> list[Section]:
    cards = []
    for number, query in enumerate(summary["query"][:QUERIES_PLAYED]):
        best = hits[(hits["query"] == query) & ~hits.own & (hits.verdict == "")].head(HITS_PLAYED)
        given = examples[examples["query"] == query].head(EXAMPLES_PLAYED)
        drawn = pd.concat([given.head(1).assign(label="example"), best.assign(label="hit")])
        listed = Tabular(_playable(best).assign(cost=best.cost)) if len(best) else "No new hit."
        blocks = [*_pictures(drawn, number), *span_clips(given), listed]
        cards.append(Card(str(query), blocks, badge=f"{summary.hits[number]:,} hits"))
    advice = (
        "Each query is followed by its best hits, leaving out its own span and those that you "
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


def term_sections(results: DiscoveryResults) -> list[Section]:
    terms, summary = results.terms, results.summary
    cards = []
    for number, (term, count) in enumerate(summary.occurrences.head(TERMS_PLAYED).items()):
        typical = terms[terms.label == term].head(OCCURRENCES_PLAYED)
        blocks = [*_pictures(typical, number), Tabular(_playable(typical))]
        cards.append(Card(term, blocks, badge=f"{count} times"))
    advice = (
        "The most frequent terms, each from its most typical occurrence. terms.csv lists them "
        "all, as a manifest."
    )
    sections = [Section("Terms", [Tabular(pd.DataFrame([results.figures])), advice, *cards])]
    if results.pictures:
        sections.append(_pair_section(results))
    return [*sections, Section("Terms by frequency", [Tabular(summary.reset_index(names="term"))])]


def _pair_section(results: DiscoveryResults) -> Section:
    """Three pictures for each pair: distances, thresholded distances and the path."""
    cards = []
    for number, ((distances, cells, shown), spans) in enumerate(results.pictures, 1):
        levels = np.digitize(distances, results.details["thresholds"], right=True)
        path = np.ones(levels.shape)
        path[*cells.T] = 0
        spread = distances - distances.min()
        pictures = [
            Shading(spread / (spread.max() or 1), "Distances"),
            Shading(levels / 2, "Close enough to start (black) or go on (grey)"),
            Shading(path, "Path"),
        ]
        upwards, across = (
            f"{item}, {first:.2f}–{last:.2f} s"
            for item, first, last in zip(spans["item"], shown.start, shown.end, strict=True)
        )
        axes = f"Upwards: {upwards}. Across: {across}."
        cards.append(Card(f"Pair {number}", [*pictures, axes, Tabular(_playable(spans))]))
    return Section("Best pairs", ["A repeat is a dark diagonal line.", *cards])


def _pictures(spans: pd.DataFrame, card: int) -> Sequence[Block]:
    return close_ups(spans.head(SPANS_DRAWN), colour=card) if card < CARDS_DRAWN else []


def _playable(spans: pd.DataFrame) -> pd.DataFrame:
    decimals = 3 if (spans.end - spans.start).min() < 0.1 else 2
    times = [
        f"{start:.{decimals}f}–{end:.{decimals}f}"
        for start, end in zip(spans.start, spans.end, strict=True)
    ]
    return spans[["item"]].assign(seconds=times, listen=span_clips(spans))
