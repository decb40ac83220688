"""Reading an estimator's inputs: `X`, and the ratings, groups, folds and anchors of its rows.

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
import torch
from scipy.sparse import issparse
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.data.ids import match_ids, refuse_no_overlap
from torchcrowd.data.ratings import Ratings, Scale, as_frame, may_be_row_numbers
from torchcrowd.errors import InputError, listing, number_of


def feature_tensor(X: Any) -> Tensor:
    """[items, features] in float64, from an array, a tensor or a DataFrame."""
    if issparse(X):
        raise InputError("X is sparse, which the models do not take. Pass X.toarray().")
    try:
        if not isinstance(X, Tensor):
            values = np.asarray(without_ids(X))
            dtype = complex if np.iscomplexobj(values) else float
            X = torch.tensor(np.ascontiguousarray(values, dtype))
        if X.is_complex():
            raise ValueError("Complex data not supported")
    except (TypeError, ValueError) as error:
        raise InputError(f"X must hold only numbers ({error}).") from error
    if X.ndim != 2 or not X.numel():
        raise InputError(
            f"X must be items x features, not of shape {tuple(X.shape)}. Reshape your data."
        )
    if not X.isfinite().all():
        raise InputError(
            "X has NaN or infinite values. Impute them first, for instance in a Pipeline."
        )
    return X.detach().double()


def without_ids(X: Any) -> Any:
    """A DataFrame's `item` column holds ids, and is no feature."""
    return X.drop(columns="item", errors="ignore") if isinstance(X, pd.DataFrame) else X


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
    rows = len(X) if isinstance(X, Sequence) else shape_of(X)[0]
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


def shape_of(table: Any) -> tuple[int, ...]:
    return table.shape if hasattr(table, "shape") else np.asarray(table).shape


def per_item(name: str, values: Any, ratings: Ratings) -> np.ndarray:
    """[items]: groups, folds or weights.

    A dict, or a Series with ids, is looked up, and may list other items too.
    """
    keyed = _keyed(values, ratings)
    if keyed is not None:
        rows = match_ids(ratings.items, keyed.index)
        if (rows < 0).any():
            raise InputError(
                f"The {name} lack the items {listing(ratings.items[rows < 0])}. Add them, or give "
                "an array."
            )
        return keyed.to_numpy()[rows]
    values = np.asarray(_without_torch(values))
    if values.shape[:1] != (len(ratings),):
        raise InputError(
            f"There are {values.size} {name} for {len(ratings)} items. Give one per item."
        )
    return values


def group_array(groups: Any, ratings: Ratings) -> np.ndarray | None:
    return None if groups is None else per_item("groups", groups, ratings)


def fold_tensor(fold: Any, ratings: Ratings) -> Tensor:
    """[items]: the folds, numbered from 0 without gaps."""
    names, numbers = np.unique(per_item("folds", fold, ratings), return_inverse=True)
    if numbers.ndim != 1 or len(names) < 2:
        raise InputError(
            f"fold must put each of the {len(ratings)} items in one of at least two folds."
        )
    return torch.from_numpy(numbers).to(ratings.device)


def anchor_tensor(anchors: Any, ratings: Ratings) -> Tensor | None:
    """[items]: class positions or values, NaN where unknown; None if no answer is known.

    A dict or a Series holds labels, and an array holds the positions or values themselves.
    """
    if anchors is None:
        return None
    keyed = _keyed(anchors, ratings)
    if keyed is not None:
        codes = answer_codes(keyed, ratings)
    elif isinstance(anchors, pd.Series):
        codes = _coded(anchors, ratings)
    else:
        try:
            codes = np.array(_without_torch(anchors), dtype=float)
        except (TypeError, ValueError) as error:
            raise InputError(
                "An array of anchors holds class positions or values. Give labels as {item: label}."
            ) from error
    if codes.shape != (len(ratings),):
        raise InputError(
            f"anchors has shape {codes.shape}. Give {{item: answer}}, "
            f"or one entry for each of the {len(ratings)} items."
        )
    known = codes[~np.isnan(codes)]
    if ratings.classes is None:
        is_valid = np.isfinite(known)
    else:
        is_valid = np.isin(known, range(ratings.class_count))
    if not is_valid.all():
        raise InputError(
            f"The anchors {listing(known[~is_valid])} are not class positions or values. Use NaN "
            "for unknown."
        )
    return torch.tensor(codes, device=ratings.device) if len(known) else None


def answer_codes(answers: Mapping | pd.Series, ratings: Ratings) -> np.ndarray:
    """[items]: each known answer as the ratings code it, else NaN."""
    known = pd.Series(answers).dropna()
    rows = match_ids(known.index, ratings.items)
    unmatched = known.index[(rows < 0) | pd.Index(rows).duplicated()]
    if len(unmatched):
        raise InputError(
            f"The anchors {listing(unmatched)} are repeated or name no rated item. Correct or drop "
            "them."
        )
    codes = np.full(len(ratings), np.nan)
    codes[rows] = _coded(known, ratings)
    return codes


def _without_torch(values: Any) -> Any:
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def _is_default_index(ids: pd.Index) -> bool:
    return ids.name is None and ids.equals(pd.RangeIndex(len(ids)))


def _coded(answers: pd.Series, ratings: Ratings) -> np.ndarray:
    if ratings.classes is None:
        values = pd.to_numeric(answers, errors="coerce").to_numpy(np.float64)
    else:
        positions = match_ids(pd.Index(answers.tolist()), ratings.classes)
        values = np.where(positions < 0, np.nan, positions)
    unknown = answers[answers.notna().to_numpy() & ~np.isfinite(values)].unique()
    if len(unknown):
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
    if is_list and all(isinstance(row, Clip | str | PathLike) for row in X):
        names = pd.Index([row.item if isinstance(row, Clip) else Path(row).name for row in X])
        if names.is_unique:
            return names
    return None


def _joined_by_id(one: pd.Index, other: pd.Index) -> bool:
    """Whether both name ids. Unnamed numbers that would pair the rows otherwise, as ids, stop."""
    if not (may_be_row_numbers(one) or may_be_row_numbers(other)):
        return True
    if _is_default_index(one) or (may_be_row_numbers(one) and _is_default_index(other)):
        return False
    rows = match_ids(one, other.unique())
    if (rows >= 0).all() and (rows != np.arange(len(one))).any():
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
    rows = match_ids(ratings.items, ids.unique())
    remedy = "Put the ids in X's index or `item` column. To pair by position, pass y as an array."
    refuse_no_overlap(rows, ratings.items, ids, remedy)
    is_rated = ratings.totals().cpu().numpy() > 0
    absent = ratings.items[(rows < 0) & is_rated]
    if len(absent):
        raise InputError(
            f"{number_of(len(absent), 'rated items have', 'rated item has')} no row in X "
            f"({listing(absent)}). Put the ids in X's index or its `item` column. To drop those "
            "items, and before any cross-validation, use ratings.reindex(X.index)."
        )
    return ratings.reindex(ids)
