"""Genetic search on bit strings: its loop, the algorithms that pymoo lacks, and the islands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pymoo.algorithms.base.genetic import GeneticAlgorithm
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.spea2 import SPEA2, SPEA2Survival
from pymoo.algorithms.soo.nonconvex.ga import FitnessSurvival
from pymoo.core.algorithm import Algorithm
from pymoo.core.duplicate import HashDuplicateElimination
from pymoo.core.individual import Individual
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from pymoo.core.selection import Selection
from pymoo.core.termination import NoTermination
from pymoo.indicators.hv import HV
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.bitflip import BitflipMutation
from pymoo.operators.survival.rank_and_crowding import RankAndCrowding
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import cdist

from torchcrowd.data.storage import Checkpoint
from torchcrowd.errors import InputError, listing
from torchcrowd.evolve.options import EvolutionOptions, Optimizer
from torchcrowd.models.base import FeatureEstimator, estimator
from torchcrowd.models.two_stage import Split
from torchcrowd.options import subset
from torchcrowd.parallel import Progress, no_progress

ISLANDS, MIN_ISLAND = 3, 2
# Tries to replace duplicate children. pymoo's 100 would take most of the time in a small space.
MATING_ROUNDS = 8
# Seldom changed, so the estimators take them as one dictionary.
OPERATORS = (
    "crossover",
    "mutation",
    "archive_size",
    "adaptation_interval",
    "island_penalty",
    "island_floor",
)

Objective = Callable[[np.ndarray], np.ndarray]
"""From genomes [candidates, bits], finite costs [candidates, 2] of like scale: error, then size."""
Draw = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
"""From costs [candidates] and a count, the positions of that many parents."""
Contest = Callable[[Sequence[Sequence[np.ndarray]]], list[tuple[float, ...]]]
"""From the islands' objectives in each generation, oldest first, their scores; higher wins."""


@estimator
class EvolvedEstimator(FeatureEstimator):
    """Its parameters are described in `EvolutionOptions`; `operators` holds the rare ones."""

    optimizer: Optimizer = EvolutionOptions.optimizer
    population: int = EvolutionOptions.population
    generations: int = EvolutionOptions.generations
    search_folds: int = EvolutionOptions.search_folds
    operators: dict[str, float] | None = None
    checkpoint: str | Path | None = None

    @classmethod
    def from_options(
        cls, options: EvolutionOptions, *, device: str = "auto", random_state: int | None = 0
    ) -> Self:
        settings = vars(subset(options, EvolutionOptions))
        parameters = {name: settings[name] for name in settings.keys() & cls().get_params()}
        operators = {name: settings[name] for name in OPERATORS}
        return cls(**parameters, operators=operators, device=str(device), random_state=random_state)

    def _checked_options(self) -> EvolutionOptions:
        operators: dict[str, Any] = self.operators or {}
        if unknown := operators.keys() - set(OPERATORS):
            raise InputError(
                f"`operators` has no setting {listing(sorted(unknown))}. Use {listing(OPERATORS)}."
            )
        return replace(subset(self, EvolutionOptions), **operators)

    def _seed(self) -> int:
        return int(np.random.default_rng(self.random_state).integers(2**31))

    def _checkpoint(self, splits: Sequence[Split], *inputs: object) -> Checkpoint:
        """The file of scores, which holds only for these folds and other `inputs`."""
        return Checkpoint(self.checkpoint, *inputs, *chain(*splits))


class History(NamedTuple):
    """Every distinct candidate of a search, in the order met.

    `genomes` is [candidates, bits] and `costs` [candidates, 2]. `front` holds the positions of the
    answer, lowest error first: the Pareto front of all candidates, or the one best candidate of a
    single-objective search.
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
    budget: float = math.inf,
    repair: Repair | None = None,
    checkpoint: Checkpoint | None = None,
    progress: Progress = no_progress,
) -> History:
    """Evolve the genomes `first` [population, bits]. No genome is scored twice.

    It ends after `options.generations`, or with the generation in which it has met `budget`
    genomes.

    A checkpoint holds only scores. Resuming replays the seeded search through them, which restores
    every algorithm's state exactly without storing any of it.
    """
    criteria = 1 if options.optimizer == "coevolution" else 2
    algorithm = _make_algorithm(first, options, repair)
    problem = Problem(first.shape[1], criteria, vtype=bool)
    algorithm.setup(problem, termination=NoTermination(), seed=seed)
    for island in getattr(algorithm, "islands", [algorithm]):
        island.mating.n_max_iterations = MATING_ROUNDS
    checkpoint = checkpoint or Checkpoint(None)
    known = checkpoint.load() or {}
    met: dict[str, np.ndarray] = {}
    for generation in range(options.generations):
        children = algorithm.ask()
        if children is None:  # mating finds nothing new: the space is exhausted
            break
        keys = [sha256(_bits(child)).hexdigest() for child in children]
        met.update(zip(keys, children.get("X"), strict=True))
        if new := {key: met[key] for key in keys if key not in known}:
            known.update(zip(new, objective(np.array(list(new.values()))).tolist(), strict=True))
            checkpoint.save(known)
        children.set("F", np.array([known[key][:criteria] for key in keys]))
        algorithm.tell(infills=children)
        if len(met) >= budget:
            break
        budget_used = int(options.generations * len(met) / budget)
        progress("Evolving", max(generation + 1, budget_used), options.generations)
    progress("Evolving", options.generations, options.generations)
    costs = np.array([known[key] for key in met])
    return History(np.array(list(met.values())), costs, pareto_front(costs[:, :criteria]))


def _make_algorithm(
    first: np.ndarray, options: EvolutionOptions, repair: Repair | None
) -> Algorithm:
    """A fresh pymoo algorithm, whose first generation is `first`."""

    def operators(genomes: np.ndarray) -> dict[str, Any]:
        return {
            "pop_size": len(genomes),
            "sampling": genomes,
            "crossover": UniformCrossover(prob=options.crossover),
            "mutation": BitflipMutation(prob_var=min(0.5, options.mutation / first.shape[1])),
            "repair": repair,
            # pymoo's default measures the distance between every two genomes, which is far slower.
            "eliminate_duplicates": HashDuplicateElimination(_bits),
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
        return IslandModel(islands, share_of_front, options)
    draws = draw_by_tournament, draw_by_rank, draw_in_proportion
    islands = [
        GeneticAlgorithm(selection=CostSelection(draw), survival=FitnessSurvival(), **share)
        for draw, share in zip(draws, shares, strict=True)
    ]
    return IslandModel(islands, held_the_best, options)


def non_dominated(objectives: np.ndarray) -> np.ndarray:
    """Positions of the candidates that no other beats, equal ones included."""
    return np.sort(NonDominatedSorting().do(objectives, only_non_dominated_front=True))


def pareto_front(objectives: np.ndarray) -> np.ndarray:
    """Positions of the earliest candidate at each non-dominated point, by the first objective."""
    front = non_dominated(objectives)
    return front[np.unique(objectives[front], axis=0, return_index=True)[1]]


def cluster_medoids(objectives: np.ndarray, count: int) -> np.ndarray:
    """Positions of at most `count` representatives: the medoids of average-linkage clusters."""
    if len(objectives) <= count:
        return np.arange(len(objectives))
    spread = np.ptp(objectives, axis=0)
    points = objectives / np.where(spread > 0, spread, 1)
    cluster = cut_tree(linkage(points, "average"), count).ravel()
    distance_to_mates = (cdist(points, points) * (cluster[:, None] == cluster)).sum(1)
    order = np.lexsort((distance_to_mates, cluster))
    return order[np.unique(cluster[order], return_index=True)[1]]


def draw_by_tournament(cost: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    first, second = rng.integers(len(cost), size=(2, count))
    return np.where(cost[first] <= cost[second], first, second)


def draw_by_rank(cost: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    no_better = (cost[:, None] <= cost).sum(1)
    return rng.choice(len(cost), count, p=no_better / no_better.sum())


def draw_in_proportion(cost: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    lead = cost.max() - cost
    return rng.choice(len(cost), count, p=lead / lead.sum() if lead.any() else None)


class CostSelection(Selection):
    """Draws an equal share of the parents on each column of the individuals' `key`."""

    def __init__(self, draw: Draw, key: str = "F") -> None:
        super().__init__()
        self.draw = draw
        self.key = key

    def _do(
        self,
        problem: Problem,
        pop: Population,
        n_select: int,
        n_parents: int,
        *,
        random_state: Any,
        **_: Any,
    ) -> np.ndarray:
        costs = pop.get(self.key).reshape(len(pop), -1).T
        wanted = n_select * n_parents
        share = math.ceil(wanted / len(costs))
        parents = np.concatenate([self.draw(cost, share, random_state) for cost in costs])
        return random_state.permutation(parents)[:wanted].reshape(n_select, n_parents)


def strength_fitness(archive: np.ndarray, population: np.ndarray) -> np.ndarray:
    """SPEA's costs, of the archive and then of the population, from their objectives."""
    covers = (archive[:, None] <= population).all(-1)
    strength = covers.sum(1) / (len(population) + 1)
    return np.concatenate([strength, 1 + strength @ covers])


class SPEA(GeneticAlgorithm):
    """Zitzler and Thiele's Strength Pareto algorithm of 1999.

    `pop` is the archive, then the current generation.
    """

    pop: Population

    def __init__(self, archive_size: int, **settings: Any) -> None:
        super().__init__(selection=CostSelection(draw_by_tournament, "strength"), **settings)
        self.archive_size = archive_size

    def _advance(self, infills: Population, **_: Any) -> None:
        X, F = Population.merge(self.pop, infills).get("X", "F")
        front = pareto_front(F)
        kept = front[cluster_medoids(F[front], self.archive_size)]
        # Copies, since a candidate has one strength in the archive and another in the population.
        self.pop = Population.merge(Population.new(X=X[kept], F=F[kept]), infills)
        self.pop.set("strength", strength_fitness(F[kept], infills.get("F")))

    _initialize_advance = _advance


class VEGA(GeneticAlgorithm):
    """Schaffer's vector-evaluated algorithm.

    Each objective picks its share of the parents, and the children replace them.
    """

    pop: Population

    def __init__(self, **settings: Any) -> None:
        super().__init__(selection=CostSelection(draw_in_proportion), **settings)

    def _advance(self, infills: Population, **_: Any) -> None:
        # In a nearly exhausted space there are too few new children to fill a generation.
        self.pop = Population.merge(infills, self.pop)[: self.pop_size]


def held_the_best(record: Sequence[Sequence[np.ndarray]]) -> list[tuple[float, ...]]:
    """Co-evolution: holding the best candidate k of T generations ago scores (T - k) / (k + 1)."""
    best = np.array([[island.min() for island in generation] for generation in reversed(record)])
    age = np.arange(len(record))
    scores = (len(record) - age) / (age + 1) @ (best == best.min(1, keepdims=True))
    return [(score,) for score in scores]


def share_of_front(record: Sequence[Sequence[np.ndarray]]) -> list[tuple[float, ...]]:
    """SelfCOMOGA: the share of an island's members on the pooled front, then its hypervolume."""
    islands = record[-1]
    pooled = np.concatenate(islands)
    owner = np.repeat(np.arange(len(islands)), [len(island) for island in islands])
    shares = np.bincount(owner[non_dominated(pooled)], minlength=len(islands)) / np.bincount(owner)
    volume = HV(ref_point=pooled.max(0) + 0.1 * np.ptp(pooled, axis=0))
    return [(share, volume(island)) for share, island in zip(shares, islands, strict=True)]


def resize(
    sizes: list[int], floors: list[int], scores: list[tuple[float, ...]], penalty: float
) -> list[int]:
    """Each loser gives `penalty` of its size, rounded up, to the winner.

    A tie for first place moves nothing.
    """
    if scores.count(max(scores)) > 1:
        return sizes
    resized = [
        max(floor, size - math.ceil(penalty * size))
        for size, floor in zip(sizes, floors, strict=True)
    ]
    resized[scores.index(max(scores))] += sum(sizes) - sum(resized)
    return resized


class IslandModel(Algorithm):
    """The islands' children form one generation, so they are scored in one batch."""

    def __init__(
        self, islands: list[GeneticAlgorithm], contest: Contest, options: EvolutionOptions
    ) -> None:
        super().__init__()
        self.islands = islands
        self.contest = contest
        self.options = options
        self.floors = [
            max(MIN_ISLAND, math.ceil(options.island_floor * island.pop_size)) for island in islands
        ]
        self.record: list[list[np.ndarray]] = []

    def _setup(self, problem: Problem, **_: Any) -> None:
        for island in self.islands:
            island.setup(
                problem, termination=self.termination, seed=self.random_state.integers(2**63)
            )

    def _infill(self) -> Population | None:
        self.broods = [island.ask() for island in self.islands]
        children = [child for brood in self.broods if brood is not None for child in brood]
        return Population(children) if children else None

    def _advance(self, **_: Any) -> None:
        for island, brood in zip(self.islands, self.broods, strict=True):
            if brood is not None:
                island.tell(infills=brood)
        self.pop = Population([member for island in self.islands for member in island.pop])
        self.record.append([island.pop.get("F") for island in self.islands])
        if len(self.record) == self.options.adaptation_interval:
            sizes = [island.pop_size for island in self.islands]
            scores = self.contest(self.record)
            self._migrate(resize(sizes, self.floors, scores, self.options.island_penalty))
            self.record = []

    _initialize_infill = _infill
    _initialize_advance = _advance

    def _migrate(self, sizes: list[int]) -> None:
        """Refill every island with the best of all islands, by rank and then crowding."""
        distinct = self.islands[0].eliminate_duplicates.do(self.pop)
        for island, size in zip(self.islands, sizes, strict=True):
            best = RankAndCrowding().do(
                self.problem, distinct, n_survive=size, random_state=self.random_state
            )
            island.pop_size = island.n_offsprings = size
            island.pop = Population.empty()
            island.tell(infills=Population.new(X=best.get("X"), F=best.get("F")))


def _bits(candidate: Individual | bytes) -> bytes:
    """What pymoo tells duplicates by. It applies this to its own result too."""
    return candidate if isinstance(candidate, bytes) else candidate.X.tobytes()
