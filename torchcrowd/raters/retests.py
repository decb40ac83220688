"""Ratings that repeat an earlier one of the same item by the same rater."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings


@dataclass(frozen=True)
class Retests:
    """`later` [retests] holds the positions of the retests, and `earlier` those of the ratings that they repeat.
    `first` [ratings] marks the others; `times` [ratings] is how often that rater rated that item.
    """

    earlier: np.ndarray
    later: np.ndarray
    first: np.ndarray
    times: np.ndarray


def find_retests(ratings: Ratings) -> Retests:
    """Anonymous ratings have none. The ratings must be on the CPU."""
    count = len(ratings.item)
    pair = (
        np.arange(count) if ratings.anonymous else (ratings.item * len(ratings.annotators) + ratings.annotator).numpy()
    )
    order = np.argsort(pair, kind="stable")
    repeats = np.flatnonzero(np.diff(pair[order]) == 0)
    earlier, later = order[repeats], order[repeats + 1]
    first, times = np.ones(count, dtype=bool), np.ones(count, dtype=np.float32)
    first[later] = False
    _, repeated, extra = np.unique(pair[later], return_inverse=True, return_counts=True)
    times[earlier] = times[later] = 1 + extra[repeated]
    return Retests(earlier, later, first, times)


def retest_table(ratings: Ratings, retests: Retests) -> pd.DataFrame:
    """By rater: the number of retests, the share that gave the same class, and the SD of a repeated rating."""
    annotator = ratings.annotator.numpy()[retests.later]
    pairs = pd.DataFrame(index=annotator)
    if ratings.classes is not None:
        pairs["retest_agreement"] = (ratings.value[retests.earlier] == ratings.value[retests.later]).numpy()
    if ratings.scale != "nominal":
        numbers = ratings.numbers.numpy()
        pairs["retest_sd"] = (numbers[retests.earlier] - numbers[retests.later]) ** 2 / 2
    table = pairs.groupby(level=0).mean().reindex(range(len(ratings.annotators)))
    if "retest_sd" in table:
        table["retest_sd"] **= 0.5
    table.insert(0, "retests", np.bincount(annotator, minlength=len(table)))
    return table
