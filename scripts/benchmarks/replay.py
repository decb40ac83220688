"""Replays of public crowds, in which a rating is revealed only when it is asked for. Gold only
scores.

Every item starts with one random rating. Each round fits the model and asks for another rating of
some items: those with the fewest ratings (even allocation), or those of the highest priority.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.harness import Measurement, data_set
from torchcrowd import CrowdSoftmax, Ratings
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.models.consensus import consensus_with_forecast, fit_consensus
from torchcrowd.models.preprocess import Scaler
from torchcrowd.raters.priority import MORE_RATINGS, LabelPosterior, label_posterior

SEEDS, SEEDS_OF_LARGE_SETS, LARGE = 8, 3, 2000
VOTES = dict.fromkeys(("bird", "rte", "dog", "web", "product", "cf"), "nominal") | {
    "emotion": "continuous"
}
TARGETS = (3, 5)  # ratings an item under even allocation, or as many as an item has
ROUND = 0.2  # the share of the items that a round asks about
FOLDS = 5
# About what the softmax chooses on music; choosing it in every round takes ten times as long.
PENALTY = 15.0


@dataclass(frozen=True)
class Crowd:
    """`gold` is [items], coded as the ratings are, and NaN where unknown.

    `features` is [items, features].
    """

    name: str
    ratings: Ratings
    gold: np.ndarray
    features: np.ndarray | None = None

    @property
    def seeds(self) -> int:
        return SEEDS if len(self.gold) < LARGE else SEEDS_OF_LARGE_SETS

    @classmethod
    def read(cls, folder: Path, scale: str = "nominal", features: bool = False) -> "Crowd":
        ratings = Ratings.from_frame(pd.read_csv(folder / "ratings.csv"), scale=scale)
        gold = (
            pd.read_csv(folder / "gold.csv", index_col="item")["label"]
            .reindex(ratings.items)
            .to_numpy()
        )
        if ratings.classes is not None:
            gold = np.where(pd.isna(gold), np.nan, ratings.classes.get_indexer(gold))
        if not features:
            return cls(folder.name, ratings, gold)
        table = pd.read_csv(folder / "train.csv", index_col="item").loc[ratings.items].to_numpy()
        return cls(
            f"{folder.name} with features", ratings, gold, Scaler.fit(table).transform(table)
        )


class Replay:
    """One seed fixes the order in which each item's ratings come, whichever rule asks for them."""

    def __init__(self, crowd: Crowd, seed: int) -> None:
        self.crowd = crowd
        self.rng = np.random.default_rng(seed)
        self.item = crowd.ratings.item.numpy()
        self.turn = pd.Series(self.rng.random(len(self.item))).groupby(self.item).rank().to_numpy()
        self.available = np.bincount(self.item)

    def reveal(self, counts: np.ndarray | int) -> "Replay":
        """Fit to this many ratings of each item, like `aggregate` or `train --model softmax`."""
        self.counts = np.minimum(counts, self.available)
        self.seen = self.crowd.ratings.where(torch.from_numpy(self.turn <= self.counts[self.item]))
        if self.crowd.features is None:
            self.belief = fit_consensus(self.seen)[1]
        else:
            model = CrowdSoftmax(penalty=PENALTY, device="cpu").fit(self.crowd.features, self.seen)
            forecast = model.out_of_fold(
                self.crowd.features, self.seen, assign_folds(self.seen, FOLDS, None, 0)
            )
            self.belief = consensus_with_forecast(self.seen, forecast.probabilities)
        return self

    def posterior(self) -> LabelPosterior:
        belief = self.belief
        return label_posterior(
            self.seen, probabilities=belief.probabilities, expected=belief.expected, sd=belief.sd
        )

    def ask(self, priority: np.ndarray, count: int) -> None:
        """Items whose ratings have run out are passed over."""
        order = np.lexsort((self.rng.random(len(priority)), -priority))
        chosen = order[(self.counts < self.available)[order]][:count]
        self.reveal(self.counts + np.bincount(chosen, minlength=len(priority)))

    def error(self) -> float:
        """The share of wrong labels, or the RMSE."""
        gold = self.crowd.gold
        known = np.isfinite(gold)
        if self.belief.probabilities is None:
            return np.sqrt(np.mean((self.belief.expected - gold)[known] ** 2))
        return np.mean((self.belief.labels() != gold)[known])


def ratings_needed(crowd: Crowd, seeds: int, rival: Crowd | None = None) -> list[Measurement]:
    """Where the error, averaged over the seeds, first falls to that of even allocation at each of
    the TARGETS.

    Even allocation fits the same model, or else that of the `rival`.
    """
    replays = [Replay(crowd, seed).reveal(1) for seed in range(seeds)]
    available = replays[0].available
    goals = {}
    for target in [target for target in TARGETS if target < available.max()] or [
        available.max() - 1
    ]:
        errors = [Replay(rival or crowd, seed).reveal(target).error() for seed in range(seeds)]
        goals[target] = np.minimum(available, target).sum(), np.mean(errors)

    least = min(error for _, error in goals.values())
    curve = [(len(available), np.mean([replay.error() for replay in replays]))]
    while curve[-1][1] > least and curve[-1][0] < available.sum():
        for replay in replays:
            replay.ask(replay.posterior().value_of_information(), round(ROUND * len(available)))
        curve.append((replays[0].counts.sum(), np.mean([replay.error() for replay in replays])))

    found = []
    for target, (spent, error) in goals.items():
        figure = (
            f"RMSE {error:.3g}" if crowd.ratings.classes is None else f"accuracy {1 - error:.3f}"
        )
        name = f"{crowd.name}, to {figure}"
        per_item = (first_reached(curve, error) / len(available), spent / len(available))
        peer = f"even allocation, up to {target}" + (", without features" if rival else "")
        found.append(Measurement(name, *per_item, peer, "ratings an item"))
    return found


def first_reached(curve: list[tuple[int, float]], goal: float) -> float:
    """Between rounds, the error is taken to fall in a straight line. NaN if it never gets there."""
    spent, errors = np.array(curve).T
    if not (errors <= goal).any():
        return np.nan
    last = int(np.argmax(errors <= goal))
    return (
        spent[0]
        if last == 0
        else np.interp(goal, errors[[last, last - 1]], spent[[last, last - 1]])
    )


def check_outlook(crowd: Crowd, seeds: int, start: int) -> list[Measurement]:
    """The forecast beside the outcome, from `start` ratings an item."""
    rows = []
    for seed in range(seeds):
        replay = Replay(crowd, seed).reveal(start)
        posterior, before = replay.posterior(), replay.error()
        outlook = posterior.expected_gain(seed=seed)
        replay.ask(posterior.value_of_information(), MORE_RATINGS)
        measure, unit, scale = (
            ("wrong", "labels", len(crowd.gold)) if "wrong" in outlook else ("rmse", "RMSE", 1)
        )
        gain = outlook[measure] - outlook[f"{measure}_after"]
        rows.append([outlook[measure], scale * before, gain, scale * (before - replay.error())])
    means = np.mean(rows, axis=0)
    name = f"{crowd.name}, {start} ratings an item"
    return [
        Measurement(f"{name}: forecast of the error", *means[:2], "against gold", unit),
        Measurement(f"{name}: forecast of the gain", *means[2:], "in the replay", unit),
    ]


def crowds() -> list[Crowd]:
    found = [Crowd.read(data_set(f"votes/{name}"), scale) for name, scale in VOTES.items()]
    return found + [Crowd.read(data_set("music"), features=features) for features in (False, True)]


def savings(device):
    for crowd in crowds():
        yield from ratings_needed(crowd, crowd.seeds)
        if crowd.features is not None:
            yield from ratings_needed(crowd, crowd.seeds, rival=replace(crowd, features=None))


def outlook(device):
    for crowd in crowds():
        for start in 2, 4:
            if start < crowd.ratings.totals().median():
                yield from check_outlook(crowd, crowd.seeds, start)


CASES = [savings, outlook]
DEVICE_CHECKS = []
