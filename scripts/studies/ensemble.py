"""Cross-validate `--model ensemble`, `lda` and `klr` on the same features and folds.

Usage: scripts/study ensemble [SET ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.harness import data_set

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.features.options import FeatureOptions
from torchcrowd.grading.auto import Learner
from torchcrowd.grading.extraction import plan_features
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.preprocess import Examples
from torchcrowd.parallel import Runtime

MODELS = ("lda", "klr", "ensemble")
FOLDS, SEED = 5, 1
CLASSES, ITEMS = 12, 600  # that are taken of a large set of spans


def measured(sets: list[str] | None = None, **options: object) -> Examples:
    dataset = load_dataset(DatasetOptions(**options, skip_missing=True), labelled=True)
    extraction, _ = plan_features(dataset, FeatureOptions(sets=sets), None, ModelOptions())
    return extraction.examples(dataset, Runtime(device="cpu"))


def spans(
    name: str, file: str = "manifest.csv", label: str = "label", sets: str = "mfcc"
) -> Examples:
    """A random few spans of the commonest classes."""
    folder = data_set(name)
    table = pd.read_csv(folder / file).rename(columns={label: "label"})
    if "path" not in table:
        table = table.merge(pd.read_csv(folder / "manifest.csv"), on="item")
    table = table[table.label.isin(table.label.value_counts(sort=True).index[:CLASSES])]
    table = table.sample(min(ITEMS, len(table)), random_state=0).sort_index()
    table["path"] = [folder / path for path in table.path]
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "spans.csv")
        table[["path", "start", "end", "label", "group"]].to_csv(manifest, index_label="item")
        return measured([sets], audio=manifest)


def ravdess(actors: int) -> Examples:
    examples = measured(["emobase"], audio=data_set("ravdess") / "manifest.csv")
    return examples[np.flatnonzero(np.isin(examples.groups, np.unique(examples.groups)[:actors]))]


def table(name: str, features: str, labels: str) -> Examples:
    return measured(features=data_set(name) / features, labels=data_set(name) / labels)


def grades(name: str, audio: str, sets: list[str]) -> Examples:
    folder = data_set(name)
    return measured(sets, audio=folder / audio, labels=folder / "ratings.csv", scale="ordinal")


SETS = {
    "ravdess": lambda: ravdess(24),
    "ravdess_8": lambda: ravdess(8),
    "faces": lambda: table("ravdess", "face.csv", "manifest.csv"),
    "strings": lambda: table("strings", "features.csv", "labels.csv"),
    "music": lambda: table("music", "train.csv", "ratings.csv"),
    "pvqd": lambda: grades("pvqd", "audio", ["voice", "mfcc"]),
    "soundscape": lambda: spans("soundscape"),
    "hermit": lambda: spans("hermit"),
    "bats": lambda: spans("bats"),
    # These chose nothing.
    "an4": lambda: spans("an4", "words.csv", "word"),
    "an4_wide": lambda: spans("an4", "words.csv", "word", "emobase"),
    "mboshi": lambda: spans("mboshi", "phones.csv", "phone"),
    "finch": lambda: spans("finch"),
    "speechocean": lambda: grades("speechocean", "manifest.csv", ["mfcc"]),
}


def cross_validate(examples: Examples, model: str) -> dict[str, float]:
    """Accuracy is the share of an item's ratings that the held-out label matches."""
    votes = examples.leading.votes().numpy()
    fold = assign_folds(examples.leading, FOLDS, examples.groups, SEED, at_most=True)
    learner = Learner(ModelOptions(model=model), [tuple(examples.sets)], "cpu", SEED)
    labels = np.empty(len(examples), dtype=int)
    started = time.process_time()
    for number in np.unique(fold):
        fitted = learner.fit(examples[np.flatnonzero(fold != number)])
        (prediction,) = fitted.forecast(examples.table[fold == number]).values()
        labels[fold == number] = prediction.labels()
    right = votes[np.arange(len(labels)), labels] / votes.sum(1)
    return {"accuracy": right.mean(), "CPU seconds": time.process_time() - started}


if __name__ == "__main__":
    scores = {}
    for name in sys.argv[1:] or SETS:
        examples = SETS[name]()
        by_model = {model: cross_validate(examples, model) for model in MODELS}
        scores[name] = pd.DataFrame(by_model).stack()
        print(name, examples.table.shape, scores[name].round(3).tolist(), flush=True)
    summary = pd.DataFrame(scores).T
    summary.loc["mean"] = summary.mean()
    print(summary.round(3).to_string())
