"""Scoring a trained model on an external test set, as `predict --labels` or `--gold` does."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import Labels, read_answers, read_labels
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn
from torchcrowd.data.sheets.spellings import TAG_CLASSES
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, Say, listing
from torchcrowd.grading.grader import Grader
from torchcrowd.grading.leakage import TRAINED_ON, TrainedOn
from torchcrowd.grading.scores import CONSTANT, Evaluation, constant_prediction


@dataclass(frozen=True)
class ExternalTest:
    """The `rated` items, their `gold` by trait, and the `options` that they were read with."""

    grader: Grader
    rated: Dataset
    gold: dict[str, np.ndarray]
    trained_on: TrainedOn | None
    options: DatasetOptions

    @classmethod
    def read(
        cls,
        grader: Grader,
        run: Path,
        options: DatasetOptions,
        gold: Path | None,
        by: str | None,
        say: Say,
    ) -> Self:
        """`run` is the folder that `grader` was loaded from."""
        options = grader.extraction.reading(options)
        traits = _scored_traits(grader, options)
        if gold and not options.labels:
            labels = _gold_as_labels(gold, grader, traits, options.of_units)
            options = replace(options, skip_missing=True)  # as in `train`, gold may answer others
        else:
            labels = _labels_on_scale(grader, traits, options.of_units, by)

        trained_on = TrainedOn.read(run)
        rated = None
        if trained_on and trained_on.group_flag != "none" and not options.group:
            with suppress(InputError):  # the training's column or pattern need not fit these items
                rated = grader.read(
                    replace(options, group=trained_on.group_flag), by=by, labels=labels
                )
        rated = rated or grader.read(options, by=by, labels=labels)
        for note in rated.notes:
            say(note)
        return cls(grader, rated, rated.read_answers(gold, options, say), trained_on, options)

    def evaluate(self, predicted: Dataset, table: pd.DataFrame, warn: Say) -> dict[str, Evaluation]:
        """By trait, on the items not trained on. `table` has the features of the `predicted`."""
        rated, options = self.rated, self.options
        # The two may spell their ids differently.
        if options.clip_seconds is None:
            rows = match_ids(
                rated.items, predicted.items, options, options.audio or options.features
            )
        else:
            row_of = {replace(clip, item=""): row for row, clip in enumerate(predicted.clips)}
            rows = np.array([row_of[replace(clip, item="")] for clip in rated.clips])
        table = table.iloc[rows].set_axis(rated.items)

        if self.trained_on:
            is_new = self.trained_on.unseen(table, rated, options.group != "none", warn)
        else:
            is_new = np.ones(len(table), bool)
            warn(
                f"The model has no {TRAINED_ON} beside it, so check yourself that no test item "
                "trained it."
            )
        forecasts = self.grader.forecast(table[is_new])
        evaluations = {}
        for trait, ratings in rated[is_new].traits.items():
            if not len(ratings.value):
                raise InputError(
                    f"No test item has a label for {trait}. Choose the others with --traits."
                )
            constant = replace(constant_prediction(ratings, ratings), log_likelihood=None)
            evaluations[trait] = Evaluation.of(
                forecasts[trait], {CONSTANT: constant}, rated, trait, self.gold, is_new
            )
        return evaluations


def _scored_traits(grader: Grader, options: DatasetOptions) -> list[str]:
    traits = options.traits or list(grader.scales)
    if unknown := [trait for trait in traits if trait not in grader.scales]:
        raise InputError(
            f"The model has no trait {listing(unknown)}, only {listing(grader.scales)}. Correct "
            "--traits; --label_column names the column of a single trait."
        )
    if options.label_column and len(traits) > 1:
        raise InputError(
            f"--label_column holds one trait. Say which of {listing(traits)} with --traits."
        )
    for trait in traits:
        classes = list(map(str, grader.classes[trait] or []))
        same_scale = options.scale in (None, grader.scales[trait])
        if not same_scale or options.classes not in (None, classes):
            raise InputError(
                "The scale and classes are those of the model. Drop --scale and --classes."
            )
    return traits


def _labels_on_scale(
    grader: Grader, traits: list[str], options: DatasetOptions, by: str | None
) -> Labels:
    """Coded as the model's classes are, although a test set may lack some of them."""
    by_trait, notes, columns = {}, [], []
    for trait in traits:
        classes = grader.classes[trait]
        named = None if trait == ONLY_TRAIT or options.label_column else [trait]
        names = classes and list(map(str, classes))
        reading = replace(options, traits=named, scale=grader.scales[trait], classes=names)
        if options.ticks and named:
            reading = replace(reading, traits=None, classes=named)
        try:
            labels = read_labels(options.labels or [], reading, [options.group, by])
        except InputError as error:
            if not classes:
                raise
            remedy = "--ticks true" if named and classes == TAG_CLASSES else "--merge or --missing"
            raise InputError(
                f"{error}\nThe model's classes are {listing(classes)}, and none can be added. "
                f"Repeat any {remedy} that it was trained with; --merge can count another label as "
                "one of them."
            ) from error
        if len(labels.traits) > 1:
            raise InputError(
                f"{options.labels_name} rates several traits, and the model has one. Keep only "
                "its rows."
            )
        (by_trait[trait],) = labels.traits.values()
        notes += labels.notes
        columns += labels.columns
    ids = np.concatenate([ratings.items for ratings in by_trait.values()])
    items = pd.Index(ids, dtype="str", name="item").unique()
    return Labels({trait: by_trait[trait].reindex(items) for trait in traits}, notes, columns)


def _gold_as_labels(
    path: Path, grader: Grader, traits: list[str], options: DatasetOptions
) -> Labels:
    """One rating an item, so that gold is joined, grouped and given a baseline as labels are."""
    table = open_table(path, options)
    items = pd.Index(table.ids[table.ids != ""].unique(), name="item")
    by_trait = {}
    for trait in traits:
        classes, scale = grader.classes[trait], grader.scales[trait]
        code = partial(Ratings.from_frame, scale=scale, classes=classes, items=items)
        stand_in = code(pd.DataFrame({"item": [0], "label": [classes[0] if classes else 0.0]}))
        blank = stand_in.where(stand_in.item < 0)  # the model's scale, with no rating
        labels = read_answers(path, blank, trait, options).numpy()
        if classes:
            labels = pd.Series(classes, dtype=object).reindex(labels).to_numpy()
        by_trait[trait] = code(pd.DataFrame({"item": range(len(items)), "label": labels}))
    return Labels(by_trait, [], [RatingColumn(table, ONLY_TRAIT)])
