"""Scores from paired comparisons, by raters who differ in keenness and in their liking for a side.

    P(left wins) = sigmoid(keenness[rater] * (score[left] - score[right]) + side[rater])

A tie is half a win. Scores, keenness and sides have normal priors, whose spreads are learnt.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit
from torch import Tensor, nn

from torchcrowd.data import names
from torchcrowd.data.dataset import recordings_of
from torchcrowd.data.ids import match_ids
from torchcrowd.data.ratings import Ratings, ratings_by_trait
from torchcrowd.data.sheets.long_table import LongTable
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.metrics import Reference, Scores, score_prediction
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.aggregator import Aggregator, known_answers, refuse_rows
from torchcrowd.raters.agreement import measure_agreement
from torchcrowd.raters.audit import UNINFORMATIVE, AnswerAudit, give_verdicts
from torchcrowd.raters.base import filled
from torchcrowd.raters.skill import Skill, Z, interval

MAX_ROUNDS, TOLERANCE = 300, 1e-4
DAMPING = 0.7  # all values step at once, so two items that meet would each close the same gap
MAX_DENSE_ITEMS = 2000
# The least variance of the scores' prior, in log odds. Where only near neighbours are compared, as
# in a tournament, their small gaps would pass for a small spread.
MIN_SPREAD = 9.0
ONE_SIDED = 2  # log odds
LEFT, RIGHT = zip(*names.SIDES, strict=True)
# The left item's share of the win, for a label that names no item.
WORDS = {"left": 1, "a": 1, "right": 0, "b": 0} | dict.fromkeys(
    ["tie", "draw", "same", "equal", "both", "neither", "no preference", "="], 0.5
)


class PreferenceRaters(nn.Module):
    """Each rater's `keenness`, which may be zero or negative, and liking for the left `side`."""

    def __init__(self, annotators: int) -> None:
        super().__init__()
        self.keenness = nn.Parameter(filled(1, annotators))
        self.side = nn.Parameter(filled(0, annotators))

    def forward(self, annotator: Tensor, gap: Tensor, won: Tensor) -> Tensor:
        """The log-likelihood of each comparison.

        `gap` is the left item's score less the right's, and `won` its share of the win.
        """
        log_odds = self.keenness[annotator] * gap + self.side[annotator]
        return won * log_odds - nn.functional.softplus(log_odds)


class _Effects:
    """Independent normal beliefs about values, which `design` [comparisons, values] picks."""

    def __init__(self, design: Any, start: float) -> None:
        self.design, self.uses = design, abs(design)
        self.mean, self.variance = np.full(design.shape[1], start), np.zeros(design.shape[1])

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.design @ self.mean, self.uses @ self.variance

    def spread(self, centre: float) -> float:
        """The variance about `centre`, with one more value at a distance of 1."""
        return np.r_[(self.mean - centre) ** 2 + self.variance, 1].mean()

    def step(self, factor: Any, offset: Any, won: np.ndarray, centre: float, spread: float) -> None:
        """A Newton step on log odds of `factor` (a mean and a variance) * value + `offset`."""
        slope, doubt = factor
        value = self.design @ self.mean
        chance = expit(slope * value + offset)
        weight = chance * (1 - chance)
        gradient = self.design.T @ (slope * (won - chance) - weight * doubt * value)
        self.variance = 1 / (self.uses.T @ (weight * (slope**2 + doubt)) + 1 / spread)
        step = (gradient + (centre - self.mean) / spread) * self.variance
        self.mean += DAMPING * step.clip(-1, 1)


class BradleyTerry(Aggregator):
    """Each item's score, from the columns `left`, `right` and `label`, or `winner` and `loser`.

    The difference of two scores is the log odds that a typical rater prefers the first. Anchors,
    which are known scores, set the direction and the unit instead. `raters_` is the fitted module.
    """

    model, scale = "bradley_terry", "pairs"
    columns: ClassVar = {"left": LEFT, "right": RIGHT, "label": names.CHOICE, "tie": names.TIE}

    def _fit(self, answers: pd.DataFrame) -> None:
        sides, items = pd.concat([answers.left, answers.right]).factorize(sort=True)
        left, right = np.split(sides, 2)
        won = _outcomes(answers, items, left, right)
        annotator, annotators = answers.annotator.factorize()
        pairs = _picker(left, len(items)) - _picker(right, len(items))
        _, group = connected_components(pairs.T @ pairs)
        score, keenness, side, weight = _solve(
            pairs, _picker(annotator, len(annotators)), won, group
        )
        typical = np.sqrt(np.mean(keenness.mean**2 + keenness.variance))
        signal, error = keenness.mean / typical, keenness.variance**0.5 / typical

        if len(items) <= MAX_DENSE_ITEMS:  # exact, where long chains of comparisons add up doubt
            spread = max(1, MIN_SPREAD / typical**2)
            precision = (pairs.T * weight @ pairs).toarray() + np.eye(len(items)) / spread
            covariance = np.linalg.inv(precision)
            score.mean += (1 - 1 / spread) * covariance @ score.mean  # a Newton step to that prior
            # Less the doubt about a group's level, which is 0 by definition.
            score.variance = covariance.diagonal() - spread / np.bincount(group)[group]
        table = pd.DataFrame({"item": items, "group": group + 1})
        table["expected"] = typical * score.mean
        table["sd"] = typical * np.sqrt(score.variance.clip(0))
        if self.anchors_ is not None and _anchor(table, known_answers(self.anchors_, items)) < 0:
            signal *= -1
        self.raters_ = PreferenceRaters(len(annotators))
        self.raters_.keenness.data = torch.tensor(signal)
        self.raters_.side.data = torch.tensor(side.mean)
        self.groups_ = table.pop("group")
        notes = []
        if self.groups_.nunique() > 1:
            table["group"] = self.groups_
            notes.append(
                f"The items fall into {self.groups_.nunique():,} groups that never meet (those of "
                f"{listing(table.drop_duplicates('group')['item'], 3)}). Scores rank items only "
                "within a group. To link two groups, compare some of their items."
            )
        review = table.sort_values("sd", ascending=False)
        table.insert(1, "label", table.expected)
        self.consensus_ = table
        self.plain_ = pd.Series(np.r_[won, 1 - won]).groupby(sides).mean()

        columns = interval("keenness", signal, Z * error)
        if side.variance.any():  # as it has if there are sides
            columns |= interval("side", side.mean, Z * side.variance**0.5)
        given = np.bincount(annotator)
        one_sided = (abs(side.mean) > ONE_SIDED) & (signal < Z * error)
        habits = [(one_sided, UNINFORMATIVE, "nearly always chooses one side")]
        raters = give_verdicts(annotators, given, Skill(columns, given, signal, error), habits)
        # Two raters may meet a pair in either order.
        pair = np.minimum(left, right) * len(items) + np.maximum(left, right)
        outcomes = answers.assign(item=pair, label=np.where(left < right, won, 1 - won))
        agreement = measure_agreement(Ratings.from_frame(outcomes, scale="nominal"))
        self.audit_ = AnswerAudit(raters, review, agreement, notes)

    def _score(self, labels: pd.Series, gold: pd.Series) -> Scores:
        """Items are ranked within their groups."""
        ours, known = (
            _centred(values.groupby(self.groups_).rank(), self.groups_).to_numpy()
            for values in (labels, gold)
        )
        scores = score_prediction(Prediction(expected=ours), Reference("gold", None, known))
        return {"rank_correlation": scores["correlation"]}


def _outcomes(
    answers: pd.DataFrame, items: pd.Index, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """[comparisons]: the left item's share of the win."""
    code, labels = answers.label.factorize()
    chosen = match_ids(labels, items)[code]
    worded = labels.astype("str").str.lower().map(WORDS).to_numpy(float)[code]
    won = np.select([chosen < 0, chosen == left, chosen == right], [worded, 1, 0], np.nan)
    won[(left == right) & (chosen == left)] = 0.5  # an item against itself shows no side
    refuse_rows(
        answers,
        np.isnan(won),
        "the choice {label} is neither {left} nor {right}. Give one of them, left, right or tie. "
        "If these are ratings and not preferences, pass their --scale.",
    )
    if "tie" in answers:
        flag = answers.tie.astype("str").fillna("").str.lower()
        is_tie = flag.str.fullmatch(r"true|yes|1(\.0)?|tie")
        is_clear = is_tie | flag.str.fullmatch(r"false|no|0(\.0)?|")
        refuse_rows(answers, ~is_clear, "the tie is {tie}. Give true or false.")
        won[is_tie] = 0.5
    return won


def _picker(positions: np.ndarray, count: int) -> Any:
    return sparse.eye_array(count, format="csr")[positions]


def _solve(
    pairs: Any, raters: Any, won: np.ndarray, group: np.ndarray
) -> tuple[_Effects, _Effects, _Effects, np.ndarray]:
    """The scores, keenness and sides by variational EM, and each comparison's Fisher weight."""
    score, keenness, side = _Effects(pairs, 0.0), _Effects(raters, 1.0), _Effects(raters, 0.0)
    # Where the winner is always written first, the order says nothing of where it was shown.
    has_sides = won.min() < 0.5 < won.max()
    for _ in range(MAX_ROUNDS):
        before = score.mean.copy()
        offset = raters @ side.mean
        score.step(keenness.moments(), offset, won, 0, 1)
        # The likelihood ignores a group's level and the scores' unit, so steps would creep there.
        score.mean -= (np.bincount(group, score.mean) / np.bincount(group))[group]
        unit = np.sqrt(score.spread(0))
        score.mean /= unit
        score.variance /= unit**2
        keenness.mean *= unit
        gap = score.moments()
        centre = np.r_[keenness.mean, 1].mean()
        keenness.step(gap, offset, won, centre, keenness.spread(centre))
        slope = raters @ keenness.mean
        log_odds = gap[0] * slope
        if has_sides:
            side.step((1, 0), log_odds, won, 0, side.spread(0))
        if abs(score.mean - before).max() < TOLERANCE:
            break
    chance = expit(log_odds + offset)
    return score, keenness, side, chance * (1 - chance) * slope**2


def _centred(values: pd.Series, group: pd.Series) -> pd.Series:
    return values - values.groupby(group).transform("mean")


def _anchor(table: pd.DataFrame, known: pd.Series) -> float:
    """Stretch the scores in place to fit the `known` ones, and give the factor.

    Each group is shifted to its own anchors, which links the groups that have any.
    """
    anchored = known.notna()
    ours, theirs = (_centred(scores[anchored], table.group) for scores in (table.expected, known))
    if not ours @ theirs:
        raise InputError("--anchors need two different scores, of items that comparisons link.")
    factor = (ours @ theirs) / (ours @ ours)
    shift = (known - factor * table.expected).groupby(table.group).transform("mean")
    table["expected"] = known.fillna(factor * table.expected + shift.fillna(shift.mean()))
    table["sd"] = abs(factor) * table.sd.mask(anchored, 0)
    table["group"] = table.group.mask(shift.notna(), 0)
    return factor


@dataclass(frozen=True, eq=False, repr=False)
class PreferenceScores(Ratings):
    """A score for each item, and the `comparisons` that gave them."""

    comparisons: Any = None

    def alone(self) -> Ratings:
        comparisons = self.comparisons
        is_whole = self.items.isin(comparisons.left) | self.items.isin(comparisons.right)
        ids = self.items.where(is_whole, recordings_of(self.items))  # as --clip_seconds cut them
        within = comparisons[comparisons.left.isin(ids) & comparisons.right.isin(ids)]
        if within.empty:
            raise InputError("A fold's training items are never compared. Pass more --folds.")
        labels = BradleyTerry().fit_predict(within).reindex(ids)
        return Ratings.coerce(labels.set_axis(self.items), scale="continuous")


def with_scores(table: LongTable) -> dict[str, Ratings]:
    """As `ratings_by_trait`, but preferences become a score for each item."""
    if table.scale != "pairs":
        return ratings_by_trait(table)
    table.notes.append(
        "The labels are Bradley-Terry scores, which each fold fits again without its held-out "
        "items. aggregate audits the raters of these preferences."
    )
    scores, model = {}, BradleyTerry()
    for trait in table.traits:
        scores[trait] = model.fit_predict(table.answers(trait))
        table.notes.extend(model.audit_.notes)
    return {
        trait: PreferenceScores(
            **vars(Ratings.coerce(labels, scale="continuous")), comparisons=table.answers(trait)
        )
        for trait, labels in pd.DataFrame(scores).items()
    }
