"""Search by example in recordings: bands, what is known already, new hits and events."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import realpath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.sheets.answers import NO, UNSURE, YES
from torchcrowd.data.spans import BOX_COLUMNS, overlaps, span_clips, span_table
from torchcrowd.dtw.feedback import learn_verdicts, least_scores
from torchcrowd.dtw.options import DEFAULT_TOP_K, ENCODER_FEEDBACK, SearchOptions
from torchcrowd.dtw.overlaps import keep_disjoint
from torchcrowd.dtw.searching import MAX_QUERY_FRAMES, Searcher
from torchcrowd.dtw.tracks import sound_extent
from torchcrowd.errors import Finding, InputError, listing, number_of
from torchcrowd.evaluation.purity import average_precisions, words_of_queries
from torchcrowd.features.frames import log_mel_spectra
from torchcrowd.features.frontend import Framing, analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.settings import analysis_of, resolve_settings
from torchcrowd.options import check_range
from torchcrowd.retrieval.bands import (
    NarrowBandError,
    advise_encoder,
    choose_band,
    choose_frames,
    frame_format,
    share_bands,
)
from torchcrowd.retrieval.corpus import Band, Corpus, timed_spans

ENCODER_GAIN = "finds half as many words again, and up to three times as many from other speakers"
# A judged span may hold several hits.
HITS_PER_SPAN = 3
# An event's confidence is 1 - cost / chance. Unlike the score, it does not fall when the label
# makes up much of the corpus. Event F changes little from 0.35 to 0.45, on birdsong and on words.
MIN_CONFIDENCE = 0.4
# Mean average precision is taken over this many hits of each query, however many are listed.
SCORED_HITS = 1000
KNOWN_COLUMNS = ["query", "label", "start", "end", *BOX_COLUMNS, "own", "cost", "score", "verdict"]


class SearchResults(NamedTuple):
    """`summary` has a row for each query, and the other tables are span tables.

    `events` is None unless examples have labels. `examples` are trimmed as they were sought.
    `figures` and `details` make up metrics.json.
    """

    hits: pd.DataFrame
    events: pd.DataFrame | None
    summary: pd.DataFrame
    figures: dict[str, float]
    details: dict[str, Any]
    examples: pd.DataFrame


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
    `label`, and a `verdict` of yes, no or ?. To give a hit another label, give a no for its query
    and a yes for that label. The rest are the flags of `torchcrowd search`, with `SearchOptions` as
    `options`; --gold and --export belong to the command.
    """
    if examples.empty or not {"item", "path"}.issubset(examples):
        raise InputError("examples must have a row for each, with the columns item and path.")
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
    labelled = (labels != "").any()
    queries = _checked_queries(examples, labels.mask(labels == "", examples["item"]), corpus)
    names = queries.table.label
    verdicts = _checked_verdicts(verdicts, precision, corpus)
    tokens = corpus.alignments(words, "word")
    groups = None if per is None else _groups_of(corpus, per)
    corpus.runtime.say(
        f"{number_of(len(names), 'examples')} of "
        f"{number_of(names.nunique(), 'queries', 'query')}; {corpus}"
    )

    # Only a label says what a sound is, and so what it is not.
    confirmed = verdicts[verdicts.verdict == YES]
    transcribed = pd.concat([timed_spans(queries.spans), confirmed]) if labelled else verdicts[:0]
    boxes = {name: queries.keep(names == name).box for name in names.unique()}
    one_band = corpus.settings.band or corpus.settings.encoder
    bands = [list(boxes)] if one_band else share_bands(boxes)
    parts, rankings, analyses, unresolved = [], [], [], []
    for sharing in bands:
        given = queries.keep(names.isin(sharing))
        try:
            band = _BandSearch(corpus, given, boxes, verdicts, transcribed, settings)
        except NarrowBandError:
            unresolved.append(timed_spans(given.spans).assign(sought=False))
            if len(unresolved) == len(bands):
                raise
            continue
        if words:
            rankings.append(band.new_hits(SCORED_HITS))
        hits, candidates = band.hits_and_candidates(groups, precision, labelled)
        parts.append((band.examples, band.verdicts, hits, candidates))
        analyses.append(band.analysis)
        del band  # Its frames may fill the memory.
    examples, rescored, new, candidates = map(pd.concat, zip(*parts, strict=True))
    examples = pd.concat([examples, *unresolved]).assign(query=lambda spans: spans.label)
    _report_short(examples, corpus)
    advise_encoder(corpus, ENCODER_GAIN, analyses[-1])

    known = _known_spans(examples, confirmed.join(rescored[["cost", "score"]]), corpus)
    summary = pd.DataFrame(index=pd.Index([*boxes, *confirmed.label], name="query").unique())
    hits = summary.reset_index().merge(pd.concat([known, new]))  # in the order of the queries
    summary = _summarise(summary, examples, hits, verdicts)
    figures: dict[str, float] = {"queries": len(summary), "hits": len(hits)}
    if tokens is not None:
        sought = words_of_queries(summary.index, known[known.own], tokens)
        # A confirmed hit is no more a find than an example is.
        precisions = average_precisions(pd.concat(rankings), sought, known, tokens)
        summary["average_precision"] = precisions
        figures["mean_average_precision"] = precisions.mean()
        corpus.runtime.say(
            Finding(
                f"Mean average precision is {precisions.mean():.3f} at {SCORED_HITS:,} hits a "
                f"query, over the {number_of(precisions.count(), 'queries whose', 'query whose')} "
                "word occurs elsewhere in the alignments."
            )
        )
    details = {
        "verdicts": verdicts.verdict.value_counts().to_dict(),
        "feedback": settings.feedback or 0,
    }
    if not corpus.ready_made:
        details["analysis"], *details["other_analyses"] = map(analysis_of, filter(None, analyses))
    events = _events(known, candidates) if labelled else None
    if events is not None:
        summary["events"] = _counts(events, summary)
        figures["events"] = len(events)
    return SearchResults(hits, events, summary.reset_index(), figures, details, examples)


class _BandSearch:
    """The search for queries that share a band, in the light of the verdicts on their hits.

    A query that has verdicts learns from them. Its examples and judged spans then take no room from
    the hits that are new, and nor do the places that are `transcribed` under other labels.
    """

    def __init__(
        self,
        corpus: Corpus,
        given: Corpus,
        boxes: Mapping[str, Band | None],
        verdicts: pd.DataFrame,
        transcribed: pd.DataFrame,
        options: SearchOptions,
    ) -> None:
        self.corpus, self.transcribed, self.options = corpus, transcribed, options
        limits = {name: box for name, box in boxes.items() if box}
        self.boxes = pd.DataFrame.from_dict(limits, "index", float, BOX_COLUMNS)
        band = choose_band(given.box, corpus, given)
        queries = _trimmed(given, band)
        self.examples = examples = timed_spans(queries.spans)
        seconds = examples.end - examples.start
        form = frame_format(corpus, band, seconds.median(), queries)
        self.analysis = form.analysis
        max_seconds = (MAX_QUERY_FRAMES - 2) / form.per_second
        if seconds.max() > max_seconds:
            raise InputError(
                f"--queries: a query may last {max_seconds:.0f} s, unlike "
                f"{listing(examples['item'][seconds > max_seconds])}. Mark the words with start "
                "and end."
            )

        verdicts = verdicts[verdicts.label.isin(examples.label)]
        verdicts = verdicts[~is_covered(verdicts, examples, "label")].assign(cost=np.nan)
        heard = verdicts[verdicts.verdict != UNSURE]
        # An encoder hears a word better in its silence, which would spoil the statistics of MFCCs.
        alone = () if band.encoder else set(queries.clips) - set(given.clips)
        tracks = corpus.tracks(form, seconds.median(), [*queries.clips, *span_clips(heard)], alone)
        # Arrays of tracks can be indexed by masks.
        edges = np.cumsum([len(corpus.clips), len(examples)])
        recordings, query_tracks, heard_tracks = np.split(np.array(tracks), edges)
        examples["sought"] = [len(track.frames) > 0 for track in query_tracks]
        query_tracks, labels = query_tracks[examples.sought], examples.label[examples.sought]

        for label in set(heard.label) & set(labels):
            of_label, is_heard = labels == label, heard.label == label
            query_tracks[of_label], verdicts.loc[heard.index[is_heard], "cost"] = learn_verdicts(
                query_tracks[of_label].tolist(),
                heard_tracks[is_heard].tolist(),
                heard.verdict[is_heard] == YES,
                distance=options.distance,
                steps=options.steps,
            )
        # Verdicts are a better guide than the best hits taken on trust.
        self.searcher = Searcher(
            query_tracks.tolist(),
            recordings.tolist(),
            labels,
            options,
            score=True,
            without_feedback=heard.label,
            **corpus.runtime.for_tasks,
        )
        self.verdicts = self._scored(verdicts.assign(query=verdicts.label))

    def hits_and_candidates(
        self, groups: Sequence[str] | None, precision: float | None, labelled: bool
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The new hits to list, and those that compete to be events."""
        top_k, threshold = self.options.top_k, self.options.threshold
        unlimited = top_k is None and threshold is None and groups is None
        scales = self.searcher.scales
        if precision is None:
            candidates = hits = self.new_hits(top_k, threshold, groups)
            if labelled and unlimited:
                candidates = self.new_hits(None, (1 - MIN_CONFIDENCE) * scales.chance)
        else:
            judged = self.verdicts[self.verdicts.verdict != UNSURE]
            judged = judged.assign(right=judged.verdict == YES)
            min_scores = least_scores(judged, scales.index, precision)
            self.examples["min_score"] = self.examples.label.map(min_scores[min_scores < np.inf])
            max_costs = scales.zero - min_scores * scales.chance
            hits = self.new_hits(top_k, max_costs if unlimited else threshold, groups)
            candidates = hits = hits[hits.cost <= max_costs[hits.label].array]
        # Costs choose between labels better than confidences do, but each band's have their scale.
        return hits, candidates.assign(relative_cost=candidates.cost / scales.chance.mean())

    def new_hits(
        self,
        top_k: int | None,
        threshold: float | pd.Series | None = None,
        groups: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """The hits that are not examples, confirmed, rejected or transcribed."""
        learnt = self.examples[self.examples.label.isin(self.verdicts.label)]
        judged = pd.concat([learnt, self.verdicts])

        def locate(ranked: pd.DataFrame) -> pd.DataFrame:
            low, high = self.boxes.reindex(ranked["query"]).to_numpy().T
            return self.corpus.locate(
                ranked.assign(label=ranked["query"], low_hz=low, high_hz=high)
            )

        def takes_no_room(ranked: pd.DataFrame) -> np.ndarray:
            hits = locate(ranked)
            is_own = is_covered(hits, self.examples, "label")
            is_judged = is_covered(hits, judged, "label")
            return is_judged | (is_covered(hits, self.transcribed) & ~is_own)

        most_judged = judged.label.value_counts().to_numpy().max(initial=0)
        expected = HITS_PER_SPAN * most_judged + min(len(self.transcribed), top_k or DEFAULT_TOP_K)
        hits = locate(self.searcher.rank(top_k, threshold, groups, takes_no_room, expected))

        is_unsure = self.verdicts.verdict == UNSURE
        settled = pd.concat([self.examples, self.verdicts[~is_unsure]])
        hits = hits[~is_covered(hits, settled, "label") & ~is_covered(hits, self.transcribed)]
        verdict = np.where(is_covered(hits, self.verdicts[is_unsure], "label"), UNSURE, "")
        return self._scored(hits.assign(verdict=verdict, own=False))

    def _scored(self, hits: pd.DataFrame) -> pd.DataFrame:
        return self.searcher.scored(hits).round({"cost": 6, "score": 2})


def _known_spans(examples: pd.DataFrame, confirmed: pd.DataFrame, corpus: Corpus) -> pd.DataFrame:
    """What a person marked or confirmed, where it lies in this corpus: the examples first."""
    # A query without examples is given a confirmed hit as one, which keeps its verdict.
    verdicts = confirmed[["label", "path", "start", "end", "verdict"]].drop_duplicates()
    marked = examples.merge(verdicts, "left").fillna({"verdict": ""})
    marked = marked.assign(own=True, cost=0.0, score=1.0)
    others = confirmed[~is_covered(confirmed, examples, "label")].sort_values("cost", kind="stable")
    spans = pd.concat([marked, others.assign(own=False, query=others.label)])
    pairs = _coinciding(spans, corpus.spans.drop(columns=BOX_COLUMNS))
    pairs = pairs.loc[pairs.groupby("first").shared.idxmax()]  # the clip that holds most of it
    return corpus.locate(spans[KNOWN_COLUMNS].iloc[pairs["first"]].assign(item=pairs.second.array))


def _events(known: pd.DataFrame, candidates: pd.DataFrame) -> pd.DataFrame:
    """All that is `known`, and the best of the candidates that keep clear of it."""
    candidates = candidates.reset_index(drop=True)
    found = best_labels(candidates.drop(_coinciding(candidates, known)["first"]), "relative_cost")
    found["confidence"] = (1 - found.cost / found.chance).clip(0, 1).round(3)
    events = pd.concat([known.assign(confidence=1.0), found])
    return events.sort_values(["item", "start"], ignore_index=True)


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


def _checked_queries(examples: pd.DataFrame, labels: pd.Series, corpus: Corpus) -> Corpus:
    """Whether an example is too short shows only when it is cut from its recording's frames."""
    table = examples.assign(label=labels).set_index("item")
    settings = replace(corpus.settings, min_samples=0)
    return replace(corpus, settings=settings, table=table, clips=span_clips(examples)).checked()


def _report_short(examples: pd.DataFrame, corpus: Corpus) -> None:
    short = examples[~examples.sought]
    places = listing(
        f"{span.label} at {span.start:g}-{span.end:g} s of {Path(span.path).name}"
        for span in short.itertuples()
    )
    if not examples.sought.any():
        raise InputError(
            f"--queries: no frame fits in {places}. Lengthen the spans, or lower --hop."
        )
    if len(short):
        corpus.runtime.warn(
            f"{len(short):,} of the {len(examples):,} examples are shorter than a frame of their "
            f"band, and are kept but not sought: {places}."
        )


def _checked_verdicts(
    verdicts: pd.DataFrame | None, precision: float | None, corpus: Corpus
) -> pd.DataFrame:
    """The rows that have a verdict, as a span table."""
    if verdicts is None:
        verdicts = span_table([]).assign(label="", verdict="")
    if not {"path", "label", "verdict"}.issubset(verdicts):
        raise InputError("verdicts must have the columns path, label (the query) and verdict.")
    verdicts = verdicts[verdicts.verdict.fillna("") != ""]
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
    if len(verdicts):
        corpus.runtime.say(
            f"The queries learn from {confirmed:,} confirmed and {rejected:,} rejected hits."
        )
    spans = span_table(span_clips(verdicts.assign(item=verdicts.label)))
    return spans.assign(label=verdicts.label.array, verdict=verdicts.verdict.array)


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
    summary: pd.DataFrame, examples: pd.DataFrame, hits: pd.DataFrame, verdicts: pd.DataFrame
) -> pd.DataFrame:
    """`summary` comes with only its index of queries."""
    summary["examples"] = _counts(examples, summary)
    summary["hits"] = _counts(hits, summary)
    if len(verdicts):
        summary["confirmed"] = _counts(verdicts[verdicts.verdict == YES], summary)
        summary["rejected"] = _counts(verdicts[verdicts.verdict == NO], summary)
    new = hits[~hits.own & (hits.verdict == "")]
    summary["new"] = _counts(new, summary)
    summary["best_score"] = new.groupby("query").score.max()
    if "min_score" in examples:
        summary["min_score"] = examples.groupby("label").min_score.first()
    return summary


def _counts(spans: pd.DataFrame, summary: pd.DataFrame) -> pd.Series:
    """How many spans each query of the summary has."""
    return spans.label.value_counts().reindex(summary.index, fill_value=0)


def best_labels(hits: pd.DataFrame, cost: str = "cost") -> pd.DataFrame:
    """The hits that overlap no better one that is kept.

    Sounds may coincide if their frequency boxes are apart.
    """
    distinct, box_of_hit = np.unique(_boxes(hits), axis=0, return_inverse=True)
    lows, highs = distinct.T
    starts_band = lows[1:] >= np.maximum.accumulate(highs)[:-1]
    bands = np.r_[0, starts_band.cumsum()][box_of_hit.ravel()]
    rivals = hits.groupby(["item", bands]).ngroup()
    ranked = hits.assign(rivals=rivals).sort_values(["rivals", cost])
    return ranked[keep_disjoint(ranked.rivals, ranked.start, ranked.end)].drop(columns="rivals")


def is_covered(spans: pd.DataFrame, marks: pd.DataFrame, *on: str) -> np.ndarray:
    """Which spans lie half within the marks, even if across several, or hold half of one."""
    pairs = _coinciding(spans, marks, *on)
    return np.bincount(pairs["first"], pairs.shared / pairs.shorter, len(spans)) >= 0.5


def _coinciding(first: pd.DataFrame, second: pd.DataFrame, *on: str) -> pd.DataFrame:
    """The `overlaps` in a channel of a file, however its path is spelt, whose boxes overlap too."""
    real = {path: realpath(path) for path in {*first.path, *second.path}}
    first, second = (spans.assign(path=spans.path.map(real)) for spans in (first, second))
    pairs = overlaps(first, second, ["path", "channel", *on])
    low, high = _boxes(first)[pairs["first"]].T
    other_low, other_high = _boxes(second)[pairs.second].T
    return pairs[(low < other_high) & (other_low < high)]


def _boxes(spans: pd.DataFrame) -> np.ndarray:
    """[spans, 2]. No box means every frequency."""
    boxes = spans.reindex(columns=BOX_COLUMNS).fillna({"low_hz": 0, "high_hz": np.inf})
    return boxes.to_numpy(float)
