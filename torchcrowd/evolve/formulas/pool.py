"""Formulas together with their values on the calls."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from torchcrowd.evolve.formulas.fitness import rank_similarity
from torchcrowd.features.formulas.language import Formula
from torchcrowd.features.formulas.parser import parse

SIZE_PENALTY = 0.001  # macro-F that each operator must earn
SAME_NICHE = 0.92  # rank correlation above which only the fitter of two formulas survives


@dataclass(frozen=True)
class Pool:
    """`values` is [formulas, calls]; `alone` is [formulas], the fitness of each on its own."""

    formulas: list[Formula]
    values: np.ndarray
    alone: np.ndarray

    @classmethod
    def empty(cls, calls: int) -> "Pool":
        return cls([], np.zeros((0, calls), dtype=np.float32), np.zeros(0))

    @classmethod
    def from_state(cls, state: list) -> "Pool":
        texts, values, alone = state
        return cls(list(map(parse, texts)), values, alone)

    def export_state(self) -> list:
        return [[formula.text for formula in self.formulas], self.values, self.alone]

    def __len__(self) -> int:
        return len(self.formulas)

    def __getitem__(self, rows: Iterable[int]) -> "Pool":
        rows = list(rows)
        return Pool([self.formulas[row] for row in rows], self.values[rows], self.alone[rows])

    def __add__(self, other: "Pool") -> "Pool":
        return Pool(self.formulas + other.formulas, np.r_[self.values, other.values], np.r_[self.alone, other.alone])

    @property
    def penalty(self) -> np.ndarray:
        return SIZE_PENALTY * np.array([formula.size for formula in self.formulas])

    def usable(self) -> "Pool":
        """Each formula once, and only those that are finite on every call and not the same on all."""
        is_usable = np.isfinite(self.alone) & (self.values != self.values[:, :1]).any(1)
        return self[{self.formulas[row]: row for row in np.flatnonzero(is_usable).tolist()}.values()]

    def fittest(self, count: int) -> "Pool":
        """The `count` that are best alone, no two of them alike."""
        return self[self.survivors(self.alone - self.penalty, count)]

    def survivors(self, merits: np.ndarray, count: int) -> list[int]:
        """The rows of the `count` best, best first, skipping any that ranks the calls much like a better one."""
        is_similar, is_covered = rank_similarity(self.values) > SAME_NICHE, np.zeros(len(self), dtype=bool)
        kept: list[int] = []
        for row in np.argsort(-merits, kind="stable"):
            if len(kept) < count and not is_covered[row]:
                kept.append(int(row))
                is_covered |= is_similar[row]
        return kept
