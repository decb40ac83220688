"""The rater models for classes by name, and those that need no confusion matrix.

In one-coin, MACE and GLAD a wrong answer says nothing about the truth, so they also serve thousands
of classes.
"""

import math
from abc import abstractmethod

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, one_hot

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError
from torchcrowd.raters.base import (
    PRIOR_ACCURACY,
    PRIOR_STRENGTH,
    RaterModel,
    filled,
    finite_log,
    softmax_,
    sparse_sum,
    sum_by_fit,
    vote_shares,
)
from torchcrowd.raters.confusion import (
    MatrixRaters,
    OrdinalRaters,
    PlainConfusion,
    ShrunkConfusion,
    best_step,
)

PRIOR_HITS, PRIOR_MISSES = PRIOR_STRENGTH * PRIOR_ACCURACY, PRIOR_STRENGTH * (1 - PRIOR_ACCURACY)
PRIOR_LOGIT = math.log(PRIOR_HITS / PRIOR_MISSES)
EASE_LEVELS = 5
# Annotators x classes x classes. EM holds about ten arrays of this size.
MAX_MATRIX_CELLS = 20_000_000


class HitOrMiss(RaterModel):
    """An answer has one probability if it is the truth and another if not.

    Both may depend on the item's hidden level of ease, whose prior is `log_level_weights`
    [fits, levels].
    """

    def _start(self) -> None:
        self.log_level_weights = nn.Buffer(filled(0.0, self.fits, 1))

    @abstractmethod
    def log_probs(self) -> tuple[Tensor, Tensor]:
        """For a hit and for a miss, each broadcastable to [fits, annotators, observed, levels]."""

    @abstractmethod
    def maximise(self, hits: Tensor, answers: Tensor) -> None:
        """The M-step, from the expected numbers of right answers and of all answers.

        Both are [fits, annotators, observed, levels].
        """

    def forward(self, ratings: Ratings) -> Tensor:
        return self._by_level(ratings).logsumexp(-1)

    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        cell = annotator * self.classes + observed
        weights = self.log_level_weights[:, None]
        hit, miss = ((table + weights).logsumexp(-1)[:, cell, None] for table in self._tables())
        return torch.where(one_hot(observed, self.classes).bool(), hit, miss)

    def recall(self) -> Tensor:
        hit = self._tables()[0] + self.log_level_weights[:, None]
        return hit.exp().sum(-1).unflatten(1, (self.annotators, self.classes))

    @torch.no_grad()
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """These priors are never learnt."""
        joint = posterior[..., None]
        if self.log_level_weights.shape[1] > 1:
            joint = softmax_(self._by_level(ratings)).mul_(joint)
        hits = sparse_sum(ratings, "rater x class", "item x class", joint.flatten(1, 2))
        answers = sparse_sum(ratings, "rater x class", "item", joint.sum(2))
        shape = self.annotators, self.classes
        self.maximise(hits.unflatten(1, shape), answers.unflatten(1, shape))

    def _tables(self) -> list[Tensor]:
        return [table.expand(-1, -1, self.classes, -1).flatten(1, 2) for table in self.log_probs()]

    def _by_level(self, ratings: Ratings) -> Tensor:
        """[fits, items, classes, levels]: log P(an item's ratings and its level | the truth)."""
        hit, miss = self._tables()
        all_missed = sparse_sum(ratings, "item", "rater x class", miss)
        all_missed = all_missed + self.log_level_weights[:, None]
        gains = sparse_sum(ratings, "item x class", "rater x class", hit - miss)
        return gains.unflatten(1, (len(ratings), self.classes)) + all_missed[:, :, None]


class OneCoin(HitOrMiss):
    """One accuracy per rater; errors fall evenly on the other classes."""

    name = "one_coin"

    def _start(self) -> None:
        super()._start()
        self.logit = self._per_rater(PRIOR_LOGIT, 1, 1)

    def log_probs(self) -> tuple[Tensor, Tensor]:
        return _even_errors(self.logit, self.classes)

    def maximise(self, hits: Tensor, answers: Tensor) -> None:
        self.logit.copy_(_best_logit(hits, answers))

    def log_prior(self) -> Tensor:
        return _logit_prior(self.logit)


class Mace(HitOrMiss):
    """A rater either knows the answer, or guesses from habits of their own (Hovy et al.)."""

    name = "mace"

    def _start(self) -> None:
        super()._start()
        self.knows = self._per_rater(PRIOR_LOGIT, 1, 1)
        self.habits = self._per_rater(0.0, self.classes, 1)

    def log_probs(self) -> tuple[Tensor, Tensor]:
        guessed = logsigmoid(-self.knows) + self.habits.log_softmax(2)
        return torch.logaddexp(logsigmoid(self.knows), guessed), guessed

    def maximise(self, hits: Tensor, answers: Tensor) -> None:
        known = hits * (logsigmoid(self.knows) - self.log_probs()[0]).exp()
        self.knows.copy_(_best_logit(known, answers))
        self.habits.copy_((answers - known + 1).log())

    def log_prior(self) -> Tensor:
        return _logit_prior(self.knows) + sum_by_fit(self.habits.log_softmax(2))


class Glad(HitOrMiss):
    """Raters of some ability, on items of some ease (Whitehill et al.).

    Their product is the log odds of the truth against any one wrong class. Ease is log-normal and
    integrated out by quadrature, so that new items need no fitting.
    """

    name = "glad"

    def _start(self) -> None:
        nodes, weights = map(torch.tensor, hermegauss(EASE_LEVELS))
        self.ease = nn.Buffer(nodes.exp().repeat(self.fits, 1, 1, 1))
        self.log_level_weights = nn.Buffer((weights / weights.sum()).log().repeat(self.fits, 1))
        self.usual_ability = PRIOR_LOGIT + math.log(self.classes - 1)
        self.ability = self._per_rater(self.usual_ability, 1)

    def log_probs(self) -> tuple[Tensor, Tensor]:
        return _even_errors(self._logit(self.ability), self.classes)

    def maximise(self, hits: Tensor, answers: Tensor) -> None:
        hits, answers = hits.sum(2, keepdim=True), answers.sum(2, keepdim=True)

        def objective(ability: Tensor) -> Tensor:
            logit = self._logit(ability)
            likelihood = (hits * logit + answers * logsigmoid(-logit)).sum((2, 3))
            return likelihood + self._ability_prior(ability)

        accuracy = self._logit(self.ability).sigmoid()
        excess = self.ability - self.usual_ability
        gradient = (self.ease * (hits - answers * accuracy)).sum(-1) - excess
        curvature = (self.ease**2 * answers * accuracy * (1 - accuracy)).sum(-1) + 1
        self.ability.copy_(best_step(objective, self.ability, gradient / curvature))

    def log_prior(self) -> Tensor:
        return self._ability_prior(self.ability).sum(1)

    def _logit(self, ability: Tensor) -> Tensor:
        return ability[..., None] * self.ease - math.log(self.classes - 1)

    def _ability_prior(self, ability: Tensor) -> Tensor:
        return -((ability[..., 0] - self.usual_ability) ** 2) / 2


def _even_errors(logit: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    return logsigmoid(logit), logsigmoid(-logit) - math.log(classes - 1)


def _best_logit(hits: Tensor, answers: Tensor) -> Tensor:
    accuracy = (hits.sum(2) + PRIOR_HITS) / (answers.sum(2) + PRIOR_STRENGTH)
    return accuracy.logit()[..., None]


def _logit_prior(logit: Tensor) -> Tensor:
    return sum_by_fit(PRIOR_HITS * logsigmoid(logit) + PRIOR_MISSES * logsigmoid(-logit))


class ExactLabels(RaterModel):
    """The posterior is the share of votes; the evidence is minus the cross-entropy against it."""

    name = "majority"
    fixed = True

    def _start(self) -> None:
        self.zero = nn.Buffer(filled(0.0, self.fits))

    def forward(self, ratings: Ratings) -> Tensor:
        shares = vote_shares(ratings)
        likelihood = finite_log(shares).where(shares.any(-1, keepdim=True), 0.0)
        return likelihood.expand(self.fits, -1, -1)

    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        return finite_log(one_hot(observed, self.classes).double()).expand(self.fits, -1, -1)

    def infer(self, ratings: Ratings, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        shares = vote_shares(ratings)
        posterior = shares.where(shares.any(-1, keepdim=True), log_prob.exp())
        return posterior, (shares * log_prob).where(shares > 0, 0.0).sum(-1)

    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """There is nothing to learn."""

    def log_prior(self) -> Tensor:
        return self.zero


RATER_MODELS: dict[str, type[RaterModel]] = {
    model.name: model
    for model in (ExactLabels, OneCoin, PlainConfusion, ShrunkConfusion, Glad, Mace, OrdinalRaters)
}


def default_name(annotators: int, classes: int, scale: str) -> str:
    """The model that suits ratings of this size and scale."""
    if annotators == 1 or classes == 1:  # there are no raters to tell apart
        return ExactLabels.name
    # A consensus adds one rater, to stand in for new ones.
    if (annotators + 1) * classes**2 > MAX_MATRIX_CELLS:
        return OneCoin.name
    return OrdinalRaters.name if scale == "ordinal" else ShrunkConfusion.name


def make_raters(name: str, ratings: Ratings, fits: int = 1) -> RaterModel:
    """A fresh model for these ratings, on their device."""
    return build_raters(name, len(ratings.annotators), ratings.class_count, fits).to(ratings.device)


def build_raters(name: str, annotators: int, classes: int, fits: int = 1) -> RaterModel:
    if issubclass(RATER_MODELS[name], MatrixRaters) and annotators * classes**2 > MAX_MATRIX_CELLS:
        raise InputError(
            f"A {classes:,} x {classes:,} matrix for each of {annotators:,} raters is past the "
            f"limit of {MAX_MATRIX_CELLS:,} cells. Use --model one_coin or mace."
        )
    return RATER_MODELS[name](annotators, classes, fits)
