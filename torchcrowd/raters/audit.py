"""The audit of a set of ratings, given any model's consensus: a verdict on each rater, and the
items to review.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.raters.agreement import measure_agreement, retest_reliability
from torchcrowd.raters.base import confusion_counts, true_class_totals
from torchcrowd.raters.categorical import MAX_MATRIX_CELLS
from torchcrowd.raters.dependence import Retests, find_retests, retest_table
from torchcrowd.raters.panels import find_panels, link_strength
from torchcrowd.raters.priority import LabelPosterior, label_posterior
from torchcrowd.raters.skill import Skill, Z, class_skill, number_skill

INFORMATIVE = "informative"
TOO_FEW = "too few ratings to say"
UNINFORMATIVE = "uninformative"
SWAPPED = "systematically swapped"
HARSH, LENIENT = "harsh", "lenient"
FAILS_ANCHORS = "fails the anchors"
FAULTS = (SWAPPED, UNINFORMATIVE, FAILS_ANCHORS)
ALERTS = (*FAULTS, HARSH, LENIENT)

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

# Who the verdict fits [annotators], the verdict, and its explanation: one for all, or one each.
Finding = tuple[np.ndarray, str, str | np.ndarray]


@dataclass(frozen=True)
class Audit:
    """`annotators` and `review` are the files of those names; `agreement` is from
    `measure_agreement`. `counts` [annotators, truth, observed] holds expected counts, or None
    without classes or raters, or past the size limit. `notes` says what a user should know of the
    design: retests, and panels that are not linked. `alerts` are the verdicts that flag a rater.
    """

    annotators: pd.DataFrame
    posterior: LabelPosterior
    agreement: dict[str, dict[str, Any]]
    counts: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    alerts: tuple[str, ...] = ALERTS

    @property
    def screened_out(self) -> list[Any]:
        """The raters who fail the anchors."""
        table = self.annotators
        return table["annotator"][table["screened_out"]].tolist() if "screened_out" in table else []

    @cached_property
    def review(self) -> pd.DataFrame:
        return self.posterior.review()


def audit_raters(
    ratings: Ratings,
    *,
    probabilities: np.ndarray | None = None,
    expected: np.ndarray | None = None,
    sd: np.ndarray | None = None,
    anchors: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    seed: int = 0,
    higher_is_better: bool = False,
) -> Audit:
    """Judge each rater against a consensus, measure their agreement, and rank the items for review.

    The consensus is an estimator's `belief_`: `probabilities` [items, classes] on a nominal scale,
    `expected` and `sd` [items] on a continuous one, and all three on an ordinal one. A rater who
    grades high is harsh, as on a scale of severity, unless `higher_is_better`. `seed` drives the
    agreement's bootstrap. `anchors` [items] holds the numbers known to be true, else NaN. `labels`
    [items] holds the consensus' class positions, by default the likeliest.
    """
    ratings = ratings.to("cpu")
    probabilities, expected, sd = _checked_consensus(ratings, probabilities, expected, sd)
    retests = find_retests(ratings)
    agreement = measure_agreement(ratings, seed=seed, retests=retests)
    posterior = label_posterior(
        ratings, probabilities=probabilities, expected=expected, sd=sd, labels=labels
    )
    # A rater or an item without ratings gets NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        if ratings.anonymous:
            return Audit(
                pd.DataFrame(columns=["annotator", "ratings", "verdict"]), posterior, agreement
            )
        # A rater is tested once by each item, however often they rate it.
        ratings = replace(ratings, count=torch.from_numpy(1 / retests.times))
        panel = find_panels(ratings)
        annotators, counts = _judge_raters(
            ratings, retests, panel, probabilities, expected, sd, anchors, higher_is_better
        )
        if len(retests.later):
            annotators["retest_alpha"], agreement["retest_alpha"] = retest_reliability(
                ratings, retests, seed
            )
    return Audit(
        annotators,
        posterior,
        agreement,
        counts,
        _retest_notes(ratings, retests) + _panel_notes(ratings, panel),
    )


def with_screening(audit: Audit, ratings: Ratings, anchors: np.ndarray) -> Audit:
    """`audit` with each rater's record on `anchors` [items], which are coded as the ratings are."""
    table = audit.annotators.join(screen_raters(ratings.to("cpu"), anchors))
    fails = table["screened_out"] & ~table["verdict"].isin(FAULTS)
    record = "misses " + table["anchors_missed"].astype(str) + " of " + table["anchors"].astype(str)
    table = table.assign(
        verdict=table["verdict"].mask(fails, FAILS_ANCHORS),
        detail=table["detail"].mask(fails, record),
    )
    return replace(audit, annotators=table)


def _retest_notes(ratings: Ratings, retests: Retests) -> list[str]:
    if not len(retests.later):
        return []
    found = (
        f"{len(retests.later):,} of {len(ratings.item):,} ratings are taken as retests (same "
        "rater, same item)"
    )
    if (ratings.value[retests.earlier] == ratings.value[retests.later]).all():
        return [
            f"{found}. Each equals the rating before, as if rows were pasted twice, so they add "
            "no evidence."
        ]
    return [f"{found}. The more a rater repeats their own errors, the less these count."]


def _panel_notes(ratings: Ratings, panel: np.ndarray) -> list[str]:
    sizes = np.bincount(panel[ratings.annotator.numpy()], minlength=panel.max() + 1)
    links = link_strength(ratings, panel)
    apart = np.flatnonzero((sizes > 0) & (links < MIN_LINK))
    if np.count_nonzero(sizes) < 2 or not len(apart):
        return []
    busiest = apart[np.argsort(-sizes[apart], kind="stable")[:MAX_NAMED]]
    names = "; ".join(listing(ratings.annotators[panel == number], MAX_NAMED) for number in busiest)
    how = "barely linked: they share few" if links[apart].any() else "not linked: they share no"
    names += "; ..." * (len(apart) > MAX_NAMED)
    return [
        f"{len(apart):,} panels of raters ({names}) are {how} items with the rest. Ratings alone "
        "cannot tell a panel's bias from a difference in its cases, so they correct little or "
        "none. To compare panels, have them rate twenty or more of the same items, or give "
        "--anchors."
    ]


def _judge_raters(
    ratings: Ratings,
    retests: Retests,
    panel: np.ndarray,
    probabilities: np.ndarray | None,
    expected: np.ndarray | None,
    sd: np.ndarray | None,
    anchors: np.ndarray | None,
    higher_is_better: bool,
) -> tuple[pd.DataFrame, np.ndarray | None]:
    observed = (
        pd.Series(ratings.value.numpy())
        .groupby(ratings.annotator.numpy())
        .agg(["size", "min", "max"])
    )
    observed = observed.reindex(range(len(ratings.annotators)))
    given = observed["size"].fillna(0).to_numpy(np.int64)
    items = np.bincount(ratings.annotator.numpy()[retests.first], minlength=len(given))
    constant = (observed["min"] == observed["max"]).to_numpy() & (items >= MIN_CONSTANT_RUN)

    skills, counts = [], None
    biases: list[Finding] = []
    if probabilities is not None:
        posterior = torch.tensor(probabilities)[None]
        true_totals = true_class_totals(ratings, posterior)[0].numpy()
        skills.append(class_skill(ratings, retests, probabilities, true_totals))
        lowest = observed["min"].fillna(0).astype(int)
        constant &= items - true_totals[np.arange(len(given)), lowest] >= MIN_OTHER_TRUTHS
        if true_totals.size * ratings.class_count <= MAX_MATRIX_CELLS:
            counts = confusion_counts(ratings, posterior)[0].numpy()
    if expected is not None and sd is not None:
        skills.append(number_skill(ratings, retests, expected, sd, panel, anchors))
        biases = _find_biases(skills[-1].table, float(np.nanstd(expected)), higher_is_better)

    table = pd.DataFrame({"annotator": ratings.annotators, "ratings": given})
    if (given > 0).sum() < 2:
        return table.assign(verdict=TOO_FEW, detail="there is no other rater to compare with"), None
    verdicts = _verdicts(
        skills[-1],
        constant,
        counts if ratings.scale == "nominal" else None,
        ratings.classes,
        biases,
    )
    parts = [table, verdicts, *(skill.table for skill in skills)]
    if len(retests.later):
        parts.append(retest_table(ratings, retests))
    return pd.concat(parts, axis=1), counts


def _verdicts(
    skill: Skill,
    constant: np.ndarray,
    counts: np.ndarray | None,
    classes: pd.Index | None,
    biases: list[Finding],
) -> pd.DataFrame:
    """`verdict` and `detail` by rater, from the first finding that fits. `constant` marks
    one-answer raters.

    `counts` [annotators, truth, observed] is given where classes may have been swapped.
    """
    signal = np.nan_to_num(skill.signal)
    error = np.nan_to_num(skill.error, nan=np.inf, posinf=np.inf)
    judged = skill.evidence >= MIN_EVIDENCE
    typical = max(np.median(signal[judged]) if judged.any() else 0, MIN_TYPICAL_SIGNAL)
    best_case = signal + Z * error
    weak = signal < WEAK_SHARE * typical
    like_chance = (weak & (signal < CLEAR * error) & (best_case < typical)) | (
        best_case < NEGLIGIBLE_SIGNAL
    )
    swaps: list[Finding] = []
    if counts is not None and classes is not None:
        misnames = weak & _sorts_but_misnames(counts, skill.evidence)
        swaps = [_find_swaps(counts, classes), (misnames, SWAPPED, _worst_mistake(counts, classes))]
    findings: list[Finding] = [
        (constant, UNINFORMATIVE, "always gives the same answer"),
        (~judged, TOO_FEW, ""),
        *swaps,
        (signal < -CLEAR * error, SWAPPED, "answers run against the consensus"),
        (
            like_chance & skill.barely_moves,
            UNINFORMATIVE,
            "answers barely change from item to item",
        ),
        (like_chance, UNINFORMATIVE, "answers are about as good as chance"),
        *biases,
        (signal < Z * error, TOO_FEW, ""),
    ]
    fits, verdicts, details = zip(*findings, strict=True)
    return pd.DataFrame(
        {"verdict": np.select(fits, verdicts, INFORMATIVE), "detail": np.select(fits, details, "")}
    )


def _find_swaps(counts: np.ndarray, classes: pd.Index) -> Finding:
    """Raters who mostly give one class the name of another, and clearly more often than they give
    it to its owner.

    The second test clears a rater who merely says one class too often. `counts` is
    [annotators, truth, observed].
    """
    totals = counts.sum(-1, keepdims=True)
    owner_hits = counts.diagonal(axis1=1, axis2=2)[:, None]
    owner_totals = totals.transpose(0, 2, 1)
    pooled = (counts + owner_hits + 0.5) / (totals + owner_totals + 1)
    error = np.sqrt(pooled * (1 - pooled) * (1 / totals + 1 / owner_totals))
    score = np.nan_to_num((counts / totals - owner_hits / owner_totals) / error) * (
        counts > totals / 2
    )
    clear = score.max((1, 2)) > -NormalDist().inv_cdf(SWAP_FALSE_ALARMS / len(classes) ** 2)
    return clear, SWAPPED, _worst_mistake(score, classes)


def _sorts_but_misnames(counts: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """[annotators]: who tells groups of classes apart, by Pearson's test, but mostly gives some
    class a wrong name.

    Such a rater may be right hardly more often than by chance, and is still far from uninformative.
    """
    mostly = counts > counts.sum(2, keepdims=True) / 2
    misnames = (mostly & ~np.eye(counts.shape[1], dtype=bool)).any((1, 2)) & (
        mostly.any(1).sum(1) > 1
    )
    shares = counts / counts.sum((1, 2), keepdims=True)
    by_chance = shares.sum(2, keepdims=True) * shares.sum(1, keepdims=True)
    statistic = evidence * np.nansum((shares - by_chance) ** 2 / by_chance, (1, 2))
    freedom = np.full_like(statistic, (counts.shape[1] - 1) ** 2)
    # chi-squared's.
    tail = torch.special.gammaincc(torch.from_numpy(freedom / 2), torch.from_numpy(statistic / 2))
    return misnames & (tail.numpy() < DEPENDENCE_FALSE_ALARMS)


def _worst_mistake(score: np.ndarray, classes: pd.Index) -> np.ndarray:
    """[annotators]: in words, the mistake of highest `score` [annotators, truth, observed]."""
    mistakes = np.where(np.eye(len(classes), dtype=bool), -np.inf, score)
    truth, observed = np.divmod(mistakes.reshape(len(score), -1).argmax(1), len(classes))
    return np.array(
        [f"says {b} for {a}" for a, b in zip(classes[truth], classes[observed], strict=True)]
    )


def _find_biases(table: pd.DataFrame, spread: float, higher_is_better: bool) -> list[Finding]:
    """Raters whose bias is both clear and a notable part of the consensus' `spread`."""
    bias = table["bias"].to_numpy()
    error = (table["bias_high"].to_numpy() - bias) / Z
    notable = np.abs(bias) > np.maximum(NOTABLE_BIAS * spread, CLEAR * error)
    details = np.array(
        [f"rates {abs(size):.2g} {'above' if size > 0 else 'below'} the consensus" for size in bias]
    )
    harsh = (bias > 0) != higher_is_better
    return [(notable & harsh, HARSH, details), (notable & ~harsh, LENIENT, details)]


def _checked_consensus(
    ratings: Ratings,
    probabilities: np.ndarray | None,
    expected: np.ndarray | None,
    sd: np.ndarray | None,
) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
    """Probabilities only for classes, and moments only for ordered scales."""
    if ratings.classes is None:
        probabilities = None
    elif probabilities is None or np.shape(probabilities) != (len(ratings), ratings.class_count):
        raise InputError(
            f"probabilities must be {len(ratings)} items x {ratings.class_count} classes."
        )
    else:
        probabilities = np.asarray(probabilities, dtype=np.float64)
    if ratings.scale == "nominal":
        return probabilities, None, None
    if expected is None or sd is None or not np.shape(expected) == np.shape(sd) == (len(ratings),):
        raise InputError(f"expected and sd must each hold a number for all {len(ratings)} items.")
    return probabilities, np.asarray(expected, dtype=np.float64), np.asarray(sd, dtype=np.float64)


MAX_MISSED = 0.15
# MUSHRA's post-screening (ITU-R BS.1534-3), on its scale of 0 to 100.
REFERENCE, NEAR_REFERENCE = 100, 90
MAX_LOW_ANCHOR = 20  # the top of the scale's lowest fifth, "bad"
# Of the listeners; if more mistake a mid anchor for the reference, it tests nobody.
MAX_FOOLED = 0.25
# Any other test.
TOLERANCE = 0.1  # of the scale
FALSE_ALARMS = 0.01


def steering_anchors(ratings: Ratings, anchors: Tensor) -> Tensor:
    """`anchors` [items], less those at the ends of a continuous scale.

    Raters can err only one way there, which would pass for a bias that they all share and shift
    every other item.
    """
    if ratings.classes is not None:
        return anchors
    return anchors.where(
        (anchors > ratings.value.min()) & (anchors < ratings.value.max()), torch.nan
    )


def screen_raters(ratings: Ratings, anchors: np.ndarray) -> pd.DataFrame:
    """By rater: `anchors` that test them, `anchors_missed`, and `screened_out`.

    `anchors` is [items], coded as the ratings.
    """
    screen = _screen_mushra if _is_mushra(ratings, anchors) else _screen_outliers
    tests, misses, fails = screen(ratings, anchors)
    return pd.DataFrame({"anchors": tests, "anchors_missed": misses, "screened_out": fails})


def describe_screening(ratings: Ratings, anchors: np.ndarray) -> str:
    if _is_mushra(ratings, anchors):
        return (
            "Listeners are screened as in ITU-R BS.1534-3: they fail if they rate the hidden "
            "reference below 90, or the mid anchor above 90, in over 15% of the trials."
        )
    return (
        "Raters fail the anchors if they miss over 15% of them, and clearly more than the other "
        "raters do."
    )


def _is_mushra(ratings: Ratings, anchors: np.ndarray) -> bool:
    """Whether the scale is 0 to 100, with a hidden reference among the anchors."""
    if ratings.scale == "nominal" or ratings.numbers.min() < 0 or ratings.numbers.max() > REFERENCE:
        return False
    return bool((_as_numbers(ratings, anchors) == REFERENCE).any())


def _screen_mushra(
    ratings: Ratings, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reference and the mid anchor each have a rule of their own. The low anchor has none."""
    item, rating = ratings.item.numpy(), ratings.numbers.numpy()
    known = _as_numbers(ratings, anchors)[item]
    fooled = rating > NEAR_REFERENCE
    share_fooled = pd.Series(fooled).groupby(item).transform("mean").to_numpy()
    reference = known == REFERENCE
    mid = (known > MAX_LOW_ANCHOR) & (known < NEAR_REFERENCE)
    tests = _by_rater(ratings, reference), _by_rater(ratings, mid)
    misses = (
        _by_rater(ratings, reference & (rating < NEAR_REFERENCE)),
        _by_rater(ratings, mid & fooled & (share_fooled <= MAX_FOOLED)),
    )
    fails = (np.array(misses) > MAX_MISSED * np.array(tests)).any(0)
    return np.sum(tests, 0), np.sum(misses, 0), fails


def _screen_outliers(
    ratings: Ratings, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Anchors may be hard, so a rater must also miss clearly more than the others do."""
    known = anchors[ratings.item.numpy()]
    tests = _by_rater(ratings, np.isfinite(known))
    misses = _by_rater(ratings, _missed(ratings, known))
    rate_of_others = (misses.sum() - misses + 0.5) / (tests.sum() - tests + 1)
    stands_out = bdtrc(misses - 1, tests, rate_of_others) < FALSE_ALARMS
    return tests, misses, stands_out & (misses > MAX_MISSED * tests)


def _missed(ratings: Ratings, known: np.ndarray) -> np.ndarray:
    """[ratings]: whether each is too far from its `known` answer, if it has one."""
    value = ratings.value.numpy()
    error = value - known
    if ratings.classes is not None:
        top = ratings.class_count - 1
        allowed = max(TOLERANCE * top, 1) if ratings.scale == "ordinal" and top > 2 else 0
        return np.abs(error) > allowed
    at_end = (known <= value.min()) | (known >= value.max())
    # Inside the scale, a steady offset is the model's to correct.
    inside = pd.Series(error).mask(at_end).groupby(ratings.annotator.numpy())
    error -= np.where(at_end, 0, inside.transform("median"))
    span = np.ptp(np.r_[0, value, known[np.isfinite(known)]])
    return np.abs(error) > TOLERANCE * span


def _as_numbers(ratings: Ratings, anchors: np.ndarray) -> np.ndarray:
    if ratings.classes is None:
        return anchors
    return pd.Series(ratings.levels.numpy()).reindex(anchors).to_numpy()


def _by_rater(ratings: Ratings, chosen: np.ndarray) -> np.ndarray:
    return np.bincount(ratings.annotator.numpy()[chosen], minlength=len(ratings.annotators))
