"""How often the audit's 95% intervals cover the truth, and whether planted raters are named, on
simulated crowds.

Usage: scripts/study rater_intervals
"""

import numpy as np
import pandas as pd

from torchcrowd import DawidSkene, simulate_ratings

# Items, raters, raters per item, and how many crowds are simulated.
DESIGNS = {"4 raters, 150 items": (150, 4, 4, 50), "40 raters, 5 an item": (600, 40, 5, 8)}


def covers(table, name, truth):
    return ((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"])).to_numpy()


def class_coverage(rng, items, raters, per_item, classes):
    accuracy = rng.uniform(0.6, 0.9, raters)
    truth, seed = rng.integers(classes, size=items), rng.integers(2**31)
    ratings = simulate_ratings(truth, accuracy=accuracy, per_item=per_item, retest=0.1, seed=seed)
    table = DawidSkene().fit(ratings).audit().annotators
    names = ["accuracy", "sensitivity", "specificity"] if classes == 2 else ["accuracy"]
    return {f"{name}, {classes} classes": covers(table, name, accuracy) for name in names}


def number_coverage(rng, items, raters, per_item):
    """Only differences between biases can be known, so the true biases average 0."""
    noise, bias = rng.uniform(0.4, 1.2, raters), rng.normal(0, 0.4, raters)
    bias -= bias.mean()
    truth, seed = rng.normal(size=items), rng.integers(2**31)
    ratings = simulate_ratings(
        truth, noise=noise, bias=bias, per_item=per_item, retest=0.1, seed=seed
    )
    table = DawidSkene().fit(ratings).audit().annotators
    return {"noise": covers(table, "noise", noise), "bias": covers(table, "bias", bias)}


def coverage(rng, items, raters, per_item, crowds):
    design = (rng, items, raters, per_item)
    runs = [
        class_coverage(*design, 2) | class_coverage(*design, 4) | number_coverage(*design)
        for _ in range(crowds)
    ]
    return {name: np.mean([run[name] for run in runs]) for name in runs[0]}


def planted_verdicts(rng, classes, raters=20, items=400):
    """Each rater gives about 100 ratings.

    Two answer at random, and two swap the first two classes.
    """
    accuracy = rng.uniform(0.65, 0.9, raters)[:, None, None]
    confusion = np.where(np.eye(classes, dtype=bool), accuracy, (1 - accuracy) / (classes - 1))
    confusion[:2] = 1 / classes
    confusion[2:4, [0, 1]] = confusion[2:4, [1, 0]]
    ratings = simulate_ratings(
        rng.integers(classes, size=items), confusion=confusion, per_item=5, seed=rng.integers(2**31)
    )
    planted = ["spammer"] * 2 + ["swapper"] * 2 + ["honest"] * (raters - 4)
    return DawidSkene().fit(ratings).audit().annotators.assign(planted=planted, classes=classes)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print(pd.DataFrame({name: coverage(rng, *design) for name, design in DESIGNS.items()}).round(3))
    found = pd.concat(
        [planted_verdicts(rng, classes) for classes in (2, 4) for _ in range(25)], ignore_index=True
    )
    print(pd.crosstab([found.classes, found.planted], found.verdict).to_string())
