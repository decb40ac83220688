"""Pairing the rows of `X` with ratings, groups, folds and anchors: by id where there are ids, else by position.

By the time `fit` is called, scikit-learn has recoded `y` or dropped the ids of `X`, and it turns a scorer's error into
NaN. Nothing in the arguments shows this, so the callers' frames are read. They serve only to refuse, never to compute.

An unnamed index of whole numbers may be ids, or only pandas' row numbers. Any other index, or an `item` column, is ids.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.data.paths import find_ids, refuse_no_overlap
from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError, listing

RECODING_METHODS = ("predict_proba", "predict_log_proba", "decision_function")


def align_ratings(X: Any, y: Any, scale: Scale | None, *, as_classes: bool = False) -> Ratings:
    """Any `y` as ratings with an item per row of `X`. `scale` and `as_classes` are as in `Ratings.coerce`."""
    _refuse_misreading_callers()
    ratings = Ratings.coerce(y, scale=scale, as_classes=as_classes)
    rows = len(X) if isinstance(X, Sequence) else (X if hasattr(X, "shape") else np.asarray(X)).shape[0]
    ids = _row_ids(X, ratings)
    if ids is None or may_be_row_numbers(ids):
        _check_pipeline_order(ratings, rows)
    if ids is None:
        return _by_position(ratings, rows)
    if not _joins_by_id(ratings, ids):
        ratings = _by_position(ratings, rows)
        return replace(ratings, items=ids) if may_be_row_numbers(ratings.items) else ratings
    return ratings if ids.equals(ratings.items) else _by_id(ratings, ids)


def per_item(name: str, values: Any, ratings: Ratings) -> np.ndarray:
    """[items]: groups or folds. A dict, or a Series with ids, is looked up, and may list other items too."""
    if (keyed := _keyed(values, ratings)) is not None:
        rows = find_ids(ratings.items, keyed.index)
        if (rows < 0).any():
            raise InputError(
                f"The {name} lack the items {listing(ratings.items[rows < 0])}. Add them, or give an array."
            )
        return keyed.to_numpy()[rows]
    values = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if values.shape[:1] != (len(ratings),):
        raise InputError(f"There are {values.size} {name} for {len(ratings)} items. Give one per item.")
    return values


def anchor_codes(anchors: Any, ratings: Ratings) -> np.ndarray:
    """[items]: class positions or values, NaN where unknown. A dict, or a Series with ids, holds answers by item."""
    if (keyed := _keyed(anchors, ratings)) is not None:
        return answer_codes(keyed, ratings)
    if isinstance(anchors, pd.Series) and not may_be_row_numbers(anchors.index):
        return _coded(anchors, ratings)
    try:
        return np.array(anchors.cpu() if isinstance(anchors, Tensor) else anchors, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            "An array of anchors holds class positions or values. Give labels as {item: label}."
        ) from error


def answer_codes(answers: Mapping | pd.Series, ratings: Ratings) -> np.ndarray:
    """[items]: each known answer as the ratings code it, else NaN."""
    known = pd.Series(answers).dropna()
    rows = find_ids(known.index, ratings.items)
    if len(strays := known.index[(rows < 0) | pd.Index(rows).duplicated()]):
        raise InputError(f"The anchors {listing(strays)} are repeated or name no rated item. Correct or drop them.")
    codes = np.full(len(ratings), np.nan)
    codes[rows] = _coded(known, ratings)
    return codes


def may_be_row_numbers(ids: pd.Index) -> bool:
    return ids.name is None and pd.api.types.is_integer_dtype(ids)


def _coded(answers: pd.Series, ratings: Ratings) -> np.ndarray:
    if ratings.classes is None:
        values = pd.to_numeric(answers, errors="coerce").to_numpy(np.float64)
    else:
        positions = find_ids(pd.Index(answers.tolist()), ratings.classes)
        values = np.where(positions < 0, np.nan, positions)
    if len(unknown := answers[answers.notna().to_numpy() & ~np.isfinite(values)].unique()):
        raise InputError(f"The anchors' answers {listing(unknown)} are not on the ratings' scale. Correct them.")
    return values


def _row_ids(X: Any, ratings: Ratings) -> pd.Index | None:
    """A list of recordings has their names for ids, if the ratings go by those."""
    if isinstance(X, pd.DataFrame):
        return pd.Index(X["item"]) if "item" in X else X.index
    if isinstance(X, pd.Series) and not may_be_row_numbers(X.index):
        return X.index
    listed = isinstance(X, list | tuple | pd.Series) and not may_be_row_numbers(ratings.items)
    if listed and all(isinstance(call, Clip | str | PathLike) for call in X):
        names = pd.Index([call.item if isinstance(call, Clip) else Path(call).name for call in X])
        if names.is_unique and (find_ids(ratings.items, names) >= 0).any():
            return names
    return None


def _joins_by_id(ratings: Ratings, ids: pd.Index) -> bool:
    if ratings.in_row_order and len(ratings) == len(ids):
        return _are_keys(ratings.items, ids)
    if may_be_row_numbers(ratings.items):
        return not (ratings.in_row_order and _counts_rows(ratings.items)) and _all_among(ratings.items, ids)
    return True


def _keyed(values: Any, ratings: Ratings) -> pd.Series | None:
    """`values` by item id, or None if they go by position."""
    if isinstance(values, Mapping):
        return pd.Series(values)
    if not isinstance(values, pd.Series) or values.index.equals(ratings.items):
        return None
    if len(values) != len(ratings):
        return None if _counts_rows(values.index) else values
    return values if _are_keys(values.index, ratings.items) else None


def _are_keys(own: pd.Index, ids: pd.Index) -> bool:
    """Whether two indexes of one length are to be joined. Row numbers are not: scikit-learn pairs those by position."""
    if not (may_be_row_numbers(own) or may_be_row_numbers(ids)):
        return True
    return not (_counts_rows(own) or _counts_rows(ids)) and _all_among(own, ids)


def _counts_rows(ids: pd.Index) -> bool:
    """Whether these are pandas' row numbers, in any order."""
    return may_be_row_numbers(ids) and ids.min() == 0 and ids.max() == len(ids) - 1


def _all_among(own: pd.Index, ids: pd.Index) -> bool:
    return bool((find_ids(own, ids.unique()) >= 0).all())


def _by_id(ratings: Ratings, ids: pd.Index) -> Ratings:
    rows = find_ids(ratings.items, ids.unique())
    remedy = "Put the ids in X's index or its `item` column. To pair by position, pass X.to_numpy()."
    refuse_no_overlap(rows, ratings.items, ids, remedy)
    if len(absent := ratings.items[(rows < 0) & (ratings.totals() > 0).cpu().numpy()]):
        raise InputError(
            f"{len(absent)} rated items have no row in X ({listing(absent)}). Put the ids in X's index or its `item` "
            "column. To drop those items, and before any cross-validation, use ratings.reindex(X.index)."
        )
    return ratings.reindex(ids)


def _by_position(ratings: Ratings, rows: int) -> Ratings:
    """Rows without ids follow `ratings.items`. If there are more rows, whole-number ids are taken as row numbers."""
    if rows == len(ratings):
        return ratings
    if not ratings.in_row_order and _all_among(ratings.items, pd.RangeIndex(rows)):
        return ratings.reindex(pd.RangeIndex(rows))
    raise InputError(f"X has {rows} rows, but y has {len(ratings)} items. Give one row per item.")


def _check_pipeline_order(ratings: Ratings, rows: int) -> None:
    """A Pipeline's steps drop the ids of its `X`, after which only the position pairs a row with its ratings."""
    for _, variables in _frames_of("sklearn.pipeline"):
        ids = _row_ids(variables.get("X"), ratings)
        if ids is None or len(ids) != rows or not _joins_by_id(ratings, ids):
            continue
        if len(ratings) < rows and ids.equals(pd.RangeIndex(rows)):
            continue  # the ids are the row numbers, which survive
        if not ids.equals(ratings.items) and not np.array_equal(find_ids(ids, ratings.items), np.arange(len(ratings))):
            raise InputError(
                f"A Pipeline drops the ids of X ({listing(ids, 3)}), and y is in another order "
                f"({listing(ratings.items, 3)}). Align them first: Ratings.coerce(y).reindex(X.index)."
            )


def _refuse_misreading_callers() -> None:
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
