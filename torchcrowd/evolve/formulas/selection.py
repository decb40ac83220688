"""Choosing among formulas by their values: survivors, forward selection and plainer stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from torchcrowd.evolve.formulas.fitness import TEAM, TreeFitness, rank_similarity
from torchcrowd.features.formulas.language import Formula, parse

SIZE_PENALTY = 0.001  # macro-F that each operator must earn
SAME_NICHE = 0.92  # rank correlation above which only the fitter of two formulas survives

REDUNDANT = 0.95  # rank correlation with a chosen formula
SHORTLIST = 24
COMPANIONS_PER_PLACE = 16
MIN_LEAD = 0.3  # a companion's lead over guessing, as a share of the best formula's

# The macro-F that a shorter formula may lose, beside the team and alone, and still count as fit.
NEAR_TOGETHER, NEAR_ALONE = 0.005, 0.02


@dataclass(frozen=True)
class Pool:
    """`values` is [formulas, calls]; `alone` is [formulas], the fitness of each on its own."""

    formulas: list[Formula]
    values: np.ndarray
    alone: np.ndarray

    @classmethod
    def empty(cls, calls: int) -> Pool:
        return cls([], np.zeros((0, calls), dtype=np.float32), np.zeros(0))

    @classmethod
    def from_state(cls, state: list) -> Pool:
        texts, values, alone = state
        return cls(list(map(parse, texts)), values, alone)

    def export_state(self) -> list:
        return [[formula.text for formula in self.formulas], self.values, self.alone]

    def __len__(self) -> int:
        return len(self.formulas)

    def __getitem__(self, rows: Iterable[int] | slice) -> Pool:
        rows = list(range(len(self))[rows] if isinstance(rows, slice) else rows)
        return Pool([self.formulas[row] for row in rows], self.values[rows], self.alone[rows])

    def __add__(self, other: Pool) -> Pool:
        return Pool(
            self.formulas + other.formulas,
            np.r_[self.values, other.values],
            np.r_[self.alone, other.alone],
        )

    @property
    def penalty(self) -> np.ndarray:
        return SIZE_PENALTY * np.array([formula.size for formula in self.formulas])

    def usable(self) -> Pool:
        """Each formula once, if it is finite on every call and is not constant."""
        is_usable = np.isfinite(self.alone) & (self.values != self.values[:, :1]).any(1)
        row_of = {self.formulas[row]: row for row in np.flatnonzero(is_usable).tolist()}
        return self[row_of.values()]

    def fittest(self, count: int) -> Pool:
        """The `count` that are best alone, no two of them alike."""
        return self[self.survivors(self.alone - self.penalty, count)]

    def survivors(self, merits: np.ndarray, count: int) -> list[int]:
        """The `count` best rows, in order, but none that ranks the calls like a better one."""
        is_similar = rank_similarity(self.values) > SAME_NICHE
        is_covered = np.zeros(len(self), dtype=bool)
        kept: list[int] = []
        for row in np.argsort(-merits, kind="stable"):
            if len(kept) < count and not is_covered[row]:
                kept.append(int(row))
                is_covered |= is_similar[row]
        return kept


@dataclass
class ForwardSelection:
    """Forward selection of rows of `pool`: a quick fitness shortlists, and a thorough one ranks.

    `is_sound(formula, values)` may be slow: it is asked only about a formula that is about to be
    chosen.
    """

    pool: Pool
    quick: TreeFitness
    thorough: TreeFitness
    is_sound: Callable[[Formula, np.ndarray], bool]

    def __post_init__(self) -> None:
        self.is_redundant = rank_similarity(self.pool.values) > REDUNDANT

    def extend(self, chosen: list[int], count: int, among: list[int] | None = None) -> list[int]:
        """`chosen`, followed by the best additions up to `count`, or until there are none."""
        chosen = list(chosen)
        rows = set(range(len(self.pool)) if among is None else among)
        while len(chosen) < count and (shortlist := self._shortlist(chosen, rows)):
            if (best := self._best_sound(shortlist, chosen)) is None:
                rows -= set(shortlist)
            else:
                chosen.append(best)
        return chosen

    def companions(self, team: list[int], places: int) -> list[int]:
        """The rows that may fill the places after `team`: useful alone, and best beside it.

        Without the first condition the winners would be noise, which a tree never uses and so
        cannot be misled by.
        """
        alone = self.pool.alone
        chance = 1 / (self.quick.labels.max() + 1)
        useful = chance + MIN_LEAD * (alone.max() - chance)
        enough = np.sort(alone)[-4 * places :][0]  # leaves four rivals for each place
        rows = np.flatnonzero(alone >= min(useful, enough)).tolist()
        return self._ranked(rows, team, self.quick)[: COMPANIONS_PER_PLACE * places]

    def improve(self, chosen: list[int]) -> list[int]:
        """Offer each place in turn to the formula that best completes the others."""
        for _ in range(len(chosen)):
            holder, *others = chosen
            rivals = [holder, *self._shortlist(others, set(range(len(self.pool))))]
            best = self._best_sound(rivals, others)
            chosen = [*others, holder if best is None else best]
        return chosen

    def stand_in(self, chosen: Pool, position: int, rivals: Pool) -> Pool | None:
        """The best shorter rival that is as fit as `chosen[position]`, alone and beside the team.

        It may not be a near copy of another chosen formula, unless the holder of the place is too.
        """
        holder = chosen[[position]]
        others = [row for row in range(len(chosen)) if row != position]
        shorter = [
            row
            for row, rival in enumerate(rivals.formulas)
            if rival.size < holder.formulas[0].size and rival not in chosen.formulas
        ]
        field = holder + rivals[shorter]  # the holder stays in row 0
        similarity = rank_similarity((field + chosen[others]).values)
        is_copy = similarity[: len(field), len(field) :].max(1, initial=0) > REDUNDANT
        field = field[np.flatnonzero(~is_copy | is_copy[0])]
        alone = self.thorough(field.values)
        field = field[np.flatnonzero(alone >= alone[0] - NEAR_ALONE)]
        if len(field) == 1:
            return None
        team = chosen.values[[row for row in others if row < TEAM]]
        together = self.thorough(field.values, team)
        for row in np.argsort(field.penalty - together, kind="stable"):
            is_near = row > 0 and together[row] >= together[0] - NEAR_TOGETHER
            if is_near and self.is_sound(field.formulas[row], field.values[row]):
                return field[[row]]
        return None

    def _best_sound(self, rows: list[int], chosen: list[int]) -> int | None:
        for row in self._ranked(rows, chosen, self.thorough):
            if self.is_sound(self.pool.formulas[row], self.pool.values[row]):
                return row
        return None

    def _shortlist(self, chosen: list[int], among: set[int]) -> list[int]:
        """Near copies of chosen formulas come in only when nothing else is left."""
        rows = sorted(among.difference(chosen))
        novel = sorted(among.difference(chosen, self.is_redundant[chosen].nonzero()[1]))
        return self._ranked(novel or rows, chosen, self.quick)[:SHORTLIST]

    def _ranked(self, rows: list[int], chosen: list[int], fitness: TreeFitness) -> list[int]:
        candidates = self.pool[rows]
        merits = fitness(candidates.values, self.pool.values[chosen]) - candidates.penalty
        return [rows[k] for k in np.argsort(-merits, kind="stable")]
