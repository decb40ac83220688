"""Pairing the rows of `X` with ratings, groups, folds and anchors.

Where both sides name ids they are joined by id, and otherwise by position. Ids are an `item`
column, a dict's keys, the names of recordings, or any index but an unnamed one of whole numbers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.data.ids import find_ids, refuse_no_overlap
from torchcrowd.data.ratings import Ratings, Scale, as_frame, may_be_row_numbers
from torchcrowd.errors import InputError, listing


def align_ratings(X: Any, y: Any, scale: Scale | None, *, as_classes: bool = False) -> Ratings:
    """Any `y` as ratings with an item per row of `X`.

    `scale` and `as_classes` are as in `Ratings.coerce`.
    """
    ratings = Ratings.coerce(y, scale=scale, as_classes=as_classes)
    ids = _row_ids(X)
    if ratings.items.equals(ids):
        return ratings
    if ids is not None and _joined_by_id(ratings.items, ids):
        return _by_id(ratings, ids)
    rows = (
        len(X)
        if isinstance(X, Sequence)
        else (X if hasattr(X, "shape") else np.asarray(X)).shape[0]
    )
    is_long = isinstance(y, pd.Series | pd.DataFrame) and "label" in as_frame(y)
    # Nobody chose the order of these items. Only the ids 0, 1, 2 and so on settle it.
    if (is_long or isinstance(y, Mapping)) and not ratings.items.equals(pd.RangeIndex(rows)):
        raise InputError(
            f"y goes by ids ({listing(ratings.items, 3)}), but X names none; a Pipeline drops "
            "them. Pass Ratings.coerce(y).reindex(ids), with the ids of X's rows in their order."
        )
    if rows != len(ratings):
        raise InputError(f"X has {rows} rows, but y has {len(ratings)} items. Give one per row.")
    if ids is not None and may_be_row_numbers(ratings.items) and not _is_default_index(ids):
        return replace(ratings, items=ids)
    return ratings


def per_item(name: str, values: Any, ratings: Ratings) -> np.ndarray:
    """[items]: groups or folds.

    A dict, or a Series with ids, is looked up, and may list other items too.
    """
    if (keyed := _keyed(values, ratings)) is not None:
        rows = find_ids(ratings.items, keyed.index)
        if (rows < 0).any():
            raise InputError(
                f"The {name} lack the items {listing(ratings.items[rows < 0])}. Add them, or give "
                "an array."
            )
        return keyed.to_numpy()[rows]
    values = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if values.shape[:1] != (len(ratings),):
        raise InputError(
            f"There are {values.size} {name} for {len(ratings)} items. Give one per item."
        )
    return values


def anchor_codes(anchors: Any, ratings: Ratings) -> np.ndarray:
    """[items]: class positions or values, NaN where unknown. A dict or Series holds labels."""
    if (keyed := _keyed(anchors, ratings)) is not None:
        return answer_codes(keyed, ratings)
    if isinstance(anchors, pd.Series):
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
        raise InputError(
            f"The anchors {listing(strays)} are repeated or name no rated item. Correct or drop "
            "them."
        )
    codes = np.full(len(ratings), np.nan)
    codes[rows] = _coded(known, ratings)
    return codes


def _is_default_index(ids: pd.Index) -> bool:
    return ids.name is None and ids.equals(pd.RangeIndex(len(ids)))


def _coded(answers: pd.Series, ratings: Ratings) -> np.ndarray:
    if ratings.classes is None:
        values = pd.to_numeric(answers, errors="coerce").to_numpy(np.float64)
    else:
        positions = find_ids(pd.Index(answers.tolist()), ratings.classes)
        values = np.where(positions < 0, np.nan, positions)
    if len(unknown := answers[answers.notna().to_numpy() & ~np.isfinite(values)].unique()):
        raise InputError(
            f"The anchors' answers {listing(unknown)} are not on the ratings' scale. Correct them."
        )
    return values


def _row_ids(X: Any) -> pd.Index | None:
    if isinstance(X, pd.DataFrame):
        return pd.Index(X["item"]) if "item" in X else X.index
    if isinstance(X, pd.Series) and not may_be_row_numbers(X.index):
        return X.index
    is_list = isinstance(X, list | tuple | pd.Series)
    if is_list and all(isinstance(call, Clip | str | PathLike) for call in X):
        names = pd.Index([call.item if isinstance(call, Clip) else Path(call).name for call in X])
        if names.is_unique:
            return names
    return None


def _joined_by_id(one: pd.Index, other: pd.Index) -> bool:
    """Whether both name ids. Unnamed numbers that would pair the rows otherwise, as ids, stop."""
    if not (may_be_row_numbers(one) or may_be_row_numbers(other)):
        return True
    if _is_default_index(one) or (may_be_row_numbers(one) and _is_default_index(other)):
        return False
    places = find_ids(one, other.unique())
    if (places >= 0).all() and (places != np.arange(len(one))).any():
        raise InputError(
            f"Two indexes hold the same numbers in different orders ({listing(one, 3)}; "
            f"{listing(other, 3)}). To join by id, name both with rename_axis('item'). "
            "To pair by position, pass to_numpy()."
        )
    return False


def _keyed(values: Any, ratings: Ratings) -> pd.Series | None:
    """`values` by item id, or None if they go by position."""
    if isinstance(values, Mapping):
        return pd.Series(values)
    if not isinstance(values, pd.Series) or values.index.equals(ratings.items):
        return None
    return values if _joined_by_id(values.index, ratings.items) else None


def _by_id(ratings: Ratings, ids: pd.Index) -> Ratings:
    rows = find_ids(ratings.items, ids.unique())
    remedy = "Put the ids in X's index or `item` column. To pair by position, pass y as an array."
    refuse_no_overlap(rows, ratings.items, ids, remedy)
    if len(absent := ratings.items[(rows < 0) & (ratings.totals() > 0).cpu().numpy()]):
        raise InputError(
            f"{len(absent)} rated items have no row in X ({listing(absent)}). Put the ids in X's "
            "index or its `item` column. To drop those items, and before any cross-validation, "
            "use ratings.reindex(X.index)."
        )
    return ratings.reindex(ids)
