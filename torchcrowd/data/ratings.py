"""Sparse ratings: the item, the annotator and the label of each, as three vectors.

Files, DataFrames and arrays all become a long table, which `Ratings.from_frame` codes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from torchcrowd.data import names
from torchcrowd.data.ids import match_ids, refuse_no_overlap
from torchcrowd.data.options import OTHER_ANSWERS, LabelOptions, Scale
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.sheets.long_table import LongTable, Paths, read_long_table
from torchcrowd.errors import InputError, listing
from torchcrowd.options import check_choice

ANONYMOUS = "label"
MAX_CLASSES = 10_000
MAX_INFERRED_CLASSES = 20

VECTORS = ("item", "annotator", "value", "count")
_FORMS = "one label per item, an items x raters array, a long or wide DataFrame, or Ratings"
# With fewer rows, a real rater may well share no label with the others.
_MIN_TELLING_ROWS = 10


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
    def read(cls, path: Paths, **options: Any) -> Ratings:
        """Read a table in any layout, or merge several. The options are the label flags.

        Unlike `from_frame`, it makes all ids text, and leaves out the items that nobody rated.
        """
        traits = ratings_by_trait(read_long_table(path, LabelOptions(**options)))
        # Arrow would keep the table's memory, which a large fit needs.
        pa.default_memory_pool().release_unused()
        if len(traits) > 1:
            raise InputError(
                f"{path}: Ratings holds one trait, not {listing(traits)}. Choose with traits=, or "
                "a tag with classes=."
            )
        return traits.popitem()[1]

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        scale: Scale | None = None,
        classes: Sequence[Any] | None = None,
        items: pd.Index | None = None,
        annotators: pd.Index | None = None,
    ) -> Ratings:
        """From the columns `item`, `label` and, optionally, `annotator`, which keep their types.

        A missing or blank label is no rating. Without annotators, a `count` column holds vote
        counts. Numeric ids are sorted, and others keep their order of appearance. If `items` or
        `annotators` are given, that column holds positions in them instead of ids.
        """
        if absent := [name for name in ("item", "label") if name not in frame]:
            raise InputError(
                f"The frame has no column {listing(absent)}. Name its columns item, annotator and "
                f"label (they are {listing(frame.columns)})."
            )
        _check_scale(scale)
        item, items = _number_ids(frame["item"], items)
        annotator = np.zeros_like(item)
        count = np.ones(len(frame))
        if "annotator" in frame:
            annotator, annotators = _number_ids(frame.annotator, annotators)
        elif "count" in frame:
            count = frame["count"].to_numpy(float, copy=True)
        code, observed = _number_labels(frame.label)
        is_rated = (code >= 0) & (count > 0)
        rated = slice(None) if is_rated.all() else is_rated
        code = code[rated]
        if not len(code):
            raise InputError("There are no ratings: every label is missing.")

        if scale == "ordinal" and classes is None and getattr(frame.label.dtype, "ordered", False):
            classes = frame.label.cat.categories
        scale = scale or (_infer_scale(observed, code) if classes is None else "nominal")
        class_names, values = _code_labels(observed, scale, classes)
        return cls(
            torch.tensor(item[rated], dtype=torch.int64),
            torch.tensor(annotator[rated], dtype=torch.int64),
            torch.from_numpy(values[code]),
            torch.from_numpy(count[rated]),
            items,
            pd.Index([ANONYMOUS]) if annotators is None else annotators,
            class_names,
            scale,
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
        """From plain labels, an items x raters array, or a long or wide DataFrame.

        NaN is "not rated". `Ratings` pass through as they are. With `as_classes`, whole numbers are
        always classes.
        """
        _check_scale(scale)
        if isinstance(y, Ratings):
            return y
        if isinstance(y, np.ndarray) and y.size and isinstance(y.flat[0], _Row):
            return y.flat[0].ratings[[row.position for row in y[:, 0, 0]]]
        frame = as_frame(y)
        frame, ids = (frame, {}) if "label" in frame else _melt(frame)
        if as_classes and not scale:
            _, observed = _number_labels(frame.label)
            scale = "nominal" if (_as_numbers(observed) % 1 == 0).all() else None
        return cls.from_frame(frame, scale=scale, classes=classes, **ids)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getitem__(self, rows: Any) -> Ratings:
        """The ratings of some items, by position, slice or mask. Annotators and classes stay."""
        rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return self._gather(chosen, self.items[chosen])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """[items, classes, 1] references, which `coerce` turns back into ratings.

        `cross_val_predict(method="predict_proba")` fails without this method, and with an array of
        one axis, which it tries to label-encode (scikit-learn 1.9 and 1.10). It passes three axes
        on, and counts classes on the second.
        """
        rows = np.array([_Row(self, position) for position in range(len(self))])
        return np.broadcast_to(rows[:, None, None], (len(self), self.class_count or 1, 1))

    def __repr__(self) -> str:
        raters = "no rater ids" if self.anonymous else f"{len(self.annotators)} raters"
        return f"Ratings({int(self.count.sum())} {self.scale} ratings, {len(self)} items, {raters})"

    def reindex(self, items: Sequence[Any] | pd.Index) -> Ratings:
        """The ratings of these ids, in order. An unknown id is unrated; one must be known."""
        wanted = items if isinstance(items, pd.Index) else pd.Index(items)
        positions = match_ids(wanted, self.items)
        remedy = "Give ids, not row numbers; ratings[rows] goes by position."
        refuse_no_overlap(positions, self.items, wanted, remedy)
        return self._gather(positions, wanted)

    def alone(self) -> Ratings:
        """As they would be if no other item had been rated. Only scores from preferences differ."""
        return self

    def with_scale(self, scale: Scale | None) -> Ratings:
        """The same answers on another scale; None keeps this one."""
        _check_scale(scale)
        if scale in (None, self.scale):
            return self
        code, observed = self.value.cpu().numpy(), self.classes
        if observed is None:
            code, observed = pd.Series(code).factorize()
        classes, values = _code_labels(observed, scale, None)
        value = torch.as_tensor(values[code], device=self.device)
        return replace(self, value=value, classes=classes, scale=scale)

    def where(self, kept: Tensor) -> Ratings:
        """Only the ratings that a mask or positions pick. Items, annotators and classes stay."""
        return self._map(lambda vector: vector[kept])

    def to(self, device: torch.device | str) -> Ratings:
        """These very ratings if they are there already, with all that was derived from them."""
        if self.device == torch.device(device):
            return self
        return self._map(lambda vector: vector.to(device))

    @property
    def device(self) -> torch.device:
        return self.item.device

    @property
    def class_count(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @cached_property
    def levels(self) -> Tensor:
        """[classes] float64: each class as a number, which is the class itself or else its rank."""
        return torch.tensor(class_levels(self.classes), device=self.device)

    @property
    def numbers(self) -> Tensor:
        """[ratings] float64: each rating as a number."""
        return self.value if self.classes is None else self.levels.index_select(0, self.value)

    def totals(self) -> Tensor:
        """[items]: how many ratings each item has."""
        return _sums(self.count, self.item, len(self))

    def votes(self) -> Tensor:
        """[items, classes]: how often each class was given to each item."""
        cell = self.item * self.class_count + self.value
        return _sums(self.count, cell, len(self) * self.class_count).view(len(self), -1)

    def mean(self) -> Tensor:
        """[items]: the plain mean of each item's ratings; NaN if it has none."""
        return _sums(self.count * self.numbers, self.item, len(self)) / self.totals()

    def arrays(self) -> list[np.ndarray]:
        """`item`, `annotator`, `value` and `count`, for NumPy. On the CPU they are no copies."""
        return [getattr(self, name).cpu().numpy() for name in VECTORS]

    def to_frame(self) -> pd.DataFrame:
        """A row per rating: `item`, `annotator` and `label`, or if anonymous `count` too."""
        item, annotator, value, count = self.arrays()
        label = value if self.classes is None else self.classes[value]
        if self.anonymous:
            columns = {"label": label, "count": count}
        else:
            columns = {"annotator": self.annotators[annotator], "label": label}
        return pd.DataFrame({"item": self.items[item], **columns})

    def _map(self, change: Callable[[Tensor], Tensor]) -> Ratings:
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in VECTORS}
        return replace(self, **changed)

    def _gather(self, positions: np.ndarray, items: pd.Index) -> Ratings:
        """New item k takes the ratings of item `positions[k]`, or none for -1."""
        owner, picked = self.item.new_tensor(np.array(self._owns[positions].nonzero()))
        return replace(self.where(picked), item=owner, items=items)

    @cached_property
    def _owns(self) -> sparse.csr_array:
        """[items + 1, ratings] bool, kept for the next batch. The extra, empty item serves -1."""
        count = len(self.item)
        cells = np.ones(count, bool), (self.item.cpu().numpy(), np.arange(count))
        return sparse.csr_array(cells, (len(self) + 1, count))


@dataclass(frozen=True)
class _Row:
    ratings: Ratings
    position: int


def ratings_by_trait(table: LongTable) -> dict[str, Ratings]:
    """Code what files hold. An error names the file and the trait."""
    if table.scale in OTHER_ANSWERS:
        raise InputError(
            f"{table.source} holds {OTHER_ANSWERS[table.scale]}, not ratings. Give them to "
            "aggregate, and use its consensus.csv."
        )
    traits = {}
    for trait, (rows, classes) in table.traits.items():
        where = table.source if trait == ONLY_TRAIT else f"{table.source}, {trait}"
        try:
            traits[trait] = Ratings.from_frame(
                rows,
                scale=table.scale,
                classes=classes,
                items=table.items,
                annotators=table.annotators,
            )
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        if traits[trait].class_count < 2:
            refuse_one_class(traits[trait], where)
    return traits


def refuse_one_class(ratings: Ratings, source: object) -> None:
    if not len(ratings.value):
        raise InputError(f"{source}: no rating is left. Check the label column.")
    value = ratings.value.min().item()
    if value == ratings.value.max():
        label = value if ratings.classes is None else ratings.classes[value]
        raise InputError(
            f"{source}: there is only one class: every label is {label}. "
            "Add items of another class, or check --label_column and --merge."
        )


def class_levels(classes: pd.Index | None) -> np.ndarray:
    """Classes that spell increasing numbers stand for those numbers; any others for their ranks."""
    if classes is None:
        return np.zeros(0)
    numbers = _as_numbers(classes)
    increasing = np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()
    return numbers if increasing else np.arange(len(classes), dtype=float)


def class_order(classes: Any) -> np.ndarray:
    """The positions that put `classes` in np.unique's order, as scikit-learn's scorers assume."""
    ranks, _ = pd.factorize(np.asarray(classes), sort=True)  # it also sorts numbers among words
    return ranks.argsort()


def may_be_row_numbers(ids: pd.Index) -> bool:
    return ids.name is None and pd.api.types.is_integer_dtype(ids)


def as_frame(y: Any) -> pd.DataFrame:
    """A long frame, with a `label` column; or a wide one, with a column per rater and its ids."""
    has_levels = isinstance(y, pd.Series | pd.DataFrame) and y.index.nlevels > 1
    if has_levels and names.among(map(str, y.index.names), names.ANNOTATOR):
        y = y.reset_index(name="label") if isinstance(y, pd.Series) else y.reset_index()
    if isinstance(y, pd.DataFrame):
        return _long_or_wide(y)
    if sparse.issparse(y):
        raise InputError(
            "y is sparse, so a 0 could be a label or no rating. Give a long DataFrame instead."
        )
    if y is None:
        raise InputError(
            f"This estimator requires y to be passed, but the target y is None. Give {_FORMS}."
        )
    if isinstance(y, Mapping):
        y = pd.Series(y).rename_axis("item")
    if isinstance(y, pd.Series | pd.Categorical):
        return pd.Series(y).to_frame(0)
    if isinstance(y, Tensor):
        y = y.numpy(force=True)
    try:
        # As objects, or numpy would spell a NaN among words as "nan".
        values = np.asarray(y, dtype=object if isinstance(y, Sequence) else None)
    except ValueError as error:
        raise InputError(f"y must be {_FORMS} ({error}).") from error
    if values.ndim not in (1, 2) or any(map(pd.api.types.is_list_like, values.flat[:1])):
        raise InputError(
            f"y must be {_FORMS}. In an array, give every item a cell per rater, NaN if not rated."
        )
    return pd.DataFrame(values).infer_objects()


def _long_or_wide(frame: pd.DataFrame) -> pd.DataFrame:
    roles = names.ITEM, names.ANNOTATOR, names.LABEL
    item, annotator, label = (names.find(list(map(str, frame)), usual) for usual in roles)
    if annotator is None and label is None:
        return _checked_wide(frame if item is None else frame.set_index(item))
    ids = frame.index if item is None else pd.Index(frame[item])
    one_each = annotator is None and "count" not in frame and (item is None or ids.is_unique)
    others = set(frame) - {item, label, "count"}
    # Without a column of raters, any other column could be that one under another name, or be a
    # rater itself.
    unclear = annotator is None and others and not (one_each and label == "label")
    if label is None or unclear or (not one_each and ids.name is None):
        raise InputError(
            f"The columns {listing(frame.columns)} are unclear. For a row per rating, name them "
            "item, annotator and label. For a column per rater, call none of them "
            f"{label or annotator}."
        )
    if one_each:
        return frame[label].set_axis(ids).to_frame(0)
    sources = {"label": label, "annotator": annotator, "count": "count"}
    columns = {role: frame[name].array for role, name in sources.items() if name in frame}
    return pd.DataFrame({"item": ids.array, **columns}, copy=False)


def _checked_wide(frame: pd.DataFrame) -> pd.DataFrame:
    """Refuse a column of ids or remarks, which would pass for a rater with classes of their own."""
    if frame.shape[1] < 2 or len(frame) < _MIN_TELLING_ROWS:
        return frame
    columns = [column for _, column in frame.items()]
    for column in columns:
        if pd.api.types.is_numeric_dtype(column):
            is_odd = column.dtype.kind == "i" and (np.diff(column) == 1).all()
        else:
            labels = column.dropna().unique()
            is_shared = any(other.isin(labels).any() for other in columns if other is not column)
            is_odd = np.isnan(_as_numbers(labels)).sum() > 1 and not is_shared
        if is_odd:
            raise InputError(
                f"The column {column.name} numbers the rows or shares no label with the others. "
                "If it is no rater, drop it, or name the columns: item, and for a row per rating, "
                "annotator and label. If it is one, pass y.to_numpy()."
            )
    return frame


def _melt(wide: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, pd.Index]]:
    """A row per cell, and the ids that its positions refer to. One column names no rater."""
    item, annotator = np.indices(wide.shape).reshape(2, -1)
    if wide.shape[1] == 1:
        return pd.DataFrame({"item": item, "label": wide.iloc[:, 0].array}), {"items": wide.index}
    cells = {"item": item, "annotator": annotator, "label": wide.to_numpy().ravel()}
    return pd.DataFrame(cells, copy=False), {"items": wide.index, "annotators": wide.columns}


def _number_ids(ids: pd.Series, known: pd.Index | None) -> tuple[np.ndarray, pd.Index]:
    """Each id's position among the distinct ones, and those; unless they are `known` already."""
    if known is not None:
        return ids.to_numpy(), known
    codes, distinct = _factorize(ids, sort=pd.api.types.is_numeric_dtype(ids))
    if (codes < 0).any():
        raise InputError(
            f"The {ids.name} is missing in rows {listing(ids.index[codes < 0])}. Fill or drop them."
        )
    if isinstance(distinct, pd.CategoricalIndex):
        distinct = pd.Index(distinct.to_numpy())
    # Without a name, numbers could pass for row numbers.
    is_unclear = ids.name == "item" and pd.api.types.is_numeric_dtype(distinct)
    return codes, distinct.rename("item") if is_unclear else distinct


def _number_labels(labels: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each label's position among the distinct ones (-1 for None, NaN or a blank), and those."""
    codes, distinct = _factorize(labels)
    observed = distinct.tolist()
    if blanks := [label for label in observed if isinstance(label, str) and not label.strip()]:
        return _number_labels(labels.mask(labels.isin(blanks)))
    return codes, pd.Index(observed)


def _factorize(values: pd.Series, sort: bool = False) -> tuple[np.ndarray, pd.Index]:
    """Small whole numbers are counted, not hashed, which saves a tenth of a large fit."""
    if values.dtype != np.int64 or not 0 <= values.min() <= values.max() <= len(values):
        return values.factorize(sort=sort)
    present = np.bincount(values) > 0
    return (present.cumsum(dtype=np.int32) - 1)[values], pd.Index(np.flatnonzero(present))


def _infer_scale(labels: pd.Index, codes: np.ndarray) -> Scale:
    """The scale of ratings whose `codes` are positions among the distinct `labels`."""
    numbers = _as_numbers(labels)
    fractional = numbers != numbers.round()
    if np.isnan(numbers).any() or (not fractional.any() and len(labels) <= MAX_INFERRED_CLASSES):
        return "nominal"
    if fractional[codes].mean() > 0.5:
        return "continuous"
    raise InputError(
        f"The labels are {len(labels)} different numbers ({listing(labels, 5)}), which could be "
        "classes or measurements. Say which with --scale nominal, ordinal or continuous (scale= "
        "in Python)."
    )


def _code_labels(
    observed: pd.Index, scale: Scale, declared: Sequence[Any] | None
) -> tuple[pd.Index | None, np.ndarray]:
    """The classes, and the `value` of each distinct label."""
    numbers = _as_numbers(observed)
    if scale == "continuous":
        if len(words := observed[~np.isfinite(numbers)]):
            raise InputError(f"A continuous scale needs numbers, not {listing(words)}.")
        return None, numbers
    if len(observed) > MAX_CLASSES:
        raise InputError(
            f"There are {len(observed):,} different labels, and the limit is {MAX_CLASSES:,} "
            "classes. Check the label column, or pass --scale continuous."
        )
    if declared is not None:
        classes = pd.Index(list(declared))
        if classes.has_duplicates:
            raise InputError(f"--classes names {listing(classes[classes.duplicated()])} twice.")
    elif not np.isnan(numbers).any():
        classes = observed[numbers.argsort(kind="stable")]
    elif scale == "ordinal":
        raise InputError(
            f"The order of the grades {listing(observed)} is unknown. List them from low to high "
            "in --classes."
        )
    else:
        classes = observed[observed.astype(str).argsort()]
    values = classes.get_indexer(observed)
    if (values < 0).any():
        raise InputError(
            f"The labels {listing(observed[values < 0])} are not among --classes "
            f"({listing(classes)}). Add them."
        )
    return classes, values


def _as_numbers(labels: pd.Index) -> np.ndarray:
    """float64, and NaN for a word."""
    if labels.dtype.kind not in "iuf":
        labels = pd.to_numeric(labels.astype(object), errors="coerce")
    return np.array(labels, float)


def _sums(values: Tensor, index: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).scatter_add_(0, index, values)


def _check_scale(scale: Any) -> None:
    if scale is not None:
        check_choice("scale", scale, names.without(get_args(Scale), OTHER_ANSWERS))
