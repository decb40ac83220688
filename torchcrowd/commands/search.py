"""`torchcrowd search`: where else is this said?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.reading import read_alignments
from torchcrowd.data.annotations.writing import Exporter
from torchcrowd.data.audio import Clip
from torchcrowd.data.manifest import BOX_COLUMNS, Manifest, read_manifest
from torchcrowd.data.spans import span_clips
from torchcrowd.data.tables import write_table
from torchcrowd.dtw.events import MIN_CONFIDENCE, best_labels, confidence
from torchcrowd.dtw.options import ENCODER_FEEDBACK, SearchOptions
from torchcrowd.dtw.searching import MAX_QUERY_FRAMES
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.terms import average_precisions, words_of_queries
from torchcrowd.events.scoring import Gold
from torchcrowd.options import subset
from torchcrowd.report.terms import hit_sections, labelled_section
from torchcrowd.retrieval.bands import box_of, share_bands, sound_of_files, with_boxes
from torchcrowd.retrieval.corpus import Corpus, FrameSource, channel_column, whole_file
from torchcrowd.retrieval.hits import Seeker, within_limits
from torchcrowd.retrieval.spans import NO, YES
from torchcrowd.review.answers import recall_search
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import SearchConfig

HIT_COLUMNS = [
    "query",
    "item",
    "start",
    "end",
    "cost",
    "own",
    *BOX_COLUMNS,
    "score",
    "group",
    "verdict",
    "path",
]
EVENT_COLUMNS = ["item", "start", "end", "label", "confidence", "path", *BOX_COLUMNS]
ENCODER_GAIN = "finds half as many words again, and up to three times as many from other speakers"
# Mean average precision is taken over this many hits of each query, however many are listed.
SCORED_HITS = 1000
LIKELY_SCORE = 0.5


class _Found(NamedTuple):
    """The examples' places, the listed hits, the longer ranking that --words scores, and the
    candidates for events.

    The places have their query's `threshold` for --precision.
    """

    places: pd.DataFrame
    hits: pd.DataFrame
    ranking: pd.DataFrame
    candidates: pd.DataFrame


def run(config: SearchConfig, context: Context) -> Outcome:
    if config.encoder and config.project is None:
        # Narrower frames save time, which only discovery needs, and an encoder's lose precision by
        # it.
        config = replace(config, project=False)
    if config.encoder and config.feedback is None and not config.posteriorgram:
        # With weaker frames, too many of the first hits are wrong.
        config = replace(config, feedback=ENCODER_FEEDBACK)
    if config.audio is None or not config.queries:
        raise InputError(
            "Pass --queries, the spoken examples, and --audio, the recordings to search."
        )
    options = subset(config, SearchOptions)
    manifest = read_manifest(config.audio, config)
    source = FrameSource(config, context, manifest.clips[0])
    examples, verdicts = recall_search(config, manifest.clips, context)
    queries, corpus = _check_examples(examples, source), source.check(manifest)
    verdicts = verdicts[verdicts.label.isin(examples["query"])]
    verdicts = _check_verdicts(verdicts, source, corpus, config.precision)
    exporter = Exporter(config, corpus.clips, context.warn)
    options = replace(options, distance=source.distance(options.distance))
    words = (
        None
        if config.words is None
        else read_alignments(config.words, "word", corpus.table.index, config)
    )
    per = None if config.per is None else _groups_of(corpus, config.per)
    names = _query_names(queries)
    labelled = bool((queries.table["label"] != "").any())
    if config.gold and not labelled:
        raise InputError(
            "--gold scores events, which need labelled examples. Give each of --queries a label."
        )
    gold = config.gold and Gold(
        config.gold,
        corpus.clips,
        corpus.infos,
        config,
        background=config.background,
        say=context.say,
        warn=context.warn,
    )
    by_label = bool(gold and gold.seek(names))
    context.say(f"{len(names):,} examples of {names.nunique():,} queries; {corpus.describe()}")

    boxes = {
        name: box_of(queries.keep(rows.index).recordings)
        for name, rows in names.groupby(names, sort=False)
    }
    groups = [list(boxes)] if config.band or config.encoder else share_bands(boxes)
    grouped = [queries.keep(np.flatnonzero(names.isin(group))) for group in groups]
    results = [
        _search(
            source,
            corpus,
            group,
            verdicts,
            options,
            per,
            config.precision,
            scored=words is not None,
            labelled=labelled,
        )
        for group in grouped
    ]
    places, hits, ranking, candidates = (
        _by_query(tables, list(boxes)) for tables in zip(*results, strict=True)
    )
    source.advise(ENCODER_GAIN, corpus)
    places, hits, candidates = (
        with_boxes(spans, [boxes[name] for name in spans["query"]])
        for spans in (places, hits, candidates)
    )
    own_places = _in_corpus(places, corpus)
    hits["own"] = _overlaps(hits, own_places)
    if config.precision == 1:
        hits, candidates = (
            spans[_overlaps(spans, own_places) | (spans.verdict == YES)]
            for spans in (hits, candidates)
        )
    if (speakers := corpus.speakers) is not None:
        hits["group"] = speakers.loc[hits["item"]].to_numpy()

    write_table(hits.filter(HIT_COLUMNS).join(channel_column(hits)), context.folder / "hits.csv")
    review = corpus.as_manifest(hits).assign(
        cost=hits.cost, score=hits.score, own=hits.own, verdict=hits.verdict
    )
    write_table(review, context.folder / "review.csv")
    outcome = _outcome(hits, ranking, places, own_places, verdicts, words, context)
    learnt_from = {
        "verdicts": verdicts.verdict.value_counts().to_dict(),
        "feedback": options.feedback or 0,
    }
    outcome = replace(outcome, metrics=outcome.metrics | learnt_from)
    if not labelled:
        exporter.write(hits, context.folder, config.out)
        return outcome
    events = best_labels(candidates, "relative_cost")
    events = events.assign(confidence=confidence(events).round(3).mask(events.verdict == YES, 1.0))
    write_table(
        events.filter(EVENT_COLUMNS).join(channel_column(events)), context.folder / "events.csv"
    )
    exporter.write(events, context.folder, config.out)
    context.say(f"events.csv has {len(events):,} sounds, each under the label that fits it best.")
    scores = gold.score(events, labelled=by_label, examples=own_places) if gold else {}
    return _with_events(outcome, events, scores)


def _search(
    source: FrameSource,
    corpus: Corpus,
    given: Corpus,
    verdicts: pd.DataFrame,
    options: SearchOptions,
    per: list[str] | None,
    precision: float | None,
    *,
    scored: bool,
    labelled: bool,
) -> _Found:
    """Search for the `given` queries, which share a band."""
    context = source.context
    source.choose_band(box_of(given.recordings), corpus, given)
    queries = _trim_queries(source, given)
    trimmed = {new for new, old in zip(queries.clips, given.clips, strict=True) if new is not old}
    if (silence := given.seconds - queries.seconds) > 0.01:
        context.say(f"{silence:,.2f} s of silence around the queries is left out.")
    places = _places(queries)
    word_seconds = float((places.end - places.start).median())
    source.settle(word_seconds, corpus, queries)
    _check_lengths(places, source.per_second)

    # An encoder hears a word better with the silence around it, which would only spoil the
    # statistics of MFCCs.
    alone = () if source.settings.encoder else trimmed
    verdicts = verdicts[verdicts.label.isin(places["query"])]
    judged = verdicts["clip"].dropna()
    prepared = source.tracks(corpus.clips, [*queries.clips, *judged], word_seconds, alone=alone)
    first_query, first_judged = len(corpus.clips), len(corpus.clips) + len(queries.clips)
    tracks, query_tracks = prepared[:first_query], prepared[first_query:first_judged]
    if empty := [
        clip.item
        for clip, track in zip(queries.clips, query_tracks, strict=True)
        if not len(track.frames)
    ]:
        raise InputError(
            f"--queries: no frame fits in {listing(empty)}. Lengthen the spans, or lower --hop."
        )

    verdicts = verdicts.assign(track=pd.Series(prepared[first_judged:], judged.index, object))
    seeker = Seeker(corpus, tracks, places.assign(track=query_tracks), verdicts, options, context)
    candidates = hits = seeker.find(options, per)
    ranking = seeker.find(replace(options, top_k=SCORED_HITS, threshold=None)) if scored else hits
    chance = seeker.scales.chance
    unlimited = options.top_k is None and options.threshold is None and per is None
    if precision is not None and precision < 1:
        limits = seeker.cost_limits(precision)
        places["threshold"] = places["query"].map(limits)
        if unlimited and (limits > 0).any():
            hits = seeker.find_within(options, limits)
        candidates = hits = within_limits(hits, limits)
    elif labelled and len(hits) and unlimited and precision is None:
        candidates = seeker.find_within(options, (1 - MIN_CONFIDENCE) * chance)

    # Costs choose between labels better than confidences do, but each band's are on a scale of its
    # own.
    candidates = candidates.assign(relative_cost=candidates.cost / chance.mean())
    known = seeker.known()
    candidates = pd.concat([known.assign(relative_cost=-1.0), candidates], ignore_index=True)
    return _Found(places, pd.concat([known, hits], ignore_index=True), ranking, candidates)


def _with_events(outcome: Outcome, events: pd.DataFrame, scores: dict[str, float]) -> Outcome:
    figures = {"events": len(events), **scores}
    assert outcome.summary is not None
    counts = events.label.value_counts().reindex(outcome.summary["query"], fill_value=0)
    return replace(
        outcome,
        title=f"{len(events):,} events and {outcome.title}",
        metrics=outcome.metrics | figures,
        sections=[labelled_section(events, figures), *outcome.sections],
        summary=outcome.summary.assign(events=counts.to_numpy()),
        headline=outcome.headline | figures,
    )


def _groups_of(corpus: Corpus, per: str) -> list[str]:
    """Each clip's value of what --per names."""
    if per in corpus.table:
        return list(corpus.table[per])
    if per == "item":
        return list(corpus.table.index)
    if per == "recording":
        return [str(whole_file(clip).path) for clip in corpus.clips]
    if per in ("speaker", "group") and corpus.speakers is not None:
        return list(corpus.speakers)
    raise InputError(
        f"--per {per}: --audio has no such column. Add it to a manifest, or choose from "
        f"{listing(['recording', *corpus.table.columns])}."
    )


def _by_query(tables: Sequence[pd.DataFrame], names: list[str]) -> pd.DataFrame:
    order = {name: position for position, name in enumerate(names)}
    return pd.concat(tables).sort_values(
        "query", key=lambda query: query.map(order), kind="stable", ignore_index=True
    )


def _trim_queries(source: FrameSource, queries: Corpus) -> Corpus:
    """The queries, with those that are whole files narrowed to their sound.

    A span stays as it was marked.
    """
    whole = np.flatnonzero([clip.start is None and clip.end is None for clip in queries.clips])
    if source.ready_made or not source.config.skip_pauses or not len(whole):
        return queries
    files = queries.keep(whole)
    trimmed = dict(
        zip(whole.tolist(), sound_of_files(files.clips, files.infos, source.settings), strict=True)
    )
    return replace(queries, clips=[trimmed.get(k, clip) for k, clip in enumerate(queries.clips)])


def _check_examples(examples: pd.DataFrame, source: FrameSource) -> Corpus:
    clips = span_clips(examples)
    usable = source.check(Manifest(clips))
    kept = set(map(id, usable.clips))
    return replace(
        usable, table=examples[[id(clip) in kept for clip in clips]].set_index("item")[["label"]]
    )


def _check_verdicts(
    verdicts: pd.DataFrame, source: FrameSource, corpus: Corpus, precision: float | None
) -> pd.DataFrame:
    """The verdicts on the queries' hits, each with its `clip`, or None if its recording can no
    longer be heard.
    """
    context = source.context
    if precision is not None and not (verdicts.verdict == YES).any():
        raise InputError(
            "--precision needs verdicts, and no hit is confirmed. Search without it, judge the "
            "hits with `listen` or in hits.csv, and pass that run as --queries."
        )
    clips = span_clips(verdicts)
    elsewhere = {whole_file(clip) for clip in clips} - {whole_file(clip) for clip in corpus.clips}
    gone = {file.path for file in elsewhere if not source.can_read(file.path)}
    if gone:
        context.warn(
            f"{len(gone):,} judged recordings cannot be read ({listing(sorted(gone), 3)}), so "
            "teach nothing."
        )
    if len(verdicts):
        confirmed, rejected = ((verdicts.verdict == verdict).sum() for verdict in (YES, NO))
        context.say(
            f"The queries learn from {confirmed:,} confirmed and {rejected:,} rejected hits."
        )
    heard: list[Clip | None] = [None if whole_file(clip).path in gone else clip for clip in clips]
    return verdicts.assign(clip=pd.Series(heard, verdicts.index, object))


def _query_names(queries: Corpus) -> pd.Series:
    """Each example's query: its label, or else its own id."""
    items = queries.table.index.to_numpy()
    labels = queries.table["label"].to_numpy()
    return pd.Series(np.where(labels == "", items, labels))


def _places(queries: Corpus) -> pd.DataFrame:
    """Each example's span, query and file."""
    starts = np.array([clip.start or 0.0 for clip in queries.clips])
    ends = np.array([np.inf if clip.end is None else clip.end for clip in queries.clips])
    places = queries.spans(np.arange(len(starts)), starts, ends)
    return places.assign(
        query=_query_names(queries), file=[whole_file(clip).path for clip in queries.clips]
    )


def _check_lengths(places: pd.DataFrame, frames_per_second: float) -> None:
    most = (MAX_QUERY_FRAMES - 2) / frames_per_second
    if len(long := places["item"][places.end - places.start > most]):
        raise InputError(
            f"--queries: a query may last {most:.0f} s, unlike {listing(long)}. Mark the words "
            "with start and end."
        )


def _in_corpus(places: pd.DataFrame, corpus: Corpus) -> pd.DataFrame:
    """The examples' spans, under every item of the corpus that lies in the same channel of the same
    file.
    """
    files = pd.DataFrame(
        {"file": [whole_file(clip).path for clip in corpus.clips], "item": corpus.table.index}
    )
    files["searched"] = np.array([clip.channel for clip in corpus.clips], object)
    both = places[["query", "start", "end", "file", "channel"]].merge(files)
    # With no channel named, all are heard.
    same_channel = both.channel.isna() | both.searched.isna() | (both.channel == both.searched)
    return both.loc[same_channel, ["query", "start", "end", "item"]]


def _overlaps(hits: pd.DataFrame, places: pd.DataFrame) -> np.ndarray:
    joined = (
        hits[["query", "item", "start", "end"]].reset_index().merge(places, on=["query", "item"])
    )
    return hits.index.isin(
        joined["index"][(joined.start_x < joined.end_y) & (joined.start_y < joined.end_x)]
    )


def _outcome(
    hits: pd.DataFrame,
    ranking: pd.DataFrame,
    places: pd.DataFrame,
    own_places: pd.DataFrame,
    verdicts: pd.DataFrame,
    words: pd.DataFrame | None,
    context: Context,
) -> Outcome:
    summary = places.groupby("query", sort=False).size().to_frame("examples")
    summary["hits"] = hits["query"].value_counts().reindex(summary.index, fill_value=0)
    if len(verdicts):
        for column, verdict in (("confirmed", YES), ("rejected", NO)):
            counts = verdicts.label[verdicts.verdict == verdict].value_counts()
            summary[column] = counts.reindex(summary.index, fill_value=0)
    if "threshold" in places:
        summary["threshold"] = places.groupby("query").threshold.first()
    elsewhere = hits[~hits.own & (hits.verdict != YES)]
    summary["likely"] = (elsewhere.score >= LIKELY_SCORE).groupby(elsewhere["query"]).sum()
    summary["likely"] = summary.likely.fillna(0).astype(int)
    summary["best_cost"] = elsewhere.groupby("query").cost.min()
    context.say(
        f"{summary.likely.sum():,} of the {len(elsewhere):,} new hits score {LIKELY_SCORE:g} or "
        "more, and are likely to be right."
    )
    figures: dict[str, float] = {"queries": len(summary), "hits": len(hits)}
    if words is not None:
        sought = words_of_queries(summary.index, own_places, words)
        ranking = ranking[~_overlaps(ranking, own_places)]
        # A confirmed hit is no more a find than an example is.
        given = pd.concat(
            [own_places, hits.loc[hits.verdict == YES, own_places.columns]], ignore_index=True
        )
        summary["average_precision"] = average_precisions(ranking, sought, given, words)
        figures["mean_average_precision"] = summary.average_precision.mean()
        figures["listed_mean_average_precision"] = average_precisions(
            elsewhere, sought, given, words
        ).mean()
        scored = summary.average_precision.count()
        context.say(
            f"Mean average precision {figures['mean_average_precision']:.3f} at {SCORED_HITS:,} "
            f"hits a query, and {figures['listed_mean_average_precision']:.3f} for those listed, "
            f"over the {scored:,} queries whose word occurs elsewhere in the alignments."
        )
    summary = summary.reset_index()
    return Outcome(
        title=f"{len(hits):,} hits for {len(summary):,} queries",
        metrics=figures,
        sections=hit_sections(summary, places, hits),
        summary=summary,
        headline=figures,
    )
