"""The hits of prepared queries, in the light of the verdicts on earlier ones."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from torchcrowd.data.spans import span_table
from torchcrowd.dtw.events import like_limits
from torchcrowd.dtw.feedback import learn_verdicts, least_scores
from torchcrowd.dtw.options import SearchOptions
from torchcrowd.dtw.searching import search
from torchcrowd.dtw.tracks import Track
from torchcrowd.retrieval.corpus import Corpus
from torchcrowd.retrieval.spans import NO, UNSURE, YES, is_among, same_spans
from torchcrowd.runs.context import Context

# A judged place may hold several hits, each of which must be made up for.
HITS_IN_A_PLACE = 3


def within_limits(hits: pd.DataFrame, limits: pd.Series) -> pd.DataFrame:
    """The hits that cost at most their query's limit."""
    return hits[hits.cost <= limits.reindex(hits["query"]).to_numpy()]


class Seeker:
    """Searches one corpus for one set of examples, as often as needed.

    `examples` are spans with a `query`, and `verdicts` are places with a `label`. Both have a
    `track`, which is None for a verdict whose recording is gone. A query that has verdicts learns
    from them. Its examples and confirmed hits are then `known`, and take no room from the hits that
    are new.
    """

    def __init__(
        self,
        corpus: Corpus,
        tracks: Sequence[Track],
        examples: pd.DataFrame,
        verdicts: pd.DataFrame,
        options: SearchOptions,
        context: Context,
    ) -> None:
        self.corpus, self.tracks, self.context = corpus, tracks, context
        own = examples.assign(label=examples["query"], verdict="")
        self.verdicts = (
            verdicts[~is_among(verdicts, own, ["label"])].reset_index(drop=True).assign(cost=np.nan)
        )
        self.queries, self.labels = list(examples.track), examples["query"]
        own = own[own.label.isin(self.verdicts.label)].assign(cost=0.0)

        heard = self.verdicts[self.verdicts.verdict.isin([YES, NO]) & self.verdicts.track.notna()]
        for query, judged in heard.groupby("label"):
            rows = np.flatnonzero(self.labels == query)
            taught = learn_verdicts(
                [self.queries[k] for k in rows],
                list(judged.track),
                judged.verdict == YES,
                distance=options.distance,
                steps=options.steps,
            )
            self.verdicts.loc[judged.index, "cost"] = taught.held_out
            for row, track in zip(rows, taught.queries, strict=True):
                self.queries[row] = track
        self.taught = self.labels.isin(heard.label)
        self.settled = pd.concat(
            [own, self.verdicts[self.verdicts.verdict != UNSURE]], ignore_index=True
        )
        # By query: its median cost, and the cost that would score 0.
        self.scales = pd.DataFrame(columns=["chance", "zero"], dtype=float)

    def find(
        self,
        settings: SearchOptions,
        groups: list[str] | None = None,
        only: list[str] | None = None,
    ) -> pd.DataFrame:
        """New hits: spans with `query`, `cost`, `score`, `chance` and `verdict`.

        With `only`, just those queries are sought, and are scored on the scales that an earlier
        call found.
        """
        settings = settings.with_top_k(
            int(self.labels.value_counts().max()), grouped=groups is not None
        )
        sought = self.labels.isin(self.labels if only is None else only)
        judged = pd.concat(
            [self.settled.label, self.verdicts.label[self.verdicts.verdict == UNSURE]]
        )
        spare = HITS_IN_A_PLACE * int(judged.value_counts().max()) if len(judged) else 0
        deeper = replace(settings, top_k=settings.top_k and settings.top_k + spare)
        # Verdicts are a better guide than the best hits taken on trust.
        passes = [
            (sought & ~self.taught, deeper),
            (sought & self.taught, replace(deeper, feedback=0)),
        ]
        found = [
            self._scan(rows, each, groups, score=only is None)
            for rows, each in passes
            if rows.any()
        ]
        ranked = pd.concat(found, ignore_index=True)
        if only is None:
            scales = (
                ranked.assign(zero=ranked.cost + ranked.score * ranked.chance)
                .groupby("query")
                .first()
            )
            self.scales = scales[["chance", "zero"]].combine_first(self.scales)

        hits = (
            self.corpus.locate(ranked)
            .join(ranked[["query", "cost"]])
            .assign(label=ranked["query"], verdict="")
        )
        if spare:
            places = hits
            hits.loc[is_among(places, self.verdicts, ["label"]), "verdict"] = UNSURE
            hits = hits[~is_among(places, self.settled, ["label"])]
            within = (
                [hits["query"]]
                if groups is None
                else [hits["query"], ranked["item"].map(pd.Series(groups))]
            )
            new = (hits.verdict == "").groupby(within).cumsum()
            hits = hits[new <= (settings.top_k or np.inf)]
        return self._scored(hits)

    def find_within(self, settings: SearchOptions, limits: pd.Series) -> pd.DataFrame:
        """All new hits that cost at most their query's limit."""
        parts = [
            self.find(replace(settings, top_k=None, threshold=limit), only=group)
            for group, limit in like_limits(limits[limits > 0])
        ]
        return within_limits(pd.concat(parts, ignore_index=True), limits)

    def known(self) -> pd.DataFrame:
        """The examples and confirmed hits that lie in the corpus, as `find` gives hits."""
        right = self.settled[self.settled.verdict != NO].sort_values(
            "cost", kind="stable", ignore_index=True
        )
        pairs = (
            same_spans(right, span_table(self.corpus.clips))
            .drop_duplicates("first")
            .sort_values("first")
        )
        right = right.iloc[pairs["first"]].reset_index(drop=True)
        starts, ends = right.start.fillna(0).to_numpy(), right.end.fillna(np.inf).to_numpy()
        spans = self.corpus.spans(pairs.second.to_numpy(), starts, ends)
        return self._scored(
            spans.join(right[["label", "cost", "verdict"]]).assign(query=right.label)
        )

    def cost_limits(self, precision: float) -> pd.Series:
        """By query, the cost up to which a new hit is right with this chance; 0 if the verdicts
        vouch for none.
        """
        judged = self._scored(self.verdicts.assign(query=self.verdicts.label))
        least = least_scores(
            judged.assign(right=judged.verdict == YES), self.scales.index, precision
        )
        return (self.scales.zero - least * self.scales.chance).clip(lower=0)

    def _scan(
        self, rows: pd.Series, settings: SearchOptions, groups: list[str] | None, *, score: bool
    ) -> pd.DataFrame:
        return search(
            [self.queries[k] for k in np.flatnonzero(rows)],
            self.tracks,
            labels=list(self.labels[rows]),
            groups=groups,
            score=score,
            device=self.context.device,
            executor=self.context.executor,
            progress=self.context.progress,
            **asdict(settings),
        )

    def _scored(self, hits: pd.DataFrame) -> pd.DataFrame:
        chance, zero = self.scales.reindex(hits["query"])[["chance", "zero"]].to_numpy().T
        return hits.assign(
            cost=hits.cost.round(6), score=((zero - hits.cost) / chance).round(2), chance=chance
        )
