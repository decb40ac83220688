"""Ratings as Python holds them (DataFrames, arrays, tensors, lists), and their ids and labels as
integer codes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from torch import Tensor

from torchcrowd.data import names
from torchcrowd.data.options import Scale
from torchcrowd.errors import InputError, listing

FORMS = "one label per item, an items x raters array, a long or wide DataFrame, or Ratings"
# With fewer rows, a real rater may well share no label with the others.
MIN_TELLING_ROWS = 10
MAX_CLASSES = 10_000
MAX_INFERRED_CLASSES = 20


class UnclearScaleError(InputError):
    """The labels could be classes or measurements."""


def as_frame(y: Any) -> pd.DataFrame:
    """A long frame has a `label` column.

    A wide one has a column per rater, and its ids in the index.
    """
    y = y.detach().cpu().numpy() if isinstance(y, Tensor) else y
    if (
        isinstance(y, pd.Series | pd.DataFrame)
        and y.index.nlevels > 1
        and _column(y.index.names, names.ANNOTATOR)
    ):
        y = y.rename("label").reset_index() if isinstance(y, pd.Series) else y.reset_index()
    if isinstance(y, pd.DataFrame):
        return _long_or_wide(y)
    if issparse(y):
        raise InputError(
            "y is sparse, so a 0 could be a label or no rating. Give a long DataFrame instead."
        )
    if y is None:
        raise InputError(
            f"This estimator requires y to be passed, but the target y is None. Give {FORMS}."
        )
    if isinstance(y, Mapping):
        y = pd.Series(y).rename_axis("item")
    if isinstance(y, pd.Series | pd.Categorical):
        return pd.Series(y).to_frame(0)
    try:
        # As objects, or numpy would spell a NaN among words as "nan".
        values = np.asarray(y, dtype=object if isinstance(y, Sequence) else None)
    except ValueError as error:
        raise InputError(f"y must be {FORMS} ({error}).") from error
    if values.ndim not in (1, 2) or (
        values.dtype == object and any(map(pd.api.types.is_list_like, values.flat[:1]))
    ):
        raise InputError(
            f"y must be {FORMS}. In an array, give every item a cell per rater, NaN if not rated."
        )
    return pd.DataFrame(values).infer_objects()


def may_be_row_numbers(ids: pd.Index) -> bool:
    return ids.name is None and pd.api.types.is_integer_dtype(ids)


def number_ids(ids: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each id's position among the distinct ones, which are sorted if they are numbers."""
    codes, distinct = _factorize(ids, sort=pd.api.types.is_numeric_dtype(ids))
    if (codes < 0).any():
        raise InputError(
            f"The {ids.name} is missing in rows {listing(ids.index[codes < 0])}. Fill or drop them."
        )
    return codes, pd.Index(np.asarray(distinct)) if isinstance(
        distinct, pd.CategoricalIndex
    ) else distinct


def number_labels(labels: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each label's position among the distinct ones; -1 for None, NaN or a blank."""
    codes, distinct = _factorize(labels, sort=False)
    observed = pd.Index(distinct.tolist())
    blank = np.array(
        [isinstance(label, str) and not label.strip() for label in observed], dtype=bool
    )
    if not blank.any():
        return codes, observed
    renumbered = np.append(np.where(blank, -1, np.cumsum(~blank) - 1), -1)
    return renumbered[codes], pd.Index(observed[~blank].tolist())


def infer_scale(labels: pd.Index, codes: np.ndarray) -> Scale:
    """The scale of ratings whose `codes` are positions among the distinct `labels`."""
    numbers = as_numbers(labels)
    if np.isnan(numbers).any():
        return "nominal"
    fractional = numbers != np.round(numbers)
    if not fractional.any() and len(labels) <= MAX_INFERRED_CLASSES:
        return "nominal"
    if fractional[codes].mean() > 0.5:
        return "continuous"
    raise UnclearScaleError(
        f"The labels are {len(labels)} different numbers ({listing(labels, 5)}), which could be "
        "classes or measurements. Say which with --scale nominal, ordinal or continuous (scale= "
        "in Python)."
    )


def code_labels(
    observed: pd.Index, scale: Scale, declared: Sequence[Any] | None
) -> tuple[pd.Index | None, np.ndarray]:
    """The classes, and the `value` of each distinct label."""
    if scale == "continuous":
        return None, _finite_numbers(observed)
    classes = _class_names(observed, scale, declared)
    return classes, classes.get_indexer(observed).astype(np.int64)


def class_order(classes: Any) -> np.ndarray:
    """The positions that put `classes` in np.unique's order, as scikit-learn's scorers assume."""
    ranks, _ = pd.factorize(np.asarray(classes), sort=True)  # it also sorts numbers among words
    return ranks.argsort()


def as_numbers(labels: pd.Index) -> np.ndarray:
    return pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce").to_numpy(
        np.float64, copy=True
    )


def _long_or_wide(frame: pd.DataFrame) -> pd.DataFrame:
    item = _column(frame.columns, names.ITEM)
    annotator = _column(frame.columns, names.ANNOTATOR)
    label = _column(frame.columns, names.LABEL)
    if annotator is None and label is None:
        return _checked_wide(frame if item is None else frame.set_index(item))
    ids = frame.index if item is None else pd.Index(frame[item])
    one_each = annotator is None and "count" not in frame and (item is None or ids.is_unique)
    others = set(frame.columns) - {item, label, "count"}
    # Without a column of raters, any other column could be that one under another name, or be a
    # rater itself.
    unclear = annotator is None and others and not (one_each and label == "label")
    if label is None or unclear or (not one_each and item is None and ids.name is None):
        raise InputError(
            f"The columns {listing(frame.columns)} are unclear. For a row per rating, name them "
            "item, annotator and label. For a column per rater, call none of them "
            f"{label or annotator}."
        )
    if one_each:
        return frame[label].set_axis(ids).to_frame(0)
    long = pd.DataFrame({"item": ids.array, "label": frame[label].array}, copy=False)
    if annotator is not None:
        return long.assign(annotator=frame[annotator].array)
    return long.assign(count=frame["count"].array) if "count" in frame else long


def _column(columns: Iterable[Any], usual: Sequence[str]) -> str | None:
    by_key = {names.name_key(name): name for name in columns if isinstance(name, str)}
    return next((by_key[key] for key in usual if key in by_key), None)


def _checked_wide(frame: pd.DataFrame) -> pd.DataFrame:
    """Refuse a column of ids or remarks, which would pass for a rater with classes of their own."""
    if frame.shape[1] < 2 or len(frame) < MIN_TELLING_ROWS:
        return frame
    for place, (name, column) in enumerate(frame.items()):
        if pd.api.types.is_numeric_dtype(column):
            is_odd = column.dtype.kind == "i" and (np.diff(column) == 1).all()
        else:
            labels = pd.Index(column.dropna().unique())
            others = (other for at, (_, other) in enumerate(frame.items()) if at != place)
            is_shared = any(other.isin(labels).any() for other in others)
            is_odd = np.isnan(as_numbers(labels)).sum() > 1 and not is_shared
        if is_odd:
            raise InputError(
                f"The column {name} numbers the rows or shares no label with the others. If it is "
                "no rater, drop it, or name the columns: item, and for a row per rating, annotator "
                "and label. If it is one, pass y.to_numpy()."
            )
    return frame


def _finite_numbers(labels: pd.Index) -> np.ndarray:
    numbers = as_numbers(labels)
    if not np.isfinite(numbers).all():
        raise InputError(
            f"A continuous scale needs numbers, not {listing(labels[~np.isfinite(numbers)])}."
        )
    return numbers


def _factorize(values: pd.Series, *, sort: bool) -> tuple[np.ndarray, pd.Index]:
    """`pd.factorize`, but small whole numbers are counted, which is five times faster than hashing
    them.
    """
    if values.dtype != np.int64 or not 0 <= values.min() <= values.max() <= len(values):
        return pd.factorize(values, sort=sort)
    present = np.bincount(values) > 0
    return (present.cumsum(dtype=np.int32) - 1)[values.to_numpy()], pd.Index(
        np.flatnonzero(present)
    )


def _class_names(observed: pd.Index, scale: Scale, declared: Sequence[Any] | None) -> pd.Index:
    if len(observed) > MAX_CLASSES:
        raise InputError(
            f"There are {len(observed):,} different labels, and the limit is {MAX_CLASSES:,} "
            "classes. Check the label column, or pass --scale continuous."
        )
    if declared is not None:
        classes = pd.Index(list(declared))
        if classes.has_duplicates:
            raise InputError(f"--classes names {listing(classes[classes.duplicated()])} twice.")
        if len(unknown := observed[classes.get_indexer(observed) < 0]):
            raise InputError(
                f"The labels {listing(unknown)} are not among --classes ({listing(classes)}). Add "
                "them."
            )
        return classes
    numbers = as_numbers(observed)
    if not np.isnan(numbers).any():
        return observed[np.argsort(numbers, kind="stable")]
    if scale == "ordinal":
        raise InputError(
            f"The order of the grades {listing(observed)} is unknown. List them from low to high "
            "in --classes."
        )
    return observed[np.argsort(observed.astype(str))]
