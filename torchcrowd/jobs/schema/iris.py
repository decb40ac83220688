"""The flags of `iris`."""

from dataclasses import dataclass
from typing import Literal

from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class IrisConfig(RunOptions):
    accuracies: list[list[float | Literal["muddled"]]] = option(
        [[0.8, 0.6, 0.4], [0.9, 0.8, "muddled"], [0.6, 0.4, "muddled"]],
        "EM experiments, each a list of its raters' accuracies. A muddled rater is a little worse than chance.",
    )
    variances: list[list[float]] = option(
        [[0.1, 0.2, 0.5], [0.9, 1.1, 6.5], [0.8, 6.2, 6.5]], "GP experiments, each a list of its raters' variances."
    )
    repeats: int = option(10, "How often each experiment's raters are simulated afresh.")
    folds: int | Literal["loo"] = option(10, "Folds of the held-out score, or loo.")
    thesis_models: bool = option(False, "Use the thesis's plain models instead of torchcrowd's defaults.")
