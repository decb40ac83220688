"""`iris`: the voice thesis's experiments, in which simulated raters label Fisher's irises."""

from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_iris
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.models.gp.estimators import CrowdGP
from torchcrowd.models.logistic.estimators import CrowdSoftmax
from torchcrowd.papers import run_all
from torchcrowd.raters.base import even_confusion
from torchcrowd.raters.gaussian import Normal, grade_probabilities
from torchcrowd.raters.simulate import simulate_ratings
from torchcrowd.report.page import Outcome, Section
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import IrisConfig

MUDDLED = np.array([[0.3, 0.3, 0.4], [0.4, 0.3, 0.3], [0.3, 0.4, 0.3]])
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
    panels: dict[str, list] = {"em": config.accuracies, "gp": config.variances}
    simulations = [
        partial(_simulate, model, raters, config.seed + repeat, config, context.device)
        for model in panels
        for raters in panels[model]
        for repeat in range(config.repeats)
    ]
    scores = run_all(simulations, "Simulating raters", context)
    summary = scores.groupby(["model", "raters"], sort=False).agg(
        accuracy=("accuracy", "mean"),
        lowest=("accuracy", "min"),
        highest=("accuracy", "max"),
        auc=("auc", "mean"),
    )
    published = [PUBLISHED.get(key, (np.nan, np.nan)) for key in summary.index]
    summary[["published_accuracy", "published_auc"]] = published
    summary = summary.reset_index()
    caption = CAPTION.format(repeats=config.repeats)
    finding = (
        "A model learnt the species from simulated raters with a held-out accuracy of "
        f"{summary.accuracy.min():.2f} to {summary.accuracy.max():.2f}, depending on the panel."
    )
    advice = "Compare each row of experiments.csv with the published figure beside it."
    return Outcome(
        "Simulated raters on Iris",
        {"trials.csv": scores, "experiments.csv": summary},
        metrics={"experiments": summary.to_dict("records")},
        sections=[Section("Experiments", [caption, summary], finding=finding, advice=advice)],
        headline=summary[["accuracy", "auc"]].mean().to_dict(),
    )


def _simulate(
    model: str, raters: list[Any], seed: int, config: IrisConfig, device: str
) -> list[dict[str, Any]]:
    """The score of one draw of ratings. `raters` has accuracies for `em`, variances for `gp`."""
    measurements, species = load_iris(return_X_y=True)
    x = scale(measurements)
    if model == "em":
        confusion = [MUDDLED if each == "muddled" else even_confusion(each, 3) for each in raters]
        ratings = simulate_ratings(species, confusion=confusion, seed=seed)
    else:
        ratings = simulate_ratings(species, noise=np.sqrt(raters), seed=seed)
    estimator = CrowdSoftmax if model == "em" else CrowdGP
    settings = THESIS_MODELS[model] if config.thesis_models else {}
    fitted = estimator(**settings, device=device, random_state=seed).fit(x, ratings)
    held_out = fitted.out_of_fold(x, ratings, assign_folds(ratings, config.folds, seed=seed))

    probabilities = held_out.probabilities
    if probabilities is None:  # the GP treats the species as numbers
        belief = Normal(torch.tensor(held_out.expected), torch.tensor(held_out.sd) ** 2)
        probabilities = grade_probabilities(belief, torch.arange(3.0)).numpy()
    row = {
        "model": model,
        "raters": ", ".join(map(str, raters)),
        "seed": seed,
        "accuracy": (probabilities.argmax(1) == species).mean(),
        "auc": roc_auc_score(species, probabilities, multi_class="ovo"),
    }
    return [row]
