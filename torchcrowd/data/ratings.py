"""Sparse ratings: the item, the annotator and the label of each, as three vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from torchcrowd.data.options import LabelOptions, Scale
from torchcrowd.data.paths import find_ids, refuse_no_overlap
from torchcrowd.data.sheets import coding
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.sheets.responses import Responses, read_responses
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
        item, items = coding.number_ids(frame["item"])
        if pd.api.types.is_numeric_dtype(items):
            items = items.rename("item")  # or they could pass for row numbers
        if "annotator" not in frame:
            count = frame["count"].to_numpy(np.float64) if "count" in frame else None
            return cls.from_codes(
                item, None, frame["label"], items, None, count=count, scale=scale, classes=classes
            )
        annotator, annotators = coding.number_ids(frame["annotator"])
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
        code, observed = coding.number_labels(labels)
        rated = code >= 0 if count is None else (code >= 0) & (count > 0)
        rows = slice(None) if rated.all() else rated
        code = code[rows]
        if not len(code):
            raise InputError("There are no ratings: every label is missing.")
        scale = scale or ("nominal" if classes is not None else coding.infer_scale(observed, code))
        names, value = coding.code_labels(observed, scale, classes)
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
        frame = coding.as_frame(y)
        build = cls.from_frame if "label" in frame else cls._from_wide
        try:
            return build(frame, scale=scale, classes=classes)
        except coding.UnclearScaleError:
            nominal = build(frame, scale="nominal")
            if as_classes and (coding.as_numbers(nominal.classes) % 1 == 0).all():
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
        names, value = coding.code_labels(observed, scale, None)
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
        else coding.as_numbers(classes)
    )
    increasing = np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()
    return numbers if increasing else np.arange(len(classes), dtype=np.float64)


def _check_scale(scale: Any) -> None:
    if scale is not None:
        check_choice("scale", scale, get_args(Scale))
