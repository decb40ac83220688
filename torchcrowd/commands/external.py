"""`predict --labels` or `--gold`: score a trained model on an external test set."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.commands.scores import Scoring, Trial
from torchcrowd.data.copies import fingerprints
from torchcrowd.data.dataset import Dataset, ignoring, load_dataset
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import Labels, read_answers, read_labels
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn
from torchcrowd.data.sheets.spellings import TAG_CLASSES
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing
from torchcrowd.grading.baselines import CONSTANT, constant_prediction
from torchcrowd.grading.grader import Grader
from torchcrowd.grading.trained_on import RECORD, TrainedOn
from torchcrowd.options import subset
from torchcrowd.runs.context import Context, Outcome, TraitResults, write_traits
from torchcrowd.runs.schema import PredictConfig


@dataclass(frozen=True)
class ExternalTest:
    """The `rated` items, which are the `rows` of those that are predicted, and their `gold` by
    trait.
    """

    grader: Grader
    rated: Dataset
    rows: np.ndarray
    gold: dict[str, np.ndarray]
    trained_on: TrainedOn | None
    config: PredictConfig
    context: Context

    @classmethod
    def read(
        cls, grader: Grader, predicted: Dataset, config: PredictConfig, context: Context
    ) -> Self:
        options = grader.extraction.reading(subset(config, DatasetOptions), has_frame=False)
        parts = {} if config.by is None else {"by": config.by}
        traits = _scored_traits(grader, options)
        if options.labels is None:
            labels = _gold_as_labels(Path(config.gold or ""), grader, traits, options)
            # As in `train`, gold may answer other items too.
            options = replace(options, skip_missing=True)
        else:
            labels = _labels_on_scale(
                options.labels, grader, traits, ignoring(options, parts.values())
            )

        def join(group: str | None) -> Dataset:
            grouped = replace(options, group=group)
            return load_dataset(
                grouped, labelled=False, columns=grader.extraction.given, labels=labels, parts=parts
            )

        trained_on = TrainedOn.read(Path(config.run or ""))
        inherited = (
            trained_on.group_flag if trained_on and trained_on.group_flag != "none" else None
        )
        try:
            rated = join(config.group or inherited)
        except InputError:  # the training's column or pattern need not fit these items
            rated = join(config.group)
        for note in rated.notes:
            context.say(note)
        gold = {}
        if config.gold is not None:
            for trait, ratings in rated.traits.items():
                gold[trait] = read_answers(
                    config.gold, ratings, trait, options, context.say
                ).numpy()
        return cls(
            grader, rated, _rows_among(rated, predicted, options), gold, trained_on, config, context
        )

    def score(self, table: pd.DataFrame) -> Outcome:
        """`table` has the features of all the predicted items."""
        rated = self.rated
        table = table.iloc[self.rows].set_axis(rated.items)
        new = np.flatnonzero(~self._was_trained_on(table))
        forecasts = self.grader.blend.forecast(table.iloc[new])
        scoring = Scoring("test set", self.config.by, self.context)
        design = "They are an external test set" + (
            ", and none was trained on." if self.trained_on else "."
        )
        results = {}
        for trait, all_ratings in rated.traits.items():
            ratings = all_ratings[new]
            if not len(ratings.value):
                raise InputError(
                    f"No test item has a label for {trait}. Choose the others with --traits."
                )
            constant = replace(constant_prediction(ratings, ratings), log_likelihood=None)
            trial = Trial(
                prediction=forecasts[trait],
                baselines={CONSTANT: constant},
                ratings=ratings,
                gold=self.gold[trait][new] if trait in self.gold else None,
                groups=None if rated.groups is None else rated.groups[new],
                subsets=rated.parts["by"][new] if "by" in rated.parts else None,
                median=self.grader.median,
                from_clusters=rated.from_clusters,
            )
            results[trait] = found = TraitResults(tables={"held_out.csv": trial.to_frame()})
            scoring.add(found, trait, trial, design)
        scoring.save()
        return write_traits(results, "", self.context.folder)

    def _was_trained_on(self, table: pd.DataFrame) -> np.ndarray:
        """[items] bool: the training items, their copies, and the other items of their groups."""
        if self.trained_on is None:
            self.context.warn(
                f"The model has no {RECORD} beside it, so check yourself that no test item "
                "trained it."
            )
            return np.zeros(len(table), bool)
        seen = self.trained_on.copies(table, fingerprints(self.rated))
        facts = []
        if seen.any():
            facts.append(
                f"{seen.sum():,} test items, or copies of them, were trained on "
                f"({listing(table.index[seen], 5)})."
            )
        # Cut recordings are groups even then.
        if self.rated.groups is not None and self.config.group != "none":
            groups = pd.Index(self.rated.groups)
            related = groups.isin([*self.trained_on.groups, *groups[seen]]) & ~seen
            if related.any():
                facts.append(
                    f"{related.sum():,} test items are of groups that were trained on "
                    f"({listing(groups[related].unique(), 5)}); rename groups that only share a "
                    "name, or pass --group none if that is the design."
                )
            seen |= related
        if seen.all():
            raise InputError(
                " ".join(
                    [*facts, "That leaves nothing to score. Give new items, or score with `train`."]
                )
            )
        if facts:
            self.context.warn(" ".join([*facts, f"Only the other {(~seen).sum():,} are scored."]))
        return seen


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
        classes = [str(name) for name in grader.classes[trait] or []]
        if options.scale not in (None, grader.scales[trait]) or options.classes not in (
            None,
            classes,
        ):
            raise InputError(
                "The scale and classes are those of the model. Drop --scale and --classes."
            )
    return traits


def _labels_on_scale(
    path: Path | list[Path], grader: Grader, traits: list[str], options: DatasetOptions
) -> Labels:
    """Coded as the model's classes are, although a test set may lack some of them."""
    found = {}
    for trait in traits:
        classes = grader.classes[trait]
        named = None if trait == ONLY_TRAIT or options.label_column else [trait]
        own = replace(
            options,
            traits=named,
            scale=grader.scales[trait],
            classes=classes and list(map(str, classes)),
        )
        if options.ticks and named:
            own = replace(own, traits=None, classes=named)
        try:
            found[trait] = read_labels(path, own, keep_columns=True)
        except InputError as error:
            remedy = "--ticks true" if named and classes == TAG_CLASSES else "--merge or --missing"
            hint = (
                "\n"
                f"The model's classes are {listing(classes or [])}, and none can be added. Repeat "
                f"any {remedy} that it was trained with; --merge can count another label as one "
                "of them."
            )
            raise InputError(f"{error}{hint * bool(classes)}") from error
        if len(found[trait].traits) > 1:
            raise InputError(
                f"{options.labels_name} rates several traits, and the model has one. Keep only "
                "its rows."
            )
    items = pd.Index(
        np.concatenate([labels.items for labels in found.values()]), dtype="str", name="item"
    ).unique()
    ratings = {
        trait: next(iter(labels.traits.values())).reindex(items) for trait, labels in found.items()
    }
    notes = [note for labels in found.values() for note in labels.notes]
    return Labels(
        ratings, notes, [column for labels in found.values() for column in labels.columns]
    )


def _gold_as_labels(
    path: Path, grader: Grader, traits: list[str], options: DatasetOptions
) -> Labels:
    """One rating an item, so that gold is joined, grouped and given a baseline as labels are."""
    table = open_table(path, options)
    items = pd.Index(table.ids[table.ids != ""].unique(), name="item")
    rows = np.arange(len(items))
    found = {}
    for trait in traits:
        classes, scale = grader.classes[trait], grader.scales[trait]
        stand_in = [classes[0] if classes else 0.0]
        coded = Ratings.from_codes(
            rows[:1], None, stand_in, items, None, scale=scale, classes=classes
        )
        blank = coded.where(coded.item < 0)  # the model's scale, with no rating
        answers = read_answers(path, blank, trait, options).numpy()
        labels = (
            answers
            if classes is None
            else pd.Series(classes, dtype=object).reindex(answers).to_numpy()
        )
        found[trait] = Ratings.from_codes(
            rows, None, labels, items, None, scale=scale, classes=classes
        )
    return Labels(found, [], [RatingColumn(table, ONLY_TRAIT)])


def _rows_among(rated: Dataset, predicted: Dataset, options: DatasetOptions) -> np.ndarray:
    """[rated items]: their positions among the predicted ones, whose ids may be spelt otherwise."""
    if options.clip_seconds is None:
        return match_ids(rated.items, predicted.items, options, options.audio or options.features)
    rows = {replace(clip, item=""): row for row, clip in enumerate(predicted.clips or [])}
    return np.array([rows[replace(clip, item="")] for clip in rated.clips or []])
