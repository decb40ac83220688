"""Genetic feature selection against sklearn-genetic-opt, and the network search against pymoo over
MLPClassifier.

Both sides get the same population, generations and inner folds. Each answer is scored on RAVDESS
actors that neither search saw, and ours must be no worse, give or take one standard error.
"""

import random
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import ElementwiseProblem
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM
from pymoo.operators.repair.rounding import RoundingRepair
from pymoo.operators.sampling.rnd import IntegerRandomSampling
from pymoo.optimize import minimize
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Measurement, data_set, timed
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.storage import Checkpoint
from torchcrowd.evolve.committee import Committee, Fuser
from torchcrowd.evolve.ensemble import NetworkScorer, NetworkSpace, ParetoEnsemble
from torchcrowd.evolve.selector import GeneticSelector, SubsetScorer
from torchcrowd.features.extract import assemble_features
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.settings import resolve_settings
from torchcrowd.models.networks import Architecture
from torchcrowd.models.two_stage import Truth
from torchcrowd.parallel import Runtime

INNER_FOLDS, SEEDS = 3, 5


@dataclass(frozen=True)
class Study:
    X: np.ndarray
    y: np.ndarray
    folds: list[tuple[np.ndarray, np.ndarray]]
    groups: np.ndarray
    test_X: np.ndarray
    test_y: np.ndarray

    @property
    def name(self) -> str:
        return f"{len(self.X)} x {self.X.shape[1]}"


@cache
def ravdess(kind: str, third: int = 0) -> Study:
    """The `audio` set (emobase) or the small `face` table, with every third actor set aside."""
    folder = data_set("ravdess")
    face = folder / "face.csv" if kind == "face" else None
    options = DatasetOptions(audio=folder / "manifest.csv", features=face, skip_missing=True)
    dataset = load_dataset(options, labelled=True)
    table = dataset.features
    if table is None:
        settings = resolve_settings(FeatureOptions(sets=["emobase"]), dataset.clips, dataset.infos)
        table = assemble_features(dataset, settings, None, Runtime(device="cpu"))
    y, groups = (
        dataset.traits["label"].votes().argmax(1).numpy(),
        pd.factorize(dataset.groups, sort=True)[0],
    )
    test = groups % 3 == third
    X = np.nan_to_num(StandardScaler().fit(table[~test]).transform(table))
    folds = list(GroupKFold(INNER_FOLDS).split(X[~test], groups=groups[~test]))
    return Study(X[~test], y[~test], folds, groups[~test], X[test], y[test])


def compare(work: str, peer: str, seconds: np.ndarray, wrong: np.ndarray) -> list[Measurement]:
    """`seconds` is ours and theirs; `wrong` is [2, test items]."""
    ours, theirs = wrong.mean(1)
    assert ours <= theirs + (theirs * (1 - theirs) / wrong.shape[1]) ** 0.5, (
        f"{work}: error {ours} against {theirs}"
    )
    return [
        Measurement(work, *seconds, peer),
        Measurement("  its held-out error", ours, theirs, peer, unit=""),
    ]


def time_selection(
    studies: list[Study], cap: int, generations: int, device: torch.device
) -> list[Measurement]:
    seconds, wrong = zip(
        *(select_both_ways(study, cap, generations, device) for study in studies), strict=True
    )
    work = f"selection, {studies[0].name}, {generations} generations"
    return compare(work, "sklearn-genetic-opt", np.mean(seconds, 0), np.hstack(wrong))


def select_both_ways(
    study: Study, cap: int, generations: int, device: torch.device
) -> tuple[tuple, np.ndarray]:
    from sklearn_genetic import GAFeatureSelectionCV

    classifier = LogisticRegression(C=0.05, tol=1e-3)
    selector = GeneticSelector(cap, generations=generations, device=str(device))
    ours, _ = timed(lambda: selector.fit(study.X, study.y, study.groups))
    # The peer breeds twice its population, and does not count the first generation.
    rival = GAFeatureSelectionCV(
        classifier,
        study.folds,
        "accuracy",
        25,
        generations - 1,
        max_features=cap,
        verbose=False,
        refit=False,
    )
    random.seed(0)
    theirs, _ = timed(lambda: rival.fit(study.X, study.y), 1, warm=False)
    assert selector.evaluations_ >= 0.9 * len(rival.fitness_cache), "the budgets differ"

    def wrong(kept: np.ndarray) -> np.ndarray:
        return (
            classifier.fit(study.X[:, kept], study.y).predict(study.test_X[:, kept]) != study.test_y
        )

    # The error varies by several points with the seed. Averaging that out is cheap only on our
    # side.
    fits = (
        selector.set_params(random_state=seed).fit(study.X, study.y, study.groups)
        for seed in range(SEEDS)
    )
    return (ours, theirs), np.array(
        [np.mean([wrong(fit.support_) for fit in fits], 0), wrong(rival.support_)]
    )


class NetworkProblem(ElementwiseProblem):
    """Neurons and iterations, as in the paper, with the weight decay that torchcrowd is given."""

    def __init__(self, study: Study, decay: float) -> None:
        super().__init__(n_var=2, n_obj=2, xl=[2, 2], xu=[50, 200], vtype=int)
        self.study, self.decay = study, decay

    def network(self, genes: np.ndarray) -> MLPClassifier:
        neurons, iterations = map(int, genes)
        return MLPClassifier(
            [neurons],
            "logistic",
            solver="lbfgs",
            alpha=self.decay,
            max_iter=iterations,
            random_state=0,
        )

    def _evaluate(self, genes: np.ndarray, out: dict, *_: object, **__: object) -> None:
        X = self.study.X.astype(np.float32)
        out["F"] = [
            -cross_val_score(self.network(genes), X, self.study.y, cv=self.study.folds).mean(),
            genes[0],
        ]

    def search(self, generations: int) -> list[MLPClassifier]:
        whole = {"vtype": float, "repair": RoundingRepair()}
        algorithm = NSGA2(
            50, IntegerRandomSampling(), crossover=SBX(eta=3, **whole), mutation=PM(eta=3, **whole)
        )
        front = minimize(self, algorithm, ("n_gen", generations), seed=0).X
        return [self.network(genes).fit(self.study.X, self.study.y) for genes in front]


def time_networks(
    study: Study, decay: float, generations: int, device: torch.device
) -> list[Measurement]:
    ensemble = ParetoEnsemble(
        generations=generations, weight_decays=[decay], network_space="paper", device=str(device)
    )
    ensemble.set_params(max_networks=ensemble.population * generations)
    # warm-up.
    ParetoEnsemble(max_neurons=2, max_iterations=2, generations=1, device=str(device)).fit(
        study.X, study.y
    )
    ours, _ = timed(lambda: ensemble.fit(study.X, study.y, study.groups), 1, warm=False)
    theirs, rivals = timed(lambda: NetworkProblem(study, decay).search(generations), 1, warm=False)
    predicted = [
        ensemble.predict(study.test_X),
        sum(rival.predict_proba(study.test_X) for rival in rivals).argmax(1),
    ]
    work = f"network search, {study.name}, {generations} generations"
    return compare(
        work, "pymoo + MLPClassifier", np.array([ours, theirs]), np.array(predicted) != study.test_y
    )


def small_selection(device: torch.device) -> list[Measurement]:
    """A third of this table is too few items to compare errors on, so each is held out in turn."""
    return time_selection([ravdess("face", third) for third in range(3)], 30, 50, device)


def large_selection(device: torch.device) -> list[Measurement]:
    return time_selection([ravdess("audio")], 200, 20, device)


def small_network_search(device: torch.device) -> list[Measurement]:
    return time_networks(ravdess("face"), 1.0, 50, device)


def large_network_search(device: torch.device) -> list[Measurement]:
    """Fewer generations than the default keep the peer's time bearable.

    It grows with them, and ours hardly does.
    """
    return time_networks(ravdess("audio"), 16.0, 10, device)


def generated(device: torch.device) -> tuple[torch.Tensor, Truth]:
    X, y = make_classification(3000, 500, n_informative=20, n_classes=8, random_state=0)
    return torch.tensor(X, dtype=torch.float32, device=device), Truth(Ratings.coerce(y).to(device))


def subset_scores(device: torch.device) -> torch.Tensor:
    x, truth = generated(device)
    masks = torch.from_numpy(np.random.default_rng(0).random((500, x.shape[1])) < 0.4)
    # Means, since rounding may tip single items either way.
    return (
        SubsetScorer(x, truth.inner_splits(INNER_FOLDS, None, 0), 1.0)(masks).view(10, -1).mean(1)
    )


def network_population(device: torch.device) -> torch.Tensor:
    x, truth = generated(device)
    space = NetworkSpace(range(2, 51), [16.0], range(50, 101), [1.0], [0.5], [135])
    scorer = NetworkScorer(x, truth.inner_splits(INNER_FOLDS, None, 0), space, 0, Checkpoint(None))
    curves = scorer.learning_curves(
        [Architecture(neurons, 16.0, 100, 1.0, 0.5, 135) for neurons in space.neurons]
    )
    return x.new_tensor(list(curves.values())).mean()[None]


def fused_networks(device: torch.device) -> torch.Tensor:
    x, truth = generated(device)
    members = [Architecture(4, 16.0, 10), Architecture(20, 16.0, 15, input_noise=0.5)]
    outputs = Committee.fit(members, x, truth.targets, 18, 0)(x).detach()
    return torch.stack(
        [
            Fuser.fit(rule, outputs, truth.targets)(outputs).softmax(1).mean(0)
            for rule in ("vote", "mean", "svm")
        ]
    )


CASES = [small_selection, large_selection, small_network_search, large_network_search]
DEVICE_CHECKS = [subset_scores, network_population, fused_networks]
