"""Choosing, from all good formulas found, the few that work best together."""

from collections.abc import Callable

import numpy as np

from torchcrowd.evolve.formulas.fitness import TreeFitness, rank_similarity
from torchcrowd.evolve.formulas.pool import Pool
from torchcrowd.features.formulas.language import Formula

REDUNDANT = 0.95  # rank correlation with a chosen formula
SHORTLIST = 24
COMPANIONS_PER_PLACE = 16
LEAST_LEAD = 0.3  # a companion's lead over guessing, as a share of the best formula's


class Selector:
    """Forward selection, by rows of `pool`. A quick fitness makes a shortlist, which a thorough one then ranks.

    `is_sound(formula, values)` may be slow: it is asked only about a formula that is about to be chosen.
    """

    def __init__(
        self, pool: Pool, quick: TreeFitness, thorough: TreeFitness, is_sound: Callable[[Formula, np.ndarray], bool]
    ) -> None:
        self.pool, self.quick, self.thorough, self.is_sound = pool, quick, thorough, is_sound
        self.is_redundant = rank_similarity(pool.values) > REDUNDANT

    def extend(self, chosen: list[int], count: int, among: list[int] | None = None) -> list[int]:
        """`chosen`, followed by the best additions up to `count`, or until there are none."""
        chosen = list(chosen)
        while len(chosen) < count and (row := self._best_addition(chosen, among)) is not None:
            chosen.append(row)
        return chosen

    def companions(self, team: list[int], places: int) -> list[int]:
        """The rows that may fill the places after `team`: useful alone, and of those the best beside it.

        Without the first condition the winners would be noise, which a tree never uses and so cannot be misled by.
        """
        alone, guessing = self.pool.alone, 1 / (self.quick.labels.max() + 1)
        least = min(guessing + LEAST_LEAD * (alone.max() - guessing), np.sort(alone)[-4 * places :][0])
        return self._ranked(np.flatnonzero(alone >= least).tolist(), team, self.quick)[: COMPANIONS_PER_PLACE * places]

    def improve(self, chosen: list[int]) -> list[int]:
        """Offer each place in turn to the formula that best completes the others."""
        for _ in range(len(chosen)):
            holder, *others = chosen
            rivals = [holder, *self._shortlist(others, None)]
            chosen = [*others, next(row for row in self._ranked(rivals, others, self.thorough) if self._sound(row))]
        return chosen

    def _best_addition(self, chosen: list[int], among: list[int] | None) -> int | None:
        rows = list(range(len(self.pool))) if among is None else among
        while shortlist := self._shortlist(chosen, rows):
            for row in self._ranked(shortlist, chosen, self.thorough):
                if self._sound(row):
                    return row
            rows = [row for row in rows if row not in shortlist]
        return None

    def _shortlist(self, chosen: list[int], among: list[int] | None) -> list[int]:
        """Near copies of chosen formulas come in only when nothing else is left."""
        rows = np.setdiff1d(np.arange(len(self.pool)) if among is None else np.array(among, dtype=int), chosen)
        novel = rows[~self.is_redundant[chosen][:, rows].any(0)]
        return self._ranked((novel if len(novel) else rows).astype(int).tolist(), chosen, self.quick)[:SHORTLIST]

    def _ranked(self, rows: list[int], chosen: list[int], fitness: TreeFitness) -> list[int]:
        candidates = self.pool[rows]
        merits = fitness(candidates.values, self.pool.values[chosen]) - candidates.penalty
        return [rows[place] for place in np.argsort(-merits, kind="stable")]

    def _sound(self, row: int) -> bool:
        return self.is_sound(self.pool.formulas[row], self.pool.values[row])
