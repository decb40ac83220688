"""The genetic search for networks.

Each generation's new networks are trained together, on all inner folds at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import memory_budget
from torchcrowd.evolve.committee import NetworkInputs, start_training, training_noise
from torchcrowd.evolve.ga import run_search
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.models.networks import Architecture, PackedNetworks
from torchcrowd.models.two_stage import Split, as_error
from torchcrowd.parallel import Progress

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
# The work that takes as long as launching a step's operations, so the padding that is worth it to
# save a pack.
CPU_LAUNCH_WORK, GPU_LAUNCH_WORK = 4e6, 1e10


@dataclass(frozen=True)
class NetworkSpace:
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
        inputs = [classes - 1 + count for count in sorted(components)]
        if options.network_space == "paper":
            return cls(
                neurons=range(MIN_NEURONS, options.max_neurons + 1),
                weight_decay=sorted({float(decay) for decay in options.weight_decays}),
                iterations=range(MIN_ITERATIONS, options.max_iterations + 1),
                learning_rate=[1.0],
                input_noise=[0.0],
                inputs=inputs[-1:],
            )
        return cls(
            neurons=sorted(
                {
                    round(width)
                    for width in np.geomspace(MIN_NEURONS, options.max_neurons, WIDTH_COUNT)
                }
            ),
            weight_decay=sorted(
                {share * float(decay) for decay in options.weight_decays for share in DECAY_SHARES}
            ),
            iterations=_run_lengths(options.max_iterations),
            learning_rate=LEARNING_RATES,
            input_noise=INPUT_NOISES,
            inputs=inputs,
        )

    @property
    def shape(self) -> list[int]:
        return [len(values) for values in vars(self).values()]

    def decode(self, genomes: np.ndarray) -> list[Architecture]:
        genes: list[Sequence[Any]] = list(vars(self).values())
        return [
            Architecture(
                *(values[position] for values, position in zip(genes, positions, strict=True))
            )
            for positions in decode_genes(genomes, self.shape)
        ]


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
        self.splits = splits
        self.iterations = space.iterations
        self.seed = seed
        self.checkpoint = checkpoint
        projected = [
            NetworkInputs.fit(x[split.train], split.targets, space.inputs[-1])(x)
            for split in splits
        ]
        # Shorter folds are padded with items whose targets are zero.
        self.x = _stack(
            [inputs[split.train] for inputs, split in zip(projected, splits, strict=True)]
        )
        self.held_x = _stack(
            [inputs[split.held] for inputs, split in zip(projected, splits, strict=True)]
        )
        self.targets = _stack([split.targets for split in splits])
        self.held_targets = _stack([split.held_targets for split in splits])
        self.noise = training_noise(self.x, space.iterations[-1], seed)
        saved = checkpoint.load() or {"networks": [], "accuracy": []}
        self.accuracy = dict(zip(map(tuple, saved["networks"]), saved["accuracy"], strict=True))

    def __call__(self, members: Sequence[Architecture]) -> np.ndarray:
        """[members]"""
        if runs := self._runs({member for member in members if member not in self.accuracy}):
            for pack in self._packs(runs):
                self.accuracy = self.learning_curves(pack) | self.accuracy
            networks, accuracy = (
                np.array(list(self.accuracy)),
                np.array(list(self.accuracy.values())),
            )
            self.checkpoint.save({"networks": networks, "accuracy": accuracy})
        return np.array([self.accuracy[member] for member in members])

    @torch.no_grad()
    def learning_curves(self, runs: Sequence[Architecture]) -> dict[Architecture, float]:
        """Train the `runs` as one pack: the held items' expected accuracy at each iteration that
        the space has.
        """
        networks, steps, held_x = self._start(runs)
        right = []
        for step in steps:
            if step in self.iterations:
                predicted = networks(held_x).max(1).indices.view(len(held_x), len(runs), -1)
                right.append(self.held_targets.mT.gather(1, predicted).sum((0, 2)))
        curves = (torch.stack(right, 1) / self.splits[0].total).tolist()
        return {
            run._replace(iterations=step): accuracy
            for run, curve in zip(runs, curves, strict=True)
            for step, accuracy in zip(self.iterations, curve, strict=False)
            if step <= run.iterations
        }

    @torch.no_grad()
    def held_outputs(self, members: Sequence[Architecture]) -> list[Tensor]:
        """For each fold, probabilities [members, classes, held items]."""
        networks, steps, held_x = self._start(members)
        for _ in steps:
            pass
        by_fold = networks(held_x).softmax(1).split(len(members))
        return [
            outputs[..., : len(split.held)]
            for outputs, split in zip(by_fold, self.splits, strict=True)
        ]

    def _start(
        self, members: Sequence[Architecture]
    ) -> tuple[PackedNetworks, Iterator[int], Tensor]:
        """The networks, their training steps and their held inputs, less the columns that no member
        reads.
        """
        inputs = self._padded_size(members)[1]
        x, held_x, noise = (
            part[..., :inputs].contiguous() for part in (self.x, self.held_x, self.noise)
        )
        return *start_training(members, x, self.targets, noise, self.seed), held_x

    def _runs(self, members: set[Architecture]) -> list[Architecture]:
        """One run for all the members that differ only in their iterations."""
        lengths = _run_lengths(self.iterations[-1])
        runs = {}
        for member in sorted(members):  # the longest comes last, and stays
            length = next(length for length in lengths if length >= member.iterations)
            runs[member._replace(iterations=0)] = member._replace(iterations=length)
        return list(runs.values())

    def _packs(self, runs: list[Architecture]) -> list[list[Architecture]]:
        """Networks of like size share a pack while its padding costs less than another pack would,
        and memory lasts.
        """
        folds, items, classes = self.targets.shape
        launch = CPU_LAUNCH_WORK if self.x.device.type == "cpu" else GPU_LAUNCH_WORK
        budget = memory_budget(self.x.device)

        def work(pack: list[Architecture]) -> float:
            neurons, inputs = self._padded_size(pack)
            step = launch + len(pack) * neurons * (inputs + NEURON_WORK) * folds * items
            return step * max(member.iterations for member in pack)

        def memory(pack: list[Architecture]) -> int:
            neurons, inputs = self._padded_size(pack)
            return 4 * len(pack) * folds * (neurons + classes) * (3 * items + 9 * inputs)

        packs: list[list[Architecture]] = []
        for member in sorted(runs, key=lambda run: (run.iterations, run), reverse=True):
            roomy = [pack for pack in packs if memory([*pack, member]) <= budget]
            best = min(
                [*roomy, []], key=lambda pack: work([*pack, member]) - (work(pack) if pack else 0)
            )
            if not best:
                packs.append(best)
            best.append(member)
        return packs

    def _padded_size(self, pack: Sequence[Architecture]) -> tuple[int, int]:
        """The neurons and the inputs."""
        return max(member.neurons for member in pack), max(
            member.inputs or self.x.shape[2] for member in pack
        )


def search_networks(
    space: NetworkSpace,
    scorer: NetworkScorer,
    options: EvolutionOptions,
    seed: int,
    progress: Progress,
) -> tuple[list[Architecture], np.ndarray, int]:
    """The front of accuracy against width, narrowest first; its accuracy; and the number of
    networks met.
    """

    def objective(genomes: np.ndarray) -> np.ndarray:
        members = space.decode(genomes)
        widths = np.array([member.neurons - MIN_NEURONS for member in members])
        return np.column_stack([as_error(scorer(members)), widths / len(space.neurons)])

    first = (
        np.random.default_rng(seed).random((options.population, sum(gene_bits(space.shape)))) < 0.5
    )
    history = run_search(
        objective, first, options, seed=seed, budget=options.max_networks, progress=progress
    )
    met = space.decode(history.genomes)
    # On easy data many networks tie, and a barely trained one owes its place to luck: take the
    # longest trained.
    ties = (history.costs == history.costs[history.front[::-1], None]).all(-1)
    front = np.where(ties, [member.iterations for member in met], -1).argmax(1)
    return [met[row] for row in front], 1 - history.costs[front, 0], len(set(met))


def gene_bits(sizes: Sequence[int]) -> list[int]:
    """The bits of each gene, for genes with this many values."""
    return [(size - 1).bit_length() for size in sizes]


def decode_genes(genomes: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """[candidates, genes] from [candidates, bits]: each gene's Gray codes are spread evenly over
    range(its size).
    """
    values = []
    for code, size in zip(
        np.split(genomes, np.cumsum(gene_bits(sizes))[:-1], axis=1), sizes, strict=True
    ):
        bits = code.shape[1]
        number = np.logical_xor.accumulate(code, axis=1) @ 2 ** np.arange(bits)[::-1]
        values.append(number * size // 2**bits)
    return np.stack(values, axis=1)


def _run_lengths(longest: int) -> list[int]:
    return sorted({max(MIN_ITERATIONS, longest // 2**halvings) for halvings in range(LENGTH_COUNT)})


def _stack(parts: list[Tensor]) -> Tensor:
    return pad_sequence(parts, batch_first=True)
