"""What a consensus leaves in doubt, and what another rating of each item is worth.

A rating is worth the fall in squared error that it is expected to bring: in the Brier score for
classes, and as a share of the variance between items for numbers. The constants were chosen on
public sets (scripts/benchmarks/replay.py).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import PRIOR_ACCURACY, vote_shares
from torchcrowd.raters.dependence import design_effect, discount_retests, first_ratings

MORE_RATINGS = 100
# A label is in doubt above this chance of being wrong; a number, above this share of the variance
# between items.
IN_DOUBT = 0.1

USUAL_SHARED_ERROR = 0.1  # the correlation between two raters' errors on one item
MIN_CHANCE = 1e-6
# A rater's record is averaged with this many ratings of the crowd's (for classes, of each class).
CROWD_WEIGHT = 5.0
# An item's own spread is averaged with this many ratings' worth of the usual spread.
USUAL_SPREAD_WEIGHT = 3
# With more classes, only each item's likeliest are weighed, so that no classes x classes matrix is
# needed.
MAX_CLASSES, LIKELIEST = 100, 10
DRAWS = 400


@dataclass(frozen=True, kw_only=True)
class Doubt(ABC):
    """Made by `measure_doubt`. Nothing is computed until it is asked for."""

    ratings: Ratings
    forecast: np.ndarray | None = None
    known: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> Self:
        """The doubt about some items, judged by their ratings alone."""
        parts = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return type(self)(**{name: part[rows] for name, part in parts.items() if part is not None})

    def priority(self, annotator: int | None = None) -> np.ndarray:
        """[items]: the worth, from 0 to 1, of a rating by the rater at this position, or else by a
        typical one.

        It is 1 for an item that has neither a rating nor a forecast, and so no label.
        """
        is_unlabelled = (self._totals == 0) & ~self._has_forecast
        return self._open * np.where(is_unlabelled, 1.0, self._worth(annotator).clip(0, 1))

    def review(self) -> pd.DataFrame:
        """The table of review.csv: all items, by falling `priority`."""
        given = self.ratings.totals().numpy()
        counts = given.astype(np.int64) if (given == given.round()).all() else given
        with np.errstate(divide="ignore", invalid="ignore"):  # an item without ratings gets NaN
            label, measures = self._columns()
        priority = self.priority()
        table = pd.DataFrame(
            {
                "item": self.ratings.items,
                **label,
                "ratings": counts,
                **measures,
                "priority": priority,
            }
        )
        return table.iloc[np.lexsort((given, -priority))].reset_index(drop=True)

    def outlook(self, more: int = MORE_RATINGS, seed: int = 0) -> dict[str, Any] | None:
        """How many of the `labels` are `in_doubt`, and the expected error, before and after `more`
        ratings.

        They go to the items of the highest priority, one each. If there are fewer items, each gets
        several. It is None where nothing shows how often raters err: if no item has a second rater.
        """
        if first_ratings(self.ratings).totals().max() <= 1:
            return None
        best = np.argsort(-self.priority(), kind="stable")[:more]
        best = best[self._open[best]]
        extra = np.bincount(np.arange(more) % len(best)) if len(best) else best
        return {"labels": len(self.ratings), "more_ratings": more} | self._outlook(
            best, extra, seed
        )

    @cached_property
    def _evidence(self) -> Ratings:
        return discount_retests(self.ratings)

    @cached_property
    def _totals(self) -> np.ndarray:
        return self._evidence.totals().numpy()

    @cached_property
    def _open(self) -> np.ndarray:
        return np.ones(len(self.ratings), dtype=bool) if self.known is None else ~self.known

    @cached_property
    def _has_forecast(self) -> np.ndarray:
        if self.forecast is None:
            return np.zeros(len(self.ratings), dtype=bool)
        return np.isfinite(self.forecast.reshape(len(self.ratings), -1)[:, 0])

    @abstractmethod
    def _worth(self, annotator: int | None) -> np.ndarray: ...

    @abstractmethod
    def _columns(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that describe the label, and then `disagreement` and `doubt`."""

    @abstractmethod
    def _outlook(self, rows: np.ndarray, extra: np.ndarray, seed: int) -> dict[str, Any]:
        """If the items at `rows` get `extra` ratings."""


@dataclass(frozen=True, kw_only=True)
class ClassDoubt(Doubt):
    """`probabilities` [items, classes] and `labels` [items] are the consensus."""

    probabilities: np.ndarray
    labels: np.ndarray

    @cached_property
    def belief(self) -> np.ndarray:
        """[items, classes]: the consensus, unless it is the plain share of votes, which is no
        probability.

        Then the raters are taken to be alike, and as often right as their agreement shows.
        """
        ratings = self._evidence
        is_voted = self._open & (self._totals > 0)
        shares = vote_shares(ratings).numpy()
        if not np.allclose(self.probabilities[is_voted], shares[is_voted], atol=1e-4):
            return self.probabilities
        votes = ratings.votes().numpy()
        answers = votes.sum(0) + 1
        prior = np.tile(answers / answers.sum(), (len(ratings), 1))
        if self.forecast is not None:
            prior[self._has_forecast] = self.forecast[self._has_forecast].clip(MIN_CHANCE)
        independent = votes / design_effect(ratings, USUAL_SHARED_ERROR).numpy()[:, None]
        belief = softmax(np.log(prior) + _vote_weight(votes) * independent, axis=1)
        return np.where(is_voted[:, None], belief, self.probabilities)

    @cached_property
    def _chance_wrong(self) -> np.ndarray:
        return 1 - self.belief[np.arange(len(self.labels)), self.labels]

    def _worth(self, annotator: int | None) -> np.ndarray:
        belief = self._narrowed(self.belief)
        confusion = self._confusion(annotator)
        # Over the answers y, the sum of P(y) |P(truth | y)|², less |P(truth)|².
        after = (belief**2 @ confusion**2) / (belief @ confusion)
        return (after.sum(1) - (belief**2).sum(1)) * _added_share(self._totals)

    def _columns(self) -> tuple[dict[str, Any], dict[str, Any]]:
        ratings, labels = self._evidence, self.labels
        assert ratings.classes is not None
        item = ratings.item.numpy()
        against = np.bincount(
            item, ratings.count.numpy() * (ratings.value.numpy() != labels[item]), len(ratings)
        )
        confidence = self.probabilities[np.arange(len(labels)), labels]
        measures = {"disagreement": against / self._totals, "doubt": self._chance_wrong}
        return {"label": ratings.classes[labels], "confidence": confidence}, measures

    def _outlook(self, rows: np.ndarray, extra: np.ndarray, seed: int) -> dict[str, Any]:
        """Draws truths from the belief and answers from the crowd, and counts the labels that these
        would put right.
        """
        rng = np.random.default_rng(seed)
        confusion = self._confusion(None)
        gain = 0.0
        for belief, count in zip(self._narrowed(self.belief[rows]), extra, strict=True):
            truth = rng.choice(len(belief), DRAWS, p=belief)
            votes = rng.multinomial(count, confusion[truth])
            posterior = softmax(
                np.log(belief.clip(MIN_CHANCE)) + votes @ np.log(confusion).T, axis=1
            )
            gain += np.mean(posterior.max(1) - posterior[:, belief.argmax()])
        wrong = float(self._chance_wrong.sum())
        in_doubt = int((self._chance_wrong > IN_DOUBT).sum())
        return {"in_doubt": in_doubt, "wrong": wrong, "wrong_after": max(wrong - float(gain), 0.0)}

    def _narrowed(self, belief: np.ndarray) -> np.ndarray:
        if self.ratings.class_count <= MAX_CLASSES:
            return belief
        likeliest = np.partition(belief, -LIKELIEST)[:, -LIKELIEST:]
        return likeliest / likeliest.sum(1, keepdims=True)

    def _confusion(self, annotator: int | None) -> np.ndarray:
        """[truth, observed]: how a rater, or else the crowd, answers.

        It suits the columns of a `_narrowed` belief.
        """
        ratings, belief = self._evidence, self.belief
        is_narrowed = ratings.class_count > MAX_CLASSES

        def shrunk(given: Ratings, prior: np.ndarray) -> np.ndarray:
            if is_narrowed:
                hits = given.count.numpy() @ belief[given.item.numpy(), given.value.numpy()]
                total = float(given.count.sum())
                counts = total * _one_coin(hits / max(total, 1), LIKELIEST)
            else:
                counts = belief.T @ given.votes().numpy()
            counts += CROWD_WEIGHT * prior
            return counts / counts.sum(1, keepdims=True)

        crowd = shrunk(
            ratings, _one_coin(PRIOR_ACCURACY, LIKELIEST if is_narrowed else ratings.class_count)
        )
        return (
            crowd
            if annotator is None
            else shrunk(ratings.where(ratings.annotator == annotator), crowd)
        )


@dataclass(frozen=True, kw_only=True)
class NumberDoubt(Doubt):
    """`expected` and `sd` [items] are the consensus.

    `sd` is NaN where nothing shows how raters err.
    """

    expected: np.ndarray
    sd: np.ndarray

    @cached_property
    def _assumed_sd(self) -> np.ndarray:
        """For ranking alone, an unknown error is taken to be half the spread of the items."""
        return np.nan_to_num(self.sd, nan=self.expected.std() / 2)

    @cached_property
    def _residuals(self) -> np.ndarray:
        return self._evidence.value.numpy() - self.expected[self._evidence.item.numpy()]

    @cached_property
    def _squares(self) -> np.ndarray:
        ratings = self._evidence
        return np.bincount(
            ratings.item.numpy(), ratings.count.numpy() * self._residuals**2, len(ratings)
        )

    @cached_property
    def _scatter(self) -> np.ndarray:
        """[items]: the variance of an item's ratings over the usual one.

        Some items are hard for every rater.
        """
        usual = self._squares.sum() / self._totals.sum() or 1.0
        return (self._squares / usual + USUAL_SPREAD_WEIGHT) / (self._totals + USUAL_SPREAD_WEIGHT)

    @cached_property
    def _variance(self) -> np.ndarray:
        return self._open * self.sd**2

    @cached_property
    def _between(self) -> float:
        """The variance of the truth between items."""
        return float(self.expected.var() + np.mean(self._assumed_sd**2)) or 1.0

    def _noise(self, annotator: int | None) -> float:
        """The variance of a rating about the truth, once the rater's bias is taken out."""
        ratings = self._evidence
        rater, count = ratings.annotator.numpy(), ratings.count.numpy()
        bias = np.bincount(rater, count * self._residuals) / (
            np.bincount(rater, count) + CROWD_WEIGHT
        )
        uncertainty = self._assumed_sd[ratings.item.numpy()] ** 2
        squares = count * ((self._residuals - bias[rater]) ** 2 + uncertainty)
        crowd = squares.sum() / count.sum() or self._between
        own = rater == annotator
        return (squares[own].sum() + CROWD_WEIGHT * crowd) / (count[own].sum() + CROWD_WEIGHT)

    def _worth(self, annotator: int | None) -> np.ndarray:
        variance = self._assumed_sd**2
        share_removed = variance / (variance + self._noise(annotator))
        return self._scatter * variance * share_removed / self._between

    def _columns(self) -> tuple[dict[str, Any], dict[str, Any]]:
        measures = {
            "disagreement": np.sqrt(self._squares / self._totals),
            "doubt": self._variance / self._between,
        }
        return {"label": self.expected, "sd": self.sd}, measures

    def _outlook(self, rows: np.ndarray, extra: np.ndarray, seed: int) -> dict[str, Any]:
        after = self._variance.copy()
        after[rows] /= 1 + extra * self.sd[rows] ** 2 / self._noise(None)
        in_doubt = int((self._variance > IN_DOUBT * self._between).sum())
        return {
            "in_doubt": in_doubt,
            "rmse": self._variance.mean() ** 0.5,
            "rmse_after": after.mean() ** 0.5,
        }


def measure_doubt(
    ratings: Ratings,
    *,
    probabilities: np.ndarray | None = None,
    expected: np.ndarray | None = None,
    sd: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    forecast: np.ndarray | None = None,
    known: np.ndarray | None = None,
) -> Doubt:
    """The consensus is as in `audit_raters`. `known` [items] marks the anchors.

    `forecast` comes from the features, by a model that did not see that item's ratings:
    [items, classes] probabilities, or [items] numbers on a continuous scale. It is NaN where there
    is none.
    """
    ratings = ratings.to("cpu")
    if ratings.classes is None:
        assert expected is not None and sd is not None
        return NumberDoubt(
            ratings=ratings, known=known, expected=expected, sd=sd, forecast=forecast
        )
    assert probabilities is not None
    labels = probabilities.argmax(1) if labels is None else labels
    return ClassDoubt(
        ratings=ratings, known=known, probabilities=probabilities, labels=labels, forecast=forecast
    )


def _added_share(totals: np.ndarray) -> np.ndarray:
    """The part of an independent rating that one more adds to `totals` ratings whose errors are
    correlated (Kish).
    """

    def effective(count: np.ndarray) -> np.ndarray:
        return count / (1 + np.maximum(count - 1, 0) * USUAL_SHARED_ERROR)

    return effective(totals + 1) - effective(totals)


def _vote_weight(votes: np.ndarray) -> float:
    """The log odds that a vote adds to its class, if errors fall evenly.

    `votes` is [items, classes].
    """
    wrong_classes = max(votes.shape[1] - 1, 1)
    chance = 1 / (wrong_classes + 1)
    totals = votes.sum(1)
    pairs = (totals * (totals - 1).clip(0)).sum()
    agreeing = (votes * (votes - 1).clip(0)).sum()
    usual = PRIOR_ACCURACY**2 + (1 - PRIOR_ACCURACY) ** 2 / wrong_classes
    agreement = (agreeing + CROWD_WEIGHT * usual) / (pairs + CROWD_WEIGHT)
    # Two raters agree if both are right, or if both make the same mistake.
    accuracy = chance + np.sqrt(max(agreement - chance, 0) * (1 - chance))
    return float(np.log(wrong_classes * accuracy / max(1 - accuracy, MIN_CHANCE)))


def _one_coin(accuracy: float, classes: int) -> np.ndarray:
    return np.where(np.eye(classes, dtype=bool), accuracy, (1 - accuracy) / max(classes - 1, 1))
