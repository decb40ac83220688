"""The human ceiling: how well one rater agrees with the others, and how well a model agrees with
those same others.
"""

import numpy as np
from scipy.sparse import csr_array

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.intervals import Jackknife
from torchcrowd.evaluation.metrics import Reference, jackknife_prediction
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.raters.dependence import find_retests

MAX_RATINGS = 20_000  # a random sample of this many stands for more
MAX_CELLS = 2_000_000  # ratings x classes


def beside_one_rater(
    prediction: Prediction,
    ratings: Ratings,
    gold: Reference | None = None,
    groups: np.ndarray | None = None,
    median: bool = True,
) -> tuple[Jackknife, Jackknife] | None:
    """The scores of single ratings, and of the model in their place; None if no rating can be
    scored.

    Each rating is scored against `gold`, or else against the other raters of its item: a rater's
    own retests would flatter them. Every item weighs the same, however many ratings it has.
    """
    item, count = ratings.item.numpy(), ratings.count.numpy()
    totals = ratings.totals().numpy()
    origin = find_retests(ratings).origin
    # One vote of a count is one rater's.
    own_count = np.minimum(count, 1) if ratings.anonymous else count
    others = totals[item] - np.bincount(origin, own_count)[origin]
    rows = np.flatnonzero(others >= 1 if gold is None else gold.known[item])
    # A lone column of labels may be a consensus, not a rater.
    if len(rows) < 2 or (ratings.anonymous and totals.max() <= 1):
        return None
    most = min(MAX_RATINGS, MAX_CELLS // max(ratings.class_count, 1))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:most])
    reference = (
        _other_raters(ratings, origin, own_count, rows) if gold is None else gold[item[rows]]
    )

    single = Prediction(
        expected=None if ratings.scale == "nominal" else ratings.numbers.numpy()[rows]
    )
    if ratings.classes is not None:
        answers = ratings.value.numpy()[rows, None] == np.arange(ratings.class_count)
        single = Prediction(probabilities=answers.astype(float), expected=single.expected)
    units = item[rows] if groups is None or len(set(groups[item[rows]])) < 2 else groups[item[rows]]
    weight = count[rows] / totals[item[rows]]
    rater, model = (
        jackknife_prediction(
            answer, reference, groups=units, weight=weight, median=median, auc=False
        )
        for answer in (single, prediction[item[rows]])
    )
    return rater, model


def _other_raters(
    ratings: Ratings, origin: np.ndarray, own_count: np.ndarray, rows: np.ndarray
) -> Reference:
    """For each of the ratings in `rows`, the plain vote and mean of its item without that rater."""
    item = ratings.item.numpy()[rows]
    votes = mean = None
    if ratings.classes is not None:
        own_votes = csr_array(
            (own_count, (origin, ratings.value.numpy())), (len(origin), ratings.class_count)
        )
        votes = ratings.votes().numpy()[item] - own_votes[origin[rows]].toarray()
    if ratings.scale != "nominal":
        totals = ratings.totals().numpy()[item]
        own_sum = np.bincount(origin, own_count * ratings.numbers.numpy())[origin[rows]]
        own_total = np.bincount(origin, own_count)[origin[rows]]
        mean = (ratings.mean().numpy()[item] * totals - own_sum) / (totals - own_total)
    return Reference.of_votes("the other raters", votes, mean, ratings.classes)
