"""Which items are most worth another rating."""

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.retests import discount_retests

# An item's own spread is averaged with this many ratings' worth of the usual spread.
USUAL_SPREAD_WEIGHT = 3


def rank_for_review(
    ratings: Ratings,
    probabilities: np.ndarray | None,
    expected: np.ndarray | None,
    sd: np.ndarray | None,
    labels: np.ndarray | None = None,
) -> pd.DataFrame:
    """All items by falling `priority`: the doubt about an item, over the root of one more than its number of ratings.

    For classes, the doubt is the chance that the label is wrong, and `disagreement` is the share of ratings against
    it. For numbers, the doubt is `sd`, scaled up where `disagreement`, the ratings' RMS deviation, is above the usual.
    `labels` [items] holds the class positions given, by default the likeliest.
    """
    given = ratings.totals().numpy()
    ratings = discount_retests(ratings)
    item, count, totals = ratings.item.numpy(), ratings.count.numpy(), ratings.totals().numpy()
    if ratings.classes is not None and probabilities is not None:
        best = probabilities.argmax(1) if labels is None else labels
        confidence = probabilities[np.arange(len(best)), best]
        columns = {"label": ratings.classes[best], "confidence": confidence}
        disagreement = np.bincount(item, count * (ratings.value.numpy() != best[item]), len(ratings)) / totals
        # A share of votes is no probability: one vote out of one leaves doubt.
        doubt = 1 - ((totals * confidence + 1) / (totals + 2) if ratings.anonymous else confidence)
    else:
        assert expected is not None and sd is not None
        columns = {"label": expected, "sd": sd}
        squares = np.bincount(item, count * (ratings.value.numpy() - expected[item]) ** 2, len(ratings))
        disagreement, usual = np.sqrt(squares / totals), squares.sum() / totals.sum() or 1.0
        doubt = sd * np.sqrt((squares / usual + USUAL_SPREAD_WEIGHT) / (totals + USUAL_SPREAD_WEIGHT))
    priority = doubt / np.sqrt(totals + 1)
    counts = given.astype(np.int64) if (given == given.round()).all() else given
    table = pd.DataFrame(
        {"item": ratings.items, **columns, "ratings": counts, "disagreement": disagreement, "priority": priority}
    )
    return table.iloc[np.lexsort((totals, -priority))].reset_index(drop=True)
