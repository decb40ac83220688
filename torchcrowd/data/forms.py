"""The forms that ratings take in Python: a long or wide DataFrame, a Series, an array, a tensor or a list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from torch import Tensor

from torchcrowd.data import names
from torchcrowd.errors import InputError, listing

FORMS = "one label per item, an items x raters array, a long or wide DataFrame, or Ratings"
# With fewer rows, a real rater may well share no label with the others.
FEWEST_TELLING_ROWS = 10


def as_frame(y: Any) -> pd.DataFrame:
    """A long frame has a `label` column. A wide one has a column per rater, and its ids in the index."""
    y = y.detach().cpu().numpy() if isinstance(y, Tensor) else y
    if isinstance(y, pd.Series | pd.DataFrame) and y.index.nlevels > 1 and _column(y.index.names, names.ANNOTATOR):
        y = y.rename("label").reset_index() if isinstance(y, pd.Series) else y.reset_index()
    if isinstance(y, pd.DataFrame):
        return _long_or_wide(y)
    if issparse(y):
        raise InputError("y is sparse, so a 0 could be a label or no rating. Give a long DataFrame instead.")
    if y is None:
        raise InputError(f"This estimator requires y to be passed, but the target y is None. Give {FORMS}.")
    if isinstance(y, Mapping):
        y = pd.Series(y).rename_axis("item")
    if isinstance(y, pd.Series | pd.Categorical):
        return pd.Series(y).to_frame(0)
    try:
        # As objects, or numpy would spell a NaN among words as "nan".
        values = np.asarray(y, dtype=object if isinstance(y, Sequence) else None)
    except ValueError as error:
        raise InputError(f"y must be {FORMS} ({error}).") from error
    if values.ndim not in (1, 2) or (values.dtype == object and any(map(pd.api.types.is_list_like, values.flat[:1]))):
        raise InputError(f"y must be {FORMS}. In an array, give every item a cell per rater, NaN if not rated.")
    return pd.DataFrame(values).infer_objects()


def _long_or_wide(frame: pd.DataFrame) -> pd.DataFrame:
    item, annotator, label = (_column(frame.columns, usual) for usual in (names.ITEM, names.ANNOTATOR, names.LABEL))
    if annotator is None and label is None:
        return _checked_wide(frame if item is None else frame.set_index(item))
    ids = frame.index if item is None else pd.Index(frame[item])
    one_each = annotator is None and "count" not in frame and (item is None or ids.is_unique)
    others = set(frame.columns) - {item, label, "count"}
    # Without a column of raters, any other column could be that one under another name, or be a rater itself.
    unclear = annotator is None and others and not (one_each and label == "label")
    if label is None or unclear or (not one_each and item is None and ids.name is None):
        raise InputError(
            f"The columns {listing(frame.columns)} are unclear. For a row per rating, name them item, annotator and "
            f"label. For a column per rater, call none of them {label or annotator}."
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
    if frame.shape[1] < 2 or len(frame) < FEWEST_TELLING_ROWS:
        return frame
    text = [place for place, dtype in enumerate(frame.dtypes) if not pd.api.types.is_numeric_dtype(dtype)]
    said = [set(column.dropna().unique()) for _, column in frame.items()] if text else []
    for place in text:
        others = set().union(*said[:place], *said[place + 1 :])
        words = pd.to_numeric(pd.Series(list(said[place]), dtype=object), errors="coerce").isna().sum()
        if words > 1 and others and said[place].isdisjoint(others):
            raise InputError(
                f"The column {frame.columns[place]} shares no label with the others, so it is not a rater. "
                "Drop it, or name the columns: item, and for a row per rating, annotator and label."
            )
    return frame
