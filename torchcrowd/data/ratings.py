"""Sparse ratings: the item, the annotator and the label of each, as three vectors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy.sparse import issparse
from torch import Tensor

from torchcrowd.data import names
from torchcrowd.data.ids import find_ids, refuse_no_overlap
from torchcrowd.data.options import LabelOptions, Scale
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.sheets.long_table import Responses, read_responses
from torchcrowd.errors import InputError, listing
from torchcrowd.options import check_choice

ANONYMOUS = "label"


@dataclass(frozen=True, eq=False, repr=False)
class Ratings:
    """Sparse ratings. As a sequence it has one row per item, so scikit-learn can split it.

    `item`, `annotator`, `value` and `count` are [ratings]. The first two are positions in `items`
    and `annotators`. `value` is a position in `classes` (int64), or the number itself (float64) on
    a continuous scale, which has no classes. `count` (float64) is 1 except in vote counts. A
    repeated (item, annotator) is a retest. Plain labels and vote counts are `anonymous`: they have
    one stand-in annotator. Items and annotators may have no rating.
    """

    item: Tensor
    annotator: Tensor
    value: Tensor
    count: Tensor
    items: pd.Index
    annotators: pd.Index
    classes: pd.Index | None
    scale: Scale
    anonymous: bool = False

    @classmethod
    def read(cls, path: str | Path | Sequence[str | Path], **options: Any) -> Ratings:
        """Read a table in any layout, or merge several.

        The options are the command line's label flags.
        """
        responses = read_responses(path, LabelOptions(**options))
        traits = ratings_by_trait(responses, responses.scale)
        del responses
        # Arrow would keep the table's memory, which a large fit needs.
        pa.default_memory_pool().release_unused()
        if len(traits) > 1:
            raise InputError(
                f"{path}: Ratings holds one trait, not {listing(traits)}. Choose with traits=, or "
                "a tag with classes=."
            )
        return next(iter(traits.values()))

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        scale: Scale | None = None,
        classes: Sequence[Any] | None = None,
    ) -> Ratings:
        """From the columns `item`, `label` and, optionally, `annotator`. Ids and labels keep their
        types.

        A missing or blank label is no rating. Numeric ids are sorted; others keep their order of
        appearance. Without annotators, a `count` column holds vote counts.
        """
        if absent := [name for name in ("item", "label") if name not in frame]:
            raise InputError(
                f"The frame has no column {listing(absent)}. Name its columns item, annotator and "
                f"label (they are {listing(frame.columns)})."
            )
        item, items = number_ids(frame["item"])
        if pd.api.types.is_numeric_dtype(items):
            items = items.rename("item")  # or they could pass for row numbers
        if "annotator" not in frame:
            count = frame["count"].to_numpy(np.float64) if "count" in frame else None
            return cls.from_codes(
                item, None, frame["label"], items, None, count=count, scale=scale, classes=classes
            )
        annotator, annotators = number_ids(frame["annotator"])
        return cls.from_codes(
            item, annotator, frame["label"], items, annotators, scale=scale, classes=classes
        )

    @classmethod
    def from_codes(
        cls,
        item: np.ndarray,
        annotator: np.ndarray | None,
        labels: Any,
        items: pd.Index,
        annotators: pd.Index | None,
        *,
        count: np.ndarray | None = None,
        scale: Scale | None = None,
        classes: Sequence[Any] | None = None,
    ) -> Ratings:
        """From positions in `items` and `annotators` (None for anonymous ratings), with one label
        each.
        """
        _check_scale(scale)
        labels = pd.Series(labels)
        if scale == "ordinal" and classes is None and getattr(labels.dtype, "ordered", False):
            classes = labels.dtype.categories.tolist()
        code, observed = number_labels(labels)
        rated = code >= 0 if count is None else (code >= 0) & (count > 0)
        rows = slice(None) if rated.all() else rated
        code = code[rows]
        if not len(code):
            raise InputError("There are no ratings: every label is missing.")
        scale = scale or ("nominal" if classes is not None else infer_scale(observed, code))
        names, value = code_labels(observed, scale, classes)
        raters = (
            np.zeros(len(code), np.int64) if annotator is None else annotator[rows].astype(np.int64)
        )
        counts = np.ones(len(code)) if count is None else count[rows].astype(np.float64)
        return cls(
            item=torch.tensor(item[rows], dtype=torch.int64),
            annotator=torch.from_numpy(raters),
            value=torch.from_numpy(value[code]),
            count=torch.from_numpy(counts),
            items=items,
            annotators=pd.Index([ANONYMOUS]) if annotators is None else annotators,
            classes=names,
            scale=scale,
            anonymous=annotators is None,
        )

    @classmethod
    def coerce(
        cls,
        y: Any,
        *,
        scale: Scale | None = None,
        classes: Sequence[Any] | None = None,
        as_classes: bool = False,
    ) -> Ratings:
        """From plain labels, an items x raters array with NaN for "not rated", or a long or wide
        DataFrame.

        `Ratings` pass through as they are. With `as_classes`, whole numbers are always classes.
        """
        _check_scale(scale)
        if isinstance(y, Ratings):
            return y
        if isinstance(y, np.ndarray) and y.size and isinstance(y.flat[0], _Row):
            return y.flat[0].ratings[[row.position for row in y[:, 0, 0]]]
        frame = as_frame(y)
        build = cls.from_frame if "label" in frame else cls._from_wide
        try:
            return build(frame, scale=scale, classes=classes)
        except UnclearScaleError:
            nominal = build(frame, scale="nominal")
            if as_classes and (as_numbers(nominal.classes) % 1 == 0).all():
                return nominal
            raise

    @classmethod
    def _from_wide(
        cls,
        table: pd.DataFrame,
        *,
        scale: Scale | None = None,
        classes: Sequence[Any] | None = None,
    ) -> Ratings:
        rows, columns = table.shape
        item = np.repeat(np.arange(rows), columns)
        annotator = np.tile(np.arange(columns), rows)
        if columns == 1:
            return cls.from_codes(
                item, None, table.iloc[:, 0], table.index, None, scale=scale, classes=classes
            )
        labels = table.to_numpy().ravel()
        return cls.from_codes(
            item, annotator, labels, table.index, table.columns, scale=scale, classes=classes
        )

    def __len__(self) -> int:
        return len(self.items)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getitem__(self, rows: Any) -> Ratings:
        """The ratings of some items, by position, slice or mask.

        All annotators and classes stay.
        """
        rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return self._gather(chosen, self.items[chosen])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """[items, classes, 1] references, which `coerce` turns back into ratings.

        `cross_val_predict(method="predict_proba")` fails without this method, and with an array of
        one axis, which it tries to label-encode (scikit-learn 1.9 and 1.10). It passes three axes
        on, and counts classes on the second.
        """
        rows = np.fromiter((_Row(self, position) for position in range(len(self))), object)
        return np.broadcast_to(rows[:, None, None], (len(self), max(self.class_count, 1), 1))

    def __repr__(self) -> str:
        raters = "no rater ids" if self.anonymous else f"{len(self.annotators)} raters"
        return f"Ratings({int(self.count.sum())} {self.scale} ratings, {len(self)} items, {raters})"

    def reindex(self, items: Sequence[Any] | pd.Index) -> Ratings:
        """The ratings of these ids, compared as text, in their order.

        An unknown id is unrated; one must be known.
        """
        wanted = items if isinstance(items, pd.Index) else pd.Index(items)
        positions = find_ids(wanted, self.items)
        refuse_no_overlap(
            positions,
            self.items,
            wanted,
            "Give ids, not row numbers; ratings[rows] goes by position.",
        )
        return self._gather(positions, wanted)

    def with_scale(self, scale: Scale | None) -> Ratings:
        """The same answers on another scale; None keeps this one."""
        _check_scale(scale)
        if scale in (None, self.scale):
            return self
        if self.classes is None:
            code, observed = pd.factorize(self.value.cpu().numpy())
            observed = pd.Index(observed)
        else:
            code = self.value.cpu().numpy()
            observed = self.classes
        names, value = code_labels(observed, scale, None)
        return replace(
            self, value=torch.from_numpy(value[code]).to(self.device), classes=names, scale=scale
        )

    def where(self, kept: Tensor) -> Ratings:
        """Only the ratings that `kept` (a mask or positions) picks.

        All items, annotators and classes stay.
        """
        return replace(
            self,
            item=self.item[kept],
            annotator=self.annotator[kept],
            value=self.value[kept],
            count=self.count[kept],
        )

    def to(self, device: torch.device | str) -> Ratings:
        """These very ratings if they are there already, so that what was derived from them is found
        again.
        """
        if self.device == torch.device(device):
            return self
        moved = {
            name: getattr(self, name).to(device) for name in ("item", "annotator", "value", "count")
        }
        return replace(self, **moved)

    @property
    def device(self) -> torch.device:
        return self.item.device

    @property
    def class_count(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @property
    def levels(self) -> Tensor:
        """[classes] float64: each class as a number, which is the class itself or else its rank."""
        return torch.tensor(class_levels(self.classes), device=self.device)

    @property
    def numbers(self) -> Tensor:
        """[ratings] float64: each rating as a number."""
        return self.value if self.classes is None else self.levels[self.value]

    def totals(self) -> Tensor:
        """[items]: how many ratings each item has."""
        return self.count.new_zeros(len(self)).index_add_(0, self.item, self.count)

    def votes(self) -> Tensor:
        """[items, classes]: how often each class was given to each item."""
        cells = self.count.new_zeros(len(self) * self.class_count)
        return cells.index_add_(0, self.item * self.class_count + self.value, self.count).view(
            len(self), -1
        )

    def mean(self) -> Tensor:
        """[items]: the plain mean of each item's ratings; NaN if it has none."""
        return (
            self.count.new_zeros(len(self)).index_add_(0, self.item, self.count * self.numbers)
            / self.totals()
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per rating: `item`, `annotator`, `label`, and `count` for anonymous ratings."""
        item, annotator, value = (
            column.cpu().numpy() for column in (self.item, self.annotator, self.value)
        )
        label = value if self.classes is None else self.classes[value]
        if self.anonymous:
            return pd.DataFrame(
                {"item": self.items[item], "label": label, "count": self.count.cpu().numpy()}
            )
        return pd.DataFrame(
            {"item": self.items[item], "annotator": self.annotators[annotator], "label": label}
        )

    def _gather(self, positions: np.ndarray, items: pd.Index) -> Ratings:
        """New item k takes the ratings of item `positions[k]`, or none for -1. Positions may
        repeat.
        """
        item = self.item.cpu().numpy()
        sizes = np.bincount(item, minlength=len(self) + 1)  # the extra, empty item serves -1
        taken = sizes[positions]
        owner = np.repeat(np.arange(len(positions)), taken)
        old_start = (np.cumsum(sizes) - sizes)[positions]
        new_start = np.cumsum(taken) - taken
        by_item = np.argsort(item, kind="stable")
        picked = by_item[np.arange(len(owner)) + (old_start - new_start)[owner]]
        gathered = self.where(torch.from_numpy(picked).to(self.device))
        return replace(gathered, item=torch.from_numpy(owner).to(self.device), items=items)


@dataclass(frozen=True)
class _Row:
    ratings: Ratings
    position: int


def ratings_by_trait(responses: Responses, scale: Scale | None) -> dict[str, Ratings]:
    """Code what a table holds. An error names the file and the trait."""
    traits = {}
    for trait, rows in responses.traits.items():
        where = responses.source if trait == ONLY_TRAIT else f"{responses.source}, {trait}"
        coded = (rows.item, rows.annotator, rows.labels, responses.items, responses.annotators)
        try:
            traits[trait] = Ratings.from_codes(
                *coded, count=rows.count, scale=scale, classes=rows.classes
            )
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        if traits[trait].class_count < 2:
            refuse_one_class(traits[trait], where)
    return traits


def refuse_one_class(ratings: Ratings, source: object) -> None:
    if not len(ratings.value):
        raise InputError(f"{source}: no rating is left. Check the label column.")
    if ratings.value.min() == ratings.value.max():
        label = (
            ratings.value[0].item()
            if ratings.classes is None
            else ratings.classes[int(ratings.value[0])]
        )
        raise InputError(
            f"{source}: there is only one class: every label is {label}. "
            "Add items of another class, or check --label_column and --merge."
        )


def class_levels(classes: pd.Index | None) -> np.ndarray:
    """Classes that spell increasing numbers stand for those numbers; any others for their ranks."""
    if classes is None:
        return np.zeros(0)
    # Fits ask at every step, and parsing takes longer than the step.
    numbers = (
        classes.to_numpy(np.float64, copy=True)
        if classes.dtype.kind in "iuf"
        else as_numbers(classes)
    )
    increasing = np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()
    return numbers if increasing else np.arange(len(classes), dtype=np.float64)


def _check_scale(scale: Any) -> None:
    if scale is not None:
        check_choice("scale", scale, get_args(Scale))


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
