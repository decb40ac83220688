"""The search: rounds of genetic programming, each looking for what the best formulas lack."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchcrowd.data.storage import Checkpoint
from torchcrowd.errors import InputError
from torchcrowd.evolve.formulas.breeding import Breeder
from torchcrowd.evolve.formulas.fitness import (
    TEAM,
    TreeFitness,
    coarsened,
    degraded,
    rank_similarity,
    rows_to_copy,
)
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import Evaluator
from torchcrowd.features.formulas.language import Formula, analyse, parse
from torchcrowd.parallel import Progress, no_progress

EVOLVING = "Evolving formulas"
CHECKPOINT_LAYOUT = 2
EVOLUTION_SPLITS, SELECTION_SPLITS = 48, 128
# Once the tree is nearly right, a useless formula would otherwise outbreed a promising one.
ALONE_WEIGHT = 0.1
WINNERS_EACH_ROUND, MAX_WINNERS = 32, 320
MIN_ROUNDS = 6  # a tight budget drops the others, rather than leave every round too short to evolve
TREE_COST = 4_000  # operations per call that judging a formula is worth
# Times the usual size penalty: pruning cannot undo operators that have evolved to need each other.
ROBUST_PARSIMONY = 5
DISTANT_GAIN = 0.01  # at which a robust formula must still give the same values
EVOLVING_SHARE = 0.9  # of the time budget; the rest is for the final selection

SIZE_PENALTY = 0.001  # macro-F that each operator must earn
SAME_NICHE = 0.92  # rank correlation above which only the fitter of two formulas survives

REDUNDANT = 0.95  # rank correlation with a chosen formula
RIVALS_PER_PLACE = 4

# The macro-F that a shorter formula may lose, beside the team and alone, and still count as fit.
NEAR_TOGETHER, NEAR_ALONE = 0.005, 0.02


class SearchResult(NamedTuple):
    """`alone` and `together` are [formulas]: the fitness of each, and of it with all before it."""

    formulas: list[Formula]
    alone: np.ndarray
    together: np.ndarray


class FormulaSearch:
    """`signals` are 1-D float32 tensors on one device; `labels` is [calls] of class positions.

    Between rounds it keeps the `team`, and the `winners` of the rounds, which fill the places after
    the team's. A robust search adds degraded copies of the `copied` calls to `signals`.
    """

    def __init__(
        self,
        signals: Sequence[Tensor],
        rate: int,
        labels: np.ndarray,
        groups: np.ndarray | None,
        options: FormulaSearchOptions,
        seed: int,
    ) -> None:
        self.rate, self.samples = rate, median_low(map(len, signals))
        self.copied = None
        if options.robust:
            rng = np.random.default_rng([seed, options.rounds + 1])
            self.copied = rows_to_copy(labels, rng)
            signals = [*signals, *degraded([signals[row] for row in self.copied], rng)]
        self.signals = signals
        self.labels = labels
        self.groups = groups
        self.options = options
        self.seed = seed
        self.evaluator = Evaluator(signals, rate)
        self.team = self.winners = Pool.empty(len(signals))
        gain = DISTANT_GAIN if options.robust else 1.0
        in_float64 = [gain * signal.double() for signal in signals]
        self._precise = Evaluator(in_float64, rate, cache_bytes=0)
        self._soundness: dict[Formula, bool] = {}
        self.rounds_done = self.evaluated = 0
        self.work = 0.0
        self.cut_short: str | None = None

    def run(
        self, checkpoint: str | Path | None = None, progress: Progress = no_progress
    ) -> SearchResult:
        """Each round is saved to `checkpoint`, from which a search resumes to the same result."""
        options = self.options
        groups = None if self.groups is None else list(self.groups)
        problem = (self.rate, self.labels.tolist(), groups, *self.signals)
        saved = Checkpoint(checkpoint, CHECKPOINT_LAYOUT, asdict(options), self.seed, *problem)
        seconds = 0.0
        if state := saved.load():
            self.team, self.winners = map(Pool.from_state, state["pools"])
            self.rounds_done, self.evaluated, self.work, seconds, self.cut_short = state["counters"]
        self._started = time.monotonic() - seconds
        while self.rounds_done < options.rounds:
            if len(self.winners) < options.count or not self._is_past(1):
                self._round(progress)
            self.rounds_done += 1
            seconds = time.monotonic() - self._started
            pools = [pool.export_state() for pool in (self.team, self.winners)]
            counters = [self.rounds_done, self.evaluated, self.work, seconds, self.cut_short]
            saved.save({"pools": pools, "counters": counters})
        total = options.rounds * options.generations
        progress(EVOLVING, total, total)
        return self._result(progress)

    def measure(self, formulas: list[Formula], fitness: TreeFitness) -> Pool:
        values = coarsened(self.evaluator(formulas).cpu().numpy())
        return Pool(formulas, values, fitness(values))

    def is_sound(self, formula: Formula, values: np.ndarray) -> bool:
        """Whether float64 gives the same values: if not, the formula measures rounding error.

        A robust search also lowers the level, which catches the floor of a logarithm.
        """
        if formula not in self._soundness:
            precise = self._precise([formula])[0].cpu().numpy()
            low, high = np.quantile(values, [0.02, 0.98])
            agreeing = np.abs(precise - values) < 0.005 * (high - low)
            self._soundness[formula] = bool(agreeing.mean() >= 0.98 and np.isfinite(precise).all())
        return self._soundness[formula]

    def _round(self, progress: Progress) -> None:
        """Evolve a formula to join the team; once that is full, to rival its oldest member."""
        rng = np.random.default_rng([self.seed, self.rounds_done])
        staying = self.team[1:] if len(self.team) == min(TEAM, self.options.count) else self.team
        population = self._evolve(staying.values, rng, progress)
        winners = self.winners + population[:WINNERS_EACH_ROUND]
        self.winners = (winners[-MAX_WINNERS:] + self.team).usable()
        self.team = self._selector(rng).extend(staying, self.winners, len(staying) + 1)

    def _evolve(self, chosen: np.ndarray, rng: np.random.Generator, progress: Progress) -> Pool:
        """The last generation, fittest first, of formulas that add to the `chosen` values."""
        options = self.options
        fitness = TreeFitness(self.labels, self.groups, EVOLUTION_SPLITS, rng, self.copied)
        breeder = Breeder(self.rate, self.samples, rng, options)
        population, merits = Pool.empty(len(self.signals)), np.zeros(0)
        parsimony = ROBUST_PARSIMONY if options.robust else 1
        budget_share = min(1, (self.rounds_done + 1) / min(options.rounds, MIN_ROUNDS))
        for generation in range(options.generations):
            if generation and self._is_past(budget_share):
                break
            offspring = breeder.offspring(population.formulas, options.population)
            children = self.measure(offspring, fitness)
            self._charge(children)
            # Any earlier, old winners would crowd out new ideas.
            if generation == options.generations * 2 // 3:
                children += self.winners
            together = fitness(children.values, chosen) if len(chosen) else children.alone
            population += children
            merit = together + ALONE_WEIGHT * children.alone - parsimony * children.penalty
            merits = np.r_[merits, merit]
            rows = population.survivors(merits, options.population)
            population, merits = population[rows], merits[rows]
            done = self.rounds_done * options.generations + generation + 1
            progress(EVOLVING, done, options.rounds * options.generations)
        return population

    def _result(self, progress: Progress) -> SearchResult:
        count = self.options.count
        rng = np.random.default_rng([self.seed, self.options.rounds])
        selector = self._selector(rng)
        team = selector.extend(self.team, self.winners, min(TEAM, count))
        chosen = selector.extend(team[:0], team, len(team))  # in order of merit
        if not len(chosen):
            raise InputError(
                "No formula has a finite value that varies over the calls. Check for silent "
                "recordings."
            )
        # Only those that are useful alone: noise would win, since it never misleads a tree.
        companions = self.winners[np.argsort(-self.winners.alone)[: RIVALS_PER_PLACE * count]]
        for wanted in range(len(chosen) + 1, count + 1):
            chosen = selector.extend(chosen, companions, wanted)
            progress("Choosing formulas", wanted, count)
        if self.options.robust:
            chosen = self._pruned(chosen, selector, rng)
        values, fitness = chosen.values, selector.fitness
        together = [fitness(values[[row]], values[:row])[0] for row in range(len(chosen))]
        return SearchResult(chosen.formulas, fitness(values), np.array(together))

    def _pruned(self, chosen: Pool, selector: ForwardSelection, rng: np.random.Generator) -> Pool:
        """Each formula without the operators that earn nothing, or a plain one that is as fit."""
        breeder = Breeder(self.rate, self.samples, rng, self.options)
        for position in range(len(chosen)):
            before, holder, after = chosen[:position], chosen[[position]], chosen[position + 1 :]
            while len(holder):
                chosen = before + holder + after
                rivals = self.measure(breeder.shortenings(holder.formulas[0]), selector.fitness)
                holder = selector.stand_in(holder, rivals.usable(), before + after)
        return chosen

    def _selector(self, rng: np.random.Generator) -> ForwardSelection:
        fitness = TreeFitness(self.labels, self.groups, SELECTION_SPLITS, rng, self.copied)
        return ForwardSelection(fitness, self.is_sound)

    def _charge(self, tried: Pool) -> None:
        cost = sum(analyse(formula, self.rate, self.samples).cost for formula in tried.formulas)
        self.work += (cost * sum(map(len, self.signals)) + TREE_COST * tried.values.size) / 1e9
        self.evaluated += len(tried)

    def _is_past(self, share: float) -> bool:
        """Whether this share of either budget is spent; the caller then leaves work undone."""
        if self.work >= share * self.options.work_budget:
            self.cut_short = self.cut_short or "work_budget"
            return True
        seconds = self.options.time_budget
        elapsed = time.monotonic() - self._started
        if seconds is not None and elapsed >= share * EVOLVING_SHARE * seconds:
            self.cut_short = "time_budget"
            return True
        return False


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

    def resembles(self, others: Pool) -> np.ndarray:
        """[formulas] bool: which rank the calls much as one of the `others` does."""
        return rank_similarity(self.values, others.values).max(1, initial=0) > REDUNDANT

    def survivors(self, merits: np.ndarray, count: int) -> list[int]:
        """The `count` best rows, in order, but none that ranks the calls like a better one."""
        is_similar = rank_similarity(self.values, self.values) > SAME_NICHE
        is_covered = np.zeros(len(self), dtype=bool)
        kept: list[int] = []
        for row in np.argsort(-merits, kind="stable"):
            if len(kept) < count and not is_covered[row]:
                kept.append(int(row))
                is_covered |= is_similar[row]
        return kept


@dataclass
class ForwardSelection:
    """Chooses formulas by the `fitness` of a tree on them and those already chosen.

    `is_sound(formula, values)` may be slow: it is asked only about a formula that is about to be
    chosen.
    """

    fitness: TreeFitness
    is_sound: Callable[[Formula, np.ndarray], bool]

    def extend(self, chosen: Pool, pool: Pool, count: int) -> Pool:
        """`chosen`, followed by the best additions up to `count`, or until there are none."""
        for _ in range(count - len(chosen)):
            merits = self.fitness(pool.values, chosen.values) - pool.penalty
            # Near copies of chosen formulas come in only when nothing else is left.
            ranked = pool[np.lexsort((-merits, pool.resembles(chosen)))]
            chosen += self._first_new(ranked, chosen)
        return chosen

    def stand_in(self, holder: Pool, rivals: Pool, others: Pool) -> Pool:
        """The best rival, if any, that is as fit as the one `holder`, alone and beside the team.

        It may not be a near copy of one of the `others`, unless the holder is too.
        """
        is_novel = ~rivals.resembles(others) | holder.resembles(others)
        is_near = rivals.alone >= self.fitness(holder.values) - NEAR_ALONE
        field = holder + rivals[np.flatnonzero(is_novel & is_near)]
        together = self.fitness(field.values, others.values[:TEAM])
        order = np.argsort(field.penalty - together, kind="stable")
        as_fit = order[together[order] >= together[0] - NEAR_TOGETHER]
        return self._first_new(field[as_fit], holder + others)

    def _first_new(self, ranked: Pool, taken: Pool) -> Pool:
        """The first formula that is sound and not `taken`, if there is one."""
        for row, formula in enumerate(ranked.formulas):
            if formula not in taken.formulas and self.is_sound(formula, ranked.values[row]):
                return ranked[[row]]
        return ranked[:0]
