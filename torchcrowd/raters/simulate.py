"""Simulated raters, whose true behaviour is known: for trying out a study's design, or a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike

from torchcrowd.data.ratings import Ratings, Scale, class_levels
from torchcrowd.errors import InputError, listing


def simulate_ratings(
    truth: ArrayLike,
    *,
    accuracy: ArrayLike | None = None,
    confusion: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    classes: Sequence[Any] | None = None,
    per_item: int | None = None,
    missing: float = 0.0,
    retest: float = 0.0,
    seed: int = 0,
) -> Ratings:
    """Ratings of items whose `truth` [items] is known.

    A Series' index gives the item ids; raters are numbered from 0. Give exactly one of these, with
    an entry per rater:

    - `accuracy`: the probability of the true class, errors falling evenly on the others. The scale
      is nominal.
    - `confusion` [raters, truth, observed], in the order of `classes` (default: the sorted truths).
      Nominal too.
    - `noise`: the rater perceives truth + `bias` + Normal(0, noise²). The scale is continuous, or,
      given ordered `classes`, ordinal: the rater says the nearest grade, and the truth may then lie
      between grades.

    Each item goes to `per_item` random raters (default: all). Each rating is then lost with
    probability `missing`, and each that remains is repeated, with fresh noise, with probability
    `retest`.
    """
    described = [
        np.asarray(values, float) for values in (accuracy, confusion, noise) if values is not None
    ]
    if len(described) != 1 or not described[0].ndim or (bias is not None and noise is None):
        raise InputError(
            "Give one of accuracy, confusion and noise, with an entry per rater; bias goes with "
            "noise."
        )
    if not (0 <= missing < 1 and 0 <= retest <= 1):
        raise InputError(
            "missing and retest are probabilities: give 0 <= missing < 1 and 0 <= retest <= 1."
        )
    known = pd.Series(truth)
    raters = described[0]
    rng = np.random.default_rng(seed)
    panel = _draw_raters(len(known), len(raters), per_item, rng)
    is_kept = rng.random(panel.size) >= missing
    times = is_kept * (1 + (rng.random(panel.size) < retest))
    item = np.arange(len(known)).repeat(panel.shape[1]).repeat(times)
    annotator = panel.ravel().repeat(times)

    scale: Scale
    if noise is None:
        scale, names = "nominal", pd.Index(np.unique(known) if classes is None else classes)
        true = _positions(known, names)[item]
        answer = _hit_or_miss if confusion is None else _confuse
        labels, classes = names[answer(raters, annotator, true, len(names), rng)], list(names)
    else:
        offset = np.zeros_like(raters) if bias is None else np.asarray(bias, float)
        if raters.ndim != 1 or (raters < 0).any() or offset.shape != raters.shape:
            raise InputError(
                "noise must be a standard deviation for each rater, and bias a number for each."
            )
        error = rng.normal(offset[annotator], raters[annotator])
        if classes is None:
            scale, labels = "continuous", known.to_numpy(float)[item] + error
        else:
            scale, names = "ordinal", pd.Index(classes)
            levels = class_levels(names)
            is_numeric = pd.api.types.is_numeric_dtype(known)
            position = known.to_numpy(float) if is_numeric else levels[_positions(known, names)]
            labels = names[np.searchsorted((levels[:-1] + levels[1:]) / 2, position[item] + error)]
    frame = pd.DataFrame({"item": item, "annotator": annotator, "label": labels})
    return Ratings.from_frame(
        frame,
        scale=scale,
        classes=classes,
        items=known.index,
        annotators=pd.RangeIndex(len(raters)),
    )


def _draw_raters(items: int, raters: int, per_item: int | None, rng: Generator) -> np.ndarray:
    """[items, raters of each]."""
    if per_item is None:
        return np.tile(np.arange(raters), (items, 1))
    if not 1 <= per_item <= raters:
        raise InputError(f"per_item is {per_item}, but must be from 1 to the {raters} raters.")
    # Floyd's sampling without replacement, for all items at once: no items x raters array.
    panel = np.empty((items, per_item), dtype=np.int64)
    for column, top in enumerate(range(raters - per_item, raters)):
        drawn = rng.integers(top + 1, size=items)
        panel[:, column] = np.where((panel[:, :column] == drawn[:, None]).any(1), top, drawn)
    return panel


def _positions(truth: pd.Series, names: pd.Index) -> np.ndarray:
    positions = names.get_indexer(truth)
    if (positions < 0).any():
        raise InputError(
            f"The truths {listing(truth[positions < 0].unique())} are not among the classes. Add "
            "them."
        )
    return positions


def _hit_or_miss(
    accuracy: np.ndarray, annotator: np.ndarray, true: np.ndarray, classes: int, rng: Generator
) -> np.ndarray:
    if accuracy.ndim != 1 or not ((accuracy >= 0) & (accuracy <= 1)).all() or classes < 2:
        raise InputError(
            "accuracy must be a probability for each rater, and needs at least two classes."
        )
    wrong = (true + rng.integers(1, classes, size=len(true))) % classes
    return np.where(rng.random(len(true)) < accuracy[annotator], true, wrong)


def _confuse(
    confusion: np.ndarray, annotator: np.ndarray, true: np.ndarray, classes: int, rng: Generator
) -> np.ndarray:
    are_probabilities = (confusion >= 0).all() and np.allclose(confusion.sum(-1), 1)
    if confusion.shape[1:] != (classes, classes) or not are_probabilities:
        raise InputError(
            f"confusion must be raters x {classes} x {classes}, with rows that sum to 1."
        )
    return (rng.random(len(true))[:, None] > confusion.cumsum(-1)[annotator, true, :-1]).sum(1)
