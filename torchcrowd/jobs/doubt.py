"""The doubt about a run's labels, and the words in which `train` and `aggregate` say what more ratings would gain."""

from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.raters.priority import IN_DOUBT, Doubt, measure_doubt


def doubt_about(
    ratings: Ratings,
    belief: Prediction,
    *,
    forecast: Prediction | None = None,
    anchors: np.ndarray | None = None,
    median: bool = True,
) -> Doubt:
    """`belief` is the consensus, and `forecast` is held out. It and `anchors` [items] are NaN where there is none."""
    is_number = belief.probabilities is None
    return measure_doubt(
        ratings,
        probabilities=belief.probabilities,
        expected=belief.expected,
        sd=belief.sd,
        labels=None if is_number else belief.labels(median),
        forecast=forecast and (forecast.expected if is_number else forecast.probabilities),
        known=None if anchors is None else np.isfinite(anchors),
    )


def on_all_items(held_out: Prediction, is_scored: np.ndarray) -> Prediction:
    """From a row for each item that `is_scored` [items] to a row for every item, NaN for the others."""
    rest = np.flatnonzero(~is_scored)
    arrays = {name: values for name, values in vars(held_out).items() if values is not None}
    blank = Prediction(**{name: np.full((len(rest), *values.shape[1:]), np.nan) for name, values in arrays.items()})
    return Prediction.merge([held_out, blank], [np.flatnonzero(is_scored), rest])


def recordings_of(clips: pd.Index) -> pd.Index:
    """The ids of the recordings that --clip_seconds cut these clips from."""
    return clips.astype("str").str.replace("@[0-9]+$", "", regex=True)


def describe_outlook(outlook: dict[str, Any]) -> str:
    """`Doubt.outlook` in words."""
    count = f"{outlook['in_doubt']:,} of {outlook['labels']:,} labels are in doubt"
    more = f"Another {outlook['more_ratings']:,} ratings, from the top of review.csv,"
    if "wrong" in outlook:
        gain = outlook["wrong"] - outlook["wrong_after"]
        return (
            f"{count} (under {1 - IN_DOUBT:.0%} sure), and roughly {outlook['wrong']:,.0f} are wrong. "
            f"{more} should put {f'roughly {gain:,.0f}' if gain >= 1 else 'hardly any'} right."
        )
    return (
        f"{count} (reliability under {1 - IN_DOUBT:g}). "
        f"{more} should take their RMS error from roughly {outlook['rmse']:.3g} to {outlook['rmse_after']:.3g}."
    )
