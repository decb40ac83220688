"""What a rater should hear next: after a run, or at the start of a study."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.ratings import Ratings
from torchcrowd.jobs.study import read_study
from torchcrowd.raters.assignment import OWN, SHARED, first_round


@dataclass(frozen=True)
class Queue:
    table: pd.DataFrame
    clips: list[Clip] | None
    traits: dict[str, Ratings]


def next_items(
    run: str | Path,
    annotator: str,
    count: int,
    *,
    audio: str | Path | None = None,
    retests: int = 0,
    panel: Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
    say: Callable[[str], None] = lambda _: None,
) -> Queue:
    study = read_study(Path(run), None if audio is None else Path(audio), say)
    ratings = next(iter(study.traits.values()))
    heard = np.zeros(len(ratings), dtype=bool)
    heard[ratings.item[ratings.annotator == ratings.annotators.get_indexer([annotator])[0]].numpy()] = True
    totals = ratings.totals().numpy()
    order = np.argsort(totals, kind="stable")
    again = np.flatnonzero(heard)[:retests]
    rows = np.r_[order[~heard[order]][: count - len(again)], again]
    table = pd.DataFrame({"item": study.items[rows], "reason": "doubt", "ratings": totals[rows], "priority": 0.0})
    return Queue(table, study.clips and [study.clips[row] for row in rows], study.traits)


def first_items(
    items: Sequence[str], annotator: str, count: int, *, panel: Sequence[str] = (), seed: int = 0
) -> pd.DataFrame:
    ids = pd.Index(items).sort_values()
    rows, shared = first_round(len(ids), annotator, count, list(panel), seed)
    return pd.DataFrame({"item": ids[rows], "reason": np.where(np.arange(len(rows)) < shared, SHARED, OWN)})
