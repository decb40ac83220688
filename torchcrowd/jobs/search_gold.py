"""Scoring the events of `search` against --gold. Only a run that has the flag imports this, which takes a while."""

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import listing
from torchcrowd.evaluation.events import score_events
from torchcrowd.jobs.context import Context
from torchcrowd.jobs.corpus import Corpus
from torchcrowd.jobs.events import read_annotated
from torchcrowd.jobs.schema import SearchConfig
from torchcrowd.report.sounds import describe_scores


class Gold:
    """The annotated sounds. If some have a label that is `sought`, only those count; if none has, only times do."""

    def __init__(self, config: SearchConfig, corpus: Corpus, sought: pd.Series, context: Context) -> None:
        recordings = Dataset(corpus.table.index, {}, corpus.clips, corpus.infos, None, None, [])
        spans = read_annotated(config, recordings, context)
        assert spans is not None
        labels = spans.get("label", pd.Series("", spans.index))
        wanted = labels.isin(sought)
        self.context, self.items, self.labelled = context, spans["item"].unique(), bool(wanted.any())
        self.spans = spans[wanted] if self.labelled else spans
        if not self.labelled and (labels != "").any():
            context.warn(f"No label of --gold ({listing(labels.unique())}) is a query's, so only times are scored.")

    def score(self, events: pd.DataFrame, examples: pd.DataFrame) -> dict[str, float]:
        """The examples find themselves, so their places are left out on both sides."""
        found = events[events["item"].isin(self.items) & ~_within(events, examples)]
        truth = self.spans[~_within(self.spans, examples)]
        scores = score_events(found, truth)
        if self.labelled:
            scores["labelled_event_f"] = score_events(found, truth, labelled=True)["event_f"]
        self.context.say(describe_scores(scores))
        return scores


def _within(spans: pd.DataFrame, places: pd.DataFrame) -> np.ndarray:
    """Which spans have their middle in one of the places."""
    joined = spans[["item"]].assign(middle=(spans.start + spans.end) / 2).reset_index().merge(places, on="item")
    return spans.index.isin(joined["index"][joined.middle.between(joined.start, joined.end)])
