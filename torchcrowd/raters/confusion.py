"""Raters with a confusion matrix each: plain (Dawid and Skene), shrunk, or of ordered grades."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import (
    PRIOR_ACCURACY,
    PRIOR_STRENGTH,
    RaterModel,
    confusion_counts,
    even_confusion,
    filled,
    finite_log,
    row_sums,
    sparse_sum,
    sum_by_fit,
)
from torchcrowd.raters.panels import Panels, unlike_panels

# In the crowd's pattern a rater counts for at most this many ratings a class, so that no prolific
# one dictates it.
MAX_WEIGHT = 5.0
MAX_ERROR = 0.98
# With many classes the crowd's pattern is itself thinly observed. So each possible mistake counts
# as seen once, and each class's error rate is shrunk toward the overall one, as if by this many
# ratings.
OVERALL_ERROR_WEIGHT = 5.0
# A Gamma prior on the strength keeps it finite when the raters are few or rate little.
STRENGTH_SHAPE, STRENGTH_RATE = 2.0, 0.5
STRENGTH_CELLS = 15_000  # of more counts, evenly spaced raters' suffice to learn that one number
MIN_COUNT = 1e-10

# Ordinal raters.
DAMPING = 1e-9
STEP_SIZES = (1.0, 0.4, 0.1, 0.01)
START_SLOPE, MIN_SLOPE, MAX_SLOPE = 3.0, 0.5, 8.0
START_LAPSE, LAPSE_STRENGTH = 0.1, 4.0
# A rater with this many ratings has half the full weight in the crowd's slope.
HALF_WEIGHT = 10.0

# Time marks. For each event there are ten places that might be taken for one.
PLACE_SHARES = (10 / 11, 1 / 11)
# Imaginary answers [nothing, event] x [no, mark]. Misses are taken to be commoner than false marks.
MARK_COUNTS = ((100.0, 0.2), (1.0, 2.0))


class MatrixRaters(RaterModel):
    """A model whose raters each have a full matrix of answer probabilities."""

    @abstractmethod
    def log_confusion(self) -> Tensor:
        """[fits, annotators, truth, observed]."""

    def forward(self, ratings: Ratings) -> Tensor:
        return sparse_sum(ratings, "item", "rater x class", self._by_answer())

    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        return self._by_answer().index_select(1, annotator * self.classes + observed)

    def _by_answer(self) -> Tensor:
        """[fits, annotators x observed, truth]."""
        return self.log_confusion().mT.flatten(1, 2)


class ShrunkConfusion(MatrixRaters):
    """A free matrix per rater. One who rated little is taken to err as the crowd does."""

    name = "shrunk"

    def _start(self) -> None:
        self.prior = CrowdPrior(self.annotators, self.classes, self.fits)
        self.logits = nn.Parameter(self.prior.pattern.log())

    def log_confusion(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @torch.no_grad()
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        self.logits.copy_(self._smooth(confusion_counts(ratings, posterior), adapt).log())

    def log_prior(self) -> Tensor:
        """A Dirichlet whose mode is the prior's pattern."""
        return sum_by_fit(self.prior.pseudo_counts() * self.log_confusion())

    def _smooth(self, counts: Tensor, adapt: bool) -> Tensor:
        if adapt:
            self.prior.adapt(counts)
        return counts + self.prior.pseudo_counts()


class PlainConfusion(ShrunkConfusion):
    """Maximum likelihood.

    The prior only speaks for a rater without ratings, so that a newcomer still counts.
    """

    name = "dawid_skene"

    def _start(self) -> None:
        super()._start()
        self.prior.strength.fill_(MIN_COUNT)

    def _smooth(self, counts: Tensor, adapt: bool) -> Tensor:
        """The floors fill the rows of classes that a rater never met, and so steer a sparse crowd.

        These give crowd-kit's answers.
        """
        used = counts.sum(2, keepdim=True) > 0
        floored = counts.clamp_min(MIN_COUNT).where(used, MIN_COUNT**2)
        return floored.where(used.any(3, keepdim=True), self.prior.pattern)


class MarkRaters(ShrunkConfusion):
    """Annotators who mark events in time. Each has a recall, and a rate of false marks.

    An item is a place that somebody marked. Its truth is 1 for an event and 0 for nothing, with the
    prior `PLACE_SHARES`. All who worked on its recording rate it: 1 for a mark, and 0 for none.
    Places that nobody marked are unseen, so the likelihood is conditional on at least one mark.
    The prior is `MARK_COUNTS`, and is never learnt.
    """

    name = "marks"

    def __init__(self, annotators: int, classes: int = 2, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.prior.pattern[:] = self.logits.new_tensor(MARK_COUNTS) / PRIOR_STRENGTH
        self.logits.data = self.prior.pattern.log()

    def unseen(self, ratings: Ratings) -> Tensor:
        """[fits, items, truth]: how many unmarked places are expected for each marked one."""
        silent = sparse_sum(ratings, "item", "rater", self.log_confusion()[..., 0]).exp()
        silent = silent * silent.new_tensor(PLACE_SHARES)
        return silent / (1 - row_sums(silent))[..., None]

    def forward(self, ratings: Ratings) -> Tensor:
        return super().forward(ratings) + row_sums(self.unseen(ratings)).log1p()[..., None]

    @torch.no_grad()
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        counts = confusion_counts(ratings, posterior) + self.prior.pseudo_counts()
        unseen = self.unseen(ratings) * row_sums(posterior)[..., None]
        counts[..., 0] += sparse_sum(ratings, "rater", "item", unseen)
        self.logits.copy_(counts.log())


class CrowdPrior(nn.Module):
    """`strength` [fits, 1, 1, 1] imaginary ratings of each true class, spread as `pattern`.

    `pattern` is [fits, annotators, truth, observed]. Once adapted, a rater's is the crowd's, with
    its errors scaled by that rater's error rate.
    """

    def __init__(self, annotators: int, classes: int, fits: int) -> None:
        super().__init__()
        pattern = torch.tensor(even_confusion(PRIOR_ACCURACY, classes))
        self.pattern: Tensor = nn.Buffer(pattern.repeat(fits, annotators, 1, 1))
        self.strength: Tensor = nn.Buffer(filled(PRIOR_STRENGTH, fits, 1, 1, 1))

    def pseudo_counts(self) -> Tensor:
        return self.strength * self.pattern

    def adapt(self, counts: Tensor) -> None:
        """One step of empirical Bayes on expected `counts` [fits, annotators, truth, observed]."""
        totals = counts.sum(-1, keepdim=True)
        self.pattern = _scaled_crowd_pattern(counts, totals)
        # Minka's fixed point for the precision of a Dirichlet-multinomial whose mean is known.
        some = slice(None, None, math.ceil(counts[0].numel() / STRENGTH_CELLS))
        counts, totals = counts[:, some], totals[:, some]
        strength = self.strength
        pseudo = strength * self.pattern[:, some]
        gain = sum_by_fit(pseudo * ((counts + pseudo).digamma() - pseudo.digamma()))
        cost = sum_by_fit((totals + strength).digamma() - strength.digamma())
        self.strength = ((gain + STRENGTH_SHAPE) / (cost + STRENGTH_RATE)).view_as(strength)


def _scaled_crowd_pattern(counts: Tensor, totals: Tensor) -> Tensor:
    classes = counts.shape[-1]
    right = torch.eye(classes, dtype=counts.dtype, device=counts.device)
    is_wrong = 1 - right
    capped = counts * (MAX_WEIGHT / (totals + MAX_WEIGHT))
    crowd = capped.sum(1, keepdim=True) + right + 1 / classes
    wrong = (crowd * is_wrong).sum(-1, keepdim=True)
    answers = crowd.sum(-1, keepdim=True)
    overall = wrong.sum(2, keepdim=True) / answers.sum(2, keepdim=True)
    crowd_error = (wrong + OVERALL_ERROR_WEIGHT * overall) / (answers + OVERALL_ERROR_WEIGHT)
    mistakes = (crowd + 1) * is_wrong * crowd_error / (wrong + classes - 1)
    made = (totals - counts.diagonal(0, 2, 3)[..., None]).sum(2, keepdim=True)
    expected = (totals * crowd_error).sum(2, keepdim=True)
    scale = torch.minimum((made + 1) / (expected + 1), MAX_ERROR / crowd_error)
    return right.addcmul(scale, mistakes - crowd_error * right)


class OrdinalRaters(MatrixRaters):
    """Each rater perceives the true grade with logistic noise, and cuts it at their own points.

    Now and then a rater lapses, and answers from habit whatever the truth. A `point` is
    [..., classes]: the rising thresholds, then the slope. The log-likelihood is concave in it.

    The thresholds are stored as the first and the logs of the gaps, so any gradient step keeps them
    in order. The prior is `pseudo_counts` [fits, annotators, truth, observed] of attentive answers,
    and `usual_lapse` [fits, 1, 1, 1].
    """

    name = "ordinal"

    def _start(self) -> None:
        self.first = self._per_rater(START_SLOPE / 2, 1)
        self.log_gaps = self._per_rater(math.log(START_SLOPE), self.classes - 2)
        self.slope = self._per_rater(START_SLOPE, 1)
        self.lapse_logit = self._per_rater(math.log(START_LAPSE / (1 - START_LAPSE)), 1, 1)
        self.habits = self._per_rater(0.0, 1, self.classes)
        start = _log_grade_probs(self._point().detach()).exp()
        self.pseudo_counts: Tensor = nn.Buffer(PRIOR_STRENGTH * start)
        self.usual_lapse: Tensor = nn.Buffer(filled(START_LAPSE, self.fits, 1, 1, 1))

    @property
    def cut_points(self) -> Tensor:
        """[fits, annotators, classes - 1], in ranks: without bias, at 0.5, 1.5 and so on."""
        return self._point()[..., :-1] / self.slope

    def log_confusion(self) -> Tensor:
        return torch.logaddexp(*self._attentive_and_lapsed())

    @torch.no_grad()
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        counts = confusion_counts(ratings, posterior)
        attentive, lapsed = self._attentive_and_lapsed()
        lapses = counts * (lapsed - attentive).sigmoid()
        graded = counts - lapses
        missed, answers = (part.sum((2, 3), keepdim=True) for part in (lapses, counts))
        if adapt:
            self._adapt(graded, unlike_panels(ratings))
            all_answers = answers.sum(1, keepdim=True)
            self.usual_lapse = (missed.sum(1, keepdim=True) + 1) / (all_answers + 1 / START_LAPSE)
        lapse = (missed + LAPSE_STRENGTH * self.usual_lapse) / (answers + LAPSE_STRENGTH)
        self.lapse_logit.copy_(lapse.logit())
        self.habits.copy_((lapses.sum(2, keepdim=True) + 1).log())

        point = self._point()
        graded += self.pseudo_counts
        step = _newton_step(point, graded)
        point = best_step(lambda trial: (graded * _log_grade_probs(trial)).sum((2, 3)), point, step)
        self.first.copy_(point[..., :1])
        self.log_gaps.copy_(point[..., :-1].diff().log())
        self.slope.copy_(point[..., -1:])

    def log_prior(self) -> Tensor:
        lapse = logsigmoid(-self.lapse_logit) + self.usual_lapse * self.lapse_logit
        grades = sum_by_fit(self.pseudo_counts * _log_grade_probs(self._point()))
        return grades + LAPSE_STRENGTH * sum_by_fit(lapse) + sum_by_fit(self.habits.log_softmax(3))

    def _adapt(self, graded: Tensor, panels: Panels | None) -> None:
        """Shrink raters toward the crowd's noise, and hold its cut points between the grades.

        The likelihood barely changes when all cut points slide together, and the hidden classes
        then stop meaning the grades they are named after. So each rater also gets as many imaginary
        answers as real ones, given by their own model less the crowd's slide: that resists the
        slide, and nothing else. Each of several `panels` can slide on its own, and is held where
        the items that they share put it.
        """
        point = self._point()
        answers = graded.sum((2, 3))[..., None]
        unbiased = _ranks(point)[:, 0] + 0.5
        unbiased[-1] = 1.0

        trust = answers / (answers + HALF_WEIGHT)
        summed_slopes = (trust * self.slope).sum(1, keepdim=True) + START_SLOPE / 10
        slope = summed_slopes / (trust.sum(1, keepdim=True) + 1 / 10)
        crowd = _log_grade_probs(slope.clamp(MIN_SLOPE, MAX_SLOPE) * unbiased).exp()

        weight = answers * self.slope.clamp(0, MAX_SLOPE)
        departure = point - self.slope * unbiased
        total = panels.total if panels else partial(torch.sum, dim=1, keepdim=True)
        if panels:
            departure[..., :-1] += self.slope * panels.offsets[:, None]
        slide = total(weight * departure) / total(weight * self.slope).clamp_min(1e-9)
        centred = point - self.slope * slide
        centred[..., :-1] = centred[..., :-1].cummax(-1).values
        without_slide = graded.sum(3, keepdim=True) * _log_grade_probs(centred).exp()
        self.pseudo_counts = PRIOR_STRENGTH * crowd + without_slide

    def _point(self) -> Tensor:
        thresholds = torch.cat([self.first, self.log_gaps.exp()], -1).cumsum(-1)
        return torch.cat([thresholds, self.slope], -1)

    def _attentive_and_lapsed(self) -> tuple[Tensor, Tensor]:
        attentive = logsigmoid(-self.lapse_logit) + _log_grade_probs(self._point())
        return attentive, logsigmoid(self.lapse_logit) + self.habits.log_softmax(3)


def cumulative_logit(lower: Tensor, upper: Tensor, location: Tensor) -> Tensor:
    """The log probability that `location` plus logistic noise falls between two thresholds.

    The three broadcast. The lowest grade's `lower` is -inf, and the highest's `upper` is inf.
    """
    # sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u)), which does not cancel in
    # the tails. One log takes half the time of two logsigmoids, and is as exact down to e^-700.
    tails = (upper - location).sigmoid() * (location - lower).sigmoid()
    return finite_log(tails) + torch.log(-torch.expm1(lower - upper))


def best_step(objective: Callable[[Tensor], Tensor], point: Tensor, step: Tensor) -> Tensor:
    """The best of `point` [..., parameters] and a few points along `step`, by `objective` [...].

    Trying them all needs no synchronisation, unlike halving. A trial that scores NaN is never
    taken.
    """
    best, top = point, objective(point)
    for size in STEP_SIZES:
        trial = point + size * step
        score = objective(trial)
        better = score > top
        best, top = trial.where(better[..., None], best), score.where(better, top)
    return best


def _log_grade_probs(point: Tensor) -> Tensor:
    """[..., truth, observed]."""
    thresholds = point[..., None, :-1]
    lower = pad(thresholds, (1, 0), value=-math.inf)
    upper = pad(thresholds, (0, 1), value=math.inf)
    return cumulative_logit(lower, upper, point[..., None, -1:] * _ranks(point))


def _newton_step(point: Tensor, counts: Tensor) -> Tensor:
    """[..., classes]: toward the maximum of `(counts * _log_grade_probs(point)).sum()`."""
    ranks = _ranks(point)
    at_most = (point[..., None, :-1] - point[..., None, -1:] * ranks).sigmoid()
    beside = counts[..., :-1] + counts[..., 1:]
    pull = counts[..., :-1] - beside * at_most
    curve = beside * at_most * (1 - at_most)

    odds = 1 / torch.expm1(point[..., :-1].diff())
    gap_pull = counts[..., 1:-1].sum(-2) * odds
    gap_curve = gap_pull * (1 + odds)

    threshold_gradient = pull.sum(-2) + pad(gap_pull, (1, 0)) - pad(gap_pull, (0, 1))
    gradient = torch.cat([threshold_gradient, -(ranks * pull).sum((-2, -1))[..., None]], -1)

    threshold_curve = curve.sum(-2) + pad(gap_curve, (1, 0)) + pad(gap_curve, (0, 1))
    diagonal = torch.cat([threshold_curve, (ranks**2 * curve).sum((-2, -1))[..., None]], -1)
    upper = torch.diag_embed(pad(-gap_curve, (0, 1)), 1)
    upper[..., :-1, -1] = -(ranks * curve).sum(-2)
    hessian = torch.diag_embed(diagonal + DAMPING) + upper + upper.mT
    return torch.linalg.solve_ex(hessian, gradient[..., None]).result[..., 0]


def _ranks(point: Tensor) -> Tensor:
    return torch.arange(point.shape[-1], dtype=point.dtype, device=point.device)[:, None]
