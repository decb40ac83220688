"""Term discovery in recordings, scored against any alignments."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.dtw.discovery import PairView, discover, pair_table
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.preprocess import merge_stride, projected_width
from torchcrowd.dtw.scan import check_frame_pairs, scan_seconds
from torchcrowd.dtw.tracks import speech_once
from torchcrowd.errors import Detail
from torchcrowd.evaluation.purity import (
    LARGE_TERM,
    SIDE,
    pair_sides,
    phone_purity,
    purity_figures,
    score_pairs,
    word_purity,
)
from torchcrowd.features.settings import analysis_of
from torchcrowd.retrieval.bands import advise_encoder, choose_band, frame_format
from torchcrowd.retrieval.corpus import Corpus

ENCODER_GAIN = "finds half as much again, and the same word in different speakers"
PAIRS_DRAWN, PICTURE_MARGIN_SECONDS = 3, 1.0


class DiscoveryResults(NamedTuple):
    """`terms` is a span table, `summary` has a row for each term, and `pictures` the best pairs.

    A picture comes with its pair's two spans. `figures` and `details` make up metrics.json.
    """

    pairs: pd.DataFrame
    terms: pd.DataFrame
    summary: pd.DataFrame
    figures: dict[str, float]
    details: dict[str, Any]
    pictures: list[tuple[PairView, pd.DataFrame]]


def discover_corpus(
    corpus: Corpus,
    *,
    phones: Path | str | None = None,
    words: Path | str | None = None,
    relabel: Callable[[pd.DataFrame], pd.DataFrame] = lambda terms: terms,
    checkpoint: Path | str | None = None,
    **options: Any,
) -> DiscoveryResults:
    """Find what recurs in a corpus from `read_corpus`. `options` are `DiscoveryOptions`.

    `relabel` may name the terms and drop occurrences, before they are counted and scored. Given a
    `checkpoint` folder, an interrupted call resumes where it stopped.
    """
    runtime = corpus.runtime
    settings = DiscoveryOptions(**options)
    settings = replace(settings, distance=corpus.distance(settings.distance))
    form = frame_format(corpus, choose_band(corpus.box, corpus), settings.min_seconds)
    phone_table, word_table = corpus.alignments(phones, "phone"), corpus.alignments(words, "word")
    advise_encoder(corpus, ENCODER_GAIN, form.analysis)

    # What is too large is refused, and the rest estimated, before any recording is decoded.
    rate = form.per_second / merge_stride(corpus.settings, form.per_second, settings.min_seconds)
    frames = corpus.seconds * rate
    check_frame_pairs(frames)
    width = projected_width(form.width) if corpus.settings.projects else form.width
    minutes = scan_seconds(frames, width, settings) / 60
    wait = "under a minute" if minutes < 1 else f"about {minutes:,.0f} min"
    runtime.say(
        Detail(
            f"{corpus} Comparing them should take {wait} on one core. Pauses, more cores and a GPU "
            "shorten that."
        )
    )

    tracks = corpus.tracks(form, settings.min_seconds)
    discovery = discover(
        tracks,
        groups=corpus.spans.get("group"),
        seed=corpus.settings.seed,
        checkpoint=checkpoint,
        **runtime.for_tasks,
        **vars(settings),
    )
    first, second = map(corpus.locate, pair_sides(discovery.pairs))
    pairs = pair_table(first[SIDE], second[SIDE], discovery.pairs.cost.round(6))

    low, high = corpus.box or (np.nan, np.nan)
    ids = pd.array([f"term{label + 1:04d}" for label in discovery.terms.label], "str")
    terms = corpus.locate(discovery.terms.assign(label=ids, low_hz=low, high_hz=high))
    terms = relabel(terms).reset_index(drop=True)

    speech_seconds = sum(map(np.sum, speech_once(tracks))) / rate
    if discovery.thresholds is None:
        runtime.warn(
            "No stretch of sound lasts --min_seconds. Lower it, or pass --skip_pauses false."
        )
    else:
        seed, extend = discovery.thresholds
        runtime.say(
            Detail(
                f"{speech_seconds / 60:,.1f} minutes were compared. A match starts at a frame "
                f"distance under {seed:.3g}, and goes on under {extend:.3g}."
            )
        )
        if pairs.empty:
            runtime.warn("Nothing recurs. Raise --seed_quantile, or lower --min_seconds.")

    summary, figures = _score(pairs, terms, phone_table, word_table)
    details: dict[str, Any] = {"thresholds": discovery.thresholds, "speech_seconds": speech_seconds}
    if form.analysis:
        details["analysis"] = analysis_of(form.analysis)

    margin = round(PICTURE_MARGIN_SECONDS * rate)
    pictures = [
        (discovery.view(pair, margin), pd.concat([first, second]).loc[pair])
        for pair in pairs.index[:PAIRS_DRAWN]
    ]
    return DiscoveryResults(pairs, terms, summary, figures, details, pictures)


def _score(
    pairs: pd.DataFrame,
    terms: pd.DataFrame,
    phones: pd.DataFrame | None,
    words: pd.DataFrame | None,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """How often, how widely, for how long and how purely each term is said; and the totals."""
    by_term = terms.assign(seconds=terms.end - terms.start).groupby("label", sort=False)
    summary = by_term.agg(
        occurrences=("item", "size"), recordings=("item", "nunique"), seconds=("seconds", "median")
    )
    figures: dict[str, Any] = {"pairs": len(pairs), "terms": len(summary)}
    figures["large_terms"] = sum(summary.occurrences >= LARGE_TERM)
    if "group" in terms:
        summary["groups"] = terms.group.mask(terms.group == "").groupby(terms.label).nunique()
        figures["terms_across_groups"] = sum(summary.groups > 1)
    purities = {}
    if phones is not None:
        figures |= score_pairs(pairs, phones)
        purities["phone_purity"] = phone_purity(terms, phones)
    if words is not None:
        purities["purity"] = word_purity(terms, words)
    for name, table in purities.items():
        figures |= purity_figures(table, name)
        table[name] = table.pop("pure") / table.pop("scored")
        summary = summary.join(table)
    return summary, figures
