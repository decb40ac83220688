"""`iris`: the voice thesis's experiments, in which simulated raters label Fisher's irises."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_iris
from sklearn.preprocessing import scale

from torchcrowd.data.ratings import Ratings
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evaluation.metrics import hand_till_auc
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.schema import IrisConfig
from torchcrowd.models.gp.estimators import CrowdGP
from torchcrowd.models.logistic.estimators import CrowdSoftmax
from torchcrowd.parallel import map_tasks
from torchcrowd.raters.gaussian import Normal, grade_probabilities
from torchcrowd.raters.simulate import simulate_ratings
from torchcrowd.report.page import Section, Table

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
STAGE = "Simulating raters"
CAPTION = (
    "Held-out accuracy and AUC against the true species: the mean of {repeats} simulations, with the lowest and "
    "highest accuracy. The folds reuse the scaling and hyperparameters of a fit to all 150 flowers' ratings."
)


@dataclass(frozen=True)
class Trial:
    model: str
    raters: list[Any]
    seed: int
    config: IrisConfig
    device: str


def run(config: IrisConfig, context: Context) -> Outcome:
    experiments = [("em", raters) for raters in config.accuracies] + [("gp", raters) for raters in config.variances]
    if config.repeats < 1 or not experiments or not all(raters for _, raters in experiments):
        raise InputError("There is nothing to run. Pass --repeats from 1, and raters in --accuracies or --variances.")
    if any(variance <= 0 for raters in config.variances for variance in raters):
        raise InputError(f"--variances is {config.variances}. Give variances above 0.")
    if any(rater != "muddled" and not 0 <= rater <= 1 for raters in config.accuracies for rater in raters):
        raise InputError(f"--accuracies is {config.accuracies}. Give chances from 0 to 1, or muddled.")

    seeds = range(config.seed, config.seed + config.repeats)
    trials = [Trial(model, raters, seed, config, context.device) for model, raters in experiments for seed in seeds]
    rows = []
    for row in map_tasks(run_trial, trials, context.executor):
        rows.append(row)
        context.progress(STAGE, len(rows), len(trials))
    summary = _summarise(pd.DataFrame(rows))
    write_table(pd.DataFrame(rows), context.folder / "trials.csv")
    write_table(summary, context.folder / "experiments.csv")
    return Outcome(
        title="Simulated raters on Iris",
        metrics={"experiments": summary.to_dict("records")},
        sections=[Section("Experiments", [Table(summary, CAPTION.format(repeats=config.repeats))])],
        summary=summary[["model", "raters", "accuracy", "published_accuracy", "auc", "published_auc"]],
        headline={"accuracy": summary["accuracy"].mean(), "auc": summary["auc"].mean()},
    )


def run_trial(trial: Trial) -> dict[str, Any]:
    measurements, species = load_iris(return_X_y=True)
    x, ratings = scale(measurements), _simulate(trial, species)
    settings = THESIS_MODELS[trial.model] if trial.config.thesis_models else {}
    model = (CrowdSoftmax if trial.model == "em" else CrowdGP)(**settings, device=trial.device, random_state=trial.seed)
    held_out = model.fit(x, ratings).out_of_fold(x, ratings, assign_folds(ratings, trial.config.folds, seed=trial.seed))
    chances = held_out.probabilities
    if chances is None:
        belief = Normal(torch.tensor(held_out.expected), torch.tensor(held_out.sd) ** 2)
        chances = grade_probabilities(belief, belief.mean.new_tensor(np.unique(species))).numpy()
    return {
        "model": trial.model,
        "raters": ", ".join(map(str, trial.raters)),
        "seed": trial.seed,
        "accuracy": (chances.argmax(1) == species).mean(),
        "auc": hand_till_auc(np.ones((1, len(x))), species, chances)[0],
    }


def _simulate(trial: Trial, species: np.ndarray) -> Ratings:
    if trial.model == "gp":
        return simulate_ratings(species, noise=np.sqrt(trial.raters), seed=trial.seed)
    right = np.eye(3, dtype=bool)
    confusion = [MUDDLED if rater == "muddled" else np.where(right, rater, (1 - rater) / 2) for rater in trial.raters]
    return simulate_ratings(species, confusion=np.array(confusion), seed=trial.seed)


def _summarise(trials: pd.DataFrame) -> pd.DataFrame:
    summary = trials.groupby(["model", "raters"], sort=False).agg(
        accuracy=("accuracy", "mean"), lowest=("accuracy", "min"), highest=("accuracy", "max"), auc=("auc", "mean")
    )
    summary[["published_accuracy", "published_auc"]] = [PUBLISHED.get(key, (np.nan, np.nan)) for key in summary.index]
    return summary.reset_index()
