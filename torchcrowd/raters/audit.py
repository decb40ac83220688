"""The audit of a set of ratings, given any model's consensus."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.raters.agreement import measure_agreement
from torchcrowd.raters.choose import MAX_MATRIX_CELLS
from torchcrowd.raters.panels import find_panels, link_strength
from torchcrowd.raters.retests import Retests, find_retests, retest_table
from torchcrowd.raters.review import rank_for_review
from torchcrowd.raters.skill import class_skill, number_skill
from torchcrowd.raters.tally import confusion_counts, true_class_totals
from torchcrowd.raters.verdicts import TOO_FEW, Finding, find_biases, judge

# One answer this many times in a row, on items that differ, is no accident.
LEAST_CONSTANT_RUN = 10
LEAST_OTHER_TRUTHS = 4
# With less evidence than this many ratings across panels, little can be said of a bias between them.
LEAST_LINK = 15
MOST_NAMED = 3


@dataclass(frozen=True)
class Audit:
    """`annotators` and `review` are the files of those names; `agreement` is from `measure_agreement`. `counts`
    [annotators, truth, said] holds expected counts, or None without classes or raters, or past the size limit. `notes`
    says what a user should know of the design: retests, and panels that are not linked.
    """

    annotators: pd.DataFrame
    review: pd.DataFrame
    agreement: dict[str, dict[str, Any]]
    counts: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)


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

    The consensus is an estimator's `belief_`: `probabilities` [items, classes] on a nominal scale, `expected` and `sd`
    [items] on a continuous one, and all three on an ordinal one. A rater who grades high is harsh, as on a scale of
    severity, unless `higher_is_better`. `seed` drives the agreement's bootstrap. `anchors` [items] holds the numbers
    known to be true, else NaN. `labels` [items] holds the consensus' class positions, by default the likeliest.
    """
    ratings = ratings.to("cpu")
    probabilities, expected, sd = _checked_consensus(ratings, probabilities, expected, sd)
    retests = find_retests(ratings)
    agreement = measure_agreement(ratings, seed=seed, retests=retests)
    # A rater or an item without ratings gets NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        review = rank_for_review(ratings, probabilities, expected, sd, labels)
        if ratings.anonymous:
            return Audit(pd.DataFrame(columns=["annotator", "ratings", "verdict"]), review, agreement)
        # A rater is tested once by each item, however often they rate it.
        ratings = replace(ratings, count=torch.from_numpy(1 / retests.times))
        panel = find_panels(ratings)
        annotators, counts = _judge_raters(
            ratings, retests, panel, probabilities, expected, sd, anchors, higher_is_better
        )
    return Audit(annotators, review, agreement, counts, _retest_notes(ratings, retests) + _panel_notes(ratings, panel))


def _retest_notes(ratings: Ratings, retests: Retests) -> list[str]:
    if not len(retests.later):
        return []
    found = f"{len(retests.later):,} of {len(ratings.item):,} ratings are taken as retests (same rater, same item)"
    if (ratings.value[retests.earlier] == ratings.value[retests.later]).all():
        return [f"{found}. Each equals the rating before, as if rows were pasted twice, so they add no evidence."]
    return [f"{found}. The more a rater repeats their own errors, the less these count."]


def _panel_notes(ratings: Ratings, panel: np.ndarray) -> list[str]:
    sizes, links = (
        np.bincount(panel[ratings.annotator.numpy()], minlength=panel.max() + 1),
        link_strength(ratings, panel),
    )
    apart = np.flatnonzero((sizes > 0) & (links < LEAST_LINK))
    if np.count_nonzero(sizes) < 2 or not len(apart):
        return []
    busiest = apart[np.argsort(-sizes[apart], kind="stable")[:MOST_NAMED]]
    names = "; ".join(listing(ratings.annotators[panel == number], MOST_NAMED) for number in busiest)
    how = "barely linked: they share few" if links[apart].any() else "not linked: they share no"
    names += "; ..." * (len(apart) > MOST_NAMED)
    return [
        f"{len(apart):,} panels of raters ({names}) are {how} items with the rest. Ratings alone cannot tell a panel's "
        "bias from a difference in its cases, so they correct little or none. To compare panels, have them rate "
        "twenty or more of the same items, or give --anchors."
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
    said = pd.Series(ratings.value.numpy()).groupby(ratings.annotator.numpy()).agg(["size", "min", "max"])
    said = said.reindex(range(len(ratings.annotators)))
    given = said["size"].fillna(0).to_numpy(np.int64)
    items = np.bincount(ratings.annotator.numpy()[retests.first], minlength=len(given))
    constant = (said["min"] == said["max"]).to_numpy() & (items >= LEAST_CONSTANT_RUN)

    skills, counts = [], None
    biases: list[Finding] = []
    if probabilities is not None:
        posterior = torch.tensor(probabilities)[None]
        true_totals = true_class_totals(ratings, posterior)[0].numpy()
        skills.append(class_skill(ratings, retests, probabilities, true_totals))
        constant &= items - true_totals[np.arange(len(given)), said["min"].fillna(0).astype(int)] >= LEAST_OTHER_TRUTHS
        if true_totals.size * ratings.class_count <= MAX_MATRIX_CELLS:
            counts = confusion_counts(ratings, posterior)[0].numpy()
    if expected is not None and sd is not None:
        skills.append(number_skill(ratings, retests, expected, sd, panel, anchors))
        biases = find_biases(skills[-1].table, float(np.nanstd(expected)), higher_is_better)

    table = pd.DataFrame({"annotator": ratings.annotators, "ratings": given})
    if (given > 0).sum() < 2:
        return table.assign(verdict=TOO_FEW, detail="there is no other rater to compare with"), None
    verdicts = judge(skills[-1], constant, counts if ratings.scale == "nominal" else None, ratings.classes, biases)
    parts = [table, verdicts, *(skill.table for skill in skills)]
    if len(retests.later):
        parts.append(retest_table(ratings, retests))
    return pd.concat(parts, axis=1), counts


def _checked_consensus(
    ratings: Ratings, probabilities: np.ndarray | None, expected: np.ndarray | None, sd: np.ndarray | None
) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
    """Probabilities only for classes, and moments only for ordered scales."""
    if ratings.classes is None:
        probabilities = None
    elif probabilities is None or np.shape(probabilities) != (len(ratings), ratings.class_count):
        raise InputError(f"probabilities must be {len(ratings)} items x {ratings.class_count} classes.")
    else:
        probabilities = np.asarray(probabilities, dtype=np.float64)
    if ratings.scale == "nominal":
        return probabilities, None, None
    if expected is None or sd is None or not np.shape(expected) == np.shape(sd) == (len(ratings),):
        raise InputError(f"expected and sd must each hold a number for all {len(ratings)} items.")
    return probabilities, np.asarray(expected, dtype=np.float64), np.asarray(sd, dtype=np.float64)
