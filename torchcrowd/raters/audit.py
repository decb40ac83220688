"""The audit of ratings, given any consensus: a verdict on each rater, and the items to review."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc, chdtrc, ndtri
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.raters.agreement import measure_agreement, measure_retests
from torchcrowd.raters.base import anchor_numbers, confusion_counts, may_be_undefined
from torchcrowd.raters.categorical import MAX_MATRIX_CELLS
from torchcrowd.raters.dependence import discount_retests, find_retests, has_retests, has_unlike
from torchcrowd.raters.effects import rater_totals
from torchcrowd.raters.gaussian import Normal
from torchcrowd.raters.panels import find_panels, link_strength
from torchcrowd.raters.priority import LabelPosterior, label_posterior
from torchcrowd.raters.skill import Skill, Z, class_skill, number_skill

INFORMATIVE = "informative"
TOO_FEW = "too few ratings to say"
UNINFORMATIVE = "uninformative"
SWAPPED = "systematically swapped"
HIGH, LOW, HARSH, LENIENT = "high", "low", "harsh", "lenient"
FAILS_ANCHORS = "fails the anchors"
# Only a fault flags a rater. Most people in a large test have a bias, and still rank items well.
FAULTS = (SWAPPED, UNINFORMATIVE, FAILS_ANCHORS)
SOUND = (INFORMATIVE, HIGH, LOW, HARSH, LENIENT)
# The verdicts on raters above and below the consensus, by whether higher is better.
BIASED = {None: (HIGH, LOW), False: (HARSH, LENIENT), True: (LENIENT, HARSH)}

MIN_EVIDENCE = 5
# Standard errors. Wider than a 95% interval, because a crowd holds many raters and each verdict is
# an accusation.
CLEAR = 3.0
SWAP_FALSE_ALARMS, DEPENDENCE_FALSE_ALARMS = 0.005, 1e-4
# An uninformative rater has under this share of the typical rater's signal, or of
# MIN_TYPICAL_SIGNAL if that is more.
WEAK_SHARE, MIN_TYPICAL_SIGNAL, NEGLIGIBLE_SIGNAL = 0.4, 0.4, 0.1
# In standard deviations of the consensus.
NOTABLE_BIAS = 0.25

# One answer this many times in a row, on items that differ, is no accident.
MIN_CONSTANT_RUN = 10
MIN_OTHER_TRUTHS = 4
# With less evidence than this many ratings across panels, little can be observed of a bias between
# them.
MIN_LINK = 15
MAX_NAMED = 3

# Screening by anchors.
MAX_MISSED = 0.15
TOLERANCE = 0.1  # of the scale
ANCHOR_FALSE_ALARMS = 0.01
# MUSHRA's post-screening (ITU-R BS.1534-3), on its scale of 0 to 100.
REFERENCE, NEAR_REFERENCE = 100, 90
MAX_LOW_ANCHOR = 20  # the top of the scale's lowest fifth, "bad"
MAX_FOOLED = 0.25  # if more listeners take a mid anchor for the reference, it tests nobody

# Who the verdict fits [annotators], the verdict, and its explanation: one for all, or one each.
Finding = tuple[np.ndarray, str, str | list[str]]


@dataclass
class Audit:
    """`annotators` and `review` are the files of those names.

    `agreement` is from `measure_agreement`. `counts` [annotators, truth, observed] holds expected
    counts, or None without classes or raters, or past the size limit. `notes` says what a user
    should know of the design: retests, and panels that are not linked.
    """

    annotators: pd.DataFrame
    posterior: LabelPosterior
    agreement: dict[str, dict[str, Any]]
    counts: np.ndarray | None = None
    notes: Sequence[str] = ()

    @property
    def screened_out(self) -> list[Any]:
        """The raters who fail the anchors."""
        table = self.annotators
        return table.annotator[table.screened_out].tolist() if "screened_out" in table else []

    @cached_property
    def review(self) -> pd.DataFrame:
        return self.posterior.review()

    def screen(self, anchors: np.ndarray) -> None:
        """Add each rater's record on `anchors` [items], which are coded as the ratings are."""
        self.posterior = replace(self.posterior, anchors=anchors)
        ratings = self.posterior.ratings
        if ratings.anonymous:
            return
        self.annotators = table = self.annotators.join(screen_raters(ratings, anchors))
        fails = table.screened_out & ~table.verdict.isin(FAULTS)
        record = "misses " + table.anchors_missed.astype(str) + " of " + table.anchors.astype(str)
        table.loc[fails, "verdict"] = FAILS_ANCHORS
        table.loc[fails, "detail"] = record


@dataclass
class AnswerAudit:
    """As `Audit`, for answers that are no ratings. `notes` are warnings."""

    annotators: pd.DataFrame
    review: pd.DataFrame
    agreement: dict[str, dict[str, Any]]
    notes: Sequence[str] = ()


@may_be_undefined
def audit_raters(
    ratings: Ratings,
    *,
    probabilities: np.ndarray | None = None,
    expected: np.ndarray | None = None,
    sd: np.ndarray | None = None,
    anchors: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    seed: int = 0,
    higher_is_better: bool | None = None,
) -> Audit:
    """Judge each rater against a consensus, measure their agreement, and rank the items for review.

    The consensus is an estimator's `belief_`: `probabilities` [items, classes] on a nominal scale,
    `expected` and `sd` [items] on a continuous one, and all three on an ordinal one. A rater who
    is biased is `high` or `low`; given `higher_is_better`, `harsh` or `lenient`. `seed` drives the
    agreement's bootstrap. `anchors` [items] holds the numbers known to be true, else NaN. `labels`
    [items] holds the consensus' class positions, by default the likeliest.
    """
    ratings = ratings.to("cpu")
    items, classes = len(ratings), ratings.class_count
    if not classes:
        probabilities = None
    elif (probabilities := np.asarray(probabilities, float)).shape != (items, classes):
        raise InputError(f"probabilities must be {items} items x {classes} classes.")
    if ratings.scale == "nominal":
        expected = sd = None
    else:
        expected, sd = np.asarray(expected, float), np.asarray(sd, float)
        if not expected.shape == sd.shape == (items,):
            raise InputError(f"expected and sd must each hold a number for all {items} items.")
    agreement = measure_agreement(ratings, seed=seed)
    posterior = label_posterior(
        ratings, probabilities=probabilities, expected=expected, sd=sd, labels=labels
    )
    if ratings.anonymous:
        nobody = pd.DataFrame(columns=["annotator", "ratings", "verdict"])
        return Audit(nobody, posterior, agreement)

    # A rater is tested once by each item, however often they rate it.
    ratings = discount_retests(ratings, np.ones(len(ratings.annotators)))
    panel = find_panels(ratings)
    skills, counts = [], None
    biases: list[Finding] = []
    if probabilities is not None:
        skills.append(class_skill(ratings, probabilities))
        if len(ratings.annotators) * classes**2 <= MAX_MATRIX_CELLS:
            counts = confusion_counts(ratings, torch.tensor(probabilities)[None])[0].numpy()
    if expected is not None:
        consensus = Normal(torch.tensor(expected), torch.tensor(sd) ** 2)
        known = None if anchors is None else torch.tensor(anchors)
        skills.append(number_skill(ratings, consensus, panel, known))
        biases = _find_biases(skills[-1], np.nanstd(expected), higher_is_better)
    # Grades are judged as numbers.
    skill = replace(skills[-1], columns=skills[0].columns | skills[-1].columns)
    given = np.bincount(ratings.annotator, minlength=len(ratings.annotators))
    constant = _is_constant(ratings, skills[0])
    swaps = counts if ratings.scale == "nominal" else None
    table = give_verdicts(
        ratings.annotators, given, skill, biases, constant, swaps, ratings.classes
    )
    are_several = np.count_nonzero(given) > 1
    notes = _panel_notes(ratings, panel)
    if has_retests(ratings):
        notes.insert(0, _describe_retests(ratings))
        retests, agreement["retest_alpha"] = measure_retests(ratings, seed)
        table = table.join(retests if are_several else retests["retest_alpha"])
    return Audit(table, posterior, agreement, counts if are_several else None, notes)


def _describe_retests(ratings: Ratings) -> str:
    origin, first, _ = find_retests(ratings)
    effect = "The more a rater repeats their own errors, the less these count."
    if ratings.value[origin].equal(ratings.value):
        effect = (
            "Each equals the rating before, as if rows were pasted twice, so they add no evidence."
        )
    return (
        f"{(~first).sum():,} of {len(first):,} ratings are taken as retests (same rater, same "
        f"item). {effect}"
    )


def _panel_notes(ratings: Ratings, panel: np.ndarray) -> list[str]:
    sizes = np.bincount(panel, rater_totals(ratings))
    links = link_strength(ratings, panel)
    apart = np.flatnonzero((sizes > 0) & (links < MIN_LINK))
    if np.count_nonzero(sizes) < 2 or not len(apart):
        return []
    busiest = pd.Series(sizes)[apart].nlargest(MAX_NAMED).index
    names = "; ".join(listing(ratings.annotators[panel == number], MAX_NAMED) for number in busiest)
    how = "barely linked: they share few" if links[apart].any() else "not linked: they share no"
    return [
        f"{len(apart):,} panels of raters (such as {names}) are {how} items with the rest. Ratings "
        "alone cannot tell a panel's bias from a difference in its cases, so they correct little "
        "or none. To compare panels, have them rate twenty or more of the same items, or give "
        "--anchors."
    ]


def give_verdicts(
    annotators: pd.Index,
    given: np.ndarray,
    skill: Skill,
    biases: Sequence[Finding] = (),
    constant: Any = False,
    counts: np.ndarray | None = None,
    classes: pd.Index | None = None,
) -> pd.DataFrame:
    """The table of raters, for answers of any kind. A verdict is the first finding that fits.

    `given` counts each rater's answers, and `constant` marks those who never change theirs.
    `counts` [annotators, truth, observed] shows swaps among the `classes`.
    """
    table = pd.DataFrame({"annotator": annotators, "ratings": given})
    if np.count_nonzero(given) < 2:
        return table.assign(verdict=TOO_FEW, detail="there is no other rater to compare with")

    signal = np.nan_to_num(skill.signal)
    error = np.fmin(skill.error, np.inf)  # infinite where it is unknown
    judged = skill.evidence >= MIN_EVIDENCE
    typical = max(np.median(signal[judged]) if judged.any() else 0, MIN_TYPICAL_SIGNAL)
    best_case = signal + Z * error
    weak = signal < WEAK_SHARE * typical
    like_chance = weak & (signal < CLEAR * error) & (best_case < typical)
    like_chance |= best_case < NEGLIGIBLE_SIGNAL
    findings: list[Finding] = [
        (constant, UNINFORMATIVE, "always gives the same answer"),
        (~judged, TOO_FEW, ""),
    ]
    if counts is not None:
        swap_scores = _swap_scores(counts)
        swaps = swap_scores.max((1, 2)) > -ndtri(SWAP_FALSE_ALARMS / counts[0].size)
        misnames = weak & _sorts_but_misnames(counts, skill.evidence)
        findings += [
            (swaps, SWAPPED, _worst_mistake(swap_scores, classes)),
            (misnames, SWAPPED, _worst_mistake(counts, classes)),
        ]
    flat = like_chance & skill.barely_moves
    findings += [
        (signal < -CLEAR * error, SWAPPED, "answers run against the consensus"),
        (flat, UNINFORMATIVE, "answers barely change from item to item"),
        (like_chance, UNINFORMATIVE, "answers are little better than chance"),
        *biases,
        (signal < Z * error, TOO_FEW, ""),
    ]
    fits, verdicts, details = zip(*findings, strict=True)
    table["verdict"] = np.select(fits, verdicts, INFORMATIVE)
    table["detail"] = np.select(fits, details, "")
    return table.assign(**skill.columns)


def _is_constant(ratings: Ratings, skill: Skill) -> np.ndarray:
    """[annotators]: who gives one answer to many items, some of which clearly differ."""
    items = rater_totals(ratings).round().numpy()
    changes = has_unlike(ratings.annotator, ratings.value, len(items))
    misses = (items * (1 - skill.columns.get("accuracy", 0))).round(9)
    return ~changes & (items >= MIN_CONSTANT_RUN) & (misses >= MIN_OTHER_TRUTHS)


def _swap_scores(counts: np.ndarray) -> np.ndarray:
    """Where a class mostly gets another's name, z for getting it more often than its owner does.

    That test clears a rater who merely says one class too often. `counts` and the result are
    [annotators, truth, observed].
    """
    totals = counts.sum(-1, keepdims=True)
    owner_hits = counts.diagonal(axis1=1, axis2=2)[:, None]
    owner_totals = totals.swapaxes(1, 2)
    pooled = (counts + owner_hits + 0.5) / (totals + owner_totals + 1)
    error = np.sqrt(pooled * (1 - pooled) * (1 / totals + 1 / owner_totals))
    z = np.nan_to_num((counts / totals - owner_hits / owner_totals) / error)
    return z * (counts > totals / 2)


def _sorts_but_misnames(counts: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """[annotators]: who tells classes apart, by Pearson's test, but mostly misnames some class.

    Such a rater may be right hardly more often than by chance, and is still far from uninformative.
    """
    classes = counts.shape[1]
    mostly = counts > counts.sum(2, keepdims=True) / 2
    misnames = (mostly & ~np.eye(classes, dtype=bool)).any((1, 2))
    misnames &= mostly.any(1).sum(1) > 1
    shares = counts / counts.sum((1, 2), keepdims=True)
    by_chance = shares.sum(2, keepdims=True) * shares.sum(1, keepdims=True)
    statistic = evidence * np.nansum((shares - by_chance) ** 2 / by_chance, (1, 2))
    return misnames & (chdtrc((classes - 1) ** 2, statistic) < DEPENDENCE_FALSE_ALARMS)


def _worst_mistake(score: np.ndarray, classes: pd.Index) -> list[str]:
    """[annotators]: in words, the mistake of highest `score` [annotators, truth, observed]."""
    mistakes = np.where(np.eye(len(classes)), -np.inf, score)
    truth, observed = divmod(mistakes.reshape(len(score), -1).argmax(1), len(classes))
    pairs = zip(classes[observed], classes[truth], strict=True)
    return [f"says {answer} for {meant}" for answer, meant in pairs]


def _find_biases(skill: Skill, spread: float, higher_is_better: bool | None) -> list[Finding]:
    """Raters whose bias is both clear and a notable part of the consensus' `spread`."""
    bias = skill.columns["bias"]
    error = (skill.columns["bias_high"] - bias) / Z
    notable = np.abs(bias) > np.maximum(NOTABLE_BIAS * spread, CLEAR * error)
    details = [
        f"rates {abs(size):.2g} {'above' if size > 0 else 'below'} the consensus" for size in bias
    ]
    above, below = BIASED[higher_is_better]
    return [(notable & (bias > 0), above, details), (notable, below, details)]


def steering_anchors(ratings: Ratings, anchors: Tensor) -> Tensor:
    """`anchors` [items] as numbers, less those at the ends of a continuous scale.

    Raters can err only one way there, which would pass for a bias that they all share and shift
    every other item.
    """
    if ratings.classes is not None:
        return anchor_numbers(ratings, anchors)
    inside = (anchors > ratings.value.min()) & (anchors < ratings.value.max())
    return anchors.where(inside, torch.nan)


def screen_raters(ratings: Ratings, anchors: np.ndarray) -> pd.DataFrame:
    """By rater: `anchors` that test them, `anchors_missed`, and `screened_out`.

    `anchors` is [items], coded as the ratings.
    """
    known = anchors[ratings.item.numpy()]
    mushra = _mushra_rules(ratings, anchors)
    rules = mushra or [(np.isfinite(known), _missed(ratings, known))]
    by_rater = partial(np.bincount, ratings.annotator, minlength=len(ratings.annotators))
    tests = np.array([by_rater(tested) for tested, _ in rules], int)
    misses = np.array([by_rater(tested & missed) for tested, missed in rules], int)
    fails = misses > MAX_MISSED * tests
    if not mushra:
        # Anchors may be hard, so a rater must also miss clearly more than the others do.
        rate_of_others = (misses.sum() - misses + 0.5) / (tests.sum() - tests + 1)
        fails &= bdtrc(misses - 1, tests, rate_of_others) < ANCHOR_FALSE_ALARMS
    return pd.DataFrame(
        {"anchors": tests.sum(0), "anchors_missed": misses.sum(0), "screened_out": fails.any(0)}
    )


def describe_screening(ratings: Ratings, anchors: np.ndarray) -> str:
    if _mushra_rules(ratings, anchors):
        return (
            "Listeners are screened as in ITU-R BS.1534-3: they fail if they rate the hidden "
            "reference below 90, or the mid anchor above 90, in over 15% of the trials."
        )
    return (
        "Raters fail the anchors if they miss over 15% of them, and clearly more than the other "
        "raters do."
    )


def _mushra_rules(ratings: Ratings, anchors: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For the reference and the mid anchor: which ratings test it, and which would miss it.

    There are none unless the scale is 0 to 100, with a hidden reference among the `anchors`.
    """
    rating = ratings.numbers.numpy()
    known = anchor_numbers(ratings, torch.tensor(anchors))[ratings.item].numpy()
    is_in_range = rating.min() >= 0 and rating.max() <= REFERENCE
    if ratings.scale == "nominal" or not is_in_range or REFERENCE not in known:
        return []
    fooled = rating > NEAR_REFERENCE
    share_fooled = pd.Series(fooled).groupby(ratings.item.numpy()).transform("mean").to_numpy()
    mid = (known > MAX_LOW_ANCHOR) & (known < NEAR_REFERENCE)
    return [
        (known == REFERENCE, rating < NEAR_REFERENCE),
        (mid, fooled & (share_fooled <= MAX_FOOLED)),
    ]


def _missed(ratings: Ratings, known: np.ndarray) -> np.ndarray:
    """[ratings]: whether each is too far from its `known` answer, if it has one."""
    _, annotator, value, _ = ratings.arrays()
    error = value - known
    if ratings.classes is not None:
        top = ratings.class_count - 1
        allowed = max(TOLERANCE * top, 1) if ratings.scale == "ordinal" and top > 2 else 0
        return np.abs(error) > allowed
    at_end = (known <= value.min()) | (known >= value.max())
    # Inside the scale, a steady offset is the model's to correct.
    inside = pd.Series(error).mask(at_end).groupby(annotator)
    error -= np.where(at_end, 0, inside.transform("median"))
    span = np.ptp(np.r_[0, value, known[np.isfinite(known)]])
    return np.abs(error) > TOLERANCE * span
