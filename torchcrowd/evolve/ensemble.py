"""An ensemble of the networks that best trade accuracy against width."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import batch_slices
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.evolve.committee import Architecture, Committee, Fuser, NetworkInputs, start_training
from torchcrowd.evolve.ga import run_search
from torchcrowd.evolve.options import EvolutionOptions, Fusion, Optimizer
from torchcrowd.evolve.parameters import EvolvedEstimator
from torchcrowd.models.base import ClassWeight, Target
from torchcrowd.models.two_stage import Split, TwoStageClassifier, as_error
from torchcrowd.parallel import Progress, no_progress

FEWEST_NEURONS = FEWEST_ITERATIONS = 2
# Widths that share a pack. A CPU pays for the padding. A GPU pays for the number of packs, until the items fill it.
CPU_WIDTHS, GPU_WIDTHS, GPU_WIDTHS_TIMES_ITEMS = 5, 16, 300_000


def gene_bits(sizes: Sequence[int]) -> list[int]:
    """The bits of each gene, for genes with this many values."""
    return [max(1, (size - 1).bit_length()) for size in sizes]


def decode_genes(genomes: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """[candidates, genes] from [candidates, bits]: each gene's codes are spread evenly over range(its size)."""
    values = []
    for code, size in zip(np.split(genomes, np.cumsum(gene_bits(sizes))[:-1], axis=1), sizes, strict=True):
        bits = code.shape[1]
        number = np.logical_xor.accumulate(code, axis=1) @ 2 ** np.arange(bits)[::-1]
        values.append(number * size // 2**bits)
    return np.stack(values, axis=1)


@dataclass(frozen=True)
class NetworkSpace:
    """Every width, weight decay and training length within these bounds."""

    max_neurons: int
    decays: tuple[float, ...]
    max_iterations: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.max_neurons - FEWEST_NEURONS + 1, len(self.decays), self.max_iterations - FEWEST_ITERATIONS + 1

    def member(self, cell: Sequence[int]) -> Architecture:
        """The network at a position in a table of this `shape`."""
        return Architecture(int(cell[0]) + FEWEST_NEURONS, self.decays[cell[1]], int(cell[2]) + FEWEST_ITERATIONS)


class NetworkFold:
    """One inner fold of the features `x` [items, features], projected with what its training items show."""

    def __init__(self, x: Tensor, split: Split, components: int) -> None:
        self.split, self.x, self.held_x = split, x[split.train], x[split.held]
        self.projection = NetworkInputs.fit(self.x, split.targets, components)

    def learning_curves(self, members: Sequence[Architecture], seed: int) -> Tensor:
        """[members, iterations]: this fold's part of the accuracy after each step of one run."""
        networks, steps = start_training(members, self.projection(self.x), self.split.targets, seed)
        held = self.projection(self.held_x)
        with torch.no_grad():
            return torch.stack([self.split.credit(networks(held)) for _ in steps], 1)

    def held_outputs(self, members: list[Architecture], seed: int) -> Tensor:
        """Probabilities [members, classes, held items]."""
        return Committee.train(members, self.projection, self.x, self.split.targets, seed)(self.held_x)


def score_space(
    space: NetworkSpace, folds: Sequence[NetworkFold], seed: int, checkpoint: Checkpoint, progress: Progress
) -> np.ndarray:
    """The accuracy of every network, as a table of `space.shape`. Each width and decay is trained once per fold."""
    members = [space.member((*cell, space.shape[2] - 1)) for cell in np.ndindex(space.shape[:2])]
    curves = checkpoint.load() or []
    done = sum(len(pack) for pack in curves)
    for pack in _packs(members[done:], folds[0]):
        progress("Training networks", done, len(members))
        curves.append(torch.stack([fold.learning_curves(pack, seed) for fold in folds]).sum(0).cpu())
        checkpoint.save(curves)
        done += len(pack)
    progress("Training networks", done, len(members))
    return torch.cat(curves)[:, FEWEST_ITERATIONS - 1 :].reshape(space.shape).double().numpy()


def search_space(
    space: NetworkSpace, accuracy: np.ndarray, options: EvolutionOptions, seed: int, progress: Progress
) -> tuple[list[Architecture], np.ndarray, int]:
    """The front that the genetic algorithm finds, narrowest first; its accuracy; and the number of networks met."""

    def objective(genomes: np.ndarray) -> np.ndarray:
        cells = decode_genes(genomes, space.shape)
        return np.column_stack([as_error(accuracy[tuple(cells.T)]), cells[:, 0] / space.shape[0]])

    first = np.random.default_rng(seed).random((options.population, sum(gene_bits(space.shape)))) < 0.5
    history = run_search(objective, first, options, seed=seed, progress=progress)
    cells = decode_genes(history.genomes, space.shape)
    # On easy data many networks tie, and a barely trained one owes its place to luck: take the longest trained.
    ties = (history.costs == history.costs[history.front[::-1], None]).all(-1)
    front = np.where(ties, cells[:, 2], -1).argmax(1)
    return [space.member(cell) for cell in cells[front]], 1 - history.costs[front, 0], len(np.unique(cells, axis=0))


def _packs(members: Sequence[Architecture], fold: NetworkFold) -> Iterator[list[Architecture]]:
    """Runs of networks of like width, each within the memory budget."""
    (items, classes), inputs, device = fold.split.targets.shape, fold.projection.axes.shape[1], fold.x.device
    widths = CPU_WIDTHS if device.type == "cpu" else max(GPU_WIDTHS, GPU_WIDTHS_TIMES_ITEMS // items)
    for _, group in groupby(members, lambda member: (member.neurons - FEWEST_NEURONS) // widths):
        alike = list(group)
        floats = (alike[-1].neurons + classes) * (3 * items + 4 * inputs)
        yield from (alike[batch] for batch in batch_slices(len(alike), 4 * floats, device))


class ParetoEnsemble(TwoStageClassifier, EvolvedEstimator):
    """Searches one-hidden-layer networks by inner cross-validation, and fuses those on the Pareto front.

    The search's parameters are described in `EvolutionOptions`, and `class_weight` and `scale` in `CrowdSoftmax`. With
    a `checkpoint` file, an interrupted `fit` goes on from its last pack of networks, and fits that differ only in
    their genetic algorithm or fusion share the training.

    After `fit`: `front_` has a row per member, with the columns `neurons`, `weight_decay`, `iterations` and `accuracy`.
    The search maximised that accuracy, so it is optimistic. `evaluations_` counts the candidates that it met.
    """

    def __init__(
        self,
        *,
        optimizer: Optimizer = "nsga2",
        fusion: Fusion = "mean",
        population: int = 50,
        generations: int = 50,
        search_folds: int = 3,
        max_neurons: int = 50,
        max_iterations: int = 200,
        max_inputs: int = 128,
        weight_decays: Sequence[float] = (1.0, 16.0),
        operators: dict[str, float] | None = None,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        checkpoint: str | Path | None = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.optimizer, self.fusion, self.population, self.generations = optimizer, fusion, population, generations
        self.search_folds, self.max_neurons, self.max_iterations = search_folds, max_neurons, max_iterations
        self.max_inputs, self.weight_decays, self.operators = max_inputs, weight_decays, operators
        self.class_weight, self.scale = class_weight, scale
        self.checkpoint, self.device, self.random_state = checkpoint, device, random_state

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None, *, progress: Progress = no_progress) -> Self:
        options, x, seed = self._checked_options(), self._learn_features(X).float(), self._seed()
        truth = self._learn_truth(X, y, anchors, x.device)
        splits = truth.inner_splits(options.search_folds, groups, seed)
        folds = [NetworkFold(x, split, options.max_inputs) for split in splits]

        space = NetworkSpace(options.max_neurons, tuple(map(float, options.weight_decays)), options.max_iterations)
        contents = (part for split in splits for part in split.contents)
        checkpoint = Checkpoint(self.checkpoint, x, space, options.max_inputs, seed, *contents)
        accuracy = score_space(space, folds, seed, checkpoint, progress)
        members, scores, self.evaluations_ = search_space(space, accuracy, options, seed, progress)
        self.front_ = pd.DataFrame(members).assign(accuracy=scores)

        projection = NetworkInputs.fit(x[truth.rated], truth.targets, options.max_inputs)
        self._committee = Committee.train(members, projection, x[truth.rated], truth.targets, seed)
        self._held_outputs = self._committee(x)  # right for unrated items; the others are replaced
        for fold in folds:
            self._held_outputs[..., fold.split.held] = fold.held_outputs(members, seed)
        return self._fuse()

    def with_fusion(self, fusion: Fusion) -> Self:
        """A fitted copy that joins the same networks by another rule. Nothing is searched or trained again."""
        check_is_fitted(self, "belief_")
        return copy.copy(self).set_params(fusion=fusion)._fuse()

    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X).float()
        return self._forecast_of(X, self._fuser(self._committee(x)), ratings)

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        def refit(x: Tensor, rows: Tensor, targets: Tensor, held: Tensor) -> Tensor:
            seen, members = x[rows].float(), self._committee.members
            projection = NetworkInputs.fit(seen, targets, self.max_inputs)
            committee = Committee.train(members, projection, seen, targets, self._committee.seed)
            return Fuser.fit(self.fusion, self._held_outputs[..., rows], targets)(committee(x[held].float()))

        return self._hold_out(refit, X, y, fold, anchors)

    def export_state(self) -> dict[str, Any]:
        return {
            "features": self._export_features(),
            "target": self._target.export(),
            "committee": self._committee.export(),
            "fuser": vars(self._fuser).copy(),
        }

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_features(state["features"])
        self._target, self._fuser = Target.load(state["target"]), Fuser(**state["fuser"])
        self._committee = Committee.load(state["committee"], self.device_)
        return self._name_classes()

    def _core_seconds(self, items: int, features: int) -> float:
        steps = len(self.weight_decays) * self.search_folds * self.max_iterations
        return steps * self.max_neurons**2 * items * (min(features, self.max_inputs) + 50) / 2e10

    def _fuse(self) -> Self:
        truth, rule = self._truth, self._checked_options().fusion
        self._fuser = Fuser.fit(rule, self._held_outputs[..., truth.rated], truth.targets)
        return self._finish(self._fuser(self._held_outputs))
