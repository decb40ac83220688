"""An ensemble of the most accurate networks of each width, and the search for them.

Each generation's new networks are trained together, on all inner folds at once.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from operator import getitem
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import batch_slices
from torchcrowd.evolve.committee import (
    Committee,
    FusedCommittee,
    Fuser,
    NetworkInputs,
    start_training,
    training_noise,
)
from torchcrowd.evolve.ga import EvolvedEstimator, run_search
from torchcrowd.evolve.options import EvolutionOptions, Fusion, SpaceName
from torchcrowd.models.base import estimator
from torchcrowd.models.networks import Architecture
from torchcrowd.models.two_stage import Split, Truth, TwoStageClassifier, as_error
from torchcrowd.parallel import Progress, no_progress

MIN_NEURONS = MIN_ITERATIONS = 2
# The wide space. Its widths and training lengths grow by ratios, since one neuron or step more is
# lost in the noise.
WIDTH_COUNT, LENGTH_COUNT = 12, 4
DECAY_SHARES = (1 / 4, 1)  # of each of --weight_decays
LEARNING_RATES = (0.5, 1.0, 2.0)
INPUT_NOISES = (0.0, 0.25, 0.5, 1.0)
COMPONENT_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 1)  # of --max_inputs

# Work is counted in weights times items. A neuron's sigmoid and outputs cost as much as this many
# more weights.
NEURON_WORK = 40
WORK_PER_SECOND = 7e9  # of one core, in weights times items times steps

STANDARD_ERRORS = 2  # that a member's accuracy may be below the best


@estimator
class ParetoEnsemble(TwoStageClassifier, EvolvedEstimator):
    """Searches one-hidden-layer networks by inner cross-validation, and fuses the best.

    Those are the best of each width, unless clearly beaten; in the paper's space, the Pareto front.

    The search's parameters are described in `EvolutionOptions`, and `class_weight` and `scale` in
    `CrowdSoftmax`. With a `checkpoint` file, an interrupted `fit` goes on from its last generation,
    and fits that differ only in their genetic algorithm or fusion share the networks that both
    meet.

    After `fit`: `front_` has a row per member, with the fields of its `Architecture` and its
    `accuracy`. The search maximised that accuracy, so it is optimistic. `evaluations_` counts the
    candidates that it met. `predictor_` is the fused networks as a module that gives logits.
    """

    fusion: Fusion = EvolutionOptions.fusion
    max_neurons: int = EvolutionOptions.max_neurons
    max_iterations: int = EvolutionOptions.max_iterations
    max_inputs: int = EvolutionOptions.max_inputs
    weight_decays: Sequence[float] = tuple(EvolutionOptions().weight_decays)
    network_space: SpaceName = EvolutionOptions.network_space
    max_networks: int = EvolutionOptions.max_networks

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        anchors: Any = None,
        *,
        progress: Progress = no_progress,
    ) -> Self:
        options = self._checked_options()
        seed = self._seed()
        x, ratings = self._start_fit(X, y)
        x = x.float()
        self._truth = truth = Truth(ratings, anchors)
        splits = truth.inner_splits(options.search_folds, groups, seed)

        space = NetworkSpace.of(options, min(x.shape), truth.targets.shape[1])
        scorer = NetworkScorer(x, splits, space, seed, self._checkpoint(splits, x, space, seed))
        members, accuracy, self.evaluations_ = search_networks(
            space, scorer, options, seed, progress
        )
        is_kept = _worth_fusing(accuracy, options, len(truth.rated))
        members = list(compress(members, is_kept))
        self.front_ = pd.DataFrame(members).assign(accuracy=accuracy[is_kept])

        self._train = partial(Committee.fit, members, inputs=space.inputs[-1], seed=seed)
        committee = self._train(x[truth.rated], truth.targets)
        with torch.no_grad():
            self._held_outputs = committee(x)  # right for unrated items; the others are replaced
        for split, outputs in zip(splits, scorer.held_outputs(members), strict=True):
            self._held_outputs[..., split.held] = outputs[..., : len(split.held)].double()
        return self._fuse(committee)

    def with_fusion(self, fusion: Fusion) -> Self:
        """A fitted copy that joins the same networks by another rule.

        Nothing is searched or trained again.
        """
        check_is_fitted(self, "belief_")
        return copy.copy(self).set_params(fusion=fusion)._fuse(self.predictor_.committee)

    def _refit(self, x: Tensor, rows: Tensor, targets: Tensor, held: Tensor) -> Tensor:
        committee = self._train(x[rows].float(), targets)
        fuser = Fuser.fit(self.fusion, self._held_outputs[..., rows], targets)
        return fuser(committee(x[held])).softmax(1)

    def _export_predictor(self) -> dict[str, Any]:
        return {
            "committee": self.predictor_.committee.export(),
            "fuser": vars(self.predictor_.fuser).copy(),
        }

    def _load_predictor(self, state: dict[str, Any]) -> FusedCommittee:
        return FusedCommittee(Committee.load(state["committee"]), Fuser(**state["fuser"]))

    def _core_seconds(self, items: int, features: int) -> float:
        """A typical candidate has a third of the most neurons, and half the inputs and steps."""
        steps = min(self.population * self.generations, self.max_networks) * self.max_iterations / 2
        work = self.max_neurons / 3 * (min(features, self.max_inputs) / 2 + NEURON_WORK)
        return steps * work * (self.search_folds - 1) * items / WORK_PER_SECOND

    def _fuse(self, committee: Committee) -> Self:
        rule = self._checked_options().fusion
        fuser = Fuser.fit(rule, self._held_outputs[..., self._truth.rated], self._truth.targets)
        return self._finish(FusedCommittee(committee, fuser), fuser(self._held_outputs))


class NetworkSpace(NamedTuple):
    """The values that each field of an `Architecture` may take, in order.

    A genome has a gene for each field.
    """

    neurons: Sequence[int]
    weight_decay: Sequence[float]
    iterations: Sequence[int]
    learning_rate: Sequence[float]
    input_noise: Sequence[float]
    inputs: Sequence[int]

    @classmethod
    def of(cls, options: EvolutionOptions, rank: int, classes: int) -> Self:
        """`rank` is the most principal components that the data have."""
        components = {min(round(share * options.max_inputs), rank) for share in COMPONENT_SHARES}
        inputs = [2 * classes - 1 + count for count in sorted(components)]
        decays = set(map(float, options.weight_decays))
        if options.network_space == "paper":
            return cls(
                neurons=range(MIN_NEURONS, options.max_neurons + 1),
                weight_decay=sorted(decays),
                iterations=range(MIN_ITERATIONS, options.max_iterations + 1),
                learning_rate=[1.0],
                input_noise=[0.0],
                inputs=inputs[-1:],
            )
        widths = np.geomspace(MIN_NEURONS, options.max_neurons, WIDTH_COUNT)
        return cls(
            neurons=sorted(set(map(round, widths))),
            weight_decay=sorted({share * decay for decay in decays for share in DECAY_SHARES}),
            iterations=_run_lengths(options.max_iterations),
            learning_rate=LEARNING_RATES,
            input_noise=INPUT_NOISES,
            inputs=inputs,
        )

    def decode(self, genomes: np.ndarray) -> list[Architecture]:
        positions = decode_genes(genomes, list(map(len, self)))
        return [Architecture._make(map(getitem, self, genes)) for genes in positions]


class NetworkScorer:
    """Cross-validated accuracy of networks on `x` [items, features].

    A network's training is rounded up to the next of a few run lengths, and its learning curve
    scores every shorter training too. The scores are kept, in the `checkpoint` as well, so no
    network that was scored is trained again.
    """

    def __init__(
        self,
        x: Tensor,
        splits: Sequence[Split],
        space: NetworkSpace,
        seed: int,
        checkpoint: Checkpoint,
    ) -> None:
        self.items = splits[0].total
        self.iterations = space.iterations
        self.seed = seed
        self.checkpoint = checkpoint
        training, held = [], []
        for split in splits:
            inputs = NetworkInputs.fit(x[split.train], split.targets, space.inputs[-1])(x).float()
            training.append(inputs[split.train])
            held.append(inputs[split.held])
        # Shorter folds are padded with items whose targets are zero.
        self.x = _stack(training)
        self.held_x = _stack(held)
        self.targets = _stack([split.targets for split in splits])
        self.held_targets = _stack([split.held_targets for split in splits])
        self.noise = training_noise(self.x, space.iterations[-1], seed)
        self.accuracy = {tuple(member): accuracy for member, accuracy in checkpoint.load() or []}

    def __call__(self, members: Sequence[Architecture]) -> np.ndarray:
        """[members]: each one's accuracy."""
        runs = self._runs(set(members) - self.accuracy.keys())
        for pack in self._packs(runs):
            self.accuracy = self.learning_curves(pack) | self.accuracy
        if runs:
            self.checkpoint.save(list(self.accuracy.items()))
        return np.array([self.accuracy[member] for member in members])

    def learning_curves(self, runs: Sequence[Architecture]) -> dict[Architecture, float]:
        """Train the `runs` as one pack, and score them at each iteration that the space has."""
        correct = [
            self.held_targets.mT.gather(1, logits.max(2).indices).sum((0, 2))
            for logits in self._held_logits(runs, self.iterations)
        ]
        curves = (torch.stack(correct, 1) / self.items).tolist()
        return {
            run._replace(iterations=step): accuracy
            for run, curve in zip(runs, curves, strict=True)
            for step, accuracy in zip(self.iterations, curve, strict=False)
            if step <= run.iterations
        }

    def held_outputs(self, members: list[Architecture]) -> Tensor:
        """Probabilities [folds, members, classes, held items, padded to the longest fold]."""
        outputs: dict[Architecture, Tensor] = {}
        for pack in self._packs(members):
            (logits,) = self._held_logits(pack, [max(member.iterations for member in pack)])
            outputs.update(zip(pack, logits.softmax(2).unbind(1), strict=True))
        return torch.stack([outputs[member] for member in members], 1)

    @torch.no_grad()
    def _held_logits(self, pack: Sequence[Architecture], after: Sequence[int]) -> Iterator[Tensor]:
        """Train the pack, and yield [folds, networks, classes, held items] `after` those steps."""
        inputs = max(member.inputs or self.x.shape[2] for member in pack)
        x, held_x = self.x[..., :inputs].contiguous(), self.held_x[..., :inputs].contiguous()
        networks, steps = start_training(pack, x, self.targets, self.noise[:, :inputs], self.seed)
        for step in steps:
            if step in after:
                yield networks(held_x).unflatten(0, (-1, len(pack)))

    def _runs(self, members: set[Architecture]) -> list[Architecture]:
        """One run for all the members that differ only in their iterations."""
        lengths = _run_lengths(self.iterations[-1])
        runs = {}
        for member in sorted(members):  # the longest comes last, and stays
            length = next(length for length in lengths if length >= member.iterations)
            runs[member._replace(iterations=0)] = member._replace(iterations=length)
        return list(runs.values())

    def _packs(self, runs: list[Architecture]) -> Iterator[list[Architecture]]:
        """The networks to train together, as many as memory holds.

        A CPU pays for padding, so there a pack's widths and lengths are within a factor of two.
        """
        folds, items, classes = self.targets.shape
        by_size = defaultdict(list)
        for run in sorted(runs):
            size = run.neurons.bit_length(), run.iterations.bit_length()
            by_size[size if self.x.device.type == "cpu" else None].append(run)
        for alike in by_size.values():
            outputs = folds * (alike[-1].neurons + classes)
            bytes_each = 4 * outputs * (3 * items + 9 * self.x.shape[2])
            for rows in batch_slices(len(alike), bytes_each, self.x.device):
                yield alike[rows]


def search_networks(
    space: NetworkSpace,
    scorer: NetworkScorer,
    options: EvolutionOptions,
    seed: int,
    progress: Progress,
) -> tuple[list[Architecture], np.ndarray, int]:
    """The best network of each width, narrowest first; their accuracy; and how many were met."""

    def objective(genomes: np.ndarray) -> np.ndarray:
        members = space.decode(genomes)
        widths = np.array([member.neurons - MIN_NEURONS for member in members])
        return np.column_stack([as_error(scorer(members)), widths / len(space.neurons)])

    bits = sum(gene_bits(map(len, space)))
    first = np.random.default_rng(seed).random((options.population, bits)) < 0.5
    history = run_search(
        objective, first, options, seed=seed, budget=options.max_networks, progress=progress
    )
    met = dict(zip(space.decode(history.genomes), 1 - history.costs[:, 0], strict=True))
    # On easy data many networks tie, and a barely trained one owes its place to luck: take the
    # longest trained.
    best_last = sorted(met, key=lambda member: (met[member], member.iterations))
    members = sorted({member.neurons: member for member in best_last}.values())
    return members, np.array([met[member] for member in members]), len(met)


def _worth_fusing(accuracy: np.ndarray, options: EvolutionOptions, items: int) -> np.ndarray:
    """A mask of the networks, narrowest first, whose `accuracy` was measured on so many items."""
    if options.optimizer == "coevolution":
        return np.arange(len(accuracy)) == accuracy.argmax()
    if options.network_space == "paper":  # the Pareto front
        return np.diff(np.maximum.accumulate(accuracy), prepend=-1) > 0
    # The strict front drops a wide network for a narrow one that was lucky, and keeps those too
    # narrow to tell the classes apart.
    best = accuracy.max()
    return accuracy >= best - STANDARD_ERRORS * np.sqrt(max(best * (1 - best), 0) / items)


def gene_bits(sizes: Iterable[int]) -> list[int]:
    """The bits of each gene, for genes with this many values."""
    return [(size - 1).bit_length() for size in sizes]


def decode_genes(genomes: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """[candidates, genes], from [candidates, bits].

    Each gene's Gray codes are spread evenly over range(its size).
    """
    codes = np.split(genomes, np.cumsum(gene_bits(sizes))[:-1], axis=1)
    values = []
    for code, size in zip(codes, sizes, strict=True):
        bits = code.shape[1]
        number = np.logical_xor.accumulate(code, axis=1) @ 2 ** np.arange(bits)[::-1]
        values.append(number * size // 2**bits)
    return np.stack(values, axis=1)


def _run_lengths(longest: int) -> list[int]:
    return sorted({max(MIN_ITERATIONS, longest // 2**halvings) for halvings in range(LENGTH_COUNT)})


def _stack(parts: list[Tensor]) -> Tensor:
    return pad_sequence(parts, batch_first=True)
