"""`torchcrowd discover`: which words recur?"""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.reading import read_alignments
from torchcrowd.data.annotations.writing import Exporter
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.tables import write_table
from torchcrowd.dtw.discovery import Discovery, discover
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.preprocess import merge_stride
from torchcrowd.dtw.projection import projected_width
from torchcrowd.dtw.scan import check_frame_pairs, frame_limits, scan_seconds
from torchcrowd.dtw.tracks import Track, speech_once
from torchcrowd.errors import InputError
from torchcrowd.evaluation.purity import LARGE_TERM, phone_purity, purity_figures, word_purity
from torchcrowd.evaluation.terms import score_pairs
from torchcrowd.options import subset
from torchcrowd.report.terms import PAIRS_DRAWN, PairPicture, pair_section, term_sections
from torchcrowd.retrieval.bands import box_of, with_boxes
from torchcrowd.retrieval.corpus import Corpus, FrameSource
from torchcrowd.review.clusters import carry_over, recall_clusters
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import DiscoverConfig

PICTURE_MARGIN_SECONDS = 1.0


def run(config: DiscoverConfig, context: Context) -> Outcome:
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    options = subset(config, DiscoveryOptions)
    manifest = read_manifest(config.audio, config)
    source = FrameSource(config, context, manifest.clips[0])
    corpus = source.check(manifest)
    exporter = Exporter(config, corpus.clips, context.warn)
    known = recall_clusters("discover", config, corpus.clips)
    box = box_of(corpus.recordings)
    source.choose_band(box, corpus)
    source.settle(options.min_seconds, corpus)
    phones = (
        None
        if config.phones is None
        else read_alignments(config.phones, "phone", corpus.table.index, config)
    )
    words = (
        None
        if config.words is None
        else read_alignments(config.words, "word", corpus.table.index, config)
    )
    source.advise("finds half as much again, and the same word in different speakers", corpus)
    options = replace(options, distance=source.distance(options.distance))
    rate = source.per_second / merge_stride(source.steps, source.per_second, options.min_seconds)
    _announce(corpus, source, options, rate)

    tracks = source.tracks(corpus.clips, [], options.min_seconds)
    found = discover(
        tracks,
        groups=None if corpus.speakers is None else corpus.speakers.tolist(),
        seed=config.seed,
        device=context.device,
        executor=context.executor,
        progress=context.progress,
        checkpoint=context.scratch / "blocks",
        **asdict(options),
    )
    sides = [corpus.locate(found.pairs, suffix) for suffix in ("_a", "_b")]
    first, second = (side[["item", "start", "end"]] for side in sides)
    pairs = (
        first.add_suffix("_a").join(second.add_suffix("_b")).assign(cost=found.pairs.cost.round(6))
    )
    ids = [f"term{label + 1:04d}" for label in found.terms.label]
    terms = corpus.locate(found.terms).assign(label=pd.Series(ids, dtype=str))
    terms = with_boxes(terms, [box] * len(terms))
    terms = carry_over(terms, known, "discover", context).reset_index(drop=True)
    write_table(pairs, context.folder / "pairs.csv")
    write_table(
        corpus.as_manifest(terms).assign(cluster=terms.cluster), context.folder / "terms.csv"
    )
    exporter.write(terms, context.folder, config.out)

    speech_seconds = sum(int(mask.sum()) for mask in speech_once(tracks)) / rate
    figures: dict[str, float] = {"pairs": len(pairs), "terms": terms.label.nunique()}
    _describe(found, speech_seconds, context)
    listed = _list_terms(terms, corpus)
    figures["large_terms"] = int((listed.occurrences >= LARGE_TERM).sum())
    if "groups" in listed:
        figures["terms_across_groups"] = int((listed.groups > 1).sum())
    if phones is not None:
        figures |= score_pairs(pairs, phones)
    for name, units, score in (
        ("phone_purity", phones, phone_purity),
        ("purity", words, word_purity),
    ):
        if units is not None:
            by_term = score(terms, units)
            figures |= purity_figures(by_term, name)
            listed = listed.join(
                by_term.drop(columns=["scored", "pure"]).assign(
                    **{name: by_term.pure / by_term.scored}
                )
            )
    pictures = [
        _picture(found, k, tracks, sides, rate) for k in range(min(PAIRS_DRAWN, len(pairs)))
    ]
    return Outcome(
        title=f"{figures['terms']:,} terms from {len(pairs):,} pairs",
        metrics=figures | {"thresholds": found.thresholds, "speech_seconds": speech_seconds},
        sections=term_sections(
            terms, listed, figures, [pair_section(pictures, found.thresholds)] if pictures else []
        ),
        summary=pd.DataFrame([figures]),
        headline=figures,
    )


def _list_terms(terms: pd.DataFrame, corpus: Corpus) -> pd.DataFrame:
    """A row for each term: how often, how widely and for how long it is said."""
    by_term = terms.assign(seconds=terms.end - terms.start).groupby("label", sort=False)
    listed = by_term.agg(
        occurrences=("item", "size"), recordings=("item", "nunique"), seconds=("seconds", "median")
    )
    if (speakers := corpus.speakers) is not None:
        groups = terms["item"].map(speakers)
        listed["groups"] = groups.mask(groups == "").groupby(terms.label).nunique()
    return listed


def _announce(corpus: Corpus, source: FrameSource, options: DiscoveryOptions, rate: float) -> None:
    """Refuse what is too large, and say how long the rest will take, before any recording is
    decoded.
    """
    frames = corpus.seconds * rate
    check_frame_pairs(frames)
    frame_limits(options, rate)
    width = projected_width(source.width) if source.steps.projects else source.width
    seconds = scan_seconds(frames, width, options, rate, source.context.device)
    wait = "under a minute" if seconds < 60 else f"about {seconds / 60:,.0f} min"
    source.context.say(
        f"{corpus.describe()} Comparing them should take {wait} on one machine; pauses shorten "
        "that."
    )


def _describe(found: Discovery, speech_seconds: float, context: Context) -> None:
    if found.thresholds is None:
        context.warn(
            "No stretch of sound lasts --min_seconds. Lower it, or pass --skip_pauses false."
        )
        return
    seed, extend = found.thresholds
    context.say(
        f"{speech_seconds / 60:,.1f} minutes were compared. A match starts at a frame distance "
        f"under {seed:.3g}, and goes on under {extend:.3g}."
    )
    if found.pairs.empty:
        context.warn("Nothing recurs. Raise --seed_quantile, or lower --min_seconds.")


def _picture(
    found: Discovery, pair: int, tracks: list[Track], sides: list[pd.DataFrame], rate: float
) -> PairPicture:
    view = found.view(pair, round(PICTURE_MARGIN_SECONDS * rate))
    items = found.pairs[["item_a", "item_b"]].to_numpy()[pair]
    times = [
        tracks[item].times[np.array([first, first + count])]
        for item, first, count in zip(
            items, (view.first_a, view.first_b), view.distances.shape, strict=True
        )
    ]
    return PairPicture(
        view.distances, view.path, times, pd.concat([side.iloc[[pair]] for side in sides])
    )
