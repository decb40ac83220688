"""How often the 95% intervals of `train` and `predict` hold the truth, in simulated studies.

Usage: scripts/study score_intervals [REPEATS]

Groups differ in size, in severity, in the model's offset and in its noise. The truth is the score
of 100,000 items.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import ndtr

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation import metrics
from torchcrowd.evaluation.metrics import Reference
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.scores import Evaluation

CUTS = np.array([-0.8, 0.0, 0.8])
GRADES = pd.RangeIndex(4)
RATER_BIAS = np.array([-0.2, 0.0, 0.2])
# The number of groups and their mean size. A size of 1 means independent items.
DESIGNS = [(5, 30), (10, 15), (40, 6), (100, 1)]


def simulate(rng, groups, size):
    sizes = (
        np.ones(groups, int) if size == 1 else 1 + rng.poisson(rng.gamma(4, (size - 1) / 4, groups))
    )
    group = np.repeat(np.arange(groups), sizes)
    count = len(group)
    truth = rng.normal(0, 0.5, groups)[group] + rng.normal(0, 0.87, count)
    grades = np.searchsorted(CUTS, truth[:, None] + RATER_BIAS + rng.normal(0, 0.5, (count, 3)))
    ratings = Ratings.coerce(grades, scale="ordinal", classes=list(GRADES))

    def forecast(mean):
        chances = np.diff(ndtr((CUTS - 0.7 * mean[:, None]) / 0.7), prepend=0, append=1).clip(1e-9)
        log_likelihood = np.log(np.take_along_axis(chances, grades, 1)).sum(1)
        return Prediction.of_classes(chances, GRADES, "ordinal", log_likelihood)

    heard = (
        truth
        + rng.normal(0, 0.25, groups)[group]
        + rng.normal(0, 0.5, count) * rng.lognormal(0, 0.2, groups)[group]
    )
    worse = heard + rng.normal(0, 0.2, groups)[group] + rng.normal(0, 0.4, count)
    return Evaluation(
        prediction=forecast(heard),
        baselines={"control": forecast(worse)},
        ratings=ratings,
        reference=Reference.of_raters(ratings),
        groups=group,
        parts={"by": rng.random(count) < 1 / 3},
    )


def intervals(trial):
    model = trial.jackknife()
    rater, in_its_place = metrics.beside_one_rater(
        trial.prediction, trial.ratings, groups=trial.groups
    )
    found = {
        "score": model.scores(),
        "difference": model.minus(trial.jackknife("control")),
        "--by row (a third)": trial.jackknife(rows=trial.parts["by"]).scores(),
        "one rater": rater.scores(),
        "model minus rater": in_its_place.minus(rater),
    }
    return {
        (kind, metric): score for kind, scores in found.items() for metric, score in scores.items()
    }


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rng = np.random.default_rng(0)
    metrics.MAX_RATINGS = 10**6  # the truth takes no sample
    coverage = {}
    for groups, size in DESIGNS:
        truth = intervals(simulate(rng, 100_000 // size, size))
        studies = [intervals(simulate(rng, groups, size)) for _ in range(repeats)]
        coverage[f"{groups} x {size}"] = {
            key: np.mean(
                [study[key]["low"] <= true["value"] <= study[key]["high"] for study in studies]
            )
            for key, true in truth.items()
        }
    print((100 * pd.DataFrame(coverage)).round(1).to_string())
