"""The doubt about a run's labels, and the words in which `train` and `aggregate` say what more
ratings would gain.
"""

from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.prediction import Prediction, of_trait
from torchcrowd.raters.priority import IN_DOUBT, Doubt, measure_doubt
from torchcrowd.report.page import Section
from torchcrowd.runs.context import Context, TraitResults


def doubt_about(
    ratings: Ratings,
    belief: Prediction,
    *,
    forecast: Prediction | None = None,
    anchors: np.ndarray | None = None,
    median: bool = True,
) -> Doubt:
    """`belief` is the consensus, and `forecast` is held out.

    It and `anchors` [items] are NaN where there is none.
    """
    is_number = belief.probabilities is None
    forecast = forecast or Prediction()
    return measure_doubt(
        ratings,
        probabilities=belief.probabilities,
        expected=belief.expected,
        sd=belief.sd,
        labels=None if is_number else belief.labels(median),
        forecast=forecast.expected if is_number else forecast.probabilities,
        known=None if anchors is None else np.isfinite(anchors),
    )


def on_all_items(held_out: Prediction, is_scored: np.ndarray) -> Prediction:
    """From a row for each item that `is_scored` [items] to a row for every item, NaN for the
    others.
    """
    rest = np.flatnonzero(~is_scored)
    arrays = {name: values for name, values in vars(held_out).items() if values is not None}
    blank = Prediction(
        **{name: np.full((len(rest), *values.shape[1:]), np.nan) for name, values in arrays.items()}
    )
    return Prediction.merge([held_out, blank], [np.flatnonzero(is_scored), rest])


def recordings_of(clips: pd.Index) -> pd.Index:
    """The ids of the recordings that --clip_seconds cut these clips from."""
    return clips.astype("str").str.replace("@[0-9]+$", "", regex=True)


def one_clip_each(doubt: Doubt) -> Doubt:
    """The clips of a recording share its ratings, so only the first counts as a label."""
    return doubt[~recordings_of(doubt.ratings.items).duplicated()]


def add_outlook(found: TraitResults, trait: str, doubt: Doubt, seed: int, context: Context) -> None:
    """To the terminal, the report and metrics.json.

    Plain labels, which have no raters, are taken as they are.
    """
    outlook = doubt.outlook(seed=seed)
    if outlook is None and doubt.ratings.anonymous:
        return
    text = _describe(outlook)
    context.say(of_trait(trait, text))
    found.metrics["doubt"] = outlook
    caveat = (
        "These estimates come from how the raters disagree. An error that they all share does not "
        "show."
    )
    found.sections.append(Section("Labels in doubt", [text] if outlook is None else [text, caveat]))


def _describe(outlook: dict[str, Any] | None) -> str:
    if outlook is None:
        return (
            "No item has two raters, so it is unknown how many labels are wrong. Have some items "
            "rated by two."
        )
    count = f"{outlook['in_doubt']:,} of {outlook['labels']:,} labels are in doubt"
    more = f"Another {outlook['more_ratings']:,} ratings, from the top of review.csv,"
    if "wrong" in outlook:
        wrong, gain = (
            _roughly(outlook["wrong"]),
            _roughly(outlook["wrong"] - outlook["wrong_after"]),
        )
        return (
            f"{count} (under {1 - IN_DOUBT:.0%} sure); expect {wrong} to be wrong. {more} should "
            f"put {gain} right."
        )
    return (
        f"{count} (reliability under {1 - IN_DOUBT:g}). {more} should take their RMS error from "
        f"roughly {outlook['rmse']:.3g} to {outlook['rmse_after']:.3g}."
    )


def _roughly(count: float) -> str:
    """To two digits."""
    return "hardly any" if count < 1 else f"roughly {float(f'{count:.2g}'):,.0f}"
