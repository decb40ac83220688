"""`iris`: the voice thesis's experiments, in which simulated raters label Fisher's irises."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_iris
from sklearn.preprocessing import scale

from torchcrowd.data.ratings import Ratings
from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evaluation.metrics import hand_till_auc
from torchcrowd.models.gp.estimators import CrowdGP
from torchcrowd.models.logistic.estimators import CrowdSoftmax
from torchcrowd.papers.data import run_all
from torchcrowd.raters.gaussian import Normal, grade_probabilities
from torchcrowd.raters.simulate import simulate_ratings
from torchcrowd.report.page import Section, Tabular
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import IrisConfig

MUDDLED = [[0.3, 0.3, 0.4], [0.4, 0.3, 0.3], [0.3, 0.4, 0.3]]
THESIS_MODELS: dict[str, dict[str, Any]] = {
    "em": {"penalty": 0.01, "raters": "dawid_skene"},
    "gp": {"bias": False, "residual": False},
}
# The thesis's accuracy and AUC, by model and raters.
PUBLISHED = {
    ("em", "0.8, 0.6, 0.4"): (0.9133, 0.9861),
    ("em", "0.9, 0.8, muddled"): (0.9667, 0.9863),
    ("em", "0.6, 0.4, muddled"): (0.6933, 0.8567),
    ("gp", "0.1, 0.2, 0.5"): (0.9533, 0.9722),
    ("gp", "0.9, 1.1, 6.5"): (0.9133, 0.9691),
    ("gp", "0.8, 6.2, 6.5"): (0.8600, 0.9300),
}
CAPTION = (
    "Held-out accuracy and AUC against the true species: the mean of {repeats} simulations, with "
    "the lowest and highest accuracy. The folds reuse the scaling and hyperparameters of a fit to "
    "all 150 flowers' ratings."
)


def run(config: IrisConfig, context: Context) -> Outcome:
    experiments = [("em", raters) for raters in config.accuracies] + [
        ("gp", raters) for raters in config.variances
    ]
    runs = product(experiments, range(config.seed, config.seed + config.repeats))
    simulations = [
        Simulation(model, panel, seed, config, context.device) for (model, panel), seed in runs
    ]
    scores = pd.DataFrame(run_all(Simulation.score, simulations, "Simulating raters", context))
    summary = _summarise(scores)
    write_table(scores, context.folder / "trials.csv")
    write_table(summary, context.folder / "experiments.csv")
    return Outcome(
        title="Simulated raters on Iris",
        metrics={"experiments": summary.to_dict("records")},
        sections=[
            Section("Experiments", [Tabular(summary, CAPTION.format(repeats=config.repeats))])
        ],
        summary=summary[
            ["model", "raters", "accuracy", "published_accuracy", "auc", "published_auc"]
        ],
        headline={"accuracy": summary["accuracy"].mean(), "auc": summary["auc"].mean()},
    )


@dataclass(frozen=True)
class Simulation:
    """One draw of a panel's ratings.

    `raters` holds accuracies for the `em` model, and variances for `gp`.
    """

    model: str
    raters: list[Any]
    seed: int
    config: IrisConfig
    device: str

    def score(self) -> dict[str, Any]:
        measurements, species = load_iris(return_X_y=True)
        x = scale(measurements)
        ratings = self._ratings(species)
        estimator = CrowdSoftmax if self.model == "em" else CrowdGP
        settings = THESIS_MODELS[self.model] if self.config.thesis_models else {}
        fitted = estimator(**settings, device=self.device, random_state=self.seed).fit(x, ratings)
        held_out = fitted.out_of_fold(
            x, ratings, assign_folds(ratings, self.config.folds, seed=self.seed)
        )
        probabilities = held_out.probabilities
        if probabilities is None:  # the GP treats the species as numbers
            belief = Normal(torch.tensor(held_out.expected), torch.tensor(held_out.sd) ** 2)
            probabilities = grade_probabilities(
                belief, belief.mean.new_tensor(np.unique(species))
            ).numpy()
        return {
            "model": self.model,
            "raters": ", ".join(map(str, self.raters)),
            "seed": self.seed,
            "accuracy": (probabilities.argmax(1) == species).mean(),
            "auc": hand_till_auc(np.ones((1, len(x))), species, probabilities)[0],
        }

    def _ratings(self, species: np.ndarray) -> Ratings:
        if self.model == "gp":
            return simulate_ratings(species, noise=np.sqrt(self.raters), seed=self.seed)
        right = np.eye(3, dtype=bool)
        confusion = [
            MUDDLED if each == "muddled" else np.where(right, each, (1 - each) / 2)
            for each in self.raters
        ]
        return simulate_ratings(species, confusion=np.array(confusion), seed=self.seed)


def _summarise(trials: pd.DataFrame) -> pd.DataFrame:
    summary = trials.groupby(["model", "raters"], sort=False).agg(
        accuracy=("accuracy", "mean"),
        lowest=("accuracy", "min"),
        highest=("accuracy", "max"),
        auc=("auc", "mean"),
    )
    summary[["published_accuracy", "published_auc"]] = [
        PUBLISHED.get(key, (np.nan, np.nan)) for key in summary.index
    ]
    return summary.reset_index()
