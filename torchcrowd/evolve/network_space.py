"""The networks that an ensemble may hold: their cross-validated accuracy, and the search for the best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.checkpoint import Checkpoint
from torchcrowd.evolve.committee import Committee, Member, Projection, start_training
from torchcrowd.evolve.genes import decode_genes, gene_bits
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.evolve.search import run_search
from torchcrowd.execution import Progress
from torchcrowd.models.splits import Split, as_error

FEWEST_NEURONS = FEWEST_ITERATIONS = 2
# Widths that share a pack. A CPU pays for the padding. A GPU pays for the number of packs, until the items fill it.
CPU_WIDTHS, GPU_WIDTHS, GPU_WIDTHS_TIMES_ITEMS = 5, 16, 300_000


@dataclass(frozen=True)
class NetworkSpace:
    """Every width, weight decay and training length within these bounds."""

    max_neurons: int
    decays: tuple[float, ...]
    max_iterations: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.max_neurons - FEWEST_NEURONS + 1, len(self.decays), self.max_iterations - FEWEST_ITERATIONS + 1

    def member(self, cell: Sequence[int]) -> Member:
        """The network at a position in a table of this `shape`."""
        return Member(int(cell[0]) + FEWEST_NEURONS, self.decays[cell[1]], int(cell[2]) + FEWEST_ITERATIONS)


class NetworkFold:
    """One inner fold of the features `x` [items, features], projected with what its training items show."""

    def __init__(self, x: Tensor, split: Split, components: int) -> None:
        self.split, self.x, self.held_x = split, x[split.train], x[split.held]
        self.projection = Projection.fit(self.x, split.targets, components)

    def learning_curves(self, members: Sequence[Member], seed: int) -> Tensor:
        """[members, iterations]: this fold's part of the accuracy after each step of one run."""
        networks, steps = start_training(members, self.projection(self.x), self.split.targets, seed)
        held = self.projection(self.held_x)
        with torch.no_grad():
            return torch.stack([self.split.credit(networks(held)) for _ in steps], 1)

    def held_outputs(self, members: list[Member], seed: int) -> Tensor:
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
) -> tuple[list[Member], np.ndarray, int]:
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


def _packs(members: Sequence[Member], fold: NetworkFold) -> Iterator[list[Member]]:
    """Runs of networks of like width, each within the memory budget."""
    (items, classes), inputs, device = fold.split.targets.shape, fold.projection.axes.shape[1], fold.x.device
    widths = CPU_WIDTHS if device.type == "cpu" else max(GPU_WIDTHS, GPU_WIDTHS_TIMES_ITEMS // items)
    for _, group in groupby(members, lambda member: (member.neurons - FEWEST_NEURONS) // widths):
        alike = list(group)
        floats = (alike[-1].neurons + classes) * (3 * items + 4 * inputs)
        yield from (alike[batch] for batch in batch_slices(len(alike), 4 * floats, device))
