"""Refusing the uses in which scikit-learn misreads ratings without a word.

By the time `fit` is called, scikit-learn has recoded `y` or dropped the ids of `X`, and it turns a scorer's error into
NaN. Nothing in the arguments shows this, so the callers' frames are read. They serve only to refuse, never to compute.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError

RECODING_METHODS = ("predict_proba", "predict_log_proba", "decision_function")


def refuse_misreading_callers() -> None:
    for function, variables in _frames_of("sklearn.model_selection"):
        y = variables.get("y")
        if function == "_fit_and_predict" and variables.get("method") in RECODING_METHODS and _axes(y) == 2:
            raise InputError(
                f'cross_val_predict(method="{variables["method"]}") recodes each column of y by itself, and takes the '
                "raters for classes. Pass Ratings.coerce(y) instead."
            )
        if function == "cross_val_predict" and pd.isna(getattr(variables.get("le"), "classes_", np.zeros(0))).any():
            raise InputError(
                "cross_val_predict has made a class of the missing labels. Pass Ratings.coerce(y) instead."
            )
        if function == "_fit_and_score" and _uses_stock_metric(variables.get("scorer")) and not _is_plain(y):
            raise InputError(
                "scikit-learn's metrics need one label per item, and would score these ratings as NaN. Leave `scoring` "
                "out, to score against the raters' vote or mean, or give a function of (model, X, ratings)."
            )


def pipeline_inputs() -> list[Any]:
    """The `X` that each enclosing Pipeline was given."""
    return [variables.get("X") for _, variables in _frames_of("sklearn.pipeline")]


def _frames_of(package: str) -> Iterator[tuple[str, dict[str, Any]]]:
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(package):
            yield frame.f_code.co_name, frame.f_locals
        frame = frame.f_back


def _uses_stock_metric(scorer: Any) -> bool:
    if scorers := getattr(scorer, "_scorers", None):
        return any(map(_uses_stock_metric, scorers.values()))
    return str(getattr(getattr(scorer, "_score_func", None), "__module__", "")).startswith("sklearn.")


def _axes(y: Any) -> int:
    return 1 if isinstance(y, Ratings) else np.ndim(y)


def _is_plain(y: Any) -> bool:
    """Whether `y` has one label for every item."""
    if isinstance(y, Ratings):
        return False
    labels = np.asarray(y, dtype=object)
    return labels.shape[1:] in ((), (1,)) and not pd.isna(labels).any()
