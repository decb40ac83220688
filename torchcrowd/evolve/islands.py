"""Genetic algorithms that run side by side, compete for population, and share their best."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pymoo.algorithms.base.genetic import GeneticAlgorithm
from pymoo.core.algorithm import Algorithm
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.indicators.hv import HV
from pymoo.operators.survival.rank_and_crowding import RankAndCrowding

from torchcrowd.evolve.fronts import non_dominated

MIN_ISLAND = 2

Contest = Callable[[Sequence[Sequence[np.ndarray]]], list[tuple[float, ...]]]
"""From each island's objectives in each generation of an interval, oldest first: a score per island, higher better."""


def held_the_best(record: Sequence[Sequence[np.ndarray]]) -> list[tuple[float, ...]]:
    """Co-evolution: holding the best candidate k of T generations ago is worth (T - k) / (k + 1)."""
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


def resize(sizes: list[int], floors: list[int], scores: list[tuple[float, ...]], penalty: float) -> list[int]:
    """Each loser gives `penalty` of its size, rounded up, to the winner. A tie for first place moves nothing."""
    if scores.count(max(scores)) > 1:
        return sizes
    resized = [max(floor, size - math.ceil(penalty * size)) for size, floor in zip(sizes, floors, strict=True)]
    resized[scores.index(max(scores))] += sum(sizes) - sum(resized)
    return resized


class IslandModel(Algorithm):
    """The islands' children form one generation, so they are scored in one batch."""

    def __init__(
        self, islands: list[GeneticAlgorithm], contest: Contest, *, interval: int, penalty: float, floor: float
    ) -> None:
        super().__init__()
        self.islands, self.contest, self.interval, self.penalty = islands, contest, interval, penalty
        self.floors = [max(MIN_ISLAND, math.ceil(floor * island.pop_size)) for island in islands]
        self.broods: list[Population | None] = []
        self.record: list[list[np.ndarray]] = []

    def _setup(self, problem: Problem, **_: Any) -> None:
        for island in self.islands:
            island.setup(problem, termination=self.termination, seed=self.random_state.integers(2**63))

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
        if len(self.record) == self.interval:
            sizes = [island.pop_size for island in self.islands]
            self._migrate(resize(sizes, self.floors, self.contest(self.record), self.penalty))
            self.record = []

    _initialize_infill = _infill
    _initialize_advance = _advance

    def _migrate(self, sizes: list[int]) -> None:
        """Refill every island with the best of all islands, by rank and then crowding."""
        distinct = self.islands[0].eliminate_duplicates.do(self.pop)
        for island, size in zip(self.islands, sizes, strict=True):
            best = RankAndCrowding().do(self.problem, distinct, n_survive=size, random_state=self.random_state)
            island.pop_size = island.n_offsprings = size
            island.pop = Population.empty()
            island.tell(infills=Population.new(X=best.get("X"), F=best.get("F")))
