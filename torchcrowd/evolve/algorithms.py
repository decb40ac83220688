"""The genetic algorithms that pymoo lacks: the original SPEA, VEGA, and the single-objective islands' GAs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pymoo.algorithms.base.genetic import GeneticAlgorithm
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.selection import Selection

from torchcrowd.evolve.fronts import cluster_medoids, pareto_front

Draw = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
"""From costs [candidates] and a count, the positions of that many parents."""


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
    """Draws an equal share of the parents on each column of the individuals' `key`, then shuffles them."""

    def __init__(self, draw: Draw, key: str) -> None:
        super().__init__()
        self.draw, self.key = draw, key

    def _do(
        self, problem: Problem, pop: Population, n_select: int, n_parents: int, *, random_state: Any, **_: Any
    ) -> np.ndarray:
        costs, wanted = pop.get(self.key).reshape(len(pop), -1).T, n_select * n_parents
        parents = np.concatenate([self.draw(cost, -(-wanted // len(costs)), random_state) for cost in costs])
        return random_state.permutation(parents)[:wanted].reshape(n_select, n_parents)


def strength_fitness(archive: np.ndarray, population: np.ndarray) -> np.ndarray:
    """SPEA's costs, of the archive and then of the population, from their objectives."""
    covers = (archive[:, None] <= population).all(-1)
    strength = covers.sum(1) / (len(population) + 1)
    return np.concatenate([strength, 1 + strength @ covers])


class SPEA(GeneticAlgorithm):
    """Zitzler and Thiele's Strength Pareto algorithm of 1999. `pop` is the archive, then the current generation."""

    pop: Population

    def __init__(self, archive_size: int, **settings: Any) -> None:
        super().__init__(selection=CostSelection(draw_by_tournament, "strength"), **settings)
        self.archive_size = archive_size

    def _initialize_advance(self, infills: Population, **_: Any) -> None:
        self._advance(infills)

    def _advance(self, infills: Population, **_: Any) -> None:
        X, F = Population.merge(self.pop, infills).get("X", "F")
        front = pareto_front(F)
        kept = front[cluster_medoids(F[front], self.archive_size)]
        # Copies, since a candidate has one strength in the archive and another in the population.
        self.pop = Population.merge(Population.new(X=X[kept], F=F[kept]), infills)
        self.pop.set("strength", strength_fitness(F[kept], infills.get("F")))


class VEGA(GeneticAlgorithm):
    """Schaffer's vector-evaluated algorithm: each objective picks its share of parents, and children replace them."""

    pop: Population

    def __init__(self, **settings: Any) -> None:
        super().__init__(selection=CostSelection(draw_in_proportion, "F"), **settings)

    def _advance(self, infills: Population, **_: Any) -> None:
        # In a nearly exhausted space there are too few new children to fill a generation.
        self.pop = Population.merge(infills, self.pop)[: self.pop_size]


class ElitistGA(GeneticAlgorithm):
    """Minimises one objective: the best of parents and children survive."""

    pop: Population

    def __init__(self, draw: Draw, **settings: Any) -> None:
        super().__init__(selection=CostSelection(draw, "F"), **settings)

    def _advance(self, infills: Population, **_: Any) -> None:
        everyone = Population.merge(self.pop, infills)
        self.pop = everyone[everyone.get("F")[:, 0].argsort(kind="stable")[: self.pop_size]]
