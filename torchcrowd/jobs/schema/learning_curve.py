"""The flags of `learning_curve`."""

from dataclasses import dataclass
from typing import Literal

from torchcrowd.data.options import DatasetOptions
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class LearningCurveConfig(DatasetOptions, FeatureOptions, RunOptions):
    sizes: list[int] = option([10, 20, 30, 50, 70], "Training items per class.")
    repeats: int = option(10, "Random splits, each of which tests on about a quarter of the groups.")
    kernels: list[Literal["linear", "polynomial", "rbf"]] = option(
        ["linear", "polynomial", "rbf"], "Kernels of KLR and the SVM: x·x', (x·x' + 1)² and a Gaussian."
    )
    sigma: float = option(2.0, "The rbf kernel's width, on features scaled from 0 to 1.")
    penalty: list[float] | None = option(None, "Penalty of the logistic models, or a list. Default: chosen per fit.")
    svm_costs: list[float] = option([0.01, 1.0, 100.0], "The SVM's C, or a list to choose from.")
    multiclass: Literal["multinomial", "pairwise"] = option("multinomial", "How KLR treats more than two classes.")
