"""Running a genetic algorithm over bit strings, a whole generation per call of the objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.spea2 import SPEA2, SPEA2Survival
from pymoo.core.algorithm import Algorithm
from pymoo.core.duplicate import DuplicateElimination
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.repair import NoRepair, Repair
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.bitflip import BitflipMutation

from torchcrowd.evolve.algorithms import SPEA, VEGA, ElitistGA, draw_by_rank, draw_by_tournament, draw_in_proportion
from torchcrowd.evolve.checkpoint import Checkpoint
from torchcrowd.evolve.fronts import pareto_front
from torchcrowd.evolve.islands import IslandModel, held_the_best, share_of_front
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.execution import Progress, no_progress

ISLANDS = 3
# Tries to replace duplicate children. pymoo's 100 would take most of the time in a small space.
MATING_ROUNDS = 8

Objective = Callable[[np.ndarray], np.ndarray]
"""From genomes [candidates, bits], finite costs [candidates, 2] of like scale: the error, then the size."""


@dataclass(frozen=True)
class History:
    """Every distinct candidate of a search, in the order met: `genomes` [candidates, bits], `costs` [candidates, 2].

    `front` holds the positions of the answer, lowest error first: the Pareto front of all candidates, or the one best
    candidate of a single-objective search.
    """

    genomes: np.ndarray
    costs: np.ndarray
    front: np.ndarray


def run_search(
    objective: Objective,
    first: np.ndarray,
    options: EvolutionOptions,
    *,
    seed: int | None,
    repair: Repair | None = None,
    checkpoint: Checkpoint | None = None,
    progress: Progress = no_progress,
) -> History:
    """Evolve the genomes `first` [population, bits]. No genome is scored twice.

    A checkpoint holds only scores. Resuming replays the seeded search through them, which restores every algorithm's
    state exactly without storing any of it.
    """
    criteria = 1 if options.optimizer == "coevolution" else 2
    algorithm = make_algorithm(first, options, repair or NoRepair())
    algorithm.setup(Problem(first.shape[1], criteria, vtype=bool), termination=NoTermination(), seed=seed)
    for island in algorithm.islands if isinstance(algorithm, IslandModel) else [algorithm]:
        island.mating.n_max_iterations = MATING_ROUNDS
    scores = _Scores(objective, checkpoint or Checkpoint(None))
    met: dict[bytes, np.ndarray] = {}
    for generation in range(options.generations):
        children = algorithm.ask()
        if children is None:  # mating finds nothing new: the space is exhausted
            break
        genomes = children.get("X")
        children.set("F", scores(genomes)[:, :criteria])
        algorithm.tell(infills=children)
        met |= {_key(genome): genome for genome in genomes}
        progress("Evolving", generation + 1, options.generations)
    progress("Evolving", options.generations, options.generations)
    genomes = np.array(list(met.values()))
    costs = scores(genomes)
    return History(genomes, costs, pareto_front(costs[:, :criteria]))


def make_algorithm(first: np.ndarray, options: EvolutionOptions, repair: Repair) -> Algorithm:
    """A fresh pymoo algorithm, whose first generation is `first`."""

    def operators(genomes: np.ndarray) -> dict[str, Any]:
        return {
            "pop_size": len(genomes),
            "sampling": genomes,
            "crossover": UniformCrossover(prob=options.crossover),
            "mutation": BitflipMutation(prob_var=min(0.5, options.mutation / first.shape[1])),
            "repair": repair,
            "eliminate_duplicates": _SameBits(),
        }

    match options.optimizer:
        case "nsga2":
            return NSGA2(**operators(first))
        case "spea":
            return SPEA(options.archive_size, **operators(first))
        case "spea2":  # pymoo's own normalisation divides by zero on a constant objective
            return SPEA2(survival=SPEA2Survival(normalize=False), **operators(first))
        case "vega":
            return VEGA(**operators(first))
    shares = [operators(first[island::ISLANDS]) for island in range(ISLANDS)]
    if options.optimizer == "selfcomoga":
        islands = [SPEA(options.archive_size, **shares[0]), NSGA2(**shares[1]), VEGA(**shares[2])]
    else:
        draws = (draw_by_tournament, draw_by_rank, draw_in_proportion)
        islands = [ElitistGA(draw, **share) for draw, share in zip(draws, shares, strict=True)]
    return IslandModel(
        islands,
        share_of_front if options.optimizer == "selfcomoga" else held_the_best,
        interval=options.adaptation_interval,
        penalty=options.island_penalty,
        floor=options.island_floor,
    )


def _key(genome: np.ndarray) -> bytes:
    return np.packbits(genome).tobytes()


class _Scores:
    """The objective behind a cache, which is saved whenever it grows."""

    def __init__(self, objective: Objective, checkpoint: Checkpoint) -> None:
        self.objective, self.checkpoint = objective, checkpoint
        saved = checkpoint.load() or {"genomes": [], "costs": []}
        self.known = {bits.tobytes(): cost for bits, cost in zip(saved["genomes"], saved["costs"], strict=True)}

    def __call__(self, genomes: np.ndarray) -> np.ndarray:
        keys = [_key(genome) for genome in genomes]
        if new := {key: genome for key, genome in zip(keys, genomes, strict=True) if key not in self.known}:
            self.known.update(zip(new, self.objective(np.array(list(new.values()))), strict=True))
            packed = np.frombuffer(b"".join(self.known), np.uint8).reshape(len(self.known), -1)
            self.checkpoint.save({"genomes": packed, "costs": np.array(list(self.known.values()))})
        return np.array([self.known[key] for key in keys])


class _SameBits(DuplicateElimination):
    """pymoo's default measures the distance between every two genomes; a set of them is much faster."""

    def _do(self, pop: Population, other: Population | None, is_duplicate: np.ndarray) -> np.ndarray:
        seen = set() if other is None else {member.X.tobytes() for member in other}
        for position, member in enumerate(pop):
            is_duplicate[position] = member.X.tobytes() in seen
            seen.add(member.X.tobytes())
        return is_duplicate
