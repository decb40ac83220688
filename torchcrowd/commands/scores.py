"""The scores of `train` and `predict`: beside the baselines and one rater, by subset, and between a
sweep's runs.
"""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.groups import by_file_name
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.metrics import (
    Jackknife,
    Reference,
    Scores,
    beside_one_rater,
    jackknife_prediction,
)
from torchcrowd.evaluation.prediction import Prediction, of_trait, stack_traits
from torchcrowd.grading.baselines import CONSTANT, CONTROL, METADATA
from torchcrowd.grading.validation import MODEL
from torchcrowd.report import training as pages
from torchcrowd.report.page import Section
from torchcrowd.runs.context import Context, TraitResults

JACKKNIFE = "jackknife.safetensors"  # what a sweep needs to pair its runs
DIFFERENCES = "differences.csv"
CLUSTERS = "the clusters' names"
CLUSTER_CAVEAT = (
    "The labels were given to clusters of similar sounds, not to each sound. So the scores show "
    "how well the model reproduces the clustering; its agreement with an expert may be far lower."
)
# A constant cannot rank items; whatever it scored on these would be an artefact of the folds.
RANKING_METRICS = ("auc", "correlation")
# Warn when the files' metadata give this share of the model's gain over a constant.
SUSPICIOUS_SHARE = 0.5
MAX_RUNS_PAIRED = 20  # with more, each is compared with the first only


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One trait's predictions for items that the model has not learnt from, and all that scores
    them. Arrays are [items]; `subsets` holds the values of --by. `median` is as in
    `Prediction.labels`, and `from_clusters` as in `Dataset`.
    """

    prediction: Prediction
    baselines: dict[str, Prediction]
    ratings: Ratings
    gold: np.ndarray | None
    groups: np.ndarray | None
    subsets: np.ndarray | None
    median: bool = True
    from_clusters: bool = False

    @cached_property
    def reference(self) -> Reference:
        if self.gold is not None:
            return Reference.of_gold(self.gold, self.ratings)
        reference = Reference.of_raters(self.ratings)
        return replace(reference, name=CLUSTERS) if self.from_clusters else reference

    @cached_property
    def rating_counts(self) -> np.ndarray:
        return self.ratings.totals().numpy()

    @property
    def digest(self) -> str:
        """Equal for two trials whose scores can be paired."""
        groups = None if self.groups is None else pd.factorize(self.groups)[0]
        columns = {"item": self.ratings.items, "group": groups, "ratings": self.rating_counts}
        columns |= {"label": self.reference.labels, "number": self.reference.numbers}
        rows = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()
        return hashlib.sha256(rows.tobytes() + str(self.ratings.class_count).encode()).hexdigest()

    def jackknife(self, name: str = MODEL, rows: Any = slice(None)) -> Jackknife:
        """Of the model or a baseline, on the items in `rows`."""
        prediction = self.prediction if name == MODEL else self.baselines[name]
        found = jackknife_prediction(
            prediction[rows],
            self.reference[rows],
            rating_counts=self.rating_counts[rows],
            groups=None if self.groups is None else self.groups[rows],
            median=self.median and name != CONSTANT,
            auc=name != CONSTANT,
        )
        return found.without(*RANKING_METRICS) if name == CONSTANT else found

    def to_frame(self, **columns: np.ndarray) -> pd.DataFrame:
        """The model's predictions, these `columns`, the group, the reference, and the baselines'
        predictions.
        """
        items, classes = self.ratings.items, self.ratings.classes
        frame = self.prediction.to_frame(items, classes, self.median).assign(**columns)
        if self.groups is not None:
            frame["group"] = self.groups
        reference = self.reference
        if classes is None or reference.labels is None:
            frame["reference"] = reference.numbers
        else:
            positions = np.nan_to_num(reference.labels, nan=-1).astype(int)
            frame["reference"] = np.array([*classes, None], object)[positions]
            if reference.numbers is not None:
                frame["reference_mean"] = reference.numbers
        parts = [frame]
        for name, prediction in self.baselines.items():
            shown = "^(label|expected)$" + "|^p_" * (name == CONTROL)
            baseline = prediction.to_frame(items, classes, name != CONSTANT)
            parts.append(baseline.filter(regex=shown).add_prefix(f"{name}_"))
        return pd.concat(parts, axis=1)


@dataclass
class Scoring:
    """Scores a run's traits.

    `heading` says what the items are, and `by` is the column of subsets.
    """

    heading: str
    by: str | None
    context: Context
    paired: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, found: TraitResults, trait: str, trial: Trial, design: str) -> None:
        """`design` tells how the items were kept from the model."""
        reference, ratings = trial.reference, trial.ratings
        samples = {name: trial.jackknife(name) for name in (MODEL, *trial.baselines)}
        scores = {name: jackknife.scores() for name, jackknife in samples.items()}
        method = pages.describe_scoring(reference, trial.groups, design)
        self.context.say(of_trait(trait, method))
        heading = self.heading
        if reference.name == CLUSTERS:
            remedy = "To measure that, label a random sample one by one, and pass it as --gold."
            self.context.warn(f"{CLUSTER_CAVEAT} {remedy}")
            method = f"{method} {CLUSTER_CAVEAT}"
            heading = "agreement with clusters"
        if _metadata_predicts(scores):
            target = "the label" if trait == ONLY_TRAIT else trait
            self.context.warn(
                f"Duration, sample rate and folder alone predict much of {target}. Unless they "
                "are meant to, the model may have learnt how or where the classes were recorded."
            )
        found.metrics |= {"scored_against": reference.name, "method": method, "scores": scores}
        found.headline |= {metric: estimate["value"] for metric, estimate in scores[MODEL].items()}
        found.summary = pages.score_table(scores, ratings, heading)
        section = pages.result_section(
            found.summary, method, trial.prediction, reference, ratings, trial.median
        )
        found.sections.append(section)
        if not reference.known.any():
            return
        self._add_comparisons(found, trait, trial, samples)
        if self.by is not None:
            _add_subsets(found, trial, self.by)
        self.paired[trait] = {"digest": trial.digest, "jackknife": asdict(samples[MODEL])}

    def save(self) -> None:
        if self.paired:
            save_bundle(self.paired, self.context.folder / JACKKNIFE)

    def _add_comparisons(
        self, found: TraitResults, trait: str, trial: Trial, samples: dict[str, Jackknife]
    ) -> None:
        differences = {name: samples[MODEL].minus(samples[name]) for name in trial.baselines}
        found.metrics["differences"] = differences
        self.context.say(of_trait(trait, pages.describe_differences(differences, trial.ratings)))
        rows = [
            row
            for name, gaps in differences.items()
            for row in _difference_rows(gaps, against=name)
        ]

        gold = None if trial.gold is None else trial.reference
        against = "the other raters" if gold is None else "gold"
        ceiling = None
        if (
            pair := beside_one_rater(
                trial.prediction, trial.ratings, gold, trial.groups, trial.median
            )
        ) is not None:
            rater, model = pair
            ceiling = {
                "rater": rater.scores(),
                MODEL: model.scores(),
                "difference": model.minus(rater),
            }
            found.metrics["ceiling"] = ceiling
            self.context.say(of_trait(trait, pages.describe_ceiling(ceiling, against)))
            rows += _difference_rows(ceiling["difference"], against="rater")
        found.tables[DIFFERENCES] = pd.DataFrame(rows)
        found.sections.append(
            pages.comparison_section(differences, ceiling, against, trial.ratings)
        )


def compare_runs(runs: list[str], context: Context) -> list[Section]:
    """Write the paired differences between a sweep's runs, which are subfolders, wherever they
    score the same thing.
    """
    comparable: dict[tuple[str, str], dict[str, Jackknife]] = {}
    for run in runs:
        if (path := context.folder / run / JACKKNIFE).is_file():
            for trait, stored in load_bundle(path).items():
                comparable.setdefault((trait, stored["digest"]), {})[run] = Jackknife(
                    **stored["jackknife"]
                )
    differences: dict[tuple[str, str], dict[str, Scores]] = {}
    rows: dict[str, list[dict[str, Any]]] = {}
    for (trait, _), samples in comparable.items():
        first, *rest = samples
        pairs = (
            combinations(samples, 2)
            if len(samples) <= MAX_RUNS_PAIRED
            else [(first, run) for run in rest]
        )
        for earlier, later in pairs:
            gaps = samples[later].minus(samples[earlier])
            differences.setdefault((later, earlier), {})[trait] = gaps
            rows.setdefault(trait, []).extend(_difference_rows(gaps, run=later, against=earlier))
    if len(comparable) > len({trait for trait, _ in comparable}):
        context.say(
            "Some runs differ in their items, groups or answers. Only those that share all three "
            "are paired."
        )
    if not differences:
        return []
    tables = {trait: pd.DataFrame(found) for trait, found in rows.items()}
    write_table(stack_traits(tables), context.folder / DIFFERENCES)
    return [pages.sweep_section(differences)]


def _add_subsets(found: TraitResults, trial: Trial, column: str) -> None:
    known = np.flatnonzero(trial.reference.known)
    members = pd.Series(known).groupby(np.asarray(trial.subsets)[known]).indices
    names = pd.Series(list(members))
    # 2 before 10.
    in_order = names[pd.to_numeric(names, errors="coerce").sort_values(kind="stable").index]
    subsets, rows = {}, []
    for name in in_order:
        items = known[members[name]]
        subsets[name] = trial.jackknife(rows=items).scores()
        row: dict[str, float] = {"items": len(items)}
        if trial.groups is not None:
            row["groups"] = len(set(trial.groups[items]))
        for metric, score in subsets[name].items():
            row |= {
                metric: score["value"],
                f"{metric}_low": score["low"],
                f"{metric}_high": score["high"],
            }
        rows.append(row)
    table = pd.DataFrame(rows)
    table.insert(0, f"by_{column}" if column in (*table, "trait") else column, list(subsets))
    found.tables[by_file_name(column)] = table
    found.sections.append(pages.subset_section(column, subsets, list(table["items"])))


def _difference_rows(gaps: Scores, **names: str) -> list[dict[str, Any]]:
    return [
        names
        | {"metric": metric, "difference": gap["value"], "low": gap["low"], "high": gap["high"]}
        for metric, gap in gaps.items()
    ]


def _metadata_predicts(scores: dict[str, Scores]) -> bool:
    if not (metadata := scores.get(METADATA)):
        return False
    above_chance = (
        metadata["auc"]["low"] > 0.5 if metadata.get("auc") else metadata["correlation"]["low"] > 0
    )
    constant = scores[CONSTANT]["log_likelihood"]["value"]
    metadata_gain = metadata["log_likelihood"]["value"] - constant
    model_gain = scores[MODEL]["log_likelihood"]["value"] - constant
    is_suspicious = metadata_gain > SUSPICIOUS_SHARE * max(model_gain, 0)
    # A model also gains likelihood by knowing the raters' biases, which would hide it.
    if "correlation" in metadata:
        metadata_r, model_r = (
            max(scores[name]["correlation"]["value"], 0) for name in (METADATA, MODEL)
        )
        is_suspicious |= metadata_r**2 > SUSPICIOUS_SHARE * model_r**2
    return above_chance and is_suspicious
