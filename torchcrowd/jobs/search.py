"""`torchcrowd search`: where else is this said?"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.reading import read_alignments
from torchcrowd.data.manifest import BOX_COLUMNS, Manifest, read_manifest
from torchcrowd.data.tables import write_table
from torchcrowd.dtw.options import ENCODER_FEEDBACK, SearchOptions
from torchcrowd.dtw.scores import LIKELY_SCORE
from torchcrowd.dtw.searching import MAX_QUERY_FRAMES, search
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.terms import average_precisions, words_of_queries
from torchcrowd.jobs.bands import box_of, share_bands, sound_of_files, with_boxes
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.corpus import Corpus, FrameSource, channel_column, whole_file
from torchcrowd.jobs.exports import Exporter
from torchcrowd.jobs.schema import SearchConfig
from torchcrowd.options import subset
from torchcrowd.report.terms import hit_sections

CONFIRMED = ("yes", "y", "true", "1", "1.0", "x", "ok")
UNCONFIRMED = ("", "no", "n", "false", "0", "0.0", "?")
HIT_COLUMNS = ["query", "item", "start", "end", "cost", "own", *BOX_COLUMNS, "score", "group"]
ENCODER_GAIN = "finds half as many words again, and up to three times as many from other speakers"
# Mean average precision is taken over this many hits of each query, however many are listed.
SCORED_HITS = 1000


def run(config: SearchConfig, context: Context) -> Outcome:
    if config.encoder and config.project is None:
        # Narrower frames save time, which only discovery needs, and an encoder's lose precision by it.
        config = replace(config, project=False)
    if config.encoder and config.feedback is None and not config.posteriorgram:
        # With weaker frames, too many of the first hits are wrong.
        config = replace(config, feedback=ENCODER_FEEDBACK)
    if config.audio is None or config.queries is None:
        raise InputError("Pass --queries, the spoken examples, and --audio, the recordings to search.")
    options = subset(config, SearchOptions)
    manifest = read_manifest(config.audio, config)
    source = FrameSource(config, context, manifest.clips[0])
    examples = read_manifest(config.queries, replace(config, tier=config.query_tier or config.tier))
    queries, corpus = source.check(_confirmed(examples, config.queries, context)), source.check(manifest)
    exporter = Exporter(config, context, corpus.clips)
    options = replace(options, distance=source.distance(options.distance))
    words = None if config.words is None else read_alignments(config.words, "word", corpus.table.index, config)
    per = None if config.per is None else _groups_of(corpus, config.per)
    names = _query_names(queries)
    context.say(f"{len(names):,} examples of {names.nunique():,} queries; {corpus.describe()}")

    boxes = {name: box_of(queries.keep(rows.index).recordings) for name, rows in names.groupby(names, sort=False)}
    groups = [list(boxes)] if config.band or config.encoder else share_bands(boxes)
    grouped = [queries.keep(np.flatnonzero(names.isin(group))) for group in groups]
    results = [_search(source, corpus, group, options, per, scored=words is not None) for group in grouped]
    places, hits, ranking = (_by_query(tables, list(boxes)) for tables in zip(*results, strict=True))
    source.advise(ENCODER_GAIN, corpus)
    hits = with_boxes(hits, [boxes[name] for name in hits["query"]])
    own_places = _in_corpus(places, corpus)
    hits["own"] = _overlaps(hits, own_places)
    if (speakers := corpus.speakers) is not None:
        hits["group"] = speakers.loc[hits["item"]].to_numpy()

    write_table(hits.filter(HIT_COLUMNS).join(channel_column(hits)), context.folder / "hits.csv")
    review = corpus.as_manifest(hits).assign(cost=hits.cost, score=hits.score, own=hits.own, verdict="")
    write_table(review, context.folder / "review.csv")
    exporter.write(hits)
    return _outcome(hits, ranking, places, own_places, words, context)


def _search(
    source: FrameSource, corpus: Corpus, given: Corpus, options: SearchOptions, per: list[str] | None, *, scored: bool
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The places of queries that share a band, their hits, and the longer ranking by which they are `scored`."""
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

    # An encoder hears a word better with the silence around it, which would only spoil the statistics of MFCCs.
    alone = () if source.settings.encoder else trimmed
    prepared = source.tracks(corpus.clips, queries.clips, word_seconds, alone=alone)
    tracks, query_tracks = prepared[: len(corpus.clips)], prepared[len(corpus.clips) :]
    if empty := [clip.item for clip, track in zip(queries.clips, query_tracks, strict=True) if not len(track.frames)]:
        raise InputError(f"--queries: no frame fits in {listing(empty)}. Lengthen the spans, or lower --hop.")

    def find(settings: SearchOptions, groups: list[str] | None) -> pd.DataFrame:
        found = search(
            query_tracks,
            tracks,
            labels=list(places["query"]),
            groups=groups,
            score=True,
            device=context.device,
            executor=context.executor,
            progress=context.progress,
            **asdict(settings),
        )
        figures = {"cost": found.cost.round(6), "score": found.score.round(2)}
        return corpus.locate(found).assign(query=found["query"], label=found["query"], **figures)

    hits = find(options, per)
    return places, hits, find(replace(options, top_k=SCORED_HITS, threshold=None), None) if scored else hits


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
    return pd.concat(tables).sort_values("query", key=lambda query: query.map(order), kind="stable", ignore_index=True)


def _trim_queries(source: FrameSource, queries: Corpus) -> Corpus:
    """The queries, with those that are whole files narrowed to their sound. A span stays as it was marked."""
    whole = np.flatnonzero([clip.start is None and clip.end is None for clip in queries.clips])
    if source.ready_made or not source.config.skip_pauses or not len(whole):
        return queries
    files = queries.keep(whole)
    trimmed = dict(zip(whole.tolist(), sound_of_files(files.clips, files.infos, source.settings), strict=True))
    return replace(queries, clips=[trimmed.get(k, clip) for k, clip in enumerate(queries.clips)])


def _confirmed(manifest: Manifest, path: Path, context: Context) -> Manifest:
    """Of a reviewed list of hits, only the confirmed rows are queries."""
    if manifest.source is None or (column := manifest.source.find(["verdict"])) is None:
        return manifest
    verdicts = manifest.source.text(column).str.lower()
    if len(unclear := np.flatnonzero(~verdicts.isin(CONFIRMED + UNCONFIRMED))):
        place = manifest.source.place(unclear[0], column)
        raise InputError(
            f"{place}: {verdicts.iloc[unclear[0]]!r} is not a verdict. Write yes or no, or leave it blank."
        )
    if not (kept := verdicts.isin(CONFIRMED).to_numpy()).any():
        raise InputError(f"{path}: no row is confirmed. Write yes in the verdict column of the hits that are right.")
    context.say(f"{kept.sum():,} of the {len(kept):,} rows of {path.name} are confirmed, and serve as queries.")
    return manifest.keep(kept)


def _query_names(queries: Corpus) -> pd.Series:
    """Each example's query: its label, or else its own id."""
    items = queries.table.index.to_numpy()
    labels = queries.table["label"].to_numpy() if "label" in queries.table else items
    return pd.Series(np.where(labels == "", items, labels))


def _places(queries: Corpus) -> pd.DataFrame:
    """Each example's span, query and file."""
    starts = np.array([clip.start or 0.0 for clip in queries.clips])
    ends = np.array([np.inf if clip.end is None else clip.end for clip in queries.clips])
    places = queries.spans(np.arange(len(starts)), starts, ends)
    return places.assign(query=_query_names(queries), file=[whole_file(clip).path for clip in queries.clips])


def _check_lengths(places: pd.DataFrame, frames_per_second: float) -> None:
    most = (MAX_QUERY_FRAMES - 2) / frames_per_second
    if len(long := places["item"][places.end - places.start > most]):
        raise InputError(
            f"--queries: a query may last {most:.0f} s, unlike {listing(long)}. Mark the words with start and end."
        )


def _in_corpus(places: pd.DataFrame, corpus: Corpus) -> pd.DataFrame:
    """The examples' spans, under every item of the corpus that lies in the same channel of the same file."""
    files = pd.DataFrame({"file": [whole_file(clip).path for clip in corpus.clips], "item": corpus.table.index})
    files["searched"] = np.array([clip.channel for clip in corpus.clips], object)
    both = places[["query", "start", "end", "file", "channel"]].merge(files)
    # With no channel named, all are heard.
    same_channel = both.channel.isna() | both.searched.isna() | (both.channel == both.searched)
    return both.loc[same_channel, ["query", "start", "end", "item"]]


def _overlaps(hits: pd.DataFrame, places: pd.DataFrame) -> np.ndarray:
    joined = hits[["query", "item", "start", "end"]].reset_index().merge(places, on=["query", "item"])
    return hits.index.isin(joined["index"][(joined.start_x < joined.end_y) & (joined.start_y < joined.end_x)])


def _outcome(
    hits: pd.DataFrame,
    ranking: pd.DataFrame,
    places: pd.DataFrame,
    own_places: pd.DataFrame,
    words: pd.DataFrame | None,
    context: Context,
) -> Outcome:
    summary = places.groupby("query", sort=False).size().to_frame("examples")
    summary["hits"] = hits["query"].value_counts().reindex(summary.index, fill_value=0)
    elsewhere = hits[~hits.own]
    summary["likely"] = (elsewhere.score >= LIKELY_SCORE).groupby(elsewhere["query"]).sum()
    summary["likely"] = summary.likely.fillna(0).astype(int)
    summary["best_cost"] = elsewhere.groupby("query").cost.min()
    context.say(
        f"{summary.likely.sum():,} of the {len(elsewhere):,} hits away from the examples score {LIKELY_SCORE:g} or "
        "more, and are likely to be right."
    )
    figures: dict[str, float] = {"queries": len(summary), "hits": len(hits)}
    if words is not None:
        sought = words_of_queries(summary.index, own_places, words)
        ranking = ranking[~_overlaps(ranking, own_places)]
        summary["average_precision"] = average_precisions(ranking, sought, own_places, words)
        figures["mean_average_precision"] = summary.average_precision.mean()
        figures["listed_mean_average_precision"] = average_precisions(elsewhere, sought, own_places, words).mean()
        scored = summary.average_precision.count()
        context.say(
            f"Mean average precision {figures['mean_average_precision']:.3f} at {SCORED_HITS:,} hits a query, and "
            f"{figures['listed_mean_average_precision']:.3f} for those listed, "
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
