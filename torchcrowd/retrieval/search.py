"""Search by example in recordings: bands, rounds of relevance judgements, events and scores."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.spans import BOX_COLUMNS, overlaps, span_clips, span_table
from torchcrowd.dtw.feedback import learn_verdicts, least_scores
from torchcrowd.dtw.options import ENCODER_FEEDBACK, SearchOptions
from torchcrowd.dtw.overlaps import keep_disjoint
from torchcrowd.dtw.searching import MAX_QUERY_FRAMES, Searcher
from torchcrowd.dtw.tracks import sound_extent
from torchcrowd.errors import InputError, listing
from torchcrowd.features.frames import log_mel_spectra
from torchcrowd.features.frontend import Framing, analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.settings import analysis_of, resolve_settings
from torchcrowd.options import check_range
from torchcrowd.retrieval.corpus import Band, Corpus, choose_band, choose_frames, timed_spans
from torchcrowd.retrieval.spans import (
    NO,
    UNSURE,
    YES,
    file_overlaps,
    is_among,
    same_spans,
    sharing_half,
)

ENCODER_GAIN = "finds half as many words again, and up to three times as many from other speakers"
# Queries share an analysis while each one's box fills this much of its band.
MIN_SHARE_OF_BAND = 0.5
# A judged span may hold several hits.
HITS_PER_SPAN = 3
# From this score up, most hits of spoken words are right.
LIKELY_SCORE = 0.5
# An event's confidence is 1 - cost / chance. Unlike the score, it does not fall when the label
# makes up much of the corpus. Event F changes little from 0.35 to 0.45, on birdsong and on words.
MIN_CONFIDENCE = 0.4
# Mean average precision is taken over this many hits of each query, however many are listed.
SCORED_HITS = 1000


class SearchResults(NamedTuple):
    """`summary` has a row for each query, and the other tables are span tables.

    `events` is None unless examples have labels. `examples` are trimmed as they were sought, and
    `own_spans` are those that lie in the corpus, under its items. `figures` and `details` make up
    metrics.json.
    """

    hits: pd.DataFrame
    events: pd.DataFrame | None
    summary: pd.DataFrame
    figures: dict[str, float]
    details: dict[str, Any]
    examples: pd.DataFrame
    own_spans: pd.DataFrame


def search_corpus(
    corpus: Corpus,
    examples: pd.DataFrame,
    verdicts: pd.DataFrame | None = None,
    *,
    per: str | None = None,
    precision: float | None = None,
    words: Path | str | None = None,
    **options: Any,
) -> SearchResults:
    """Find the `examples`, a span table, in a corpus from `read_corpus`.

    An example's query is its `label`, or else its `item`. `verdicts` are spans with their query as
    `label`, and a `verdict` of yes, no or ?. The rest are the flags of `torchcrowd search`, with
    `SearchOptions` as `options`.
    """
    settings = SearchOptions(**options)
    if corpus.settings.encoder:
        # Narrower frames save time, which only discovery needs, and an encoder's lose precision.
        project = bool(corpus.settings.project)
        corpus = replace(corpus, settings=replace(corpus.settings, project=project))
        # With weaker frames, too many of the first hits are wrong.
        if settings.feedback is None and not corpus.settings.posteriorgram:
            settings = replace(settings, feedback=ENCODER_FEEDBACK)
    settings = replace(settings, distance=corpus.distance(settings.distance))

    labels = examples.reindex(columns=["label"], fill_value="").label.fillna("")
    table = examples.assign(label=labels.where(labels != "", examples["item"])).set_index("item")
    queries = replace(corpus, table=table, clips=span_clips(examples)).checked()
    names = queries.table.label
    labelled = (labels != "").any()
    verdicts = _checked_verdicts(verdicts, names, precision, corpus)
    tokens = corpus.alignments(words, "word")
    groups = None if per is None else _groups_of(corpus, per)
    corpus.runtime.say(f"{len(names):,} examples of {names.nunique():,} queries; {corpus}")

    boxes = {name: queries.keep(names == name).box for name in names.unique()}
    one_band = corpus.settings.band or corpus.settings.encoder
    parts, rankings, analyses = [], [], []
    for sharing in [list(boxes)] if one_band else share_bands(boxes):
        band = _BandSearch(corpus, queries.keep(names.isin(sharing)), verdicts, settings)
        if words:
            rankings.append(band.new_hits(SCORED_HITS))
        hits, candidates = band.hits_and_candidates(groups, precision, labelled)
        parts.append((band.examples, hits, candidates))
        analyses.append(band.analysis)
        del band  # Its frames may fill the memory.
    corpus.advise(ENCODER_GAIN, analyses[-1])

    # Joining the boxes also puts the queries back in order.
    rows = [(name, *(box or (np.nan, np.nan))) for name, box in boxes.items()]
    box_table = pd.DataFrame(rows, columns=["query", *BOX_COLUMNS])
    examples, hits, candidates = (
        box_table.merge(pd.concat(tables).drop(columns=BOX_COLUMNS))
        for tables in zip(*parts, strict=True)
    )
    pairs = file_overlaps(examples, corpus.spans)
    own_spans = examples.iloc[pairs["first"]].assign(item=corpus.table.index[pairs.second])

    summary = _summarise(examples, hits, verdicts, corpus)
    figures: dict[str, float] = {"queries": len(summary), "hits": len(hits)}
    if tokens is not None:
        sought = words_of_queries(summary.index, own_spans, tokens)
        # A confirmed hit is no more a find than an example is.
        given = pd.concat([own_spans, hits[hits.verdict == YES]])
        precisions = average_precisions(pd.concat(rankings).query("~own"), sought, given, tokens)
        summary["average_precision"] = precisions
        figures["mean_average_precision"] = precisions.mean()
        corpus.runtime.say(
            f"Mean average precision {precisions.mean():.3f} at {SCORED_HITS:,} hits a query, over "
            f"the {precisions.count():,} queries whose word occurs elsewhere in the alignments."
        )
    details = {
        "verdicts": verdicts.verdict.value_counts().to_dict(),
        "feedback": settings.feedback or 0,
    }
    if not corpus.ready_made:
        details["analysis"], *details["other_analyses"] = map(analysis_of, filter(None, analyses))
    events = None
    if labelled:
        events = best_labels(candidates, "relative_cost")
        confidence = (1 - events.cost / events.chance).clip(0, 1).round(3)
        events["confidence"] = confidence.mask(events.verdict == YES, 1.0)
        summary["events"] = _counts(events, summary)
        figures["events"] = len(events)
    return SearchResults(hits, events, summary.reset_index(), figures, details, examples, own_spans)


class _BandSearch:
    """The search for queries that share a band, in the light of the verdicts on their hits.

    A query that has verdicts learns from them. Its examples and judged spans then take no room from
    the hits that are new.
    """

    def __init__(
        self, corpus: Corpus, given: Corpus, verdicts: pd.DataFrame, options: SearchOptions
    ) -> None:
        self.corpus, self.options = corpus, options
        band = choose_band(given.box, corpus, given)
        queries = _trimmed(given, band)
        self.examples = examples = timed_spans(queries.spans).assign(query=queries.spans.label)
        seconds = examples.end - examples.start
        form = corpus.frame_format(band, seconds.median(), queries)
        self.analysis = form.analysis
        max_seconds = (MAX_QUERY_FRAMES - 2) / form.per_second
        if seconds.max() > max_seconds:
            raise InputError(
                f"--queries: a query may last {max_seconds:.0f} s, unlike "
                f"{listing(examples['item'][seconds > max_seconds])}. Mark the words with start "
                "and end."
            )

        verdicts = verdicts[verdicts.label.isin(examples.label)]
        verdicts = verdicts[~is_among(verdicts, examples, ["label"])].assign(cost=np.nan)
        heard = verdicts[verdicts.readable & (verdicts.verdict != UNSURE)]
        # An encoder hears a word better in its silence, which would spoil the statistics of MFCCs.
        alone = () if band.encoder else set(queries.clips) - set(given.clips)
        tracks = corpus.tracks(form, seconds.median(), [*queries.clips, *span_clips(heard)], alone)
        # Arrays of tracks can be indexed by masks.
        edges = np.cumsum([len(corpus.clips), len(examples)])
        recordings, query_tracks, heard_tracks = np.split(np.array(tracks), edges)
        is_empty = [not len(track.frames) for track in query_tracks]
        if any(is_empty):
            raise InputError(
                f"--queries: no frame fits in {listing(examples['item'][is_empty])}. Lengthen the "
                "spans, or lower --hop."
            )

        for label, rows in heard.groupby("label").indices.items():
            of_label = examples.label == label
            query_tracks[of_label], verdicts.loc[heard.index[rows], "cost"] = learn_verdicts(
                query_tracks[of_label].tolist(),
                heard_tracks[rows].tolist(),
                heard.verdict.iloc[rows] == YES,
                distance=options.distance,
                steps=options.steps,
            )
        self.verdicts = verdicts
        updated = examples[examples.label.isin(verdicts.label)].assign(verdict="", cost=0.0)
        self.judged = pd.concat([updated, verdicts], ignore_index=True)
        # Verdicts are a better guide than the best hits taken on trust.
        self.searcher = Searcher(
            query_tracks.tolist(),
            recordings.tolist(),
            examples.label,
            options,
            score=True,
            without_feedback=heard.label,
            **corpus.runtime.for_tasks,
        )

    def hits_and_candidates(
        self, groups: Sequence[str] | None, precision: float | None, labelled: bool
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The hits to list, and those that compete to be events. The confirmed ones lead both."""
        top_k, threshold = self.options.top_k, self.options.threshold
        unlimited = top_k is None and threshold is None and groups is None
        candidates = hits = self.new_hits(top_k, threshold, groups)
        scales = self.searcher.scales
        if precision is None:
            if labelled and unlimited:
                candidates = self.new_hits(None, (1 - MIN_CONFIDENCE) * scales.chance)
        elif precision == 1:
            candidates = hits = hits[hits.own]
        else:
            judged = self._scored(self.verdicts).assign(right=self.verdicts.verdict == YES)
            min_scores = least_scores(judged, scales.index, precision)
            limits = (scales.zero - min_scores * scales.chance).clip(lower=0)
            self.examples["threshold"] = self.examples.label.map(limits)
            if unlimited:
                hits = self.new_hits(None, limits)
            candidates = hits = hits[hits.cost <= hits.label.map(limits)]

        # The confirmed hits, and the examples that they joined, where they lie in this corpus.
        right = self.judged[self.judged.verdict.isin(["", YES])].sort_values("cost", kind="stable")
        pairs = same_spans(right, self.corpus.spans).drop_duplicates("first").sort_values("first")
        right = right[["label", "start", "end", "cost", "verdict"]].iloc[pairs["first"]]
        known = self._scored(self.corpus.locate(right.assign(item=pairs.second.array)))
        # Costs choose between labels better than confidences do, but each band's have their scale.
        candidates = candidates.assign(relative_cost=candidates.cost / scales.chance.mean())
        return pd.concat([known, hits]), pd.concat([known.assign(relative_cost=-1.0), candidates])

    def new_hits(
        self,
        top_k: int | None,
        threshold: float | pd.Series | None = None,
        groups: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """The hits that are neither confirmed nor rejected."""

        def locate(ranked: pd.DataFrame) -> pd.DataFrame:
            return self.corpus.locate(ranked.assign(label=ranked["query"]))

        def is_judged(ranked: pd.DataFrame) -> np.ndarray:
            return is_among(locate(ranked), self.judged, ["label"])

        max_judged = HITS_PER_SPAN * self.judged.label.value_counts().to_numpy().max(initial=0)
        hits = locate(self.searcher.rank(top_k, threshold, groups, is_judged, max_judged))
        pairs = same_spans(hits, self.judged, ["label"])
        hits["verdict"] = np.where(hits.index.isin(pairs["first"]), UNSURE, "")
        settled = pairs["first"][self.judged.verdict.array[pairs.second] != UNSURE]
        return self._scored(hits.drop(index=settled))

    def _scored(self, hits: pd.DataFrame) -> pd.DataFrame:
        """With `query`, `score`, `chance` and `own`: whether it overlaps one of its examples."""
        own = np.isin(range(len(hits)), file_overlaps(hits, self.examples, ["label"])["first"])
        scored = self.searcher.scored(hits.assign(query=hits.label, own=own))
        return scored.round({"cost": 6, "score": 2})


def share_bands(boxes: dict[str, Band | None]) -> list[list[str]]:
    """The queries in groups that one analysis suits, since each costs a pass over the corpus."""
    groups: list[dict[str, Band]] = []
    for box, query in sorted((box, query) for query, box in boxes.items() if box):
        for group in groups:
            lows, highs = np.transpose([*group.values(), box])
            if min(highs - lows) >= MIN_SHARE_OF_BAND * (max(highs) - min(lows)):
                group[query] = box
                break
        else:
            groups.append({query: box})
    unboxed = [query for query, box in boxes.items() if box is None]
    return [list(group) for group in (unboxed, *groups) if group]


def _trimmed(queries: Corpus, band: FrameOptions) -> Corpus:
    """Queries that are whole files are narrowed to their sound. A span stays as it was marked."""
    whole = queries.keep([clip.start is None and clip.end is None for clip in queries.clips])
    if queries.ready_made or not queries.settings.skip_pauses or not whole.clips:
        return queries
    plain = FrameOptions(rate=band.rate, band=band.band)
    plain = choose_frames(plain, whole.seconds / len(whole.clips), whole.infos)
    plain = resolve_settings(plain, whole.clips, whole.infos)
    framing, rate = Framing.of(plain), analysis_rate(plain)
    narrowed = {}
    for clip, spectrum in zip(whole.clips, log_mel_spectra(whole.clips, plain), strict=True):
        first, end = sound_extent(spectrum)
        # A sound begins in the last hop of its first frame, and ends in the first hop of its last.
        start = (first - 1) * framing.hop + framing.size if first else 0
        stop = max(end * framing.hop, start + framing.size) / rate
        narrowed[clip] = replace(
            clip, start=start / rate, end=stop if end < len(spectrum) else None
        )
    trimmed = replace(queries, clips=[narrowed.get(clip, clip) for clip in queries.clips])
    silence = queries.seconds - trimmed.seconds
    if silence > 0.01:
        queries.runtime.say(f"{silence:,.2f} s of silence around the queries is left out.")
    return trimmed


def _checked_verdicts(
    verdicts: pd.DataFrame | None, queries: pd.Series, precision: float | None, corpus: Corpus
) -> pd.DataFrame:
    """The verdicts on these queries' hits, and whether each one's recording is `readable`."""
    if verdicts is None:
        verdicts = span_table([]).assign(label="", verdict="")
    verdicts = verdicts[verdicts.label.isin(queries) & (verdicts.verdict.fillna("") != "")]
    if not verdicts.verdict.isin([YES, NO, UNSURE]).all():
        raise InputError(f"A verdict must be {YES!r}, {NO!r}, {UNSURE!r} or blank.")
    confirmed, rejected = sum(verdicts.verdict == YES), sum(verdicts.verdict == NO)
    if precision is not None:
        check_range("precision", precision, 0.01, 1)
        if not confirmed:
            raise InputError(
                "--precision needs verdicts, and no hit is confirmed. Search without it, judge the "
                "hits with `listen` or in hits.csv, and pass that run as --queries."
            )
    gone = []
    for path in sorted(set(verdicts.path) - set(corpus.spans.path)):
        try:
            corpus.inspect(Path(path))
        except (InputError, OSError):
            gone.append(path)
    if gone:
        corpus.runtime.warn(
            f"{len(gone):,} judged recordings cannot be read ({listing(gone, 3)}), so "
            "teach nothing."
        )
    if len(verdicts):
        corpus.runtime.say(
            f"The queries learn from {confirmed:,} confirmed and {rejected:,} rejected hits."
        )
    verdicts = verdicts.assign(item=verdicts.label, readable=~verdicts.path.isin(gone))
    return verdicts.reset_index(drop=True)


def _groups_of(corpus: Corpus, per: str) -> Sequence[str]:
    """Each clip's value of what --per names."""
    choices = {"item": corpus.table.index}
    if "group" in corpus.spans:
        choices["speaker"] = choices["group"] = corpus.spans.group
    choices |= corpus.table.items()
    if per in choices:
        return list(choices[per])
    if per == "recording":
        return [str(clip.path.resolve()) for clip in corpus.clips]
    raise InputError(
        f"--per {per}: --audio has no such column. Add it to a manifest, or choose from "
        f"{listing(['recording', *corpus.table])}."
    )


def _summarise(
    examples: pd.DataFrame, hits: pd.DataFrame, verdicts: pd.DataFrame, corpus: Corpus
) -> pd.DataFrame:
    by_query = examples.groupby("query", sort=False)
    summary = by_query.size().to_frame("examples")
    summary["hits"] = _counts(hits, summary)
    if len(verdicts):
        summary["confirmed"] = _counts(verdicts[verdicts.verdict == YES], summary)
        summary["rejected"] = _counts(verdicts[verdicts.verdict == NO], summary)
    if "threshold" in examples:
        summary["threshold"] = by_query.threshold.first()
    new = hits[~hits.own & (hits.verdict != YES)]
    summary["likely"] = _counts(new[new.score >= LIKELY_SCORE], summary)
    summary["best_cost"] = new.groupby("query").cost.min()
    corpus.runtime.say(
        f"{summary.likely.sum():,} of the {len(new):,} new hits score {LIKELY_SCORE:g} or more, "
        "and are likely to be right."
    )
    return summary


def _counts(spans: pd.DataFrame, summary: pd.DataFrame) -> pd.Series:
    """How many spans each query of the summary has."""
    return spans.label.value_counts().reindex(summary.index, fill_value=0)


def best_labels(hits: pd.DataFrame, cost: str = "cost") -> pd.DataFrame:
    """The hits that overlap no better one that is kept, by item and time.

    Sounds may coincide if their frequency boxes are apart. No box means every frequency.
    """
    boxes = hits.reindex(columns=BOX_COLUMNS).fillna({"low_hz": 0, "high_hz": np.inf})
    distinct, box_of_hit = np.unique(boxes.to_numpy(float), axis=0, return_inverse=True)
    lows, highs = distinct.T
    starts_band = lows[1:] >= np.maximum.accumulate(highs)[:-1]
    bands = np.r_[0, starts_band.cumsum()][box_of_hit.ravel()]
    rivals = hits.groupby(["item", bands]).ngroup()
    ranked = hits.assign(rivals=rivals).sort_values(["rivals", cost])
    kept = ranked[keep_disjoint(ranked.rivals, ranked.start, ranked.end)]
    return kept.drop(columns="rivals").sort_values(["item", "start"], ignore_index=True)


def words_of_queries(
    queries: Iterable[Hashable], examples: pd.DataFrame, words: pd.DataFrame
) -> dict:
    """Each query's word: its name if that is a word, or else the word at its example, if any."""
    pairs = _token_matches(examples, words, ["item"])[::-1]  # so that the best is read last
    aligned = dict(
        zip(examples["query"].iloc[pairs["first"]], words.label.iloc[pairs.second], strict=True)
    )
    known = set(words.label)
    return {query: query if query in known else aligned.get(query) for query in queries}


def average_precisions(
    hits: pd.DataFrame, sought: Mapping, given: pd.DataFrame, words: pd.DataFrame
) -> pd.Series:
    """By query; NaN where its word in `sought` occurs nowhere but at its `given` spans.

    `hits` (query, item, start, end, cost) are ranked by cost. One is right if it shares half of the
    longer span with a token of the word that no better hit has found.
    """
    wanted = pd.DataFrame(sought.items(), columns=["query", "label"], dtype=object)
    tokens = wanted.merge(words.astype({"label": object}))
    tokens = tokens.drop(index=_token_matches(given, tokens).second)
    ranked = hits.sort_values("cost", kind="stable")
    ranked["rank"] = ranked.groupby("query").cumcount() + 1
    best = _token_matches(ranked, tokens).drop_duplicates("first").sort_values("first")
    right = ranked.iloc[best.drop_duplicates("second")["first"]]
    precision = (right.groupby("query").cumcount() + 1) / right["rank"]
    totals = precision.groupby(right["query"]).sum().reindex(wanted["query"], fill_value=0.0)
    return totals / tokens["query"].value_counts().reindex(totals.index)


def _token_matches(
    spans: pd.DataFrame, tokens: pd.DataFrame, on: Sequence[str] = ("query", "item")
) -> pd.DataFrame:
    return sharing_half(overlaps(spans, tokens, on), "longer")
