"""The posterior error of each label, and the value of information of one more rating.

That value is the expected fall in squared error: in the Brier score for classes, and as a share of
the variance between items for numbers. The constants were chosen on public sets
(scripts/benchmarks/replay.py).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import PRIOR_ACCURACY, even_confusion, may_be_undefined, vote_shares
from torchcrowd.raters.dependence import discount_retests, first_ratings

MORE_RATINGS = 100
IN_DOUBT = 0.1  # the posterior error above which a label is in doubt
ERROR_CORRELATION = 0.1  # what is usual between two raters of one item
MIN_PROBABILITY = 1e-6
# A rater's record is averaged with this many of the crowd's ratings of each class.
CROWD_WEIGHT = 5.0
# An item's spread is averaged with this many ratings of the usual spread.
USUAL_SPREAD_WEIGHT = 3
# With more classes only each item's likeliest are weighed, which avoids a classes x classes matrix.
MAX_CLASSES, LIKELIEST = 100, 10
DRAWS = 400


@dataclass(frozen=True)
class LabelPosterior(ABC):
    """Made by `label_posterior`. Nothing is computed until it is asked for.

    The consensus is `probabilities` [items, classes] and `labels` [items] for classes, and
    `expected` and `sd` [items] for numbers; `sd` is NaN if nothing shows how raters err.
    `forecast` comes from the features, by a model that did not see that item's ratings: it is
    probabilities or numbers too. It and `anchors` [items] are NaN where an item has none.
    """

    ratings: Ratings
    probabilities: Any = None
    labels: Any = None
    expected: Any = None
    sd: Any = None
    forecast: Any = None
    anchors: Any = None

    def __getitem__(self, rows: np.ndarray) -> Self:
        """The posterior of some items, judged by their ratings alone."""
        parts = (getattr(self, entry.name) for entry in fields(self))
        picked: list = [None if part is None else part[rows] for part in parts]
        return type(self)(*picked)

    def value_of_information(self, annotator: int | None = None) -> np.ndarray:
        """[items], from 0 to 1: of a rating by the rater at this position, or by a typical one.

        Raters are told apart only on scales of up to MAX_CLASSES classes.

        It is 1 for an item that has neither a rating nor a forecast, and so no label.
        """
        is_unlabelled = self._totals == 0
        if self.forecast is not None:
            is_unlabelled &= np.isnan(self.forecast.reshape(len(self.ratings), -1)[:, 0])
        return self._is_open * np.where(is_unlabelled, 1, self._fall_in_error(annotator).clip(0, 1))

    @may_be_undefined
    def review(self) -> pd.DataFrame:
        """The table of review.csv.

        `doubt` is the posterior error, and `priority` the value of information, which sorts it.
        """
        totals = self.ratings.totals().numpy()
        label, disagreement = self._summary()
        table = pd.DataFrame({"item": self.ratings.items, **label}).assign(
            ratings=totals if (totals % 1).any() else totals.astype(int),
            disagreement=disagreement,
            doubt=self.error,
            priority=self.value_of_information(),
        )
        return table.iloc[np.lexsort((totals, -table.priority))].reset_index(drop=True)

    def expected_gain(self, seed: int = 0) -> dict[str, Any] | None:
        """How many `labels` are `in_doubt`, and their expected error now and after `more_ratings`.

        Those are dealt out to the items where they have most value. The result is None if no item
        has a second rater, since nothing then shows how often raters err.
        """
        if first_ratings(self.ratings).totals().max() <= 1:
            return None
        best = np.argsort(-self.value_of_information(), kind="stable")[:MORE_RATINGS]
        best = best[self._is_open[best]]
        extra = np.bincount(np.arange(MORE_RATINGS) % len(best)) if len(best) else best
        return {
            "labels": len(self.ratings),
            "more_ratings": MORE_RATINGS,
            "in_doubt": int((self.error > IN_DOUBT).sum()),
            **self._errors_after(best, extra, seed),
        }

    @cached_property
    def _evidence(self) -> Ratings:
        return discount_retests(self.ratings)

    @cached_property
    def _totals(self) -> np.ndarray:
        return self._evidence.totals().numpy()

    @property
    def _is_open(self) -> np.ndarray:
        return np.ones(len(self.ratings), bool) if self.anchors is None else np.isnan(self.anchors)

    def _item_sums(self, values: np.ndarray) -> np.ndarray:
        """From [ratings] to [items], with each rating's weight."""
        item, *_, count = self._evidence.arrays()
        return np.bincount(item, count * values, len(self.ratings))

    @property
    @abstractmethod
    def error(self) -> np.ndarray:
        """[items]: the posterior error."""

    @abstractmethod
    def _fall_in_error(self, annotator: int | None) -> np.ndarray: ...

    @abstractmethod
    def _summary(self) -> tuple[dict, np.ndarray]:
        """The columns that describe the label, and the raters' disagreement with it."""

    @abstractmethod
    def _errors_after(self, rows: np.ndarray, extra: np.ndarray, seed: int) -> dict:
        """The expected error now, and if the items at `rows` get `extra` ratings."""


class ClassPosterior(LabelPosterior):
    @cached_property
    def belief(self) -> np.ndarray:
        """[items, classes]: the consensus, unless that is the share of votes, and no probability.

        Then the raters are taken to be alike, and as often right as their agreement shows.
        """
        is_voted = self._is_open & (self._totals > 0)
        shares = vote_shares(self._evidence).numpy()
        if not np.allclose(self.probabilities[is_voted], shares[is_voted], atol=1e-4):
            return self.probabilities
        votes = self._evidence.votes().numpy()
        prior = _row_shares(votes.sum(0) + 1)
        if self.forecast is not None:
            prior = np.where(np.isnan(self.forecast), prior, self.forecast.clip(MIN_PROBABILITY))
        independent = shares * _effective_count(self._totals)[:, None]
        belief = softmax(np.log(prior) + _vote_weight(votes) * independent, axis=1)
        return np.where(is_voted[:, None], belief, self.probabilities)

    @property
    def error(self) -> np.ndarray:
        """The probability that the label is wrong."""
        return 1 - self.belief[np.arange(len(self.labels)), self.labels]

    def _fall_in_error(self, annotator: int | None) -> np.ndarray:
        belief = self._narrowed(self.belief)
        confusion = self._confusion(annotator)
        # Over the answers y, the sum of P(y) |P(truth | y)|², less |P(truth)|².
        after = (belief**2 @ confusion**2) / (belief @ confusion)
        independent_part = _effective_count(self._totals + 1) - _effective_count(self._totals)
        return (after.sum(1) - (belief**2).sum(1)) * independent_part

    def _summary(self) -> tuple[dict, np.ndarray]:
        ratings, labels = self.ratings, self.labels
        assert ratings.classes is not None
        confidence = self.probabilities[np.arange(len(labels)), labels]
        dissents = self._item_sums(ratings.value.numpy() != labels[ratings.item.numpy()])
        return {"label": ratings.classes[labels], "confidence": confidence}, dissents / self._totals

    def _errors_after(self, rows: np.ndarray, extra: np.ndarray, seed: int) -> dict:
        """Draws truths from the belief and answers from the crowd, and counts labels put right."""
        rng = np.random.default_rng(seed)
        confusion = self._confusion(None)
        gain = 0.0
        for belief, count in zip(self._narrowed(self.belief[rows]), extra, strict=True):
            truth = rng.choice(len(belief), DRAWS, p=belief)
            votes = rng.multinomial(count, confusion[truth])
            log_joint = np.log(belief.clip(MIN_PROBABILITY)) + votes @ np.log(confusion).T
            posterior = softmax(log_joint, axis=1)
            gain += np.mean(posterior.max(1) - posterior[:, belief.argmax()])
        wrong = self.error.sum()
        return {"wrong": wrong, "wrong_after": max(wrong - gain, 0.0)}

    def _narrowed(self, belief: np.ndarray) -> np.ndarray:
        if self.ratings.class_count <= MAX_CLASSES:
            return belief
        return _row_shares(np.partition(belief, -LIKELIEST)[:, -LIKELIEST:])

    def _confusion(self, annotator: int | None) -> np.ndarray:
        """[truth, observed]: how a rater, or the crowd, answers. It suits a `_narrowed` belief."""
        ratings, classes = self._evidence, self.ratings.class_count
        if classes > MAX_CLASSES:
            item, _, value, count = ratings.arrays()
            accuracy = (count @ self.belief[item, value] + 1) / (count.sum() + 2)
            return even_confusion(accuracy, LIKELIEST)
        if annotator is None:
            prior = even_confusion(PRIOR_ACCURACY, classes)
        else:
            prior = self._confusion(None)
            ratings = ratings.where(ratings.annotator == annotator)
        return _row_shares(self.belief.T @ ratings.votes().numpy() + CROWD_WEIGHT * prior)


class NumberPosterior(LabelPosterior):
    @property
    def error(self) -> np.ndarray:
        """The posterior variance, as a share of that between items."""
        return self._is_open * self.sd**2 / self._between

    @cached_property
    def _assumed_variance(self) -> np.ndarray:
        """For ranking alone, an unknown `sd` is taken to be half the spread of the items."""
        return np.nan_to_num(self.sd, nan=self.expected.std() / 2) ** 2

    @cached_property
    def _squares(self) -> np.ndarray:
        """[items]: the summed squares of the ratings about the consensus."""
        item, _, value, _ = self.ratings.arrays()
        return self._item_sums((value - self.expected[item]) ** 2)

    @property
    def _between(self) -> float:
        """The variance of the truth between items."""
        return (self.expected.var() + self._assumed_variance.mean()) or 1.0

    @property
    def _noise(self) -> float:
        """The variance of a typical rating about the truth."""
        squares = self._squares.sum() + self._totals @ self._assumed_variance
        return squares / self._totals.sum() or self._between

    def _fall_in_error(self, annotator: int | None) -> np.ndarray:
        """The same for every rater, since a rater's noise hardly changes the items' order."""
        # Some items are hard for every rater: their ratings vary more than is usual.
        squares = self._squares
        usual = squares.sum() / self._totals.sum() or 1.0
        difficulty = (squares / usual + USUAL_SPREAD_WEIGHT) / (self._totals + USUAL_SPREAD_WEIGHT)
        variance = self._assumed_variance
        share_removed = variance / (variance + self._noise)
        return difficulty * variance * share_removed / self._between

    def _summary(self) -> tuple[dict, np.ndarray]:
        return {"label": self.expected, "sd": self.sd}, (self._squares / self._totals) ** 0.5

    def _errors_after(self, rows: np.ndarray, extra: np.ndarray, seed: int) -> dict:
        variance = self._is_open * self.sd**2
        rmse = variance.mean() ** 0.5
        variance[rows] /= 1 + extra * variance[rows] / self._noise
        return {"rmse": rmse, "rmse_after": variance.mean() ** 0.5}


def label_posterior(ratings: Ratings, **parts: Any) -> LabelPosterior:
    """`parts` are the fields of `LabelPosterior`. The default `labels` are the likeliest."""
    ratings = ratings.to("cpu")
    if ratings.classes is None:
        return NumberPosterior(ratings, **parts)
    if parts.get("labels") is None:
        parts["labels"] = parts["probabilities"].argmax(1)
    return ClassPosterior(ratings, **parts)


def _effective_count(count: np.ndarray) -> np.ndarray:
    """As how many independent ratings these count, given that their errors correlate (Kish)."""
    return count / (1 + (count - 1).clip(0) * ERROR_CORRELATION)


def _vote_weight(votes: np.ndarray) -> float:
    """The log odds that one of the `votes` [items, classes] adds, if errors fall evenly."""
    wrong_classes = max(votes.shape[1] - 1, 1)
    chance = 1 / (wrong_classes + 1)
    totals = votes.sum(1)
    pairs = (totals * (totals - 1).clip(0)).sum()
    agreeing = (votes * (votes - 1).clip(0)).sum()
    usual = PRIOR_ACCURACY**2 + (1 - PRIOR_ACCURACY) ** 2 / wrong_classes
    agreement = (agreeing + CROWD_WEIGHT * usual) / (pairs + CROWD_WEIGHT)
    # Two raters agree if both are right, or if both make the same mistake.
    accuracy = chance + np.sqrt(max(agreement - chance, 0) * (1 - chance))
    return np.log(wrong_classes * accuracy / max(1 - accuracy, MIN_PROBABILITY))


def _row_shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(-1, keepdims=True)
